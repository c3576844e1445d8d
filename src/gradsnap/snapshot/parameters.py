"""A model's weights, gradients and updates as a snapshot, under the golden's names."""

from dataclasses import dataclass, replace

from torch import Tensor, nn

from gradsnap.errors import InputError, suggest
from gradsnap.golden.keys import key_of
from gradsnap.golden.manifest import Manifest
from gradsnap.launch import collective
from gradsnap.snapshot.local import local_piece, reduced, to_local
from gradsnap.snapshot.mapping import Mapping, Placed, ShapeMismatch, is_absent, place, source_names
from gradsnap.snapshot.pieces import Problem, Snapshot
from gradsnap.snapshot.wrappers import named_parameters


@dataclass
class Bound:
    """One of the candidate's parameters, and the golden's parameters that it holds."""

    names: list[str]
    parameter: nn.Parameter
    golden_names: list[str]


def gradient_of(parameter: Tensor) -> Tensor | None:
    # With a `main_grad`, Transformer Engine and Megatron leave a placeholder in `.grad`.
    for attribute in ("main_grad", "decoupled_grad", "grad"):
        if (gradient := getattr(parameter, attribute, None)) is not None:
            return gradient
    return None


class Parameters:
    """Binds a model's parameters to a golden's. Make a new one after wrapping or sharding the model."""

    def __init__(self, model: nn.Module, manifest: Manifest, mapping: Mapping | None = None) -> None:
        self.manifest = manifest
        self.mapping = mapping or Mapping()
        self._canonical = {
            alias: name for name, entry in manifest.parameters.items() for alias in (name, *entry.aliases)
        }
        self.bound = [self._bind(names, parameter) for names, parameter in named_parameters(model)]

    def _bind(self, names: list[str], parameter: nn.Parameter) -> Bound:
        for name in names:
            sources = source_names(self.mapping, name)
            if all(source in self._canonical for source in sources):
                return Bound([name, *names], parameter, [self._canonical[source] for source in sources])
        unknown = next(name for name in source_names(self.mapping, names[0]) if name not in self._canonical)
        mapped = f" is mapped to '{unknown}', which" if unknown != names[0] else ""
        raise InputError(
            f"The model's parameter '{names[0]}'{mapped} is not in the golden."
            f"{suggest(unknown, self._canonical)} Describe how the names differ with a gradsnap.Mapping."
        )

    def place(self, bound: Bound, tensor: Tensor, divisor: float = 1.0) -> Placed:
        """Views of `tensor`, which is laid out like the parameter."""
        local = replace(local_piece(bound.names[0], tensor, bound.parameter), divisor=divisor)
        placed = place(
            self.mapping,
            bound.names,
            local,
            tuple(tensor.shape),
            lambda name: self.manifest.parameter_shape(self._canonical[name]),
        )
        placed.pieces = [(self._canonical[name], piece) for name, piece in placed.pieces]
        return placed

    def add_weights(self, snapshot: Snapshot) -> None:
        self._add(snapshot, "weight", 1, [bound.parameter for bound in self.bound], 1.0)

    def add_gradients(self, snapshot: Snapshot, step: int, divisor: float = 1.0) -> None:
        """Collective, for a gradient may still be a partial sum."""
        found = [gradient_of(bound.parameter) for bound in self.bound]
        gradients = [None if gradient is None else reduced(gradient) for gradient in found]
        collective.fail_together(lambda: self._add(snapshot, "grad", step, gradients, divisor))

    def copy_weights(self) -> list[Tensor]:
        return [bound.parameter.detach().clone() for bound in self.bound]

    def add_updates(self, snapshot: Snapshot, step: int, before: list[Tensor]) -> None:
        """`before`, from `copy_weights`, is turned into the updates in place."""
        for bound, copy in zip(self.bound, before, strict=True):
            to_local(copy).neg_().add_(to_local(bound.parameter))
        self._add(snapshot, "update", step, [*before], 1.0)

    def _add(
        self, snapshot: Snapshot, kind: str, step: int, tensors: list[Tensor | None], divisor: float
    ) -> None:
        for name in self.manifest.parameters:
            if is_absent(self.mapping, name):
                snapshot.not_given.add(key_of(kind, name, step))
        for bound, tensor in zip(self.bound, tensors, strict=True):
            keys = {name: key_of(kind, name, step) for name in bound.golden_names}
            expected = {name for name in keys if self._expects(kind, name)}
            if tensor is None:
                # Megatron-FSDP gives no gradient to a rank that holds nothing of the parameter.
                if to_local(bound.parameter).numel():
                    problem = Problem("missing", f"'{bound.names[0]}' has none on rank {collective.rank()}")
                    snapshot.problems.update({keys[name]: problem for name in expected})
                continue
            try:
                placed = self.place(bound, tensor, divisor)
            except ShapeMismatch as mismatch:
                snapshot.problems.update(dict.fromkeys(keys.values(), Problem("shape", str(mismatch))))
                continue
            for name, piece in placed.pieces:
                if name in expected:
                    snapshot.add(keys[name], piece)
                elif self._is_unexpected(kind, name) and piece.values.any():
                    state = self.manifest.parameters[name].gradient
                    why = "is frozen" if state == "frozen" else "gets no gradient"
                    snapshot.problems[keys[name]] = Problem(
                        "extra", f"not zero, though in the golden it {why}"
                    )
            if kind == "grad" and placed.padding is not None and placed.padding.any():
                problem = Problem("padding", "the padding's gradient is not zero")
                snapshot.problems.update(dict.fromkeys(keys.values(), problem))

    def _expects(self, kind: str, name: str) -> bool:
        return kind == "weight" or self.manifest.parameters[name].gradient == "recorded"

    def _is_unexpected(self, kind: str, name: str) -> bool:
        # Flat-buffer optimizers decay a weight that the loss never reaches, which changes nothing.
        return kind == "grad" or self.manifest.parameters[name].gradient == "frozen"
