"""Patterns within tensors: one factor, disagreeing replicas, a wrong region, rearranged values."""

import math

import numpy as np

from gradsnap.diagnosis.cause import Cause
from gradsnap.diagnosis.evidence import Evidence
from gradsnap.golden.keys import key_of, parse_key
from gradsnap.golden.manifest import Manifest
from gradsnap.judge.verdict import block_usage, pooled_scale_error
from gradsnap.observe.measure.statistics import ERROR, GOLDEN, Floats, Stats, block_starts

_NOUNS = {"grad": "gradients", "update": "updates"}


def name_some(keys: list[str]) -> str:
    return keys[0] if len(keys) == 1 else f"{keys[0]} and {len(keys) - 1} more"


def structure(evidence: Evidence) -> list[Cause]:
    phrases = {
        "missing": "missing, wholly or on some rank",
        "extra": "not expected by the golden",
        "shape": "of the wrong shape",
        "padding": "with a gradient in the padding, which must be kept out of the softmax",
        "non_finite": "holding NaN or infinity",
    }
    causes = []
    for check, phrase in phrases.items():
        if keys := evidence.failing(check=check):
            causes.append(Cause(check, f"{phrase}: {name_some(keys)}"))
    return causes


def replicas(evidence: Evidence) -> list[Cause]:
    keys = [key for key, stats in evidence.wrong.items() if stats.replica_gap > 2 * evidence.noise(key)]
    if not keys:
        return []
    if evidence.facts.ranks == 1:
        text = f"a tie was lost: several parameters hold {name_some(keys)}, and each has only its own part"
        return [Cause("tied_weights", text)]
    why = (
        "a reduction was skipped, as when the forward pass bypasses the DDP wrapper or a partial sum is taken "
        "as whole"
    )
    if evidence.parameter_kind == "update":
        why = "they step with different learning rates, clipping norms or optimizer states"
    return [
        Cause("replicas", f"replicas disagree: ranks hold different values of {name_some(keys)}, so {why}")
    ]


def buffers(evidence: Evidence) -> list[Cause]:
    keys = [key for key in evidence.failing("new_buffer") if key in evidence.measured]
    if not keys:
        return []
    why = "The rule that updates it, its momentum, or the rows that it sees may differ"
    if any(evidence.measured[key].replica_gap > 2 * evidence.noise(key) for key in keys):
        why = "Ranks hold different values, so each may update it from its own rows alone"
    return [Cause("buffers", f"the step leaves other values in a buffer: {name_some(keys)}. {why}")]


def common_factor(evidence: Evidence) -> float | None:
    """The one factor by which all gradients, or all updates, are off."""
    strong = evidence.strong
    factor = 1 + pooled_scale_error(list(strong.values()))
    all_alike = strong and all(_has_factor(evidence, key, factor) for key in strong)
    return factor if all_alike and _is_off(evidence, [*strong], factor) else None


def scale(evidence: Evidence) -> list[Cause]:
    noun, strong = _NOUNS[evidence.parameter_kind], evidence.strong
    if (factor := common_factor(evidence)) is not None:
        if _are_zero(evidence, [*strong]):
            return [Cause("zero", f"all {noun} are zero")]
        return [Cause("scale", f"all {noun} are {_explain_factor(evidence, factor, [*strong])}")]
    causes: list[Cause] = []
    left = [key for key in evidence.wrong if evidence.is_multiple(key)]
    # A few multiples among many other wrong tensors are a coincidence, unless they are exact.
    tight = [
        key for key in left if abs(strong[key].scale_error) * strong[key].norm > 10 * evidence.noise(key)
    ]
    # A single number is always a multiple, so it counts only where nothing else is wrong.
    left = [key for key in tight if math.prod(strong[key].shape) > 1 or len(evidence.wrong) == 1]
    while left and len(causes) < 3:
        factor = 1 + strong[left[0]].scale_error
        group = [key for key in left if key == left[0] or _has_factor(evidence, key, factor)]
        left = [key for key in left if key not in group]
        if _are_zero(evidence, group):
            causes.append(Cause("zero", f"all zeros: {name_some(group)}"))
        else:
            causes.append(Cause("scale", f"{name_some(group)}: {_explain_factor(evidence, factor, group)}"))
    return causes


def _are_zero(evidence: Evidence, keys: list[str]) -> bool:
    tensors = [evidence.strong[key] for key in keys]
    # A factor such as 1/65536 is no zero, though the sums give its norm only to a part in a thousand.
    return all(abs(1 + s.scale_error) < 1e-6 and s.candidate_norm <= 2e-3 * s.norm for s in tensors)


