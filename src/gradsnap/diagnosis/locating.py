"""Find the module where a run first departs, from the sketches of activations and of their gradients."""

import math
from dataclasses import dataclass

import numpy as np

from gradsnap.diagnosis.evidence import Evidence
from gradsnap.diagnosis.location import common_module, is_within
from gradsnap.golden.keys import key_of, parse_key
from gradsnap.judge.verdict import block_usage
from gradsnap.observe.measure.statistics import ERROR, GOLDEN

OUTPUT_HEAD = "the output head"
# A module is blamed only if the error grows this much in it, since a small one may have come in unseen.
_JUMP = 3.0


@dataclass
class _Side:
    """The sketch of an inner module's input or output."""

    module: str
    size: float  # the golden's, which tells that two sketches are of one tensor
    error: float  # relative
    departs: bool


def _usage(evidence: Evidence, key: str) -> float | None:
    """The error over its limit, in the whole or in the worst few tokens. None if this run lacks the tensor."""
    stats = evidence.measurement.stats.get(key)
    if key not in evidence.measured or stats is None:
        return None if stats is None or stats.finite else math.inf
    usage = stats.error / (4 * evidence.noise(key) or 1e-30)
    if evidence.tolerances is None or stats.shape[0] < 2:
        return usage
    # A token's sketch is a few numbers, so its noise is rough.
    return max(
        usage, float(np.nan_to_num(block_usage(stats, evidence.tolerances.limits(key, stats)).max())) / 2
    )


def _usages(evidence: Evidence, kind: str) -> dict[str, float]:
    names = evidence.reader.manifest.boundaries
    found = {name: _usage(evidence, key_of(kind, name, evidence.step)) for name in names}
    return {name: usage for name, usage in found.items() if usage is not None}


def departures(evidence: Evidence, kind: str) -> dict[str, bool]:
    """For each boundary that this run produced, whether its sketch is off."""
    return {name: usage > 1 for name, usage in _usages(evidence, kind).items()}


def first_forward(evidence: Evidence) -> str | None:
    usages, before = _usages(evidence, "activation"), 0.0
    for name in evidence.reader.manifest.boundaries:
        # Past a boundary that this run did not produce, the first to depart is not known.
        if name not in usages:
            return None
        if usages[name] > 1:
            return _narrow_forward(evidence, name) if usages[name] > _JUMP * before else None
        before = usages[name]
    logits = _usage(evidence, key_of("logits", step=evidence.step)) or 0.0
    return OUTPUT_HEAD if usages and logits > _JUMP * max(1.0, before) else None


def first_backward(evidence: Evidence) -> str | None:
    """The last module whose output gradient is right and whose own backward is not."""
    boundaries = evidence.reader.manifest.boundaries
    seen, wrong = departures(evidence, "activation_grad"), _failing_parameters(evidence)
    if not wrong or not boundaries or evidence.reader.manifest.command:  # whose trace tells
        return None
    if seen.get(boundaries[-1]):
        return OUTPUT_HEAD
    for index, name in reversed(list(enumerate(boundaries))):
        inside = any(is_within(parameter, name) for parameter in wrong)
        if name in seen and not seen[name]:
            # What enters the first block has no sketch, so there an inner one must depart.
            inner = _narrow_backward(evidence, name, wrong)
            if index and seen.get(boundaries[index - 1]):
                usages = _usages(evidence, "activation_grad")
                return inner or (name if usages[boundaries[index - 1]] > _JUMP * usages[name] else None)
            if not index and inner:
                return inner
        elif inside and not seen:
            return name if _cuts_the_gradients(evidence, boundaries[:index]) else None
    return None


