"""The two halves of a run that resumes: one saves after a step, and the other loads in new ranks."""

from dataclasses import dataclass
from pathlib import Path

from gradsnap.diagnosis.cause import Cause
from gradsnap.diagnosis.resuming import State, lost_state, lost_weights, what_was_lost
from gradsnap.errors import CouldNotRun
from gradsnap.golden.keys import parse_key
from gradsnap.judge.comparison import Comparison
from gradsnap.launch import collective
from gradsnap.observe.instruments.state import summarize
from gradsnap.sources.builtin.checkpoints import Training
from gradsnap.sources.builtin.step import Loop, Replay


@dataclass
class Saved:
    """What the first half leaves besides its checkpoint. It serves to judge, and nothing is restored from it."""

    format: str
    states: list[State]
    split_rows: bool


def _training(replay: Replay) -> Training:
    assert replay.optimizer is not None
    return Training(replay.model, replay.parameters(), replay.optimizer)


def _states(replay: Replay) -> list[State]:
    training = _training(replay)
    state = collective.fail_together(
        lambda: summarize(replay.model, training.parameters, [training.optimizer])
    )
    state.loss_scale, state.next_batch = replay.loss_scale, replay.next_batch
    state.schedule_place = replay.schedule.last_epoch if replay.schedule else None
    return collective.gather(state)


def save(replay: Replay, folder: Path, comparison: Comparison) -> Saved:
    checkpointer, states = replay.context.shared(Loop).checkpointer, _states(replay)
    progress = {
        "loss_scale": replay.loss_scale,
        "next_batch": replay.next_batch,
        "schedule": replay.schedule and replay.schedule.last_epoch,
    }
    checkpointer.save(_training(replay), folder, progress, replay.context.run.async_save)
    return Saved(checkpointer.format, states, comparison.splits_rows)


def load(replay: Replay, folder: Path, saved: Saved, comparison: Comparison) -> list[Cause]:
    """Returns what was lost. Lost weights, moments and FP8 scales fail by themselves. The rest must show."""
    context, loop = replay.context, replay.context.shared(Loop)
    assert context.resumes is not None and context.run.resume_after is not None
    if loop.checkpointer.format != saved.format:
        raise CouldNotRun(
            f"{context.resumes.strategy} saves with {saved.format}, and {context.run.strategy} loads with "
            f"{loop.checkpointer.format}. Choose two strategies that share a format."
        )
    replay.start()
    progress = loop.checkpointer.load(_training(replay), folder)
    replay.loss_scale, replay.next_batch = progress["loss_scale"], progress["next_batch"]
    if replay.schedule:
        replay.schedule.load_state_dict(replay.schedule.state_dict() | {"last_epoch": progress["schedule"]})
    for hook in loop.after_loading:
        hook(replay)
    states = _states(replay)
    for lost in (lost_weights, lost_state):
        comparison.tensors += lost(saved.states, states, context.run.resume_after + 1)
    comparison.splits_rows = saved.split_rows
    return what_was_lost(saved.states, states)


def unexercised(comparison: Comparison) -> list[str]:
    """Of the second half. A lost state of the optimizer shows only in updates."""
    manifest = comparison.reader.manifest
    updates = [tensor for tensor in comparison.tensors if parse_key(tensor.name).kind == "update"]
    if any(tensor.status != "weak" and manifest.tensors[tensor.name].norm for tensor in updates):
        return []
    return [
        "The optimizer's state after loading: every later update is weak or zero. Use a higher precision."
    ]
