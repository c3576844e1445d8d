"""The probe for operations whose gradient jumps."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from gradsnap.observe.perturb import near_ties

aten = torch.ops.aten
Jumps = Iterable[Tensor | float]
Arguments = dict[str, Any]

_PRODUCTS = {aten.mm, aten.addmm, aten.bmm, aten.baddbmm, aten.mv, aten.addmv, aten.convolution}
# How far rounding can move a value, as a share of its size. Winograd's convolutions round ten times as much.
_WIDTH, _WINOGRAD_WIDTH = 4e-6, 3e-5
_LOW_ROUNDINGS = 6  # the same for a low precision, in its rounding units
# In a low precision a correct run makes only some of these flips. Each limit is four times its noise or more,
# so this share of their error, taken as noise, covers them all.
LOW_FLIPS_SHARE = 1 / 3
# Shared by all instances, since a forward pass and its recomputation may run under different ones.
_WIDTHS = WeakIdKeyDictionary()


def may_use_winograd(weight: Tensor, stride: list[int], dilation: list[int], groups: int) -> bool:
    """Whether a library may choose Winograd's algorithm or an FFT for this convolution."""
    return weight.ndim == 4 and min(weight.shape[2:]) > 1 and {*stride, *dilation, groups} == {1}


def _width(value: Any) -> float:
    """Zero unless it comes from weights or a product. Data, masks and grids are the same in every run."""
    if isinstance(value, Tensor):
        return _WIDTHS.get(value, _WIDTH if value.requires_grad else 0.0)
    return max(map(_width, value), default=0.0) if isinstance(value, list | tuple) else 0.0


def _hinges(given: Arguments) -> Jumps:
    """Where a class's score is one margin behind a target's."""
    scores = torch.atleast_2d(given["self"])
    targets = given["target"].reshape(len(scores), -1)
    listed = (targets >= 0).cumprod(1).bool()  # several targets end at the first -1
    edges = scores.gather(1, targets.clamp(min=0)).where(listed, torch.inf) - given.get("margin", 1)
    return edges.split(1, 1) if given["self"].ndim == 2 else edges[0]


# For each operation, the argument that decides, and the values at which it jumps. Autograd writes the
# gradients of clamp, maximum, abs, and the L1 and ranking losses with comparisons and signs.
_STEPS: dict[Any, tuple[str, Callable[[Arguments], Jumps]]] = {
    op: (argument, jumps)
    for ops, argument, jumps in [
        ("relu relu_ sign sgn heaviside _prelu_kernel_backward", "self", lambda _: [0]),
        ("leaky_relu_backward rrelu_with_noise_backward", "self", lambda _: [0]),
        ("elu_backward", "self_or_result", lambda _: [0]),
        ("threshold threshold_ threshold_backward", "self", lambda given: [given["threshold"]]),
        ("hardtanh_backward", "self", lambda given: [given["min_val"], given["max_val"]]),
        ("hardswish_backward hardsigmoid_backward", "self", lambda _: [-3, 3]),
        ("hardshrink hardshrink_backward softshrink_backward", "self", lambda g: [-g["lambd"], g["lambd"]]),
        ("gt ge lt le", "self", lambda given: [given["other"]]),
        ("floor floor_ ceil ceil_ trunc trunc_ frac", "self", lambda given: [given["self"].round()]),
        ("round round_", "self", lambda given: [] if "decimals" in given else [given["self"].floor() + 0.5]),
        ("remainder fmod", "self", lambda g: [(g["self"] / g["other"]).round() * g["other"]]),
        ("multi_margin_loss_backward multilabel_margin_loss_backward", "self", _hinges),
        ("smooth_l1_loss_backward", "self", lambda given: [] if given["beta"] else [given["target"]]),
        ("_cdist_backward", "x1", lambda given: given["x2"].split(1, -2) if given["p"] == 1 else []),
        ("_pdist_backward", "self", lambda given: given["self"].split(1) if given["p"] == 1 else []),
        ("grid_sampler_2d_backward grid_sampler_3d_backward", "grid", lambda given: [_pixels(given)]),
    ]
    for op in (getattr(aten, name) for name in ops.split())
}
_COMPARISONS = {aten.gt, aten.ge, aten.lt, aten.le}
# These pick elements, and return their indices. A pool's count over its last dimensions, flattened.
_POOLS = {
    **dict.fromkeys([aten.max_pool2d_with_indices, aten.adaptive_max_pool2d, aten.fractional_max_pool2d], 2),
    **dict.fromkeys([aten.max_pool3d_with_indices, aten.adaptive_max_pool3d, aten.fractional_max_pool3d], 3),
}
_ORDERS = {aten.sort, aten.topk}
_PICKS = {aten.max, aten.min, aten.argmax, aten.argmin, aten.median, aten.nanmedian, aten.kthvalue}
_PICKS |= {aten.cummax, aten.cummin, *_POOLS, *_ORDERS}


