"""A step may call a teacher, or its model without gradients, before the golden's weights have been put in."""

import contextlib
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, nn

from gradsnap.errors import CouldNotRun, InputError
from gradsnap.golden.keys import key_of
from gradsnap.golden.manifest import Manifest
from gradsnap.observe.plan import Plan
from gradsnap.observe.snapshot.loading import overwrite
from gradsnap.observe.snapshot.parameters import Parameters
from gradsnap.observe.snapshot.pieces import Snapshot
from gradsnap.sources.command.binding import load_mapping
from gradsnap.sources.command.discovery import find_trained
from gradsnap.sources.command.sinks import MeasuringSink


def lend_weights(plan: Plan, folder: Path, optimized: list[Tensor], called: nn.Module) -> Callable[[], None]:
    """Put in the golden's random weights. What is returned brings the script's own back, to be judged."""
    sink, lent = MeasuringSink(plan, folder), Snapshot()
    manifest, mapping = sink.manifest, load_mapping(plan)
    wanted = _wanted(plan, manifest)
    if wanted:
        # The model may not be ready. If it never is, the start of training says so.
        with contextlib.suppress(CouldNotRun, InputError):
            trained = find_trained(optimized, called, manifest, mapping, plan.surveys)
            parameters = Parameters(trained.own, manifest, trained.mapping)
            parameters.bound = [bound for bound in parameters.bound if wanted.issuperset(bound.golden_names)]
            parameters.add_held(
                lent, "weight", 1, [bound.storage.weight() for bound in parameters.bound], 1.0
            )
    held = [piece.values for name in wanted for piece in lent.pieces.get(key_of("weight", name), [])]
    own = [values.to("cpu", copy=True) for values in held]
    overwrite(lent.pieces, sink.reader)
    sums = [values.sum(dtype=torch.float64) for values in held]

    def take_back() -> None:
        for values, before, total in zip(held, own, sums, strict=True):
            if values.sum(dtype=torch.float64) == total:  # or the script has since loaded others
                values.copy_(before)

    return take_back


def _wanted(plan: Plan, manifest: Manifest) -> set[str]:
    if (recorded := manifest.command) is None:
        return set()
    if plan.probe and plan.feed:  # it has other seeds, and which weights depend on those is not yet known
        drawn = set(manifest.parameters)
    else:
        drawn = set(recorded.start.draws if recorded.start else ()) & manifest.parameters.keys()
    if not recorded.calls_model_early:
        drawn = {name for name in drawn if manifest.parameters[name].gradient == "frozen"}
    return {name for name in drawn if manifest.tensors[key_of("weight", name)].has_values}
