"""Which of the golden's samples and tokens a forward pass holds."""

from dataclasses import dataclass, field

import numpy as np
import torch
import xxhash
from torch import Tensor

from gradsnap.observe.calls import Call
from gradsnap.observe.records import MicroBatch


@dataclass(eq=False)
class SampleIndex:
    """The default says that nothing is known, as of a later pipeline stage's pass."""

    shape: tuple[int, ...] = ()  # the leading axes of a tensor with a place for each token, or each sample
    tokens: Tensor | None = None  # for each place, a number that is its own under any split. Padding has -1
    micro_batch: MicroBatch | None = None
    in_order: bool = True  # whether a tensor that is flat over the tokens has them in this order
    call: Call = field(default_factory=dict)  # that it was worked out from

    def real(self, count: int, device: torch.device) -> Tensor:
        """Which of `count` tokens are not padding. All of them, where they are not known to be these."""
        if self.tokens is None or len(self.tokens) != count or not self.in_order:
            return torch.ones(count, dtype=torch.bool, device=device)
        return self.tokens.to(device) >= 0


class KnownSamples:
    """Numbers a command's samples by their content, so that every layout agrees without being told."""

    def __init__(self, calls: list[Call] | None) -> None:
        """`calls` are the reference's, for one step. In the reference itself, every sample is known."""
        self._lengths: dict[int, int] | None = None
        indexes = [self.index(call) for call in calls or []]
        self.micro_batches = {index.micro_batch.samples for index in indexes if index.micro_batch}
        # Tensor-parallel ranks have the same calls, which count once.
        numbered = {tuple(index.tokens.tolist()) for index in indexes if index.tokens is not None}
        self.token_count = sum(number >= 0 for numbers in numbered for number in numbers)
        if calls is not None:
            self._lengths = dict(sample for call in calls for sample in self._samples(call))

    def index(self, call: Call) -> SampleIndex:
        if not call:
            return SampleIndex()
        first = next(iter(call.values()))
        numbers, lengths = torch.tensor(self._samples(call), device="cpu").view(-1, 2).T
        known = tuple(sorted(numbers.tolist())) if lengths.all() else None
        micro_batch = MicroBatch(len(first), known)
        if not _has_tokens(first):
            return SampleIndex((len(first),), numbers.where(lengths > 0, -1), micro_batch, call=call)
        real = _unmasked(call)
        places = real.cumsum(1)
        tokens = (numbers[:, None] + places).where(real & (places <= lengths[:, None]), -1)
        return SampleIndex(tuple(first.shape), tokens.flatten(), micro_batch, call=call)

    def _samples(self, call: Call) -> list[tuple[int, int]]:
        """Each one's number and length. One that the golden lacks has the length 0."""
        first = next(iter(call.values())).detach().cpu()
        if not _has_tokens(first):
            # In bf16, since one layout may cast its inputs and another may not.
            values = first.bfloat16().view(torch.int16) if first.is_floating_point() else first
            return [self._known(sample.numpy(), 1) for sample in values]
        rows = [row[real].long().numpy() for row, real in zip(first, _unmasked(call), strict=True)]
        # Where no mask says so, padding is the token that ends some row twice or more.
        padding = {row[-1] for row in rows if len(row) > 1 and row[-1] == row[-2]}
        found = []
        for row in rows:
            trimmed = row[: np.flatnonzero(row != row[-1:]).max(initial=-1) + 1]
            if self._lengths is None:
                kept = trimmed if len(trimmed) and row[-1] in padding else row
            else:
                kept = row if self._known(row, 1)[1] else trimmed
            found.append(self._known(kept, len(kept)))
        return found

    def _known(self, values: np.ndarray, length: int) -> tuple[int, int]:
        number = xxhash.xxh32_intdigest(values.tobytes())
        return number, length if self._lengths is None else self._lengths.get(number, 0)


def _has_tokens(values: Tensor) -> bool:
    return values.ndim == 2 and not values.is_floating_point()


def _unmasked(call: Call) -> Tensor:
    shape = next(iter(call.values())).shape
    masks = (v for path, v in call.items() if path.endswith("attention_mask") and v.shape == shape)
    return next(masks, torch.ones(shape, device="cpu")).cpu() != 0
