"""What rounding does to a mixture of experts' routing: which tokens it can sway, and what that then costs."""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gradsnap.calibrate.noise import Noise, NoiseTable
from gradsnap.calibrate.probes import FEW
from gradsnap.golden.keys import parse_key
from gradsnap.golden.manifest import NearTies
from gradsnap.golden.reader import Reader
from gradsnap.golden.unexercised import first_few
from gradsnap.judge.tolerances import FP32_MARGIN, FREE_ROUTING
from gradsnap.observe.instruments.routing import ROUTER_SKETCH_WIDTH, chosen, closest_pair, scores_key
from gradsnap.observe.measure.statistics import Floats, block_starts, working_shape
from gradsnap.observe.plan import Probe
from gradsnap.observe.records import StepRecord
from gradsnap.precision import ROUNDOFF

# Times the largest that any token showed in any probe.
WINDOW_MARGIN = 2.0
REACH_MARGIN = 3.0
_LEAST_REACH = 0.02
# As many tokens may be replayed as tie to within this many typical errors: about four times as many as flip.
_LIKELY = 1.5
_SPARE_TOKENS = 3
# Few tokens flip, so free probes may by chance meet none. The limits cover at least this many.
_COVERED_FLIPS = 12

RunProbes = Callable[[list[Probe]], list[Floats]]  # gives their errors


class Sway(NamedTuple):
    """The error in the gap between a token's two closest experts, and in its sketch."""

    typical: float = 0.0
    largest: float = 0.0
    distance: float = 0.0

    def at_least(self, other: "Sway", factor: float = 1.0) -> "Sway":
        return Sway(*(max(mine, factor * theirs) for mine, theirs in zip(self, other, strict=True)))


def unexercised_experts(reader: Reader) -> list[str]:
    used: dict[str, Tensor] = {}
    # A router's last top-k picks its experts. Earlier ones pick groups of them.
    last_calls = {
        (parse_key(k).step, parse_key(k).name.rpartition("/")[0]): k for k in reader.manifest.keys("routing")
    }
    for (_, router), key in last_calls.items():
        scores, indices = reader.tensor(scores_key(key)), reader.tensor(key)[:, ROUTER_SKETCH_WIDTH:].long()
        picked = (chosen(scores, indices) & ~scores.isnan()).any(0)
        used[router] = picked | used.get(router, picked)
    idle = [
        f"{at} of {router}" for router, picked in used.items() for at in (~picked).nonzero()[:, 0].tolist()
    ]
    if not idle:
        return []
    total = sum(map(len, used.values()))
    remedy = (
        "a larger batch"
        if reader.manifest.command
        else "more rows with --rows, or more varied ones with --data"
    )
    return [f"No token reaches {len(idle)} of the {total} experts ({first_few(idle)}). Record {remedy}."]


