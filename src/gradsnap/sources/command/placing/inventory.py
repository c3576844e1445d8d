"""What one rank holds. No rank can wait for the others, as a pipeline's start one by one, so the supervisor adds up."""

from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from gradsnap.frameworks.adapter import Box, Storage
from gradsnap.frameworks.walking import Assembly, named_modules, named_storages, shown_parameters
from gradsnap.golden.manifest import Manifest
from gradsnap.observe.snapshot.mapping import Mapping, source_names
from gradsnap.observe.snapshot.parameters import canonical_names

_SAMPLED = 8  # values of each slice
Prints = list[np.ndarray]  # for each dimension, a number for each slice along it


@dataclass(eq=False)
class Own:
    """One of a rank's parameters."""

    name: str
    golden: str | None  # that this name stands for
    shape: tuple[int, ...]
    trains: bool
    part: int  # which of the rank's modules holds it
    is_embedding: bool
    prints: Prints | None  # None if a library has sharded it

    @property
    def digest(self) -> bytes:
        """The same for replicas."""
        return self.prints[0].tobytes() if self.prints else b""


@dataclass
class Inventory:
    parameters: list[Own] = field(default_factory=list)  # none if a library has said where they lie
    stages: list[int | None] = field(default_factory=list)  # each part's number, in torch's pipelining
    groups: list[list[int]] = field(default_factory=list)  # the process groups that this rank is in
    unexercised: list[str] = field(default_factory=list)


def prints_of(values: Tensor) -> Prints:
    """From the first few values of each slice, in bf16. So a shard's are among those of the whole tensor."""
    found, values = [], torch.atleast_1d(values)
    for dim in range(values.ndim):
        corner = values.movedim(dim, 0)[:, *[slice(_SAMPLED)] * (values.ndim - 1)]
        first = corner.reshape(len(corner), -1)[:, :_SAMPLED].cpu().bfloat16().contiguous()
        bits = first.view(torch.int16).numpy().astype(np.int64)
        found.append(bits @ 1_000_003 ** np.arange(bits.shape[1], dtype=np.int64))
    return found


def _own_prints(storage: Storage) -> Prints | None:
    held = storage.weight()
    is_whole = isinstance(held, Box) and tuple(held.values.shape) == held.shape
    return prints_of(held.values) if is_whole and type(held.values) is Tensor else None


def take_inventory(
    model: Assembly, optimized: set[int], stages: list[int | None], golden: Manifest
) -> Inventory:
    """Also hides from `model` what does not fit the golden, so that this rank goes on and lets the others start."""
    found = [(names, storage) for names, storage in named_storages(model) if 0 not in storage.shape()]
    canonical, modules = canonical_names(golden, Mapping(), found), dict(named_modules(model))
    parts = {id(p): n for n, (_, part) in enumerate(model.parts) for _, p in shown_parameters(part)}
    inventory = Inventory(stages=stages, groups=_process_groups())
    for names, storage in found:
        key, shape = id(storage.parameter), storage.shape()
        known = next((canonical[name] for name in names if name in canonical), None)
        kinds = [name + type(modules.get(name.rpartition(".")[0])).__name__ for name in names]
        is_embedding = len(shape) == 2 and any("embed" in kind.lower() for kind in kinds)
        own = Own(
            names[0], known, shape, key in optimized, parts.get(key, 0), is_embedding, _own_prints(storage)
        )
        inventory.parameters.append(own)
        if known is None or golden.parameter_shape(known) != shape:
            model.hidden.add(key)
    return inventory


def _process_groups() -> list[list[int]]:
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return []
    return [list(ranks) for ranks in torch.distributed.distributed_c10d._world.pg_group_ranks.values()]


def hide_extras(model: Assembly, optimized: set[int], golden: Manifest, mapping: Mapping | None) -> None:
    """Parameters that no optimizer holds, and that neither the golden nor the mapping knows, such as an average."""
    found, mapping = named_storages(model), mapping or Mapping()
    canonical = canonical_names(golden, mapping, found)
    for names, storage in found:
        is_unknown = all(name not in canonical and source_names(mapping, name) == (name,) for name in names)
        if is_unknown and id(storage.parameter) not in optimized:
            model.hidden.add(id(storage.parameter))
