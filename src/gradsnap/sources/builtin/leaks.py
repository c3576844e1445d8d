"""After a run fails, find out by trying whether one document's tokens reach another in the same row."""

import contextlib
import functools
from typing import Any

import torch
from torch import Tensor, nn

from gradsnap.diagnosis.cause import Cause
from gradsnap.frameworks.walking import named_modules, unwrap
from gradsnap.golden.keys import key_of
from gradsnap.judge.comparison import Comparison
from gradsnap.launch import collective
from gradsnap.observe.instruments.projection import project
from gradsnap.precision import ROUNDOFF
from gradsnap.sources.builtin.context import Batch, Context
from gradsnap.sources.builtin.step import Loop, Replay
from gradsnap.sources.builtin.tasks.language_model import TokenLoss

_WIDTH = 16
# Other tokens can change a kernel's shapes, as in a mixture of experts, and so its rounding.
_ROUNDINGS, _LEAST_CHANGE = 16, 1e-4
# For each module and micro-batch, sketches of the input and the output at the later documents' tokens.
Seen = dict[tuple[str, int], tuple[Tensor, Tensor]]


def leak_causes(replay: Replay, comparison: Comparison) -> list[Cause]:
    """Collective. It runs the model under test twice more, the second time with other first documents."""
    context, failure = replay.context, comparison.first_failure
    # In FP8 a whole tensor shares one scale, so every token moves every other.
    if failure is None or context.run.layout == "padded" or context.precision.noise == "fp8":
        return []
    outputs = (failure.results.get(key_of(kind, step=failure.phase.step)) for kind in ("logits", "loss"))
    if not any(result and result.status == "fail" for result in outputs):
        return []
    batches = replay.task.microbatches(failure.phase.step, context)
    if not any(collective.gather(any(_later_documents(batch).any() for batch in batches))):
        return []
    before, after = _watch(replay, batches), _watch(replay, [*map(_with_other_first_document, batches)])
    least = max(_LEAST_CHANGE, _ROUNDINGS * ROUNDOFF[context.precision.noise])
    # A module finishes before the one around it, so the first is the innermost.
    leaking = (
        place[0]
        for place, (given, returned) in before.items()
        if place in after and not _moved(given, after[place][0], least / 8)
        if _moved(returned, after[place][1], least)
    )
    name = next(filter(None, collective.gather(next(leaking, None))), None)
    if name is None:
        return []
    text = (
        f"state crosses documents in {name}: given the same input for a packed document, it returns something "
        "else when only the document before it changes. Its mask, convolution or recurrence ignores the "
        "boundaries. Train this model on padded rows, or with kernels that keep documents apart"
    )
    return [Cause("forward", "the forward pass computes another function"), Cause("sequences", text)]


def _later_documents(batch: Batch) -> Tensor:
    rows = batch["positions"][..., 0]
    laid_out_alike = rows.ndim == 2 and getattr(batch.get("input_ids"), "shape", None) == rows.shape
    return (rows >= 0) & (rows != rows[..., :1]) & laid_out_alike


def _with_other_first_document(batch: Batch) -> Batch:
    rows, ids = batch["positions"][..., 0], batch.get("input_ids")
    if ids is None or rows.ndim != 2 or ids.shape != rows.shape:
        return batch
    return batch | {"input_ids": ids.flip(1).where((rows >= 0) & (rows == rows[:, :1]), ids)}


def _moved(one: Tensor, other: Tensor, share: float) -> bool:
    return bool(((one - other).norm(dim=1) > share * one.norm(dim=1)).any())


def _watch(replay: Replay, batches: list[Batch]) -> Seen:
    context, seen = replay.context, Seen()
    with contextlib.ExitStack() as stack:
        for name, module in named_modules(replay.model):
            # One with no parameters may only stand in for another rank's.
            if name and unwrap(module) is module and any(True for _ in module.parameters()):
                keep = functools.partial(_keep, seen, context, batches, name)
                stack.enter_context(module.register_forward_hook(keep, with_kwargs=True))
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        torch.manual_seed(0)
        if schedule := context.shared(Loop).schedule:
            schedule(batches, lambda logits, batch: context.shared(TokenLoss).total(logits, batch["targets"]))
        else:
            for batch in batches:
                with torch.no_grad(), context.forward_pass(batch):
                    replay.task.forward(replay.model, batch, context)
    return seen


def _keep(
    seen: Seen,
    context: Context,
    batches: list[Batch],
    name: str,
    module: nn.Module,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    output: Any,
) -> None:
    number = next((number for number, batch in enumerate(batches) if batch is context.batch), None)
    if number is None:
        return
    later = _later_documents(batches[number])

    def sketch(values: Any) -> Tensor | None:
        """Of a plain tensor that is laid out by token."""
        if type(values) is not Tensor or values.shape[:2] != later.shape or not later.any():
            return None
        return project(values[later].reshape(int(later.sum()), -1), _WIDTH)

    given = [each for each in map(sketch, (*args, *kwargs.values())) if each is not None]
    returned = sketch(output[0] if isinstance(output, tuple | list) and output else output)
    if given and returned is not None:
        seen[name, number] = (torch.stack(given, 2), returned)  # the last call: a pipeline's first is a trial
