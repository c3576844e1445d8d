"""Four faults of DeepSpeed 0.20.3, without gradsnap. A CPU will do.

    torchrun --standalone --nproc-per-node 2 tools/deepspeed_faults.py

Every rank has the same input, so the average over ranks should be one process's gradient.
"""

import argparse
import copy
import os
import tempfile

import torch
import torch.distributed as dist
from torch import nn

os.environ["DS_ACCELERATOR"] = "cpu"
import deepspeed
from deepspeed.checkpoint import ds_to_universal
from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_grad

INPUT = torch.linspace(-1, 1, 16)[None]


def after_backward(**config):
    """A plain model and an engine on a copy of it, each after one backward pass."""
    torch.manual_seed(0)
    plain = nn.Sequential(*(nn.Linear(16, 16, bias=False) for _ in range(4)))
    model = copy.deepcopy(plain)
    config |= {"train_micro_batch_size_per_gpu": 1, "zero_allow_untested_optimizer": True}
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config | {"gradient_clipping": 0})[
        0
    ]
    plain(INPUT).sum().backward()
    engine.backward(engine(INPUT.to(model[0].weight.dtype)).sum())
    return plain, engine


def say(text):
    if dist.get_rank() == 0:
        print(text, flush=True)


def round_robin(enabled):
    """The functions that read ZeRO's fragments take the parameters in the order before the round robin."""
    plain, engine = after_backward(zero_optimization={"stage": 2, "round_robin_gradients": enabled})
    pairs = list(zip(engine.parameters(), plain.parameters(), strict=True))
    weights = sum(not torch.allclose(safe_get_full_fp32_param(own), right) for own, right in pairs)
    gradients = sum(not torch.allclose(safe_get_full_grad(own), right.grad) for own, right in pairs)
    say(
        f"round_robin_gradients={enabled}: of {len(pairs)} parameters, safe_get_full_fp32_param is wrong for "
        f"{weights}, and safe_get_full_grad for {gradients}"
    )


def fp16(stage):
    """Without ZeRO, engine.backward does not scale the loss, and engine.step still divides by the scale."""
    plain, engine = after_backward(
        fp16={"enabled": True, "loss_scale": 8}, zero_optimization={"stage": stage}
    )
    engine.step()
    moved = (plain[0].weight - engine.module[0].weight).norm() / plain[0].weight.grad.norm()
    say(f"fp16, loss scale 8, stage {stage}: SGD moves {moved:.3f} × as far as it should")


def universal_checkpoint(stage):
    """Two parameter groups, saved after one step. Each should keep its weight decay, and then count step 2."""

    def new_engine(**config):
        model = nn.Linear(16, 16)
        groups = [
            {"params": [model.weight], "weight_decay": 0.1},
            {"params": [model.bias], "weight_decay": 0.0},
        ]
        config |= {
            "train_micro_batch_size_per_gpu": 1,
            "zero_optimization": {"stage": stage, "reduce_bucket_size": 1000},
        }
        return deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(groups), config=config)[0]

    def step(engine):
        engine.backward(engine(INPUT).sum())
        engine.step()
        return engine

    with tempfile.TemporaryDirectory() as own:
        dist.broadcast_object_list(folders := [own])
        step(new_engine()).save_checkpoint(folders[0], "saved")
        if dist.get_rank() == 0:
            ds_to_universal.main(
                argparse.Namespace(
                    input_folder=f"{own}/saved", output_folder=f"{own}/universal", num_extract_workers=1,
                    num_merge_workers=1, keep_temp_folder=False, strict=True, inject_missing_state=True,
                )
            )  # fmt: skip
        dist.barrier()
        engine = new_engine(checkpoint={"load_universal": True})
        engine.load_checkpoint(folders[0], "universal")
        adam = step(engine).basic_optimizer
    decays, counts = (
        [g["weight_decay"] for g in adam.param_groups],
        [int(s["step"]) for s in adam.state.values()],
    )
    say(f"universal checkpoint, stage {stage}: weight decays {decays}, step counts {counts}")


if __name__ == "__main__":
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # it would be compiled
    deepspeed.get_accelerator().is_fp16_supported = lambda: True  # torch computes it on any CPU
    deepspeed.init_distributed("gloo")
    for enabled in (False, True):
        round_robin(enabled)
    for stage in (1, 0):
        fp16(stage)
    for stage in (2, 3):
        universal_checkpoint(stage)
    dist.barrier()
    os._exit(0)  # the ranks may hang on their way out
