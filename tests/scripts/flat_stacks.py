"""A loop under DeepSpeed or FSDP1 that knows nothing of gradsnap. `--bug` plants one."""

import argparse
import os

import torch
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision

parser = argparse.ArgumentParser()
parser.add_argument("stack", choices=["plain", "fsdp1", "fsdp1-flat", "zero0", "zero1", "zero2", "zero3"])
parser.add_argument("--accumulate", type=int, default=1)
parser.add_argument("--precision", choices=["fp32", "bf16", "fp16"], default="fp32")
parser.add_argument("--device", default="cpu")
parser.add_argument("--bug", default="")
args = parser.parse_args()
rank, world, clip = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1)), 0.01
dtype = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}[args.precision]
device = torch.device(args.device, int(os.environ.get("LOCAL_RANK", 0)) if args.device == "cuda" else None)

torch.manual_seed(0)
inner = nn.Sequential(nn.Linear(24, 50), nn.Tanh(), nn.Dropout(), nn.Linear(50, 23)).to(device)
model, data = nn.Sequential(inner), torch.randn(8, 24, 24).to(device)  # a shell, as harnesses add
if args.stack == "plain":
    model = inner
else:
    torch.distributed.init_process_group("nccl" if args.device == "cuda" else "gloo")
if args.stack.startswith("fsdp1"):
    options = {"device_id": device, "use_orig_params": args.stack == "fsdp1"}
    options["mixed_precision"] = MixedPrecision(dtype, torch.float32) if args.precision != "fp32" else None
    inner[0] = FullyShardedDataParallel(inner[0], **options)
    model = FullyShardedDataParallel(model, **options)
optimizer, engine = torch.optim.AdamW(model.parameters()), None
schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda done: (1 + done) / 8)
if args.stack.startswith("zero"):
    import deepspeed

    config = {"train_micro_batch_size_per_gpu": 1, "gradient_accumulation_steps": args.accumulate}
    config |= {"zero_optimization": {"stage": int(args.stack[-1]), "reduce_bucket_size": 1000}}
    config |= {name: {"enabled": args.precision == name} for name in ("bf16", "fp16")}
    config["gradient_clipping"] = clip * (3 if args.bug == "other_clipping" else 1)
    model = engine = deepspeed.initialize(
        model=model, optimizer=optimizer, lr_scheduler=schedule, config=config
    )[0]
    data = data.to(dtype)

for batch in data:
    for rows in batch.view(args.accumulate, world, -1, 24)[:, rank]:
        loss = (model(rows).float() - 1).square().mean()
        if engine is None:
            (loss / args.accumulate).backward()
        else:
            engine.backward(loss / args.accumulate if args.bug == "divided_twice" else loss)
            engine.step()
    if engine is None:
        if args.stack == "plain" or args.bug == "clips_its_shard":
            nn.utils.clip_grad_norm_(model.parameters(), clip)
        else:
            model.clip_grad_norm_(clip)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