def _pixels(given: Arguments) -> Tensor:
    """The nearest pixel's centre, in a sampling grid's units."""
    grid, corners = given["grid"], given["align_corners"]
    half = (grid.new_tensor(given["input"].shape[:1:-1]) - int(corners)) / 2
    shift = 0.0 if corners else 0.5
    return (((grid + 1) * half - shift).round() + shift) / half - 1


class FlippedTies(TorchDispatchMode):
    """Takes the other side of every decision that is within rounding of a tie: fp32's, or a coarser `roundoff`.

    A correct run may land on either side, and the gradient jumps there. Enter it around both passes.
    It draws no random numbers, so a recomputed forward pass decides as the first did.
    """

    supports_higher_order_operators = True

    def __init__(self, roundoff: float = 0.0) -> None:
        super().__init__()
        self._least_width = _LOW_ROUNDINGS * roundoff
        self.met_one = False  # whether it has seen an operation that it may flip
        self._unread_indices = WeakIdKeyDictionary()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not hasattr(func, "overloadpacket"):
            return func(*args, **(kwargs or {}))  # such as flex attention, which runs whole
        if any(kind.__torch_dispatch__ is not Tensor.__torch_dispatch__ for kind in types):
            return NotImplemented  # a wrapper such as DTensor comes back with its plain tensors
        kwargs, family = kwargs or {}, func.overloadpacket
        if self._unread_indices:
            self.met_one |= any(
                isinstance(a, Tensor) and a in self._unread_indices for a in tree_leaves(args)
            )
        width = max(_width(args), _WIDTH if family in _PRODUCTS else 0.0)
        if family is aten.convolution and may_use_winograd(args[1], args[3], args[5], args[8]):
            width = _WINOGRAD_WIDTH
        if not width:
            return func(*args, **kwargs)
        flip = _step if family in _STEPS else _pick if family in _PICKS else family is aten.eq and _winners
        given = _by_name(func, args, kwargs) if flip else {}
        if flip and _can_flip(func, given):
            result = flip(func, given, max(width, self._least_width))
            if func is aten.max.dim and not torch.is_grad_enabled():
                # A softmax written by hand takes only the values, which do not jump.
                self._unread_indices[result[1]] = None
            else:
                self.met_one = True
        else:
            result = func(*args, **kwargs)
        if not family.__name__.endswith("_like") and not family.__name__.startswith("new_"):
            for value in result if isinstance(result, list | tuple) else [result]:
                if isinstance(value, Tensor) and value.is_floating_point():
                    _WIDTHS[value] = width
        return result


def _by_name(func: Any, args: Any, kwargs: Arguments) -> Arguments:
    declared = func._schema.arguments
    defaults = {
        argument.name: argument.default_value for argument in declared if argument.has_default_value()
    }
    return defaults | dict(zip((argument.name for argument in declared), args, strict=False)) | kwargs


