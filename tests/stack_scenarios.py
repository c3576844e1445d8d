"""Loops under DeepSpeed and FSDP1, as users write them. test_stacks.py runs this once for each rank count.

python tests/stack_scenarios.py FOLDER RANKS [WORD...] runs the scenarios whose names hold a word.
"""

import contextlib
import copy
import datetime
import gc
import os
import sys
from collections import defaultdict
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from layouts_by_hand import megatron, relaid, torchtitan
from own_loop_scenarios import (
    backward,
    failing,
    fails,
    mean_over_ranks,
    passes,
    place,
    recorded,
    run_scenarios,
    scramble,
)
from support import LLAMA
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision, ShardingStrategy
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

import gradsnap
from gradsnap.integrations.trainer import check_trainer
from gradsnap.launch import collective

SCENARIOS = defaultdict(dict)
PLANTED = "model.layers.1.mlp.up_proj.weight"


def on(*sizes, **variants):
    def register(function):
        for size in sizes:
            for name, arguments in (variants or {"": ()}).items():
                SCENARIOS[size][f"{function.__name__} {name}".strip()] = (function, *arguments)
        return function

    return register


class Zero:
    """An engine that starts from wrong weights."""

    def __init__(self, golden, stage, dtype="fp32", zero=None, config=None):
        import deepspeed

        model = scramble(golden.build_model())
        zero = {"stage": stage, "reduce_bucket_size": 5000, "allgather_bucket_size": 5000} | (zero or {})
        config = {
            "train_micro_batch_size_per_gpu": 1,
            "gradient_accumulation_steps": 2,
            "gradient_clipping": golden.optimizer_settings.clip,
            "zero_force_ds_cpu_optimizer": False,
            # The norms stay gathered, and the matrices do not.
            "zero_optimization": zero | {"stage3_param_persistence_threshold": 100},
            "bf16": {"enabled": dtype == "bf16-mixed"},
            "fp16": {"enabled": dtype == "fp16-mixed", "initial_scale_power": 10},
        } | (config or {})
        optimizer = golden.build_optimizer(model.parameters())
        self.model = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]
        self.dtype = dtype

    @property
    def loss_scale(self):
        return self.model.optimizer.loss_scale if self.dtype == "fp16-mixed" else 1.0

    def microbatch(self, loss_of, last):
        loss = loss_of(self.model)
        self.model.backward(loss, scale_wrt_gas=False)
        if not last:
            self.model.step()
        return loss

    def step(self):
        self.model.step()
        return self.model.get_global_grad_norm()


class Fsdp1:
    loss_scale = 1.0

    def __init__(self, golden, original, dtype="fp32", options=None):
        model = scramble(golden.build_model())
        self.optimizer = golden.build_optimizer(model.parameters())
        self.model = FullyShardedDataParallel(
            model,
            device_id=torch.device("cpu"),
            use_orig_params=original,
            auto_wrap_policy=ModuleWrapPolicy([type(model.model.layers[0])]),
            mixed_precision=MixedPrecision(torch.bfloat16) if dtype == "bf16-mixed" else None,
            **options or {},
        )
        if not original:
            self.optimizer = golden.build_optimizer(self.model.parameters())
        self.dtype, self.clip = dtype, golden.optimizer_settings.clip

    def microbatch(self, loss_of, last):
        with contextlib.nullcontext() if last else self.model.no_sync():
            loss = loss_of(self.model)
            loss.backward()
        return loss

    def step(self):
        norm = self.model.clip_grad_norm_(self.clip)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return norm


def accumulate(golden, stack, step=1, parts=(0, 1)):
    """Two micro-batches. Returns the global loss."""
    batch, total = golden.batch(*place(), step=step), torch.zeros(())
    for part in parts:
        rows = {name: values[part::2] for name, values in batch.items()}
        loss_of = lambda model, rows=rows: golden.rescale_loss(model(**rows).loss, rows)  # noqa: E731
        total += stack.microbatch(loss_of, last=part == 1).detach()
    return mean_over_ranks(total)


def start(kind, *arguments, inner=False):
    # One flat parameter cannot decay its matrices and spare its norms.
    golden = gradsnap.load(recorded("undecayed" if (kind, arguments[0]) == (Fsdp1, False) else "decayed"))
    stack = kind(golden, *arguments)
    with torch.no_grad():
        stack.model(**golden.batch(*place()))  # leaves weights gathered, which loading must not miss
    golden.load_weights(stack.model.module if inner else stack.model)
    return golden, stack


