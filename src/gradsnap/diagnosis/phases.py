"""The phase of a step in which a run first departs, where its results and its cause settle that."""

from gradsnap.diagnosis.cause import Cause
from gradsnap.golden.keys import OPTIMIZER_KINDS, key_of
from gradsnap.judge.judge import Judgement

_CAUSES_BY_PHASE = {
    "start": "weights initialisation master_weights moments step_count",
    "data": "other_rows shared_rows lost_rows batch_size data draws",
    "forward": "forward sequences positions dropout routing",
    "loss": "normalisation",
    "backward": "backward",
    "reduction": "accumulation",
    "update": "optimizer schedule average",
}
_PHASES = {cause: phase for phase, causes in _CAUSES_BY_PHASE.items() for cause in causes.split()}


def phase_of(judgement: Judgement, causes: list[Cause], step: int) -> str | None:
    """`step` is the first in which something differs."""
    comparison, cause = judgement.comparison, causes[0].cause
    statuses = {tensor.name: tensor.status for tensor in comparison.tensors}
    failing, failure = (
        [name for name, status in statuses.items() if status == "fail"],
        comparison.first_failure,
    )
    if any(name.startswith(("weight/", "buffer/")) for name in failing):
        return "start"
    if cause == "stale_state" and any(name.endswith("setting/weights_in_use") for name in failing):
        return "update"
    if failure is None or failure.phase.kinds == OPTIMIZER_KINDS:
        clips = key_of("grad_norm", step=step) in failing or any(
            n.endswith("setting/clipping") for n in failing
        )
        if cause == "optimizer" and clips:
            return "clipping"
        return _PHASES.get(cause, "update" if failure else None)
    if cause == "scale" and "all gradients are" in causes[0].evidence:
        return {"pass": "reduction", "fail": "loss"}.get(statuses.get(key_of("loss", step=step), ""))
    if comparison.reader.manifest.command:  # the others are guesses, which its trace can better
        return _PHASES.get(cause)
    return _PHASES.get(cause) or {"loss": "loss", "replicas": "reduction"}.get(cause)
