"""`pp`: consecutive blocks on consecutive ranks, run by torch.distributed.pipelining."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.pipelining import PipelineStage
from torch.distributed.pipelining.schedules import get_schedule_class
from torch.distributed.tensor import DTensor

from gradsnap.errors import CouldNotRun
from gradsnap.frameworks.walking import named_parameters
from gradsnap.launch import collective
from gradsnap.observe.structure import find_blocks
from gradsnap.sources.builtin.assembly import Blocks
from gradsnap.sources.builtin.context import Batch, Context, accepts_meta
from gradsnap.sources.builtin.step import Loop
from gradsnap.sources.builtin.strategies.gradients import sum_gradients
from gradsnap.sources.builtin.strategies.pp_cuts import Cuts, find_cuts, hidden_of
from gradsnap.sources.builtin.tasks.language_model import logits_of
from gradsnap.sources.builtin.tasks.layouts import Shapes


class _StageEnd(Exception):
    """Leaves the model's own forward pass, carrying the hidden states."""


class _OtherStage(nn.Module):
    """Stands in for a block, so that the remaining ones keep their names."""

    def __init__(self, block: nn.Module, received: Callable[[], Any] | None, extras: int | None) -> None:
        """Before this rank's blocks it gives what the stage `received`. After them, it ends the stage."""
        super().__init__()
        # Models read plain attributes of their layers, such as the kind of attention.
        vars(self).update({k: v for k, v in vars(block).items() if isinstance(v, str | int) and k[0] != "_"})
        self.received, self.extras = received, extras

    def expose(self, block: nn.Module) -> None:
        """Some models use a block's parts and methods too. With no weights yet, they cost nothing to keep."""
        if all(parameter.is_meta for parameter in block.parameters()):
            methods = [name for name in vars(type(block)) if name[0] != "_" and not hasattr(nn.Module, name)]
            vars(self).update({name: getattr(block, name, None) for name in (*block._modules, *methods)})

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self.received is None:
            raise _StageEnd(hidden_of(args, kwargs).contiguous())
        return self.received() if self.extras is None else (self.received(), *[None] * self.extras)


class _NoEmbedding(nn.Module):
    """Later stages still run the model's preamble, which needs only a shape to build masks and rotary tables."""

    def __init__(self, embedding: Any, dtype: Callable[[], torch.dtype]) -> None:
        super().__init__()
        self.width, self.dtype = embedding.embedding_dim, dtype
        self.weight = embedding.weight  # a blank, whose dtype and device some models read

    def forward(self, ids: Tensor) -> Tensor:
        return torch.zeros(*ids.shape, self.width, dtype=self.dtype(), device=ids.device)


class PipelinePart(nn.Module):
    """One stage. The schedule passes it a micro-batch's number, since a micro-batch is more than tensors."""

    def __init__(self, module: nn.Module, context: Context) -> None:
        super().__init__()
        self.module = module
        self.context = context
        self.batches: list[Batch] = []
        self.received: Tensor | None = None
        self.logits: dict[int, Tensor] = {}
        # A schedule's first call finds the shapes, on memory that holds anything. Some models assert on NaN.
        self.is_trial = False

    def forward(self, received: Tensor, number: Tensor) -> Tensor:
        if self.is_trial and received.is_floating_point():
            received = received.nan_to_num().clamp(-1, 1)
        self.is_trial = False
        self.received, batch = received, self.batches[int(number)]
        with self.context.forward_pass(batch):
            try:
                logits = logits_of(self.module, batch)
            except _StageEnd as end:
                return end.args[0]
        if isinstance(logits, DTensor):  # the schedule knows only plain tensors
            self.logits[int(number)] = logits
            return logits.to_local()
        # torch 2.11 holds every output to the first one's strides, even along an axis of one.
        return logits.reshape(-1).view(logits.shape)


