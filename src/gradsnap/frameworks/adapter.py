"""What gradsnap must know of a training library. No adapter imports an optional package."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor, nn


class Box(NamedTuple):
    """What a rank holds of a tensor of `shape`. Writing to `values` changes the tensor."""

    values: Tensor
    offset: tuple[int, ...]
    shape: tuple[int, ...]

    def boxes(self) -> Iterator["Box"]:
        yield self


class FlatRange(NamedTuple):
    """The elements from `start` on of a tensor of `shape`, flattened."""

    values: Tensor
    start: int
    shape: tuple[int, ...]

    def boxes(self) -> Iterator[Box]:
        """As views: at most the end of one slice, some whole ones, and the start of another, on each axis."""
        done, count = 0, self.values.numel()
        strides = [math.prod(self.shape[axis + 1 :]) for axis in range(len(self.shape))]
        if count and not strides:
            yield Box(self.values.view(()), (), ())
        while strides and done < count:
            at = self.start + done
            offset = tuple(at // stride % size for stride, size in zip(strides, self.shape, strict=True))
            axis = next(i for i, stride in enumerate(strides) if at % stride == 0 and stride <= count - done)
            length = min((count - done) // strides[axis], self.shape[axis] - offset[axis])
            part = self.values[done : done + length * strides[axis]]
            yield Box(part.view(*(1,) * axis, length, *self.shape[axis + 1 :]), offset, self.shape)
            done += len(part)


class Interleaved(NamedTuple):
    """Several boxes, which lie end to end along `dim` of `values`. `parts` gives each one's length and offset."""

    values: Tensor
    dim: int
    parts: list[tuple[int, tuple[int, ...]]]
    shape: tuple[int, ...]

    def boxes(self) -> Iterator[Box]:
        views = self.values.split([length for length, _ in self.parts], self.dim)
        return (Box(view, offset, self.shape) for view, (_, offset) in zip(views, self.parts, strict=True))


Held = Box | FlatRange | Interleaved
Place = tuple[nn.Module, str]  # a module, and its name for a parameter


class Storage:
    """Where one parameter's weight and gradient lie on this rank. By default, whole and in the parameter."""

    def __init__(self, name: str, parameter: Any) -> None:
        self.name, self.parameter = name, parameter

    def shape(self) -> tuple[int, ...]:
        """Of the whole parameter."""
        return tuple(self.parameter.shape)

    def weight(self) -> Held:
        """What the optimizer updates: the master copy, if there is one."""
        return self.locate(self.parameter)

    def copies(self) -> list[Held]:
        """Where else this rank holds the weight, such as in the dtype that the forward pass reads."""
        return []

    def gradient_tensor(self) -> Tensor | None:
        """Raises CouldNotRun at a moment when the library's gradients cannot be read."""
        # With a `main_grad`, Transformer Engine and Megatron leave a placeholder in `.grad`.
        found = (getattr(self.parameter, name, None) for name in ("main_grad", "decoupled_grad", "grad"))
        return next((gradient for gradient in found if gradient is not None), None)

    def settle(self, gradient: Tensor) -> Tensor:
        """Finish a reduction that is still pending. Called on every rank that has the parameter."""
        return gradient

    def locate(self, tensor: Tensor) -> Held:
        """`tensor` is the parameter, or its settled gradient."""
        values = tensor.detach()
        if values.is_sparse:
            has_every_row = values.is_coalesced() and values.values().shape == values.shape
            values = values.values() if has_every_row else values.to_dense()
        return Box(values, (0,) * values.ndim, tuple(values.shape))


@dataclass(frozen=True)
class Framework:
    # Wrapper classes by name, each with the attribute that holds what it wraps.
    wrappers: dict[str, str] = field(default_factory=dict)
    # Given the model: parameters in a flat buffer that cannot be located from themselves, each with its places.
    merged: Callable[[Any], Iterable[tuple[list[Place], Storage]]] = lambda model: ()
    # Given the model, or one parameter: why it cannot be read and what to do, if so.
    unreadable_model: Callable[[Any], str | None] = lambda model: None
    unreadable: Callable[[Any], str | None] = lambda parameter: None
    # Given one module: whether it is a wrapper without which the parameters inside cannot be located.
    keeps_layout: Callable[[Any], bool] = lambda module: False
    # Given one module: pairs of a parameter that it shows, and the one behind it that trains.
    shown_and_trained: Callable[[Any], Iterable[tuple[Tensor, nn.Parameter]]] = lambda module: ()
    # Given a parameter: the class that locates it, if it is this library's.
    storage: Callable[[Any], type[Storage] | None] = lambda parameter: None
    # Called with each module, around the writing of new weights.
    before_loading: Callable[[Any], None] = lambda module: None
    after_loading: Callable[[Any], None] = lambda module: None
