"""Tiny configs of many architectures, for the committed goldens, the tests and the benchmarks."""

import json
from pathlib import Path

# Large enough for tensor parallelism and Transformer Engine's kernels, and no larger.
_SIZE = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "initializer_range": 0.1,
    "max_position_embeddings": 256,
}
_DECODER = _SIZE | {
    "vocab_size": 131,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": True,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": None,
}
_ENCODER = _SIZE | {"vocab_size": 131, "layer_norm_eps": 1e-5, "pad_token_id": 1}
_EXPERTS = {"num_experts_per_tok": 2, "num_hidden_layers": 2}

CONFIGS = {
    "llama": _DECODER,
    "esm": _ENCODER
    | {"vocab_size": 33, "mask_token_id": 32, "token_dropout": True, "position_embedding_type": "rotary"},
    "qwen2": _DECODER | {"tie_word_embeddings": False},
    "qwen3": _DECODER,
    "mistral": _DECODER | {"sliding_window": 16, "tie_word_embeddings": False},
    "gemma2": _DECODER | {"sliding_window": 16, "attn_logit_softcapping": 5.0, "query_pre_attn_scalar": 16},
    "mixtral": _DECODER | _EXPERTS | {"num_local_experts": 4, "tie_word_embeddings": False},
    "qwen3_moe": _DECODER | _EXPERTS | {"num_experts": 8, "moe_intermediate_size": 32},
    "olmo2": _DECODER,
    "phi3": _DECODER,
    "gpt_neox": _SIZE | {"vocab_size": 131},
    "opt": _SIZE | {"vocab_size": 131, "ffn_dim": 128, "word_embed_proj_dim": 64, "init_std": 0.1},
    "gpt2": {
        "vocab_size": 131,
        "n_embd": 64,
        "n_layer": 4,
        "n_head": 4,
        "bos_token_id": 1,
        "eos_token_id": 2,
    },
    "bert": _ENCODER,
    "roberta": _ENCODER,
    "modernbert": _ENCODER
    | {"local_attention": 16, **{f"{name}_token_id": 2 for name in ("bos", "eos", "cls", "sep")}},
}


def write_config(folder: Path, architecture: str, **changes: object) -> Path:
    """A folder that holds only a config, which `snap record` gives seeded random weights."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(
        json.dumps({"model_type": architecture, **CONFIGS[architecture], **changes})
    )
    return folder
