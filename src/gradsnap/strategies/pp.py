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
from gradsnap.replay.step import Loop
from gradsnap.run.context import Batch, Context, accepts_meta
from gradsnap.strategies.gradients import sum_gradients
from gradsnap.tasks.language_model import logits_of
from gradsnap.tasks.layouts import Shapes
from gradsnap.tasks.structure import find_blocks, name_of


class _StageEnd(Exception):
    """Leaves the model's own forward pass, carrying the hidden states."""


class _OtherStage(nn.Module):
    """Stands in for a block, so that the remaining ones keep their names."""

    def __init__(self, block: nn.Module, received: Callable[[], Any] | None) -> None:
        """Before this rank's blocks it gives what the stage `received`. After them, it ends the stage."""
        super().__init__()
        # Models read plain attributes of their layers, such as the kind of attention.
        vars(self).update({k: v for k, v in vars(block).items() if isinstance(v, str | int) and k[0] != "_"})
        self.received = received

    def forward(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if self.received is None:
            raise _StageEnd(hidden_states)
        return self.received()


class _NoEmbedding(nn.Module):
    """Later stages still run the model's preamble, which needs only a shape to build masks and rotary tables."""

    def __init__(self, width: int, dtype: Callable[[], torch.dtype]) -> None:
        super().__init__()
        self.width, self.dtype = width, dtype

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

    def forward(self, received: Tensor, number: Tensor) -> Tensor:
        self.received, batch = received, self.batches[int(number)]
        with self.context.forward_pass(batch):
            try:
                logits = logits_of(self.module, batch)
            except _StageEnd as end:
                return end.args[0]
        if isinstance(logits, DTensor):  # the schedule knows only plain tensors
            self.logits[int(number)] = logits
            return logits.to_local()
        return logits


@accepts_meta
def pp(model: Any, context: Context) -> nn.Module:
    if not context.task.tokens:
        raise CouldNotRun("pp splits Hugging Face language models. For a case, plug in your own strategy.")
    prefix, blocks = find_blocks(model)
    mine, stage, stages = context.stage_layers(len(blocks)), context.coordinate("pp"), context.sizes["pp"]
    part = PipelinePart(model, context)
    tied = _keep_own_ends(model, prefix, context, stage == 0, stage == stages - 1)
    for index in set(range(len(blocks))) - set(mine):
        blocks[index] = _OtherStage(blocks[index], (lambda: part.received) if index < mine.start else None)
    blocks[mine.start].register_forward_hook(_require_one_tensor)
    shapes = context.shared(Shapes)
    shapes.equal, shapes.microbatches = True, stages
    context.shared(Loop).schedule = lambda batches, loss_of: _run_schedule(part, batches, loss_of)
    ends = _end_stages(collective.world_size(), stages) if tied else None
    if ends is not None and stage in (0, stages - 1):
        context.hooks.after_backward.append(
            lambda: sum_gradients([p for names, p in named_parameters(model) if set(names) & tied], ends)
        )
    return part


def _require_one_tensor(block: nn.Module, inputs: Any, output: Any) -> None:
    if not isinstance(output, Tensor):
        raise CouldNotRun(
            f"pp passes one tensor between blocks, and {type(block).__name__} returns a "
            f"{type(output).__name__}. Plug in your own with --strategy FILE.py:NAME."
        )


@functools.cache
def _end_stages(world_size: int, stages: int) -> dist.ProcessGroup | None:
    """The group of this rank and its twin at the pipeline's other end. Collective."""
    width = world_size // stages
    pairs = [[rank, rank + world_size - width] for rank in range(width)]
    return dist.new_subgroups_by_enumeration(pairs)[0] if stages > 1 else None


def _keep_own_ends(model: Any, prefix: str, context: Context, first: bool, last: bool) -> set[str]:
    """Drop what comes before and after the blocks on other stages. Returns the names tied across stages."""
    names = [name for name, _ in model.named_parameters(remove_duplicate=False)]
    outside = {name for name in names if not name.startswith(f"{prefix}.")}
    before = {name for name in outside if name.rpartition(".")[0] in context.reader.manifest.prologue}
    after = outside - before
    groups = [set(group) for group, _ in named_parameters(model)]
    tied = {name for group in groups if before & group and after & group for name in group}
    embedding = model.get_input_embeddings()
    embedding_name = name_of(model, embedding)

    def dtype() -> torch.dtype:
        return context.weight_dtype if context.needs.autocast else context.compute_dtype

    for name in (set() if first else before) | (set() if last else after):
        owner, _, attribute = name.rpartition(".")
        module, shape = model.get_submodule(owner), model.get_parameter(name).shape
        delattr(module, attribute)
        # Learned positions and norms still run in the preamble, on zeros that take no memory.
        blank = torch.zeros((), dtype=context.compute_dtype, device=context.device).expand(shape)
        setattr(module, attribute, blank.to(context.weight_dtype) if len(shape) == 1 else blank)
    if not first:
        model.set_submodule(embedding_name, _NoEmbedding(embedding.embedding_dim, dtype))
    return tied


def _run_schedule(
    part: PipelinePart, batches: list[Batch], loss_of: Callable[[Tensor, Batch], Tensor]
) -> None:
    context = part.context
    stage, stages = context.coordinate("pp"), context.sizes["pp"]
    part.batches = batches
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
