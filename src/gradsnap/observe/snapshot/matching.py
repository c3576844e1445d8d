"""Which of a golden's weights a tensor is made of, and how. Short runs of values suggest, and `place` decides."""

import functools
import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from gradsnap.errors import InputError
from gradsnap.golden.keys import key_of
from gradsnap.golden.reader import Reader
from gradsnap.observe.snapshot.mapping import Mapping, ShapeMismatch, place
from gradsnap.observe.snapshot.pieces import Piece

# Enough values to tell slices apart in bf16. A vector's runs are shorter, to fit in a head's half.
_RUN, _VECTOR_RUN = 8, 4


@dataclass(frozen=True)
class Layout:
    """One parameter's rules, without what differs between ranks. Dimensions are the golden's."""

    sources: tuple[str, ...]
    dim: int = 0  # that is fused or permuted
    transposed: bool = False
    groups: int = 1
    heads: int | None = None
    order: tuple[int, ...] | None = None
    pad_dim: int | None = None
    shard_dim: int | None = None
    shards: int = 1

    def complexity(self) -> tuple[object, ...]:
        rules = (self.order is not None, self.heads or 0, self.pad_dim is not None, self.shards, self.groups)
        return (*rules, self.transposed, self.dim, self.sources)

    def add_to(self, mapping: Mapping, name: str, ndim: int, shard: int, fill: float = 0.0) -> Mapping:
        if self.sources != (name,):
            mapping.fuse(name, self.sources, dim=self.dim if len(self.sources) > 1 else 0, groups=self.groups)
        if self.heads or self.order:
            mapping.permute(name, heads=self.heads, order=self.order, dim=self.dim)
        if self.pad_dim is not None:
            mapping.pad(name, dim=self.pad_dim, fill=fill)
        if self.transposed:
            mapping.transpose(name)
        if (dim := self.shard_dim) is not None:
            swapped = self.transposed and dim >= ndim - 2
            mapping.shard(name, dim=2 * ndim - 3 - dim if swapped else dim, rank=shard, size=self.shards)
        return mapping


@dataclass
class Fit:
    shards: list[int]  # those that this tensor could be
    fill: float | None  # its padding's one value, if it has padding and that has one


def _runs(values: Tensor, dim: int) -> list[tuple[float, ...]]:
    """For each index along `dim`, the first few values there."""
    if values.ndim < 2:
        flat = values.reshape(-1)
        runs = flat.unfold(0, min(_VECTOR_RUN, len(flat)), 1)
    else:
        corner = values.movedim(dim, 0)[:, *[slice(_RUN)] * (values.ndim - 1)]
        runs = corner.reshape(len(corner), -1)[:, :_RUN]
    return list(map(tuple, runs.tolist()))


def _divisors(number: int) -> list[int]:
    return [divisor for divisor in range(1, number + 1) if number % divisor == 0]


def is_constant(values: Tensor) -> bool:
    return bool(values.min() == values.max())