@accepts_meta
def pp(model: Any, context: Context) -> nn.Module:
    if not context.task.tokens:
        raise CouldNotRun("pp splits Hugging Face language models. For a case, plug in your own strategy.")
    prefix, blocks = find_blocks(model)
    mine, stage, stages = context.stage_layers(len(blocks)), context.coordinate("pp"), context.sizes["pp"]
    stage_of = [
        sum(len(blocks) * later // stages <= i for later in range(1, stages)) for i in range(len(blocks))
    ]
    # A backend that splits the blocks has put its own in their place, which pass one tensor.
    cuts = Cuts() if context.shared(Blocks).split_by_backend else find_cuts(context, stage_of)
    holders = _holders(model, prefix, stage_of, cuts, context)
    shared = [
        (names, tuple(sorted({s for n in names for s in holders[n]}))) for names, _ in named_parameters(model)
    ]
    part = PipelinePart(model, context)
    elsewhere = [
        name for name, held in holders.items() if stage not in held and not name.startswith(f"{prefix}.")
    ]
    _drop_parameters(model, elsewhere, context)
    for index in set(range(len(blocks))) - set(mine):
        received = (lambda: part.received) if index < mine.start else None
        placeholder = _OtherStage(blocks[index], received, cuts.extras.get(index))
        if not context.shared(Blocks).split_by_backend:
            placeholder.expose(blocks[index])
        blocks[index] = placeholder
    shapes = context.shared(Shapes)
    shapes.equal, shapes.microbatches = True, stages
    context.shared(Loop).schedule = lambda batches, loss_of: _run_schedule(part, batches, loss_of)
    for names, held in shared:
        group = _stage_group(collective.world_size(), stages, held) if len(held) > 1 else None
        if group is not None and stage in held:
            context.hooks.after_backward.append(functools.partial(_sum_over_stages, model, names, group))
    return part


def _sum_over_stages(model: nn.Module, tied: list[str], group: dist.ProcessGroup) -> None:
    for parameter in (parameter for names, parameter in named_parameters(model) if {*names} & {*tied}):
        # A stage may hold a part of a shared block that only another stage uses.
        users = torch.tensor(float(parameter.grad is not None), device=parameter.device)
        dist.all_reduce(users, group=group)
        if users and parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter)
        sum_gradients([parameter], group)


@functools.cache
def _stage_group(world_size: int, stages: int, members: tuple[int, ...]) -> dist.ProcessGroup | None:
    """The group of this rank's twins on those stages. Collective."""
    width = world_size // stages
    twins = [[rank + stage * width for stage in members] for rank in range(width)]
    return dist.new_subgroups_by_enumeration(twins)[0]


def _holders(
    model: Any, prefix: str, stage_of: list[int], cuts: Cuts, context: Context
) -> dict[str, set[int]]:
    """The stages that keep each parameter: those that read it, or else the end of the pipeline that it is at."""
    holders = {}
    for names, _ in named_parameters(model):
        readers = {stage for name in names for stage in cuts.readers.get(name, ())}
        for name in names:
            if name.startswith(f"{prefix}."):
                holders[name] = {stage_of[int(name.removeprefix(f"{prefix}.").partition(".")[0])]}
            else:
                end = 0 if name.rpartition(".")[0] in context.reader.manifest.prologue else stage_of[-1]
                holders[name] = cuts.readers.get(name) or readers or {end}
    return holders


def _drop_parameters(model: Any, names: list[str], context: Context) -> None:
    embedding = model.get_input_embeddings()
    embedding_name = next((name for name, module in model.named_modules() if module is embedding), None)

    def dtype() -> torch.dtype:
        return context.weight_dtype if context.needs.autocast else context.compute_dtype

    for name in names:
        owner, _, attribute = name.rpartition(".")
        module = model.get_submodule(owner)
        shape = getattr(module, attribute).shape
        delattr(module, attribute)
        # Learned positions and norms still run in the preamble, on zeros that take no memory.
        blank = torch.zeros((), dtype=context.compute_dtype, device=context.device).expand(shape)
        setattr(module, attribute, blank.to(context.weight_dtype) if len(shape) == 1 else blank)
    if f"{embedding_name}.weight" in names and hasattr(embedding, "embedding_dim"):
        model.set_submodule(embedding_name, _NoEmbedding(embedding, dtype))


def _run_schedule(
    part: PipelinePart, batches: list[Batch], loss_of: Callable[[Tensor, Batch], Tensor]
) -> None:
    context = part.context
    stage, stages = context.coordinate("pp"), context.sizes["pp"]
    part.batches, part.is_trial = batches, True
    numbers = torch.arange(len(batches), device=context.device)

    def loss(output: Tensor, number: Tensor) -> Tensor:
        whole = part.logits.pop(int(number), None)
        if isinstance(whole, DTensor):
            output = DTensor.from_local(
                output, whole.device_mesh, whole.placements, shape=whole.shape, stride=whole.stride()
            )
        return loss_of(output, batches[int(number)])

    engine = get_schedule_class(context.run.pp_schedule)
    pipeline_stage = PipelineStage(part, stage, stages, context.device, group=context.mesh("pp").get_group())
    schedule = engine(pipeline_stage, len(batches), loss_fn=loss, scale_grads=False)
    schedule.step(
        *([numbers] if stage == 0 else []), number=numbers, target=numbers if stage == stages - 1 else None
    )
