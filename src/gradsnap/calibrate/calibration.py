"""Run the noise probes against the truth, and pool them into each dtype's noise."""

import dataclasses
import math
from collections.abc import Callable, Iterable

import numpy as np
import torch

from gradsnap.calibrate.noise import Noise, NoiseTable
from gradsnap.calibrate.routing_noise import Decide, RoutingNoise
from gradsnap.calibrate.update_noise import with_small_updates
from gradsnap.errors import InputError
from gradsnap.golden.keys import OPTIMIZER_KINDS, Key
from gradsnap.judge.tolerances import FP32_MARGIN
from gradsnap.launch import collective
from gradsnap.observe.measure.sketched import measure_against
from gradsnap.observe.measure.statistics import Floats
from gradsnap.observe.perturb.discontinuities import LOW_FLIPS_SHARE
from gradsnap.observe.perturb.emulation import Emulation, Probe
from gradsnap.precision import PRECISIONS, ROUNDOFF
from gradsnap.sources.builtin.context import Context
from gradsnap.sources.builtin.matrix import RunSpec
from gradsnap.sources.builtin.memory import release_model
from gradsnap.sources.builtin.numerics import numerics
from gradsnap.sources.builtin.optimizers import is_elementwise
from gradsnap.sources.builtin.registry import backend_named
from gradsnap.sources.builtin.step import Replay
from gradsnap.sources.builtin.tasks.task import Task

# Lower than a gradient scaler's usual range, so that the budget covers a cautious user's underflow.
_PROBE_LOSS_SCALE = 1024.0
_FP32_JITTER = 2.0**-23
# An optimizer amplifies a few elements' noise, rarely and greatly. Louder probes meet those cases.
_AMPLIFIED_JITTER = 2.0**-18
# A probe counts as at most this many times the median probe.
_OUTLIER_CAP = 3.0
_DISAGREEMENT = 5.0
_KINKED = 1.5
_NOT_REPEATABLE = 0.01
_STEADY_LOGITS = 1e-4


def plan(dtypes: Iterable[str], has_optimizer: bool, optimizer_may_round: bool = False) -> list[Probe]:
    wanted = {PRECISIONS[name].noise for name in dtypes}
    counts = {
        "fp32": 4,
        "bf16": 6 * bool(wanted - {"fp32"}),
        "bf16@cpu": 1 * bool(wanted & {"bf16", "fp16"}),
        "fp16": (3 if has_optimizer else 1) * bool(wanted & {"fp16", "tf32"}),
        "fp8": 3 * ("fp8" in wanted),
        "amplified": 3 * has_optimizer,
        "optimizer": 3 * optimizer_may_round,
    }
    jitters = {"fp32": _FP32_JITTER, "amplified": _AMPLIFIED_JITTER, "optimizer": _FP32_JITTER}
    probes = [
        Probe(
            noise,
            dtype="fp32" if noise in jitters else "fp16-mixed" if noise == "fp16" else "bf16-mixed",
            seed=100 * group + index,
            # Eager attention rounds its scores. A fused kernel does not, but its backward pass
            # starts from the rounded output, so each has noise that the other lacks.
            fused_attention=index % 2 == 0,
            random_rounding=index in (2, 3),
            jitter=jitters.get(noise, 0.0) if (noise, index) != ("fp32", 0) else 0.0,
            truncate_attention=(noise, index) == ("fp32", 2),
        )
        for group, (noise, count) in enumerate(counts.items())
        for index in range(count)
    ]
    # The first again, rounding for rounding, so that one of the two is across each near-tie from the golden.
    return [dataclasses.replace(probes[0], seed=99, flip_kinks=True), *probes]