def _slack(evidence: Evidence, keys: list[str], factor: float) -> float:
    norm = math.hypot(*(evidence.strong[key].norm for key in keys))
    return abs(factor) * (4 * math.hypot(*map(evidence.noise, keys)) / norm + 1e-5) + 1e-6


def _has_factor(evidence: Evidence, key: str, factor: float) -> bool:
    own = 1 + evidence.strong[key].scale_error
    return evidence.is_multiple(key) and abs(own - factor) <= _slack(evidence, [key], factor)


def _is_off(evidence: Evidence, keys: list[str], factor: float) -> bool:
    if evidence.tolerances is None or evidence.parameter_kind == "update":
        return abs(factor - 1) > _slack(evidence, keys, 1.0) / 4
    gradients = [
        key for key in evidence.results if parse_key(key).kind == "grad" and key in evidence.measured
    ]
    return abs(factor - 1) > evidence.tolerances.pooled_scale_limit(evidence.step, gradients)


def _explain_factor(evidence: Evidence, factor: float, keys: list[str]) -> str:
    """The factor, the run's numbers that it equals, and what such a match means."""
    everywhere, of_updates = len(keys) == len(evidence.strong), evidence.parameter_kind == "update"
    numbers = dict(evidence.facts.numbers)
    if everywhere and not of_updates:
        numbers |= _counts(evidence.reader.manifest, evidence.step)
    slack = min(_slack(evidence, keys, factor), 0.1 * abs(factor))
    forms = {1: "{n:g} is", -1: "that is 1/{n:g}, and {n:g} is", 2: "that is {n:g}², and {n:g} is"}
    forms[-2] = "that is 1/{n:g}², and {n:g} is"
    matches = []
    for power, form in forms.items():
        for number in sorted({n for n in numbers.values() if n > 1 and abs(n**power - factor) <= slack}):
            names = [name for name, value in numbers.items() if value == number]
            meaning = "" if of_updates or abs(power) > 1 else f": {_meaning(names, power)}"
            matches.append(f"{form.format(n=number)} {' and '.join(names)}{meaning}")
    digits = max(2, 1 - math.floor(math.log10(min(abs(factor - 1), abs(factor)) or 1)))
    text = f"{factor:.{min(digits, 9)}f} × the golden"
    text += f", and {'; or '.join(matches)}" if matches else ""
    if of_updates:
        return text
    if not everywhere:
        rival = "A constant of that size in the model's backward pass would look the same"
        return f"{text}. {rival}" if matches else text
    if evidence.status("loss") == "pass":
        return (
            text
            if matches
            else f"{text}. The loss is right, so they were clipped, or another was back-propagated"
        )
    loss = evidence.measured.get(key_of("loss", step=evidence.step))
    if loss is not None and abs(1 + loss.scale_error - factor) <= slack:
        return f"{text}. So is the loss: check its divisor, and any weight on it"
    return f"{text}. A weight of that size on the loss would look the same" if matches else text


def _counts(manifest: Manifest, step: int) -> dict[str, float]:
    """What a loss may be a mean over."""
    if manifest.command is None:
        return {"the number of targets": manifest.task.num_targets[step - 1]}
    targets = sum(manifest.command.targets[step - 1]) if manifest.command.targets else 0
    return {"the number of samples": manifest.task.num_targets[step - 1], "the number of targets": targets}


def _meaning(names: list[str], power: int) -> str:
    if names == ["the loss scale"]:
        return "it was never taken off" if power > 0 else "it was taken off twice"
    return "a missing average" if power > 0 else "one division too many, or a missing sum"


def region(evidence: Evidence) -> list[Cause]:
    """Tensors whose error lies in a few slices, with the rest within tolerance."""
    if evidence.tolerances is None:
        return []
    found = []
    for key, stats in evidence.wrong.items():
        usage = block_usage(stats, evidence.tolerances.limits(key, stats))
        starts = block_starts(stats.shape)
        by_axis = np.split(usage, np.cumsum([len(at) for at in starts])[:-1])
        shares = [((blocks > 1).mean(), axis) for axis, blocks in enumerate(by_axis) if (blocks > 1).any()]
        for share, axis in sorted(shares)[:1]:
            bad = np.repeat(by_axis[axis] > 1, np.diff(starts[axis], append=stats.shape[axis]))
            errors, golden = stats.axes[axis][[ERROR, GOLDEN]]
            # Rows with no gradient are right for free, so the rest must hold some of the tensor.
            rest_counts = golden[~bad].sum() > 0.1 * golden.sum()
            clean = rest_counts and errors[~bad].sum() <= (2 * evidence.noise(key)) ** 2
            if share <= 0.8 and clean and errors[bad].sum() > (4 * evidence.noise(key)) ** 2 * share:
                found.append((key, _describe_region(stats, axis, np.flatnonzero(bad))))
    if not found or 2 * len(found) < len(evidence.wrong):
        return []
    more = f", and likewise in {len(found) - 1} more tensors" if len(found) > 1 else ""
    return [Cause("region", f"in {found[0][0]}, {found[0][1]}; the rest is right{more}")]


