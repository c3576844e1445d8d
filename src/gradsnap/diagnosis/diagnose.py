"""Name the earliest cause that the evidence singles out, and the module where the candidate first departs.

Where several causes fit, the answer is `unknown`, and its text names them.
"""

import numpy as np

from gradsnap.diagnosis import locating, optimizers, patterns, weighting
from gradsnap.diagnosis.cause import Cause
from gradsnap.diagnosis.evidence import Evidence
from gradsnap.diagnosis.locating import OUTPUT_HEAD
from gradsnap.golden.keys import key_of
from gradsnap.golden.task_kinds import TASKS
from gradsnap.golden.unexercised import first_few
from gradsnap.judge.tolerances import NORM_MARGIN, Tolerances
from gradsnap.precision import PRECISIONS, ROUNDOFF

_FEW = 6
Finding = tuple[list[Cause], str | None]


def diagnose(evidence: Evidence) -> Finding:
    if evidence.parameter_kind == "update":
        causes, module = _optimizer(evidence), None
    elif evidence.failing("loss", "logits", "grad", "input_grad", check="non_finite"):
        causes, module = [], _first_non_finite(evidence)
    elif evidence.differs("logits") or _a_block_departs(evidence):
        causes, module = _forward(evidence)
    elif evidence.failing(check="padding"):
        causes, module = [], None  # the softmax took the padding in, which moves everything
    else:
        causes, module = _after_the_forward(evidence)
        causes += patterns.buffers(evidence)
    causes = patterns.structure(evidence) + causes
    failing = evidence.failing()
    which = f"the errors in {first_few(failing)}" if 0 < len(failing) <= _FEW else "the errors"
    causes = causes or [Cause("unknown", f"unknown: {which} fit no pattern that gradsnap knows")]
    if evidence.reader.manifest.steps > 1:
        what = ", where only the updates differ" if evidence.parameter_kind == "update" else ""
        causes[0].evidence = f"first at step {evidence.step}{what}: {causes[0].evidence}"
    return causes, module


def _a_block_departs(evidence: Evidence) -> bool:
    """Without logits, the last block's output speaks for the forward pass."""
    boundaries, seen = evidence.reader.manifest.boundaries, locating.departures(evidence, "activation")
    results_differ = evidence.wrong or evidence.differs("loss")
    return evidence.status("logits") != "pass" and bool(results_differ and seen and seen.get(boundaries[-1]))


def _first_non_finite(evidence: Evidence) -> str | None:
    if evidence.differs("logits") or evidence.failing("logits") or _a_block_departs(evidence):
        return locating.first_forward(evidence)
    module = locating.first_backward(evidence) or locating.holder_of_the_wrong(evidence)
    return None if module == OUTPUT_HEAD else module


def _forward(evidence: Evidence) -> Finding:
    module, places = locating.first_forward(evidence), patterns.some_tokens(evidence)
    where = f", first in {module}" if module else ""
    text = f"the forward pass computes another function{where}"
    if places:
        causes = [Cause("forward", text), *places]
    elif evidence.step == evidence.facts.resumed_at:
        rivals = "the weights in use are not the loaded ones, or this layout computes another function"
        causes = [Cause("unknown", f"the forward pass differs{where}: {rivals}")]
    elif evidence.step > 1:
        text = (
            f"the forward pass differs{where}: the weights in use may not be the updated ones, or state left "
            "by an earlier step is wrong. Only a fault that this batch alone brings out would look the same"
        )
        causes = [Cause("stale_state", text)]
    else:
        causes = [Cause("forward", text), *_precision(evidence)]
    logits = evidence.measured.get(key := key_of("logits", step=evidence.step))
    if logits is None or logits.replica_gap <= 2 * evidence.noise(key):
        causes += patterns.replicas(evidence)  # equal logits cannot explain unequal gradients
    return causes, module


