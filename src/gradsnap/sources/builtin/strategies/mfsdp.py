"""`mfsdp`: Megatron-FSDP, from its own package or from megatron-core."""

import contextlib
import importlib
import importlib.util
from typing import Any

import torch
from packaging.version import Version
from torch import nn
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_flatten, tree_unflatten

from gradsnap.environment import missing_for_gpu
from gradsnap.errors import CouldNotRun, Unavailable
from gradsnap.launch import collective
from gradsnap.observe.structure import find_blocks
from gradsnap.sources.builtin.checkpoints import (
    Checkpointer,
    Entries,
    Training,
    keyed_parameters,
    parse_state_key,
)
from gradsnap.sources.builtin.context import Context
from gradsnap.sources.builtin.matrix import RunSpec
from gradsnap.sources.builtin.own_optimizer import refuse_muon
from gradsnap.sources.builtin.step import Loop

# The package, and then the copy that megatron-core carries.
_HOMES = {"megatron_fsdp": "megatron_fsdp", "megatron": "megatron.core.distributed.fsdp.src.megatron_fsdp"}
_AVERAGING_FIXED = Version("0.7.0rc1")  # in megatron-core 0.20.1
_LAST_KNOWN_TO_SPOIL_DICTS = Version("0.8.0")  # in megatron-core 0.21.0


def import_megatron_fsdp() -> Any:
    advice = "Install it with: pip install --upgrade megatron-fsdp"
    name = next((name for top, name in _HOMES.items() if importlib.util.find_spec(top)), "megatron_fsdp")
    try:
        module = importlib.import_module(name)
    except Exception as error:  # it imports Transformer Engine, which may be half installed
        raise Unavailable(
            f"megatron-fsdp cannot be imported ({type(error).__name__}: {error}). {advice}"
        ) from None
    if not hasattr(module, "MixedPrecisionPolicy"):
        raise Unavailable(f"{name} is too old, for it has no MixedPrecisionPolicy. {advice}")
    return module


def features(device: str) -> dict[str, str | None]:
    return {"mfsdp": missing_for_gpu(device, import_megatron_fsdp)}


class _ListedOutput:
    """Forward hooks that show Megatron-FSDP a model's output as a list, and give the caller the original.

    It finds the start of the backward pass through a tensor, tuple or list. With a dict it starts
    late, and spoils gradients: tools/megatron_fsdp_faults.py shows how.
    """

    def flatten(self, module: nn.Module, inputs: Any, output: Any) -> list[Any]:
        leaves, self._structure = tree_flatten(output)
        return leaves

    def restore(self, module: nn.Module, inputs: Any, leaves: list[Any]) -> Any:
        return tree_unflatten(leaves, self._structure)


class _UnevenCheckpointer(Checkpointer):
    """Its checkpoints are torch's, once it has noted on each DTensor where the uneven shard lies."""

    def __init__(self, megatron_fsdp: Any) -> None:
        uneven = importlib.import_module(f"{megatron_fsdp.__name__}.uneven_dtensor")
        self._note_places = uneven.preprocess_state_dict_for_uneven_dtensor

    def tensors_to_save(self, training: Training) -> Entries:
        entries, owners = super().tensors_to_save(training), dict(keyed_parameters(training))
        # A rank with nothing of a parameter has no state for it, and noting the places is collective.
        sharded = [key for key, values in entries.items() if isinstance(values, DTensor)]
        for key in sorted(set().union(*collective.gather(sharded)) - set(entries)):
            entries[key] = torch.zeros_like(owners[parse_state_key(key)[0] or ""].detach())
        return self._note_places(entries)

    def tensors_to_load(self, training: Training, stored: Entries) -> Entries:
        return self._note_places(super().tensors_to_load(training, stored))


def known_faults(version: str) -> dict[str, str]:
    """This release's faults, each with its note. tools/megatron_fsdp_faults.py shows them."""
    name, faults = f"megatron-fsdp {version}", {}
    if Version(version) < _AVERAGING_FIXED:
        fixed = "or use the copy in megatron-core 0.20.1 or later"
        faults["hybrid_optim"] = (
            f"{name} does not average gradients under hybrid_optim. Try --mfsdp-sharding hybrid, {fixed}."
        )
        faults["one_rank"] = (
            f"With replicas of one rank each, {name} leaves the averaging of gradients that are not bf16 to "
            f"torch, which drops the factor in 2.11. Shard each replica over 2 ranks or more, {fixed}."
        )
    advice = (
        "If this run passes with --mfsdp-output list, that is the cause: have your model return a tuple, as "
        "return_dict=False does."
    )
    spoils = "can spoil the gradients of a model that returns a dict"
    if Version(version).release <= _LAST_KNOWN_TO_SPOIL_DICTS.release:
        faults["dict"] = f"{name} {spoils}. {advice}"
    else:
        faults["maybe_dict"] = (
            f"Up to {_LAST_KNOWN_TO_SPOIL_DICTS} megatron-fsdp {spoils}, and {version} may too. {advice}"
        )
    return faults


