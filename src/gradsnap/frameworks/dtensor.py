"""DTensors: which box this rank holds, found without gathering."""

from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate

from gradsnap.errors import InputError
from gradsnap.frameworks.adapter import Box, Framework, Held, Storage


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


class DTensorStorage(Storage):
    def settle(self, gradient: Tensor) -> Tensor:
        return reduced(gradient)

    def locate(self, tensor: Tensor) -> Held:
        if not isinstance(tensor, DTensor):
            return super().locate(tensor)
        values, (offset, shape) = to_local(tensor), self.chunk_of(tensor)
        if shape != tuple(values.shape) and (values.numel() or 0 not in shape):
            raise InputError(
                f"This rank holds {list(values.shape)} of '{self.name}', but its placements {tensor.placements} "
                f"imply {list(shape)}. Give the DTensor its true shape, or use plain tensors and Mapping.shard."
            )
        return Box(values, offset, tuple(tensor.shape))

    def chunk_of(self, tensor: DTensor) -> tuple[tuple[int, ...], tuple[int, ...]]:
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


FRAMEWORK = Framework(storage=lambda parameter: DTensorStorage if isinstance(parameter, DTensor) else None)
