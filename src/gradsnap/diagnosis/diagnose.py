"""Name every cause that fits a failure, and the first module where the candidate departs."""

import statistics

from gradsnap.compare.budgets import NORM_MARGIN, Budget
from gradsnap.diagnosis import patterns
from gradsnap.diagnosis.cause import Cause
from gradsnap.diagnosis.evidence import Evidence
from gradsnap.golden.keys import key_of, parse_key
from gradsnap.run.precision import PRECISIONS, ROUNDOFF

OUTPUT_HEAD = "the output head"


def diagnose(evidence: Evidence) -> tuple[list[Cause], str | None]:
    finders = (patterns.replicas, patterns.scale, patterns.region, patterns.rearranged)
    within = [cause for find in finders for cause in find(evidence)]
    causes, module = patterns.structure(evidence), None
    if evidence.parameter_kind == "update":
        causes += [_optimizer(evidence), *within]
    elif evidence.status("logits") == "fail" and key_of("logits", step=evidence.step) in evidence.measured:
        module = _first_forward(evidence)
        causes += [*_forward(evidence, module), *(patterns.some_tokens(evidence) or _precision(evidence))]
        causes += patterns.replicas(evidence)
    else:
        module = _first_backward(evidence)
        causes += [*within, *_precision(evidence)]
        if not within or (module not in (None, OUTPUT_HEAD)):
            causes += _after_the_forward(evidence, module)
        elif evidence.status("loss") == "fail":
            causes += _loss(evidence)
        module = None if module == OUTPUT_HEAD else module
    causes = causes or [Cause("unknown", "unknown: the errors fit no pattern that gradsnap knows")]
    if evidence.reader.manifest.steps > 1:
        what = "only the updates differ" if evidence.parameter_kind == "update" else "the gradients differ"
        causes[0].evidence = f"first at step {evidence.step}, where {what}: {causes[0].evidence}"
    return causes, module


def _departures(evidence: Evidence, kind: str) -> dict[str, bool]:
    """For each boundary that this run produced, whether its activation is off."""
    keys = {name: key_of(kind, name, evidence.step) for name in evidence.reader.manifest.boundaries}
    seen = {name: key for name, key in keys.items() if key in evidence.measured}
    return {name: evidence.measured[key].error > 4 * evidence.noise(key) for name, key in seen.items()}


def _first_forward(evidence: Evidence) -> str | None:
    seen, boundaries = _departures(evidence, "activation"), evidence.reader.manifest.boundaries
    for name in boundaries:
        # Past a boundary that this run did not produce, the first to depart is not known.
        if name not in seen or seen[name]:
            return name if name in seen else None
    return OUTPUT_HEAD if boundaries else None


def _first_backward(evidence: Evidence) -> str | None:
    """The last module whose output gradient is right and whose own backward is not."""
    boundaries = evidence.reader.manifest.boundaries
    seen = _departures(evidence, "activation_grad")
    wrong = [parse_key(key).name for key in evidence.wrong]
    if not wrong or not boundaries:
        return None
    if seen.get(boundaries[-1]):
        return OUTPUT_HEAD
    for index in reversed(range(len(boundaries))):
        name = boundaries[index]
        inside = any(parameter.startswith(f"{name}.") for parameter in wrong)
        if name in seen and index and boundaries[index - 1] in seen:
            if seen[boundaries[index - 1]]:
                return name
        elif inside and not seen:
            # With no activations, go by the parameters: something later must be right.
            earlier = tuple(f"{before}." for before in boundaries[:index])
            right = [parse_key(key).name for key in evidence.strong if key not in evidence.wrong]
            return name if right and not any(parameter.startswith(earlier) for parameter in right) else None
    return None


def _forward(evidence: Evidence, module: str | None) -> list[Cause]:
    where = f", first in {module}" if module else ""
    causes = [Cause("forward", f"the forward pass computes another function{where}")]
    if evidence.step > 1:
        text = "the weights in use may not be the updated ones, or state left by an earlier step is wrong"
        causes.append(Cause("stale_state", text))
    return causes


