"""Finish a command's golden: launch it a few times more, under probes, for its noise."""

import dataclasses
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from gradsnap.calibrate.noise import Noise, NoiseTable
from gradsnap.diagnosis.samples import explain_rows
from gradsnap.errors import CouldNotRun, InputError
from gradsnap.golden.atomic import start_syncing
from gradsnap.golden.keys import OPTIMIZER_KINDS, key_of, parse_key
from gradsnap.golden.manifest import MANIFEST_NAME, dump_manifest
from gradsnap.golden.reader import Reader
from gradsnap.golden.unexercised import unexercised_parameters
from gradsnap.observe.measure.statistics import MIN_BLOCK_ELEMENTS, Floats, Stats
from gradsnap.observe.perturb.discontinuities import LOW_FLIPS_SHARE
from gradsnap.precision import PRECISIONS, ROUNDOFF
from gradsnap.sources.command.channel import KINK_SEED, Plan
from gradsnap.sources.command.command import Command
from gradsnap.sources.command.judging import RANDOM, is_clipped_by_hand, measured_steps, other_weights
from gradsnap.sources.command.records import Start, Step
from gradsnap.sources.command.reference import Truth
from gradsnap.sources.command.samples import rows_of
from gradsnap.sources.command.sketches import combine_ranks
from gradsnap.sources.command.supervisor import Launch, launch

PROBES = 2  # for each precision. docs/commands.md has the evidence that they are enough
# The median tensor's relative error, past which a probe is no longer rounding.
_NOT_REPEATABLE = {"grad": 0.01, "update": 0.1}
_NOT_REPEATABLE_IN_LOW_PRECISION = 0.5