def _describe_region(stats: Stats, axis: int, bad: np.ndarray) -> str:
    text = stats.describe(axis, int(bad[0]), int(bad[-1]))
    count = len(bad) * (stats.sketch.bands[axis] if stats.sketch else 1)
    if len(bad) <= bad[-1] - bad[0]:
        text = f"{count} of {text}"
    zero = stats.candidate_squares(axis)[bad].sum() <= 1e-5 * stats.axes[axis][GOLDEN, bad].sum()
    text += f" {'is' if count == 1 else 'are'} {'zero' if zero else 'wrong'}"
    if count > len(bad) and not zero:
        text += " somewhere"
    owners = sorted({part.rank for part in stats.parts if part.squared_error > 0.01 * stats.error**2})
    if len({part.rank for part in stats.parts}) > 1 or stats.replica_gap:
        text += f", held by rank {', '.join(map(str, owners))}"
    return text


def rearranged(evidence: Evidence) -> list[Cause]:
    """Tensors with the right values in the wrong places, as their slices' norms show."""
    far = {key: stats for key, stats in evidence.wrong.items() if stats.error > 16 * evidence.noise(key)}
    far = {key: stats for key, stats in far.items() if not evidence.is_multiple(key)}
    found: dict[str, list[str]] = {}
    for key, stats in far.items():
        # The sums are fp32, and a candidate's squares are the difference of three.
        slack = 4 * evidence.noise(key) / stats.norm + 1e-5 * (1 + stats.error / stats.norm)
        axes = range(len(stats.shape))
        own, golden = [stats.candidate_squares(a) for a in axes], [stats.axes[a][GOLDEN] for a in axes]
        in_place = [_distance(own[a], golden[a]) for a in axes]
        # Any small error leaves the norms nearly as they were, so another order must fit them far better.
        limit = min(slack, max(in_place) / 10)
        twins = [k for k, other in far.items() if k != key and other.shape == stats.shape]
        if (
            stats.shape == stats.shape[::-1]
            and len(axes) == 2
            and max(map(_distance, own, golden[::-1])) < limit
        ):
            found.setdefault("transposed", []).append(key)
        elif twin := next((k for k in twins if _distance(own[0], far[k].axes[0][GOLDEN]) < limit), None):
            found.setdefault("swapped", []).append(f"{key} holds {twin}")
        elif all(_distance(np.sort(own[a]), np.sort(golden[a])) < limit for a in axes):
            found.setdefault("permuted", []).append(key)
    if 2 * sum(map(len, found.values())) < len(evidence.wrong):
        return []
    phrases = {"permuted": "the right values in the wrong order"}
    return [Cause(cause, f"{phrases.get(cause, cause)}: {name_some(keys)}") for cause, keys in found.items()]


def _distance(squares: Floats, golden: Floats) -> float:
    return float(np.linalg.norm(squares - golden) / np.linalg.norm(golden))


def some_tokens(evidence: Evidence) -> list[Cause]:
    key = key_of("logits", step=evidence.step)
    if evidence.token_usage is None or evidence.tokens is None:
        return []
    bad, errors = evidence.token_usage > 1, evidence.measured[key].axes[0][ERROR]
    if bad.all() or not bad.any() or errors[~bad].sum() > (2 * evidence.noise(key)) ** 2:
        return []
    # An error in every token leaves some just under their limits. Right ones are far under.
    if np.median(evidence.token_usage[~bad]) > 0.5:
        return []
    row, position = evidence.tokens
    # A row that ends before the first wrong position says nothing about sequences.
    right = sorted(set(row[position >= position[bad].min()].tolist()) - set(row[bad].tolist()))
    if right and bad[np.isin(row, row[bad])].mean() > 0.5:
        listed = ", ".join(map(str, right[:8])) + (", ..." if len(right) > 8 else "")
        text = (
            f"the logits of only some sequences are wrong; rows {listed} are right. Suspect the mask "
            "between packed sequences, a convolution or state that crosses them, position ids, or a path "
            "that only some batches take"
        )
        return [Cause("sequences", text)]
    text = (
        f"the logits of only some positions are wrong: {int(bad.sum())} of {len(bad)} tokens, from position "
        f"{position[bad].min()} to {position[bad].max()}. Suspect the attention mask, a sliding window, "
        "or the edges of chunks or documents"
    )
    return [Cause("positions", text)]
