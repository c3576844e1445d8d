"""A small language model for a GPU. Words on the command line turn on CUDA graphs, other kernels, and bugs."""

import contextlib
import sys

import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

WORDS = set(sys.argv[1:])
VOCABULARY, WIDTH, LENGTH, BATCH, EAGER_STEPS = 64, 128, 32, 16, 3
RATE = 0.5 if "more_dropout" in WORDS else 0.1
Linear, low_precision = nn.Linear, contextlib.nullcontext

if "te" in WORDS:
    import transformer_engine.pytorch as te
    from transformer_engine.common.recipe import DelayedScaling

    Linear = te.Linear

    def low_precision():
        return te.autocast(enabled="fp8" in WORDS, recipe=DelayedScaling(amax_history_len=16))


if "triton" in WORDS:
    import triton
    import triton.language as tl

    @triton.jit
    def rotate_rows(x, rotation, out, width: tl.constexpr):
        rows, columns = tl.program_id(0) * 16 + tl.arange(0, 16)[:, None], tl.arange(0, width)
        matrix = tl.load(rotation + columns[:, None] * width + columns[None, :])
        at = rows * width + columns[None, :]
        tl.store(out + at, tl.dot(tl.load(x + at), matrix))


class Rotation(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, rotation):
        ctx.rotation, out = rotation, torch.empty_like(x)
        rotate_rows[(x.numel() // WIDTH // 16,)](x, rotation, out, WIDTH)
        return out

    @staticmethod
    def backward(ctx, gradient):
        return gradient @ ctx.rotation.T, None


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.qkv, self.up, self.down = (
            Linear(WIDTH, 3 * WIDTH, bias=False),
            Linear(WIDTH, WIDTH, bias=False),
            Linear(WIDTH, WIDTH, bias=False),
        )

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, 4, -1)).permute(2, 0, 3, 1, 4)
        x = x + functional.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)
        return x + functional.dropout(self.down(functional.silu(self.up(x))), RATE)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, VOCABULARY)
        self.blocks = nn.Sequential(Block(), Block())
        self.register_buffer("rotation", torch.randn(WIDTH, WIDTH) / WIDTH**0.5)

    def forward(self, ids):
        x = self.embedding(ids)
        x = Rotation.apply(x, self.rotation) if "triton" in WORDS else x @ self.rotation
        return self.head(self.blocks(x))


torch.manual_seed(0)
model = Model().cuda()
optimizer = torch.optim.AdamW(model.parameters(), 1e-3, fused=True, capturable=True)
where = "cpu" if "average_on_cpu" in WORDS else "cuda"
averages = {parameter: parameter.detach().to(where, copy=True) for parameter in model.parameters()}
ids = torch.randint(VOCABULARY, (BATCH * 200, LENGTH + 1), generator=torch.Generator().manual_seed(1))
loader = DataLoader(TensorDataset(ids), BATCH)
static = ids[:BATCH].cuda()
if "graphed_model" in WORDS:
    model = torch.cuda.make_graphed_callables(model, (torch.zeros_like(static[:, :-1]),))
if "compiled" in WORDS:
    model = torch.compile(model, mode="reduce-overhead")


def passes():
    with torch.autocast("cuda", torch.bfloat16, enabled=bool({"bf16", "fp8"} & WORDS)), low_precision():
        logits = model(static[:, :-1])
    functional.cross_entropy(logits.float().flatten(0, 1), static[:, 1:].flatten()).backward()


def update():
    nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    optimizer.step()


graph = None
with torch.cuda.stream(stream := torch.cuda.Stream()):
    stream.wait_stream(torch.cuda.default_stream())
    for step, (batch,) in enumerate(loader, 1):
        if not (graph and "stale_input" in WORDS):
            static.copy_(batch)
        if "scales_frozen" in WORDS:
            for module in model.modules():
                if "scaling_bwd" in getattr(module, "fp8_meta", {}):
                    module.fp8_meta["scaling_bwd"].scale.fill_(1.0)
        if graph is None:
            optimizer.zero_grad()
        if {"graphed_passes", "graphed_step"} & WORDS and step == EAGER_STEPS + 1:
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
                passes()
                if "graphed_step" in WORDS:
                    update()
                    optimizer.zero_grad()
        graph.replay() if graph else passes()
        if not (graph and "graphed_step" in WORDS):
            update()
        if step < 5 or "average_stops" not in WORDS:
            for parameter, average in averages.items():
                average.lerp_(parameter.detach().to(where), 0.1)
