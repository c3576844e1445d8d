"""What a golden computes: build the model, cut the batch, compute the loss, and say where outputs lie."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from gradsnap.golden.keys import parse_key
from gradsnap.golden.reader import Reader
from gradsnap.golden.task_kinds import TASKS
from gradsnap.golden.unexercised import first_few
from gradsnap.observe.snapshot.layout import RowLayout
from gradsnap.observe.structure import disable_dropout, dropout_in_model, find_blocks
from gradsnap.plugins import load_plugin
from gradsnap.sources.builtin.context import Batch, Context
from gradsnap.sources.builtin.tasks.case import CaseSource
from gradsnap.sources.builtin.tasks.layouts import Shapes
from gradsnap.sources.builtin.tasks.splitting import rows_of_rank, split_rows

Batches = list[dict[str, Tensor]]


@dataclass(frozen=True)
class BatchOptions:
    steps: int
    seed: int
    data: str | None
    rows: int | None
    max_length: int | None
    column: str | None
    position_offset: int
    shrink: bool
    # In the place of `source.load_model`, for a language model.
    load_model: Callable[..., nn.Module] | None = None


class Task(ABC):
    """Only `microbatches` is collective. Where a method has a default, it suits any module and batch."""

    # Whether labels say what the loss counts. A filler row then has them blanked, and needs no weight.
    has_labels = False
    trims = False  # whether a micro-batch is padded only to its own longest row

    def __init__(self, reader: Reader, case: CaseSource | None, trust_remote_code: bool) -> None:
        self.reader, self.trusted = reader, trust_remote_code

    def stored_batch(self, step: int) -> dict[str, Tensor]:
        keys = self.reader.manifest.keys("batch", step=step)
        return {parse_key(key).name: self.reader.tensor(key) for key in keys}

    def row_count(self, step: int) -> int:
        manifest = self.reader.manifest
        return manifest.tensors[manifest.keys("batch", step=step)[0]].rows

    def select(self, step: int, rows: list[int]) -> dict[str, Tensor]:
        index = torch.tensor(rows, device="cpu").clamp(min=0)
        return {name: values[index] for name, values in self.stored_batch(step).items()}

    def arguments(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        """Stored rows as the model takes them."""
        return batch

    def require_run(self, context: Context) -> None:  # noqa: B027
        """Refuse a strategy, layout or backend that cannot compute this task."""

    def build(self, dtype: torch.dtype, attention: str, eager_experts: bool = False) -> nn.Module:
        """The reference model in train mode, without dropout, and without the golden's weights."""
        model = self._new_model(dtype, attention, eager_experts).train()
        disable_dropout(model)
        recorded = self.reader.manifest.parameters
        for name, parameter in model.named_parameters():
            if name in recorded:
                parameter.requires_grad_(recorded[name].gradient != "frozen")
        return model

    def row_groups(self, step: int, context: Context) -> list[list[int]]:
        rows = rows_of_rank(self.row_count(step), context.dp_rank, context.dp_size)
        shapes = context.shared(Shapes)
        return split_rows(rows, max(context.run.accumulate, shapes.microbatches), shapes.equal)

    def layout(self, step: int) -> RowLayout:
        return RowLayout(self.row_count(step))

    def unpadded(self, batch: dict[str, Tensor]) -> Batches:
        """The rows, one by one."""
        return [dict(zip(batch, row, strict=True)) for row in zip(*batch.values(), strict=True)]

    def check_batch(self, batch: dict[str, Tensor], where: str) -> None:  # noqa: B027
        """Refuse a batch that this model cannot train on."""

    def check_objective(self, model: nn.Module, batch: dict[str, Tensor], adopt: bool) -> None:  # noqa: B027
        """Note where a new golden's loss is not the one expected. With `adopt`, first take the model's own terms."""

    def describe_modules(self, model: nn.Module, batch: dict[str, Tensor]) -> None:
        """Fill in the manifest's `boundaries` and `prologue`."""
        prefix, blocks = find_blocks(model)
        children = [name for name, child in model.named_children() if any(True for _ in child.parameters())]
        self.reader.manifest.boundaries = [f"{prefix}.{index}" for index in range(len(blocks))] or children

    def unexercised(self, model: nn.Module, batches: Batches) -> list[str]:
        """What a new golden's step will leave out, and how to exercise each. `model` still has its dropout."""
        task = self.reader.manifest.task
        task.dropout = task.dropout or dropout_in_model(model)
        if not task.dropout:
            return []
        settings = first_few([f"{name}={value:g}" for name, value in task.dropout.items()])
        return [
            f"Dropout was turned off ({settings}). To exercise it, verify with --dropout, or call "
            "golden.check_dropout in your own loop."
        ]

    def activation_elements(self) -> int:
        """Roughly how many numbers a step keeps for its backward pass."""
        return 0

    def fp8_part(self, model: nn.Module) -> nn.Module:
        return model

    def sums_over_rows(self, parameter: str) -> bool:
        """Whether a CPU may add this gradient up in the low dtype itself."""
        return True

    @abstractmethod
    def first_inputs(self, options: BatchOptions) -> tuple[nn.Module, Batches]:
        """The model with its weights, and a batch for each step, for a new golden."""

    @abstractmethod
    def _new_model(self, dtype: torch.dtype, attention: str, eager_experts: bool) -> nn.Module: ...

    @abstractmethod
    def count(self, batch: dict[str, Tensor], step: int) -> float:
        """How many terms the loss of these rows is a mean over."""

    @abstractmethod
    def microbatches(self, step: int, context: Context) -> list[Batch]:
        """This rank's, on its device. Every rank gets as many."""

    @abstractmethod
    def forward(self, model: nn.Module, batch: Batch, context: Context) -> tuple[Tensor, Tensor | None]:
        """The summed loss, and the logits."""


def task_class(kind: str) -> type[Task]:
    return load_plugin("tasks", f"{__package__}.{TASKS[kind].code}")


def open_task(reader: Reader, case: CaseSource | None, trust_remote_code: bool) -> Task:
    return task_class(reader.manifest.task.kind)(reader, case, trust_remote_code)
