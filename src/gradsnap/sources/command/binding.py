"""Which of the golden's parameters each tensor that a script clips or steps stands for."""

import contextlib
import copy
import dataclasses
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from gradsnap.errors import CouldNotRun, InputError
from gradsnap.frameworks.adapter import Storage
from gradsnap.frameworks.walking import storage_of
from gradsnap.golden.manifest import Manifest
from gradsnap.golden.reader import Reader
from gradsnap.observe.instruments.copies import Copy, find_copies
from gradsnap.observe.plan import Plan
from gradsnap.observe.snapshot.loading import load_weights, overwrite
from gradsnap.observe.snapshot.mapping import Mapping
from gradsnap.observe.snapshot.parameters import Bound, Parameters
from gradsnap.observe.snapshot.pieces import Snapshot
from gradsnap.plugins import load_plugin
from gradsnap.sources.command.channel import place
from gradsnap.sources.command.discovery import Trained
from gradsnap.sources.command.engines.megatron_layout import split_models
from gradsnap.sources.command.placing.rules import mapping_of


class Binding:
    """Parameters go by their number in `parameters`, where a master copy has taken its parameter's place."""

    def __init__(self, trained: Trained, manifest: Manifest, plan: Plan) -> None:
        self.model, self._manifest, self._has_masters = trained.own, manifest, bool(trained.masters)
        self.outside = trained.outside
        if not plan.golden and split_models(self.model):
            raise CouldNotRun(
                "Record a Megatron script without tensor, pipeline or expert parallelism, and verify it with them."
            )
        self.parameters = Parameters(self.model, manifest, trained.mapping)
        # The supervisor stops a launch that has these, and it must not be refused before all ranks have started.
        self._misfits = trained.own.hidden & trained.optimized
        self._misfits |= {id(trained.masters[key]) for key in self._misfits if key in trained.masters}
        self._bound: dict[int, dict[int, Bound]] = {}  # by a tensor's id. A flat one has several
        self._training: set[int] = set()  # those that have been unfrozen at some time
        self._shown: dict[int, Storage] = {}  # by the id of a master copy, the parameter that the model uses
        self._is_reference = not plan.golden
        for number, shown in enumerate(self.parameters.bound):
            own = shown
            if (master := trained.masters.get(id(shown.storage.parameter))) is not None:
                self._shown[id(master)] = shown.storage
                own = self.parameters.bound[number] = dataclasses.replace(
                    shown, storage=storage_of(shown.names[0], master)
                )
            if id(shown.storage.parameter) not in trained.optimized:
                continue
            for bound in (shown, own):
                self._bound.setdefault(id(bound.storage.parameter), {})[number] = bound
                if bound.storage.parameter.requires_grad:
                    self._training.add(number)
        self.numbers = {number for held in self._bound.values() for number in held}  # that optimizers hold

    def of(self, tensors: Iterable[Tensor]) -> dict[int, Bound]:
        return {number: bound for t in tensors for number, bound in self._bound.get(id(t), {}).items()}

    def require_known(self, tensors: Iterable[Tensor]) -> None:
        known = self._bound.keys() | self._misfits
        if any(id(t) not in known and t.grad is not None and t.numel() for t in tensors):
            raise CouldNotRun(
                "The script steps parameters that no optimizer held at its first forward pass, so they would go "
                "unchecked. Make every optimizer, with all its groups, before calling the model with gradients on."
            )

    def training(self, found: dict[int, Bound]) -> dict[int, Bound]:
        """A script may unfreeze a parameter at any time, as a GAN does for each optimizer in turn."""
        for number in found.keys() - self._training:
            parameter = found[number].storage.parameter
            if parameter.requires_grad or parameter.grad is not None:
                self._training.add(number)
                if self._is_reference:
                    for name in found[number].golden_names:
                        self._manifest.parameters[name].gradient = "recorded"
        return {number: bound for number, bound in found.items() if number in self._training}

    def copies_in_use(self, bound: Bound) -> list[Tensor]:
        """What the forward pass reads, where that is not what the optimizer steps."""
        shown = self._shown.get(id(bound.storage.parameter))
        copies = (held.values for held in ([shown.weight()] if shown else bound.storage.copies()))
        return [
            v for v in copies if type(v) is Tensor and v.numel() and v.is_floating_point() and v.itemsize > 1
        ]

    def weights_in_use(self) -> Iterator[Tensor]:
        for bound in self.parameters.bound:
            yield from self.copies_in_use(bound) or [bound.storage.weight().values]

    def find_copies(self) -> list[Copy]:
        trained = [self.parameters.bound[number] for number in sorted(self._training)]
        own = [v for bound in trained for v in (bound.storage.weight().values, *self.copies_in_use(bound))]
        return find_copies(self.parameters.bound, trained, own)

    def is_exact(self, bound: Bound) -> bool:
        """Whether the model itself holds this weight in fp32."""
        held = (bound.storage.weight().values, *self.copies_in_use(bound))
        return all(values.dtype == torch.float32 for values in held)

    def unoptimized(self) -> set[str]:
        """The golden's names for the parameters here that no optimizer holds."""
        others = (bound for number, bound in enumerate(self.parameters.bound) if number not in self.numbers)
        return {name for bound in others for name in bound.golden_names}

    def some(self, bound: list[Bound]) -> Parameters:
        some = copy.copy(self.parameters)
        some.bound = bound
        return some

    def load(self, reader: Reader, weights: Snapshot) -> None:
        load_weights(self.model, reader, self.parameters.mapping)
        if self._has_masters:
            entries = reader.manifest.tensors
            overwrite(
                {k: held for k, held in weights.pieces.items() if k in entries and entries[k].has_values},
                reader,
            )

    def updated_dtypes(self) -> set[torch.dtype]:
        held = (self.parameters.bound[number].storage.weight().values for number in self._training)
        return {values.dtype for values in held if values.numel()}


def load_mapping(plan: Plan) -> Mapping | None:
    """The user's, or the one that was found for this rank. A command that resumes may have other ranks."""
    rank, world = place()
    if len(plan.found_mapping) == world:
        return mapping_of(plan.found_mapping[rank])
    if plan.mapping is None:
        return None
    with contextlib.chdir(plan.working_folder):
        found = load_plugin("mappings", plan.mapping)
    found = found() if callable(found) else found
    if not isinstance(found, Mapping):
        raise InputError(
            f"{plan.mapping} gave a {type(found).__name__}. Make it a gradsnap.Mapping, or a function that returns one."
        )
    return found
