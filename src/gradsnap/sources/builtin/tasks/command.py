"""The task of a golden that was recorded from a training command. Only a command can compute it again."""

from typing import Any, NoReturn

from gradsnap.errors import InputError
from gradsnap.observe.snapshot.layout import RowLayout
from gradsnap.sources.builtin.tasks.task import Task


class Command(Task):
    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise InputError(
            f"The golden at {self.reader.folder} was recorded from a command, so it has no model or batch to give. "
            "Check another command with: snap verify GOLDEN -- COMMAND"
        )

    first_inputs = _new_model = count = microbatches = forward = row_count = stored_batch = _refuse

    def layout(self, step: int) -> RowLayout:
        return RowLayout(0)
