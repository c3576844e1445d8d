"""DeepSpeed's own checkpoints. For another stage or rank count, its converter makes them universal first."""

import argparse
from pathlib import Path
from typing import Any

from gradsnap.errors import CouldNotRun
from gradsnap.launch import collective
from gradsnap.sources.builtin.checkpoints import Checkpointer, Training
from gradsnap.sources.builtin.context import Context
from gradsnap.sources.builtin.matrix import parse_strategy

_SAVED, _UNIVERSAL = "saved", "universal"
UNIVERSAL_FAULTS = (
    "Loading a universal checkpoint under ZeRO 3, DeepSpeed 0.20.3 gives every parameter group the first one's "
    "settings, and one step counter that each group advances. Keep the rank count, or use zero1 or zero2."
)


def needs_converting(context: Context) -> bool:
    first = context.resumes
    return first is not None and (
        first.nproc != context.run.nproc or parse_strategy(first.strategy).keys() != context.axes.keys()
    )


class ZeroCheckpointer(Checkpointer):
    def __init__(self, stage: int, engine: Any) -> None:
        # Even converted, stage 3 keeps the optimizer's settings in a form of its own.
        self.format = f"DeepSpeed's checkpoints for ZeRO {'3' if stage == 3 else '1 and 2'}"
        self._engine = engine

    def save(self, training: Training, folder: Path, progress: dict[str, Any], asynchronous: bool) -> None:
        if asynchronous:
            raise CouldNotRun(
                "--async-save is torch.distributed.checkpoint's, and ZeRO saves its own way. Drop it."
            )
        self._engine.save_checkpoint(str(folder), _SAVED, client_state={"progress": progress})

    def load(self, training: Training, folder: Path) -> dict[str, Any]:
        converts = self._engine.load_universal_checkpoint()
        if converts:
            collective.on_first(lambda: _convert(folder))
        return self._engine.load_checkpoint(str(folder), _UNIVERSAL if converts else _SAVED)[1]["progress"]


def _convert(folder: Path) -> None:
    from deepspeed.checkpoint import ds_to_universal

    ds_to_universal.main(
        argparse.Namespace(
            input_folder=str(folder / _SAVED), output_folder=str(folder / _UNIVERSAL), num_extract_workers=1,
            num_merge_workers=1, keep_temp_folder=False, strict=True, inject_missing_state=True,
        )
    )  # fmt: skip
