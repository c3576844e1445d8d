"""What crosses the cuts between a pipeline's stages, read off the autograd graph of a dry run."""

import functools
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from gradsnap.errors import CouldNotRun
from gradsnap.observe.instruments.autograd_graph import graph_nodes
from gradsnap.observe.structure import find_blocks
from gradsnap.sources.builtin.context import Context
from gradsnap.sources.builtin.strategies.dry_run import dry_run, dry_run_model, longest_row
from gradsnap.sources.builtin.tasks.language_model import logits_of

_TOKENS = 64  # one rank holds the activations of every stage


@dataclass
class Cuts:
    # For each block that returns a tuple, how many things follow its hidden states.
    extras: dict[int, int] = field(default_factory=dict)
    # For parameters outside the blocks, the stages whose results depend on them.
    readers: dict[str, set[int]] = field(default_factory=dict)


def hidden_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    """A block's hidden states are the first tensor that it is given."""
    found = (kwargs.get("hidden_states"), *args, *kwargs.values())
    return next(value for value in found if isinstance(value, Tensor))


@dry_run("pp")
def find_cuts(context: Context, stage_of: list[int]) -> Cuts:
    """`stage_of` has an entry for each block. Raises CouldNotRun if more than the hidden states would cross."""
    model, batch = dry_run_model(context), {"input_ids": longest_row(context)[:, :_TOKENS]}
    prefix, blocks = find_blocks(model)
    trace = _Trace(type(model).__name__, stage_of)
    for index, block in enumerate(blocks):
        block.register_forward_pre_hook(functools.partial(trace.enter, index), with_kwargs=True)
        block.register_forward_hook(functools.partial(trace.leave, index))
    logits = logits_of(model, batch)
    if trace.called != [*range(len(blocks))]:
        raise trace.refusal("does not run each of its blocks once, in order")

    cuts, named = Cuts(trace.extras), list(model.named_parameters(remove_duplicate=False))
    for stage, end in enumerate([*trace.ends, logits]):
        leaves = {id(node.variable) for node in graph_nodes(end) if hasattr(node, "variable")}
        crosses = any(id(start) in leaves for start in trace.starts[: max(0, stage - 1)])
        for name in (name for name, parameter in named if id(parameter) in leaves):
            if name.startswith(f"{prefix}."):
                crosses |= stage_of[int(name.removeprefix(f"{prefix}.").partition(".")[0])] != stage
            else:
                cuts.readers.setdefault(name, set()).add(stage)
        if crosses:
            raise trace.refusal("has later blocks that also read what earlier ones computed")
    if trace.has_extra_values:
        _require_extras_unused(model, batch, logits, trace)
    return cuts


class _Trace:
    """Hooks that cut the graph where a stage starts."""

    def __init__(self, model_name: str, stage_of: list[int]) -> None:
        self._model_name, self._stage_of = model_name, stage_of
        self.called: list[int] = []
        self.ends: list[Tensor] = []  # of each stage but the last
        self.starts: list[Tensor] = []  # of each stage but the first
        self.extras: dict[int, int] = {}
        self.has_extra_values = self.drop_extras = False
        self._output = torch.empty(0)

    def refusal(self, reason: str) -> CouldNotRun:
        return CouldNotRun(
            f"pp passes one tensor from each block to the next, and {self._model_name} {reason}. "
            "Plug in your own with --strategy FILE.py:NAME."
        )

    def _starts_stage(self, index: int) -> bool:
        return 0 < index < len(self._stage_of) and self._stage_of[index] != self._stage_of[index - 1]

    def enter(self, index: int, block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.called.append(index)
        if not self._starts_stage(index):
            return None
        hidden = hidden_of(args, kwargs)
        if not torch.equal(hidden.nan_to_num(), self._output.nan_to_num()):
            raise self.refusal("changes the hidden states between its blocks")
        self.ends.append(hidden)
        self.starts.append(hidden.detach().requires_grad_())
        start = self.starts[-1].clone()  # a block may write to its input
        args = tuple(start if value is hidden else value for value in args)
        return args, {name: start if value is hidden else value for name, value in kwargs.items()}

    def leave(self, index: int, block: nn.Module, args: Any, output: Any) -> Any:
        hidden, *extras = output if isinstance(output, tuple | list) else (output,)
        if not isinstance(hidden, Tensor):
            raise self.refusal(f"has blocks that return a {type(hidden).__name__}")
        self._output = hidden.detach().clone()
        if hidden is not output:
            self.extras[index] = len(extras)
        self.has_extra_values |= any(extra is not None for extra in extras)
        if self.drop_extras and extras and self._starts_stage(index + 1):
            return hidden, *[None] * len(extras)
        return None


def _require_extras_unused(model: nn.Module, batch: dict[str, Tensor], logits: Tensor, trace: _Trace) -> None:
    """The graph does not show what has no gradient, such as a sparse attention's choice of keys."""
    refusal = trace.refusal("has later blocks that need the rest of the tuple that earlier ones return")
    trace.drop_extras = True
    try:
        again = logits_of(model, batch)
    except Exception:
        raise refusal from None
    if not torch.allclose(again, logits, rtol=1e-3, atol=1e-3, equal_nan=True):
        raise refusal
