"""Hand over from a command that saves to one that loads, and work out what the checkpoint lost."""

import os

from gradsnap.diagnosis.other_samples import are_the_same
from gradsnap.diagnosis.resuming import what_was_lost
from gradsnap.errors import CouldNotRun
from gradsnap.golden.reader import Reader
from gradsnap.golden.unexercised import first_few
from gradsnap.judge.checkpoint import lost_weights
from gradsnap.observe.calls import stored_fingerprints
from gradsnap.observe.plan import Plan
from gradsnap.observe.records import Observed, State, rates_of
from gradsnap.observe.run import Run
from gradsnap.sources.command.channel import loss_scale_file
from gradsnap.sources.command.runs import run_of
from gradsnap.sources.command.supervisor import Launch

_MUST_SAVE = "The first command must save a checkpoint before the golden's last step, {}."


def resumed_runs(first: Launch, second: Launch, plan: Plan, reader: Reader, golden: str) -> list[Run]:
    """The first command's steps up to the checkpoint, and the second's after it."""
    after = _hand_over(first, second, plan.steps)
    runs = [run_of(first, plan, reader, golden, after), run_of(second, plan, reader, golden)]
    saved, loaded, step = _states(first, after), _states(second, 0), after + 1
    runs[0].saved, runs[1].loaded = saved, loaded
    runs[1].precision = (runs[0].precision or Observed()) | (runs[1].precision or Observed())
    runs[1].notes += _notes(first, after)
    # Some of what was loaded shows only in the next step, so it is held to the golden's.
    if second.steps_made() >= step and (recorded := reader.manifest.command):
        ranks, scale = [rank.record for rank in second.records(step)], first.folder / loss_scale_file(after)
        saved[0].loss_scale = float(scale.read_text()) if scale.exists() else None
        saved[0].learning_rates, saved[0].next_batch = set(recorded.learning_rates[step - 1]), step
        loaded[0].loss_scale, loaded[0].learning_rates = ranks[0].loss_scale, set(rates_of(ranks))
        own, batches = [rank.fingerprints for rank in ranks], (step, *range(1, plan.steps + 1))
        matching = (n for n in batches if are_the_same(stored_fingerprints(reader, n), own))
        loaded[0].next_batch = next(matching, None)
    return runs


def _notes(first: Launch, after: int) -> list[str]:
    notes = [f"The second command went on after step {after}."]
    if written := _shown(list(first.written)):
        notes.append(f"Only the second command saw what the first wrote, and none of it was kept: {written}.")
    return notes


def _shown(paths: list[str]) -> str:
    return first_few([os.path.relpath(path) for path in paths])


def _states(launch: Launch, step: int) -> list[State]:
    """Step 0's are those that were loaded."""
    return [(message.record if step else message).state for message in launch.records(step)]


def _hand_over(first: Launch, second: Launch, last_step: int) -> int:
    """Tell the second command's ranks which step they have loaded, and wait for them. Returns that step."""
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
    return after
