"""`te`: Transformer Engine's modules, arranged to keep the reference model's mathematics."""

from typing import Any

import torch
from torch import Tensor, nn

from gradsnap.environment import missing_for_gpu
from gradsnap.sources.builtin.backends.spans import Spans
from gradsnap.sources.builtin.backends.te import runtime
from gradsnap.sources.builtin.backends.te.architectures import Architecture
from gradsnap.sources.builtin.backends.te.blocks import Block, replace_layers
from gradsnap.sources.builtin.context import Context, accepts_meta

_NAMES = {
    "attention_norm": "qkv.layer_norm_",
    "qkv": "qkv.",
    "proj": "proj.",
    "q_norm": "q_norm.",
    "k_norm": "k_norm.",
}
_ERF_MLP_NAMES = {"mlp_norm": "mlp.0.layer_norm_", "fc1": "mlp.0.", "fc2": "mlp.2."}
_FUSED_MLP_NAMES = {"mlp_norm": "mlp.layer_norm_", "fc1": "mlp.fc1_", "fc2": "mlp.fc2_"}


class FaithfulBlock(Block):
    def __init__(self, te: Any, architecture: Architecture, index: int, context: Context) -> None:
        super().__init__(te, architecture, index, context)
        a, split = architecture, context.sizes["tp"] > 1
        norm = {"eps": a.eps, "normalization": a.normalization, **self.module_options}
        column = {"parallel_mode": "column" if split else None, **norm}
        row = {"parallel_mode": "row" if split else None, **self.module_options}
        self.qkv = te.LayerNormLinear(
            a.hidden, (a.heads + 2 * a.kv_heads) * a.head_size, bias=a.qkv_bias, **column
        )
        self.q_norm, self.k_norm = (
            te.RMSNorm(a.head_size, eps=a.eps, dtype=context.weight_dtype, device="meta")
            if a.qk_norm
            else nn.Identity()
            for _ in range(2)
        )
        self.attention = te.DotProductAttention(
            a.heads, a.head_size, num_gqa_groups=a.kv_heads, attention_dropout=0.0, layer_number=index + 1,
            tp_group=self.tensor_parallel["tp_group"], tp_size=self.tensor_parallel["tp_size"],
        )  # fmt: skip
        self.proj = te.Linear(a.heads * a.head_size, a.hidden, bias=a.output_bias, **row)
        if a.is_esm:  # Transformer Engine's fused GELU is the tanh form, and ESM-2's is erf
            self.mlp = nn.Sequential(
                te.LayerNormLinear(a.hidden, a.intermediate, **column),
                nn.GELU(),
                te.Linear(a.intermediate, a.hidden, **row),
            )
        else:
            self.mlp = te.LayerNormMLP(
                a.hidden,
                a.intermediate,
                bias=a.mlp_bias,
                activation="swiglu",
                set_parallel_mode=split,
                **norm,
            )

    def compute(self, hidden: Tensor, rotation: tuple[Tensor, Tensor], spans: Spans) -> Tensor:
        a = self.architecture
        groups = self.qkv(hidden).unflatten(-1, (-1, a.heads // a.kv_heads + 2, a.head_size))
        query = _rotate(self.q_norm(groups[..., :-2, :].flatten(-3, -2).contiguous()), *rotation)
        key = _rotate(self.k_norm(groups[..., -2, :].contiguous()), *rotation)
        value = groups[..., -1, :].contiguous()
        mask_type, arguments = self.attention_arguments(spans)
        attended = self.attention(
            query.to(value.dtype), key.to(value.dtype), value,
            qkv_format="thd" if spans.packed else "sbhd", attn_mask_type=mask_type, **arguments,
        )  # fmt: skip
        hidden = hidden + self.proj(attended)
        return hidden + self.mlp(hidden)


def _rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """With the reference model's own tables, which carry its frequencies and their scaling."""
    first, second = heads.float().chunk(2, -1)
    return heads.float() * cos.unsqueeze(-2) + torch.cat([-second, first], -1) * sin.unsqueeze(-2)


def features(device: str) -> dict[str, str | None]:
    engine = missing_for_gpu(device, runtime.import_transformer_engine)
    recipes = {
        f"fp8 {name}": "needs te" if engine else runtime.recipe_problem(name) for name in runtime.RECIPES
    }
    return {"te, te-layer": engine, **recipes}


@accepts_meta
def te(model: nn.Module, context: Context) -> nn.Module:
    is_esm = (context.reader.manifest.task.config or {}).get("model_type") == "esm"
    names = _NAMES | (_ERF_MLP_NAMES if is_esm else _FUSED_MLP_NAMES)
    return replace_layers(model, context, FaithfulBlock, names)
