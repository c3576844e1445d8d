"""Run the noise probes against the reference, and pool them into each dtype's noise."""

import contextlib
import dataclasses
import math
from collections.abc import Callable
from typing import Protocol

import numpy as np
import torch

from gradsnap.calibrate.noise import Noise, NoiseTable
from gradsnap.calibrate.probes import FEW, TIES, UNDISTURBED, few_probes, many_probes
from gradsnap.calibrate.repeatability import (
    DISCONTINUOUS,
    has_other_samples,
    require_steady,
    unrepeated,
)
from gradsnap.calibrate.routing_noise import RoutingNoise
from gradsnap.errors import CouldNotRun, InputError
from gradsnap.golden.keys import BACKWARD_KINDS, OPTIMIZER_KINDS, Key
from gradsnap.golden.reader import Reader
from gradsnap.judge.tolerances import FP32_MARGIN
from gradsnap.launch import collective
from gradsnap.observe.measure.statistics import Floats
from gradsnap.observe.perturb.discontinuities import LOW_FLIPS_SHARE
from gradsnap.observe.plan import Plan, Probe
from gradsnap.observe.run import Source
from gradsnap.precision import ROUNDOFF

# A probe counts as at most this many times the median probe.
_OUTLIER_CAP = 3.0
_DISAGREEMENT = 5.0
_NOT_LINEAR = 1.5


class Reference(Source, Protocol):
    """A source whose results have become a golden's, and that can run again under a probe."""

    plan: Plan  # that a probe's is made from
    is_cheap: bool  # whether a run costs a step in warm ranks, and not a launch
    finest: str  # the noise of the most precise dtype that it can run in

    def expect(self, plans: list[Plan]) -> None:
        """These will be run soon, in this order, so they may be started now."""

    def next_feed(self, plan: Plan) -> Plan | None:
        """`plan` with the golden's samples in the place of its own, put in some way that has not been tried."""

    def floors(self, name: str, noise: Noise, table: NoiseTable) -> Noise:
        """`noise`, raised by what this source's probes cannot show."""

    def sums_over_tokens(self, parameter: str) -> bool:
        """Whether a CPU may add this gradient up in the low dtype itself."""


