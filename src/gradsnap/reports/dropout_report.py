"""The report of a step with dropout on."""

import itertools
from collections.abc import Sequence
from typing import Any

from gradsnap.diagnosis.cause import Cause
from gradsnap.golden.unexercised import first_few
from gradsnap.judge.dropout import judge_recomputation, judge_replicas
from gradsnap.launch.collective import name_ranks
from gradsnap.observe.records import DropoutRecord, StepRecord
from gradsnap.reports.report import Report

_NOT_RECOMPUTED = "Recomputation under dropout: no module ran again. Turn activation checkpointing on."
_NO_REPLICAS = "Replicas under dropout: no two ranks hold the same part of a gradient."


def dropout_report(records: Sequence[StepRecord], unexercised: Sequence[str] = (), **fields: Any) -> Report:
    """`records` has each rank's, in order. `fields` are the report's, such as `id` and `golden`.

    A step in which nothing could have gone wrong is skipped, and not passed.
    """
    ranks = [record.dropout for record in records if record.dropout]
    limit = max(rank.limit for rank in ranks)
    recomputed, gradients = judge_recomputation(ranks, limit), judge_replicas(ranks, limit)
    fields["notes"] = [*fields.get("notes", ()), *_equal_masks(ranks)]
    report = Report(verdict="pass", tensors=[*recomputed, *gradients], **fields)
    report.unexercised = [*unexercised] if recomputed else [_NOT_RECOMPUTED, *unexercised]
    if len(ranks) > 1 and not gradients:
        report.unexercised.append(_NO_REPLICAS)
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
