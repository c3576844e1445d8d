"""The mapping from a Megatron model's tensor shards and pipeline stage to the same model on one rank."""

import sys
from typing import Any

import torch
from torch import nn

from gradsnap.errors import CouldNotRun
from gradsnap.frameworks.megatron import is_data_parallel
from gradsnap.frameworks.walking import named_modules, named_storages
from gradsnap.golden.manifest import Manifest
from gradsnap.observe.snapshot.mapping import A_MAPPING, Mapping

_HEAD, _EMBEDDING = "output_layer.weight", "embedding.word_embeddings.weight"


def split_config(model: nn.Module) -> Any:
    """Its config, if Megatron has split this model over ranks."""
    config: Any = next((wrapper.config for wrapper in model.modules() if is_data_parallel(wrapper)), None)
    sizes = [getattr(config, f"{axis}_model_parallel_size", 1) for axis in ("tensor", "pipeline", "expert")]
    return config if max(sizes) > 1 else None


def mapping_to_one_rank(model: nn.Module, manifest: Manifest) -> Mapping | None:
    if (config := split_config(model)) is None:
        return None
    if config.num_moe_experts or (config.virtual_pipeline_model_parallel_size or 1) > 1:
        raise CouldNotRun(
            "gradsnap does not know where Megatron puts experts or interleaved stages. Describe this rank's "
            f"parameters with {A_MAPPING}."
        )
    rank = sys.modules["megatron.core.parallel_state"].get_tensor_model_parallel_rank()
    size, mapping = config.tensor_model_parallel_size, Mapping()
    # Each stage numbers its layers from 0.
    layers = {
        f"{name}.": f"{name.rpartition('.')[0]}.{module.layer_number - 1}."  # type: ignore[operator]
        for name, module in named_modules(model)
        if name.rpartition(".")[0].endswith("decoder.layers") and hasattr(module, "layer_number")
    }
    known = {alias: name for name, entry in manifest.parameters.items() for alias in (name, *entry.aliases)}
    for (name, *_), storage in named_storages(model):
        whole = next(
            (new + name.removeprefix(old) for old, new in layers.items() if name.startswith(old)), name
        )
        whole = (
            _EMBEDDING if whole == _HEAD and getattr(storage.parameter, "shared_embedding", False) else whole
        )
        mapping.rename(name, whole)
        shape = manifest.parameter_shape(known[whole]) if whole in known else ()
        for dim in (
            at for at, (own, full) in enumerate(zip(storage.shape(), shape, strict=False)) if own != full
        ):
            mapping.shard(name, dim=dim, rank=rank, size=size)
            if config.gated_linear_unit and ".linear_fc1." in name and not shape[dim] % (2 * size):
                # Each rank holds its share of the gate, and then its share of the other half.
                order = torch.arange(shape[dim]).view(2, size, -1).transpose(0, 1).flatten()
                mapping.permute(name, order=order.tolist(), dim=dim)
    return mapping
