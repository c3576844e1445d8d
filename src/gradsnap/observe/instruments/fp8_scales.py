"""Whether Transformer Engine's delayed scales follow their history. One that does not may err by less than FP8 does."""

import itertools

import torch
from torch import nn

from gradsnap.frameworks.walking import named_modules
from gradsnap.observe.instruments.instrument import Instrument
from gradsnap.observe.records import StepRecord
from gradsnap.observe.samples import SampleIndex
from gradsnap.observe.snapshot.pieces import Snapshot

# A scale takes the largest value seen to the top of FP8's range, which is 448 or more, less the recipe's margin.
_LEAST_SCALED_VALUE = 1.0
_DIRECTIONS = {"scaling_fwd": "forward", "scaling_bwd": "backward"}


class Fp8Scales(Instrument):
    """It looks as each step begins, but the first, which has no history yet."""

    def __init__(self, model: nn.Module) -> None:
        self._modules = [
            (name, module) for name, module in named_modules(model) if "fp8_meta" in vars(module)
        ]
        self._looked_at, self._stale = 1, set[str]()

    def before_forward(self, samples: SampleIndex) -> None:
        if self.step <= self._looked_at:
            return
        self._looked_at, found = self.step, {}
        for (name, module), direction in itertools.product(self._modules, _DIRECTIONS):
            state = vars(module)["fp8_meta"].get(direction)
            if hasattr(state, "amax_history") and state.recipe.scaling_factor_compute_algo is None:
                scaled = state.scale * state.amax_history.amax(0) * 2.0**state.recipe.margin
                found[f"{name} ({_DIRECTIONS[direction]})"] = (
                    (scaled > 0) & (scaled < _LEAST_SCALED_VALUE)
                ).any()
        if found:
            self._stale.update(itertools.compress(found, torch.stack(list(found.values())).tolist()))

    def add_findings(self, record: StepRecord, snapshot: Snapshot, loss_scale: float) -> None:
        record.stale_scales, self._stale = record.stale_scales | self._stale, set()
