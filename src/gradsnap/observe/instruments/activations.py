"""Compact sketches of what crosses module boundaries, in both directions. They only locate a failure."""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from gradsnap.frameworks.walking import named_modules
from gradsnap.observe.instruments.inner_activations import InnerTracer
from gradsnap.observe.instruments.projection import SKETCH_WIDTH, project
from gradsnap.observe.snapshot.layout import RowLayout
from gradsnap.observe.snapshot.outputs import Outputs
from gradsnap.sources.builtin.context import Context

__all__ = ["SKETCH_WIDTH", "Tracer", "project"]


class Tracer:
    def __init__(self, model: nn.Module, context: Context, layout: RowLayout) -> None:
        self._context, self._layout = context, layout
        # By micro-batch, so that a repeated forward pass replaces its earlier sketch.
        self._sketches: dict[tuple[str, str, int], tuple[Tensor, Tensor]] = {}
        outermost = dict(reversed(list(named_modules(model))))
        for name in context.reader.manifest.boundaries:
            if name in outermost and any(True for _ in outermost[name].parameters()):
                outermost[name].register_forward_hook(functools.partial(self._on_output, name))
        self._inner = InnerTracer(outermost, context, layout)

    @torch.compiler.disable
    def _on_output(self, name: str, module: nn.Module, args: Any, output: Any) -> None:
        batch = self._context.batch
        output = output[0] if isinstance(output, tuple) and output else output
        if batch is None or not isinstance(output, Tensor) or isinstance(output, DTensor):
            return
        positions = batch["positions"]
        leading = positions.shape[: self._layout.leading_axes(positions.ndim)]
        if output.shape[: len(leading)] != leading or not output.is_floating_point():
            return  # split over the sequence, or laid out in the backend's own way

        def keep(kind: str, values: Tensor) -> None:
            sketch = project(values.reshape(*leading, -1), SKETCH_WIDTH)
            self._sketches[kind, name, id(batch)] = (sketch, positions)

        keep("activation", output)
        if output.requires_grad:
            output.register_hook(lambda grad: None if grad is None else keep("activation_grad", grad))

    def drain(self, outputs: Outputs, gradient_divisor: float) -> None:
        """Collective."""
        for (kind, name, _), (sketch, positions) in self._sketches.items():
            outputs.add(kind, name, sketch, positions, gradient_divisor if kind == "activation_grad" else 1.0)
        self._sketches.clear()
        self._inner.drain(outputs, gradient_divisor)
