"""Causes that were seen to happen. They take the place of what the errors' patterns suggest."""

import math

from gradsnap.diagnosis.cause import Cause
from gradsnap.diagnosis.other_samples import explain_step
from gradsnap.golden.keys import OPTIMIZER_KINDS, key_of, parse_key
from gradsnap.golden.unexercised import first_few
from gradsnap.judge.comparison import Comparison
from gradsnap.judge.judge import Judgement
from gradsnap.observe.calls import stored_fingerprints
from gradsnap.observe.records import StepRecord, even_tokens, rates_of


def causes_at_the_start(comparison: Comparison) -> list[Cause]:
    """Wrong weights explain everything after them."""
    starting = (t for t in comparison.tensors if parse_key(t.name).kind in ("weight", "buffer"))
    failed = {tensor.name: tensor.checks[0].name for tensor in starting}
    if split := [key for key, check in failed.items() if check == "replicas"]:
        text = (
            "replicas disagree before the first step: ranks start from different values of "
            f"{first_few(split)}. Seed every rank alike, or broadcast the weights and buffers"
        )
        return [Cause("replicas", text)]
    if rounded := [parse_key(key).name for key, check in failed.items() if check == "rounded"]:
        text = f"the fp32 master weights were lost: since the last update, {first_few(rounded)} were rounded to 16 bits"
        return [Cause("master_weights", f"{text}. Save and load the master copies")]
    if comparison.reader.manifest.command and (found := _wrong_start(comparison, failed)):
        return [Cause("initialisation", found)]
    if wrong := [key for key, check in failed.items() if check != "missing"]:
        found = f"the model's weights are not the golden's ({len(wrong)} differ, first {wrong[0]})"
        advice = "Load them with golden.load_weights, and check before the optimizer steps"
        return [Cause("weights", f"{found}. {advice}")]
    return []


def _wrong_start(comparison: Comparison, failed: dict[str, str]) -> str | None:
    def names(*checks: str) -> list[str]:
        return [parse_key(key).name for key, check in failed.items() if check in checks]

    if spoilt := names("non_finite"):
        return f"starting weights hold NaN or infinity: {first_few(spoilt)}. Initialise them after to_empty"
    if fixed := names("start"):
        return (
            f"starting values that depend on no seed are not the golden's: {first_few(fixed)}. A checkpoint may not "
            "have been loaded, or these were not initialised"
        )
    if drawn := names("repeated", "spread", "mean", "zeros"):
        keys = key_of("weight", drawn[0]), key_of("buffer", drawn[0])
        check = next(t.checks[0] for t in comparison.tensors if t.name in keys)
        how = f"{check.name}: {check.where}"
        return f"starting values are drawn otherwise than the golden's: {first_few(drawn)} ({how})"
    return None


def causes_in_settings(comparison: Comparison, last_step: float = math.inf) -> list[Cause]:
    keys = ((parse_key(tensor.name), tensor) for tensor in comparison.tensors)
    checks = (tensor.checks[0] for key, tensor in keys if key.kind == "setting" and key.step <= last_step)
    return [Cause(check.name, check.where or "") for check in checks]


def stale_weights_by(comparison: Comparison, step: int) -> list[Cause]:
    """Weights that were seen to stand still by this step. They explain whatever differs from then on."""
    return [cause for cause in causes_in_settings(comparison, step) if cause.cause == "stale_state"]


def causes_in_a_script(judgement: Judgement) -> list[Cause]:
    """Other samples, other weights of the targets, or another learning rate than the reference's script had."""
    reader, failure = judgement.comparison.reader, judgement.comparison.first_failure
    if failure is None or (recorded := reader.manifest.command) is None or not failure.phase.ranks:
        return []
    step, ranks = failure.phase.step, failure.phase.ranks
    wrong = [parse_key(key) for key, result in failure.results.items() if result.status == "fail"]
    unread = {key.name for key in wrong} - {parse_key(key).name for key in failure.phase.measurement.stats}
    if idle := sorted(unread.intersection(set().union(*(rank.unoptimized for rank in ranks)))):
        text = f"no optimizer holds {first_few(idle)}, which the reference trains. Make it after sharding the model"
        cause: Cause | None = Cause("optimizer", f"{text}, and before any forward pass")
    elif averages := [key.name for key in wrong if key.kind == "average"]:  # a teacher's moves the loss too
        text = f"the moving average of the weights differs, for {first_few(averages)}"
        cause = Cause("average", f"{text}. Its decay is another, or it is updated at other times")
    elif failure.phase.kinds == OPTIMIZER_KINDS:
        cause = _learning_rate(ranks, recorded.learning_rates[step - 1], recorded.scheduler_steps[step - 1])
    else:
        afterwards = (rank for number, ranks in judgement.records.items() if number > step for rank in ranks)
        later = [sample for rank in afterwards for sample in rank.fingerprints]
        cause = explain_step(reader, step, ranks, later)
        if cause and cause.cause != "other_rows" and _lost_its_first_pass(judgement):
            text = (
                "gradients are zeroed between a step's backward passes, so only the last micro-batch counts"
            )
            cause = Cause("accumulation", f"{text}. Call zero_grad once for each optimizer step")
        if cause is None and recorded.even_tokens[step - 1] and not even_tokens(ranks):
            cause = _mean_of_means(ranks)
    return [Cause(cause.cause, f"first at step {step}: {cause.evidence}")] if cause else []


