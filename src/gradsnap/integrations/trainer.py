"""Check one step of a Hugging Face Trainer."""

import contextlib
from collections.abc import Callable
from typing import TYPE_CHECKING, Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from gradsnap.api.golden import Golden
from gradsnap.errors import CouldNotRun, InputError
from gradsnap.frameworks.deepspeed import engine_of, loss_scale_of
from gradsnap.judge.results import TensorResult
from gradsnap.launch import collective
from gradsnap.launch.meeting import meet_in
from gradsnap.observe.calls import IGNORE
from gradsnap.observe.snapshot.mapping import Mapping
from gradsnap.reports.report import Report
from gradsnap.sources.builtin.tasks.splitting import FILLER, split_rows

if TYPE_CHECKING:
    from transformers import Trainer


Collate = Callable[[list[dict[str, Tensor]]], Any]


class _Captured(BaseException):
    """Leaves `Trainer.train`. A callback could stop it only after it had clipped, stepped and saved."""

    def __init__(self, report: Report) -> None:
        self.report = report


def check_trainer(
    trainer: "Trainer",
    golden: Golden,
    *,
    dtype: str = "fp32",
    mapping: Mapping | None = None,
    collate: Collate | None = None,
) -> Report:
    """Run `trainer.train()` on the golden's first batch, and compare the gradients that it is about to clip.

    Call it on every rank. Only the data is replaced: wrapping, counting targets, scaling the loss and
    accumulating stay the Trainer's. The optimizer does not step, and nothing is saved.

    Args:
        dtype: The lowest precision that the step uses, which picks the tolerances.
        collate: Makes a micro-batch from unpadded, already masked samples. By default they are padded.
            The Trainer's own collator is not the default, because it may mask the tokens again.
    """
    meet_in("check_trainer")
    batches = collective.fail_together(lambda: _microbatches(trainer, golden, collate))
    losses: list[float] = []
    own_step = trainer.training_step

    def training_step(model: nn.Module, *args: Any, **kwargs: Any) -> Tensor:
        # Under DeepSpeed, Accelerate's last backward pass would also step, which takes the gradients away.
        engine = engine_of(model) if trainer.accelerator.sync_gradients else None
        with patch.object(engine, "step") if engine else contextlib.nullcontext():
            loss = own_step(model, *args, **kwargs)
        losses.append(float(loss))
        if not trainer.accelerator.sync_gradients:
            return loss
        scaler = trainer.accelerator.scaler
        loss_scale = scaler.get_scale() if scaler else loss_scale_of(engine) if engine else 1.0
        totals = collective.gather(sum(losses))
        report = golden.check(
            model,
            loss=sum(totals) / len(totals),  # as the Trainer logs it
            dtype=dtype,
            mapping=mapping,
            loss_scale=loss_scale,
        )
        model.zero_grad()
        if engine and loss_scale > 1 and any(map(_overflowed, report.tensors)):
            raise CouldNotRun(
                f"The gradients hold NaN or infinity at DeepSpeed's loss scale of {loss_scale:g}, so it would skip "
                "this step. Lower fp16.initial_scale_power in its config for this check."
            )
        raise _Captured(report)

    def get_train_dataloader() -> DataLoader[Any]:
        return DataLoader(batches, batch_size=None, collate_fn=lambda batch: batch)

    try:
        # On the instance, so that a subclass's own `training_step` runs inside, and is checked.
        with patch.multiple(trainer, training_step=training_step, get_train_dataloader=get_train_dataloader):
            trainer.train()
    except _Captured as captured:
        for callback in trainer.callback_handler.callbacks:
            if (bar := getattr(callback, "training_bar", None)) is not None:
                bar.close()  # on_train_end would have
        return captured.report
    raise CouldNotRun(
        "The Trainer stopped before it finished a step, so nothing was compared. "
        "Check num_train_epochs, and any callback that stops training."
    )


def _overflowed(tensor: TensorResult) -> bool:
    spoilt = any(check.name == "non_finite" and not check.passed for check in tensor.checks)
    return spoilt and tensor.name.startswith("grad/")


def _microbatches(trainer: "Trainer", golden: Golden, collate: Collate | None) -> Any:
    # Ranks that share their rows are neighbours in Accelerate's mesh.
    sharing = trainer.get_tp_size() * trainer.get_cp_size() * trainer.get_sp_size()
    dp_rank, dp_size = trainer.args.process_index // sharing, trainer.args.world_size // sharing
    parts, task = trainer.args.gradient_accumulation_steps, golden._task
    total = task.row_count(1)
    # A case with a count is weighed by the Trainer's own loss, which is under test. Its rows need only go round.
    counted = golden._manifest.task.num_targets[0] != total
    if not task.has_labels and counted and total < dp_size * parts:
        raise InputError(
            f"The case's {total} rows are too few for {dp_size} ranks × {parts} accumulation steps. "
            f"Record {dp_size * parts} rows or more."
        )
    if not task.has_labels and not counted and total % (dp_size * parts):
        raise InputError(
            f"The Trainer weighs micro-batches equally, and the golden's {total} rows do not divide among "
            f"{dp_size} ranks × {parts} accumulation steps. Record a multiple of {dp_size * parts} rows."
        )
    batch, batches = golden._rows(dp_rank, dp_size, 1), []
    golden._accumulates = parts > 1
    for rows in split_rows(list(range(len(next(iter(batch.values()))))), parts):
        part = {name: values.detach()[torch.tensor(rows).clamp(min=0)] for name, values in batch.items()}
        if rows == [FILLER]:
            part["labels"].fill_(IGNORE)
        golden._fed.see(part.values() if collate is None else ())
        batches.append(task.arguments(part) if collate is None else collate(task.unpadded(part)))
    return batches
