"""Which of the golden's parameters each tensor that a script clips or steps stands for, and the model's buffers."""

import contextlib
import copy
import dataclasses
from collections.abc import Iterable

import torch
from torch import Tensor

from gradsnap.errors import CouldNotRun, InputError
from gradsnap.frameworks.dtensor import to_local
from gradsnap.frameworks.walking import storage_of
from gradsnap.golden.keys import key_of
from gradsnap.golden.manifest import Manifest
from gradsnap.golden.reader import Reader
from gradsnap.observe.snapshot.buffers import add_buffers, named_buffers
from gradsnap.observe.snapshot.loading import load_buffers, load_weights, overwrite
from gradsnap.observe.snapshot.mapping import Mapping
from gradsnap.observe.snapshot.parameters import Bound, Parameters
from gradsnap.observe.snapshot.pieces import Problem, Snapshot
from gradsnap.plugins import load_plugin
from gradsnap.sources.command.channel import Plan
from gradsnap.sources.command.discovery import Trained
from gradsnap.sources.command.engines.megatron_layout import mapping_to_one_rank, split_config


class Binding:
    """Parameters go by their number in `parameters`, where a master copy has taken its parameter's place."""

    def __init__(self, trained: Trained, manifest: Manifest, plan: Plan) -> None:
        self.model, self._manifest, self._has_masters = trained.model, manifest, bool(trained.masters)
        if not plan.golden and split_config(self.model):
            raise CouldNotRun(
                "Record a Megatron script without tensor, pipeline or expert parallelism, and verify it with them."
            )
        mapping = _load_mapping(plan) if plan.mapping else mapping_to_one_rank(self.model, manifest)
        self.parameters = Parameters(self.model, manifest, mapping)
        self._bound: dict[int, dict[int, Bound]] = {}  # by a tensor's id. A flat one has several
        self._training: set[int] = set()  # those that have been unfrozen at some time
        self._is_truth = not plan.golden
        for number, shown in enumerate(self.parameters.bound):
            own = shown
            if (master := trained.masters.get(id(shown.storage.parameter))) is not None:
                own = self.parameters.bound[number] = dataclasses.replace(
                    shown, storage=storage_of(shown.names[0], master)
                )
            for bound in (shown, own) if id(shown.storage.parameter) in trained.optimized else ():
                self._bound.setdefault(id(bound.storage.parameter), {})[number] = bound
                if bound.storage.parameter.requires_grad:
                    self._training.add(number)
        self.numbers = {number for held in self._bound.values() for number in held}  # that optimizers hold
        self._steady: dict[str, Tensor] = {}

    def of(self, tensors: Iterable[Tensor]) -> dict[int, Bound]:
        return {number: bound for t in tensors for number, bound in self._bound.get(id(t), {}).items()}

    def require_known(self, tensors: Iterable[Tensor]) -> None:
        if any(id(t) not in self._bound and t.grad is not None and t.numel() for t in tensors):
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
                for name in found[number].golden_names if self._is_truth else ():
                    self._manifest.parameters[name].gradient = "recorded"
        return {number: bound for number, bound in found.items() if number in self._training}

    def some(self, bound: list[Bound]) -> Parameters:
        some = copy.copy(self.parameters)
        some.bound = bound
        return some

    def weights(self) -> Snapshot:
        snapshot = Snapshot()
        self.parameters.add_weights(snapshot)
        return snapshot

    def load(self, reader: Reader, weights: Snapshot) -> None:
        if self._manifest.sketched:  # it has no weights to give
            load_buffers(self.model, reader)
        else:
            load_weights(self.model, reader, self.parameters.mapping)
            overwrite(weights.pieces if self._has_masters else {}, reader)

    def updated_dtypes(self) -> set[torch.dtype]:
        held = (self.parameters.bound[number].storage.weight().values for number in self._training)
        return {values.dtype for values in held if values.numel()}

    def note_steady_buffers(self) -> None:
        """Those that the reference's steps leave alone."""
        for name, values in named_buffers(self.model).items():
            if name in self._manifest.buffers and key_of("new_buffer", name) not in self._manifest.tensors:
                self._steady[name] = to_local(values).clone()

    def new_buffers(self, step: int) -> Snapshot:
        snapshot, own = Snapshot(), named_buffers(self.model)
        for name in self._manifest.buffers:
            entry = self._manifest.tensors.get(key := key_of("new_buffer", name, step))
            if name not in own or (entry and list(own[name].shape) != entry.shape):
                snapshot.not_given.add(key)
            elif name not in self._steady:
                add_buffers(snapshot, {name: own[name]}, "new_buffer", step)
            elif not torch.equal(to_local(own[name]), self._steady[name]):
                snapshot.problems[key] = Problem(
                    "extra", "it changed, though the reference's steps leave it alone"
                )
        return snapshot


def _load_mapping(plan: Plan) -> Mapping:
    assert plan.mapping is not None
    with contextlib.chdir(plan.working_folder):
        found = load_plugin("mappings", plan.mapping)
    found = found() if callable(found) else found
    if not isinstance(found, Mapping):
        raise InputError(
            f"{plan.mapping} gave a {type(found).__name__}. Make it a gradsnap.Mapping, or a function that returns one."
        )
    return found