class Matcher:
    """Reads the golden's weights once to index them, and again for each tensor that they may explain."""

    def __init__(self, reader: Reader, dtypes: Iterable[torch.dtype], world_size: int) -> None:
        self._shape_of = reader.manifest.parameter_shape
        self._weight = functools.lru_cache(4)(lambda name: reader.tensor(key_of("weight", name)))
        self._shard_counts = _divisors(world_size)[1:] or list(range(2, 17))
        self._index: dict[int, list[str]] = {}
        for name, dtype in itertools.product(reader.manifest.parameters, list(dtypes)):
            values = self._weight(name).to(dtype)
            for dim in range(values.ndim or 1):
                for run in set(_runs(values, dim)):
                    self._index.setdefault(hash((dim, run)), []).append(name)

    def suggestions(self, values: Tensor) -> list[Layout]:
        """Sources that share runs of values with `values`, in the order in which they appear there."""
        found = []
        for transposed in (False, True)[: 1 + (values.ndim > 1)]:
            for dim in range(values.ndim or 1):
                groups = self._sources(values.mT if transposed else values, dim)
                if len(groups) == 1:
                    found += [Layout((name,), dim, transposed) for name in groups[0]]
                elif groups:  # two choices are enough to show that there is a choice
                    found += [Layout(tuple(group[at] for group in groups), dim, transposed) for at in (0, -1)]
        return list(dict.fromkeys(found))

    def _sources(self, values: Tensor, dim: int) -> list[list[str]]:
        """Each source, with those that it cannot be told from."""
        runs = list(enumerate(_runs(values, dim)))
        if values.ndim == 1 and len(values) > 1:  # a rotary permutation keeps every other value in order
            runs += [(2 * at, run) for at, run in enumerate(_runs(values[::2], 0))]
        hits: dict[str, set[int]] = {}
        for at, run in runs:
            # A run of one value, such as padding, is no evidence, unless it is all that there is.
            if len(set(run)) > 1 or len(run) == 1 or len({run for _, run in runs[:1] + runs[-1:]}) == 1:
                for name in self._index.get(hash((dim, run)), ()):
                    hits.setdefault(name, set()).add(at)
        groups, covered = [], set[int]()
        for places in sorted(hits.values(), key=len, reverse=True):
            if not places <= covered:
                groups.append((min(places), [name for name in hits if hits[name] == places]))
                covered |= places
        return [names for _, names in sorted(groups)]

    def fits(self, values: Tensor, suggestions: list[Layout]) -> dict[Layout, Fit]:
        """Every layout that gives exactly `values`. Permutations are tried only if nothing simpler does."""
        # Otherwise the first of several sources would do, with the others as its padding.
        may_pad = max((len(suggested.sources) for suggested in suggestions), default=1)
        for vary in (self._interleavings, self._rotations, self._orders):
            found: dict[Layout, Fit] = {}
            for suggested in suggestions:
                own = values.mT if suggested.transposed else values
                if (whole := self._fused_shape(suggested, own.ndim)) is None:
                    continue
                for varied in vary(suggested, own, whole):
                    for layout in self._cuts(varied, tuple(own.shape), whole):
                        allowed = layout.pad_dim is None or len(layout.sources) == may_pad
                        if allowed and (fit := self._fit(layout, values)):
                            found[layout] = fit
            if found:
                return found
        return {}

    def _fused_shape(self, layout: Layout, ndim: int) -> tuple[int, ...] | None:
        shapes, dim = [self._shape_of(name) for name in layout.sources], layout.dim
        if {len(shape) for shape in shapes} != {ndim} or len({s[:dim] + s[dim + 1 :] for s in shapes}) > 1:
            return None
        return tuple(sum(s[dim] for s in shapes) if i == dim else size for i, size in enumerate(shapes[0]))

    def _interleavings(self, layout: Layout, own: Tensor, whole: tuple[int, ...]) -> Iterator[Layout]:
        if len(layout.sources) == 1:
            yield replace(layout, dim=0)
        else:
            common = math.gcd(*(self._shape_of(name)[layout.dim] for name in layout.sources))
            yield from (replace(layout, groups=groups) for groups in _divisors(common))

    def _rotations(self, layout: Layout, own: Tensor, whole: tuple[int, ...]) -> Iterator[Layout]:
        if len(layout.sources) == 1 and whole and whole[layout.dim] % 2 == 0:
            yield from (replace(layout, heads=heads) for heads in _divisors(whole[layout.dim] // 2)[:-1])

    def _orders(self, layout: Layout, own: Tensor, whole: tuple[int, ...]) -> Iterator[Layout]:
        if whole and tuple(own.shape) == whole:
            fused = torch.cat([self._weight(name).to(own.dtype) for name in layout.sources], layout.dim)
            places = {run: at for at, run in enumerate(_slices(fused, layout.dim))}
            order = tuple(places.get(run, -1) for run in _slices(own, layout.dim))
            if sorted(order) == list(range(len(order))):
                yield replace(layout, order=order)

    def _cuts(self, layout: Layout, shape: tuple[int, ...], whole: tuple[int, ...]) -> Iterator[Layout]:
        """The paddings and shardings that could turn `whole` into `shape`."""
        differing = {dim for dim in range(len(shape)) if shape[dim] != whole[dim]}
        for pad_dim, shard_dim in itertools.product([None, *differing], repeat=2):
            if differing == {pad_dim, shard_dim} - {None}:
                for count in [1] if shard_dim is None else self._shard_counts:
                    yield replace(layout, pad_dim=pad_dim, shard_dim=shard_dim, shards=count)

    def _fit(self, layout: Layout, values: Tensor) -> Fit | None:
        fit, local = Fit([], None), Piece(values, (0,) * values.ndim)
        for shard in range(layout.shards):
            mapping = layout.add_to(Mapping(), "own", values.ndim, shard)
            try:
                placed = place(mapping, ["own"], local, tuple(values.shape), self._shape_of)
            except (ShapeMismatch, InputError):
                continue
            if all(torch.equal(p.values, self._weight(n)[p.box].to(values.dtype)) for n, p in placed.pieces):
                fit.shards.append(shard)
                if placed.padding is not None and placed.padding.numel() and is_constant(placed.padding):
                    fit.fill = float(placed.padding.max())
        return fit if fit.shards else None


def _slices(values: Tensor, dim: int) -> list[tuple[float, ...]]:
    return _runs(values if values.ndim > 1 else values[:, None], dim)
