"""Judge a step with dropout on. No stored mask suits every split, so it is held to what must be true anyway."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from gradsnap.diagnosis.cause import Cause
from gradsnap.golden.keys import key_of
from gradsnap.golden.unexercised import first_few
from gradsnap.judge.results import Check, TensorResult
from gradsnap.launch.collective import name_ranks
from gradsnap.observe.instruments.dropout import DropoutRecord, distance
from gradsnap.reports.report import Report

# A gradient that is only rounding noise is measured against this share of the typical one.
_NOISE_SHARE = 1e-2
_NOT_RECOMPUTED = "Recomputation under dropout: no module ran again. Turn activation checkpointing on."
_NO_REPLICAS = "Replicas under dropout: no two ranks hold the same part of a gradient."


def judge_dropout(ranks: Sequence[DropoutRecord], unexercised: Sequence[str] = (), **fields: Any) -> Report:
    """`ranks` has each rank's record, in order. `fields` are the report's, such as `id` and `golden`.

    A step in which nothing could have gone wrong is skipped, and not passed.
    """
    limit = max(rank.limit for rank in ranks)
    recomputed, gradients = _recomputation(ranks, limit), _gradients(ranks, limit)
    fields["notes"] = [*fields.get("notes", ()), *_equal_masks(ranks)]
    report = Report(verdict="pass", tensors=[*recomputed, *gradients], **fields)
    report.unexercised = [*[_NOT_RECOMPUTED] * (not recomputed), *unexercised]
    report.unexercised += [_NO_REPLICAS] * (len(ranks) > 1 and not gradients)
    if failing := [tensor for tensor in recomputed if tensor.status == "fail"]:
        report.first_module = failing[0].name.removeprefix("recomputed/") or None
        text = (
            f"recomputation does not see what the forward pass saw, first in {report.first_module or 'the model'}, "
            "so the gradient is not that of the loss. It may draw new dropout masks: restore the generator's "
            "state for it, as preserve_rng_state=True does"
        )
        report.diagnosis.append(Cause("recomputation", text))
    texts = {
        "non_finite": "with dropout on, gradients hold NaN or infinity: {}",
        "replicas": (
            "with dropout on, replicas disagree on {}. Ranks that compute the same values, as tensor-parallel "
            "ones do, must draw the same masks for them. If the run without dropout fails too, start there"
        ),
    }
    for check, text in texts.items():
        if names := [t.name for t in gradients if t.status == "fail" and t.checks[0].name == check]:
            report.diagnosis.append(Cause(check, text.format(first_few(names))))
    if report.diagnosis:
        report.verdict, report.first_step = "fail", 1
    elif not any(rank.drew for rank in ranks):
        report.verdict, report.tensors = "skip", []
        report.reason = "The step drew no random numbers, so no dropout was checked. Give the model some."
    elif not report.tensors:
        report.verdict = "skip"
        report.reason = (
            "Nothing was recomputed, and no gradient has replicas, so dropout could spoil nothing."
        )
    return report


def _result(name: str, check: Check) -> TensorResult:
    return TensorResult(name, "pass" if check.passed else "fail", [check])


def _recomputation(ranks: Sequence[DropoutRecord], limit: float) -> list[TensorResult]:
    worst: dict[str, Check] = {}
    for number, rank in enumerate(ranks):
        for module, (gap, where) in rank.recomputed.items():
            if module not in worst or gap > worst[module].value:
                worst[module] = Check(
                    "recomputed", gap, limit, where + f", on rank {number}" * (len(ranks) > 1)
                )
    return [_result(f"recomputed/{module}", check) for module, check in worst.items()]


def _gradients(ranks: Sequence[DropoutRecord], limit: float) -> list[TensorResult]:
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


def _equal_masks(ranks: Sequence[DropoutRecord]) -> list[str]:
    seen = sorted((rank.mask, number) for number, rank in enumerate(ranks) if rank.mask)
    for _, pairs in itertools.groupby(seen, key=lambda pair: pair[0]):
        alike = [number for _, number in pairs]
        if len({ranks[number].data for number in alike}) > 1:
            return [
                f"The same dropout masks are drawn on {name_ranks(alike)}, which hold different data. Seed each "
                "data-parallel rank differently, once the weights are made."
            ]
    return []
