"""--shrink keeps what makes an architecture, at a size that a laptop trains."""

import json

import pytest
import torch
import transformers
from safetensors.torch import save_file
from support import snap

import gradsnap
from gradsnap.sources.builtin.tasks.huggingface.empty_model import from_config
from gradsnap.sources.builtin.tasks.huggingface.shrink import build_shrunk
from gradsnap.sources.builtin.tasks.huggingface.source import describe_model

SMALL = ("--shrink", "--device", "cpu", "--calibrate", "fp32", "--rows", 2)
IDS = torch.arange(10, 30)[None]


def save(folder, model_type, **changes):
    transformers.AutoConfig.for_model(model_type, **changes).save_pretrained(folder)
    return folder


def shrunk(folder, model_type, overrides=None, **changes):
    return describe_model(str(save(folder, model_type, **changes)), None, overrides or {}, False, True, [])


def kinds(model):
    return {type(module).__name__ for module in model.modules()}


@pytest.mark.parametrize(
    ("model_type", "changes"),
    [
        ("deepseek_v3", {"num_hidden_layers": 7}),  # dense layers first, and latent attention
        ("jamba", {"num_hidden_layers": 16}),  # periods and offsets
        ("bamba", {"num_hidden_layers": 12, "attn_layer_indices": [9]}),  # a list of numbers
        ("qwen3_next", {"num_hidden_layers": 8}),  # a list of kinds
        ("gpt_neo", {}),
        ("esm", {}),  # its default config has no vocabulary
    ],
)
def test_each_kind_of_layer_is_kept_and_trains(tmp_path, model_type, changes):
    task = shrunk(tmp_path, model_type, **changes)
    model = build_shrunk(task, False, {"input_ids": IDS})
    whole = describe_model(str(tmp_path), None, {"vocab_size": 256, "pad_token_id": 1}, False, False, [])
    with torch.device("meta"):
        assert kinds(model) == kinds(from_config(whole, False, torch.float32, "eager"))
    assert sum(parameter.numel() for parameter in model.parameters()) < 4e6
    assert all(p.min() < p.max() for p in model.parameters() if p.numel() > 1)


def test_groups_ties_windows_and_tokens_survive(tmp_path):
    changes = {"num_attention_heads": 28, "num_key_value_heads": 2, "hidden_size": 3584}
    changes |= {"tie_word_embeddings": True, "sliding_window": 4096, "vocab_size": 150_000}
    changes |= {"bos_token_id": 149_000, "pad_token_id": 149_000, "eos_token_id": [149_001, 0]}
    config = shrunk(tmp_path, "mistral", **changes).config
    assert (config["num_attention_heads"], config["num_key_value_heads"]) == (8, 4)
    assert config["tie_word_embeddings"] and config["sliding_window"] == 16
    assert (config["bos_token_id"], config["pad_token_id"], config["eos_token_id"]) == (1, 1, [2, 0])


def test_lists_of_rotary_frequencies_follow_the_head(tmp_path):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 48, "long_factor": [2.0] * 48}
    task = shrunk(tmp_path, "phi3", rope_parameters=rope, max_position_embeddings=131072)
    assert task.config["rope_parameters"]["long_factor"] == [2.0] * 8
    build_shrunk(task, False, {"input_ids": IDS})


def test_set_wins(tmp_path):
    overrides = {"num_hidden_layers": 2, "hidden_size": 256, "sliding_window": 40, "vocab_size": 300}
    config = shrunk(tmp_path, "gemma3_text", overrides).config
    assert {name: config[name] for name in overrides} == overrides
    assert config["layer_types"] == ["sliding_attention", "full_attention"]


def test_a_mistral_with_kinds_of_layer_is_read_as_transformers_reads_it(tmp_path):
    task = shrunk(tmp_path, "mistral", layer_types=["full_attention", "sliding_attention"] * 16)
    assert (
        task.config["model_type"] == transformers.AutoConfig.from_pretrained(tmp_path).model_type != "mistral"
    )


def test_it_ignores_weights_and_shows_what_it_changed(tmp_path):
    model = save(tmp_path / "model", "llama")
    fields = json.loads((model / "config.json").read_text()) | {
        "quantization_config": {"quant_method": "fp8"}
    }
    (model / "config.json").write_text(json.dumps(fields))
    (model / "model.safetensors").write_bytes(b"never opened")
    result = snap("record", "--model", model, "--out", tmp_path / "g", *SMALL, "--set", "num_hidden_layers=1")
    shown = " ".join(result.output.split())
    assert result.code == 0 and "hidden_size 4096 -> 128" in shown and "quantization_config" in shown
    assert len(gradsnap.load(tmp_path / "g").build_model().model.layers) == 1


def test_what_cannot_be_shrunk_is_refused(tmp_path):
    record = ("record", "--model", save(tmp_path / "model", "llama"), "--out", tmp_path / "g", *SMALL)
    snap(*record, "--set", "num_key_value_heads=3").refused("cannot take a training step", "--set")
    snap(*record, "--set", "intermediate_size=1000000").refused("over its limit", "gate_proj")
    snap(*record, "--link-weights").refused("none to link")
    ids = IDS + 1000
    save_file(
        {"input_ids": ids, "labels": ids.clone(), "attention_mask": ids * 0 + 1}, tmp_path / "d.safetensors"
    )
    snap(*record, "--data", tmp_path / "d.safetensors").refused("--set vocab_size")
