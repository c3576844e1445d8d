"""Which box of a distributed tensor this rank holds, found without gathering it."""

from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate

from gradsnap.errors import InputError
from gradsnap.snapshot.pieces import Piece


def to_local(tensor: Tensor) -> Tensor:
    """The storage itself, so that writing to it changes `tensor`."""
    return (tensor._local_tensor if isinstance(tensor, DTensor) else tensor).detach()


def reduced(tensor: Tensor) -> Tensor:
    """Carry out a DTensor's pending sum, on a copy. Collective over its mesh."""
    if isinstance(tensor, DTensor) and any(placement.is_partial() for placement in tensor.placements):
        placements = [Replicate() if placement.is_partial() else placement for placement in tensor.placements]
        tensor = DTensor.from_local(
            tensor.redistribute(placements=placements).to_local().detach().clone(),
            tensor.device_mesh,
            placements,
            shape=tensor.shape,
            stride=tensor.stride(),
        )
    return tensor


def is_megatron_fsdp(parameter: Tensor) -> bool:
    return hasattr(parameter, "megatron_fsdp_dist_index")


def local_piece(name: str, tensor: Tensor, parameter: Tensor | None = None) -> Piece:
    """This rank's part of `tensor`, which is `parameter`'s gradient or a tensor in its own right."""
    values = to_local(tensor)
    if values.is_sparse:
        values = values.to_dense()
    if not isinstance(tensor, DTensor):
        return Piece(values, (0,) * values.ndim)
    owner = tensor if parameter is None else parameter
    offset, shape = _megatron_chunk_of(owner) if is_megatron_fsdp(owner) else _chunk_of(tensor)
    if shape != tuple(values.shape) and (values.numel() or 0 not in shape):
        raise InputError(
            f"This rank holds {list(values.shape)} of '{name}', but its placements {tensor.placements} "
            f"imply {list(shape)}. Give the DTensor its true shape, or use plain tensors and Mapping.shard."
        )
    return Piece(values, offset)


def _chunk_of(tensor: DTensor) -> tuple[tuple[int, ...], tuple[int, ...]]:
    mesh, offset, shape = tensor.device_mesh, [0] * tensor.ndim, list(tensor.shape)
    coordinate = mesh.get_coordinate()
    if coordinate is None:
        return tuple(offset), (0,) * tensor.ndim
    sharded = [
        (axis, placement) for axis, placement in enumerate(tensor.placements) if hasattr(placement, "dim")
    ]
    # A strided shard is FSDP cutting what tensor parallelism has already cut, so it applies last.
    for axis, placement in sorted(sharded, key=lambda item: hasattr(item[1], "split_factor")):
        dim = placement.dim
        chunk = -(-shape[dim] // mesh.size(axis))
        start = min(coordinate[axis] * chunk, shape[dim])
        offset[dim] += start
        shape[dim] = min(chunk, shape[dim] - start)
    return tuple(offset), tuple(shape)


def _megatron_chunk_of(parameter: Any) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Megatron-FSDP's shards follow a flat buffer, not torch.chunk. It notes their place for checkpoints."""
    if not any(hasattr(placement, "dim") for placement in parameter.placements):
        return (0,) * parameter.ndim, tuple(parameter.shape)
    buffers = parameter._megatron_fsdp_model.param_and_grad_buffer
    main_weight = buffers.dist_main_weight[buffers.param_to_name[parameter.orig_param]]
    (chunk,) = main_weight._local_tensor.__create_chunk_list__()
    return tuple(chunk.offsets), tuple(chunk.sizes)
