"""See through every framework's wrappers, at any depth."""

from collections.abc import Iterator

from torch import Tensor, nn

from gradsnap.errors import CouldNotRun
from gradsnap.frameworks.adapter import Storage
from gradsnap.frameworks.registry import FRAMEWORKS

_WRAPPED_CHILD = {name: child for framework in FRAMEWORKS for name, child in framework.wrappers.items()}


def _inner(module: nn.Module) -> nn.Module | None:
    for kind in type(module).__mro__:
        if kind.__name__ in _WRAPPED_CHILD:
            return module._modules.get(_WRAPPED_CHILD[kind.__name__])
    return None


def unwrap(module: nn.Module) -> nn.Module:
    while (inner := _inner(module)) is not None:
        module = inner
    return module


def named_modules(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Each module under its name in the plain model. A wrapper comes before what it wraps."""
    yield prefix, module
    if (inner := _inner(module)) is not None:
        yield from named_modules(inner, prefix)
        return
    for name, child in module._modules.items():
        if child is not None:
            yield from named_modules(child, join(prefix, name))


def join(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name


def named_parameters(model: nn.Module) -> list[tuple[list[str], nn.Parameter]]:
    """Each parameter once, with all the names that it is tied under. For what may be flat, see `named_storages`."""
    # Transformer Engine keeps empty placeholders where there is no bias.
    return [(names, parameter) for names, parameter in shown_parameters(model) if parameter.numel()]


def needs_wrappers(model: nn.Module) -> bool:
    return any(framework.keeps_layout(module) for module in model.modules() for framework in FRAMEWORKS)


def shown_parameters(model: nn.Module) -> list[tuple[list[str], nn.Parameter]]:
    found: dict[int, tuple[list[str], nn.Parameter]] = {}
    pairs = (pair for module in model.modules() for f in FRAMEWORKS for pair in f.shown_and_trained(module))
    behind = {id(shown): parameter for shown, parameter in pairs}
    for prefix, module in named_modules(model):
        for name, parameter in module._parameters.items():
            if parameter is not None:
                parameter = behind.get(id(parameter), parameter)
                found.setdefault(id(parameter), ([], parameter))[0].append(join(prefix, name))
    return list(found.values())


def named_storages(model: nn.Module) -> list[tuple[list[str], Storage]]:
    """Each parameter of the plain model, however a library has since cut or merged it. Some may be empty."""
    _refuse("the model", (framework.unreadable_model(model) for framework in FRAMEWORKS))
    prefixes: dict[int, list[str]] = {}
    for prefix, module in named_modules(model):
        prefixes.setdefault(id(module), []).append(prefix)
    merged = [
        (list(dict.fromkeys(join(prefix, name) for m, name in places for prefix in prefixes[id(m)])), storage)
        for framework in FRAMEWORKS
        for places, storage in framework.merged(model)
    ]
    taken = {name for names, _ in merged for name in names}
    flat, found = {id(storage.parameter) for _, storage in merged}, []
    for names, parameter in shown_parameters(model):
        if names[0] not in taken and id(parameter) not in flat:
            _refuse(f"'{names[0]}'", (framework.unreadable(parameter) for framework in FRAMEWORKS))
            found.append((names, storage_of(names[0], parameter)))
    return merged + found


def _refuse(what: str, reasons: Iterator[str | None]) -> None:
    if why := next(filter(None, reasons), None):
        raise CouldNotRun(f"gradsnap cannot read {what}: {why}")


def storage_of(name: str, tensor: Tensor) -> Storage:
    return next(filter(None, (framework.storage(tensor) for framework in FRAMEWORKS)))(name, tensor)
