"""The two halves of a run that resumes: one saves after a step, and the other loads in new ranks."""

from pathlib import Path

from gradsnap.errors import CouldNotRun
from gradsnap.launch import collective
from gradsnap.observe.instruments.state import summarize
from gradsnap.observe.records import State
from gradsnap.sources.builtin.checkpoints import Training
from gradsnap.sources.builtin.step import Loop, Replay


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


def save(replay: Replay, folder: Path) -> list[State]:
    """Returns each rank's state. That serves to judge, and nothing is restored from it."""
    checkpointer, states = replay.context.shared(Loop).checkpointer, _states(replay)
    progress = {
        "loss_scale": replay.loss_scale,
        "next_batch": replay.next_batch,
        "schedule": replay.schedule and replay.schedule.last_epoch,
    }
    checkpointer.save(_training(replay), folder, progress, replay.context.run.async_save)
    return states


def load(replay: Replay, folder: Path, saved_with: str) -> list[State]:
    """Returns each rank's state afterwards."""
    context, loop = replay.context, replay.context.shared(Loop)
    assert context.resumes is not None and context.run.resume_after is not None
    if loop.checkpointer.format != saved_with:
        raise CouldNotRun(
            f"{context.resumes.strategy} saves with {saved_with}, and {context.run.strategy} loads with "
            f"{loop.checkpointer.format}. Choose two strategies that share a format."
        )
    replay.start()
    progress = loop.checkpointer.load(_training(replay), folder)
    replay.loss_scale, replay.next_batch = progress["loss_scale"], progress["next_batch"]
    if replay.schedule:
        replay.schedule.load_state_dict(replay.schedule.state_dict() | {"last_epoch": progress["schedule"]})
    for hook in loop.after_loading:
        hook(replay)
    return _states(replay)
