"""What a rank takes of its machine, and so how many launches of its command fit side by side."""

import os
import resource
from typing import NamedTuple

import torch

from gradsnap.launch.capacity import free_memory, usable_cores

_MARGIN = 2  # a probe holds rounded copies, and the machine may have other work
_CUDA_CONTEXT_BYTES = 2**30


class Footprint(NamedTuple):
    host: str
    cores: int
    memory: int  # at its peak, in bytes
    gpu: str | None = None
    gpu_memory: int = 0
    gpu_free: int = 0  # beside this launch


def footprint_on(device: torch.device) -> Footprint:
    host, memory = os.uname().nodename, 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    if device.type != "cuda":
        return Footprint(host, torch.get_num_threads(), memory)
    gpu, used = str(torch.cuda.get_device_properties(device).uuid), torch.cuda.max_memory_reserved(device)
    return Footprint(host, 2, memory, gpu, used + _CUDA_CONTEXT_BYTES, torch.cuda.mem_get_info(device)[0])


def launches_that_fit(ranks: list[Footprint]) -> int:
    """One, unless all the ranks were on this machine."""
    if any(rank.host != os.uname().nodename for rank in ranks):
        return 1
    fits = [
        usable_cores() / sum(rank.cores for rank in ranks),
        free_memory() / (_MARGIN * sum(rank.memory for rank in ranks)),
    ]
    for rank in (rank for rank in ranks if rank.gpu):
        used = sum(other.gpu_memory for other in ranks if other.gpu == rank.gpu)
        fits.append((rank.gpu_free + used) / (_MARGIN * used))
    return max(1, int(min(fits)))