class Calibration:
    """Collective. Every rank ends with the same noise."""

    def __init__(self, source: Reference, reader: Reader, progress: Callable[[str], None]) -> None:
        self._source, self._reader, self._progress = source, reader, progress
        self._manifest, self.table = reader.manifest, NoiseTable(reader.manifest)
        self._routing = RoutingNoise(reader, self.table)
        self._errors: dict[str, list[Floats]] = {}  # each probe's, by the noise that it measures
        self._met_ties = False

    def measure(self, wanted: set[str]) -> dict[str, Noise]:
        """`wanted` are names of noises."""
        source = self._source
        probes = (
            many_probes(wanted, self._manifest.optimizer)
            if source.is_cheap
            else few_probes(wanted, source.finest)
        )
        plans = [
            dataclasses.replace(source.plan, probe=probe, tries_interaction=number == 0)
            for number, probe in enumerate(probes)
        ]
        source.expect([plan for plan, probe in zip(plans, probes, strict=True) if probe.noise != "ties"])
        source.expect(self._plans(self._routing.free_probes(wanted, source.is_cheap)))
        failed: dict[str, str] = {}
        for number, probe in enumerate(probes):
            if probe.noise == "ties" and self._met_ties:
                source.expect(
                    self._plans([probe, *([_low_ties(ROUNDOFF["bf16"])] if wanted - {"fp32"} else [])])
                )
            if source.is_cheap and number == 1 and "fp32" in self._errors and not self._met_ties:
                self._errors["fp32"] *= 2  # with nothing to flip, the first was this very probe
            elif probe.noise not in failed and (probe.noise != "ties" or self._met_ties):
                what = "the noise of near-ties" if probe.noise == "ties" else f"{probe.noise} noise"
                self._progress(f"Measuring {what}, probe {number + 1} of {len(probes)}")
                if problem := self._add(plans[number], probe, number):
                    failed[probe.noise] = problem
        if probes[0].noise in failed:
            raise InputError(
                f"The step is not finite in {probes[0].noise}, so it cannot be verified. Check the model and data."
            )
        self._manifest.warnings += [f"The step cannot run in {name}: {why}." for name, why in failed.items()]
        self._manifest.lacks_noise = bool(failed)
        if source.is_cheap:
            require_steady(self.table, self._errors["fp32"], self._met_ties)
        pooled = {name: self._pool(name, found) for name, found in self._errors.items() if name not in failed}
        noise = {
            name: found
            for name, found in self._derive(pooled).items()
            if name.partition("@")[0] in {*wanted, source.finest}
        }
        noise = {name: source.floors(name, found, self.table) for name, found in noise.items()}
        if "bf16" in pooled and self._met_ties:
            self._progress("Measuring the noise of near-ties in low precision")
            noise = self._with_low_ties(noise, pooled["bf16"])
        return self._routing.extend(noise, self._with_other_routing, source.is_cheap)

    def _add(self, plan: Plan, probe: Probe, number: int) -> str | None:
        """Returns why it could not be measured, if so."""
        try:
            must_repeat = not self._source.is_cheap and number < FEW
            if probe.noise in self._errors:
                errors = self._fed_or_not(plan, probe.noise, must_repeat)
            else:
                errors = self.errors_under(plan, must_repeat)
        except (RuntimeError, NotImplementedError) as error:
            if (
                probe.dtype == "fp32"
                or collective.world_size() > 1
                or isinstance(error, torch.OutOfMemoryError)
            ):
                raise
            return str(error).splitlines()[0]
        if not np.isfinite(errors).all():
            return "the result is not finite"
        self._errors.setdefault(probe.noise, []).append(errors)
        return None

    def errors_under(self, plan: Plan, must_repeat: bool = False) -> Floats:
        """A run's error in each result. Where a plan `redraws`, a step that had other samples counts as none."""
        errors, probe, change = self.table.zeros(), plan.probe, None
        assert probe is not None
        with self._source.run(plan) as run:
            for phase in run.phases:
                if plan.redraws and has_other_samples(self._reader, phase):
                    break  # a later micro-batch's samples may come from the same generator
                self.table.fill(errors, phase.measurement.stats)
                self._met_ties |= any(rank.met_ties for rank in phase.ranks)
                kind = "grad" if phase.kinds == BACKWARD_KINDS else "update"
                if must_repeat and change is None:
                    level = self.table.level(errors, kind, phase.step)
                    change = unrepeated(self._reader, phase, level, self._source.finest == "fp32")
                if kind == "grad" and not (plan.feed or probe.tie_roundoff or probe == UNDISTURBED):
                    self._routing.note(probe.noise, phase.ranks)
            if change is not None and probe == UNDISTURBED:
                raise change  # while the source still has the run, and can say where
        if change is not None and DISCONTINUOUS not in self._manifest.warnings:
            self._progress("Running the command undisturbed, to see whether it repeats itself")
            self.errors_under(dataclasses.replace(self._source.plan, probe=UNDISTURBED), must_repeat=True)
            self._manifest.warnings.append(DISCONTINUOUS)
        return errors

    def is_rounding(self, errors: Floats, step: int) -> bool:
        """Whether a reseeded run's errors are of the same computation, by the first probe's."""
        name, known = next(iter(self._errors.items()))
        return self._is_within(errors, known[0], name, step)

    def _is_within(self, errors: Floats, known: Floats, noise: str, step: int) -> bool:
        margin = 20 if noise == "fp32" else 4
        return self.table.level(errors, step=step) <= margin * self.table.level(known, step=step)

    def _fed_or_not(self, plan: Plan, noise: str, must_repeat: bool) -> Floats:
        """A run that is fed its own samples serves as a probe, and shows that feeding works, if it matches."""
        tried = []
        while fed := self._source.next_feed(plan):
            with contextlib.suppress(CouldNotRun):
                tried.append((fed, errors := self.errors_under(fed)))
                if self._accept(fed, errors, self._errors[noise][0], noise):
                    return errors
        unfed = self.errors_under(plan, must_repeat)
        for fed, errors in tried:  # this probe may be far louder than the first, as when it flips near-ties
            self._accept(fed, errors, unfed / 5, noise)
        return unfed

    def _accept(self, plan: Plan, errors: Floats, known: Floats, noise: str) -> bool:
        recorded = self._manifest.command
        assert recorded is not None and plan.feed is not None
        if not all(self._is_within(errors, known, noise, step) for step in range(1, plan.steps + 1)):
            return False
        recorded.feedable |= plan.feed.at == "model"
        recorded.loader_feedable |= plan.feed.at == "loader"
        recorded.idle_numbers += plan.feed.left_behind
        return True

    def _plans(self, probes: list[Probe]) -> list[Plan]:
        return [dataclasses.replace(self._source.plan, probe=probe) for probe in probes]

    def _with_other_routing(self, probes: list[Probe]) -> list[Floats]:
        self._progress("Measuring the noise of routing that is not replayed")
        self._source.expect(plans := self._plans(probes))
        return list(map(self.errors_under, plans))

    def _with_low_ties(self, noise: dict[str, Noise], bf16: Noise) -> dict[str, Noise]:
        """A flip costs as much in any precision, and where few values tie, the other probes may meet none."""
        fine = coarse = self._flips(bf16, ROUNDOFF["bf16"])
        if self._source.is_cheap:
            # A wide probe's own flips can carry a closer tie across, which it then flips back.
            fine = self._flips(bf16, ROUNDOFF["fp16"])
            coarse = coarse.at_least(fine, self._flips(bf16, math.sqrt(ROUNDOFF["fp16"] * ROUNDOFF["bf16"])))
        floors = {"fp16": fine, "tf32": fine, "bf16": coarse, "fp8": coarse}
        return {name: found.at_least(floors.get(name.partition("@")[0])) for name, found in noise.items()}

    def _flips(self, bf16: Noise, roundoff: float) -> Noise:
        """A step that takes its own gradients has a probe for each step, so that no earlier flip has moved it."""
        steps = range(1, (self._manifest.steps if self._manifest.optimizer else 1) + 1)
        levels, found = [self.table.level(bf16.values, "logits", step) for step in steps], []
        for step, level in zip(steps, levels, strict=True):
            # An optimizer turns noise in the gradients into other weights, so later steps' ties are wider.
            wider = roundoff * (max(1.0, level / levels[0]) if levels[0] else 1.0)
            found.append(
                self.errors_under(dataclasses.replace(self._source.plan, probe=_low_ties(wider, step)))
            )
        return Noise(np.nan_to_num(found, posinf=0.0).max(0) * LOW_FLIPS_SHARE, len(found))

    def _pool(self, name: str, errors: list[Floats]) -> Noise:
        levels = np.array([self.table.level(found) for found in errors]) + 1e-30
        if name != "fp32" and self._source.is_cheap and levels.max() > _DISAGREEMENT * levels.min():
            self._manifest.warnings.append(
                f"The {name} probes disagree (median error {levels.min():.2g} to {levels.max():.2g}), so that "
                "tolerance is uncertain. More rows steady it."
            )
        # fp32's probes are not capped: the one that flips near-ties is meant to be the loudest.
        cap = math.inf if name == "fp32" else _OUTLIER_CAP * np.median(levels)
        weights = np.minimum(1, cap / levels)
        squares = sum((weight * found) ** 2 for weight, found in zip(weights, errors, strict=True))
        values = np.sqrt(squares / len(errors))
        if not self._source.is_cheap and name != "ties":
            values = self.table.pooled_over_steps(values)
        # In fp32 a run has the very weights, and no such error.
        if not self._source.is_cheap and name == "bf16":
            values = self.table.with_unlucky_blocks(values)
        return Noise(values, len(errors))

    def _derive(self, pooled: dict[str, Noise]) -> dict[str, Noise]:
        """Rounding noise is linear in the rounding unit, so bf16's probes also serve fp16 and TF32."""
        later, noise = self.table.mask(lambda key: key.step > 1 or key.kind == "update"), dict[str, Noise]()
        if fp32 := pooled.get("fp32"):
            ties, amplified, own = (pooled.get(name) for name in ("ties", "amplified", "optimizer"))
            fp32 = fp32.at_least(
                ties and ties.times(1 / math.sqrt(FEW)), amplified and amplified.times(later)
            )
            # The optimizer's own rounding is no matter of the order of sums, so it needs no margin for that.
            noise["fp32"] = fp32.at_least(own and own.times(later / FP32_MARGIN))
            fp32 = fp32.at_least(own and own.times(later))
        if bf16 := pooled.get("bf16"):
            fp16, cpu, ratio = pooled.get("fp16"), pooled.get("bf16@cpu"), self._fp16_ratio(pooled)
            scaled = bf16.times(ratio).at_least(fp32)
            noise["bf16"] = bf16.at_least(fp32)
            noise["tf32"] = scaled.at_least(fp16 and fp16.times(later))
            if fp16 or not self._source.is_cheap:
                noise["fp16"] = scaled.at_least(fp16)
            if cpu:
                cpu = cpu.times(self.table.mask(self._sums_over_tokens))
                noise["bf16@cpu"] = noise["bf16"].at_least(cpu)
                if fp16:
                    noise["fp16@cpu"] = noise["fp16"].at_least(cpu.times(ratio))
        if "fp8" in pooled and (bf16 or not fp32):
            fp8 = pooled["fp8"]
            if bf16 and not self._source.is_cheap:  # one probe gives its size, and three how it is spread
                step = min(2, self._manifest.steps)  # the first has no scales yet
                coarse, fine = (self.table.level(found.values, step=step) for found in (fp8, bf16))
                fp8 = fp8.at_least(bf16.times(coarse / (fine or 1.0)))
            noise["fp8"] = fp8.at_least(noise.get("bf16"))
        return noise

    def _fp16_ratio(self, pooled: dict[str, Noise]) -> float:
        """Of fp16's noise to bf16's. In a ReLU network, noise falls only with the unit's square root."""
        ratio = ROUNDOFF["fp16"] / ROUNDOFF["bf16"]
        if "fp16" not in pooled:  # whose probe would tell which holds
            return ratio if self._source.is_cheap else math.sqrt(ratio)
        measured = self.table.level(pooled["fp16"].values) / (self.table.level(pooled["bf16"].values) or 1.0)
        return math.sqrt(ratio) if measured > _NOT_LINEAR * ratio else ratio

    def _sums_over_tokens(self, key: Key) -> bool:
        """Whether the CPU's low-precision sums reach this result: a norm's or an embedding's gradient, or later."""
        if key.step == 1 and key.kind == "grad":
            return self._source.sums_over_tokens(key.name)
        return key.step > 1 or key.kind in OPTIMIZER_KINDS


def _low_ties(roundoff: float, first_step: int = 1) -> Probe:
    return dataclasses.replace(TIES, tie_roundoff=roundoff, first_flipped_step=first_step)
