"""Hold the loss that a golden records against the one that its model computes from `labels`."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from gradsnap.observe.calls import IGNORE
from gradsnap.observe.structure import evaluating

_SAME = 1e-5  # both come from the same logits, in fp32


def _cross_entropy(logits: Tensor, targets: Tensor) -> float:
    if logits.shape[:-1] != targets.shape:
        return math.nan
    return float(
        nn.functional.cross_entropy(
            logits.detach().flatten(0, -2).double(), targets.flatten(), ignore_index=IGNORE
        )
    )


class OwnLoss:
    """One forward pass with labels. The loss is NaN where the model has none."""

    def __init__(self, model: Any, inputs: dict[str, Tensor]) -> None:
        self._labels, self.loss, self.auxiliary, self.weight = inputs["labels"], math.nan, 0.0, 0.0
        try:
            with evaluating(model), torch.random.fork_rng(devices=[]), torch.enable_grad():
                output = model(**inputs | {"labels": self._labels.clone()})
            self._logits, loss, auxiliary = output["logits"], output["loss"], output.get("aux_loss")
            self.loss = float(loss.detach())
        except Exception:  # whatever a model raises that takes no labels, or not these
            return
        if isinstance(auxiliary, Tensor) and auxiliary.numel() == 1 and auxiliary.requires_grad:
            # Models name the coefficient in many ways. The graph has its value.
            (weight,) = torch.autograd.grad(loss, auxiliary, allow_unused=True)
            self.auxiliary, self.weight = (
                float(auxiliary.detach()),
                0.0 if weight is None else float(f"{weight:.7g}"),
            )

    def departure(self, targets: Tensor, weight: float) -> str | None:
        """How it differs from cross-entropy on `targets`, with `weight` times the auxiliary loss."""
        if math.isnan(self.loss):
            return None

        def explained_by(targets: Tensor, weight: float) -> bool:
            expected = _cross_entropy(self._logits, targets) + weight * self.auxiliary
            return math.isclose(self.loss, expected, rel_tol=_SAME)

        shifted = nn.functional.pad(self._labels[:, 1:], (0, 1), value=IGNORE)
        if explained_by(targets, weight):
            return None
        if explained_by(targets, self.weight):
            return f"it adds {self.weight:g} × its auxiliary loss"
        if explained_by(self._labels, self.weight):
            return "it does not shift the labels, so it scores each position against its own token"
        if explained_by(shifted, self.weight):
            return "it shifts the labels, so it scores each position against the next one's"
        ours = _cross_entropy(self._logits, targets) + weight * self.auxiliary
        return f"on a few tokens it is {self.loss:.6g}, and the mean cross-entropy gives {ours:.6g}"


def short_row(batch: dict[str, Tensor], targets: Tensor) -> dict[str, Tensor]:
    """The shortest row that has a few targets, or else any, without the padding after it."""
    counts, mask = (targets != IGNORE).sum(1).clamp(max=3), batch["attention_mask"]
    ends = mask.flip(1).cummax(1).values.sum(1)
    row = min(range(len(mask)), key=lambda row: (-int(counts[row]), int(ends[row])))
    return {name: values[row : row + 1, : ends[row]] for name, values in batch.items()}
