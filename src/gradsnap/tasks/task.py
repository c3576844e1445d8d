"""The two kinds of golden, behind one interface: build the model, cut the batch, compute the loss."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from gradsnap.errors import InputError
from gradsnap.golden.keys import parse_key
from gradsnap.golden.reader import Reader
from gradsnap.launch import collective
from gradsnap.run.context import Batch, Context
from gradsnap.run.plugins import load_plugin
from gradsnap.tasks import layouts
from gradsnap.tasks.case import Case, CaseSource, count_terms, load_case, new_model
from gradsnap.tasks.huggingface import building
from gradsnap.tasks.splitting import FILLER, rows_of_rank, split_rows
from gradsnap.tasks.structure import disable_dropout
from gradsnap.tasks.token_batches import IGNORE, targets_of


class Task(ABC):
    def __init__(self, reader: Reader) -> None:
        self.reader = reader

    def stored_batch(self, step: int) -> dict[str, Tensor]:
        keys = self.reader.manifest.keys("batch", step=step)
        return {parse_key(key).name: self.reader.tensor(key) for key in keys}

    def row_count(self, step: int) -> int:
        manifest = self.reader.manifest
        return manifest.tensors[manifest.keys("batch", step=step)[0]].rows

    def select(self, step: int, rows: list[int]) -> dict[str, Tensor]:
        index = torch.tensor(rows, device="cpu").clamp(min=0)
        return {name: values[index] for name, values in self.stored_batch(step).items()}

    def build(self, dtype: torch.dtype, attention: str, eager_experts: bool = False) -> nn.Module:
        """The reference model in train mode, without dropout, and without the golden's weights."""
        model = self._new_model(dtype, attention, eager_experts).train()
        disable_dropout(model)
        recorded = self.reader.manifest.parameters
        for name, parameter in model.named_parameters():
            if name in recorded:
                parameter.requires_grad_(recorded[name].gradient != "frozen")
        return model

    def _row_groups(self, step: int, context: Context) -> list[list[int]]:
        rows = rows_of_rank(self.row_count(step), context.dp_rank, context.dp_size)
        return split_rows(
            rows, max(context.run.accumulate, context.needs.microbatches), context.needs.equal_shapes
        )

    @abstractmethod
    def _new_model(self, dtype: torch.dtype, attention: str, eager_experts: bool) -> nn.Module: ...

    @abstractmethod
    def positions(self, step: int, rows: list[int]) -> Tensor:
        """Where the outputs of `rows` lie in the golden's batch."""

    @abstractmethod
    def microbatches(self, step: int, context: Context) -> list[Batch]:
        """This rank's, on its device. Every rank gets as many."""

    @abstractmethod
    def forward(self, model: nn.Module, batch: Batch, context: Context) -> tuple[Tensor, Tensor | None]:
        """The summed loss, and the logits."""


class LanguageModel(Task):
    def __init__(self, reader: Reader, trust_remote_code: bool) -> None:
        super().__init__(reader)
        self._trusted = trust_remote_code

    def _new_model(self, dtype: torch.dtype, attention: str, eager_experts: bool) -> nn.Module:
        model: Any = building.build_empty(self.reader, self._trusted, dtype, attention, eager_experts)
        model.config.get_text_config().use_cache = (
            False  # a cache also turns off the detection of packed rows
        )
        return model

    def select(self, step: int, rows: list[int]) -> dict[str, Tensor]:
        batch = super().select(step, rows)
        batch["labels"][torch.tensor(rows, device="cpu") == FILLER] = IGNORE
        return batch

    def positions(self, step: int, rows: list[int]) -> Tensor:
        real = self.select(step, rows)["attention_mask"].bool()
        row = torch.tensor(rows, device="cpu")[:, None].expand_as(real).where(real, FILLER)
        return torch.stack([row, torch.arange(real.shape[1], device="cpu").expand_as(real)], -1)

    def microbatches(self, step: int, context: Context) -> list[Batch]:
        name = context.run.layout
        built_in: dict[str, Callable[[Batch, Context], Any]] = {
            "padded": layouts.padded,
            "packed": layouts.packed,
        }
        layout = built_in.get(name) or load_plugin("layouts", name)

        def lay_out() -> list[Batch]:
            batches = []
            for rows in self._row_groups(step, context):
                batch = self.select(step, rows)
                batch |= {
                    "targets": targets_of(batch, self.reader.manifest.task.kind),
                    "positions": self.positions(step, rows),
                }
                del batch["labels"]
                laid_out = layout(batch, context)
                batches += laid_out if isinstance(laid_out, list) else [laid_out]
            if not batches or not all(
                isinstance(b, dict) and {"targets", "positions"} <= b.keys() for b in batches
            ):
                raise InputError(
                    f"The layout {name} must return dicts that hold 'targets' and 'positions'. Add them."
                )
            return batches

        batches = collective.fail_together(lay_out)
        last = batches[-1]
        idle = {
            "targets": torch.full_like(last["targets"], IGNORE),
            "positions": torch.full_like(last["positions"], FILLER),
        }
        batches += [last | idle] * (max(collective.gather(len(batches))) - len(batches))
        batches = [
            {
                name: value.to(context.device) if isinstance(value, Tensor) else value
                for name, value in batch.items()
            }
            for batch in batches
        ]
        for prepare in context.hooks.prepare_batch:
            batches = collective.fail_together(lambda: [*map(prepare, batches)])  # noqa: B023
        return batches

    def forward(self, model: nn.Module, batch: Batch, context: Context) -> tuple[Tensor, Tensor | None]:
        logits = logits_of(model, batch)
        return loss_sum(logits, batch, context), logits


