"""Random numbers that are a function of a seed and their position, so that any slice can be made by itself.

All is integer arithmetic that cannot overflow, then single IEEE operations: the bits are the same on every
device and in every release of torch. Goldens depend on them, so they must never change.
"""

import torch
import xxhash
from torch import Tensor

_BLOCK = 2**24  # positions that share a pair of keys
_CPU_CACHE_ELEMENTS = 2**16
_WORD = 2**32 - 1


def uniform(seed: str, start: int, count: int, device: torch.device | str) -> Tensor:
    """Those from position `start` on, in fp32: the odd multiples of 2**-24 between -1 and 1, equally likely."""
    values = torch.empty(count, dtype=torch.float32, device=device)
    most, at = _CPU_CACHE_ELEMENTS if values.is_cpu else _BLOCK, start
    while at < start + count:
        block, first = divmod(at, _BLOCK)
        length = min(most, _BLOCK - first, start + count - at)
        keys = xxhash.xxh3_64_intdigest(f"{seed}/{block}".encode())
        first += keys >> 33
        words = torch.arange(first, first + length, dtype=torch.int64, device=device)
        words.bitwise_xor_(words >> 16).mul_(0x21F0AAAD).bitwise_xor_(keys & _WORD).bitwise_and_(_WORD)
        words.bitwise_xor_(words >> 15).mul_(0x735A2D97).bitwise_and_(_WORD)
        words.bitwise_xor_(words >> 16).mul_(0x21F0AAAD).bitwise_and_(_WORD)
        values[at - start : at - start + length] = words.bitwise_right_shift_(7).bitwise_or_(1).sub_(2**24)
        at += length
    return values.mul_(2.0**-24)
