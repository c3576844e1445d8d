"""Hand over from a command that saves to one that loads, and work out what the checkpoint lost."""

import dataclasses
import os
from dataclasses import dataclass

from gradsnap.diagnosis.cause import Cause
from gradsnap.diagnosis.resuming import State, lost_weights, what_was_lost
from gradsnap.diagnosis.samples import explain_rows
from gradsnap.errors import CouldNotRun
from gradsnap.golden.reader import Reader
from gradsnap.golden.unexercised import first_few
from gradsnap.judge.results import TensorResult
from gradsnap.sources.command.channel import loss_scale_file
from gradsnap.sources.command.records import Step, learning_rates
from gradsnap.sources.command.samples import rows_of
from gradsnap.sources.command.supervisor import Launch

_MUST_SAVE = "The first command must save a checkpoint before the golden's last step, {}."


@dataclass
class Resumed:
    first: Launch
    second: Launch
    after: int  # the last step whose results the checkpoint holds

    def lost_weights(self) -> list[TensorResult]:
        return lost_weights(_states(self.first, self.after), _states(self.second, 0), self.after + 1)

    def causes(self, reader: Reader) -> list[Cause]:
        """Some of what was loaded shows only in the next step, so it is held to the golden's."""
        saved, loaded, step = _states(self.first, self.after), _states(self.second, 0), self.after + 1
        ranks: list[Step] = self.second.records(step)
        if self.second.steps_made() >= step and (recorded := reader.manifest.command):
            scale = self.first.folder / loss_scale_file(self.after)
            saved[0].loss_scale = float(scale.read_text()) if scale.exists() else None
            saved[0].learning_rates, saved[0].next_batch = set(recorded.learning_rates[step - 1]), step
            loaded[0].loss_scale, loaded[0].learning_rates = ranks[0].loss_scale, set(learning_rates(ranks))
            rows = [rank.passes.rows for rank in ranks]
            batches = (step, *range(1, reader.manifest.steps + 1))
            loaded[0].next_batch = next(
                (n for n in batches if not explain_rows(rows_of(reader, n), rows, [])), None
            )
        return what_was_lost(saved, loaded)

    def notes(self) -> list[str]:
        notes = [f"The second command went on after step {self.after}."]
        if written := _shown(list(self.first.written)):
            notes.append(
                f"Only the second command saw what the first wrote, and none of it was kept: {written}."
            )
        return notes


def _shown(paths: list[str]) -> str:
    return first_few([os.path.relpath(path) for path in paths])


def _states(launch: Launch, step: int) -> list[State]:
    return [dataclasses.replace(record.state) for record in launch.records(step)]


def resume(first: Launch, second: Launch, last_step: int) -> Resumed:
    """Tell the second command's ranks which step is theirs, once they have loaded, and wait for them."""
    second.wait(for_start=True)
    if second.problem is not None:
        raise CouldNotRun(
            f"{_MUST_SAVE.format(last_step)} The second command did not resume. {second.problem}",
            second.output,
        )
    loaded = _states(second, 0)

    def distance(step: int) -> tuple[float, int, int]:
        saved = _states(first, step)
        gap = sum(tensor.checks[0].value for tensor in lost_weights(saved, loaded, step))
        return gap, len(what_was_lost(saved, loaded)), -step

    # One that was stopped may have saved after any step, and its weights tell which was loaded.
    after = first.steps_made() if first.ended_early else min(range(1, last_step), key=distance)
    if what_was_lost(_states(first, after), loaded) and not first.written:
        raise CouldNotRun(
            f"{_MUST_SAVE.format(last_step)} It wrote no file, so there was nothing to resume from."
        )
    second.start_at(after + 1)
    second.wait()
    return Resumed(first, second, after)
