"""Save a replay's state with torch.distributed.checkpoint, and load it under any layout that it can reshard to.

Keys are the golden's names, so that wrappers, pipeline stages and ties do not change them.
"""

import contextlib
import math
import pickle
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
import xxhash
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from gradsnap.errors import CouldNotRun
from gradsnap.frameworks.adapter import Box, Interleaved
from gradsnap.frameworks.dtensor import to_local
from gradsnap.frameworks.registry import FRAMEWORKS
from gradsnap.frameworks.walking import named_modules
from gradsnap.launch import collective
from gradsnap.observe.snapshot.buffers import named_buffers
from gradsnap.observe.snapshot.parameters import Bound, Parameters

Entries = dict[str, Any]
_PROGRESS = "progress"
_OPTIMIZER = "optimizer"  # what it keeps for no one parameter


@dataclass
class Training:
    model: nn.Module
    parameters: Parameters
    optimizer: torch.optim.Optimizer


class Checkpointer:
    """A strategy whose library has its own way puts a subclass in the `Loop`. Both methods are collective."""

    format = "torch.distributed.checkpoint"  # only one of the same format can load what this saves

    @torch.no_grad()
    def save(self, training: Training, folder: Path, progress: dict[str, Any], asynchronous: bool) -> None:
        entries = collective.fail_together(lambda: _describe(training)) | {_PROGRESS: pickle.dumps(progress)}
        entries |= self.tensors_to_save(training)
        with _refusals():
            if not asynchronous:
                dcp.save(entries, checkpoint_id=folder)
                return
            try:
                writing: Any = dcp.async_save(entries, checkpoint_id=folder)
            except (
                RuntimeError
            ) as error:  # as for FSDP1's sharded tensors, and views of Megatron-FSDP's buffer
                raise CouldNotRun(
                    f"torch's async_save cannot copy this layout's tensors ({str(error)[:70]}). Drop --async-save."
                ) from None
            # Training would go on now, so nothing that it changes may reach the files.
            for values in entries.values():
                if isinstance(values, Tensor) and values.is_floating_point():
                    to_local(values).fill_(math.nan)
            writing.result()

    @torch.no_grad()
    def load(self, training: Training, folder: Path) -> dict[str, Any]:
        """Returns the `progress` that was saved."""
        stored = dcp.FileSystemReader(folder).read_metadata().state_dict_metadata
        for module in training.model.modules():
            for framework in FRAMEWORKS:
                framework.before_loading(module)
        collective.fail_together(lambda: _require_loadable(training, stored))
        entries: Entries = dict.fromkeys((key for key in stored if not hasattr(stored[key], "size")), b"")
        entries |= self.tensors_to_load(training, stored)
        with _refusals():
            dcp.load(entries, checkpoint_id=folder)
        self.install(training, entries)
        for name, module in _modules_with_extra_state(training.model):
            if f"extra/{name}" in entries:
                module.set_extra_state(pickle.loads(entries[f"extra/{name}"]))
        for module in training.model.modules():
            for framework in FRAMEWORKS:
                framework.after_loading(module)
        return pickle.loads(entries[_PROGRESS])

    def tensors_to_save(self, training: Training) -> Entries:
        """The weights, the buffers and the optimizer's tensors, as the library is to be given them."""

        def find() -> Entries:
            entries = _model_tensors(training)
            for key, parameter in keyed_parameters(training):
                for name, value in training.optimizer.state.get(parameter, {}).items():
                    if isinstance(value, Tensor):
                        _require_placed(key, name, value.shape, parameter, isinstance(value, DTensor))
                        entries[state_key(key, name)] = value
            return entries

        return collective.fail_together(find)

    def tensors_to_load(self, training: Training, stored: Entries) -> Entries:
        """The same, with room for the optimizer's state. No dummy step makes it: that would count as one."""
        entries = {key: values for key, values in _model_tensors(training).items() if key in stored}
        owners = dict(keyed_parameters(training))
        for key, entry in stored.items():
            owner, name = parse_state_key(key)
            if owner in owners and hasattr(entry, "size"):
                parameter, dtype = owners[owner], entry.properties.dtype
                if entry.size == parameter.shape and name != "step":
                    entries[key] = torch.zeros_like(parameter.detach(), dtype=dtype)
                else:
                    entries[key] = torch.zeros(entry.size, dtype=dtype, device="cpu")
        return entries

    def install(self, training: Training, entries: Entries) -> None:
        """Hand what was read to the model and the optimizer."""
        keys = {id(parameter): key for key, parameter in keyed_parameters(training)}
        states, seen = states_by_parameter(entries), set()
        for key, parameter in keyed_parameters(training):
            if key in seen:  # a tie that this layout has undone
                parameter.copy_(entries[f"weight/{key}"])
            seen.add(key)
        packed = training.optimizer.state_dict() | pickle.loads(entries[_OPTIMIZER])
        for group, numbered in zip(training.optimizer.param_groups, packed["param_groups"], strict=True):
            for parameter, number in zip(group["params"], numbered["params"], strict=True):
                key = keys.get(id(parameter), "")
                if key in states:
                    packed["state"][number] = states.pop(key)
                numbered.update(saved_settings(entries, key))
        training.optimizer.load_state_dict(packed)


def state_key(parameter: str, name: str) -> str:
    return f"state/{parameter}/{name}"


def parse_state_key(key: str) -> tuple[str | None, str]:
    owner, _, name = key.removeprefix("state/").rpartition("/")
    return (owner if key.startswith("state/") else None), name


