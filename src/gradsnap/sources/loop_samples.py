"""Recognise the golden's samples in what a user's loop gives to its model."""

import weakref
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from gradsnap.observe.instruments.instrument import Instrument
from gradsnap.observe.records import MicroBatch, StepRecord
from gradsnap.observe.snapshot.pieces import Snapshot
from gradsnap.sources.builtin.tasks.task import Task


class LoopSamples(Instrument):
    """Sees which rows a user's own loop gives to each forward pass. Idle unless the golden depends on that."""

    def __init__(self, task: Task) -> None:
        entry = task.reader.manifest.task
        self._task, self._active = task, entry.rows_interact or entry.sees_padding
        self._watched: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._seen: set[MicroBatch] = set()

    def watch(self, model: nn.Module) -> None:
        def before(module: nn.Module, args: Any, kwargs: Any) -> None:
            if torch.is_grad_enabled() and not torch.compiler.is_compiling():  # it would break the graph
                given = [*args, *kwargs.values()]
                self.see(
                    [v for item in given for v in (item.values() if isinstance(item, Mapping) else [item])]
                )

        self._seen = set()
        if self._active and model not in self._watched and not isinstance(model, torch.jit.ScriptModule):
            self._watched.add(model)
            model.register_forward_pre_hook(before, with_kwargs=True)

    def see(self, values: Iterable[Any]) -> None:
        tensors = [v for v in values if type(v) is Tensor and v.ndim and v.numel() and not v.is_meta]
        if not (self._active and tensors):
            return
        stored, first = self._task.stored_batch(self.step).values(), tensors[0]
        found = (part for given in tensors for whole in stored if (part := _recognise(given, whole)))
        widths = {whole.shape[1] for whole in stored if whole.ndim > 1}
        joined = first.ndim == 2 and len(first) == 1 and first.shape[1] > max(widths, default=0)
        pack = hash(tuple(first[0].tolist())) if joined and self._task.has_labels else None
        unknown = MicroBatch(len(first), None, not {*first.shape[1:2]} <= widths, pack=pack)
        self._seen.add(unknown if pack is not None else next(found, unknown))

    def add_findings(self, record: StepRecord, snapshot: Snapshot, loss_scale: float) -> None:
        record.micro_batches += self._seen
        self._seen = set()


def _recognise(given: Tensor, whole: Tensor) -> MicroBatch | None:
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
    return MicroBatch(len(rows), tuple(sorted(rows)), given.shape[1] != whole.shape[1])
