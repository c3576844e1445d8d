"""Training loops as users write them. test_own_loop.py runs all that need N ranks in one torchrun launch.

Every rank runs each scenario, and reports are the same on all, so an assertion fails on all at once.
"""

import datetime
import json
import sys
import traceback
from collections import defaultdict
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from support import ESM, LLAMA
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel as DDP

import gradsnap
from gradsnap.integrations.trainer import check_trainer
from gradsnap.launch import collective

SCENARIOS = defaultdict(dict)


def on(*sizes, **variants):
    """Runs on each number of ranks, once for each named variant if there are any."""

    def register(function):
        for size in sizes:
            for name, value in variants.items():
                SCENARIOS[size][f"{function.__name__}[{name}]"] = (function, value)
            if not variants:
                SCENARIOS[size][function.__name__] = (function,)
        return function

    return register


def recorded(name):
    """A golden that test_own_loop.py recorded before the launch."""
    return Path(sys.argv[1]) / name


def agreed(report):
    assert len(set(collective.gather(str(report)))) == 1
    return report


def passes(report, not_given=()):
    assert agreed(report).passed, str(report)
    assert {t.name for t in report.tensors if t.status == "not_given"} == set(not_given), str(report)


def fails(report, *phrases):
    assert agreed(report).verdict == "fail", str(report)
    assert all(phrase in str(report) for phrase in phrases), str(report)


def failing(report):
    return {tensor.name for tensor in report.tensors if tensor.status == "fail"}


def place():
    return collective.rank(), collective.world_size()


def mean_over_ranks(value):
    values = collective.gather(value.item())
    return sum(values) / len(values)


def backward(golden, model, share=None, step=1, scale=1.0):
    """A right step. Returns what to hand to `check`."""
    output = model(**golden.batch(*(share or place()), step=step))
    loss = golden.rescale_loss(output.loss)
    (loss * scale).backward()
    return {"loss": mean_over_ranks(loss), "logits": output.logits}


def summed_loss(logits, targets):
    return nn.functional.cross_entropy(logits.flatten(0, -2), targets.flatten(), reduction="sum")


def shifted(labels):
    return nn.functional.pad(labels[..., 1:], (0, 1), value=-100)


def cpu_mesh(**sizes):
    return init_device_mesh("cpu", tuple(sizes.values()), mesh_dim_names=tuple(sizes))