class Calibration:
    """Collective. Every rank ends with the same noise."""

    def __init__(self, task: Task, run: RunSpec, device: torch.device) -> None:
        self._task, self._run, self._device = task, run, device
        self._manifest = task.reader.manifest
        self.table, self._has_kinks = NoiseTable(self._manifest), False

    def measure(self, dtypes: list[str], progress: Callable[[str], None]) -> dict[str, Noise]:
        settings, errors = self._manifest.optimizer, dict[str, list[Floats]]()
        probes = plan(dtypes, settings is not None, settings is not None and not is_elementwise(settings))
        failed: dict[str, str] = {}
        routing = RoutingNoise(self._task.reader, self.table)
        for number, probe in enumerate(probes, 1):
            progress(f"Measuring {probe.noise} noise, probe {number} of {len(probes)}")
            if number == 2 and "fp32" in errors and not any(collective.gather(self._has_kinks)):
                errors["fp32"] *= 2  # with nothing to flip, its twin was this very probe
                continue
            release_model(self._manifest)
            try:
                found = None if probe.noise in failed else self._probe(probe, routing.measuring(probe.noise))
            except (RuntimeError, NotImplementedError) as error:
                if probe.dtype == "fp32" or self._run.nproc > 1 or isinstance(error, torch.OutOfMemoryError):
                    raise
                found, failed[probe.noise] = None, str(error).splitlines()[0]
            if found is not None and np.isfinite(found).all():
                errors.setdefault(probe.noise, []).append(found)
            else:
                failed.setdefault(probe.noise, "the result is not finite")
        if "fp32" in failed:
            raise InputError(
                "The step is not finite in fp32, so it cannot be verified. Check the model and data."
            )
        self._manifest.warnings += [f"The step cannot run in {name}: {why}." for name, why in failed.items()]
        self._require_repeatable(errors["fp32"])
        pooled = {name: self._pool(name, found) for name, found in errors.items() if name not in failed}
        noise = self._derive(pooled, {PRECISIONS[name].noise for name in dtypes})
        for name in noise.keys() - {"fp32"}:  # whose amplified probes do this
            noise[name] = with_small_updates(noise[name], self.table, self._task.reader)
        if "bf16" in pooled and any(collective.gather(self._has_kinks)):
            progress("Measuring the noise of near-ties in low precision")
            noise = self._with_low_kinks(noise, pooled["bf16"])

        def with_free_routing(probe: Probe, decide: Decide) -> Floats | None:
            progress("Measuring the noise of routing that is not replayed")
            release_model(self._manifest)
            found = self._probe(probe, decide)
            return found if np.isfinite(found).all() else None

        return routing.extend(noise, with_free_routing)

    def _with_low_kinks(self, noise: dict[str, Noise], bf16: Noise) -> dict[str, Noise]:
        """A flip costs as much in any precision, and where few values tie, the other probes may meet none."""
        fine = self._flips(bf16, ROUNDOFF["fp16"])
        # A wide probe's own flips can carry a closer tie across, which it then flips back. So narrower ones count too.
        between = math.sqrt(ROUNDOFF["fp16"] * ROUNDOFF["bf16"])
        coarse = fine.at_least(*(self._flips(bf16, unit) for unit in (between, ROUNDOFF["bf16"])))
        floors = {"fp16": fine, "tf32": fine, "bf16": coarse, "fp8": coarse}
        return {name: found.at_least(floors.get(name.partition("@")[0])) for name, found in noise.items()}

    def _flips(self, bf16: Noise, roundoff: float) -> Noise:
        """A probe for each step, so that earlier flips have not moved its weights from the golden's."""
        levels = [self.table.level(bf16.values, "logits", n + 1) for n in range(self._manifest.steps)]
        found = []
        for step, level in enumerate(levels, 1):
            release_model(self._manifest)
            # An optimizer turns noise in the gradients into other weights, so later steps' ties are wider.
            wider = roundoff * (max(1.0, level / levels[0]) if levels[0] else 1.0)
            probe = Probe(
                "fp32", "fp32", 99, True, flip_kinks=True, kink_roundoff=wider, first_flipped_step=step
            )
            found.append(self._probe(probe, RoutingNoise(self._task.reader, self.table).measuring("fp32")))
        return Noise(np.nan_to_num(found, posinf=0.0).max(0) * LOW_FLIPS_SHARE, len(found))

    def _probe(self, probe: Probe, decide: Decide) -> Floats:
        precision, run = PRECISIONS[probe.dtype], dataclasses.replace(self._run, dtype=probe.dtype)
        if backend_named(run.backend).attention:
            fused = self._manifest.task.default_backend
            run = dataclasses.replace(run, backend=fused if probe.fused_attention else "eager")
        context = Context(run, precision, self._task.reader, self._device)
        errors = self.table.zeros()
        torch.manual_seed(probe.seed + 1)  # randomness left in the model then shows
        with numerics(precision, self._device, deterministic=True), context.cleanup:
            replay = Replay(self._task, context)
            replay.loss_scale = min(replay.loss_scale, _PROBE_LOSS_SCALE)
            replay.routing.decide = lambda match: decide(match, context)
            emulation = Emulation(probe, replay.model, self._task, context)
            for _, _, snapshot in replay.phases():
                self.table.fill(errors, measure_against(snapshot, self._task.reader).stats)
        self._has_kinks |= emulation.kinks.met_one
        return errors

    def _require_repeatable(self, errors: list[Floats]) -> None:
        level = min(map(self.table.level, errors))
        if level <= _NOT_REPEATABLE or self._manifest.reference["dtype"] not in ("fp64", "fp32"):
            return
        # Randomness would move the logits too. A ReLU that flips moves only the gradients.
        outputs = max(self.table.level(found, "logits", 1) for found in errors)
        if (
            self._manifest.keys("logits")
            and outputs < _STEADY_LOGITS
            and any(collective.gather(self._has_kinks))
        ):
            self._manifest.warnings.append(
                f"Near-ties at kinks, such as ReLU's, move the gradients by {level:.0%} even in fp32, so only a "
                "larger error in them can show."
            )
        else:
            raise InputError(
                f"Repeating the step in fp32 moves its gradients by {level:.0%}, so it is random or unstable, and "
                "no check could be sharp. Remove functional dropout, sampling and noise from the model."
            )

    def _pool(self, name: str, errors: list[Floats]) -> Noise:
        levels = np.array([self.table.level(found) for found in errors]) + 1e-30
        if name != "fp32" and levels.max() > _DISAGREEMENT * levels.min():
            self._manifest.warnings.append(
                f"The {name} probes disagree (median error {levels.min():.2g} to {levels.max():.2g}), so that "
                "budget is uncertain. More rows steady it."
            )
        # fp32's probes are not capped: the one that flips kinks is meant to be the loudest.
        cap = math.inf if name == "fp32" else _OUTLIER_CAP * np.median(levels)
        weights = np.minimum(1, cap / levels)
        squares = sum((weight * found) ** 2 for weight, found in zip(weights, errors, strict=True))
        return Noise(np.sqrt(squares / len(errors)), len(errors))

    def _derive(self, pooled: dict[str, Noise], wanted: set[str]) -> dict[str, Noise]:
        """Rounding noise is linear in the rounding unit, so bf16's many probes also serve fp16 and TF32."""
        later = self.table.mask(lambda key: key.step > 1 or key.kind == "update")
        fp32 = pooled["fp32"].at_least(pooled["amplified"].times(later) if "amplified" in pooled else None)
        # The optimizer's own rounding is no matter of the order of sums, so it needs no margin for that.
        own = pooled["optimizer"].times(later) if "optimizer" in pooled else None
        noise = {"fp32": fp32.at_least(own and own.times(1 / FP32_MARGIN))}
        fp32 = fp32.at_least(own)
        if "bf16" in pooled:
            ratio = ROUNDOFF["fp16"] / ROUNDOFF["bf16"]
            if "fp16" in pooled:
                # In a ReLU network, noise falls only with the unit's square root. The fp16 probe tells which holds.
                measured = self.table.level(pooled["fp16"].values) / (
                    self.table.level(pooled["bf16"].values) or 1.0
                )
                ratio = math.sqrt(ratio) if measured > _KINKED * ratio else ratio
            bf16, fp16, cpu = pooled["bf16"].at_least(fp32), pooled.get("fp16"), pooled.get("bf16@cpu")
            cpu = cpu and cpu.times(self.table.mask(self._sums_over_tokens))
            scaled = pooled["bf16"].times(ratio).at_least(fp32)
            noise |= {"bf16": bf16, "tf32": scaled.at_least(fp16 and fp16.times(later))}
            if fp16:
                noise["fp16"] = scaled.at_least(fp16)
            if cpu:
                noise["bf16@cpu"] = bf16.at_least(cpu)
            if cpu and fp16:
                noise["fp16@cpu"] = noise["fp16"].at_least(cpu.times(ratio))
            if "fp8" in pooled:
                noise["fp8"] = pooled["fp8"].at_least(bf16)
        return {name: found for name, found in noise.items() if name.partition("@")[0] in {*wanted, "fp32"}}

    def _sums_over_tokens(self, key: Key) -> bool:
        """Whether the CPU's low-precision sums reach this result: a norm's or an embedding's gradient, or later."""
        if key.step == 1 and key.kind == "grad":
            return self._task.sums_over_rows(key.name)
        return key.step > 1 or key.kind in OPTIMIZER_KINDS
