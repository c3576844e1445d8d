"""Build a run's report, once, from what its comparison found."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gradsnap.diagnosis.cause import Cause
from gradsnap.diagnosis.diagnose import diagnose
from gradsnap.diagnosis.evidence import Evidence, RunFacts
from gradsnap.environment import environment_changes
from gradsnap.golden.keys import parse_key
from gradsnap.golden.unexercised import first_few, unexercised_parameters
from gradsnap.judge.comparison import Comparison
from gradsnap.observe.snapshot.layout import RowLayout
from gradsnap.reports.report import Report


def build_report(
    comparison: Comparison,
    facts: RunFacts,
    layout_of: Callable[[int], RowLayout],
    notes: Sequence[str] = (),
    failure_notes: Sequence[str] = (),
    unexercised: Sequence[str] = (),
    observed_causes: Sequence[Cause] = (),
    **fields: Any,
) -> Report:
    """`fields` are those of the report that no comparison knows, such as its `id`.

    `observed_causes` were seen to happen, so they take the place of what the errors' patterns suggest.
    """
    reader, rule = comparison.reader, comparison.rule
    phase, tensors = comparison.first_failure, comparison.tensors
    verdict, reason = comparison.verdict()
    causes: list[Cause] = []
    notes = [*notes, *_routing_notes(comparison, verdict), *_buffer_notes(comparison)]
    if phase is not None:
        tokens = layout_of(phase.step).tokens()
        evidence = Evidence(
            reader,
            phase.measurement,
            phase.results,
            comparison.budget,
            phase.step,
            facts,
            comparison.device,
            tokens,
        )
        causes, fields["first_module"] = diagnose(evidence)
        fields |= {"first_step": phase.step, "token_errors": _token_errors(evidence)}
    if verdict == "fail":
        # Wrong weights explain everything after them.
        causes = list(observed_causes) or _wrong_weights(comparison) or _only_buffers(comparison) or causes
        causes = causes or [_without_a_failing_phase(comparison, reason)]
        notes += [comparison.refusal] if comparison.refusal else []
        if comparison.precision.noise != "fp32" and reason is None:
            notes = [*notes, "Run the same layout in fp32, which is thousands of times sharper."]
        notes = [*notes, *failure_notes]
    if "environment" in fields:
        fields["environment_changes"] = environment_changes(
            reader.manifest.environment, fields["environment"]
        )
    overrides = [
        str(override) + ("" if any(override.matches(t.name) for t in tensors) else " (matches no tensor)")
        for override in rule.overrides
    ]
    # Format version 1 lists nothing, but its manifest still shows the idle parameters.
    entries = [*unexercised_parameters(reader.manifest), *reader.manifest.unexercised, *unexercised]
    fields["unexercised"] = list(dict.fromkeys(entries))
    fields["replayed_ties"] = comparison.replayed
    sketches = {key for key, entry in reader.manifest.tensors.items() if entry.bands}
    fields["sketched"] = sum(tensor.name in sketches and tensor.status != "not_given" for tensor in tensors)
    fields["detectable_row_error"] = comparison.detectable_row_error
    fields |= {"dtype": comparison.precision.name, "device": comparison.device, "rule": rule.name}
    return Report(
        verdict=verdict, reason=reason, diagnosis=causes, detectable_scale_error=comparison.detectable_scale_error,
        checks=comparison.checks, tensors=tensors, overrides=overrides, notes=list(notes), **fields,
    )  # fmt: skip


def _wrong_weights(comparison: Comparison) -> list[Cause]:
    wrong = [
        t.name for t in comparison.tensors if t.name.startswith("weight/") and t.checks[0].name != "missing"
    ]
    if not wrong:
        return []
    found = f"the model's weights are not the golden's ({len(wrong)} differ, first {wrong[0]})"
    advice = "Load them with golden.load_weights, and check before the optimizer steps"
    return [Cause("weights", f"{found}. {advice}")]


def _routing_notes(comparison: Comparison, verdict: str) -> list[str]:
    notes = []
    if comparison.replayed:
        notes.append(
            f"{comparison.replayed} near-ties in expert routing were replayed as the golden has them."
        )
    if not comparison.routed_freely or comparison.budget is None:
        return notes
    remedy = (
        "`snap verify` replays it, and so does a model with the golden's routers after golden.load_weights."
    )
    if not comparison.budget.free_routing:
        allowance = "and this golden has no budget for that, so a flipped near-tie may be all that differs"
        return notes + [f"Expert routing was not replayed, {allowance}. Record it again."] * (
            verdict == "fail"
        )
    return [
        *notes,
        f"Expert routing was not replayed, so the budget is that of free routing, which is blunter. {remedy}",
    ]


def _buffer_notes(comparison: Comparison) -> list[str]:
    if not (names := list(dict.fromkeys(comparison.excused_buffers))):
        return []
    return [
        f"Some buffers differ, as splitting the rows may make them, and count as weak: {first_few(names)}. "
        "To check them, run the batch whole on one rank."
    ]


def _only_buffers(comparison: Comparison) -> list[Cause]:
    wrong = [parse_key(tensor.name) for tensor in comparison.tensors if tensor.status == "fail"]
    if (
        not wrong
        or any(key.kind != "new_buffer" for key in wrong)
        or not all(c.passed for c in comparison.checks)
    ):
        return []
    names = first_few(list(dict.fromkeys(key.name for key in wrong)))
    rivals = "Their update may be wrong, or skipped, or repeated by a second or recomputed forward pass"
    return [Cause("buffers", f"only buffers differ after the step: {names}. {rivals}")]


def _without_a_failing_phase(comparison: Comparison, strictness: str | None) -> Cause:
    if excess := next((check for check in comparison.checks if not check.passed), None):
        router = parse_key(excess.name).name.rpartition("/")[0]
        return Cause(
            "routing",
            f"{router} chooses other experts than the golden's for {excess.value:g} tokens that nearly tie, "
            f"and rounding explains at most {excess.limit:g}",
        )
    if strictness is None:
        return Cause("missing", "some of the golden's parameters are missing")
    unproven = [tensor.name for tensor in comparison.tensors if tensor.status != "pass"]
    return Cause("strict", f"weak or not given: {', '.join(unproven[:6])}")


def _token_errors(evidence: Evidence) -> list[list[float]] | None:
    if evidence.token_usage is None or evidence.tokens is None:
        return None
    rows = np.split(evidence.token_usage, np.bincount(evidence.tokens[0]).cumsum()[:-1])
    return [[float(f"{value:.3g}") for value in row] for row in rows]
