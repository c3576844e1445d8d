"""See through every framework's wrappers, at any depth."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator

from torch import Tensor, nn

from gradsnap.errors import CouldNotRun
from gradsnap.frameworks.adapter import Storage
from gradsnap.frameworks.quantized import is_quantized_shard
from gradsnap.frameworks.registry import FRAMEWORKS

_WRAPPED_CHILD = {name: child for framework in FRAMEWORKS for name, child in framework.wrappers.items()}


class Assembly(nn.Module):
    """Several modules as one model, each under a prefix. Parts may share one, as a rank's pipeline stages do.

    It leaves out parameters on the meta device, quantized shards, and those whose ids are in `hidden`.
    """

    def __init__(self, parts: list[tuple[str, nn.Module]], wrappers: Iterable[nn.Module] = ()) -> None:
        """`wrappers` lie around parts, and know where their shards are."""
        super().__init__()
        self.parts, self.hidden = parts, set[int]()
        self.held = nn.ModuleList([*(part for _, part in parts), *wrappers])


class Renamed(nn.Module):
    """A model whose modules and buffers go by other names."""

    def __init__(self, model: nn.Module, rename: Callable[[str], str]) -> None:
        """`rename` is given a buffer's name, or a module's with a dot after it."""
        super().__init__()
        self.model, self.rename = model, rename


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
    if isinstance(module, Assembly):
        for start, part in module.parts:
            yield from named_modules(part, start.removesuffix("."))
        return
    if isinstance(module, Renamed):
        for name, found in named_modules(module.model):
            yield name and module.rename(f"{name}.").removesuffix("."), found
        return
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
    return [(names, parameter) for names, parameter in found.values() if not _is_left_out(model, parameter)]


def _is_left_out(model: nn.Module, parameter: Tensor) -> bool:
    return isinstance(model, Assembly) and (
        parameter.is_meta or is_quantized_shard(parameter) or id(parameter) in model.hidden
    )


def named_storages(model: nn.Module) -> list[tuple[list[str], Storage]]:
    """Each parameter of the plain model, however a library has since cut or merged it. Some may be empty."""
    _refuse("the model", (framework.unreadable_model(model) for framework in FRAMEWORKS))
    prefixes: dict[int, list[str]] = defaultdict(list)
    for prefix, module in named_modules(model):
        prefixes[id(module)].append(prefix)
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
    # A wrapper may also hold modules that are no part of the model, and so have no name.
    return [
        (names, held) for names, held in merged if names and not _is_left_out(model, held.parameter)
    ] + found


def _refuse(what: str, reasons: Iterator[str | None]) -> None:
    if why := next(filter(None, reasons), None):
        raise CouldNotRun(f"gradsnap cannot read {what}: {why}")


def storage_of(name: str, tensor: Tensor) -> Storage:
    return next(filter(None, (framework.storage(tensor) for framework in FRAMEWORKS)))(name, tensor)
