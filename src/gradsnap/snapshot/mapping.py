"""A two-way description of how a model's parameters relate to the golden's."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Self, TypeVar

from torch import Tensor

from gradsnap.errors import InputError
from gradsnap.snapshot.pieces import Piece

T = TypeVar("T")
Shape = tuple[int, ...]


@dataclass(frozen=True)
class _Sources:
    names: tuple[str, ...]
    dim: int = 0
    groups: int = 1


@dataclass
class Mapping:
    """How your parameters differ from the golden's. It serves both to load weights and to read gradients.

    Each method adds a rule and returns the mapping. `name` is your parameter's whole name. A `*` in
    it matches any text, and the stars of the golden's name repeat that text, in order. Of the rules
    of one kind, the first that matches wins. From the golden to you, they apply in this order:
    rename or fuse, pad, transpose, shard.
    """

    _sources: list[tuple[str, _Sources]] = field(default_factory=list, init=False)
    _pads: list[tuple[str, tuple[int, float]]] = field(default_factory=list, init=False)
    _transposes: list[tuple[str, bool]] = field(default_factory=list, init=False)
    _shards: list[tuple[str, tuple[int, int, int]]] = field(default_factory=list, init=False)
    _absent: list[tuple[str, bool]] = field(default_factory=list, init=False)

    def rename(self, name: str, golden: str) -> Self:
        """Your `name` is the golden's `golden`."""
        return self.fuse(name, [golden])

    def fuse(self, name: str, golden: Sequence[str], *, dim: int = 0, groups: int = 1) -> Self:
        """Your `name` joins several of the golden's tensors along `dim`.

        With `groups`, each is first cut into that many parts, which are interleaved: for
        Megatron's QKV layout, `groups` is the number of key-value heads.
        """
        if isinstance(golden, str) or not golden or groups < 1:
            raise InputError(f"To fuse '{name}', give a list of the golden's names, and groups of 1 or more.")
        for source in golden:
            if source.count("*") > name.count("*"):
                raise InputError(f"'{source}' has more stars than '{name}' can fill. Remove one.")
        self._sources.append((name, _Sources(tuple(golden), dim, groups)))
        return self

    def pad(self, name: str, *, dim: int = 0, fill: float = 0.0) -> Self:
        """Your `name` is longer along the golden's `dim`. The padding holds `fill` and gets no gradient."""
        self._pads.append((name, (dim, fill)))
        return self

    def transpose(self, name: str) -> Self:
        """Your `name` has its last two dimensions swapped."""
        self._transposes.append((name, True))
        return self

    def shard(self, name: str, *, dim: int, rank: int, size: int) -> Self:
        """Your `name` is a plain tensor that holds `torch.chunk(whole, size, dim)[rank]`.

        The name `logits` describes vocabulary-parallel logits.
        """
        if not 0 <= rank < size:
            raise InputError(f"'{name}' cannot be shard {rank} of {size}. Give the rank within its group.")
        self._shards.append((name, (dim, rank, size)))
        return self

    def absent(self, golden: str) -> Self:
        """Your model has nothing for the golden's `golden`. Its gradient is reported as not given."""
        self._absent.append((golden, True))
        return self


class ShapeMismatch(Exception):
    pass


@dataclass
class Placed:
    """Views of one local tensor: pieces under the golden's names, and the padding."""

    pieces: list[tuple[str, Piece]]
    padding: Tensor | None = None
    fill: float = 0.0


def _match(pattern: str, name: str) -> re.Match[str] | None:
    return re.fullmatch("(.*)".join(map(re.escape, pattern.split("*"))), name)


def _first(rules: list[tuple[str, T]], names: Sequence[str]) -> T | None:
    return next((rule for pattern, rule in rules if any(_match(pattern, name) for name in names)), None)


def _sources(mapping: Mapping, name: str) -> _Sources:
    for pattern, rule in mapping._sources:
        if found := _match(pattern, name):
            names = [source.replace("%", "%%").replace("*", "%s") for source in rule.names]
            filled = tuple(text % found.groups()[: text.count("%s")] for text in names)
            return _Sources(filled, rule.dim, rule.groups)
    return _Sources((name,))