def _after_the_forward(evidence: Evidence) -> Finding:
    """The logits are right, or were not given."""
    module = locating.first_backward(evidence)
    inside = None if module == OUTPUT_HEAD else module
    loss = _loss(evidence)
    if replicas := patterns.replicas(evidence):
        # Our own loop reduces the loss itself, so ranks that differ on it have differentiated other losses.
        explained = _loss_differs_by_rank(evidence) and not evidence.facts.own_loop
        return (loss if loss and explained else loss + replicas), inside
    if (factor := patterns.common_factor(evidence)) is not None:
        stats = evidence.measured.get(key_of("loss", step=evidence.step))
        alike = stats is not None and np.isclose(1 + stats.scale_error, factor, rtol=0.05)
        return patterns.scale(evidence) + ([] if alike else loss), None
    if not evidence.wrong:
        return _no_gradient_is_wrong(evidence, loss), None
    if loss and (averaged := weighting.mean_of_rank_means(evidence)):
        return averaged, None
    if loss and not _forward_is_right(evidence):
        return _precision_or_rivals(evidence), None
    within = [*patterns.scale(evidence), *patterns.region(evidence), *patterns.rearranged(evidence)]
    if inside:
        found = f" ({within[0].evidence})" if within else ""
        text = f"{_forward_status(evidence)}, and the backward pass goes wrong in {inside}{found}"
        return [*loss, Cause("backward", text)], inside
    if weights := weighting.weights(evidence):
        return weights, None
    if module == OUTPUT_HEAD and not weighting.tokens_are_right(evidence):
        return [_from_the_head(evidence, loss)], None
    if within or len(evidence.wrong) < 0.5 * len(evidence.strong):
        return loss + within, locating.holder_of_the_wrong(evidence)
    if weighting.tokens_are_right(evidence) and evidence.is_split:
        text = (
            "every token's gradient is right, and their sums are not: gradients are accumulated or reduced "
            "wrongly, so that some micro-batch or rank counts less"
        )
        return [*loss, Cause("accumulation", text)], None
    return _precision_or_rivals(evidence), None


def _forward_is_right(evidence: Evidence) -> bool:
    seen = locating.departures(evidence, "activation")
    return evidence.status("logits") == "pass" or (bool(seen) and not any(seen.values()))


def _forward_status(evidence: Evidence) -> str:
    if evidence.status("logits") == "pass":
        return "the logits match"
    if _forward_is_right(evidence):
        return "the blocks' outputs match"
    return "the loss matches" if evidence.status("loss") == "pass" else "the forward pass was not checked"


def _loss(evidence: Evidence) -> list[Cause]:
    if not evidence.differs("loss"):
        return []
    stats = evidence.measured[key_of("loss", step=evidence.step)]
    size = (
        f"{1 + stats.scale_error:.8g} × the golden's"
        if stats.norm
        else f"{stats.error:.3g} from the golden's 0"
    )
    by_rank = ", and differs between ranks" if _loss_differs_by_rank(evidence) else ""
    return [Cause("loss", f"the loss is {size}{by_rank}")]


def _loss_differs_by_rank(evidence: Evidence) -> bool:
    stats = evidence.measured.get(key_of("loss", step=evidence.step))
    return stats is not None and stats.replica_gap > 1e-6 * stats.norm


def _no_gradient_is_wrong(evidence: Evidence, loss: list[Cause]) -> list[Cause]:
    # Those that fail here are missing or misshapen, or are zero in the golden.
    gradients, inputs = evidence.failing("grad"), evidence.failing("input_grad")
    if loss and evidence.strong and not gradients and not inputs:
        text = "only the reported loss is wrong. It must be the mean over all ranks' targets"
        return [Cause("loss", f"{text}, and {loss[0].evidence}")]
    if measured := [key for key in gradients if key in evidence.measured]:
        text = f"the golden's gradient is zero or only noise, and this run's is not: {patterns.name_some(measured)}"
        return [*loss, Cause("unknown", text)]
    if measured := [key for key in inputs if key in evidence.measured]:
        text = (
            f"the parameters' gradients are right, and {patterns.name_some(measured)} is not: it is scaled or "
            "placed wrongly, or the first module's backward pass is wrong"
        )
        return [*loss, Cause("unknown", text)]
    return loss


def _from_the_head(evidence: Evidence, loss: list[Cause]) -> Cause:
    """The gradient that reaches the last block is wrong, and not merely in its tokens' weights."""
    forward = _forward_status(evidence)
    if loss and evidence.status("logits") == "pass":
        return Cause("loss", f"{forward}, and {loss[0].evidence}: another function of them, or other targets")
    if evidence.status("loss") == "pass" and not TASKS[evidence.reader.manifest.task.kind].from_case:
        return Cause("backward", f"{forward}, and the backward pass is wrong from the loss or the head on")
    text = f"{forward}, and the gradient is wrong from the head on: in the head, or in the loss's terms or weights"
    return Cause("unknown", text + "".join(f"; {cause.evidence}" for cause in loss))


def _precision_or_rivals(evidence: Evidence) -> list[Cause]:
    """A command shows no logits, and its gradients alone do not tell rounding from a small term of the loss."""
    if evidence.reader.manifest.command:
        return [_rivals(evidence)]
    return _precision(evidence) or [_rivals(evidence)]