class RoutingNoise:
    def __init__(self, reader: Reader, table: NoiseTable) -> None:
        self._table = table
        self._gaps: dict[str, Tensor] = {}
        self._sizes: dict[str, float] = {}  # of the scores that could tie
        for key in reader.manifest.keys("routing"):
            scores, indices = (
                reader.tensor(scores_key(key)),
                reader.tensor(key)[:, ROUTER_SKETCH_WIDTH:].long(),
            )
            self._gaps[key], slot, _ = closest_pair(scores, indices)
            self._sizes[key] = float(
                scores.gather(1, indices.gather(1, slot)).nan_to_num(0, 0, 0).abs().max()
            )
        self._seen: dict[tuple[str, str], list[Tensor]] = {}

    def note(self, noise: str, ranks: list[StepRecord]) -> None:
        """How far a probe that followed the golden's routing moved each token's scores."""
        for key, sways in (item for rank in ranks for item in rank.sways.items()):
            self._seen.setdefault((noise.partition("@")[0], key), []).extend(map(torch.from_numpy, sways))

    def free_probes(self, noises: set[str], is_cheap: bool) -> list[Probe]:
        """In a low precision, and with nothing to replay the routing."""
        counts = {}
        if self._gaps and noises != {"fp32"}:
            counts["bf16"] = 4 if is_cheap else FEW
        if self._gaps and "fp8" in noises:
            counts["fp8"] = FEW if is_cheap else 1
        return [
            Probe(
                name, "bf16-mixed", 900 + n, fused_attention=n % 2 == 0, random_rounding=n > 1, routing="free"
            )
            for name, count in counts.items()
            for n in range(count)
        ]

    def extend(self, noise: dict[str, Noise], run: RunProbes, is_cheap: bool) -> dict[str, Noise]:
        """`noise` with each dtype's near-ties, and beside it the noise of a run that is not replayed."""
        if not self._gaps:
            return noise
        sways, extended = self._sways(), dict[str, Noise]()
        bases = list(dict.fromkeys(name.partition("@")[0] for name in noise))
        ties = {base: {key: self._near_ties(base, key, sways) for key in self._gaps} for base in bases}
        probes = self.free_probes(set(bases), is_cheap)
        for windows in map(_windows, ties.values()):
            flipping = Probe("fp32", "fp32", 999, routing="flip", routing_windows=windows)
            if self._near(windows) and flipping not in probes:  # fp16 and TF32 have the same
                probes.append(flipping)
        free, flipped = dict[str, list[Floats]](), dict[str, Floats]()
        for probe, errors in zip(probes, run(probes), strict=True):
            if not np.isfinite(errors).all():
                continue
            if probe.routing == "free":
                free.setdefault(probe.noise, []).append(errors)
            else:
                flipped |= {base: errors for base in bases if _windows(ties[base]) == probe.routing_windows}
        # Flips grow in number with the rounding unit, so their error grows with its square root.
        ratio = math.sqrt(ROUNDOFF["fp16"] / ROUNDOFF["bf16"])
        free["fp16"] = free["tf32"] = [ratio * errors for errors in free.get("bf16", [])]
        floors = {base: self._floor(ties[base], free.get(base, []), flipped.get(base)) for base in bases}
        for name, found in noise.items():
            base = name.partition("@")[0]
            extended[name] = dataclasses.replace(found, near_ties=ties[base] if name == base else {})
            extended[name + FREE_ROUTING] = found.at_least(Noise(floors[base], 0))
        return extended

    def _sways(self) -> dict[tuple[str, str], Sway]:
        sways = {}
        for name, seen in self._seen.items():
            errors, distances, gaps = torch.cat(seen).T
            if len(errors):
                # A softmax is steepest at a tie, so the closest tenth may be louder than the rest.
                closest = errors[gaps.argsort(stable=True)[: 1 + len(gaps) // 10]]
                typical = max(float(some.square().mean().sqrt()) for some in (errors, closest))
                sways[name] = Sway(typical, float(errors.max()), float(distances.max()))
        return sways

    def _near_ties(self, base: str, key: str, sways: dict[tuple[str, str], Sway]) -> NearTies:
        scaled = ROUNDOFF["fp16"] / ROUNDOFF["bf16"]
        sources = {"fp32": FP32_MARGIN, "amplified": FP32_MARGIN if parse_key(key).step > 1 else 0.0}
        sources |= {"fp16": 1.0, "bf16": scaled} if base in ("fp16", "tf32") else {}
        sources |= {"bf16": 1.0, base: 1.0} if base in ("bf16", "fp8") else {}
        sway = Sway(0.0, 2 * ROUNDOFF[base] * self._sizes[key], 0.0)  # two scores, each rounded once
        for name, factor in sources.items():
            sway = sway.at_least(sways.get((name, key), Sway()), factor)
        window, reach = WINDOW_MARGIN * sway.largest, max(_LEAST_REACH, REACH_MARGIN * sway.distance)
        likely = int((self._gaps[key] <= _LIKELY * sway.typical).sum())
        return NearTies(float(f"{window:.3g}"), float(f"{reach:.3g}"), likely + _SPARE_TOKENS)

    def _near(self, windows: dict[str, float]) -> int:
        """How many tokens tie to within these."""
        return sum(int((self._gaps[key] <= window).sum()) for key, window in windows.items())

    def _floor(self, ties: dict[str, NearTies], free: list[Floats], flipped: Floats | None) -> Floats:
        """What flips add to a dtype's noise: those that free probes met, and those that they might have."""
        floor, loud = np.sqrt(np.mean(np.square(free or [self._table.zeros()]), 0)), list(free)
        if flipped is not None:
            near = self._near(_windows(ties))
            likely = sum(found.most - _SPARE_TOKENS for found in ties.values()) / 4
            # Half, so that the limit is twice what these flips cost: some of them may cancel.
            floor = np.maximum(floor, flipped * min(1, math.sqrt(max(_COVERED_FLIPS, likely) / near)) / 2)
            loud.append(flipped)
        return np.maximum(floor, self._worst_blocks(np.max(loud, 0)) / 4) if loud else floor

    def _worst_blocks(self, errors: Floats) -> Floats:
        """A flip lands on one token's or one expert's block, and the next run's may land on any other."""
        worst = self._table.zeros()
        for key, span in self._table.spans.items():
            at, entry = span.start + 2, self._table.manifest.tensors[key]
            if entry.coarse:  # it has no blocks
                continue
            for starts in block_starts(working_shape(entry.stored_shape)):
                worst[at : at + len(starts)] = errors[at : at + len(starts)].max()
                at += len(starts)
        return worst


def _windows(ties: dict[str, NearTies]) -> dict[str, float]:
    return {key: found.window for key, found in ties.items()}
