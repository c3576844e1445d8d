"""The task that a `Case` describes."""

import torch
from torch import Tensor, nn

from gradsnap.errors import InputError
from gradsnap.golden.reader import Reader
from gradsnap.sources.builtin.context import Batch, Context
from gradsnap.sources.builtin.tasks.case import (
    Case,
    CaseSource,
    case_batches,
    count_terms,
    load_case,
    new_model,
)
from gradsnap.sources.builtin.tasks.splitting import FILLER
from gradsnap.sources.builtin.tasks.task import Batches, BatchOptions, Task


class UserCase(Task):
    """Without a case, this still serves the stored batch to the user's own loop."""

    def __init__(self, reader: Reader, case: CaseSource | None, trust_remote_code: bool) -> None:
        super().__init__(reader, case, trust_remote_code)
        self._case = None if case is None else load_case(case)

    @property
    def case(self) -> Case:
        if self._case is None:
            raise InputError(
                f"The golden at {self.reader.folder} was recorded from a case, and a golden never names code "
                "to run. Give it again with --case FILE.py:NAME, or case= in Python."
            )
        return self._case

    def _new_model(self, dtype: torch.dtype, attention: str, eager_experts: bool) -> nn.Module:
        # `to` would make a complex buffer real.
        model = new_model(self.case)._apply(lambda t: t.to(dtype) if t.is_floating_point() else t)
        model.zero_grad(set_to_none=True)
        return model

    def first_inputs(self, options: BatchOptions) -> tuple[nn.Module, Batches]:
        batches = case_batches(self.case, options.steps)
        task = self.reader.manifest.task
        task.input_gradients = [name for name, values in batches[0].items() if values.requires_grad]
        torch.manual_seed(options.seed)
        return new_model(self.case), batches

    def count(self, batch: dict[str, Tensor], step: int) -> float:
        if self._case is None and self.reader.manifest.task.num_targets[step - 1] == self.row_count(step):
            return len(next(iter(batch.values())))
        return count_terms(self.case, batch)

    def microbatches(self, step: int, context: Context) -> list[Batch]:
        batches = []
        for rows in self.row_groups(step, context):
            inputs = self.select(step, rows)
            count = 0.0 if rows == [FILLER] else count_terms(self.case, inputs)
            for name, values in inputs.items():
                # Under autocast, inputs stay as wide as the weights.
                dtype = context.weight_dtype if context.needs.autocast else context.compute_dtype
                values = values.to(context.device, dtype if values.is_floating_point() else None)
                inputs[name] = values.requires_grad_(name in self.reader.manifest.task.input_gradients)
            batches.append({"inputs": inputs, "count": count, "positions": self.layout(step).positions(rows)})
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
