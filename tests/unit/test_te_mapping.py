"""How weights map into Transformer Engine's fused layouts. Needs neither it nor a GPU."""

import pytest
import torch
import transformers
from architectures import CONFIGS
from support import ESM, LLAMA
from torch import nn

import gradsnap
from gradsnap.sources.builtin.backends.te.architectures import LAYER_NAMES, describe, layer_mapping


def architecture(name):
    return describe(transformers.AutoConfig.for_model(name, **CONFIGS[name]))


def loaded(golden, mapping, shapes):
    """A bare module tree with these parameters, filled through the mapping."""
    root = nn.Module()
    for name, shape in shapes.items():
        module = root
        for part in name.split(".")[:-1]:
            module = module._modules.setdefault(part, nn.Module())
        module.register_parameter(name.rpartition(".")[2], nn.Parameter(torch.zeros(shape)))
    golden.load_weights(root, mapping=mapping)
    return [root.get_parameter(name) for name in shapes]


@pytest.mark.parametrize(("rank", "size"), [(0, 1), (0, 2), (1, 2)])
def test_llama_is_grouped_by_key_head_and_split_by_rank(rank, size):
    golden = gradsnap.load(LLAMA)
    layer, prefix = golden.build_model().model.layers[1], "model.layers.1"
    shapes = {
        f"{prefix}.self_attention.layernorm_qkv.weight": (128 // size, 64),
        f"{prefix}.layernorm_mlp.fc1_weight": (256 // size, 64),
        f"{prefix}.layernorm_mlp.fc2_weight": (64, 128 // size),
    }
    qkv, fc1, fc2 = loaded(
        golden, layer_mapping(architecture("llama"), "model.layers", LAYER_NAMES, rank, size), shapes
    )
    groups = qkv.view(2 // size, 4, 16, 64)
    attention, mlp = layer.self_attn, layer.mlp
    for part, linear in (
        (groups[:, :2], attention.q_proj),
        (groups[:, 2], attention.k_proj),
        (groups[:, 3], attention.v_proj),
    ):
        assert torch.equal(part.reshape(-1, 64), linear.weight.chunk(size)[rank])
    assert torch.equal(
        fc1, torch.cat([mlp.gate_proj.weight.chunk(size)[rank], mlp.up_proj.weight.chunk(size)[rank]])
    )
    assert torch.equal(fc2, mlp.down_proj.weight.chunk(size, 1)[rank])


def test_esm_biases_are_interleaved_by_head():
    golden, prefix = gradsnap.load(ESM), "esm.encoder.layer"
    mapping = layer_mapping(architecture("esm"), prefix, LAYER_NAMES)
    (bias,) = loaded(golden, mapping, {f"{prefix}.0.self_attention.layernorm_qkv.bias": (192,)})
    assert torch.equal(
        bias.view(4, 3, 16)[:, 1].flatten(), golden.build_model().esm.encoder.layer[0].attention.self.key.bias
    )


def test_the_family_is_told_apart():
    assert (
        architecture("qwen2").qkv_bias
        and not architecture("qwen2").output_bias
        and architecture("qwen3").qk_norm
    )
    assert architecture("mistral").windows == (16,) * 4 and architecture("qwen2").windows == (None,) * 4
    with pytest.raises(gradsnap.CouldNotRun, match=r"--backend FILE\.py:NAME"):
        architecture("gpt2")
