"""Which dtype's tolerances a run is held to, and whether it really ran in that."""

from gradsnap.errors import CouldNotRun
from gradsnap.golden.manifest import Manifest
from gradsnap.judge.rules import Rule
from gradsnap.observe.records import Observed
from gradsnap.observe.run import Run
from gradsnap.precision import PRECISIONS, ROUNDOFF, Precision

_COARSENESS = ROUNDOFF | {"fp64": 2.0**-53, "fp8": 2.0**-4}
_LOW = ("fp8", "bf16", "fp16")
_TIGHTEST_FIRST = ("fp32", "tf32", "fp16-mixed", "bf16-mixed", "fp8", "fp16", "bf16")


def dtype_name(observed: Observed, given: str | None = None) -> str | None:
    """The lowest precision that showed, as `--dtype` would name it."""
    if not observed.compute:
        return None
    lowest = max(sorted(observed.compute), key=_COARSENESS.__getitem__)
    if lowest in ("bf16", "fp16") and not observed.weights.intersection(_LOW):
        return f"{lowest}-mixed"
    return "tf32" if (lowest, given) == ("fp32", "tf32") else lowest  # its tensors are fp32


def choose_dtype(run: Run, manifest: Manifest, rule: Rule) -> tuple[str, list[str]]:
    """The one that was given, or for a run that chose its own, the loosest in play. Also returns a note."""
    ran = dtype_name(run.precision) if run.precision else None
    if ran is None:
        return run.dtype or "fp32", []
    if run.dtype and _is_less_precise(ran, run.dtype):
        raise CouldNotRun(
            f"The command computes in {ran}, which gradsnap cannot turn off, so it cannot be checked as "
            f"{run.dtype}. Drop --dtype, or give the command fp32 weights."
        )
    recorded = manifest.reference["dtype"]
    is_lifted = run.dtype == "fp32"
    casts = [] if is_lifted or not manifest.command else manifest.command.casts_down or []
    dtype = max(
        run.dtype or ran, ran, recorded, *(f"{name}-mixed" for name in casts), key=_TIGHTEST_FIRST.index
    )
    if rule.elementwise is None and PRECISIONS[dtype].noise not in manifest.noise:
        raise CouldNotRun(
            f"The command computes in {dtype}, and the golden has no noise measured for that. Record it again with "
            f"{dtype} in --calibrate, or turn autocast and TF32 off with --dtype fp32."
        )
    if dtype == ran:
        return dtype, []
    reasons = {recorded: f"the golden was recorded in {recorded}", run.dtype: "--dtype asks"}
    why = reasons.get(dtype, "the reference's model casts some of its values down")
    return dtype, [f"The command ran in {ran}, and is judged as {dtype}, as {why}."]


def _is_less_precise(ran: str, given: str) -> bool:
    one, other = PRECISIONS[ran], PRECISIONS[given]
    lost_masters = other.has_master_weights and not one.has_master_weights
    return lost_masters or ROUNDOFF[one.noise] > ROUNDOFF[other.noise] or ran == "fp8" != given


def untrue_dtype(observed: Observed, judged: Precision) -> str | None:
    """Why the run is less precise than it was judged to be, if it is."""
    low = max(observed.weights.intersection(_LOW), key=_COARSENESS.__getitem__, default=None)
    # fp8 names the products alone.
    if low and judged.has_master_weights and judged.name != "fp8":
        return (
            f"The dtype is given as {judged.name}, but weights are trained in {low}, and no fp32 master "
            f"weights were found. Give the dtype as {low}, or keep the weights in fp32."
        )
    # The finest, since the golden's own model may cast a part down.
    finest = min(observed.compute, key=_COARSENESS.__getitem__, default=None)
    if finest and _COARSENESS[finest] > _COARSENESS[judged.noise]:
        return (
            f"The dtype is given as {judged.name}, but the matrix products ran in {finest}. "
            f"Give the dtype as {dtype_name(observed)}, or turn off what casts them down."
        )
    return None
