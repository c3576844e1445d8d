"""A two-way description of how a model's parameters relate to the golden's."""

import functools
import itertools
import json
import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Self, TypeVar

from torch import Tensor, nn

from gradsnap.errors import InputError
from gradsnap.frameworks.walking import Renamed
from gradsnap.observe.snapshot.pieces import Piece

T = TypeVar("T")
Shape = tuple[int, ...]

A_MAPPING = "a gradsnap.Mapping (for a command, as --mapping FILE.py:NAME)"


@dataclass(frozen=True)
class _Sources:
    names: tuple[str, ...]
    dim: int = 0
    groups: int = 1


@dataclass(frozen=True)
class _Permutation:
    dim: int
    heads: int | None
    order: tuple[int, ...] | None


@dataclass
class Mapping:
    """How your parameters differ from the golden's. It serves both to load weights and to read gradients.

    Each method adds a rule and returns the mapping. `name` is your parameter's whole name. A `*` in
    it matches any text, and the stars of the golden's name repeat that text, in order. Of the rules
    of one kind, the first that matches wins. From the golden to you, they apply in this order:
    rename or fuse, permute, pad, transpose, shard. Printing a mapping gives the code that makes it.
    """

    _sources: list[tuple[str, _Sources]] = field(default_factory=list, init=False)
    _pads: list[tuple[str, tuple[int, float]]] = field(default_factory=list, init=False)
    _transposes: list[tuple[str, bool]] = field(default_factory=list, init=False)
    _shards: list[tuple[str, tuple[int, int, int]]] = field(default_factory=list, init=False)
    _absent: list[tuple[str, bool]] = field(default_factory=list, init=False)
    _permutes: list[tuple[str, _Permutation]] = field(default_factory=list, init=False)
    _ignored: list[tuple[str, bool]] = field(default_factory=list, init=False)
    # What `infer` could not settle, a sentence each.
    unresolved: list[str] = field(default_factory=list, init=False, compare=False)

    @staticmethod
    def infer(model: nn.Module, golden: Any) -> "Mapping":
        """Derive the rules by matching values, from a model into which your converter loaded `golden`'s weights.

        Call it on every rank, before a library shards the model. The model is not changed. What is
        ambiguous or matches nothing gets no rule, and is named in `unresolved`.
        """
        if not isinstance(model, nn.Module) or not hasattr(golden, "_infer_mapping"):
            raise InputError("Mapping.infer takes your model, and then a golden from gradsnap.load.")
        return golden._infer_mapping(model)

    def __str__(self) -> str:
        calls = [
            _call("rename", name, rule.names[0])
            if rule == _Sources(rule.names[:1])
            else _call(
                "fuse",
                name,
                rule.names,
                dim=rule.dim or None,
                groups=rule.groups if rule.groups > 1 else None,
            )
            for name, rule in self._sources
        ]
        calls += [
            _call("permute", n, heads=r.heads, order=r.order, dim=r.dim or None) for n, r in self._permutes
        ]
        calls += [_call("pad", name, dim=dim or None, fill=fill or None) for name, (dim, fill) in self._pads]
        calls += [_call("transpose", name) for name, _ in self._transposes]
        calls += [
            _call("shard", name, dim=dim, rank=rank, size=size) for name, (dim, rank, size) in self._shards
        ]
        calls += [_call("absent", name) for name, _ in self._absent]
        calls += [_call("ignore", name) for name, _ in self._ignored]
        lines = ["gradsnap.Mapping()", *calls, *(f"# {sentence}" for sentence in self.unresolved)]
        return "(\n" + "".join(f"    {line}\n" for line in lines) + ")"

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

    def permute(
        self, name: str, *, heads: int | None = None, order: Sequence[int] | None = None, dim: int = 0
    ) -> Self:
        """Your `name` has the golden's slices along `dim` in another order: your `i` is its `order[i]`.

        With `heads` instead, the two halves of each head are interleaved. That turns Hugging Face's
        Q and K into torchtitan's and Meta's, whose rotary embedding pairs neighbours.
        """
        indices = None if order is None else tuple(map(int, order))
        if (heads is None) == (indices is None) or (heads is not None and heads < 1):
            raise InputError(f"To permute '{name}', give either heads, of 1 or more, or an order.")
        if indices is not None and sorted(indices) != list(range(len(indices))):
            raise InputError(f"The order for '{name}' must hold each of 0 to {len(indices) - 1} once.")
        self._permutes.append((name, _Permutation(dim, heads, indices)))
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

    def ignore(self, name: str) -> Self:
        """Your `name` is a frozen extra, which is neither loaded nor compared. If it trains, that is an error."""
        self._ignored.append((name, True))
        return self


def _call(method: str, *arguments: object, **options: object) -> str:
    def code(value: object) -> str:
        if isinstance(value, float) and not math.isfinite(value):
            return f'float("{value}")'
        if isinstance(value, tuple) and value and isinstance(value[0], int):
            return _order_code(value)
        return json.dumps(value, ensure_ascii=False) if isinstance(value, str | tuple) else repr(value)

    given = [f"{name}={code(value)}" for name, value in options.items() if value is not None]
    return f".{method}({', '.join([*map(code, arguments), *given])})"


def _order_code(order: tuple[int, ...]) -> str:
    """Long runs of neighbours are written as ranges."""
    parts: list[str] = []
    for _, pairs in itertools.groupby(enumerate(order), lambda pair: pair[1] - pair[0]):
        run = [index for _, index in pairs]
        parts += [f"*range({run[0]}, {run[-1] + 1})"] if len(run) > 4 else map(str, run)
    return f"[{', '.join(parts)}]"