def source_names(mapping: Mapping, name: str) -> tuple[str, ...]:
    return _sources(mapping, name).names


def is_absent(mapping: Mapping, golden_name: str) -> bool:
    return bool(_first(mapping._absent, [golden_name]))


def pads_vocabulary(mapping: Mapping) -> bool:
    return bool(mapping._pads)


def logits_shard(mapping: Mapping) -> tuple[int, int] | None:
    """`(rank, size)`, if logits are declared as vocabulary shards."""
    return next((rule[1:] for pattern, rule in mapping._shards if pattern == "logits"), None)


def place(
    mapping: Mapping, names: Sequence[str], local: Piece, shape: Shape, shape_of: Callable[[str], Shape]
) -> Placed:
    """Cut `local`, a box of the parameter of `shape` that goes by `names`, along the golden's tensors."""
    sources = _sources(mapping, names[0])
    shapes = [shape_of(name) for name in sources.names]
    expected = _fused_shape(names[0], sources, shapes)
    if len(shape) != len(expected):
        raise ShapeMismatch(f"'{names[0]}' has shape {list(shape)}, and the golden's is {list(expected)}")
    if not shape:
        return Placed([(sources.names[0], local)])

    values, offset, whole = local.values, list(local.offset), list(shape)
    transposed = _first(mapping._transposes, names) and len(shape) > 1
    order = [*range(len(shape) - 2), len(shape) - 1, len(shape) - 2] if transposed else [*range(len(shape))]
    values, offset, whole = values.permute(order), [offset[i] for i in order], [whole[i] for i in order]
    pad = _first(mapping._pads, names)
    pad_dim = _dimension(names[0], pad[0], shape) if pad else None
    if shard := _first(mapping._shards, names):
        dim, rank, size = order[_dimension(names[0], shard[0], shape)], *shard[1:]
        total = whole[dim] * size if dim == pad_dim else expected[dim]
        chunk = -(-total // size)
        start = min(rank * chunk, total)
        offset[dim] += start
        whole[dim] = total if whole[dim] == min(chunk, total - start) else -1

    placed = Placed([])
    if pad and pad_dim is not None and whole[pad_dim] >= expected[pad_dim]:
        kept = max(0, min(values.shape[pad_dim], expected[pad_dim] - offset[pad_dim]))
        values, placed.padding = values.split([kept, values.shape[pad_dim] - kept], pad_dim)
        placed.fill, whole[pad_dim] = pad[1], expected[pad_dim]
    if tuple(whole) != expected:
        raise ShapeMismatch(f"'{names[0]}' has shape {list(shape)}, and the golden's is {list(expected)}")

    dim, cursor = sources.dim % len(shape), 0
    for group in range(sources.groups):
        for name, source_shape in zip(sources.names, shapes, strict=True):
            length = source_shape[dim] // sources.groups
            first, last = max(cursor, offset[dim]), min(cursor + length, offset[dim] + values.shape[dim])
            if first < last:
                at = (*offset[:dim], group * length + first - cursor, *offset[dim + 1 :])
                part = values.narrow(dim, first - offset[dim], last - first)
                placed.pieces.append((name, Piece(part, at, local.divisor)))
            cursor += length
    return placed


def _dimension(name: str, dim: int, shape: Shape) -> int:
    if not -len(shape) <= dim < len(shape):
        raise InputError(
            f"The mapping names dimension {dim} of '{name}', of shape {list(shape)}. Correct it."
        )
    return dim % len(shape)


def _fused_shape(name: str, sources: _Sources, shapes: list[Shape]) -> Shape:
    if len(shapes) == 1 and sources.groups == 1:
        return shapes[0]
    dim = _dimension(name, sources.dim, shapes[0])
    others = {(len(shape), shape[:dim], shape[dim + 1 :]) for shape in shapes}
    if len(others) > 1 or any(shape[dim] % sources.groups for shape in shapes):
        raise InputError(
            f"'{name}' cannot fuse shapes {[list(shape) for shape in shapes]} along dimension {dim} "
            f"in {sources.groups} groups. Correct the mapping's dim or groups."
        )
    return (*shapes[0][:dim], sum(shape[dim] for shape in shapes), *shapes[0][dim + 1 :])
