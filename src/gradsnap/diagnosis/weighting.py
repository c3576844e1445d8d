"""Tell how a run weighs its tokens, from the gradient that reaches the last block."""

import numpy as np
from torch.nn import functional

from gradsnap.diagnosis import locating
from gradsnap.diagnosis.cause import Cause
from gradsnap.diagnosis.evidence import Evidence
from gradsnap.golden.keys import key_of
from gradsnap.golden.task_kinds import TASKS
from gradsnap.observe.calls import IGNORE
from gradsnap.observe.measure.statistics import Floats

_ADVICE = "Divide each one's summed loss by the global count of targets"
_MOST_LOGITS = 2**27  # to read for one diagnosis


def _last_gradient(evidence: Evidence) -> str | None:
    boundaries = evidence.reader.manifest.boundaries
    key = key_of("activation_grad", boundaries[-1], evidence.step) if boundaries else None
    return key if key in evidence.measured else None


def _explained_by_factors(evidence: Evidence, key: str, groups: np.ndarray) -> bool:
    """Whether one factor for each group of the sketch's rows accounts for its error."""
    error, cross, golden = (np.bincount(groups, sums) for sums in evidence.measured[key].axes[0])
    along = np.divide(cross**2, golden, out=np.zeros(len(golden)), where=golden > 0)
    noise = evidence.noise(key) * max(
        1.0, evidence.measured[key].candidate_norm / (evidence.measured[key].norm or 1)
    )
    residual = float((error - along).sum())
    return residual <= min((3 * noise) ** 2, 0.25 * error.sum()) + 1e-5 * error.sum()


def tokens_are_right(evidence: Evidence) -> bool:
    """Whether every block's output got the golden's gradient, but for one factor."""
    seen = locating.departures(evidence, "activation_grad")
    keys = [key_of("activation_grad", name, evidence.step) for name in seen]
    return _last_gradient(evidence) is not None and all(
        k in evidence.measured and evidence.is_multiple(k) for k in keys
    )


def weights(evidence: Evidence) -> list[Cause]:
    """Each token's gradient points the right way, and their weights differ from the golden's."""
    key = _last_gradient(evidence)
    if key is None or evidence.is_multiple(key):
        return []
    _, cross, golden = evidence.measured[key].axes[0]
    each = np.arange(len(golden))
    rows = each if evidence.tokens is None else evidence.tokens[0]
    if _explained_by_factors(evidence, key, rows):
        squares = np.bincount(rows, golden)
        has_targets = squares > 0
        factors = 1 + np.bincount(rows, cross)[has_targets] / squares[has_targets]
        targets = None if evidence.tokens is None else np.bincount(rows, golden > 0)[has_targets]
        slack = 4 * evidence.noise(key) / evidence.measured[key].norm + 1e-5
        return [_row_weights(evidence, factors, targets, slack)]
    if not _explained_by_factors(evidence, key, each):
        return []
    text = "tokens of one row have other weights in the loss than the golden's: a per-token weight or mask differs"
    if evidence.facts.numbers.get("the context-parallel size", 1) > 1:
        return [Cause("unknown", f"{text}, or the context-parallel ranks are weighted wrongly")]
    return [Cause("loss", text)]


def _row_weights(evidence: Evidence, factors: Floats, targets: np.ndarray | None, slack: float) -> Cause:
    order = factors.argsort()
    groups = np.empty(len(factors), dtype=int)
    groups[order] = np.append(0, np.diff(factors[order]) > slack * factors.max() / 2).cumsum()
    span = f"from {factors.min():.3g} to {factors.max():.3g} × the golden's"

    def is_mean_of_means(groups: np.ndarray) -> bool:
        """Whether each group has the same say, however many targets it holds."""
        shares = np.bincount(groups, factors * (1 if targets is None else targets))
        return len(shares) > 1 and np.ptp(shares) <= 2 * slack * shares.mean()

    if targets is not None and is_mean_of_means(np.arange(len(factors))):
        return Cause("normalisation", f"each sequence counts alike, as in a mean of their means. {_ADVICE}")
    if 1 <= groups.max() < evidence.parts < len(factors) and factors.min() > slack:
        how = f", as by a mean of their means. {_ADVICE}" if is_mean_of_means(groups) else ""
        return Cause("normalisation", f"ranks or micro-batches are weighted wrongly, {span}{how}")
    text = f"rows have other weights in the loss, {span}: a per-row weight differs"
    if evidence.is_split and not groups.max() >= evidence.parts:
        return Cause("unknown", f"{text}, or ranks or micro-batches are weighted wrongly or left out")
    return Cause("loss", text)


def mean_of_rank_means(evidence: Evidence) -> list[Cause]:
    """Whether the loss is what the golden's own logits give when each rank averages over its rows alone."""
    reader, step = evidence.reader, evidence.step
    ranks, loss_key = int(evidence.facts.numbers.get("the data-parallel size", 1)), key_of("loss", step=step)
    logits, labels = key_of("logits", step=step), key_of("batch", "labels", step)
    if evidence.tokens is None or ranks < 2 or not {logits, labels} <= reader.manifest.tensors.keys():
        return []
    (row, position), shape = evidence.tokens, reader.manifest.tensors[logits].shape
    if reader.manifest.tensors[logits].bands:
        return []
    if len(shape) != 2 or shape[0] != len(row) or shape[0] * shape[1] > _MOST_LOGITS:
        return []
    # Frames have no labels of their own.
    if position.max() >= reader.manifest.tensors[labels].shape[1]:
        return []
    shift = int(TASKS[reader.manifest.task.kind].causal)
    targets = functional.pad(reader.tensor(labels), (0, 1), value=IGNORE)[row, position + shift]
    if targets.max() >= shape[1]:
        return []
    losses = functional.cross_entropy(reader.tensor(logits), targets, ignore_index=IGNORE, reduction="none")
    sums, counts = (np.bincount(row % ranks, values.numpy()) for values in (losses, targets != IGNORE))
    stats = evidence.measured[loss_key]
    miss = abs((sums / np.maximum(counts, 1)).mean() - (1 + stats.scale_error) * stats.norm)
    if miss > min(10 * evidence.noise(loss_key), stats.error / 10):
        return []
    hint = "; see Golden.rescale_loss" if evidence.facts.own_loop else ""
    text = f"ranks are weighted wrongly: the loss is just what a mean of their means gives. {_ADVICE}{hint}"
    return [Cause("normalisation", text)]