def _cuts_the_gradients(evidence: Evidence, earlier: list[str]) -> bool:
    """With no sketches, go by the parameters: some are right, and all in the earlier blocks are wrong."""
    # A loss that matches in a low precision does not clear the forward pass.
    if (
        evidence.status("logits") != "pass"
        and evidence.tolerances
        and evidence.tolerances.precision.noise != "fp32"
    ):
        return False
    before = [key for key in evidence.strong if any(is_within(parse_key(key).name, name) for name in earlier)]
    return len(evidence.wrong) < len(evidence.strong) and bool(before) and evidence.wrong.keys() >= {*before}


def holder_of_the_wrong(evidence: Evidence) -> str | None:
    """The module that holds every failing gradient, if that lies within one block."""
    module = common_module([name.rpartition(".")[0] for name in _failing_parameters(evidence)])
    return module if any(is_within(module, name) for name in evidence.reader.manifest.boundaries) else None


def _failing_parameters(evidence: Evidence) -> list[str]:
    keys = [*evidence.wrong, *evidence.failing("grad", check="non_finite")]
    return [parse_key(key).name for key in keys]


def _sides(evidence: Evidence, kind: str, block: str) -> list[tuple[_Side | None, _Side | None]]:
    """The input and output of each module in the block, as far as they are known, in order of finishing."""
    found = []
    for key in evidence.reader.manifest.keys(kind, step=evidence.step):
        name, stats = parse_key(key).name, evidence.measurement.stats.get(key)
        if not name.startswith(f"{block}.") or stats is None or stats.shape[0] != 2:
            continue
        errors, sizes = np.sqrt(np.nan_to_num(stats.axes[0][[ERROR, GOLDEN]], nan=np.inf, posinf=np.inf))
        if evidence.tolerances is None:
            departs = errors > 1e-5 * sizes
        else:
            with np.errstate(invalid="ignore"):
                departs = (block_usage(stats, evidence.tolerances.limits(key, stats))[:2] > 0.6) | np.isinf(
                    errors
                )
        entering, leaving = (
            _Side(name, size, error / size, bool(off)) if size else None
            for error, size, off in zip(errors, sizes, departs, strict=True)
        )
        found.append((entering, leaving))
    return found


def _narrow_forward(evidence: Evidence, block: str) -> str:
    """The innermost module around the first departure whose input is right and whose output is not."""
    first = None
    for entering, leaving in _sides(evidence, "activation", block):
        first = first or next((side for side in (entering, leaving) if side and side.departs), None)
        if not (first and leaving and leaving.departs and is_within(first.module, leaving.module)):
            continue
        if entering and not entering.departs and leaving.error > _JUMP * entering.error:
            return leaving.module
    return block


def _narrow_backward(evidence: Evidence, block: str, wrong: list[str]) -> str | None:
    """Find the tensor, last to be made, whose gradient departs, and blame the modules that take it in."""
    modules = _sides(evidence, "activation_grad", block)
    sides = [side for pair in modules for side in pair if side]
    tensors = [side for index, side in enumerate(sides) if not any(_same(side, s) for s in sides[:index])]
    last = next((side for side in reversed(tensors) if side.departs), None)
    if last is None:
        return None
    if any(math.isclose(last.error * last.size, s.size, rel_tol=1e-3) for s in tensors if not s.departs):
        return block  # what is missing is another gradient, whole, so a residual path is cut
    takers = {entering.module: leaving for entering, leaving in modules if entering and _same(entering, last)}
    if not takers:
        return [side for side in sides if _same(side, last)][-1].module.rpartition(".")[0]
    innermost = [name for name in takers if not any(other.startswith(f"{name}.") for other in takers)]
    if any(leaving and last.error < _JUMP * leaving.error for leaving in takers.values()):
        return block
    if any(takers[name] is None for name in innermost):
        return common_module([name.rpartition(".")[0] for name in innermost])
    # Of several, one whose own gradients are wrong as well stands out.
    guilty = [name for name in innermost if any(is_within(parameter, name) for parameter in wrong)]
    return common_module(guilty or innermost)


def _same(one: _Side, other: _Side) -> bool:
    return math.isclose(one.size, other.size, rel_tol=1e-6)
