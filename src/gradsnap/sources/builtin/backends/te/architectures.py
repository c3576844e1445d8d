"""How ESM-2's and the Llama family's layers map onto Transformer Engine's. Needs no GPU."""

from dataclasses import dataclass
from typing import Any

from gradsnap.errors import CouldNotRun
from gradsnap.observe.snapshot.mapping import Mapping

LLAMA_FAMILY = ("llama", "mistral", "qwen2", "qwen3")


@dataclass(frozen=True)
class Architecture:
    is_esm: bool
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_size: int
    eps: float
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    qk_norm: bool
    windows: tuple[int | None, ...]  # for each layer

    @property
    def normalization(self) -> str:
        return "LayerNorm" if self.is_esm else "RMSNorm"


def describe(config: Any) -> Architecture:
    kind = getattr(config, "model_type", "case")
    esm = kind == "esm" and config.position_embedding_type == "rotary" and not config.is_decoder
    if not esm and not (kind in LLAMA_FAMILY and config.hidden_act == "silu"):
        raise CouldNotRun(
            f"The Transformer Engine backends know ESM-2 and {', '.join(LLAMA_FAMILY)} with SiLU, and not this "
            f"'{kind}'. Plug in your own with --backend FILE.py:NAME: see docs/api.md."
        )
    heads, window = config.num_attention_heads, getattr(config, "sliding_window", None)
    layer_types = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    attention_bias = esm or getattr(config, "attention_bias", False)
    return Architecture(
        is_esm=esm,
        hidden=config.hidden_size,
        intermediate=config.intermediate_size,
        heads=heads,
        kv_heads=getattr(config, "num_key_value_heads", None) or heads,
        head_size=getattr(config, "head_dim", None) or config.hidden_size // heads,
        eps=config.layer_norm_eps if esm else config.rms_norm_eps,
        qkv_bias=attention_bias or kind == "qwen2",
        output_bias=attention_bias,
        mlp_bias=esm or getattr(config, "mlp_bias", False),
        qk_norm=kind == "qwen3",
        windows=tuple(window if layer == "sliding_attention" else None for layer in layer_types),
    )


_ESM_NAMES = {
    "attention_norm": "attention.LayerNorm",
    "qkv": "attention.self.query attention.self.key attention.self.value",
    "proj": "attention.output.dense",
    "mlp_norm": "LayerNorm",
    "fc1": "intermediate.dense",
    "fc2": "output.dense",
}
_LLAMA_NAMES = {
    "attention_norm": "input_layernorm",
    "qkv": "self_attn.q_proj self_attn.k_proj self_attn.v_proj",
    "proj": "self_attn.o_proj",
    "mlp_norm": "post_attention_layernorm",
    "fc1": "mlp.gate_proj mlp.up_proj",
    "fc2": "mlp.down_proj",
    "q_norm": "self_attn.q_norm",
    "k_norm": "self_attn.k_norm",
}
# What comes before `weight` or `bias` in a TransformerLayer's parameter names.
LAYER_NAMES = {
    "attention_norm": "self_attention.layernorm_qkv.layer_norm_",
    "qkv": "self_attention.layernorm_qkv.",
    "proj": "self_attention.proj.",
    "mlp_norm": "layernorm_mlp.layer_norm_",
    "fc1": "layernorm_mlp.fc1_",
    "fc2": "layernorm_mlp.fc2_",
    "q_norm": "self_attention.q_norm.",
    "k_norm": "self_attention.k_norm.",
}


def layer_mapping(
    architecture: Architecture, prefix: str, own_names: dict[str, str], tp_rank: int = 0, tp_size: int = 1
) -> Mapping:
    """`own_names` gives, for each role, the candidate's name within a layer up to `weight` or `bias`."""
    mapping = Mapping()
    # Under tensor parallelism, each rank holds its part of the gate, then its part of the up projection.
    groups = {"qkv": architecture.kv_heads, "fc1": tp_size}
    for role, sources in (_ESM_NAMES if architecture.is_esm else _LLAMA_NAMES).items():
        for kind in ("weight", "bias"):
            name = f"{prefix}.*.{own_names[role]}{kind}"
            golden = [f"{prefix}.*.{source}.{kind}" for source in sources.split()]
            mapping.fuse(name, golden, groups=groups.get(role, 1))
            if role in ("qkv", "fc1"):
                mapping.shard(name, dim=0, rank=tp_rank, size=tp_size)
            elif role in ("proj", "fc2") and kind == "weight":
                mapping.shard(name, dim=1, rank=tp_rank, size=tp_size)
    return mapping
