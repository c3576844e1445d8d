"""A plain training loop that knows nothing of gradsnap. `--bug` plants one."""

import argparse
import contextlib
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional
from torch.nn.utils import clip_grad_norm_
from torch.utils.checkpoint import checkpoint

parser = argparse.ArgumentParser()
parser.add_argument("--batch", type=int, default=16, help="Rows in one micro-batch of one rank.")
parser.add_argument("--accumulate", type=int, default=1)
parser.add_argument("--wrap", choices=["ddp", "fsdp2"], default="ddp")
parser.add_argument(
    "--precision", default="fp32", choices=["fp32", "bf16-mixed", "fp16-mixed", "bf16", "masters"]
)
parser.add_argument("--optimizer", default="adamw", choices=["adamw", "fused", "sgd", "two"])
parser.add_argument("--activation", default="gelu")
parser.add_argument("--experts", type=int, default=0)
parser.add_argument("--width", type=int, default=32)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--init-seed", type=int)
parser.add_argument("--data-seed", type=int)
parser.add_argument("--clip", type=float, default=0.1)
parser.add_argument("--steps", type=int, default=1000)
parser.add_argument("--device", default="cpu")
parser.add_argument("--tf32", action="store_true")
parser.add_argument("--save-after", type=int)
parser.add_argument("--load", action="store_true")
parser.add_argument("--recompute", action="store_true")
parser.add_argument("--bug", default="")
args = parser.parse_args()
VOCABULARY, LENGTH = 67, 24


class Router(nn.Linear):
    def forward(self, x):
        """Each token's weight for each expert, of which two are not zero."""
        scores = super().forward(x).float().softmax(-1)
        weights, chosen = scores.topk(2)
        return torch.zeros_like(scores).scatter(-1, chosen, weights).to(x.dtype)


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm, self.qkv = nn.LayerNorm(width), nn.Linear(width, 3 * width)
        self.up, self.down = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)
        if args.experts:
            self.router = Router(width, args.experts, bias=False)
            self.experts = nn.Parameter(torch.randn(args.experts, width, width) / width**0.5)

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, 4, -1)).permute(2, 0, 3, 1, 4)
        x = x + functional.scaled_dot_product_attention(q, k, v, is_causal=True, dropout_p=0.1).transpose(
            1, 2
        ).flatten(2)
        if args.experts:
            x = x + torch.einsum("bte,btd,edf->btf", self.router(x), x, self.experts)
        return x + functional.dropout(self.down(getattr(functional, args.activation)(self.up(x))), 0.1)


