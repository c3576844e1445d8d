"""An expert that is a module of its own may get no token on one rank, which would then gather and reduce less."""

import functools
from typing import Any

import torch
from torch import nn

from gradsnap.frameworks.walking import named_modules
from gradsnap.sources.builtin.context import Context


def keep_experts_in_step(model: nn.Module, context: Context) -> list[nn.Module]:
    """Gives each a gradient on every rank. Returns the modules that hold them."""
    trained = [
        name for name, entry in context.reader.manifest.parameters.items() if entry.gradient == "recorded"
    ]

    def reach(names: list[str], module: nn.Module, args: Any, output: Any) -> Any:
        first = output[0] if isinstance(output, tuple) else output
        if not isinstance(first, torch.Tensor):
            return output
        # An empty slice adds exactly nothing, whatever the weights hold.
        weights = (weight for name, weight in module.named_parameters() if name in names)
        first = first + sum(weight.flatten()[:0].sum().to(first.dtype) for weight in weights)
        return (first, *output[1:]) if isinstance(output, tuple) else first

    holders = []
    for path, module in named_modules(model):
        if isinstance(module._modules.get("experts"), nn.ModuleList | nn.ModuleDict) and path:
            names = [name.removeprefix(f"{path}.") for name in trained if name.startswith(f"{path}.experts.")]
            module.register_forward_hook(functools.partial(reach, names))
            holders.append(module)
    return holders
