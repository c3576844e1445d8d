"""Where this rank stands among the ranks of a run."""

import functools
import math

import torch
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from gradsnap.errors import CouldNotRun
from gradsnap.launch import collective
from gradsnap.sources.builtin.matrix import RunSpec, strategy_sizes
from gradsnap.sources.builtin.registry import strategy_named


class Place:
    def __init__(self, run: RunSpec, device: torch.device) -> None:
        self.device = device
        self.axes = strategy_sizes(run.strategy, run.nproc)
        self.sizes = _mesh_sizes(self.axes, run)
        self.dp_rank, self.dp_size = 0, 1
        for axis in ("ep", "dp_replicate", "dp_shard"):
            self.dp_rank = self.dp_rank * self.sizes[axis] + self.coordinate(axis)
            self.dp_size *= self.sizes[axis]

    def coordinate(self, axis: str) -> int:
        names = list(self.sizes)
        inner = math.prod(self.sizes[name] for name in names[names.index(axis) + 1 :])
        return collective.rank() // inner % self.sizes[axis]

    def mesh(self, *axes: str) -> DeviceMesh:
        """This rank's mesh over some of `pp`, `ep`, `dp_replicate`, `dp_shard`, `cp` and `tp`.

        `fsdp` is `dp_shard` and `cp` as one axis, and `dp` is those and `dp_replicate`: all that
        gradients are averaged over. `unit` has one rank, and goes with `dp`.
        """
        sizes = dict(self.sizes)
        if "cp" not in axes and "dp_shard" not in axes:
            tp = sizes.pop("tp")
            sizes["fsdp"] = sizes.pop("dp_shard") * sizes.pop("cp")
            if "dp" in axes:
                sizes |= {"dp": sizes.pop("dp_replicate") * sizes.pop("fsdp"), "unit": 1}
            sizes["tp"] = tp
        return _device_mesh(self.device.type, tuple(sizes.items()))[axes]

    def stage_layers(self, count: int) -> range:
        """Which of `count` blocks this rank's pipeline stage runs."""
        stage, stages = self.coordinate("pp"), self.sizes["pp"]
        if count < stages:
            raise CouldNotRun(f"{stages} pipeline stages cannot split {count} layers. Use at most {count}.")
        return range(count * stage // stages, count * (stage + 1) // stages)


def require_split(ranks: int, counts: dict[str, int]) -> None:
    for what, count in counts.items():
        if count % ranks:
            raise CouldNotRun(
                f"{ranks} ranks cannot split {count} {what}. Choose a size that divides {count}."
            )


@functools.cache
def _device_mesh(device_type: str, sizes: tuple[tuple[str, int], ...]) -> DeviceMesh:
    # Kept for the life of the rank: starting NCCL communicators costs more than a small run.
    names, shape = zip(*sizes, strict=True)
    return init_device_mesh(device_type, shape, mesh_dim_names=names)


def _mesh_sizes(axes: dict[str, int], run: RunSpec) -> dict[str, int]:
    sizes = dict.fromkeys(("pp", "ep", "dp_replicate", "dp_shard", "cp", "tp"), 1)
    entries = [strategy_named(name) for name in axes]
    homes = [entry.axes[0] for entry in entries]
    sizes.update(zip(homes, axes.values(), strict=True))
    if "dp_replicate" not in homes and any(entry.hybrid(run) for entry in entries):
        total = sizes["dp_shard"]
        replicas = next((factor for factor in range(2, total + 1) if total % factor == 0), 1)
        sizes["dp_replicate"], sizes["dp_shard"] = replicas, total // replicas
    return sizes
