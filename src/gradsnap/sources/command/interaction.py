"""Find out, by trying, whether a script lets one sample reach another, as batch norm or a contrastive loss does."""

import contextlib
import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes

from gradsnap.frameworks.walking import named_modules
from gradsnap.observe.calls import call_of, detached, map_tensors, split_arguments
from gradsnap.observe.instruments.autograd_graph import graph_nodes
from gradsnap.observe.instruments.precision import has_fp8_modules
from gradsnap.observe.instruments.projection import factors, project

# Other samples can change a kernel's shapes, as in a mixture of experts, and so its rounding.
_LEAST_CHANGE = {torch.bfloat16: 0.1, torch.float16: 0.02}
_LEAST_CHANGE_IN_FP32 = 0.01
_WIDTH = 16


def interacting_module(model: nn.Module, entry: nn.Module, arguments: dict[Any, Any]) -> str | None:
    """The first module whose output for the last sample changes when all the others become copies of it.

    This runs the model three times more, so it is for a process whose training is over.
    """
    call = call_of(arguments)
    count = len(first := next(iter(call.values())))
    # With as many tokens as samples, an axis of one could be taken for the other.
    if count < 2 or first.shape[1:] == (count,) or has_fp8_modules(model):
        return _batch_norm_in(model)
    copies = map_tensors(arguments, lambda path, v: v[-1:].expand_as(v).clone() if path in call else v)
    if copies is arguments:  # they are inside an object of the script's own
        return _batch_norm_in(model)
    try:
        # The repeat comes last, so that a buffer that drifts with each call has moved it furthest.
        usual, changed, again = (
            _last_sample(model, entry, given, count) for given in (arguments, copies, arguments)
        )
    except Exception:  # the script's own code, called where it never is, may do anything
        return _batch_norm_in(model)
    if not usual:  # no output has these rows, so they are no samples
        return _batch_norm_in(model)

    def moved(name: str, other: dict[str, tuple[Tensor, float]]) -> bool:
        sketch, least = usual[name]
        return name in other and bool((other[name][0] - sketch).norm() > least * sketch.norm())

    if any(moved(name, again) for name in usual) or not moved(list(usual)[-1], changed):
        return None
    return next(name for name in usual if moved(name, changed))


def _batch_norm_in(model: nn.Module) -> str | None:
    """Where no trial can be made."""
    for name, module in named_modules(model):
        if isinstance(module, nn.modules.batchnorm._BatchNorm) and module.training:
            return f"{name} ({type(module).__name__})"
    return None


def embeddings_in(output: Any) -> list[Tensor]:
    """The matrices among a module's outputs that gradients will reach."""
    found: dict[str, Tensor] = {}
    map_tensors(output, found.setdefault)
    return [v for v in found.values() if type(v) is Tensor and v.ndim == 2 and v.grad_fn is not None]


def mixes_samples(loss: Tensor, embeddings: list[Tensor]) -> bool:
    """Whether the loss's gradient for one sample's embedding depends on most others', as a contrastive loss's does."""
    if not embeddings:
        return False
    by_node = {values.grad_fn: values for values in embeddings}
    nodes = graph_nodes(loss, ends=by_node)
    rows = [by_node[n] for n in {n for node in nodes for n, _ in node.next_functions} if n in by_node]
    # These trials must not reach into the model, and a custom function may be good for one backward pass only.
    has_weights = any(hasattr(node, "variable") and node.variable.numel() > 1 for node in nodes)
    is_custom = any(isinstance(node, torch.autograd.function.BackwardCFunction) for node in nodes)
    behind = (graph_nodes(values) - {values.grad_fn} for values in rows)
    if (
        not rows
        or has_weights
        or is_custom
        or any(other.grad_fn in each for each in behind for other in rows)
    ):
        return False
    with torch.enable_grad(), contextlib.suppress(RuntimeError):  # some operators have no second derivative
        first = torch.autograd.grad(loss, rows, create_graph=True, materialize_grads=True)
        mixture = sum((g[-1] * factors(0, 0, g.shape[1], g.device).to(g)).sum() for g in first)
        second = torch.autograd.grad(
            torch.as_tensor(mixture), rows, retain_graph=True, materialize_grads=True
        )
        # Samples that come in pairs, as in preference tuning, stay together under any split.
        return any(len(g) > 2 and g.any(1).sum() > max(2, len(g) // 2) for g in second)
    return False


def _last_sample(
    model: nn.Module, entry: nn.Module, arguments: dict[Any, Any], count: int
) -> dict[str, tuple[Tensor, float]]:
    """For each module, as they finish: a sketch of its output for that sample, and the least change that counts."""
    seen: dict[str, tuple[Tensor, float]] = {}

    def keep(name: str, module: nn.Module, args: Any, output: Any) -> None:
        output = output[0] if isinstance(output, tuple) and output else output
        if type(output) is Tensor and output.is_floating_point() and output.shape[:1] == (count,):
            least = _LEAST_CHANGE.get(output.dtype, _LEAST_CHANGE_IN_FP32)
            with _disable_current_modes():
                seen.setdefault(
                    f"{name} ({type(module).__name__})", (project(output[-1].flatten(), _WIDTH), least)
                )

    devices = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    with contextlib.ExitStack() as stack, torch.random.fork_rng(devices):
        for name, module in dict(named_modules(model)).items():
            if name:
                stack.enter_context(module.register_forward_hook(functools.partial(keep, name)))
        args, kwargs = split_arguments(detached(arguments))
        entry(*args, **kwargs)
    return seen
