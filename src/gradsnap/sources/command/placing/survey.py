"""All ranks' inventories beside the golden, and the ways in which ranks may be laid out."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

from gradsnap.golden.keys import key_of
from gradsnap.golden.reader import Reader
from gradsnap.sources.command.placing.inventory import Inventory, Own, Prints, prints_of

Names = dict[Own, str]  # what each parameter is taken to be called in the golden


class Axis(NamedTuple):
    """One axis of a grid of ranks."""

    size: int
    stride: int

    def index(self, rank: int) -> int:  # type: ignore[override]
        return rank // self.stride % self.size

    def lines(self, world: int) -> Iterator[list[int]]:
        """The ranks that differ only along it."""
        for first in range(world):
            if self.index(first) == 0:
                yield [first + at * self.stride for at in range(self.size)]


def axes(world: int) -> list[Axis]:
    """With the one of a single rank first."""
    sizes = range(2, world + 1)
    return [Axis(1, 1), *(Axis(n, s) for n in sizes for s in range(1, world) if world % (n * s) == 0)]


class Survey:
    def __init__(self, ranks: list[Inventory], reader: Reader) -> None:
        self.ranks, self.manifest, self.axes = ranks, reader.manifest, axes(len(ranks))
        self.rank_of = {own: rank for rank, held in enumerate(ranks) for own in held.parameters}
        self._embedding_lengths = {own.shape[0] for own in self.rank_of if own.is_embedding}
        self.golden_prints = functools.cache(lambda name: prints_of(reader.tensor(key_of("weight", name))))

    def is_group(self, axis: Axis) -> bool:
        """Whether the script has a process group for each line along it."""
        return all(line in self.ranks[line[0]].groups for line in axis.lines(len(self.ranks)))

    def cut_dimensions(self, own: Own, name: str) -> list[int] | None:
        """Those in which it is not as long as the golden's. None if it has another number of them."""
        shape = self.manifest.parameter_shape(name)
        if len(shape) != len(own.shape):
            return None
        return [dim for dim, length in enumerate(shape) if own.shape[dim] != length]

    def could_be(self, own: Own, name: str) -> bool:
        """By its shape: the golden's `name`, a shard of it, or a padded vocabulary."""
        dims = self.cut_dimensions(own, name) if name in self.manifest.parameters else None
        if dims is None or len(dims) > 1:
            return False
        if not dims or own.shape[dims[0]] < self.manifest.parameter_shape(name)[dims[0]]:
            return not dims or len(self.ranks) > 1
        return dims == [0] and own.shape[0] in self._embedding_lengths

    def prints(self, own: Own, name: str) -> tuple[Prints, Prints] | None:
        """Its own and the golden's, if both are known and the golden's can tell one place from another."""
        if own.prints is None or self.manifest.sketched:
            return None
        golden = self.golden_prints(name)
        return (own.prints, golden) if any(len(set(along.tolist())) > 1 for along in golden) else None

    def has_values_of(self, own: Own, name: str) -> bool:
        """Whether it is the golden's `name`, or begins with one of its slices."""
        if not self.could_be(own, name) or (found := self.prints(own, name)) is None:
            return False
        if dims := self.cut_dimensions(own, name):
            return len(own.shape) > 1 and found[0][dims[0]][0] in found[1][dims[0]]
        return bool((found[0][0] == found[1][0]).all())

    def unplaced(self, names: Names) -> list[Own]:
        return [own for own, name in names.items() if not self.could_be(own, name)]

    def uncovered(self, names: Names) -> list[str]:
        """The golden's parameters that no rank holds."""
        held = {name for own, name in names.items() if self.could_be(own, name)}
        return [name for name in self.manifest.parameters if name not in held]
