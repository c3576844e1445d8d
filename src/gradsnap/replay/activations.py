"""Compact sketches of what crosses module boundaries, in both directions. They only locate a failure."""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from gradsnap.frameworks.walking import named_modules
from gradsnap.run.context import Context
from gradsnap.snapshot.layout import RowLayout
from gradsnap.snapshot.outputs import Outputs

SKETCH_WIDTH = 4


def project(values: Tensor, width: int) -> Tensor:
    """Reduce the last dimension to `width` fixed mixtures of it."""
    dtype = torch.promote_types(values.dtype, torch.float32)
    with torch.autocast(values.device.type, enabled=False):
        return values.detach().to(dtype) @ _directions(values.shape[-1], width, values.device, dtype)


@functools.cache
def _directions(features: int, width: int, device: torch.device, dtype: torch.dtype) -> Tensor:
    # Integer arithmetic, so that every release and device gets the same signs.
    prime = 2_147_483_647
    numbers = torch.arange(1, features * width + 1, device="cpu") * 48_271 % prime
    signs = (numbers * numbers % prime * numbers % prime) % 2 * 2 - 1
    return signs.view(features, width).to(device, dtype)


class Tracer:
    def __init__(self, model: nn.Module, context: Context, layout: RowLayout) -> None:
        self._context, self._layout = context, layout
        # By micro-batch, so that a repeated forward pass replaces its earlier sketch.
        self._sketches: dict[tuple[str, str, int], tuple[Tensor, Tensor]] = {}
        outermost = dict(reversed(list(named_modules(model))))
        for name in context.reader.manifest.boundaries:
            if name in outermost and any(True for _ in outermost[name].parameters()):
                outermost[name].register_forward_hook(functools.partial(self._on_output, name))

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
        for (kind, name, _), (sketch, positions) in self._sketches.items():
            outputs.add(kind, name, sketch, positions, gradient_divisor if kind == "activation_grad" else 1.0)
        self._sketches.clear()