def states_by_parameter(entries: Entries) -> dict[str, dict[str, Any]]:
    states: dict[str, dict[str, Any]] = {}
    for key, value in entries.items():
        owner, name = parse_state_key(key)
        if owner is not None:
            states.setdefault(owner, {})[name] = pickle.loads(value) if isinstance(value, bytes) else value
    return states


def saved_settings(entries: Entries, parameter: str) -> dict[str, Any]:
    return pickle.loads(entries[f"group/{parameter}"]) if f"group/{parameter}" in entries else {}


def keyed_parameters(training: Training) -> list[tuple[str, Any]]:
    return [
        (_key(training.parameters, bound), bound.storage.parameter) for bound in training.parameters.bound
    ]


def _key(parameters: Parameters, bound: Bound) -> str:
    """A parameter that is not simply the golden's also names its arrangement, which the library cannot see.

    It would take plain shards for replicas, and keep one of them.
    """
    name, held = "+".join(bound.golden_names), bound.storage.weight()
    arrangement: list[Any] = [] if is_whole(parameters, bound) else _arrangement(parameters, bound)
    if isinstance(held, Interleaved):
        arrangement += [bound.storage.parameter.placements, bound.storage.parameter.device_mesh.shape]
    return f"{name}@{xxhash.xxh3_64_hexdigest(repr(arrangement).encode())}" if arrangement else name


def _arrangement(parameters: Parameters, bound: Bound) -> list[Any]:
    shape = bound.storage.shape()
    (placed,) = parameters.place(bound, Box(torch.empty(shape, device="meta"), (0,) * len(shape), shape))
    views = ((name, piece.offset, piece.values) for name, piece in placed.pieces)
    return [shape, *((name, at, tuple(v.shape), v.is_contiguous()) for name, at, v in views)]


def is_whole(parameters: Parameters, bound: Bound) -> bool:
    """Whether the parameter is one of the golden's: not fused, padded, rearranged or a plain shard."""
    name = bound.golden_names[0]
    shape = parameters.manifest.parameter_shape(name)
    return _arrangement(parameters, bound) == [shape, (name, (0,) * len(shape), shape, True)]


def _model_tensors(training: Training) -> Entries:
    weights = {f"weight/{key}": parameter.detach() for key, parameter in reversed(keyed_parameters(training))}
    return weights | {f"buffer/{name}": b for name, b in named_buffers(training.model, True).items()}


def _describe(training: Training) -> dict[str, bytes]:
    """All that is no tensor. Settings go by parameter, since each pipeline stage has its own groups."""
    groups = {id(p): group for group in training.optimizer.param_groups for p in group["params"]}
    found: Entries = {
        f"extra/{name}": module.get_extra_state()
        for name, module in _modules_with_extra_state(training.model)
    }
    packed = training.optimizer.state_dict()
    shared = {name: value for name, value in packed["state"].items() if isinstance(name, str)}
    found[_OPTIMIZER] = {name: value for name, value in packed.items() if name != "param_groups"} | {
        "state": shared
    }
    own = {id(bound.storage.parameter) for bound in training.parameters.bound}
    if any(isinstance(p, Tensor) and p.numel() and id(p) not in own for p in training.optimizer.state):
        raise CouldNotRun(
            "The optimizer steps tensors that are not the model's parameters, so gradsnap cannot save it. "
            "Check your own saving and loading, as a command."
        )
    for key, parameter in keyed_parameters(training):
        if (group := groups.get(id(parameter))) is not None:
            found[f"group/{key}"] = {k: v for k, v in group.items() if k not in ("params", "param_names")}
        state = training.optimizer.state.get(parameter, {})
        found |= {state_key(key, name): v for name, v in state.items() if not isinstance(v, Tensor)}
    return {key: pickle.dumps(value) for key, value in found.items()}


def _modules_with_extra_state(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """Transformer Engine keeps its FP8 scales there. Their size changes, so they cannot be loaded as a tensor."""
    for name, module in named_modules(model):
        if type(module).get_extra_state is not nn.Module.get_extra_state:
            yield name, module


def _require_placed(
    key: str, name: str, shape: torch.Size, parameter: Tensor, is_sharded: bool = True
) -> None:
    if isinstance(parameter, DTensor) and shape and not (is_sharded and shape == parameter.shape):
        raise CouldNotRun(
            f"The optimizer's '{name}' for {key} is not sharded as the parameter is, so gradsnap cannot reshard "
            "it. Resume under single or ddp, or check your own command."
        )


def _require_loadable(training: Training, stored: Entries) -> None:
    owners = dict(keyed_parameters(training))
    for key, entry in stored.items():
        owner, name = parse_state_key(key)
        if owner in owners and hasattr(entry, "size"):
            _require_placed(owner, name, entry.size, owners[owner])
    for key in owners:
        if f"weight/{key}" not in stored:
            raise CouldNotRun(
                f"torch.distributed.checkpoint cannot reshard {key.partition('@')[0]}: the two layouts cut it "
                "differently, and one holds it as a plain shard or as fused ones. Keep the sizes of tp, sp and ep."
            )


@contextlib.contextmanager
def _refusals() -> Iterator[None]:
    try:
        yield
    except dcp.CheckpointException as error:  # a BaseException, which would end the rank
        first, _ = next(iter(error.failures.values()))
        raise CouldNotRun(f"torch.distributed.checkpoint failed: {first!r}\n{error}") from None