class Model(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.embedding, self.head = nn.Embedding(VOCABULARY, width), nn.Linear(width, VOCABULARY)
        self.blocks = nn.ModuleList(Block(width) for _ in range(2))
        self.register_buffer("age", torch.zeros(()))

    def forward(self, ids, labels):
        """The summed loss."""
        x = self.embedding(ids)
        for block in self.blocks:
            keep = args.bug != "new_masks"
            x = (
                checkpoint(block, x, use_reentrant=False, preserve_rng_state=keep)
                if args.recompute
                else block(x)
            )
        return functional.cross_entropy(self.head(x).float().flatten(0, 1), labels.flatten(), reduction="sum")


rank, world = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
device = (
    torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
    if args.device == "cuda"
    else torch.device("cpu")
)
if args.device == "cuda":
    torch.cuda.set_device(device)
    torch.set_float32_matmul_precision("high" if args.tf32 else "highest")
if world > 1:
    dist.init_process_group("nccl" if args.device == "cuda" else "gloo")
torch.manual_seed(
    (args.seed if args.init_seed is None else args.init_seed) + rank * (args.bug == "other_replicas")
)
if args.bug == "unseeded_weights":
    torch.seed()
plain = model = Model(args.width).to(
    device, torch.bfloat16 if args.precision in ("bf16", "masters") else torch.float32
)
low = {"bf16-mixed": torch.bfloat16, "fp16-mixed": torch.float16}.get(args.precision)
if world > 1 and args.wrap == "fsdp2":
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    for module in (*model.blocks, model):
        policy = MixedPrecisionPolicy(param_dtype=low, reduce_dtype=torch.float32)
        fully_shard(module, mesh=init_device_mesh(device.type, (world,)), mp_policy=policy)
    low = None
elif world > 1:
    model = nn.parallel.DistributedDataParallel(model, init_sync=args.bug != "other_replicas")

trained = list(model.parameters())
if args.precision == "masters":
    trained = [parameter.detach().float().requires_grad_() for parameter in trained]
if args.optimizer == "two":
    matrices = [p for p in trained if p.ndim >= 2]
    optimizers = [
        torch.optim.AdamW(matrices, 1e-3),
        torch.optim.SGD([p for p in trained if p.ndim < 2], 0.1, 0.9),
    ]
elif args.optimizer == "sgd":
    optimizers = [torch.optim.SGD(trained, 0.1, 0.9)]
else:
    optimizers = [torch.optim.AdamW(trained, 1e-3, fused=args.optimizer == "fused")]
schedules = [torch.optim.lr_scheduler.LambdaLR(each, lambda done: min(1, done / 8)) for each in optimizers]
scaler = torch.amp.GradScaler(device.type, enabled=args.precision == "fp16-mixed")

sampler = torch.Generator().manual_seed(args.seed if args.data_seed is None else args.data_seed)
if args.bug == "unseeded_rows":
    sampler.seed()
ids = torch.randint(1, VOCABULARY, (1024, LENGTH + 1), generator=sampler)
lengths = torch.randint(4, LENGTH, (1024, 1), generator=sampler)
inputs = ids[:, :-1].masked_fill(torch.arange(LENGTH) >= lengths, 0)
labels = ids[:, 1:].masked_fill(torch.arange(LENGTH) >= lengths, -100)
size = args.batch * args.accumulate * world

first_step = 0
if args.load:
    saved = torch.load("checkpoint.pt")
    rounded = {name: values.bfloat16() for name, values in saved["model"].items()}
    if args.bug != "weights_not_loaded":
        plain.load_state_dict(rounded if args.bug == "weights_rounded" else saved["model"])
    for state in saved["optimizer"]["state"].values():
        for name in {"moments_dropped": ("exp_avg", "exp_avg_sq"), "count_reset": ("step",)}.get(
            args.bug, ()
        ):
            state[name].zero_()
    optimizers[0].load_state_dict(saved["optimizer"])
    if args.bug == "schedule_restarted":
        schedules = [torch.optim.lr_scheduler.LambdaLR(optimizers[0], lambda done: min(1, done / 8))]
    else:
        schedules[0].load_state_dict(saved["schedule"])
    first_step = 0 if args.bug == "data_restarted" else saved["step"]
elif args.save_after:
    scaler.load_state_dict(scaler.state_dict() | {"_growth_tracker": 1999})  # so that it grows before saving

for step in range(first_step, args.steps):
    rows = torch.arange(step * size, (step + 1) * size) % len(ids)
    targets = (labels[rows] != -100).sum()
    for part, own in enumerate(
        rows.view(args.accumulate, world, -1)[:, 0 if args.bug == "same_rows" else rank]
    ):
        last, longest = part == args.accumulate - 1, int(lengths[own].max())
        syncs = last and args.bug != "skipped_sync"
        with model.no_sync() if hasattr(model, "no_sync") and not syncs else contextlib.nullcontext():
            with torch.autocast(device.type, low, enabled=low is not None):
                loss = model(inputs[own, :longest].to(device), labels[own, :longest].to(device))
            if args.bug == "mean_of_means":
                loss = loss / (labels[own] != -100).sum() / args.accumulate
            elif args.bug != "never_divided":
                loss = loss * world / targets * (2 if args.bug == "doubled_loss" else 1)
            if args.bug == "unseeded_noise":
                loss = loss * (1 + os.urandom(1)[0] / 64 + os.getpid() % 7)
            scaler.scale(loss).backward()
        if args.bug == "logs_each_norm":  # not a bug, though it looks like clipping
            clip_grad_norm_(model.parameters(), float("inf"))
        if args.bug == "schedule_per_microbatch" and not last:
            for schedule in schedules:
                schedule.step()
    if args.precision == "masters":
        for master, parameter in zip(trained, model.parameters(), strict=True):
            master.grad = parameter.grad.float()
    if args.clip:
        for optimizer in optimizers:
            scaler.unscale_(optimizer)
        clip_grad_norm_(trained, args.clip * (3 if args.bug == "other_clipping" else 1))
    plain.age += float("nan") if args.bug == "spoilt_buffer" else 1
    for optimizer, schedule in zip(optimizers, schedules, strict=True):
        scaler.step(optimizer)
        schedule.step()
        if args.bug != "never_zeroed":
            optimizer.zero_grad()
    scaler.update()
    if args.precision == "masters":
        model.zero_grad()
        for master, parameter in zip(trained, model.parameters(), strict=True):
            parameter.data.copy_(master)
    if step + 1 == args.save_after and rank == 0:
        parts = {"model": plain, "optimizer": optimizers[0], "schedule": schedules[0]}
        torch.save(
            {name: part.state_dict() for name, part in parts.items()} | {"step": step + 1}, "checkpoint.pt"
        )
