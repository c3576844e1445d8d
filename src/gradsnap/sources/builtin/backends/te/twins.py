"""Plain PyTorch twins of Transformer Engine's layers, as cases. Their parameters carry its names."""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from gradsnap.sources.builtin.tasks.case import Case

# FP8 wants multiples of 16 on every rank, of features and of tokens in a micro-batch.
ROWS, TOKENS, HIDDEN, FEED_FORWARD, HEADS = 16, 32, 256, 512, 8
EPS = 1e-5


class _Weights(nn.Module):
    def __init__(self, **shapes: tuple[int, ...] | None) -> None:
        super().__init__()
        for name, shape in shapes.items():
            values = (
                None if shape is None else torch.randn(shape) * (shape[-1] ** -0.5 if len(shape) > 1 else 0.1)
            )
            is_gain = values is not None and values.ndim == 1 and name.endswith("weight")
            self.register_parameter(name, None if values is None else nn.Parameter(values + is_gain))

    def __getitem__(self, name: str) -> Any:
        return self._parameters[name]

    def normalize(self, x: Tensor, prefix: str = "layer_norm_") -> Tensor:
        return functional.layer_norm(x, (HIDDEN,), self[f"{prefix}weight"], self[f"{prefix}bias"], EPS)

    def project(self, x: Tensor, prefix: str = "") -> Tensor:
        return functional.linear(x, self[f"{prefix}weight"], self[f"{prefix}bias"])


def _linear(inputs: int, outputs: int, bias: bool, prefix: str = "") -> dict[str, tuple[int, ...] | None]:
    return {f"{prefix}weight": (outputs, inputs), f"{prefix}bias": (outputs,) if bias else None}


_NORM = {"layer_norm_weight": (HIDDEN,), "layer_norm_bias": (HIDDEN,)}


class Linear(_Weights):
    def __init__(self, bias: bool) -> None:
        super().__init__(**_linear(HIDDEN, HIDDEN, bias))

    def forward(self, x: Tensor) -> Tensor:
        return self.project(x)


class LayerNorm(_Weights):
    def __init__(self, bias: bool) -> None:
        super().__init__(weight=(HIDDEN,), bias=(HIDDEN,))

    def forward(self, x: Tensor) -> Tensor:
        return self.normalize(x, "")


class RMSNorm(_Weights):
    def __init__(self, bias: bool) -> None:
        super().__init__(weight=(HIDDEN,))

    def forward(self, x: Tensor) -> Tensor:
        return functional.rms_norm(x, (HIDDEN,), self["weight"], EPS)


class LayerNormLinear(_Weights):
    def __init__(self, bias: bool, outputs: int = HIDDEN) -> None:
        super().__init__(**_NORM, **_linear(HIDDEN, outputs, bias))

    def forward(self, x: Tensor) -> Tensor:
        return self.project(self.normalize(x))


class LayerNormMLP(_Weights):
    def __init__(self, bias: bool) -> None:
        super().__init__(
            **_NORM,
            **_linear(HIDDEN, FEED_FORWARD, bias, "fc1_"),
            **_linear(FEED_FORWARD, HIDDEN, bias, "fc2_"),
        )

    def forward(self, x: Tensor) -> Tensor:
        hidden = functional.gelu(self.project(self.normalize(x), "fc1_"), approximate="tanh")
        return self.project(hidden, "fc2_")


class TransformerLayer(nn.Module):
    def __init__(self, bias: bool) -> None:
        super().__init__()
        self.self_attention = nn.ModuleDict(
            {"layernorm_qkv": LayerNormLinear(bias, 3 * HIDDEN), "proj": Linear(bias)}
        )
        self.layernorm_mlp = LayerNormMLP(bias)

    def forward(self, x: Tensor) -> Tensor:
        heads = self.self_attention["layernorm_qkv"](x).unflatten(-1, (HEADS, 3, -1))
        query, key, value = heads.transpose(1, 2).unbind(3)
        future = torch.ones(TOKENS, TOKENS, dtype=torch.bool, device=x.device).triu(1)
        scores = (query @ key.mT * query.shape[-1] ** -0.5).masked_fill(future, -torch.inf)
        x = x + self.self_attention["proj"]((scores.softmax(-1) @ value).transpose(1, 2).flatten(2))
        return x + self.layernorm_mlp(x)


def _loss(model: nn.Module, batch: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
    output = model(batch["x"])
    wide = torch.promote_types(output.dtype, torch.float32)
    return functional.mse_loss(output.to(wide), batch["target"].to(wide)), output


def _case(layer: type[nn.Module], bias: bool) -> Case:
    x, target = torch.randn(2, ROWS, TOKENS, HIDDEN, generator=torch.Generator().manual_seed(0))
    return Case(functools.partial(layer, bias), {"x": x.requires_grad_(), "target": target}, _loss)


linear = functools.partial(_case, Linear, True)
linear_no_bias = functools.partial(_case, Linear, False)
layer_norm = functools.partial(_case, LayerNorm, True)
rms_norm = functools.partial(_case, RMSNorm, False)
layer_norm_linear = functools.partial(_case, LayerNormLinear, True)
layer_norm_linear_no_bias = functools.partial(_case, LayerNormLinear, False)
layer_norm_mlp = functools.partial(_case, LayerNormMLP, True)
layer_norm_mlp_no_bias = functools.partial(_case, LayerNormMLP, False)
transformer_layer = functools.partial(_case, TransformerLayer, True)
transformer_layer_no_bias = functools.partial(_case, TransformerLayer, False)
