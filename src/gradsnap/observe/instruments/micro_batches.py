"""Note which samples each forward pass held."""

import dataclasses

from gradsnap.observe.calls import Call, fingerprints
from gradsnap.observe.contents import contents_of
from gradsnap.observe.instruments.instrument import Instrument
from gradsnap.observe.records import StepRecord
from gradsnap.observe.samples import SampleIndex
from gradsnap.observe.snapshot.pieces import Snapshot


class Samples(Instrument):
    def __init__(self, notes_contents: bool = False) -> None:
        """Only a command that is judged needs its contents, which take a pass over every value."""
        self._notes_contents = notes_contents
        self._seen: list[SampleIndex] = []
        self.calls: list[Call] = []  # whose findings were last added

    def before_forward(self, samples: SampleIndex) -> None:
        # A copy, for a loader may fill the same tensors again.
        call = {path: values.detach().to("cpu", copy=True) for path, values in samples.call.items()}
        self._seen.append(dataclasses.replace(samples, call=call))

    def add_findings(self, record: StepRecord, snapshot: Snapshot, loss_scale: float) -> None:
        seen, self._seen = self._seen, []
        record.micro_batches += [samples.micro_batch for samples in seen if samples.micro_batch]
        self.calls = [samples.call for samples in seen if samples.call]
        for call in self.calls:
            record.fingerprints += fingerprints(call)
            if self._notes_contents:
                record.contents.append(contents_of(call))
            record.argument = record.argument or next(iter(call))
