"""`te-layer`: Transformer Engine's whole TransformerLayer, as training recipes use it."""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from gradsnap.errors import CouldNotRun
from gradsnap.sources.builtin.backends.spans import Spans
from gradsnap.sources.builtin.backends.te.architectures import LAYER_NAMES, Architecture
from gradsnap.sources.builtin.backends.te.blocks import Block, replace_layers
from gradsnap.sources.builtin.context import Context, accepts_meta


class WholeLayer(Block):
    def __init__(
        self, te: Any, architecture: Architecture, index: int, context: Context, rotary: Any
    ) -> None:
        super().__init__(te, architecture, index, context)
        a, split = architecture, context.sizes["tp"] > 1
        if rotary.attention_scaling != 1 or a.output_bias != a.mlp_bias:
            raise CouldNotRun(
                "TransformerLayer has no scaled RoPE tables, and one bias switch. Use --backend te."
            )
        # Not as a submodule, and not before the weights are loaded.
        self.frequencies = lambda: rotary.inv_freq
        self.layer = te.TransformerLayer(
            a.hidden,
            a.intermediate,
            a.heads,
            num_gqa_groups=a.kv_heads,
            kv_channels=a.head_size,
            layernorm_epsilon=a.eps,
            hidden_dropout=0.0,
            attention_dropout=0.0,
            layer_number=index + 1,
            fuse_qkv_params=True,
            bias=a.mlp_bias,
            activation="gelu" if a.is_esm else "swiglu",
            normalization=a.normalization,
            attn_input_format="sbhd" if context.run.layout == "padded" else "thd",
            qk_norm_type="RMSNorm" if a.qk_norm else None,
            qk_norm_eps=a.eps,
            qk_norm_before_rope=True,
            set_parallel_mode=split,
            **self.module_options,
        )
        if a.qkv_bias != a.mlp_bias:  # Qwen2
            self.layer.self_attention.layernorm_qkv = te.LayerNormLinear(
                a.hidden, (a.heads + 2 * a.kv_heads) * a.head_size, eps=a.eps, normalization=a.normalization,
                parallel_mode="column" if split else None, **self.module_options,
            )  # fmt: skip
        self.layer.to(context.weight_dtype)  # its query and key norms ignore params_dtype
        if context.sizes["cp"] > 1:  # its RoPE must know this rank's positions
            self.layer.self_attention.cp_size = context.sizes["cp"]
            self.layer.self_attention.cp_rank = context.coordinate("cp")

    def compute(self, hidden: Tensor, rotation: tuple[Tensor, Tensor], spans: Spans) -> Tensor:
        angles = torch.outer(
            torch.arange(spans.max_length, device=hidden.device).float(), self.frequencies().float()
        )
        mask_type, arguments = self.attention_arguments(spans)
        table = torch.cat([angles, angles], -1)[:, None, None]
        return self.layer(hidden, self_attn_mask_type=mask_type, rotary_pos_emb=table, **arguments)


@accepts_meta
def te_layer(model: nn.Module, context: Context) -> nn.Module:
    rotary = next((module for module in model.modules() if hasattr(module, "inv_freq")), None)
    names = {role: f"layer.{name}" for role, name in LAYER_NAMES.items()}
    return replace_layers(model, context, functools.partial(WholeLayer, rotary=rotary), names)