STACKS = {f"zero{stage}": (Zero, stage) for stage in (1, 2, 3)}
STACKS |= {"fsdp1": (Fsdp1, False), "fsdp1-original": (Fsdp1, True)}
LOW = {f"{name}-bf16": (*stack, "bf16-mixed") for name, stack in STACKS.items()}
LOW |= {f"zero{stage}-fp16": (Zero, stage, "fp16-mixed") for stage in (1, 2, 3)}
OFFLOAD, FP32_GRADIENTS = (
    {"offload_optimizer": {"device": "cpu"}},
    {"data_types": {"grad_accum_dtype": "fp32"}},
)
OTHERS = {
    "zero0": (Zero, 0),
    "zero1-fp32-gradients": (Zero, 1, "bf16-mixed", {}, FP32_GRADIENTS),
    "zero2-fp32-gradients": (Zero, 2, "bf16-mixed", {}, FP32_GRADIENTS),
    "zero2-round-robin": (Zero, 2, "fp32", {"round_robin_gradients": True}),
    "zero2-offload": (Zero, 2, "fp32", OFFLOAD),
    "zero3-offload": (Zero, 3, "fp32", OFFLOAD | {"offload_param": {"device": "cpu"}}),
    "zero3-sub-groups": (Zero, 3, "fp32", {"sub_group_size": 5000}),
    "fsdp1-grad-op": (Fsdp1, True, "fp32", {"sharding_strategy": ShardingStrategy.SHARD_GRAD_OP}),
    "fsdp1-no-shard": (Fsdp1, True, "fp32", {"sharding_strategy": ShardingStrategy.NO_SHARD}),
}


@on(3, **STACKS, round_robin=(Zero, 2, "fp32", OFFLOAD | {"round_robin_gradients": True}))
@on(2, **STACKS, **LOW, **OTHERS)
def trains(kind, *arguments):
    # On three ranks, DeepSpeed is given without its engine.
    inner = kind is Zero and collective.world_size() == 3
    golden, stack = start(kind, *arguments, inner=inner)
    model = stack.model.module if inner else stack.model
    for step in (1, 2):
        loss = accumulate(golden, stack, step)
        passes(
            golden.check(model, loss=loss, dtype=stack.dtype, loss_scale=stack.loss_scale),
            ["logits" if step == 1 else "step2/logits"],
        )
        norm = stack.step()
        report = golden.check_update(model, grad_norm=norm)
        passes(report, [t.name for t in report.tensors if norm is None and "grad_norm" in t.name])


def own_gradient(stack):
    """This rank's range of one gradient and where it starts, found through the library alone."""
    if isinstance(stack, Fsdp1):
        flat = stack.model.model.layers[1]._handle.flat_param
        info = flat._shard_param_infos[flat._fqns.index("mlp.up_proj.weight")]
        if not info.in_shard:
            return None
        return flat.grad[info.offset_in_shard :][: info.numel_in_shard], info.intra_param_start_idx
    from deepspeed.utils import safe_get_local_grad

    parameter = stack.model.module.get_parameter(PLANTED)
    if hasattr(parameter, "ds_id"):
        start = collective.rank() * parameter.ds_tensor.numel()
        return safe_get_local_grad(parameter)[: parameter.ds_numel - start], start
    if not (fragment := parameter._hp_mapping):
        return None
    gradient = fragment.get_lp_grad_fragment(parameter._index_in_param_group)
    return gradient.view(-1), fragment.lp_fragment_address.start


