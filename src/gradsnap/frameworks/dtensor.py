"""DTensors: which box this rank holds, found without gathering."""

from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate

from gradsnap.errors import CouldNotRun, InputError
from gradsnap.frameworks.adapter import Box, Framework, Held, Interleaved, Storage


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
        box = Box(values, offset, tuple(tensor.shape))
        # Of the cuts along one dimension, the last is strided only if the tensor is fused from several.
        last = {
            p.dim % tensor.ndim: (axis, p) for axis, p in enumerate(tensor.placements) if hasattr(p, "dim")
        }
        for dim, (axis, placement) in last.items():
            if (fused := getattr(placement, "split_factor", 1)) > 1 and values.numel():
                return self._interleave(box, dim, fused, tensor.device_mesh.size(axis))
        return box

    def _interleave(self, box: Box, dim: int, fused: int, ranks: int) -> Interleaved:
        """Each rank holds its share of each of the `fused` tensors, as of an expert's gate and up projections."""
        share, rest = divmod(box.shape[dim], fused * ranks)
        if rest:
            raise CouldNotRun(
                f"'{self.name}' is {fused} fused tensors, which {ranks} ranks do not split evenly. "
                f"Choose a size that divides {box.shape[dim] // fused}."
            )
        parts, at, stop = [], box.offset[dim], box.offset[dim] + box.values.shape[dim]
        while at < stop:
            rank, part = divmod(at // share, fused)
            start, length = (part * ranks + rank) * share + at % share, min(share - at % share, stop - at)
            parts.append((length, (*box.offset[:dim], start, *box.offset[dim + 1 :])))
            at += length
        return Interleaved(box.values, dim, parts, box.shape)

    def chunk_of(self, tensor: DTensor) -> tuple[tuple[int, ...], tuple[int, ...]]:
        mesh, offset, shape = tensor.device_mesh, [0] * tensor.ndim, list(tensor.shape)
        coordinate = mesh.get_coordinate()
        if coordinate is None:
            return tuple(offset), (0,) * tensor.ndim
        sharded = [
            (axis, placement) for axis, placement in enumerate(tensor.placements) if hasattr(placement, "dim")
        ]
        # A strided shard is FSDP cutting what tensor parallelism has already cut, so it applies last.
        last = {placement.dim: axis for axis, placement in sharded}
        outer = {axis for axis, cut in sharded if hasattr(cut, "split_factor") and last[cut.dim] != axis}
        for axis, placement in sorted(sharded, key=lambda item: item[0] in outer):
            dim = placement.dim
            chunk = -(-shape[dim] // mesh.size(axis))
            start = min(coordinate[axis] * chunk, shape[dim])
            offset[dim] += start
            shape[dim] = min(chunk, shape[dim] - start)
        return tuple(offset), tuple(shape)


FRAMEWORK = Framework(storage=lambda parameter: DTensorStorage if isinstance(parameter, DTensor) else None)
