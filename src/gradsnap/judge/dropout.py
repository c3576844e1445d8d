"""Judge a step with dropout on. No stored mask suits every split, so it is held to what must be true anyway."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from gradsnap.golden.keys import key_of
from gradsnap.judge.results import Check, TensorResult
from gradsnap.observe.instruments.dropout import distance
from gradsnap.observe.records import DropoutRecord

# A gradient that is only rounding noise is measured against this share of the typical one.
_NOISE_SHARE = 1e-2


def _result(name: str, check: Check) -> TensorResult:
    return TensorResult(name, "pass" if check.passed else "fail", [check])


def judge_recomputation(ranks: Sequence[DropoutRecord], limit: float) -> list[TensorResult]:
    worst: dict[str, Check] = {}
    for number, rank in enumerate(ranks):
        for module, (gap, where) in rank.recomputed.items():
            if module not in worst or gap > worst[module].value:
                place = f"{where}, on rank {number}" if len(ranks) > 1 else where
                worst[module] = Check("recomputed", gap, limit, place)
    return [_result(f"recomputed/{module}", check) for module, check in worst.items()]


def judge_replicas(ranks: Sequence[DropoutRecord], limit: float) -> list[TensorResult]:
    """Those that have replicas, or are not finite."""
    boxes: dict[tuple[str, Any], list[np.ndarray]] = {}
    for rank in ranks:
        for box, sketch in rank.gradients.items():
            boxes.setdefault(box, []).append(sketch)
    norms = [copies[0][0] for copies in boxes.values() if np.isfinite(copies[0][0])]
    least, worst = _NOISE_SHARE * float(np.median(norms or [0.0])), dict[str, Check]()
    for (name, _), copies in boxes.items():
        if not np.isfinite(copies).all():
            check = Check("non_finite", 1, 0)
        elif len(copies) > 1 and any(copy[0] for copy in copies):
            gap = max(distance(copies[0], copy, least) for copy in copies[1:])
            check = Check("replicas", gap, limit, "between ranks")
        else:
            continue
        worst[name] = max(worst.get(name, check), check, key=lambda found: found.usage)
    return [_result(key_of("grad", name), check) for name, check in worst.items()]
