"""See through every framework's wrappers, at any depth."""

from collections.abc import Iterator

from torch import Tensor, nn

from gradsnap.errors import InputError
from gradsnap.frameworks.adapter import Storage
from gradsnap.frameworks.registry import FRAMEWORKS

_WRAPPED_CHILD = {name: child for framework in FRAMEWORKS for name, child in framework.wrappers.items()}
_UNREADABLE = {name: why for framework in FRAMEWORKS for name, why in framework.unreadable.items()}


def _inner(module: nn.Module) -> nn.Module | None:
    for kind in type(module).__mro__:
        if kind.__name__ in _UNREADABLE:
            raise InputError(
                f"{_UNREADABLE[kind.__name__]}, which gradsnap cannot read. Use FSDP2 (fully_shard), "
                "or save the full gradients to a safetensors file and run `snap diff`."
            )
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
    """Each parameter once, with all the names that it is tied under."""
    found: dict[int, tuple[list[str], nn.Parameter]] = {}
    pairs = (pair for module in model.modules() for f in FRAMEWORKS for pair in f.stand_ins(module))
    behind = {id(shown): parameter for shown, parameter in pairs}
    for prefix, module in named_modules(model):
        for name, parameter in module._parameters.items():
            # Transformer Engine keeps empty placeholders where there is no bias.
            if parameter is not None and parameter.numel():
                parameter = behind.get(id(parameter), parameter)
                found.setdefault(id(parameter), ([], parameter))[0].append(join(prefix, name))
    return list(found.values())


def storage_of(name: str, tensor: Tensor) -> Storage:
    return next(filter(None, (framework.storage(tensor) for framework in FRAMEWORKS)))(name, tensor)
