"""`fsdp1`: FullyShardedDataParallel around each block, then around the rest."""

from typing import Any

import torch
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision
from torch.distributed.fsdp.wrap import CustomPolicy

from gradsnap.errors import CouldNotRun
from gradsnap.observe.structure import separable_blocks
from gradsnap.sources.builtin.checkpoints import (
    Checkpointer,
    Entries,
    Training,
    keyed_parameters,
    saved_settings,
    state_key,
    states_by_parameter,
)
from gradsnap.sources.builtin.context import Context
from gradsnap.sources.builtin.own_optimizer import refuse_muon
from gradsnap.sources.builtin.step import Loop


def features(device: str) -> dict[str, str | None]:
    return {"fsdp1": None}


class _FlatCheckpointer(Checkpointer):
    """torch turns FSDP1's flat ranges into a sharded tensor for each parameter, and back."""

    _model: Any
    _optimizer: Any

    def tensors_to_save(self, training: Training) -> Entries:
        self._model, self._optimizer = get_state_dict(training.model, training.optimizer)
        bound = zip(training.parameters.bound, keyed_parameters(training), strict=True)
        self._keys = {name: key for found, (key, _) in bound for name in found.names}
        entries = {self._key(name): values for name, values in self._model.items()}
        for name, state in self._optimizer["state"].items():
            entries |= {
                state_key(self._keys[name], kind): v for kind, v in state.items() if torch.is_tensor(v)
            }
        return entries

    def _key(self, name: str) -> str:
        return f"weight/{self._keys[name]}" if name in self._keys else f"buffer/{name}"

    def tensors_to_load(self, training: Training, stored: Entries) -> Entries:
        # torch makes room for the state with a dummy step, whose count the checkpoint then replaces.
        return {key: values for key, values in self.tensors_to_save(training).items() if key in stored}

    def install(self, training: Training, entries: Entries) -> None:
        weights = {name: entries.get(self._key(name), values) for name, values in self._model.items()}
        states = states_by_parameter(entries)
        saved = {
            name: states[self._keys[name]] for name in self._optimizer["state"] if self._keys[name] in states
        }
        for group in self._optimizer["param_groups"]:
            group.update(saved_settings(entries, self._keys[group["params"][0]]))
        set_state_dict(
            training.model, training.optimizer, model_state_dict=weights,
            optim_state_dict=self._optimizer | {"state": saved}, options=StateDictOptions(strict=False),
        )  # fmt: skip


def fsdp1(model: nn.Module, context: Context) -> nn.Module:
    """Takes a model with its weights, so that comparing them afterwards proves where each shard lies."""
    if context.precision.name == "fp8":
        raise CouldNotRun("fsdp1 does not run in fp8 here. Use fsdp2.")
    if len({parameter.dtype for parameter in model.parameters()}) > 1:
        raise CouldNotRun(
            f"FSDP1 joins a block's parameters in one tensor, and in {context.precision.name} this model keeps some "
            "in fp32, as an adapter's are. Use a mixed dtype, or fsdp2."
        )
    loop = context.shared(Loop)
    loop.checkpointer = _FlatCheckpointer()
    if loop.builds_muon:
        raise refuse_muon("FSDP1 flattens them")
    if context.reader.manifest.optimizer:
        # Now, while matrices can still be told from vectors.
        loop.optimizer = loop.build_optimizer(model)
    policy, blocks = None, set(separable_blocks(model))
    if context.precision.mixed:
        policy = MixedPrecision(param_dtype=context.compute_dtype, reduce_dtype=torch.float32)
        context.needs.autocast = False
    return FullyShardedDataParallel(
        model,
        process_group=context.mesh("dp").get_group(),
        auto_wrap_policy=CustomPolicy(lambda module: module in blocks),
        mixed_precision=policy,
        device_id=context.device,
        use_orig_params=True,
    )
