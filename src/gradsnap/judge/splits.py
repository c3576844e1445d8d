"""Whether a run split its rows in a way that the golden is good for. Where it did not, a difference proves nothing.

Results still decide: a run that matches under another split, as with synchronised batch norm, passes.
"""

import dataclasses
import shlex
import weakref
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from gradsnap.golden.keys import key_of, parse_key
from gradsnap.launch import collective
from gradsnap.reports.report import Report, failures
from gradsnap.sources.builtin.context import Context
from gradsnap.sources.builtin.registry import TASKS
from gradsnap.sources.builtin.tasks.splitting import rows_of_rank
from gradsnap.sources.builtin.tasks.task import Task


@dataclass(frozen=True)
class Part:
    """The rows of one forward pass."""

    size: int
    rows: tuple[int, ...] | None  # if they were recognised
    other_width: bool = False  # than the golden's batch has
    pack: int | None = None  # tells packs apart, where rows have been joined into a longer one


def _dealt(total: int, split: int) -> set[tuple[int, ...]]:
    return {tuple(range(part, total, split)) for part in range(min(split, total))}


def _objection(task: Task, source: str, step: int, parts: set[Part], built_in: bool) -> str | None:
    entry, total = task.reader.manifest.task, task.row_count(step)
    recorded, known = _dealt(total, entry.split), {part.rows for part in parts if part.rows}
    if {row for rows in known for row in rows} == set(range(total)):
        count, other_parts = len(known), known != recorded
    elif all(part.rows for part in parts):
        return None  # rows were lost, which no split explains
    elif packs := {part.pack for part in parts} - {None}:
        count, other_parts = len(packs), len(packs) != len(recorded)
        known = _dealt(total, count)
    else:
        sizes = {part.size for part in parts}
        count = -(-total // max(sizes))
        other_parts = count != entry.split and not sizes <= set(map(len, recorded))
        known = _dealt(total, count)
    other_width = entry.sees_padding and any(part.other_width for part in parts)
    if not (entry.rows_interact and other_parts) and not (
        other_width and built_in and count > 1 == entry.split
    ):
        return _PADDING if other_width else None
    case = " --case FILE.py:NAME" * TASKS[entry.kind].from_case
    name = source.rstrip("/").rpartition("/")[2] if "://" in source else source.rstrip("/")
    command = shlex.join(
        ["snap", "record", "--from", source, "--split", str(count), "--out", f"{name}-split{count}"]
    )
    remedy = f"Record one for this run: {command}{case}"
    if known != _dealt(total, count):
        advice = f"Deal the rows as batch() does, with rows[part::{count}] in each part."
        remedy = advice if count == entry.split else f"{advice} {remedy}"
    cause = (
        "how its rows are split" if entry.rows_interact else "its padding, and so on how its rows are split"
    )
    return (
        f"This model's loss depends on {cause}. The golden is good for {_parts(entry.split)}, and this run has "
        f"{_parts(count)}{' of other rows' * (count == entry.split)}.\n{remedy}"
    )


_PADDING = (
    "This model's results depend on its padding, and this run pads its rows otherwise than the golden.\n"
    "Keep the width that batch() gives, in the padded layout."
)
_FILLER = (
    "This model's loss counts every token that no mask hides, and this run adds filler to its packs.\n"
    "Drop --pack-multiple, or use the padded layout."
)
_SHARES = (
    "The golden weighs each part's auxiliary loss by its share of the targets, as rescale_loss does. "
    "Adding it whole for each rank or micro-batch counts it too often."
)


def _parts(count: int) -> str:
    return f"{count} part{'s' * (count > 1)}"


def excused(report: Report, objection: str | None) -> Report:
    """Wrong weights, and results that are absent or not finite, fail under any split."""
    failing = failures(report)
    structural = any(
        check.name in ("missing", "shape", "non_finite") and not check.passed
        for t in failing
        for check in t.checks
    )
    if (
        not objection
        or report.verdict != "fail"
        or structural
        or any(parse_key(t.name).kind == "weight" for t in failing)
    ):
        return report
    blank: dict[str, Any] = dict.fromkeys(
        ("first_step", "first_module", "token_errors", "detectable_scale_error")
    )
    return dataclasses.replace(
        report,
        verdict="error",
        reason=objection,
        tensors=[],
        checks=[],
        diagnosis=[],
        notes=[],
        unexercised=[],
        **blank,
    )


def objection_to_run(task: Task, context: Context) -> str | None:
    """For one of our own runs. Collective."""
    manifest = task.reader.manifest
    if not (manifest.task.rows_interact or manifest.task.sees_padding):
        return None
    own, fills_packs = set(), False
    for batch in task.microbatches(1, context):
        positions = batch["positions"]
        rows = set((positions[..., 0] if positions.ndim > 1 else positions).flatten().tolist())
        width = manifest.tensors[key_of("batch", "input_ids")].shape[1] if context.task.tokens else None
        other_width = width is not None and (context.run.layout != "padded" or positions.shape[1] != width)
        fills_packs |= context.run.layout != "padded" and -1 in rows and len(rows) > 1
        if real := tuple(sorted(rows - {-1})):
            own.add(Part(len(real), real, other_width))
    parts, fills_packs = set().union(*collective.gather(own)), any(collective.gather(fills_packs))
    objection = _objection(task, context.run.golden, 1, parts, context.run.layout == "padded")
    return objection or (_FILLER if fills_packs else None)


class FedRows:
    """Sees which rows a user's own loop gives to each forward pass. Idle unless the golden depends on that."""

    def __init__(self, task: Task, source: str) -> None:
        entry = task.reader.manifest.task
        self._task, self._source, self._active = task, source, entry.rows_interact or entry.sees_padding
        self._watched: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._parts: set[Part] = set()
        self.step = 1
        self.objection: str | None = None  # to the step last judged

    def watch(self, model: nn.Module) -> None:
        def before(module: nn.Module, args: Any, kwargs: Any) -> None:
            if torch.is_grad_enabled() and not torch.compiler.is_compiling():  # it would break the graph
                given = [*args, *kwargs.values()]
                self.see(
                    [v for item in given for v in (item.values() if isinstance(item, Mapping) else [item])]
                )

        self._parts = set()
        if self._active and model not in self._watched and not isinstance(model, torch.jit.ScriptModule):
            self._watched.add(model)
            model.register_forward_pre_hook(before, with_kwargs=True)

    def see(self, values: Iterable[Any]) -> None:
        tensors = (
            [v for v in values if type(v) is Tensor and v.ndim and v.numel() and not v.is_meta]
            if self._active
            else []
        )
        if not tensors:
            return
        stored, first = self._task.stored_batch(self.step).values(), tensors[0]
        found = (part for given in tensors for whole in stored if (part := _recognise(given, whole)))
        widths = {whole.shape[1] for whole in stored if whole.ndim > 1}
        joined = first.ndim == 2 and len(first) == 1 and first.shape[1] > max(widths, default=0)
        pack = hash(tuple(first[0].tolist())) if joined and self._task.has_labels else None
        unknown = Part(len(first), None, not {*first.shape[1:2]} <= widths, pack)
        self._parts.add(unknown if pack is not None else next(found, unknown))

    def judge(self, report: Report, step: int, share: tuple[int, int] | None) -> Report:
        """Collective. `share` is the dp_rank and dp_size that this rank took its rows with."""
        if not self._active:
            return report
        taken = tuple(max(0, row) for row in rows_of_rank(self._task.row_count(step), *(share or (0, 1))))
        own, self._parts = self._parts or {Part(len(taken), taken)}, set()
        self.objection = _objection(
            self._task, self._source, step, set().union(*collective.gather(own)), False
        )
        entry = self._task.reader.manifest.task
        report.notes += [_SHARES] * (
            report.verdict == "fail" and entry.split > 1 and entry.auxiliary_weight > 0
        )
        return excused(report, self.objection)


def _recognise(given: Tensor, whole: Tensor) -> Part | None:
    """`given` as some rows of `whole`, if those all differ. It may be cast, and padded to another width."""
    alike = given.ndim == whole.ndim > 1 and given.is_floating_point() == whole.is_floating_point()
    if not alike or given.shape[2:] != whole.shape[2:]:
        return None
    width = min(given.shape[1], whole.shape[1])

    def prints(values: Tensor) -> list[bytes]:
        return [row.numpy().tobytes() for row in values.detach()[:, :width].to("cpu", given.dtype).double()]

    numbers = {row: number for number, row in enumerate(prints(whole))}
    rows = [numbers[row] for row in prints(given) if row in numbers]
    if len(numbers) < len(whole) or len(rows) < len(given):
        return None
    return Part(len(rows), tuple(sorted(rows)), given.shape[1] != whole.shape[1])