class CommandRecorder:
    def __init__(
        self, command: Command, folder: Path, timeout: float, progress: Callable[[str], None]
    ) -> None:
        self._command, self._folder, self._timeout = command, folder.resolve(), timeout
        self._progress, self._has_kinks = progress, False

    def record(self, truth: Truth, plan: Plan, calibrate: list[str]) -> None:
        """`plan` is the one that gave `truth`."""
        self._truth, self._plan = truth, dataclasses.replace(plan, golden=str(self._folder))
        self._manifest = manifest = truth.manifest
        assert manifest.command is not None
        manifest.command.gradient_norms = plan.gradient_norms or {}
        own = PRECISIONS[manifest.reference["dtype"]].noise
        asked = {name for rank in truth.steps[-1] for name in rank.asked_for}
        wanted = asked | ({PRECISIONS[name].noise for name in calibrate} if calibrate else {"bf16"})
        noise = self._measure(own, wanted)
        if own != "fp32":
            manifest.warnings.append(
                f"The command computes in {manifest.reference['dtype']}, which gradsnap cannot turn off, so "
                "this golden is blunt: its gradients are known only to "
                f"{self._table.level(noise[own].values):.1%}. For a check thousands of times sharper, record a "
                "reference with fp32 weights."
            )
        if is_clipped_by_hand(manifest):
            manifest.unexercised.append(
                "the gradients' scale, for the script's own clipping hides it, and only the loss shows it. Clip with "
                "torch.nn.utils.clip_grad_norm_, before which gradsnap can read them"
            )
        manifest.unexercised += unexercised_parameters(manifest)
        self._table.write(self._folder, noise)
        (self._folder / MANIFEST_NAME).write_text(dump_manifest(manifest))

    def _write_truth(self, waiting: Launch) -> None:
        """While the first probe starts, for that takes longer."""
        with ThreadPoolExecutor(1) as pool:
            writing = pool.submit(self._truth.write, self._folder)
            while not writing.done():
                waiting.keep_alive()
            writing.result()
        start_syncing([self._folder / name for name in self._manifest.files])
        if not any(self._manifest.tensors[key].norm for key in self._manifest.keys("grad")):
            raise InputError(
                "Every gradient of the command is zero or absent, so nothing could be checked. Check its loss."
            )
        self._reader, self._table = Reader(self._folder, self._manifest), NoiseTable(self._manifest)

    def _measure(self, own: str, wanted: set[str]) -> dict[str, Noise]:
        """`own` is the noise of the precision that the truth ran in."""
        kind = own if own in ("fp32", "fp8") else "bf16"
        first = self._probe(kind, 0, checks_repeating=True)
        found = [first] if (fed := self._fed_probe(kind, first)) is None else [first, fed]
        found += [self._probe(kind, seed, checks_repeating=True) for seed in range(len(found), PROBES)]
        noise = {kind: self._pool(found)}
        if fed is None:  # or other seeds have given the golden again
            self._note_randomness(kind, first)
        if self._has_kinks:
            noise[kind] = noise[kind].at_least(Noise(self._probe(kind, KINK_SEED) / math.sqrt(PROBES), 1))
        for lower in ("bf16", "fp8"):
            needed = "fp8" in wanted if lower == "fp8" else wanted - {"fp32"} and kind == "fp32"
            if lower not in noise and needed:
                noise[lower] = self._pool([self._probe(lower, seed) for seed in range(PROBES)]).at_least(
                    *noise.values()
                )
        if "bf16" in noise:
            # Three more bits give an eighth of the noise, but in a ReLU network only that ratio's square root.
            finer = (
                noise["bf16"]
                .times(math.sqrt(ROUNDOFF["fp16"] / ROUNDOFF["bf16"]))
                .at_least(noise.get("fp32"))
            )
            noise |= {} if own == "bf16" else dict.fromkeys(("fp16", "tf32"), finer)
        if self._has_kinks and "bf16" in noise:
            flips = Noise(self._probe("bf16", KINK_SEED) * LOW_FLIPS_SHARE, 1)
            noise |= {name: found.at_least(flips) for name, found in noise.items() if name != "fp32"}
        return {name: self._with_floors(found) for name, found in noise.items()}

    def _fed_probe(self, kind: str, first: Floats) -> Floats | None:
        """Doubles as the second probe, where feeding gives the golden again."""
        calls = [call for rank in self._truth.steps[0] for call in rank.passes.calls]
        if not calls or not (
            len(calls[0]) > 1 or all(rank.passes.model_gave_loss for rank in self._truth.steps[0])
        ):
            return None  # the labels are outside the model
        try:
            errors = self._probe(kind, 1, feed=True)
        except CouldNotRun:
            return None
        levels = [
            (self._table.level(errors, step=n), self._table.level(first, step=n)) for n in self._steps()
        ]
        if any(fed > _margin(kind) * plain for fed, plain in levels):
            return None
        assert self._manifest.command is not None
        self._manifest.command.feedable = True
        return errors

    def _note_randomness(self, kind: str, first: Floats) -> None:
        """Drawing proves nothing: many models draw for a layer drop that is zero."""
        if not any(rank.passes.model_drew for rank in self._truth.steps[0]):
            return
        self._progress("Running the command again, to see whether the model's random numbers matter")
        plan = dataclasses.replace(self._plan, steps=1, probe=kind, redraws=True)
        with launch(self._command, plan, self._folder, self._timeout) as running:
            running.give(self._manifest)
            running.wait()
            errors = self._table.zeros()
            for step, ranks, backward, _ in measured_steps(running, self._reader):
                # A later micro-batch's rows may come from the same generator.
                if not explain_rows(rows_of(self._reader, step), [rank.passes.rows for rank in ranks], []):
                    self._table.fill(errors, backward.stats)
        if self._table.level(errors, step=1) > _margin(kind) * self._table.level(first, step=1):
            assert self._manifest.command is not None
            self._manifest.command.random = True
            self._manifest.warnings.append(f"{RANDOM} So only runs with the reference's layout can match.")

    def _steps(self) -> range:
        return range(1, self._manifest.steps + 1)

    def _probe(self, kind: str, seed: int, feed: bool = False, checks_repeating: bool = False) -> Floats:
        which = "near-ties flipped" if seed == KINK_SEED else f"probe {seed + 1} of {PROBES}"
        self._progress(f"Running the command again, for {kind} noise: {which}")
        plan = dataclasses.replace(self._plan, probe=kind, seed=seed, feed=feed)
        with launch(self._command, plan, self._folder, self._timeout) as running:
            if not self._manifest.tensors:
                self._write_truth(running)
            running.give(self._manifest)
            errors = self._table.zeros()
            running.wait()
            if running.problem is not None:
                raise CouldNotRun(
                    f"Run again to measure its noise, the reference did not finish. {running.problem}",
                    running.output,
                )
            starts: list[Start] = running.records(0)
            self._weights = combine_ranks((start.weights for start in starts), self._reader).stats
            if checks_repeating and (other := other_weights(self._weights, "fp32")):
                raise _not_repeatable(
                    f"its starting weights differ, first {other[0]}",
                    "Seed the initialisation, as with torch.manual_seed, and let no launch resume from another's files",
                )
            for step, ranks, backward, update in measured_steps(running, self._reader):
                self._table.fill(errors, backward.stats | update.stats)
                self._has_kinks |= any(rank.has_kinks for rank in ranks)
                if checks_repeating:
                    self._require_repeatable(
                        kind, step, ranks, errors, backward.stats, bool(backward.problems)
                    )
        if not np.isfinite(errors).all():
            raise CouldNotRun(
                f"With {kind}'s rounding, the command's results are not finite. Check it for overflow."
            )
        return errors

    def _require_repeatable(
        self,
        kind: str,
        step: int,
        ranks: list[Step],
        errors: Floats,
        gradients: dict[str, Stats],
        other_keys: bool,
    ) -> None:
        levels = {name: self._table.level(errors, name, step) for name in _NOT_REPEATABLE}
        rows = explain_rows(rows_of(self._reader, step), [rank.passes.rows for rank in ranks], [])
        if rows and (kind != "fp32" or levels["grad"] > _NOT_REPEATABLE["grad"] / 100):
            raise _not_repeatable(
                f"its rows differ at step {step}", "Seed the sampler, the collator and any augmentation"
            )
        limits = _NOT_REPEATABLE if kind == "fp32" else {"grad": _NOT_REPEATABLE_IN_LOW_PRECISION}
        for name, limit in limits.items():
            if levels[name] > limit or other_keys:
                split = any(stats.replica_gap > 0.1 * stats.error > 0 for stats in gradients.values())
                what = f"at step {step} its {'gradients' if name == 'grad' else 'updates'} move by {levels[name]:.0%}"
                raise _not_repeatable(
                    f"its weights and rows are the same, but something else differs: {what}",
                    "Its replicas disagree, so record on one rank"
                    if split
                    else "Seed or remove whatever else is random",
                )

    def _pool(self, probes: list[Floats]) -> Noise:
        values, spans = np.sqrt(np.mean(np.square(probes), axis=0)), self._table.spans
        # Two draws say little of a tensor that has few elements, so there its other steps' draws count too.
        small = [key for key in spans if math.prod(self._manifest.tensors[key].shape) < MIN_BLOCK_ELEMENTS]
        drawn = values.copy()
        for key in small:
            steps = (str(parse_key(key)._replace(step=step)) for step in self._steps())
            across = np.sqrt(np.mean([drawn[spans[other]] ** 2 for other in steps if other in spans], axis=0))
            values[spans[key]] = np.maximum(drawn[spans[key]], across)
        return Noise(values, len(probes))

    def _with_floors(self, noise: Noise) -> Noise:
        """Probes clip and step the golden's own gradients with the reference's kernels, so they miss two errors."""
        floors, tensors = self._table.zeros(), self._manifest.tensors
        for key in self._manifest.keys(*OPTIMIZER_KINDS):
            kind, name, step = parse_key(key)
            span, norm = self._table.spans[key], tensors[key].norm or 0.0
            # The norm for clipping, summed in another order or taken from the candidate's own gradients.
            pooled = noise.values[step - 1 - self._manifest.steps]
            floors[span][:2] = norm * max(
                self._truth.norm_error, pooled, 0.1 * self._table.level(noise.values, step=step)
            )
            if kind == "update" and norm:
                # Another kernel may round the new weights the other way.
                weights = self._weights[key_of("weight", name)]
                rounding = np.append([weights.norm, 0], weights.block_norms) * ROUNDOFF["fp32"]
                floors[span] = np.maximum(floors[span], rounding)
        return noise.at_least(Noise(floors, 0))


def _margin(kind: str) -> float:
    """Reseeded or fed, the same computation may be this many times noisier than under the first probe."""
    return 20 if kind == "fp32" else 2


def _not_repeatable(what: str, remedy: str) -> InputError:
    return InputError(f"The reference is not repeatable: run twice, {what}. {remedy}.")
