"""What the supervisor asks of a command's processes, and how they answer. Imports no torch.

They share only a folder. So watching adds no collective to the script's own, and needs no port.
"""

import contextlib
import dataclasses
import os
import pickle
import sys
import time
import uuid
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from gradsnap.observe.plan import Plan

VARIABLE = "GRADSNAP_CAPTURE"  # names the folder
# The supervisor's files there.
PLAN = "plan.pickle"
MANIFEST = "manifest.pickle"
FIRST_STEP = "first-step"  # which a resuming command waits for
# The ranks' marks.
LOWERED_MARK = "low-precision-turned-off"
LIFTED_MARK = "lifted-to-fp32"
TRACED_MARK = "model-called-while-compiling"
BY_HAND_MARK = "updated-by-hand-"  # and the number of a module
# The supervisor touches the plan as it waits. Past this age, it is gone.
_ABANDONED_SECONDS = 60


def loss_scale_file(step: int) -> str:
    """A scaler is updated after the step's record has been sent."""
    return f"loss-scale-after-{step}"


def plan_to_follow(plan: Plan, folder: Path) -> Plan | None:
    """For another launch, if this one's marks say why its steps were not seen."""
    if (folder / TRACED_MARK).exists() and not plan.splits_graphs:
        return dataclasses.replace(plan, splits_graphs=True)
    if modules := sorted(
        int(mark.name.removeprefix(BY_HAND_MARK)) for mark in folder.glob(f"{BY_HAND_MARK}*")
    ):
        return dataclasses.replace(plan, by_hand=tuple(modules))
    return None


def write_plan(plan: Plan, folder: Path) -> None:
    (folder / "events").mkdir()
    (folder / PLAN).write_bytes(pickle.dumps(plan))


def read_plan(folder: Path) -> Plan:
    return pickle.loads((folder / PLAN).read_bytes())


def place() -> tuple[int, int]:
    """This rank, and how many there are."""
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    return int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


class Event(NamedTuple):
    """A file that a rank has left. Step 0 is the start of training, and step -1 a refusal."""

    step: int
    rank: int
    world: int
    path: Path

    def read(self) -> Any:
        return pickle.loads(self.path.read_bytes())


def send(folder: Path, step: int, rank: int, world: int, content: Any) -> None:
    partial = folder / f"{step}_{rank}_{world}_{uuid.uuid4().hex}"
    partial.write_bytes(pickle.dumps(content))
    partial.rename(folder / "events" / partial.name)


def read_events(folder: Path) -> list[Event]:
    found = ((path.name.split("_"), path) for path in (folder / "events").iterdir())
    return sorted(Event(int(step), int(rank), int(world), path) for (step, rank, world, _), path in found)


def wait_for(folder: Path, name: str) -> Path:
    """Until the supervisor has left a file of this name. If the supervisor is gone, this process ends."""
    last, changed = None, time.monotonic()
    with contextlib.suppress(OSError):
        while time.monotonic() - changed < _ABANDONED_SECONDS:
            if (folder / name).exists():
                return folder / name
            time.sleep(0.05)
            if (touched := (folder / PLAN).stat().st_mtime) != last:
                last, changed = touched, time.monotonic()
    os._exit(3)


def wait_to_be_stopped(folder: Path) -> NoReturn:
    """Not an exit: a launcher would answer one by killing the ranks that have not finished."""
    try:
        wait_for(folder, "never")
    finally:
        os._exit(3)
