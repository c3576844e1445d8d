"""Random numbers that are a function of a seed and their position, so that any slice can be made by itself.

All is integer arithmetic that cannot overflow, then single IEEE operations: the bits are the same on every
device and in every release of torch. Goldens depend on them, so they must never change.
"""

import functools
import warnings
from collections.abc import Callable

import torch
import xxhash
from torch import Tensor

_BLOCK = 2**24  # positions that share a pair of keys
_CPU_CACHE_ELEMENTS = 2**16
_WORD = 2**32 - 1
# `_numbers` as one kernel, which moves a tenth of the bytes. A model that runs block by block is drawn twice a pass.
_KERNEL = """template <typename T> T gradsnap_numbers(T place, long long first, long long key) {
    unsigned int x = (unsigned int)place + (unsigned int)first;
    x = ((x ^ (x >> 16)) * 0x21F0AAADu) ^ (unsigned int)key;
    x = (x ^ (x >> 15)) * 0x735A2D97u;
    x = (x ^ (x >> 16)) * 0x21F0AAADu;
    return (T)((int)((x >> 7) | 1u) - 16777216);
}"""
Numbers = Callable[[int, int, int, torch.device], Tensor]


def uniform(seed: str, start: int, count: int, device: torch.device | str) -> Tensor:
    """Those from position `start` on, in fp32: the odd multiples of 2**-24 between -1 and 1, equally likely."""
    values = torch.empty(count, dtype=torch.float32, device=device)
    most, at = _CPU_CACHE_ELEMENTS if values.is_cpu else _BLOCK, start
    numbers = _fastest_numbers(values.device) if values.is_cuda else _numbers
    while at < start + count:
        block, first = divmod(at, _BLOCK)
        length = min(most, _BLOCK - first, start + count - at)
        keys = xxhash.xxh3_64_intdigest(f"{seed}/{block}".encode())
        values[at - start : at - start + length] = numbers(
            first + (keys >> 33), length, keys & _WORD, values.device
        )
        at += length
    return values.mul_(2.0**-24)


def _numbers(first: int, length: int, key: int, device: torch.device) -> Tensor:
    words = torch.arange(first, first + length, dtype=torch.int64, device=device)
    words.bitwise_xor_(words >> 16).mul_(0x21F0AAAD).bitwise_xor_(key).bitwise_and_(_WORD)
    words.bitwise_xor_(words >> 15).mul_(0x735A2D97).bitwise_and_(_WORD)
    words.bitwise_xor_(words >> 16).mul_(0x21F0AAAD).bitwise_and_(_WORD)
    return words.bitwise_right_shift_(7).bitwise_or_(1).sub_(2**24)


@functools.cache
def _fastest_numbers(device: torch.device) -> Numbers:
    """The kernel is compiled on first use, which needs NVRTC, and is trusted only once it has given the same bits."""

    def fused(first: int, length: int, key: int, device: torch.device) -> Tensor:
        return kernel(torch.arange(length, dtype=torch.float32, device=device), first=first, key=key)

    trial, problem = (2**31 - 12345, 2**18, 0xDEADBEEF, device), "it gives other numbers"
    try:
        kernel = torch.cuda.jiterator._create_jit_fn(_KERNEL, first=0, key=0)
        if torch.equal(fused(*trial), _numbers(*trial).float()):
            return fused
    except (RuntimeError, AttributeError) as error:
        problem = str(error).strip().partition("\n")[0]
    warnings.warn(f"Seeded weights are drawn slowly, without their fused kernel: {problem}", stacklevel=1)
    return _numbers