def _can_flip(func: Any, given: Arguments) -> bool:
    values = given[_STEPS[func.overloadpacket][0] if func.overloadpacket in _STEPS else "self"]
    dense = isinstance(values, Tensor) and values.layout == torch.strided and not values.is_nested
    writes_out = any(argument.is_out for argument in func._schema.arguments)
    return dense and values.is_floating_point() and values.numel() > 0 and not (values.is_meta or writes_out)


def _call(func: Any, given: Arguments, **changed: Tensor) -> Any:
    given, declared = given | changed, func._schema.arguments
    positional = [given[argument.name] for argument in declared if not argument.kwarg_only]
    return func(*positional, **{a.name: given[a.name] for a in declared if a.kwarg_only})


def _in_gradient_formula(*operands: Any) -> bool:
    """Autograd's formulas work on saved tensors, which require a gradient, while none is being recorded."""
    saved = any(isinstance(operand, Tensor) and operand.requires_grad for operand in operands)
    return saved and not torch.is_grad_enabled()


def _step(func: Any, given: Arguments, width: float) -> Any:
    """Move the values that are nearly at a discontinuity to its other side."""
    family = func.overloadpacket
    name, jumps = _STEPS[family]
    values = given[name]
    if family is aten.threshold_backward and not (values < given["threshold"]).any():
        return _call(func, given)  # a ReLU's result, which was flipped on the way forward
    if family in _COMPARISONS and not _in_gradient_formula(values, given["other"]):
        plain = _call(func, given)
        if plain.all() or not plain.any():
            return plain  # a bound that all keep, as in an assertion that probabilities are at most 1
    if given.get("self_is_result") and (slope := given.get("negative_slope")):
        values = values.where(values > 0, values / slope)
    result = _call(func, given, **{name: near_ties.across(values, jumps(given), width)})
    return given[name].copy_(result) if family.__name__.endswith("_") else result


def _winners(func: Any, given: Arguments, width: float) -> Tensor:
    """The gradients of amax, a whole tensor's median and the like go to the elements that equal the result."""
    equal, one, other = _call(func, given), given["self"], given["other"]
    if not isinstance(other, Tensor) or not _in_gradient_formula(one, other):
        return equal
    values, result = (one, other) if one.numel() >= other.numel() else (other, one)
    near = near_ties.near(values, result, width) & ~equal
    reduced = [axis for axis, stride in enumerate(result.expand_as(equal).stride()) if not stride]
    # Where the rivals of a winner are not known, it shares its gradient with them.
    return near | (equal & ~near.any(reduced, keepdim=True) if reduced else equal)


def _pick(func: Any, given: Arguments, width: float) -> Any:
    """Pick again, with values that nearly tie in reverse order."""
    family, values, plain = func.overloadpacket, given["self"], _call(func, given)
    only_indices = family in (aten.argmax, aten.argmin)
    if not values.ndim or (isinstance(plain, Tensor) and not only_indices):
        return plain
    dim = given.get("dim")

    def at(indices: Tensor) -> Tensor:
        if family in _POOLS:
            first = -_POOLS[family]
            return values.flatten(first).gather(-1, indices.flatten(first)).view_as(indices)
        if dim is None:
            return values.take(indices)
        return values.gather(dim, indices if indices.ndim == values.ndim else indices.unsqueeze(dim))

    indices = plain if only_indices else plain[1]
    chosen, picked = indices, at(indices).view_as(indices)
    for keys in near_ties.reversed_orders(values, width, break_ties=family not in _ORDERS):
        samples = {name: given[name].double() for name in given.keys() & {"random_samples"}}
        again = _call(func, given, self=keys, **samples)
        again = again if only_indices else again[1]
        moved = at(again).view_as(indices) != picked
        if family in _ORDERS:
            moved = moved.any(dim, keepdim=True)  # whole rows, which must stay permutations
        else:
            moved |= near_ties.by_chance((again != indices) & ~moved & (picked != 0))
        chosen = torch.where(moved, again, chosen)
    indices.copy_(chosen)
    if not only_indices:
        plain[0].copy_(at(indices).view_as(indices))
    return plain
