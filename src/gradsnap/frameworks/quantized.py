"""Frozen weights that are quantized in a tensor subclass, as torchao's are. Each tensor inside counts as a weight."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from gradsnap.frameworks.adapter import Framework, Held, Place, Storage


def is_quantized(values: Tensor) -> bool:
    """Whether it holds integers or FP8, itself or inside."""
    held = [values] if values.is_nested else [inner for _, inner in _inside(values, "")]
    return any(not inner.is_floating_point() or inner.itemsize == 1 for inner in held)


def _inside(values: Any, name: str) -> Iterator[tuple[str, Tensor]]:
    if not is_traceable_wrapper_subclass(values):
        yield name, values
        return
    for attribute in values.__tensor_flatten__()[0]:
        if isinstance(inner := getattr(values, attribute), Tensor):
            yield from _inside(inner, f"{name}.{attribute}")


class _InnerStorage(Storage):
    def __init__(self, name: str, parameter: Tensor, inner: Tensor) -> None:
        super().__init__(name, parameter)
        self._inner = inner

    def shape(self) -> tuple[int, ...]:
        return tuple(self._inner.shape)

    def weight(self) -> Held:
        return self.locate(self._inner)


def _is_wrapped(parameter: Tensor) -> bool:
    return (
        is_traceable_wrapper_subclass(parameter) and not parameter.requires_grad and is_quantized(parameter)
    )


def is_quantized_shard(parameter: Tensor) -> bool:
    """Nothing says where the tensors inside such a shard lie in the whole."""
    return isinstance(parameter, DTensor) and _is_wrapped(parameter._local_tensor)


def _inner_weights(model: nn.Module) -> Iterator[tuple[list[Place], Storage]]:
    places: dict[Tensor, list[Place]] = {}
    for module in model.modules():
        for name, parameter in module._parameters.items():
            if parameter is not None and not isinstance(parameter, DTensor) and _is_wrapped(parameter):
                places.setdefault(parameter, []).append((module, name))
    for wrapper, held in places.items():
        for suffix, inner in _inside(wrapper, ""):
            yield (
                [(module, name + suffix) for module, name in held],
                _InnerStorage(held[0][1], wrapper, inner),
            )


FRAMEWORK = Framework(merged=_inner_weights)