def fsdp(model, mesh=None):
    mesh = mesh or cpu_mesh(dp=collective.world_size())
    for layer in model.model.layers:
        fully_shard(layer, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def tensor_parallel(model, mesh):
    plan = {f"self_attn.{name}_proj": ColwiseParallel() for name in "qkv"}
    plan |= {f"mlp.{name}_proj": ColwiseParallel() for name in ("gate", "up")}
    plan |= {"self_attn.o_proj": RowwiseParallel(), "mlp.down_proj": RowwiseParallel()}
    for layer in model.model.layers:
        parallelize_module(layer, mesh, plan)
    return model


def each_layer(model, wrap):
    for index, layer in enumerate(model.model.layers):
        model.model.layers[index] = wrap(layer)
    return model


def checkpointed(model):
    return each_layer(model, checkpoint_wrapper)


def compiled(module):
    return torch.compile(module, backend="eager")


def compiled_mlps(model):
    for layer in model.model.layers:
        layer.mlp = compiled(layer.mlp)
    return model


def scramble(model):
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.mul_(-3)
    return model


def llama(wrap=DDP, source=LLAMA):
    golden = gradsnap.load(source)
    return golden, wrap(golden.build_model())


@on(
    2,
    ddp=DDP,
    fsdp2=fsdp,
    compiled_ddp_checkpointed=lambda model: compiled(DDP(checkpointed(model))),
    ddp_checkpointed_compiled=lambda model: DDP(checkpointed(compiled_mlps(model))),
    fsdp2_checkpointed_compiled=lambda model: fsdp(checkpointed(compiled_mlps(model))),
)
def wrapped_then_loaded(wrap):
    golden = gradsnap.load(LLAMA)
    model = wrap(scramble(golden.build_model()))
    golden.load_weights(model)
    passes(golden.check(model, **backward(golden, model)))


@on(2)
def masked_language_model():
    golden = gradsnap.load(ESM)
    model = DDP(golden.build_model(), find_unused_parameters=True)
    passes(golden.check(model, **backward(golden, model)))


@on(2, 4)
def tensor_parallel_counts_each_sum_once():
    mesh = cpu_mesh(dp=collective.world_size() // 2, tp=2)
    golden, model = llama(lambda model: checkpointed(tensor_parallel(scramble(model), mesh["tp"])))
    if mesh["dp"].size() > 1:
        fsdp(model, mesh["dp"])
    golden.load_weights(model)
    batch = golden.batch(mesh["dp"].get_local_rank(), mesh["dp"].size())
    targets = shifted(batch.pop("labels"))
    logits = model(**batch).logits
    total = summed_loss(logits, targets)
    (total * mesh["dp"].size() / golden.num_targets).backward()
    passes(golden.check(model, loss_sum=total, logits=logits))
    passes(golden.check(model, loss_sum=total), ["logits"])
    fails(golden.check(model, loss_sum=total * (1 + collective.rank() % 2)), "loss")


@on(4)
def hybrid_sharding():
    golden, model = llama(lambda model: fsdp(model, cpu_mesh(replicate=2, shard=2)))
    passes(golden.check(model, **backward(golden, model)))


@on(2)
def fsdp2_left_gathered():
    golden, model = llama(lambda model: fsdp(scramble(model)))
    with torch.no_grad():
        model(**golden.batch())  # the root keeps its gathered weights
    golden.load_weights(model)
    model.set_reshard_after_backward(False)
    given = backward(golden, model)
    passes(golden.check(model, **given))
    assert not isinstance(model.lm_head.weight, DTensor)


@on(2)
def fsdp2_from_the_meta_device():
    golden = gradsnap.load(LLAMA)
    model = golden.build_model()
    for layer in model.model.layers:
        layer.to("meta")
    fsdp(model)
    with pytest.raises(gradsnap.InputError, match="meta device"):
        golden.load_weights(model)
    model.model.layers.to_empty(device="cpu")
    golden.load_weights(model)
    passes(golden.check(model, **backward(golden, model)))


@on(2)
def bypassing_ddp():
    golden, model = llama()
    fails(golden.check(model, **backward(golden, model.module)), "replicas disagree")


@on(2)
def one_wrong_replica():
    golden, model = llama()
    given = backward(golden, model)
    if collective.rank() == 1:
        model.module.model.norm.weight.grad[3] *= 1.01
    assert failing(agreed(golden.check(model, **given))) == {"grad/model.norm.weight"}


@on(2, causal=LLAMA, masked=ESM)
def mean_of_means(source):
    golden = gradsnap.load(source)
    model = DDP(golden.build_model(), find_unused_parameters=True)
    output = model(**golden.batch(*place()))
    output.loss.backward()
    fails(golden.check(model), "rescale_loss")
    fails(golden.check(model, loss=mean_over_ranks(output.loss), logits=output.logits), "rescale_loss")


@on(2)
def accumulation():
    golden, model = llama()
    batch, total = golden.batch(*place()), 0
    for rows in (slice(0, 1), slice(1, None)):
        part = {name: values[rows] for name, values in batch.items()}
        loss = golden.rescale_loss(model(**part).loss, part)
        loss.backward()
        total += loss
    passes(golden.check(model, loss=mean_over_ranks(total)), ["logits"])


@on(2)
def main_grad_is_read_before_grad():
    golden, model = llama()
    given = backward(golden, model)
    for parameter in model.parameters():
        parameter.main_grad, parameter.grad = parameter.grad, torch.zeros_like(parameter)
    passes(golden.check(model, **given))
    for parameter in model.parameters():
        parameter.main_grad, parameter.grad = parameter.grad, parameter.main_grad
    fails(golden.check(model, **given))


@on(2)
def loss_scale():
    golden, model = llama(fsdp)
    given = backward(golden, model, scale=1024.0)
    passes(golden.check(model, loss_scale=1024.0, **given))
    fails(golden.check(model, **given), "1024")


@on(2)
def logits_left_out_on_one_rank():
    golden, model = llama()
    logits = backward(golden, model)["logits"]
    assert failing(golden.check(model, logits=None if collective.rank() else logits)) == {"logits"}


@on(2)
def packed_logits():
    golden, model = llama()
    samples = golden.samples(*place())[::-1]
    ids, targets, position, row = (
        torch.cat([column(sample) for sample in samples])[None]
        for column in (
            lambda sample: sample["input_ids"],
            lambda sample: shifted(sample["labels"]),
            lambda sample: torch.arange(len(sample["labels"])),
            lambda sample: torch.full_like(sample["labels"], sample["row"]),
        )
    )
    logits = model(input_ids=ids, position_ids=position).logits
    total = summed_loss(logits, targets)
    (total * collective.world_size() / golden.num_targets).backward()
    passes(golden.check(model, loss_sum=total, logits=logits, positions=(row, position)))
    passes(golden.check(model, loss_sum=total, logits=logits, positions=torch.stack([row, position], -1)))
    assert failing(golden.check(model, logits=logits, positions=(row, position.roll(1)))) == {"logits"}
    with pytest.raises(gradsnap.InputError, match="Give positions="):
        golden.check(model, logits=logits)


@on(2, 4)
def sequence_sharded_logits():
    rank, size = place()
    golden, model = llama()
    batch = golden.batch()
    targets = shifted(batch.pop("labels"))
    own = torch.arange(rank, targets.shape[1], size)
    logits = model(**batch).logits[:, own]
    total = summed_loss(logits, targets[:, own])
    (total * size / golden.num_targets).backward()
    rows = torch.arange(len(targets))[:, None]
    passes(golden.check(model, loss_sum=total, logits=logits, positions=(rows, own)))
    passes(golden.check(model, loss_sum=total), ["logits"])
    # Forgetting the shard's offset leaves most tokens with no logits.
    assert failing(golden.check(model, logits=logits, positions=(rows, own - rank))) == {"logits"}


@on(2)
def distributed_logits():
    mesh = cpu_mesh(tp=2)
    golden, model = llama(lambda model: model)
    logits = backward(golden, model, (0, 1))["logits"].detach()
    for dim in range(3):
        passes(golden.check(model, logits=distribute_tensor(logits, mesh, [Shard(dim)])), ["loss"])
    passes(golden.check(model, logits=DTensor.from_local(logits / 2, mesh, [Partial()])), ["loss"])
    mapping = gradsnap.Mapping().shard("logits", dim=-1, rank=collective.rank(), size=2)
    passes(golden.check(model, logits=logits.chunk(2, -1)[collective.rank()], mapping=mapping), ["loss"])


@on(2)
def plain_tensor_shards():
    """Megatron's layout: each rank's MLP is an ordinary, narrower one."""
    rank, size = place()

    def summed(tensor):
        tensor = tensor.detach().clone()
        dist.all_reduce(tensor)
        return tensor

    def enter(module, args):
        own = args[0].view_as(args[0])
        own.register_hook(summed)
        return own

    golden, model = llama(lambda model: model)
    for mlp in (layer.mlp for layer in model.model.layers):
        for linear, dim in ((mlp.gate_proj, 0), (mlp.up_proj, 0), (mlp.down_proj, 1)):
            linear.weight = nn.Parameter(torch.zeros_like(linear.weight.chunk(size, dim)[rank]))
        mlp.register_forward_pre_hook(enter)
        mlp.register_forward_hook(lambda module, args, output: output - output.detach() + summed(output))

    def mapping(rank):
        shards = gradsnap.Mapping().shard("*.down_proj.weight", dim=1, rank=rank, size=size)
        return shards.shard("*.mlp.*", dim=0, rank=rank, size=size)

    golden.load_weights(model, mapping=mapping(rank))
    given = backward(golden, model, (0, 1))
    passes(golden.check(model, mapping=mapping(rank), **given))
    fails(golden.check(model, mapping=mapping(1 - rank), **given), "weights are not the golden's")
    fails(golden.check(model, mapping=mapping(0), **given))
    fails(golden.check(model, **given), "shape")


@on(2)
def pipeline_stages():
    """Each rank holds some of the parameters, and only the last has a loss."""
    golden, model = llama(lambda model: model)
    given = backward(golden, model, (0, 1))
    last = collective.rank() == 1
    half = len(model.model.layers) // 2
    for index in range(half) if last else range(half, len(model.model.layers)):
        model.model.layers[index] = nn.Identity()
    passes(golden.check(model, **(given if last else {})))
    model.model.layers[0] = nn.Identity()
    fails(golden.check(model, **(given if last else {})), "missing")


@on(4)
def more_ranks_than_rows():
    golden, model = llama(fsdp, recorded("three-rows"))
    assert collective.gather([sample["row"] for sample in golden.samples(*place())]) == [[0], [1], [2], [-1]]
    passes(golden.check(model, **backward(golden, model)))


@on(2)
def wrong_weights():
    golden, model = llama(fsdp)
    if collective.rank() == 1:
        model.model.norm.weight.detach().to_local()[0] += 1e-3
    report = golden.check(model, **backward(golden, model))
    fails(report, "weights are not the golden's", "weight/model.norm.weight")


@on(2, ddp=DDP, fsdp2=fsdp)
def model_is_left_unchanged(wrap):
    golden, model = llama(wrap, recorded("three-rows"))
    given = backward(golden, model, scale=8.0)

    def state():
        tensors = [*model.parameters(), *(p.grad for p in model.parameters()), *model.buffers()]
        values = [(t.to_local() if isinstance(t, DTensor) else t).tolist() for t in tensors]
        modules = [(m.training, len(m._forward_hooks), len(m._forward_pre_hooks)) for m in model.modules()]
        return [*map(id, tensors)], values, modules, torch.get_rng_state().tolist(), given["logits"].tolist()

    before = state()
    passes(golden.check(model, loss_scale=8.0, **given))
    fails(golden.check(model, **given))
    unchanged = state() == before
    assert unchanged


@on(2)
def an_error_on_one_rank_raises_on_all():
    golden, model = llama(source=recorded("three-rows"))
    given = backward(golden, model)
    stranger = nn.ModuleDict({"lm_heads": nn.Linear(2, 2)})
    for wrong, error, phrase in (
        ({"model": stranger}, gradsnap.InputError, "is not in the golden"),
        ({"model": None}, gradsnap.InputError, "an nn.Module"),
        ({"loss": torch.ones(2)}, gradsnap.InputError, "one number"),
        ({"loss_sum": 1.0}, gradsnap.InputError, "not both"),
        ({"loss_scale": 0.0}, gradsnap.InputError, "loss_scale is 0.0"),
        ({"dtype": "bf61"}, gradsnap.InputError, "Unknown dtype"),
        ({"dtype": "bf16"}, gradsnap.InputError, "different steps, dtypes or rules"),
        ({"step": 0}, gradsnap.InputError, "Count from 1"),
        ({"positions": torch.zeros(3)}, gradsnap.InputError, "positions has shape"),
        ({"mapping": "qkv"}, gradsnap.CouldNotRun, "Rank 1 failed"),
        ({"loss": torch.ones((), device="meta")}, gradsnap.CouldNotRun, "Rank 1 failed"),
    ):
        with pytest.raises(error, match=phrase):
            golden.check(**{"model": model, **given, **(wrong if collective.rank() == 1 else {})})
    passes(golden.check(model, **given))
    with pytest.raises(gradsnap.InputError, match="grad_norm must be one number"):
        golden.check_update(model, grad_norm=torch.ones(1 + collective.rank()))


def train(wrap, lr_factor=1.0, zero_grad=True):
    golden, model = llama(wrap, recorded("three-rows"))
    optimizer = golden.build_optimizer(model.parameters())
    for group in optimizer.param_groups:
        group["lr"] *= lr_factor
    for step in range(1, golden.steps + 1):
        yield golden.check(model, **backward(golden, model, step=step))
        norm = nn.utils.clip_grad_norm_(model.parameters(), golden.optimizer_settings.clip)
        optimizer.step()
        yield golden.check_update(model, grad_norm=norm)
        if zero_grad:
            optimizer.zero_grad()


@on(2, ddp=DDP, fsdp2=fsdp)
def several_steps(wrap):
    reports = list(train(wrap))
    assert len(reports) == 4
    for report in reports:
        passes(report)


@on(2)
def several_steps_with_bugs():
    assert [report.passed for report in train(fsdp, lr_factor=1.05)] == [True, False, False, False]
    assert [report.passed for report in train(fsdp, zero_grad=False)] == [True, True, False, False]


def regression_case():
    """Three rows, with different numbers of terms in each."""
    generator = torch.Generator().manual_seed(0)
    model = nn.Sequential(nn.Linear(24, 32), nn.Tanh(), nn.Dropout(0.5), nn.Linear(32, 20))
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.3, generator=generator)
    batch = {
        "x": torch.randn(3, 24, generator=generator).requires_grad_(),
        "y": torch.randn(3, 20, generator=generator),
        "known": torch.arange(20) < torch.tensor([[20], [3], [11]]),
    }

    def loss(model, batch):
        output = model(batch["x"])
        return (output - batch["y"])[batch["known"]].square().mean(), output

    return gradsnap.Case(model, batch, loss, count=lambda batch: batch["known"].sum())


@on(2, 4)
def case():
    case = regression_case()
    golden = gradsnap.load(recorded("case"), case=case)
    model = DDP(golden.build_model())
    batch = golden.batch(*place())
    loss, output = case.loss(model, batch)
    total, loss = loss * case.count(batch), golden.rescale_loss(loss)
    loss.backward()
    passes(golden.check(model, loss_sum=total), ["logits", "input_grad/x"])
    given = {"loss": mean_over_ranks(loss), "logits": output}
    passes(golden.check(model, input_grads={"x": batch["x"].grad / collective.world_size()}, **given))
    passes(golden.check(model, **given), ["input_grad/x"])
    assert failing(golden.check(model, input_grads={"x": batch["x"].grad}, **given)) == {"input_grad/x"}
    assert failing(golden.check(model, input_grads={"x": None}, **given)) == {"input_grad/x"}


def new_trainer(golden, kind=None, **arguments):
    from accelerate.state import AcceleratorState
    from transformers import Trainer, TrainingArguments

    AcceleratorState._reset_state()  # it keeps the first Trainer's precision
    arguments = TrainingArguments(
        recorded("trainer"), use_cpu=True, ddp_backend="gloo", disable_tqdm=True, max_steps=1, **arguments
    )
    return (kind or Trainer)(golden.build_model(), arguments)


@on(2)
def trainer_is_captured_before_it_clips_steps_or_saves():
    # Three rows on 2 ranks with 2 micro-batches each leave one of them idle.
    golden = gradsnap.load(recorded("three-rows"))
    trainer = new_trainer(golden, gradient_accumulation_steps=2, max_grad_norm=1e-3, save_steps=1)
    for _ in range(2):  # the second would see stepped weights or leftover gradients
        passes(check_trainer(trainer, golden), ["logits"])
    assert not list(recorded("trainer").iterdir())
    assert not {"training_step", "get_train_dataloader"} & vars(trainer).keys()


@on(2)
def trainer_in_mixed_precision():
    golden = gradsnap.load(recorded("three-rows"))
    trainer = new_trainer(golden, bf16=True)
    passes(check_trainer(trainer, golden, dtype="bf16-mixed"), ["logits"])
    fails(check_trainer(trainer, golden))


@on(2)
def trainer_normalisation_is_under_test():
    from transformers import Trainer

    class IgnoresTheCount(Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            return model(**inputs).loss

    golden = gradsnap.load(LLAMA)
    fails(check_trainer(new_trainer(golden, IgnoresTheCount, gradient_accumulation_steps=2), golden))


@on(2)
def trainer_with_a_packing_collator():
    from transformers import DataCollatorWithFlattening

    golden = gradsnap.load(LLAMA)
    trainer = new_trainer(golden, gradient_accumulation_steps=2)
    passes(check_trainer(trainer, golden, collate=DataCollatorWithFlattening()), ["logits"])
    fails(check_trainer(trainer, golden, collate=DataCollatorWithFlattening(return_position_ids=False)))


@on(2)
def trainer_that_compares_nothing():
    golden = gradsnap.load(LLAMA)
    trainer = new_trainer(golden, num_train_epochs=0)
    trainer.args.max_steps = -1
    with pytest.raises(gradsnap.CouldNotRun, match="nothing was compared"):
        check_trainer(trainer, golden)
    trainer.args.gradient_accumulation_steps = 2
    with pytest.raises(gradsnap.InputError, match="3 rows are too few for 2 ranks"):
        check_trainer(trainer, gradsnap.load(recorded("case")))


def run_scenarios(scenarios):
    """Outcomes are written after each scenario, so a crash loses only those that follow it."""
    rank, size = place()
    outcomes = {}
    for name, (function, *arguments) in scenarios.items():
        try:
            function(*arguments)
            outcomes[name] = "ok"
        except (Exception, pytest.fail.Exception):
            outcomes[name] = traceback.format_exc()
        recorded(f"{rank}-of-{size}.json").write_text(json.dumps(outcomes))
        dist.barrier()


def passed_on_every_rank(name, folder, size, errors):
    for rank in range(size):
        path = folder / f"{rank}-of-{size}.json"
        outcomes = json.loads(path.read_text()) if path.exists() else {}
        outcome = outcomes.get(name, f"never finished:\n{errors[-3000:]}")
        if outcome != "ok":
            pytest.fail(f"rank {rank}: {outcome}", pytrace=False)


def main():
    dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=90))
    run_scenarios(SCENARIOS[dist.get_world_size()])
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