def _lost_its_first_pass(judgement: Judgement) -> bool:
    """What was taken for a dry run was a micro-batch, if the second step has more samples, and the golden's has not."""
    records, reader = judgement.records, judgement.comparison.reader
    if 2 not in records or not any(rank.followed_dry_run for rank in records.get(1, [])):
        return False
    first, second = (sum(len(rank.fingerprints) for rank in records[step]) for step in (1, 2))
    return first < second and len(stored_fingerprints(reader, 1)) == len(stored_fingerprints(reader, 2))


def _mean_of_means(ranks: list[StepRecord]) -> Cause:
    weights = [weight for rank in ranks for weight in rank.token_weights if weight]
    text = (
        f"a mean of means: a target counts up to {max(weights) / min(weights):.5g} times as much on one rank or "
        "micro-batch as on another, and in the golden all count alike. Divide each one's summed loss by the global "
        "count of targets"
    )
    return Cause("normalisation", text)


def _learning_rate(ranks: list[StepRecord], golden: list[float], scheduler_steps: int) -> Cause | None:
    own, stepped = rates_of(ranks), ranks[0].scheduler_steps
    if not own or not golden or (len(own) == len(golden) and all(map(math.isclose, own, golden))):
        return None
    listed = [", ".join(f"{rate:.6g}" for rate in rates) for rates in (own, golden)]
    text = f"the gradients are right, and the learning rate is {listed[0]} where the golden's is {listed[1]}"
    if stepped != scheduler_steps:
        text += f". Its schedule advanced by {stepped} for this update, the reference's by {scheduler_steps}"
        if stepped > scheduler_steps and ranks[0].backwards > 1:
            text += ", as when it is stepped for each micro-batch"
    return Cause("schedule", text)


def only_buffers(comparison: Comparison) -> list[Cause]:
    wrong = [parse_key(tensor.name) for tensor in comparison.tensors if tensor.status == "fail"]
    if (
        not wrong
        or any(key.kind != "new_buffer" for key in wrong)
        or not all(c.passed for c in comparison.checks)
    ):
        return []
    names = first_few(list(dict.fromkeys(key.name for key in wrong)))
    rivals = "Their update may be wrong, or skipped, or repeated by a second or recomputed forward pass"
    stats = comparison.first_failure.phase.measurement.stats if comparison.first_failure else {}
    if any(stats[key].replica_gap > 0.1 * stats[key].error > 0 for key in map(str, wrong) if key in stats):
        rivals = "Ranks hold different values, so each may update them from its own samples alone"
    return [Cause("buffers", f"only buffers differ after the step: {names}. {rivals}")]


def without_a_failing_phase(comparison: Comparison, strictness: str | None) -> Cause:
    if excess := next((check for check in comparison.checks if not check.passed), None):
        kind, name, _ = parse_key(excess.name)
        if kind == "lasting":
            what = "all gradients" if name == "pooled_scale" else name
            return Cause(
                "lasting",
                f"a small error in {what} is within each step's tolerance, and lasts: {excess.where}",
            )
        router = name.rpartition("/")[0]
        return Cause(
            "routing",
            f"{router} chooses other experts than the golden's for {excess.value:g} tokens that nearly tie, "
            f"and rounding explains at most {excess.limit:g}",
        )
    if strictness is None:
        return Cause("missing", "some of the golden's parameters are missing")
    unproven = [tensor.name for tensor in comparison.tensors if tensor.status != "pass"]
    return Cause("strict", f"weak or not given: {', '.join(unproven[:6])}")
