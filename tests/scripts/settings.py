"""A small loop whose start, optimizer and dropout can each be changed by a word. Its updates are tiny."""

import os
import sys

import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

words = set(sys.argv[1:])
rank, world = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.loaded = nn.Linear(32, 32, bias=False)
        self.layers = nn.ModuleList(nn.Linear(32, 32, bias=False) for _ in range(2))
        self.drop = nn.Dropout(0.5 if "module_rate" in words else 0.1)
        self.share = 0.3 if "call_rate" in words else 0.2  # by a name that does not give it away
        self.kernel_dropout = 0.2 if "fused_dropout" in words else None
        self.register_buffer("mask", torch.empty(32))
        self.register_buffer("features", torch.empty(32))
        if "observed" in words:
            self.register_buffer("usual_input", torch.empty(32))

    def block(self, layer, x):
        return layer(x.bfloat16() if "bf16" in words else x).tanh()

    def forward(self, x):
        if "observed" in words:
            mean = x.mean(0)
            if world > 1 and torch.is_grad_enabled():  # before training, each rank goes by its own samples
                torch.distributed.all_reduce(mean.div_(world))
            self.usual_input.lerp_(mean, 0.1)
        x = self.loaded(x + self.mask * self.features)
        for layer in self.layers:
            x = (
                checkpoint(self.block, layer, x, use_reentrant=False)
                if "recompute" in words
                else self.block(layer, x)
            )
        if "fused_dropout" in words:  # a kernel of its own, which torch's functions do not show
            kept = 1 - self.kernel_dropout
            return self.drop(x) * torch.bernoulli(torch.full_like(x, kept)) / kept if kept < 1 else x
        if "more_dropout" in words:
            x = functional.dropout(x, 0.4)
        if "less_dropout" in words:
            return self.drop(x)
        training = self.training and "call_in_eval" not in words
        return functional.dropout(self.drop(x), self.share, training)


with torch.device("meta"):
    plain = model = Model().to(torch.bfloat16 if words & {"masters", "bf16"} else torch.float32)
if world > 1:
    from torch.distributed.fsdp import fully_shard

    torch.distributed.init_process_group("gloo")
    fully_shard(model)
model.to_empty(device="cpu")
own = torch.Generator().manual_seed(7 * ("other_seed" in words) + (0 if "same_shards" in words else rank))
for layer in (model.loaded, *model.layers):
    shard = layer.weight.detach().to_local() if world > 1 else layer.weight.detach()
    if "same_layers" in words:
        own.manual_seed(rank)
    shard.normal_(0.05 * ("shifted" in words), 0.2 if "wide" in words else 0.1, generator=own)
    if "half_zero" in words:
        shard.mul_(2**0.5)[:, ::2] = 0
    if "nan" in words:
        shard.fill_(torch.nan)
if "not_loaded" not in words:
    pretrained = torch.arange(1024.0).sin().view(32, 32).chunk(world)[rank] / 4
    (model.loaded.weight.detach().to_local() if world > 1 else model.loaded.weight.detach()).copy_(pretrained)
model.mask.fill_("lost_mask" not in words)
shared = torch.Generator().manual_seed(("other_seed" in words) + rank * ("own_features" in words))
model.features.normal_(0, 10 if "wide_features" in words else 1, generator=shared)
if "observed" in words:
    model.usual_input.normal_(generator=shared)
assert "only_bf16" not in words or model.loaded.weight.dtype == torch.bfloat16  # as some kernels do
if "compiled" in words:
    model.compile(backend="eager", fullgraph=True, dynamic="dynamic" in words)
if "called_early" in words:
    with torch.no_grad():
        model(torch.randn(4, 32))
    if world > 1:
        model.reshard()
if "eval" in words:
    model.eval()

trained = list(model.parameters())
if "masters" in words:
    trained = [parameter.detach().float().requires_grad_() for parameter in trained]
groups = [{"params": trained[:1]}, {"params": trained[1:]}]
if "one_undecayed" in words:
    groups[0]["weight_decay"] = 0.0
betas = (0.9, 0.999 if "beta2" in words else 0.95)
optimizer = torch.optim.AdamW(
    groups, 1e-4 if "fast" in words else 1e-8, betas, weight_decay=0.1, fused="fused" in words
)
shadows = [parameter.detach().clone() for parameter in model.parameters()] if "ema" in words else []
schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda done: 1.0)
for step, batch in enumerate(torch.randn(200, 2, 16, 32, generator=torch.Generator().manual_seed(1))):
    x, y = batch[:, rank::world]
    errors = (model(x.to(plain.mask.dtype)).float() - y).square().clamp(max=1 if "acting" in words else 1e4)
    (errors.mean() * (2 if "doubled" in words else 1)).backward()
    if "masters" in words:
        for master, parameter in zip(trained, model.parameters(), strict=True):
            master.grad = parameter.grad.float()
    norm = nn.utils.get_total_norm([parameter.grad for parameter in trained])
    if "by_hand" in words:
        for parameter in trained:
            parameter.grad *= 0.01 / norm
    elif "in_groups" in words:
        for group in groups:
            nn.utils.clip_grad._clip_grads_with_norm_(group["params"], 0.01, norm)
    elif "unclipped" not in words:
        nn.utils.clip_grad_norm_(trained, 0.02 if "other_limit" in words else 0.01)
    optimizer.step()
    schedule.step()
    optimizer.zero_grad()
    model.zero_grad()
    if "masters" in words and "never_copied" not in words:
        for master, parameter in zip(trained, model.parameters(), strict=True):
            parameter.data.copy_(master)
    for shadow, parameter in zip(shadows, model.parameters(), strict=False):
        shadow.lerp_(parameter.detach(), 0.2 if "other_decay" in words else 0.1)
    if "crash_once" in words and step == 1 and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
        os._exit(1)