def _rivals(evidence: Evidence) -> Cause:
    """Most gradients are off, and nothing that was measured says why."""
    traced = weighting.tokens_are_right(evidence)
    loss_is_right = evidence.status("loss") == "pass"
    forward_unknown = not _forward_is_right(evidence) and not loss_is_right
    hint = " (see Golden.rescale_loss)" if evidence.facts.own_loop else ""
    fitting = {
        "the forward pass computes another function": forward_unknown,
        "the rows or targets are not the golden's": not loss_is_right and not traced,
        "the weights or the state left by an earlier step are wrong": forward_unknown and evidence.step > 1,
        "the loss lacks a term or a weight": not traced,
        f"ranks or micro-batches are weighted wrongly{hint}": evidence.is_split and not traced,
        "gradients are accumulated wrongly, or changed after the backward pass": True,
        "the backward pass is wrong": True,
        "some part computes in a lower precision": bool(_precision(evidence)),
    }
    rivals = [text for text, fits in fitting.items() if fits]
    loss = _loss(evidence)
    seen = [loss[0].evidence] if loss else []
    if evidence.status("logits") == "pass" or not loss:
        seen.insert(0, _forward_status(evidence))
    off = f"{len(evidence.wrong)} of {len(evidence.strong)} gradients are off"
    text = f"{', '.join(seen)}, and {off}. Any of these would do that: {'; '.join(rivals)}"
    if forward_unknown and evidence.status("logits") == "not_given":
        text += ". Giving the logits would narrow it down"
    return Cause("unknown", text)


def _optimizer(evidence: Evidence) -> list[Cause]:
    """The step's gradients were right, so no factor here comes from averaging them."""
    if evidence.failing(check="non_finite"):
        return []
    if rate := optimizers.learning_rate(evidence):
        return rate
    norm = ", and so is the gradient norm used for clipping" if evidence.differs("grad_norm") else ""
    updates = [key for key in evidence.failing("update") if key in evidence.measured]
    factor = patterns.common_factor(evidence)
    if not updates and factor is None:
        text = "the updates are right, and the reported gradient norm is not. It must be global, and before clipping"
        return [Cause("optimizer", text)] if norm else []
    within = [*patterns.scale(evidence), *patterns.region(evidence), *patterns.rearranged(evidence)]
    if factor is not None:
        why = "The learning rate differs, as by a warm-up, a schedule or scaling with the batch, or the step count does"
        if within[0].cause == "zero":
            why = "The optimizer did not step, holds other parameters, or has a learning rate of 0"
        why = "The gradient norm used for clipping is wrong too" if norm else why
        return [Cause("optimizer", f"the gradients are right, and {within[0].evidence}. {why}")]
    which = "all" if len(updates) >= len(evidence.strong) else f"{len(updates)} of the"
    text = f"the gradients are right, and {which} updates are wrong{norm}"
    vectors = all(len(evidence.measured[key].shape) == 1 for key in updates)
    if vectors and evidence.reader.manifest.command is None:
        text += ". They are all norms and biases, which the golden does not decay"
    elif optimizers.only_muon_is_off(evidence, updates) and not norm:
        text += (
            ". They are all matrices, which Muon steps: it may orthogonalise each shard by itself, or have "
            "another momentum, iteration or scale than torch's"
        )
    elif within and not norm:
        text += f" ({within[0].evidence})"
    return [Cause("optimizer", text), *([] if norm else patterns.replicas(evidence))]


def _precision(evidence: Evidence) -> list[Cause]:
    """Errors all over, each of the size that a lower precision leaves in that tensor, and not along the golden."""
    if evidence.tolerances is None or len(evidence.wrong) < 0.5 * len(evidence.strong) or not evidence.wrong:
        return []
    if evidence.status("logits") == "pass" or all(map(evidence.is_multiple, evidence.wrong)):
        return []
    outputs = [key for key in evidence.failing("logits") if key in evidence.measured]
    for name, label in (("tf32", "TF32 or fp16"), ("bf16", "bf16")):
        lower = ROUNDOFF[name] > ROUNDOFF[evidence.tolerances.precision.noise]
        if lower and name in evidence.reader.manifest.noise:
            tolerances = Tolerances(evidence.reader, PRECISIONS[name], evidence.device)
            ratios = [
                evidence.measured[key].error / tolerances.noise(key) for key in [*evidence.strong, *outputs]
            ]
            if max(ratios) <= NORM_MARGIN and np.quantile(ratios, 0.1) >= 0.3 and _is_unbiased(evidence):
                hint = "Is TF32 left on?" if name == "tf32" else "Is some part cast down?"
                rival = "An approximation of that size, such as another GELU, would look the same"
                return [
                    Cause(
                        "precision", f"the errors are the size that {label} arithmetic leaves. {hint} {rival}"
                    )
                ]
    return []


def _is_unbiased(evidence: Evidence) -> bool:
    """Rounding scatters a block's output. It does not rescale each token's."""
    departing = [name for name, off in locating.departures(evidence, "activation").items() if off]
    stats = evidence.measured.get(key_of("activation", departing[0], evidence.step)) if departing else None
    if stats is None:
        return True
    error, cross, golden = stats.axes[0]
    return bool((cross[golden > 0] ** 2 / golden[golden > 0]).sum() < 0.8 * error.sum())
