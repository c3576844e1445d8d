"""The mapping from a Megatron model's shards, stages and experts to the same model on one rank.

It is read from `sharded_state_dict`, in which each module says for checkpoints where its tensors lie.
"""

import contextlib
import functools
import re
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from gradsnap.frameworks.walking import Assembly, join, named_modules, unwrap
from gradsnap.golden.manifest import Manifest
from gradsnap.observe.snapshot.mapping import Mapping, renames
from gradsnap.observe.snapshot.parameters import canonical_names

_NUMBER = re.compile(r"(?<=\.)\d+(?=\.)")
# Grouped experts are numbered as weight0, weight1 and so on.
_LAYER_OR_EXPERT = re.compile(rf"{_NUMBER.pattern}|(?:(?<=weight)|(?<=bias))\d+$")
_NO_CHANCE = -1e4  # as a logit, in any dtype


def split_models(model: nn.Module) -> list[tuple[str, Any]]:
    """The outermost modules that Megatron has split over ranks, with their names."""
    found: list[tuple[str, Any]] = []
    inside: set[int] = set()
    for name, module in named_modules(model):
        if id(module) not in inside and unwrap(module) is module and hasattr(module, "sharded_state_dict"):
            config, axes = getattr(module, "config", None), ("tensor", "pipeline", "expert")
            sizes = [getattr(config, f"{axis}_model_parallel_size", 1) for axis in axes]
            if max(*sizes, getattr(config, "expert_tensor_parallel_size", None) or 1) > 1:
                found.append((name, module))
                inside.update(map(id, module.modules()))
    return found


def mapping_to_one_rank(model: Assembly, golden: Manifest) -> tuple[Mapping, list[str]] | None:
    """Also masks the logits of a vocabulary that is padded further than the golden's, and says so."""
    if not (models := split_models(model)):
        return None
    mapping, names, masked = Mapping(), dict[str, str](), list[str]()
    known = canonical_names(golden, mapping)
    for prefix, module in models:
        for local, parameter, shards in _described(module):
            name, whole = join(prefix, local), _whole_name(local, shards[0])
            # A rank's virtual stages are numbered, and the last stage has its own copy of a tied embedding.
            tried = (join(prefix, whole), whole, join(prefix, shards[0].key), shards[0].key)
            names[name] = next((each for each in tried if each in known), whole)
            if names[name] not in known or not 0 < parameter.ndim == len(shards[0].local_shape):
                continue
            shape = golden.parameter_shape(known[names[name]])
            if _add_cut(mapping, name, parameter, shards, shape):
                masked += _mask_padding(module, shards[0], shape[0])
    for rule in renames(names):
        mapping.rename(*rule)
    return mapping, masked


def _described(module: Any) -> Iterator[tuple[str, Tensor, list[Any]]]:
    """Each parameter with its ShardedTensors. A fused one has several, which lie end to end in it."""
    state = sys.modules["megatron.core.parallel_state"]
    group = state.get_data_parallel_group(with_context_parallel=True)
    with _before_fsdp(module):
        described = module.sharded_state_dict(metadata={"non_homogeneous_layers": True, "dp_cp_group": group})
    for name, parameter in module.named_parameters():  # Megatron-FSDP shows its DTensors for a state dict
        if (entry := described.get(name)) is not None:
            built = entry.build() if hasattr(entry, "build") else entry
            yield name, parameter, built if isinstance(built, list) else [built]


@contextlib.contextmanager
def _before_fsdp(model: nn.Module) -> Iterator[None]:
    """Megatron-FSDP's DTensors do not know of fused parts, so show the tensor-parallel shards behind them."""
    slots = [(m._parameters, name, p) for m in model.modules() for name, p in m._parameters.items()]
    slots = [(held, name, p) for held, name, p in slots if hasattr(p, "orig_param")]
    for held, name, parameter in slots:
        held[name] = nn.Parameter(torch.empty(parameter.orig_param.shape, device="meta"))  # type: ignore[union-attr]
    try:
        yield
    finally:
        for held, name, parameter in slots:
            held[name] = parameter


def _whole_name(local: str, shard: Any) -> str:
    """A layer's number in the whole model is in the key, and an expert's is an offset on an axis of its own."""
    numbers = iter([*_NUMBER.findall(shard.key), *shard.global_offset[: shard.prepend_axis_num]])
    return _LAYER_OR_EXPERT.sub(lambda own: str(next(numbers, own[0])), local)


def _add_cut(
    mapping: Mapping, name: str, parameter: Tensor, shards: list[Any], golden: tuple[int, ...]
) -> bool:
    """Returns whether it is a vocabulary with more padding than the golden's."""
    first, skipped = shards[0], shards[0].prepend_axis_num
    dims = [
        dim for dim, length in enumerate(first.local_shape) if length != first.global_shape[skipped + dim]
    ]
    dim = dims[0] if dims else 0
    starts, total, own = dict[str, int](), 0, list[int]()
    for shard in shards:
        if shard.key not in starts:
            starts[shard.key], total = total, total + shard.global_shape[skipped + dim]
        start = starts[shard.key] + shard.global_offset[skipped + dim]
        own += range(start, start + shard.local_shape[dim])
    rank = first.global_offset[skipped + dim] // first.local_shape[dim]
    if len(shards) > 1 and len(own) < total:
        others, at = sorted(set(range(total)) - set(own)), rank * len(own)
        mapping.permute(name, order=[*others[:at], *own, *others[at:]], dim=dim)
    if parameter.shape[dim] != total:  # a DTensor has the whole shape
        mapping.shard(name, dim=dim, rank=rank, size=total // len(own))
    if is_padded := bool(first.allow_shape_mismatch and total > golden[dim]):
        mapping.pad(name, dim=dim)
    return is_padded


def _mask_padding(model: Any, vocabulary: Any, length: int) -> list[str]:
    """Megatron lets its padding into the softmax, so the loss would depend on how many ranks share the vocabulary."""
    head, total = getattr(model, "output_layer", None), vocabulary.global_shape[0]
    if head is not None:
        head.register_forward_hook(functools.partial(_mask, vocabulary.global_offset[0], total, length))
    return [
        f"the {total - length} tokens by which Megatron pads the vocabulary beyond the golden's, whose logits were "
        "masked. Give both commands one padded size"
    ]


def _mask(offset: int, total: int, length: int, head: nn.Module, args: Any, output: Any) -> Any:
    logits, *rest = output
    first = 0 if logits.shape[-1] == total else offset  # they may have been gathered
    tokens = torch.arange(first, first + logits.shape[-1], device=logits.device)
    return logits.masked_fill(tokens >= length, _NO_CHANCE), *rest