@on(2, 3, **STACKS)
def one_percent_in_one_ranks_range_is_located(kind, *arguments):
    golden, stack = start(kind, *arguments)
    accumulate(golden, stack)
    own = own_gradient(stack)
    spans = collective.gather(own and (own[1], own[1] + len(own[0]) - 1))
    culprit = max(rank for rank, span in enumerate(spans) if span)
    if collective.rank() == culprit:
        own[0].mul_(1.01)
    report = golden.check(stack.model)
    first, last = (at // 32 for at in spans[culprit])
    whole = (first, last) == (0, 49)
    fails(report, f"{PLANTED}: 1.01" if whole else f"rows {first} to {last} are wrong, held by")
    assert whole or str(culprit) in str(report).partition("held by")[2].partition(";")[0]
    assert failing(report) == {f"grad/{PLANTED}"}


@on(2, zero2=(Zero, 2), zero3=(Zero, 3), fsdp1=(Fsdp1, True))
def a_wrong_learning_rate_fails_the_update(kind, *arguments):
    golden, stack = start(kind, *arguments)
    accumulate(golden, stack)
    assert golden.check(stack.model).passed
    if collective.rank() == 1:
        for group in (stack.model if kind is Zero else stack).optimizer.param_groups:
            group["lr"] *= 1.01
    stack.step()
    fails(golden.check_update(stack.model), "update")


@on(2, zero1=(1,), zero2=(2,), zero3=(3,))
def zero_without_gradients_could_not_run(stage):
    golden, stack = start(Zero, stage)
    for _ in ("before the first backward pass", "after the step"):
        with pytest.raises(gradsnap.CouldNotRun, match=r"between a step's last engine.backward"):
            golden.check(stack.model)
        accumulate(golden, stack)
        stack.step()
    stack.model.destroy()
    if stage < 3:
        with pytest.raises(gradsnap.CouldNotRun, match="destroyed"):
            golden.check(stack.model.module)


@on(2)
def weights_that_missed_the_master_copies_fail():
    golden = gradsnap.load(recorded("decayed"))
    stack = Zero(golden, 2)
    stack.model.module.load_state_dict(golden.build_model().state_dict())
    accumulate(golden, stack)
    assert {name.split("/")[0] for name in failing(golden.check(stack.model))} == {"weight"}


@on(2)
def a_model_that_zero_3_has_already_cut_gets_the_right_optimizer():
    import deepspeed

    golden = gradsnap.load(recorded("decayed"))
    model = golden.build_model()
    sizes = lambda: [len(g["params"]) for g in golden.build_optimizer(model.parameters()).param_groups]  # noqa: E731
    whole = sizes()
    deepspeed.zero.Init(module=model, dtype=torch.float32)
    assert sizes() == whole and not model.lm_head.weight.numel()


@on(2)
def stage_0_loads_its_master_copies():
    golden, stack = start(Zero, 0, "bf16-mixed")
    for step in (1, 2):
        accumulate(golden, stack, step)
        report = golden.check(stack.model, dtype="bf16-mixed")
        assert report.passed, str(report)
        stack.step()


@on(2, flat=(False,), original=(True,))
def fsdp1_out_of_reach_could_not_run(original):
    golden, stack = start(Fsdp1, original)
    for call in (golden.check, golden.load_weights):
        with pytest.raises(gradsnap.CouldNotRun, match="outermost FullyShardedDataParallel"):
            call(stack.model.module)
        summoned = FullyShardedDataParallel.summon_full_params(stack.model)
        with summoned, pytest.raises(gradsnap.CouldNotRun, match="outside summon_full_params"):
            call(stack.model)
    with pytest.raises(gradsnap.InputError, match="decays only matrices"):
        gradsnap.load(recorded("decayed")).build_optimizer(stack.model.parameters())
    accumulate(golden, stack, parts=[0])
    with pytest.raises(gradsnap.CouldNotRun, match="no_sync"):
        golden.check(stack.model)


@on(2, **{name: (name,) for name in ("fsdp1", "zero1", "zero2", "zero3")})
def built_in(strategy):
    """On these ranks, as under torchrun. The loss scale starts too high, so fp16 must repeat a pass."""
    with (
        mock.patch.dict(os.environ, MASTER_ADDR="127.0.0.1"),
        mock.patch("gradsnap.sources.builtin.step.INITIAL_LOSS_SCALE", 2.0**22),
    ):
        options = {"dtype": "fp32,bf16-mixed,fp16-mixed", "nproc": 2, "accumulate": 2, "device": "cpu"}
        reports = gradsnap.verify(recorded("decayed"), strategy=strategy, **options)
    assert len(reports) == 3
    for report in reports:
        assert report.passed and "step2/update/model.norm.weight" in {t.name for t in report.tensors}, str(
            report
        )


def zero_trainer(golden, stage, config=None, **arguments):
    from accelerate.state import AcceleratorState, PartialState
    from transformers import Trainer, TrainingArguments

    AcceleratorState._reset_state(reset_partial_state=True)
    # Left to itself on a CPU, Accelerate takes each of DeepSpeed's ranks for the only one.
    with mock.patch.dict(os.environ, ACCELERATE_USE_DEEPSPEED="true"):
        PartialState(backend="gloo")
    arguments["accelerator_config"] = {"use_configured_state": True}
    automatic = ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping")
    buckets = dict.fromkeys(("reduce_bucket_size", "allgather_bucket_size"), 5000)
    config = (
        dict.fromkeys(automatic, "auto") | {"zero_optimization": {"stage": stage, **buckets}} | (config or {})
    )
    model = golden.build_model()
    arguments |= {
        "gradient_accumulation_steps": 2,
        "max_steps": 1,
        "disable_tqdm": True,
        "optim": "adamw_torch",
    }
    return Trainer(model, TrainingArguments(recorded("trainer"), deepspeed=config, **arguments))


@on(2, zero1=(1,), zero2=(2,), zero3=(3,))
def the_trainer_under_deepspeed(stage):
    from transformers.integrations.deepspeed import unset_hf_deepspeed_config

    golden = gradsnap.load(recorded("decayed"))
    for honest in (True, False)[: 1 + (stage == 2)]:
        trainer = zero_trainer(golden, stage, average_tokens_across_devices=honest)
        report = check_trainer(trainer, golden)
        unset_hf_deepspeed_config()
        passes(report, ["logits"]) if honest else fails(report)
        assert (trainer.deepspeed.zero_optimization_stage(), trainer.deepspeed.global_steps) == (stage, 0)
        assert trainer.args.world_size == 2


@on(2)
def the_trainer_finds_deepspeeds_loss_scale():
    golden = gradsnap.load(recorded("decayed"))
    scaled = lambda power: zero_trainer(  # noqa: E731
        golden, 2, {"fp16": {"enabled": True, "initial_scale_power": power}}, fp16=True
    )
    passes(check_trainer(scaled(8), golden, dtype="fp16-mixed"), ["logits"])
    with pytest.raises(gradsnap.CouldNotRun, match="initial_scale_power"):
        check_trainer(scaled(30), golden, dtype="fp16-mixed")


def rank_main(rank, size, words):
    import deepspeed

    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size), LOCAL_WORLD_SIZE=str(size))
    store = dist.FileStore(str(recorded(f"store-{os.getppid()}")), size)
    dist.init_process_group(
        "gloo", store=store, rank=rank, world_size=size, timeout=datetime.timedelta(minutes=2)
    )
    deepspeed.init_distributed("gloo")
    run_scenarios(
        {name: call for name, call in SCENARIOS[size].items() if any(word in name for word in words)}
    )


