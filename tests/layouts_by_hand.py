"""Converters from Hugging Face's Llama to other libraries' layouts, written without a Mapping."""

import torch
from torch import nn


def holder(tensors):
    """A module with a parameter under each dotted name."""
    model = nn.Module()
    for name, values in tensors.items():
        *path, last = name.split(".")
        module = model
        for part in path:
            if part not in module._modules:
                module.add_module(part, nn.Module())
            module = module._modules[part]
        module.register_parameter(last, nn.Parameter(values.detach().contiguous().clone()))
    return model


def relaid(reference, convert):
    """The reference's weights, and its gradients if it has any, in another layout."""
    tensors = dict(reference.named_parameters())
    model = holder(convert(tensors))
    if all(tensor.grad is not None for tensor in tensors.values()):
        for name, gradient in convert({name: tensor.grad for name, tensor in tensors.items()}).items():
            model.get_parameter(name).grad = gradient.contiguous().clone()
    return model


def layers(tensors):
    for number in range(1 + max(int(name.split(".")[2]) for name in tensors if ".layers." in name)):
        prefix = f"model.layers.{number}."
        yield number, {name.split(".")[-2]: t for name, t in tensors.items() if name.startswith(prefix)}


def megatron(tensors, rank=0, size=1, vocabulary=192):
    embedding = tensors["model.embed_tokens.weight"]
    embedding = nn.functional.pad(embedding, (0, 0, 0, vocabulary - len(embedding)))
    found = {
        "embedding.weight": embedding.chunk(size)[rank],
        "decoder.norm.weight": tensors["model.norm.weight"],
    }
    for number, t in layers(tensors):
        qkv = torch.cat([t[f"{name}_proj"].chunk(2)[group] for group in range(2) for name in "qkv"])
        own = {
            "qkv.layer_norm_weight": t["input_layernorm"],
            "qkv.weight": qkv.chunk(size)[rank],
            "proj.weight": t["o_proj"].chunk(size, 1)[rank],
            "fc1.layer_norm_weight": t["post_attention_layernorm"],
            "fc1.weight": torch.cat([t[name].chunk(size)[rank] for name in ("gate_proj", "up_proj")]),
            "fc2.weight": t["down_proj"].chunk(size, 1)[rank],
        }
        found |= {f"decoder.layers.{number}.{name}": values for name, values in own.items()}
    return found


def rotated(values, heads):
    return values.unflatten(0, (heads, 2, -1)).transpose(1, 2).flatten(0, 2)


def torchtitan(tensors):
    found = {name.removeprefix("model."): values for name, values in tensors.items()}
    for name, values in found.items():
        if heads := {"q_proj": 4, "k_proj": 2}.get(name.split(".")[-2]):
            found[name] = rotated(values, heads)
    return found


def transposed(tensors):
    """As GPT-2 keeps them: inputs by outputs, with Q, K and V side by side."""
    found = {name: t.T if "_proj" in name else t for name, t in tensors.items() if "self_attn" not in name}
    for number, t in layers(tensors):
        found[f"h.{number}.c_attn"] = torch.cat([t["q_proj"], t["k_proj"], t["v_proj"]]).T
        found[f"h.{number}.c_proj"] = t["o_proj"].T
    return found


def fused_and_rotated(tensors):
    found = {
        name: t for name, t in tensors.items() if name.split(".")[-2] not in ("q_proj", "k_proj", "v_proj")
    }
    for number, t in layers(tensors):
        found[f"h.{number}.wqkv"] = torch.cat([rotated(t["q_proj"], 4), rotated(t["k_proj"], 2), t["v_proj"]])
    return found
