"""Compare what two runs gave their models, where a row is not a sample.

A batch may be a list of images, have its time axis first, or hold the nodes of several graphs.
"""

import math
import re

import numpy as np
import torch

from gradsnap.golden.reader import Reader
from gradsnap.observe.calls import Call, stored_calls
from gradsnap.observe.records import Contents, StepRecord

MOST_SIZE_RATIO = 1.4  # between two batches of as many samples, where samples differ in size
# Of the square root of the size. Other values move a checksum by about that root, and a few other roundings hardly.
_SAME_CHECKSUM = 0.02


def first_and_alike(call: Call) -> Call:
    """Its first tensor, and any like it in the same list."""
    roles = {path: (re.sub(r"\.\d+", ".", path), values.dtype, values.ndim) for path, values in call.items()}
    first = next(iter(roles.values()))
    return {path: values for path, values in call.items() if roles[path] == first}


def contents_of(call: Call) -> Contents:
    size, checksum = 0, 0j
    for values in first_and_alike(call).values():
        # In bf16, since one layout may cast its inputs and another may not.
        codes = values.bfloat16().view(torch.int16) if values.is_floating_point() else values.real.short()
        counts = np.bincount(codes.numpy().view(np.uint16).ravel())
        size += values.numel()
        checksum += complex(*(counts @ np.sin(np.arange(len(counts)) * pace) for pace in (1.0, math.e)))
    return Contents(size, checksum)


class StepContents:
    """A run's in one step, beside the golden's. Ranks that had the same count once."""

    def __init__(self, reader: Reader, step: int, ranks: list[StepRecord]) -> None:
        golden = list(map(contents_of, stored_calls(reader, step)))
        own = [each for calls in {tuple(rank.contents) for rank in ranks} for each in calls]
        self.calls, self.golden_calls = len(own), len(golden)
        size, golden_size = (sum(each.size for each in side) for side in (own, golden))
        apart = sum(each.checksum for each in own) - sum(each.checksum for each in golden)
        self.are_as_large = 0 < max(size, golden_size) <= MOST_SIZE_RATIO * min(size, golden_size)
        # Zeros add nothing, so padding with them does not count.
        self.are_the_same = self.are_as_large and abs(apart) <= _SAME_CHECKSUM * math.sqrt(size)
