"""From measured noise to limits. docs/how-it-works.md explains each constant."""

import math
from dataclasses import dataclass

import numpy as np

from gradsnap.errors import InputError
from gradsnap.golden.keys import key_of, parse_key
from gradsnap.golden.manifest import TensorEntry
from gradsnap.golden.reader import Reader
from gradsnap.observe.measure.statistics import MIN_BLOCK_ELEMENTS, Floats, Stats, block_starts, working_shape
from gradsnap.precision import PRECISIONS, ROUNDOFF, Precision

NORM_MARGIN = 4.0
SCALE_MARGIN = 6.0
BLOCK_MARGIN = 10.0
# Where that margin would let a zeroed block pass, it shrinks as far as this, to keep the limit under the ceiling.
LEAST_BLOCK_MARGIN = 6.0
BLOCK_CEILING = 0.9
# A few probes can find a fitted scale steady by luck, so its noise is at least this share of the norm's.
SCALE_FLOOR = 0.25
POOLED_SCALE_FLOOR = 0.1
# A quiet block's noise is at least this share of the tensor's typical block's.
BLOCK_FLOOR = 0.15
# fp32 error comes from the order of long sums, which differs between devices more than between probes.
FP32_MARGIN = 2.0
# Ends the name of the noise that was measured with no routing replayed.
FREE_ROUTING = "@free"


@dataclass
class Limits:
    """Absolute limits for one tensor."""

    norm: float
    scale: float  # on the error's component along the golden
    blocks: Floats


def noise_length(entry: TensorEntry) -> int:
    """A tensor's noise is its norm's, its scale's, then each block's."""
    return 2 if entry.coarse else 2 + sum(map(len, block_starts(working_shape(entry.stored_shape))))


class Tolerances:
    """The limits for one dtype on one kind of device."""

    def __init__(
        self, reader: Reader, precision: Precision, device_type: str | None, free_routing: bool = False
    ) -> None:
        self._manifest = manifest = reader.manifest
        self.precision = precision
        name = precision.noise
        if name not in manifest.noise:
            raise InputError(
                f"The golden at {reader.folder} has no noise measured for {precision.name}. "
                f"Record it again with --from, and with {precision.name} in --calibrate."
            )
        # Under autocast the kernels that the CPU accumulates badly run in fp32, but FSDP's policy is not autocast.
        if device_type == "cpu" and f"{name}@cpu" in manifest.noise:
            name = f"{name}@cpu"
        self.free_routing = free_routing and name + FREE_ROUTING in manifest.noise
        self._name = name = name + FREE_ROUTING if self.free_routing else name
        self._noise = reader.tensor(key_of("noise", name)).double().numpy()
        self._roundoff = ROUNDOFF[precision.noise]
        self._margin = FP32_MARGIN if precision.noise == "fp32" else 1.0
        recorded = (
            PRECISIONS.get(manifest.reference.get("dtype", ""), precision) if manifest.command else precision
        )
        self._has_masters = precision.has_master_weights and recorded.has_master_weights
        self._last: dict[str, tuple[Stats, float, Limits]] = {}

    def judges(self, key: str) -> bool:
        """Low-precision weights barely move, so without fp32 masters nothing after the first backward counts."""
        parts = parse_key(key)
        return self._has_masters or (parts.step == 1 and parts.kind != "update")

    def noise(self, key: str) -> float:
        entry = self._manifest.tensors[key]
        assert entry.noise_at is not None and entry.norm is not None
        return self._margin * max(float(self._noise[entry.noise_at]), self._roundoff * entry.norm)

    def limits(self, key: str, stats: Stats, factor: float = 1.0) -> Limits:
        last = self._last.get(key)
        if last is None or last[0] is not stats or last[1] != factor:
            last = self._last[key] = (stats, factor, self._limits(key, stats, factor))
        return last[2]

    def _limits(self, key: str, stats: Stats, factor: float) -> Limits:
        entry = self._manifest.tensors[key]
        assert entry.noise_at is not None
        values = self._margin * self._noise[entry.noise_at : entry.noise_at + noise_length(entry)]
        noise, elements = self.noise(key), math.prod(stats.shape)
        if elements < MIN_BLOCK_ELEMENTS:
            # Too few elements to average over: every check is as rough as a block's.
            limit = factor * BLOCK_MARGIN * noise
            return Limits(limit, limit, np.full(len(stats.block_norms), limit))
        block_norms = stats.block_norms
        scale = max(float(values[1]), SCALE_FLOOR * noise, min(noise, self._roundoff * stats.norm))
        if entry.coarse:
            limit = factor * NORM_MARGIN * noise
            return Limits(limit, factor * SCALE_MARGIN * scale, np.full(len(block_norms), limit))
        typical = math.sqrt(len(stats.shape) / len(block_norms)) * noise
        in_proportion = block_norms * (noise / stats.norm if noise < stats.norm else 0.0)
        blocks = np.maximum(np.maximum(values[2:], in_proportion), BLOCK_FLOOR * typical)
        ceiling = BLOCK_CEILING * block_norms
        ceiling = np.where(LEAST_BLOCK_MARGIN * blocks < ceiling, ceiling, np.inf)
        blocks = np.minimum(BLOCK_MARGIN * blocks, ceiling)
        return Limits(factor * NORM_MARGIN * noise, factor * SCALE_MARGIN * scale, factor * blocks)

    def pooled_scale_limit(self, step: int, keys: list[str]) -> float:
        """On the fitted scale of a step's gradients together: all of them, or those in `keys`."""
        norm = math.hypot(*(self._manifest.tensors[key].norm or 0.0 for key in keys))
        relative = math.hypot(*map(self.noise, keys)) / norm if norm else 0.0
        measured = self._margin * self._manifest.noise[self._name].pooled_scale[step - 1]
        whole = len(keys) == len(self._manifest.keys("grad", step=step))
        floor = max((POOLED_SCALE_FLOOR if whole else 1.0) * relative, self._margin * self._roundoff / 2)
        return SCALE_MARGIN * max(measured, floor)