def _after_the_forward(evidence: Evidence, module: str | None) -> list[Cause]:
    """The logits are right, or were not given."""
    forward = "the logits match" if evidence.status("logits") == "pass" else "the logits were not checked"
    if module not in (None, OUTPUT_HEAD):
        return [Cause("backward", f"{forward}, and the backward pass goes wrong in {module}")]
    if evidence.status("loss") == "fail" and not evidence.wrong:
        return [Cause("loss", "only the reported loss is wrong. It must be the mean over all ranks' targets")]
    seen = _departures(evidence, "activation_grad")
    causes = _loss(evidence) if evidence.status("loss") == "fail" else []
    if len(evidence.wrong) < 0.9 * len(evidence.strong) and module is None:
        return causes
    if evidence.facts.own_loop or any(number > 1 for number in evidence.facts.numbers.values()):
        if (not seen or any(seen.values())) and _tokens_are_multiples(evidence):
            hint = "; see Golden.rescale_loss" if evidence.facts.own_loop else ""
            text = (
                f"{forward}, and every gradient is off: ranks or micro-batches may be weighted wrongly, as by a "
                f"mean of their means. Divide each one's summed loss by the global count of targets{hint}"
            )
            causes.insert(0, Cause("normalisation", text))
        if _tokens_are_multiples(evidence) and evidence.status("loss") != "fail":
            right = seen and not any(seen.values())
            text = "gradients may be accumulated or reduced wrongly, so that some micro-batch or rank counts less"
            causes.append(
                Cause("accumulation", f"every token's gradient is right, but {text}" if right else text)
            )
    if not causes and module == OUTPUT_HEAD:
        return [Cause("backward", f"{forward}, and the backward pass is wrong from the loss or the head on")]
    return causes


def _tokens_are_multiples(evidence: Evidence) -> bool:
    """Whether each token's gradient at the last boundary points the right way. True if unknown."""
    boundaries = evidence.reader.manifest.boundaries
    key = key_of("activation_grad", boundaries[-1], evidence.step) if boundaries else ""
    if key not in evidence.measured:
        return True
    error, cross, golden = evidence.measured[key].axes[0]
    residual = float(error.sum() - (cross[golden > 0] ** 2 / golden[golden > 0]).sum())
    return residual <= (8 * evidence.noise(key)) ** 2 + 1e-4 * float(error.sum())


def _loss(evidence: Evidence) -> list[Cause]:
    stats = evidence.measured.get(key_of("loss", step=evidence.step))
    if stats is None:
        return []
    by_rank = ", and differs between ranks" if stats.replica_gap > 1e-6 * stats.norm else ""
    return [Cause("loss", f"the loss is {1 + stats.scale_error:.6g} × the golden's{by_rank}")]


def _optimizer(evidence: Evidence) -> Cause:
    norm = ", and so is the gradient norm used for clipping" if evidence.status("grad_norm") == "fail" else ""
    if not evidence.wrong:
        return Cause("optimizer", f"the gradients are right, and the optimizer's step is wrong{norm}")
    which = "all" if len(evidence.wrong) == len(evidence.strong) else f"{len(evidence.wrong)} of the"
    vectors = all(len(stats.shape) == 1 for stats in evidence.wrong.values())
    hint = ". They are all norms and biases, which the golden does not decay" if vectors else ""
    return Cause("optimizer", f"the gradients are right, and {which} updates are wrong{norm}{hint}")


def _precision(evidence: Evidence) -> list[Cause]:
    """Errors all over, of the size that a lower precision leaves, and not along the golden."""
    if evidence.budget is None or len(evidence.wrong) < 0.5 * len(evidence.strong) or not evidence.wrong:
        return []
    if evidence.status("logits") == "pass" or all(map(evidence.is_multiple, evidence.wrong)):
        return []
    for name, label in (("tf32", "TF32 or fp16"), ("bf16", "bf16")):
        lower = ROUNDOFF[name] > ROUNDOFF[evidence.budget.precision.noise]
        if lower and name in evidence.reader.manifest.noise:
            budget = Budget(evidence.reader, PRECISIONS[name], evidence.device)
            ratios = [stats.error / budget.noise(key) for key, stats in evidence.strong.items()]
            if max(ratios) <= NORM_MARGIN and statistics.median(ratios) >= 0.1:
                hint = " Is TF32 left on?" if name == "tf32" else " Is some part cast down?"
                return [Cause("precision", f"the errors are the size that {label} arithmetic leaves.{hint}")]
    return []
