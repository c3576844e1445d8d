"""A Llama rewritten with fused projections, a padded vocabulary and packed sequences.

torchrun --standalone --nproc-per-node 2 examples/fused_model.py goldens/tiny-llama
"""

import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel

import gradsnap


class Block(nn.Module):
    def __init__(self, config):
        super().__init__()
        width, heads = config.hidden_size, config.num_attention_heads
        self.groups, self.head_dim = config.num_key_value_heads, config.head_dim
        self.attention_norm = nn.RMSNorm(width, config.rms_norm_eps)
        self.qkv = nn.Linear(width, (heads + 2 * self.groups) * self.head_dim, bias=False)
        self.out = nn.Linear(heads * self.head_dim, width, bias=False)
        self.mlp_norm = nn.RMSNorm(width, config.rms_norm_eps)
        self.gate_up = nn.Linear(width, 2 * config.intermediate_size, bias=False)
        self.down = nn.Linear(config.intermediate_size, width, bias=False)

    def forward(self, x, angles, mask):
        # Megatron's layout: each group's query heads, then its key head, then its value head.
        qkv = self.qkv(self.attention_norm(x)).view(len(x), self.groups, -1, self.head_dim)
        q, k, v = (t.transpose(0, 1) for t in (qkv[:, :, :-2].flatten(1, 2), qkv[:, :, -2], qkv[:, :, -1]))
        mixed = F.scaled_dot_product_attention(rotate(q, angles), rotate(k, angles), v, mask, enable_gqa=True)
        x = x + self.out(mixed.transpose(0, 1).flatten(1))
        gate, up = self.gate_up(self.mlp_norm(x)).chunk(2, -1)
        return x + self.down(F.silu(gate) * up)


def rotate(x, angles):
    first, second = x.chunk(2, -1)
    cos, sin = angles.cos(), angles.sin()
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


class FusedLlama(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.vocabulary = config.vocab_size
        self.embedding = nn.Embedding(-(-config.vocab_size // 64) * 64, config.hidden_size)
        self.blocks = nn.ModuleList(Block(config) for _ in range(config.num_hidden_layers))
        self.norm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
        exponents = torch.arange(0, config.head_dim, 2) / config.head_dim
        self.frequencies = 1 / config.rope_parameters["rope_theta"] ** exponents

    def forward(self, tokens, sequence, position):
        mask = (sequence[:, None] == sequence) & (position[:, None] >= position)
        x = self.embedding(tokens)
        for block in self.blocks:
            x = block(x, position[:, None] * self.frequencies, mask)
        logits = F.linear(self.norm(x), self.embedding.weight)
        return logits.masked_fill(torch.arange(logits.shape[-1]) >= self.vocabulary, -torch.inf)


def pack(samples):
    """Tokens, next-token targets, and each token's row and position, all in one sequence."""
    return (
        torch.cat([sample["input_ids"] for sample in samples]),
        torch.cat([F.pad(sample["labels"][1:], (0, 1), value=-100) for sample in samples]),
        torch.cat([torch.full_like(sample["input_ids"], sample["row"]) for sample in samples]),
        torch.cat([torch.arange(len(sample["input_ids"])) for sample in samples]),
    )


dist.init_process_group("gloo")
golden = gradsnap.load(sys.argv[1])
config = golden.build_model().config
mapping = (
    gradsnap.Mapping()
    .rename("embedding.weight", "model.embed_tokens.weight")
    .pad("embedding.weight")
    .rename("norm.weight", "model.norm.weight")
    .rename("blocks.*.attention_norm.weight", "model.layers.*.input_layernorm.weight")
    .rename("blocks.*.mlp_norm.weight", "model.layers.*.post_attention_layernorm.weight")
    .rename("blocks.*.out.weight", "model.layers.*.self_attn.o_proj.weight")
    .rename("blocks.*.down.weight", "model.layers.*.mlp.down_proj.weight")
    .fuse("blocks.*.gate_up.weight", [f"model.layers.*.mlp.{name}_proj.weight" for name in ("gate", "up")])
    .fuse(
        "blocks.*.qkv.weight",
        [f"model.layers.*.self_attn.{name}_proj.weight" for name in "qkv"],
        groups=config.num_key_value_heads,
    )
)
model = DistributedDataParallel(FusedLlama(config))
golden.load_weights(model, mapping=mapping)

tokens, targets, row, position = pack(golden.samples(dp_rank=dist.get_rank(), dp_size=dist.get_world_size()))
logits = model(tokens, row, position)
loss_sum = F.cross_entropy(logits, targets, reduction="sum")
(loss_sum * dist.get_world_size() / golden.num_targets).backward()

report = golden.check(model, loss_sum=loss_sum, logits=logits, positions=(row, position), mapping=mapping)
if dist.get_rank() == 0:
    print(report)
dist.destroy_process_group()
report.raise_for_failure()
