"""Join what a launch's ranks measured into a `Run`."""

import functools
import math
from collections.abc import Callable, Iterator

from gradsnap.errors import CouldNotRun
from gradsnap.golden.keys import BACKWARD_KINDS, OPTIMIZER_KINDS, key_of, parse_key
from gradsnap.golden.manifest import Manifest
from gradsnap.golden.reader import Reader
from gradsnap.judge.verdict import pooled_scale_error
from gradsnap.observe.measure.full import FullMeasurer
from gradsnap.observe.measure.ranks import Elementwise, Measurement, measure
from gradsnap.observe.plan import Plan
from gradsnap.observe.records import Observed, StepRecord
from gradsnap.observe.run import Phase, Run, RunFacts
from gradsnap.observe.snapshot.pieces import Snapshot
from gradsnap.precision import PRECISIONS, ROUNDOFF
from gradsnap.sources.command.messages import Start, Step
from gradsnap.sources.command.sketches import combine_ranks
from gradsnap.sources.command.supervisor import Launch

DROPOUT = "dropout, which was turned off. Add --dropout, for a run with it on"


def measure_while_waiting(
    launch: Launch, plan: Plan, reader: Reader, progress: Callable[[str], None]
) -> dict[int, list[Phase]]:
    """Wait for a launch to end. Returns the phases of the steps that there was time to measure meanwhile."""
    if plan.dropout or plan.saves:  # one has no results, and the other's count only up to its checkpoint
        launch.wait(progress=progress)
        return {}
    measured: dict[int, list[Phase]] = {}
    while not launch.poll(False, progress):
        if (step := len(measured) + 1) <= launch.steps_made():
            measured[step] = list(_phases(launch.records(step), reader, step, plan.elementwise))
    return measured


def run_of(
    launch: Launch, plan: Plan, reader: Reader, golden: str, last_step: int | None = None,
    measured: dict[int, list[Phase]] | None = None,
) -> Run:  # fmt: skip
    """Of the steps that it made, or of those up to `last_step`. Some may have been `measured` already."""
    starts: list[Start] = launch.records(0)
    steps = range(launch.first_step, (last_step or launch.steps_made()) + 1)
    ready = measured or {}
    phases = (
        phase
        for step in steps
        for phase in ready.pop(step, None) or _phases(launch.records(step), reader, step, plan.elementwise)
    )
    run = Run(golden, phases, starts[0].device, starts=[start.record for start in starts])
    run.weights = combine_ranks([start.weights for start in starts], reader)
    if launch.problem is not None:
        run.problem = CouldNotRun(launch.problem, launch.output)
    last = [step.record for step in launch.records(launch.steps_made())] if steps else []
    run.precision = functools.reduce(Observed.__or__, (rank.precision for rank in last), Observed())
    accumulation = last[0].backwards if last else 1
    run.facts = RunFacts({"the number of ranks": len(starts), "the accumulation count": accumulation})
    if any(rank.had_dropout for rank in last):
        run.unexercised.append(DROPOUT)
    if plan.feed and plan.feed.at != "draws":
        where = "its batches" if plan.feed.at == "loader" else "the model's arguments"
        run.unexercised.append(
            f"the loader, for the golden's samples replaced {where}. To check it, record a reference with this run's "
            "ranks and micro-batches"
        )
    if any(rank.draws and rank.draws.dealt for rank in last):
        run.notes.append("The golden's random draws were put in the place of its own.")
    if plan.splits_graphs:
        run.notes.append("Its model was compiled apart from the compiled function that calls it.")
    if plan.unreduced:
        run.notes.append("Its optimizer reduces the gradients, so their mean or sum over ranks was compared.")
    if plan.full_precision and (asked := sorted({name for rank in last for name in rank.asked_for})):
        run.notes.append(f"This run had fp32 in the place of the script's {' and '.join(asked)}.")
    if len(last) > 1 and any(rank.asked_for for rank in last):
        reduction = " and ".join(sorted({name for rank in last for name in rank.reduction}))
        if plan.full_precision and reduction != "fp32":
            run.notes.append(
                f"The script reduces its gradients in {reduction}, and this run reduced them in fp32."
            )
        elif not plan.full_precision:
            run.notes.append(f"The gradients were reduced in {reduction}.")
    return run


def _phases(ranks: list[Step], reader: Reader, step: int, elementwise: Elementwise) -> Iterator[Phase]:
    backward = combine_ranks([rank.backward for rank in ranks], reader)
    records, snapshot, key = [rank.record for rank in ranks], Snapshot(), key_of("loss", step=step)
    loss = mean_loss(records)
    if loss is None or key not in reader.manifest.tensors or _is_a_convention(loss, reader, key, backward):
        backward.not_given.add(key)
    else:
        snapshot.add_scalar(key, loss)
    backward.not_given.update(reader.manifest.keys("average", step=step))  # unless they were measured
    backward.stats |= measure(snapshot, FullMeasurer(reader), elementwise).stats
    yield Phase(step, BACKWARD_KINDS, backward, records)
    yield Phase(step, OPTIMIZER_KINDS, combine_ranks([rank.update for rank in ranks], reader), records)


def mean_loss(ranks: list[StepRecord]) -> float | None:
    """The loss whose gradient is the average of the ranks'."""
    known = [rank.loss for rank in ranks if rank.backwards and rank.loss is not None]
    return sum(known) / len(known) if len(known) == len(ranks) else None


def _is_a_convention(loss: float, reader: Reader, key: str, backward: Measurement) -> bool:
    """Whether the script back-propagates a multiple of its loss, and makes up for that in the gradients.

    Summing them over ranks does so, as does dividing them by a count afterwards. The loss is then not known.
    """
    ratio = loss / (float(reader.tensor(key)) or math.inf)
    gradients = [stats for name, stats in backward.stats.items() if parse_key(name).kind == "grad"]
    scale = 1 + pooled_scale_error(gradients)
    if not (0 < ratio < math.inf and 0 < scale < math.inf):
        return False
    if abs(math.log(scale)) >= abs(math.log(scale / ratio)):  # the gradients have the loss's factor too
        return False
    multiple = max(ratio, 1 / ratio)
    is_whole = multiple > 1.5 and abs(multiple / round(multiple) - 1) < 0.01
    return is_whole and not is_clipped_by_hand(reader.manifest)


def is_clipped_by_hand(manifest: Manifest) -> bool:
    """Gradients that have one norm at every step were read after some clipping."""
    if manifest.keys("grad_norm"):  # they were read before a clipping that was seen
        return False
    steps = (manifest.keys("grad", step=step) for step in range(1, manifest.steps + 1))
    exact = manifest.command.gradient_norms if manifest.command else {}  # a sketch's is only near
    norms = [
        math.hypot(*(exact.get(key, manifest.tensors[key].norm) or 0.0 for key in keys)) for keys in steps
    ]
    moved = any(manifest.tensors[key].norm for key in manifest.keys("update"))
    slack = 1 + max(1e-5, 2 * ROUNDOFF[PRECISIONS[manifest.reference["dtype"]].noise])
    # One step has no other to compare with, but a norm to clip to is a round number.
    others = norms[1:] or [float(f"{norms[0]:.1g}")]
    return moved and max(norms[0], *others) < slack * min(norms[0], *others)