def failure_notes(version: str, run: RunSpec, replicas: int) -> list[str]:
    """The faults that could explain a failure of this run."""
    returns_dict = run.mfsdp_output != "list" and run.nproc > 1
    met = {
        "hybrid_optim": run.mfsdp_sharding == "hybrid_optim",
        "one_rank": replicas == run.nproc > 1,
        "dict": returns_dict,
        "maybe_dict": returns_dict,
    }
    return [note for fault, note in known_faults(version).items() if met[fault]]


def mfsdp(model: nn.Module, context: Context) -> nn.Module:
    """Takes a model with its weights, so that comparing them afterwards proves where each shard lies."""
    if context.device.type != "cuda":
        raise Unavailable("Megatron-FSDP needs a CUDA GPU. Run this on one, or use fsdp2.")
    if any(context.sizes[axis] > 1 for axis in ("tp", "pp", "ep")):
        raise CouldNotRun("mfsdp joins only with ddp and cp here. Use fsdp2 with tp, sp, pp and ep.")
    if context.shared(Loop).builds_muon:
        raise refuse_muon("Megatron-FSDP's shards are uneven")
    megatron_fsdp = import_megatron_fsdp()
    if context.run.resume_after:
        context.shared(Loop).checkpointer = _UnevenCheckpointer(megatron_fsdp)
    sharding = context.run.mfsdp_sharding or "optim_grads_params"
    hybrid = sharding.startswith("hybrid") or context.sizes["dp_replicate"] > 1
    options: dict[str, Any] = {"device_mesh": context.mesh("fsdp", "tp")}
    if hybrid:
        options = {
            "device_mesh": context.mesh("dp_replicate", "fsdp", "tp"),
            "dp_outer_dim": "dp_replicate",
            "hybrid_fsdp_group": context.mesh("dp").get_group(),
            "outer_dp_sharding_strategy": "optim" if sharding == "hybrid_optim" else "no_shard",
        }
    mixed = context.precision.mixed
    if mixed:
        context.needs.autocast = False
        for parameter in model.parameters():
            parameter.data = parameter.data.to(context.compute_dtype)
    listed = _ListedOutput() if context.run.mfsdp_output == "list" else None
    if listed:
        model.register_forward_hook(listed.flatten)
    wrapped = megatron_fsdp.fully_shard_model(
        module=model,
        dp_shard_dim="fsdp",
        tp_dim="tp",
        fsdp_unit_modules=list({type(block) for block in find_blocks(model)[1]}),
        zero_dp_strategy="optim_grads_params" if sharding.startswith("hybrid") else sharding,
        mixed_precision_policy=megatron_fsdp.MixedPrecisionPolicy(
            main_params_dtype=context.weight_dtype, main_grads_dtype=torch.float32 if mixed else None
        ),
        device=context.device,
        sync_model_each_microbatch=False,
        preproc_state_dict_for_dcp_ckpt=False,
        **options,
    )
    if listed:
        wrapped.register_forward_hook(listed.restore)
        context.notes.append(
            f"Megatron-FSDP {megatron_fsdp.__version__} saw the model's output as a list. This run says nothing "
            "of a script that gives it a dict."
        )
    context.failure_notes += failure_notes(
        megatron_fsdp.__version__, context.run, context.sizes["dp_replicate"]
    )
    context.shared(Loop).around_microbatch = lambda last: wrapped.sync() if last else contextlib.nullcontext()
    # Not fully_shard_optimizer: it takes a dummy step, which advances Adam's counter and decays the weights.
    context.hooks.before_step.append(wrapped.zero_grad_buffer)
    context.hooks.after_optimizer.append(wrapped.install_optimized_model_weights)
    if mixed:
        # The main weights began as copies of the rounded ones.
        context.shared(Loop).before_training.append(lambda: context.load_weights(wrapped))
    return wrapped
