"""Differentiable moves between a whole tensor and its parts."""

from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard


def scatter(whole: Tensor, mesh: DeviceMesh, dim: int) -> Tensor:
    return DTensor.from_local(whole, mesh, [Replicate()]).redistribute(placements=[Shard(dim)]).to_local()


def gather(part: Tensor, mesh: DeviceMesh, dim: int) -> Tensor:
    return DTensor.from_local(part, mesh, [Shard(dim)]).full_tensor()