@on(2)
def a_mapping_is_inferred_across_ranks():
    """Megatron's layout under tensor parallelism. The second rank's share of the vocabulary is all padding."""
    golden, (rank, size) = gradsnap.load(LLAMA), place()
    reference = golden.build_model()
    backward(golden, reference, (0, 1))
    model = relaid(reference, lambda tensors: megatron(tensors, rank, size, vocabulary=512))
    inferred = gradsnap.Mapping.infer(model, golden)
    assert not inferred.unresolved and len(set(collective.gather(str(inferred)))) == 1, str(inferred)
    assert golden.check(model, mapping=eval(str(inferred))).passed
    twice = relaid(reference, lambda tensors: megatron(tensors, 0, size))
    assert any("only part" in line for line in gradsnap.Mapping.infer(twice, golden).unresolved)


@on(2)
def a_permuted_mapping_serves_flat_ranges():
    golden = gradsnap.load(LLAMA)
    right = relaid(golden.build_model(), torchtitan)
    mapping = gradsnap.Mapping.infer(right, golden)
    model = FullyShardedDataParallel(scramble(copy.deepcopy(right)), device_id=torch.device("cpu"))
    with pytest.raises(gradsnap.InputError, match="before wrapping"):
        gradsnap.Mapping.infer(model, golden)
    golden.load_weights(model, mapping=mapping)
    with FullyShardedDataParallel.summon_full_params(model):
        assert all(torch.equal(model.module.get_parameter(n), p) for n, p in right.named_parameters())


def main():
    """The ranks are forked, since importing costs each of them more than all its scenarios."""
    os.environ["DS_ACCELERATOR"] = "cpu"
    torch.set_num_threads(1)
    import deepspeed
    import transformers.models.llama.modeling_llama
    import transformers.trainer  # noqa: F401

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # it would be compiled
    deepspeed.get_accelerator().is_fp16_supported = lambda: True  # torch computes it on any CPU
    gc.freeze()  # DeepSpeed collects many times for each engine
    size = int(sys.argv[2])
    torch.multiprocessing.start_processes(rank_main, (size, sys.argv[3:] or [""]), size, start_method="fork")


if __name__ == "__main__":
    main()