class ShapeMismatch(Exception):
    pass


@dataclass
class Placed:
    """Views of one local tensor: pieces under the golden's names, and the padding."""

    pieces: list[tuple[str, Piece]]
    padding: Tensor | None = None
    fill: float = 0.0


def matches(pattern: str, name: str) -> re.Match[str] | None:
    return _compiled(pattern).fullmatch(name)


@functools.lru_cache(maxsize=2**14)
def _compiled(pattern: str) -> re.Pattern[str]:
    return re.compile("(.*)".join(map(re.escape, pattern.split("*"))))


def _first(rules: list[tuple[str, T]], names: Sequence[str]) -> T | None:
    return next((rule for pattern, rule in rules if any(matches(pattern, name) for name in names)), None)


def _sources(mapping: Mapping, name: str) -> _Sources:
    for pattern, rule in mapping._sources:
        if found := matches(pattern, name):
            names = [source.replace("%", "%%").replace("*", "%s") for source in rule.names]
            filled = tuple(text % found.groups()[: text.count("%s")] for text in names)
            return _Sources(filled, rule.dim, rule.groups)
    return _Sources((name,))


def source_names(mapping: Mapping, name: str) -> tuple[str, ...]:
    return _sources(mapping, name).names


def under_golden_names(model: nn.Module, mapping: Mapping | None) -> nn.Module:
    """`model`, with the mapping's renames applied to its modules and buffers."""
    if mapping is None or not mapping._sources:
        return model
    return Renamed(model, lambda name: source_names(mapping, name)[0])


def renames(golden_names: dict[str, str]) -> list[tuple[str, str]]:
    """Arguments for `Mapping.rename` that give each name its golden's, a whole module at a time where possible."""
    starred: dict[str, str] = {}
    for name, golden in golden_names.items():
        own, other = name.split("."), golden.split(".")
        if name != golden and len(own) > 1 and own[-1] == other[-1]:
            while len(own) > 1 and other and own[-1] == other[-1]:
                del own[-1], other[-1]
            starred.setdefault(".".join([*own, "*"]), ".".join([*other, "*"]))
    rules, trial = sorted(starred.items(), key=lambda rule: -rule[0].count(".")), Mapping()
    for rule in rules:
        trial.rename(*rule)
    exceptions = [pair for pair in golden_names.items() if source_names(trial, pair[0]) != pair[1:]]
    return exceptions + rules


def is_absent(mapping: Mapping, golden_name: str) -> bool:
    return bool(_first(mapping._absent, [golden_name]))


def is_ignored(mapping: Mapping, names: Sequence[str]) -> bool:
    """A tied parameter is ignored only if it is under all its names."""
    return all(_first(mapping._ignored, [name]) for name in names)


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

    boxes = [Piece(values, tuple(offset), local.divisor)]
    if permutation := _first(mapping._permutes, names):
        boxes = _unpermuted(names[0], permutation, boxes[0], expected)
    placed.pieces = [pair for box in boxes for pair in _unfused(box, sources, shapes)]
    return placed


def _unfused(box: Piece, sources: _Sources, shapes: list[Shape]) -> Iterator[tuple[str, Piece]]:
    values, offset = box.values, box.offset
    dim, cursor = sources.dim % values.ndim, 0
    for group in range(sources.groups):
        for name, source_shape in zip(sources.names, shapes, strict=True):
            length = source_shape[dim] // sources.groups
            first, last = max(cursor, offset[dim]), min(cursor + length, offset[dim] + values.shape[dim])
            if first < last:
                at = (*offset[:dim], group * length + first - cursor, *offset[dim + 1 :])
                yield name, Piece(values.narrow(dim, first - offset[dim], last - first), at, box.divisor)
            cursor += length


def _unpermuted(name: str, rule: _Permutation, box: Piece, shape: Shape) -> list[Piece]:
    """Strided views, each of slices that are neighbours in the golden."""
    dim = _dimension(name, rule.dim, shape)
    length, start = shape[dim], box.offset[dim]
    if length % (2 * rule.heads) if rule.heads else len(rule.order or ()) != length:
        wanted = f"{rule.heads} heads of two halves" if rule.heads else f"an order of {len(rule.order or ())}"
        raise InputError(
            f"'{name}' has {length} slices along dimension {dim}, which do not fit {wanted}. Correct it."
        )
    order = (rule.order or _rotary_order(length, rule.heads or 1))[start : start + box.values.shape[dim]]
    runs: list[list[int]] = []
    for at in sorted(range(len(order)), key=order.__getitem__):
        run = runs[-1] if runs else []
        follows = run and order[at] == order[run[-1]] + 1 and at > run[-1]
        if follows and (len(run) == 1 or at - run[-1] == run[1] - run[0]):
            run.append(at)
        else:
            runs.append([at])
    return [
        Piece(
            box.values[*[slice(None)] * dim, run[0] : run[-1] + 1 : run[1] - run[0] if len(run) > 1 else 1],
            (*box.offset[:dim], order[run[0]], *box.offset[dim + 1 :]),
            box.divisor,
        )
        for run in runs
    ]


@functools.lru_cache(maxsize=16)
def _rotary_order(length: int, heads: int) -> tuple[int, ...]:
    size = length // heads
    return tuple(at - at % size + at % 2 * (size // 2) + at % size // 2 for at in range(length))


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