def logits_of(model: nn.Module, batch: Batch) -> Tensor:
    output = model(**{name: value for name, value in batch.items() if name not in ("targets", "positions")})
    return output if isinstance(output, Tensor) else output["logits"]


def cross_entropy_sum(logits: Tensor, targets: Tensor) -> Tensor:
    wide = logits.flatten(0, -2).to(torch.promote_types(logits.dtype, torch.float32))
    return nn.functional.cross_entropy(wide, targets.flatten(), ignore_index=IGNORE, reduction="sum")


def loss_sum(logits: Tensor, batch: Batch, context: Context) -> Tensor:
    return (context.hooks.loss_sum or cross_entropy_sum)(logits, batch["targets"])


class UserCase(Task):
    """Without a case, this still serves the stored batch to the user's own loop."""

    def __init__(self, reader: Reader, case: Case | None) -> None:
        super().__init__(reader)
        self._case = case
        self.has_case = case is not None

    @property
    def case(self) -> Case:
        if self._case is None:
            raise InputError(
                f"The golden at {self.reader.folder} was recorded from a case, and a golden never names code "
                "to run. Give it again with --case FILE.py:NAME, or case= in Python."
            )
        return self._case

    def _new_model(self, dtype: torch.dtype, attention: str, eager_experts: bool) -> nn.Module:
        model = new_model(self.case).to(dtype)
        model.zero_grad(set_to_none=True)
        return model

    def positions(self, step: int, rows: list[int]) -> Tensor:
        return torch.tensor(rows, device="cpu")

    def wants_gradient(self, name: str) -> bool:
        return name in self.reader.manifest.task.input_gradients

    def microbatches(self, step: int, context: Context) -> list[Batch]:
        batches = []
        for rows in self._row_groups(step, context):
            inputs = self.select(step, rows)
            count = 0.0 if rows == [FILLER] else count_terms(self.case, inputs)
            for name, values in inputs.items():
                # Under autocast, inputs stay as wide as the weights.
                dtype = context.weight_dtype if context.needs.autocast else context.compute_dtype
                values = values.to(context.device, dtype if values.is_floating_point() else None)
                inputs[name] = values.requires_grad_(self.wants_gradient(name))
            batches.append({"inputs": inputs, "count": count, "positions": self.positions(step, rows)})
        return batches

    def forward(self, model: nn.Module, batch: Batch, context: Context) -> tuple[Tensor, Tensor | None]:
        returned = self.case.loss(model, dict(batch["inputs"]))
        loss, output = returned if isinstance(returned, tuple) else (returned, None)
        if not isinstance(loss, Tensor) or loss.numel() != 1 or not isinstance(output, Tensor | None):
            raise InputError(
                "A case's loss must return a scalar tensor, or that and one output tensor. Correct it."
            )
        loss = loss.reshape(()).to(torch.promote_types(loss.dtype, torch.float32))
        return (loss * batch["count"] if batch["count"] else loss.nan_to_num() * 0), output


def open_task(reader: Reader, case: CaseSource | None, trust_remote_code: bool) -> Task:
    if not reader.manifest.is_language_model:
        return UserCase(reader, None if case is None else load_case(case))
    return LanguageModel(reader, trust_remote_code)
