"""The buffers after a step: those that the reference changed are results, and the rest must stand still."""

from torch import Tensor, nn

from gradsnap.frameworks.dtensor import to_local
from gradsnap.golden.keys import key_of
from gradsnap.golden.reader import Reader
from gradsnap.observe.instruments.instrument import Instrument
from gradsnap.observe.records import StepRecord
from gradsnap.observe.snapshot.buffers import add_buffers, is_same, named_buffers
from gradsnap.observe.snapshot.mapping import Mapping, source_names
from gradsnap.observe.snapshot.pieces import Problem, Snapshot

_ONE_ROUNDING = 2.0**-7


class Buffers(Instrument):
    def __init__(self, model: nn.Module, reader: Reader, mapping: Mapping) -> None:
        self._model, self._reader, self._mapping = model, reader, mapping
        self._start: dict[str, Tensor] = {}

    def _own(self) -> dict[str, Tensor]:
        """By the golden's names."""
        return {source_names(self._mapping, name)[0]: v for name, v in named_buffers(self._model).items()}

    def note_start(self) -> dict[str, Tensor]:
        """Without a start, those that must stand still are held to the golden's values, within one rounding."""
        entries = self._reader.manifest.buffers
        for name, buffer in self._own().items():
            if name in entries and entries[name].persistent and not entries[name].changes:
                self._start[name] = to_local(buffer).clone()
        return self._start

    def adopt_start(self, start: dict[str, Tensor]) -> None:
        """One that was noted earlier. A buffer that is smaller now may have been sharded since."""
        own = {name: to_local(buffer).numel() for name, buffer in self._own().items()}
        self._start = {name: values for name, values in start.items() if own.get(name, 0) >= values.numel()}

    def add_findings(self, record: StepRecord, snapshot: Snapshot, loss_scale: float) -> None:
        manifest, own = self._reader.manifest, self._own()
        for name in (name for name, entry in manifest.buffers.items() if entry.persistent):
            key, buffer = key_of("new_buffer", name, self.step), own.get(name)
            entry = manifest.tensors.get(key)
            if buffer is None:
                snapshot.not_given.add(key)  # it may go by another name, or be on another pipeline stage
            elif entry is None:
                # One that changes and has no result went infinite in the golden too.
                if not manifest.buffers[name].changes and (problem := self._problem(name, buffer)):
                    snapshot.problems[key] = problem
            elif list(buffer.shape) != entry.shape:
                detail = f"shape {list(buffer.shape)}, and the golden's is {entry.shape}"
                snapshot.problems[key] = Problem("shape", detail)
            else:
                add_buffers(snapshot, {name: buffer}, "new_buffer", self.step)

    def _problem(self, name: str, buffer: Tensor) -> Problem | None:
        """Of one that the reference's steps leave alone."""
        values, start = to_local(buffer), self._start.get(name)
        if is_same(values, start):
            return None
        golden = self._reader.tensor(key_of("buffer", name))
        if not values.isfinite().all() and golden.isfinite().all():
            return Problem("non_finite", "it holds NaN or infinity")
        if start is None and (values.shape != golden.shape or is_same(values, golden, _ONE_ROUNDING)):
            return None
        if self._reader.manifest.buffers[name].changes is None:  # the recording did not look
            return None
        return Problem("extra", "it changed, though the reference's steps leave it alone")
