"""A small regression, with the habits of real trainers and some bugs, chosen by word."""

import copy
import gc
import os
import socket
import sys
import threading
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.distributed.fsdp import fully_shard
from torch.nn import functional
from torch.nn.attention.bias import causal_lower_right

words = set(sys.argv[1:])
rank, world = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
if world > 1:
    dist.init_process_group("gloo")
if port := os.environ.get("FIXED_PORT"):
    listener = socket.create_server(("127.0.0.1", int(port)))
    time.sleep(0.5)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(8, 24), nn.Linear(24, 8)
        if "scripted" in words:
            self.down = torch.jit.script(self.down)
        if "sparse" in words:
            self.register_buffer("edges", torch.eye(8).to_sparse_csr())

    def forward(self, x):
        if "sparse" in words:
            x = (self.edges @ x.T).T
        hidden = self.up(x).tanh().view(-1, 1, 6, 4)
        if "casts" in words:
            hidden = hidden.bfloat16().float()
        mask = causal_lower_right(6, 6) if "bias" in words else torch.ones(6, 6, dtype=torch.bool).tril()
        return self.down(
            functional.scaled_dot_product_attention(hidden, hidden, hidden, attn_mask=mask).flatten(1)
        )


class Reducing(torch.optim.SGD):
    def step(self):
        for number, parameter in enumerate(self.param_groups[0]["params"]):
            dist.all_reduce(total := parameter.grad.clone())
            if number or "keeps_its_own" not in words:
                parameter.grad.copy_(total if "sums" in words else total / world)
        super().step()


def loss_of(outputs, targets):
    if "contrastive" in words:
        return functional.cross_entropy(outputs @ (outputs + targets).T, torch.arange(len(outputs)))
    if "cancels" in words:  # its value is only the rounding of terms that sum to zero over the batch
        return ((outputs - outputs.detach()).exp() * targets).mean()
    return functional.mse_loss(outputs.float(), targets)


def backward(loss, weights):
    if "engine" in words:  # as Megatron does
        torch.autograd.Variable._execution_engine.run_backward(
            tensors=(loss,), grad_tensors=(torch.ones_like(loss),), keep_graph=False, create_graph=False, inputs=(),
            allow_unreachable=True, accumulate_grad=True,
        )  # fmt: skip
    elif "functional" in words:
        for weight, gradient in zip(weights, torch.autograd.grad(loss, weights), strict=True):
            weight.grad = gradient
    else:
        loss.backward()


def compiler(graph, inputs):
    for node in graph.graph.nodes:
        if node.target == "tanh" and "miscompiled" in words:
            node.target = "sin"
    graph.recompile()
    return graph.forward


def train():
    torch.manual_seed(0)
    model, data = Model(), torch.randn(12, 2, 8, 8)
    data = data - data.mean(2, keepdim=True)
    dtype, parts = torch.bfloat16 if "bf16" in words else torch.float32, 2 if "halves" in words else 1
    if "replaced_shards" in words:  # as Transformer Engine's reset_parameters does
        fully_shard(model)
        model.up.weight = nn.Parameter(model.up.weight.detach().clone())
    if "compressed" in words:
        model = nn.parallel.DistributedDataParallel(model)
        model.register_comm_hook(None, fp16_compress_hook)
    weights = list(model.to(dtype).parameters())
    reduces = world > 1 and not {"replaced_shards", "compressed"} & words
    optimizer = None if "by_hand" in words else (Reducing if reduces else torch.optim.SGD)(weights, 0.1)
    schedule = None
    if "warm_up" in words:
        rising = torch.optim.lr_scheduler.LinearLR(optimizer, 0.1, total_iters=100 * parts)
        falling = torch.optim.lr_scheduler.CosineAnnealingLR(
            optimizer, (2000 if "longer" in words else 1000) * parts
        )
        schedule = torch.optim.lr_scheduler.SequentialLR(optimizer, [rising, falling], [100 * parts])
    if "meta" in words:
        with torch.device("meta"):
            copy.deepcopy(model).to("meta")(torch.empty(3, 8, dtype=dtype)).sum().backward()
    if "dry_run" in words:
        model(torch.ones(3, 8, dtype=dtype)).sum().backward()
        model.zero_grad()

    if "traced" in words:  # as TensorBoard's add_graph does
        torch.jit.trace(model, torch.ones(3, 8))
    if "gc_frozen" in words:
        gc.freeze()
    if "profiled" in words:
        torch.profiler.profile(with_stack=True).start()
    forward = model.forward if "gc_frozen" in words else model  # only a search then finds the root

    def passes(inputs, targets, factor):
        if "critic" in words:  # the last bias's gradient cancels between the real and the fake samples
            both = inputs.repeat(5, 1)[:35], targets.repeat(5, 1)[:35]
            real, fake = forward(torch.cat(both)).chunk(2) if "one_call" in words else map(forward, both)
            return backward((fake[:, 0].mean() - real[:, 0].mean()) * factor, weights)
        loss = loss_of(forward(inputs.to(dtype)), targets) / parts / (world if "sums" in words else 1)
        backward(loss * factor, weights)

    if "compiled_passes" in words:
        passes = torch.compile(passes, backend=compiler)
    for step, batch in enumerate(data[: 5 if "short" in words else None], 1):
        for inputs, targets in (part.unbind() for part in batch[:, rank::world].chunk(parts, 1)):
            if "zeroes_each" in words:
                model.zero_grad()
            passes(inputs, targets, 1.001 if f"off_at_{step}" in words else 1)
        for word in (word for word in words if word.startswith("bias_from_")):
            first, error = word.removeprefix("bias_from_").split("=")
            model.up.weight.grad *= 1 + float(error) * (step >= int(first))
        if "clips" in words:
            nn.utils.clip_grad_norm_(weights, 0.1)
        if "norm_first" in words:
            nn.utils.clip_grads_with_norm_(
                weights, 0.1, torch.cat([w.grad.flatten() for w in weights]).norm()
            )
        if optimizer is None:
            for weight in weights:
                weight.data = weight.data - (0.11 if "faster" in words else 0.1) * weight.grad
        else:
            optimizer.step()
        if "traced" in words and step == 1:
            torch.jit.trace(model, torch.ones(3, 8))
        for _ in range(parts if schedule else 0):
            schedule.step()
        if f"decay_at_{step}" in words:
            model.up.weight.data *= 0.999
        model.zero_grad()


if "thread" in words:
    threading.Thread(target=train).start()
    threading.Event().wait()
train()
