"""A sketch of each token's output at the blocks' boundaries, and of its gradient. They only locate a failure."""

import functools
import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from gradsnap.golden.keys import key_of
from gradsnap.observe.instruments.instrument import Instrument
from gradsnap.observe.instruments.projection import SKETCH_WIDTH, project
from gradsnap.observe.records import StepRecord
from gradsnap.observe.samples import SampleIndex
from gradsnap.observe.snapshot.pieces import Snapshot


class Activations(Instrument):
    """For a step whose tokens' numbers are the rows of the golden's outputs."""

    def __init__(self, modules: dict[str, nn.Module], boundaries: list[str]) -> None:
        # By micro-batch, so that a repeated forward pass replaces its earlier sketch.
        self._sketches: dict[tuple[str, str, SampleIndex], Tensor] = {}
        for name in boundaries:
            modules[name].register_forward_hook(functools.partial(self._on_output, name))

    @torch.compiler.disable
    def _on_output(self, name: str, module: nn.Module, args: Any, output: Any) -> None:
        samples = self.samples
        output = output[0] if isinstance(output, tuple) and output else output
        if samples is None or not isinstance(output, Tensor) or isinstance(output, DTensor):
            return
        if output.shape[: len(samples.shape)] != samples.shape or not output.is_floating_point():
            return  # split over the sequence, or laid out in the backend's own way

        def keep(kind: str, values: Tensor) -> None:
            flat = values.reshape(math.prod(samples.shape), -1)
            self._sketches[kind, name, samples] = project(flat, SKETCH_WIDTH)

        keep("activation", output)
        if output.requires_grad:
            output.register_hook(lambda grad: None if grad is None else keep("activation_grad", grad))

    def add_findings(self, record: StepRecord, snapshot: Snapshot, loss_scale: float) -> None:
        for (kind, name, samples), sketch in self._sketches.items():
            assert samples.tokens is not None
            divisor = loss_scale if kind == "activation_grad" else 1.0
            snapshot.add_rows(key_of(kind, name, self.step), sketch, samples.tokens, divisor)
        self._sketches.clear()
