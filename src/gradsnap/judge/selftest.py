"""Plant faults in a golden's own gradients, and see which the real checks catch."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from gradsnap.golden.reader import Reader
from gradsnap.judge.rules import Rule
from gradsnap.judge.tolerances import Tolerances
from gradsnap.judge.verdict import judge_tensor
from gradsnap.observe.measure.sketched import measure_against
from gradsnap.observe.measure.statistics import GOLDEN, Stats, block_starts
from gradsnap.observe.snapshot.pieces import Snapshot
from gradsnap.precision import precision_named

_SHARDS = 8


def _zero_last_shard(values: Tensor) -> Tensor:
    return torch.cat([*values.chunk(_SHARDS)[:-1], torch.zeros_like(values.chunk(_SHARDS)[-1])])


FAULTS: dict[str, Callable[[Tensor], Tensor]] = {
    "zero": torch.zeros_like,
    "negate": torch.neg,
    "roll": lambda values: values.roll(1, 0),
    "shard": _zero_last_shard,
}


@dataclass
class Sensitivity:
    dtype: str
    all_scale: float = 0.0  # the smallest error in the scale of all gradients that fails
    one_scale: float = 0.0  # the same for one tensor alone, the median over tensors
    counts: dict[str, list[int]] = field(default_factory=dict)  # for each fault: [caught, planted]
    weak: int = 0
    unremarked: list[str] = field(default_factory=list)  # whole-tensor faults that passed, and not as weak


def plant_faults(reader: Reader, dtypes: list[str], device_type: str) -> list[Sensitivity]:
    keys = [key for key in reader.manifest.keys("grad", step=1) if reader.manifest.tensors[key].norm]
    planted = {key: _measure_faults(reader, key) for key in keys}
    return [
        _sensitivity(reader, Tolerances(reader, precision_named(dtype), device_type), planted)
        for dtype in dtypes
    ]


def _measure_faults(reader: Reader, key: str) -> dict[str, Stats]:
    """In a sketch, the faults move and zero whole bands."""
    values, entry, found = torch.atleast_1d(reader.stored(key)), reader.manifest.tensors[key], {}
    for name, fault in FAULTS.items():
        snapshot = Snapshot()
        if entry.bands:
            snapshot.sketches[key] = fault(values)
        else:
            snapshot.add_whole(key, fault(values).reshape(entry.shape))
        found[name] = measure_against(snapshot, reader).stats[key]
    return found


def _scaled(stats: Stats, error: float) -> Stats:
    """The sums of the golden times 1 + error."""
    return dataclasses.replace(stats, sums=np.outer([error**2, error, 1], stats.sums[GOLDEN]))


def _smallest(fails: Callable[[float], bool]) -> float:
    low, high = 1e-9, 1e3
    for _ in range(20):
        middle = (low * high) ** 0.5
        low, high = (low, middle) if fails(middle) else (middle, high)
    return high


def _sensitivity(reader: Reader, tolerances: Tolerances, planted: dict[str, dict[str, Stats]]) -> Sensitivity:
    names = [*FAULTS, "row", "band"] if reader.manifest.sketched else [*FAULTS, "row"]
    result = Sensitivity(tolerances.precision.name, counts={name: [0, 0] for name in names})
    scales = []
    for key, faults in planted.items():

        def status(stats: Stats, key: str = key) -> str:
            return judge_tensor(key, stats, reader.manifest.tensors[key], tolerances, Rule()).status

        whole = faults["zero"]
        result.weak += status(_scaled(whole, 0)) == "weak"
        scales.append(_smallest(lambda error: status(_scaled(whole, error)) == "fail"))  # noqa: B023
        for name, stats in faults.items():
            if stats.error > 1e-3 * stats.norm or name == "shard" and stats.error:  # noqa: RUF021
                result.counts[name][0] += status(stats) == "fail"
                result.counts[name][1] += 1
                if status(stats) == "pass" and name != "shard":
                    result.unremarked.append(f"{name} {key}")
        if len(whole.shape) > 1:
            # A zeroed row's error is its own norm, all of it in its block.
            limits, norms = tolerances.limits(key, whole), np.sqrt(whole.axes[0][GOLDEN])
            blocks = np.searchsorted(block_starts(whole.shape)[0], np.arange(len(norms)), side="right") - 1
            counts = result.counts["band" if whole.sketch else "row"]
            counts[0] += int((norms > np.minimum(limits.blocks[blocks], limits.norm)).sum())
            counts[1] += int((norms > 0).sum())
    result.one_scale = float(np.median(scales))
    result.all_scale = min(*scales, tolerances.pooled_scale_limit(1, reader.manifest.keys("grad", step=1)))
    return result
