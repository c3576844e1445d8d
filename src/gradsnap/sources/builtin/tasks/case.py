"""The user's own step: any module, batch and loss."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor, nn
from torch.optim import Optimizer

from gradsnap.errors import InputError
from gradsnap.plugins import load_plugin


@dataclass(frozen=True)
class Case:
    """A training step to record or verify.

    Attributes:
        model: A module, which is copied and never changed, or a function that builds one.
        batch: Tensors whose first dimension is the row, or one such batch for each step. Those
            that require a gradient get it recorded.
        loss: Called with the (wrapped) model and some rows of the batch. Returns their *mean*
            loss, or that and the model's output, which is then compared as `logits`.
        count: How many terms that mean is over, for some rows. By default, the number of rows.
        optimizer: Builds your own from the model, with any parameter groups. By default, the
            one that `record` is asked for.
    """

    model: nn.Module | Callable[[], nn.Module]
    batch: Mapping[str, Tensor] | Sequence[Mapping[str, Tensor]]
    loss: Callable[[nn.Module, dict[str, Tensor]], Tensor | tuple[Tensor, Tensor]]
    count: Callable[[dict[str, Tensor]], float] | None = None
    optimizer: Callable[[nn.Module], Optimizer] | None = None


CaseSource = Case | Callable[[], Case] | str


def load_case(source: CaseSource) -> Case:
    found = load_plugin("cases", source) if isinstance(source, str) else source
    case = found() if callable(found) else found
    if not isinstance(case, Case):
        raise InputError(
            f"{source} gave a {type(case).__name__}. Make it a gradsnap.Case, or a function that returns one."
        )
    return case


def new_model(case: Case) -> nn.Module:
    return copy.deepcopy(case.model) if isinstance(case.model, nn.Module) else case.model()


def count_terms(case: Case, batch: dict[str, Tensor]) -> float:
    return float(case.count(batch)) if case.count else float(len(next(iter(batch.values()))))


def case_batches(case: Case, steps: int) -> list[dict[str, Tensor]]:
    batches = [case.batch] if isinstance(case.batch, Mapping) else list(case.batch)
    if len(batches) < steps:
        raise InputError(
            f"The case has {len(batches)} batches for {steps} steps. Give it a list, one for each step."
        )
    for batch in batches[:steps]:
        tensors = isinstance(batch, Mapping) and all(isinstance(v, Tensor) and v.ndim for v in batch.values())
        if not tensors or len({len(values) for values in batch.values()}) != 1:
            raise InputError(
                "A case's batch must be a dict of tensors that share their first dimension, the row."
            )
        if count_terms(case, dict(batch)) <= 0:
            raise InputError("The case's batch has no targets, so there is no loss. Give it some.")
    return [dict(batch) for batch in batches[:steps]]
