"""Refuse a reference that gives other results when it runs again."""

from gradsnap.calibrate.noise import NoiseTable
from gradsnap.diagnosis.other_samples import explain_samples
from gradsnap.errors import InputError
from gradsnap.golden.keys import BACKWARD_KINDS
from gradsnap.golden.reader import Reader
from gradsnap.observe.calls import stored_fingerprints
from gradsnap.observe.measure.statistics import Floats
from gradsnap.observe.run import Phase

# The median tensor's relative error, past which a probe is no longer rounding.
_MOST_GRADIENT_ERROR, _MOST_UPDATE_ERROR, _MOST_IN_LOW_PRECISION = 0.01, 0.1, 0.5
_STEADY_LOGITS = 1e-4
DISCONTINUOUS = (
    "The reference repeats itself, but one rounding moves its results by over 1%, as near-ties at ReLU's can. "
    "Where that is so, only a larger error can show."
)


def has_other_samples(reader: Reader, phase: Phase) -> bool:
    own = [rank.fingerprints for rank in phase.ranks]
    return explain_samples(stored_fingerprints(reader, phase.step), own, [], same_layout=True) is not None


def unrepeated(reader: Reader, phase: Phase, level: float, in_fp32: bool) -> InputError | None:
    """What differs in a run that follows the golden's path. `level` is its median tensor's error."""
    is_backward, step = phase.kinds == BACKWARD_KINDS, phase.step
    if (
        is_backward
        and (level > _MOST_GRADIENT_ERROR / 100 or not in_fp32)
        and has_other_samples(reader, phase)
    ):
        return _not_repeatable(
            f"its rows differ at step {step}", "Seed the sampler, the collator and any augmentation"
        )
    if is_backward:
        differs = phase.measurement.problems or level > (
            _MOST_GRADIENT_ERROR if in_fp32 else _MOST_IN_LOW_PRECISION
        )
    else:
        differs = in_fp32 and level > _MOST_UPDATE_ERROR
    if differs:
        split = any(stats.replica_gap > 0.1 * stats.error > 0 for stats in phase.measurement.stats.values())
        what = f"at step {step} its {'gradients' if is_backward else 'updates'} move by {level:.0%}"
        return _not_repeatable(
            f"its weights and rows are the same, but something else differs: {what}",
            "Its replicas disagree, so record on one rank"
            if split
            else "Seed or remove whatever else is random",
        )
    return None


def require_steady(table: NoiseTable, errors: list[Floats], met_ties: bool) -> None:
    """From all of a step's fp32 probes, of which the quietest must be quiet."""
    manifest, level = table.manifest, min(map(table.level, errors))
    if level <= _MOST_GRADIENT_ERROR or manifest.reference["dtype"] not in ("fp64", "fp32"):
        return
    # Randomness would move the logits too. A ReLU that flips moves only the gradients.
    outputs = max(table.level(found, "logits", 1) for found in errors)
    if not (manifest.keys("logits") and outputs < _STEADY_LOGITS and met_ties):
        raise InputError(
            f"Repeating the step in fp32 moves its gradients by {level:.0%}, so it is random or unstable, and "
            "no check could be tight. Remove functional dropout, sampling and noise from the model."
        )
    manifest.warnings.append(
        f"Near-ties at discontinuities, such as ReLU's, move the gradients by {level:.0%} even in fp32, so only a "
        "larger error in them can show."
    )


def _not_repeatable(what: str, remedy: str) -> InputError:
    return InputError(f"The reference is not repeatable: run twice, {what}. {remedy}.")
