"""A model's weights, gradients and updates as a snapshot, under the golden's names."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from torch import nn

from gradsnap.errors import CouldNotRun, InputError, suggest
from gradsnap.frameworks.adapter import Held, Storage
from gradsnap.frameworks.peft import plain_name
from gradsnap.frameworks.unknown import SAVE_AND_DIFF
from gradsnap.frameworks.walking import named_storages
from gradsnap.golden.keys import key_of
from gradsnap.golden.manifest import Manifest
from gradsnap.launch import collective
from gradsnap.observe.snapshot.mapping import (
    A_MAPPING,
    Mapping,
    Placed,
    ShapeMismatch,
    is_absent,
    is_ignored,
    place,
    source_names,
)
from gradsnap.observe.snapshot.pieces import Piece, Problem, Snapshot


@dataclass
class Bound:
    """One of the candidate's parameters, and the golden's parameters that it holds."""

    names: list[str]
    storage: Storage
    golden_names: list[str]


def canonical_names(
    manifest: Manifest, mapping: Mapping, found: Sequence[tuple[list[str], Storage]] = ()
) -> dict[str, str]:
    """The golden's parameter that each name stands for, be it tied to it or one of `found`'s.

    A name that differs only by PEFT's additions stands for a golden's name that nothing else takes.
    """
    canonical = {alias: name for name, p in manifest.parameters.items() for alias in (name, *p.aliases)}
    sources = [(s, storage) for names, storage in found for n in names for s in source_names(mapping, n)]
    unknown = [(source, storage) for source, storage in sources if source not in canonical]
    if not unknown:
        return canonical
    taken = {source for source, _ in sources}
    free: dict[str, list[str]] = {}
    for name in canonical:
        if name not in taken:
            free.setdefault(plain_name(name), []).append(name)
    # Of several adapters, the one that trains is the golden's that trains.
    frozen = {name for name in canonical if manifest.parameters[canonical[name]].gradient == "frozen"}
    for source, storage in sorted(unknown, key=lambda pair: not pair[1].parameter.requires_grad):
        names = free.get(plain_name(source), [])
        alike = [name for name in names if (name in frozen) != storage.parameter.requires_grad] or names
        if len(alike) == 1:
            canonical[source] = canonical[alike[0]]
            names.remove(alike[0])
    return canonical


class Parameters:
    """Binds a model's parameters to a golden's. Make a new one after wrapping or sharding the model."""

    def __init__(self, model: nn.Module, manifest: Manifest, mapping: Mapping | None = None) -> None:
        self.manifest = manifest
        self.mapping = mapping or Mapping()
        found = [pair for pair in named_storages(model) if not self._ignores(*pair)]
        self._canonical = canonical_names(manifest, self.mapping, found)
        self.bound = [self._bind(*pair) for pair in found if self._exists(*pair)]

    def _ignores(self, names: list[str], storage: Storage) -> bool:
        ignored = is_ignored(self.mapping, names)
        if ignored and storage.parameter.requires_grad:
            raise InputError(
                f"The mapping ignores '{names[0]}', which trains. Freeze it, or map it to one of the golden's."
            )
        return ignored

    def _exists(self, names: list[str], storage: Storage) -> bool:
        """Transformer Engine keeps empty placeholders where there is no bias."""
        shape = storage.shape()
        sources = [s for name in names for s in source_names(self.mapping, name) if s in self._canonical]
        if len(shape) == 1 and any(
            sum(size > 1 for size in self._shape_of(source)) > 1 for source in sources
        ):
            raise CouldNotRun(
                f"'{names[0]}' is {'flat' if shape[0] else 'empty'} here, and the golden's has shape "
                f"{list(self._shape_of(sources[0]))}, so it is sharded in a way that gradsnap cannot see. "
                f"Under FSDP1, give the outermost FullyShardedDataParallel. Under another library, {SAVE_AND_DIFF}"
            )
        return 0 not in shape

    def _bind(self, names: list[str], storage: Storage) -> Bound:
        for name in names:
            sources = source_names(self.mapping, name)
            if all(source in self._canonical for source in sources):
                return Bound([name, *names], storage, [self._canonical[source] for source in sources])
        unknown = next(name for name in source_names(self.mapping, names[0]) if name not in self._canonical)
        mapped = f" is mapped to '{unknown}', which" if unknown != names[0] else ""
        extra = "" if storage.parameter.requires_grad else " If it is a frozen extra, use Mapping.ignore."
        raise InputError(
            f"The model's parameter '{names[0]}'{mapped} is not in the golden."
            f"{suggest(unknown, self.manifest.parameters)} "
            f"Describe how the names differ with {A_MAPPING}.{extra}"
        )

    def place(self, bound: Bound, held: Held, divisor: float = 1.0) -> list[Placed]:
        """Views of `held`, which is a part of something laid out like the parameter."""
        found = [
            place(self.mapping, bound.names, Piece(values, offset, divisor), shape, self._shape_of)
            for values, offset, shape in held.boxes()
        ]
        for placed in found:
            placed.pieces = [(self._canonical[name], piece) for name, piece in placed.pieces]
        return found

    def _shape_of(self, name: str) -> tuple[int, ...]:
        return self.manifest.parameter_shape(self._canonical[name])

    def add(
        self, snapshot: Snapshot, kind: str, step: int, tensors: Iterable[Held | None], divisor: float
    ) -> None:
        """`tensors` has one entry for each of `bound`. Not collective."""
        for name in self.manifest.parameters:
            if is_absent(self.mapping, name):
                snapshot.not_given.add(key_of(kind, name, step))
        self.add_held(snapshot, kind, step, tensors, divisor)

    def add_held(
        self, snapshot: Snapshot, kind: str, step: int, tensors: Iterable[Held | None], divisor: float
    ) -> None:
        for bound, tensor in zip(self.bound, tensors, strict=True):
            keys = {name: key_of(kind, name, step) for name in bound.golden_names}
            states = {name: self.manifest.parameters[name].gradient for name in keys}
            expected = {name for name in keys if kind == "weight" or states[name] == "recorded"}
            if tensor is None:
                # Flat buffers give no gradient to a rank that holds nothing of the parameter.
                if bound.storage.weight().values.numel():
                    problem = Problem("missing", f"'{bound.names[0]}' has none on rank {collective.rank()}")
                    snapshot.problems.update({keys[name]: problem for name in expected})
                continue
            try:
                found = self.place(bound, tensor, divisor)
            except ShapeMismatch as mismatch:
                snapshot.problems.update(dict.fromkeys(keys.values(), Problem("shape", str(mismatch))))
                continue
            for name, piece in (pair for placed in found for pair in placed.pieces):
                if name in expected:
                    snapshot.add(keys[name], piece)
                # Flat-buffer optimizers decay a weight that the loss never reaches, which changes nothing.
                elif (kind == "grad" or states[name] == "frozen") and piece.values.any():
                    why = "is frozen" if states[name] == "frozen" else "gets no gradient"
                    detail = f"not zero, though in the golden it {why}"
                    snapshot.problems[keys[name]] = Problem("extra", detail)
            if kind == "grad" and any(p.padding is not None and p.padding.any() for p in found):
                problem = Problem("padding", "the padding's gradient is not zero")
                snapshot.problems.update(dict.fromkeys(keys.values(), problem))
