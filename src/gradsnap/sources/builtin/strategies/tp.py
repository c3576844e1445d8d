"""`tp` and `sp`: tensor parallelism on DTensor, with a vocabulary-sharded embedding, head and loss."""

import fnmatch
import math
from typing import Any

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    loss_parallel,
    parallelize_module,
)

from gradsnap.frameworks.walking import named_parameters
from gradsnap.observe.structure import find_blocks
from gradsnap.sources.builtin.assembly import Blocks
from gradsnap.sources.builtin.context import Context, accepts_meta
from gradsnap.sources.builtin.strategies.gradients import sum_gradients
from gradsnap.sources.builtin.strategies.sp import split_sequence
from gradsnap.sources.builtin.strategies.tp_plan import split_layers
from gradsnap.sources.builtin.tasks.language_model import TokenLoss, cross_entropy_sum
from gradsnap.sources.builtin.tasks.layouts import Shapes


@accepts_meta
def tp(model: Any, context: Context) -> nn.Module:
    mesh, sequence_parallel = context.mesh("tp"), "sp" in context.axes
    if not context.shared(Blocks).split_by_backend:
        split_layers(model, context, mesh, sequence_parallel)
    if context.task.tokens:
        _split_vocabulary(model, context, mesh)
    if context.task.tokens and sequence_parallel:
        shapes = context.shared(Shapes)
        shapes.width_multiple = math.lcm(shapes.width_multiple, mesh.size() * context.sizes["cp"])
        split_sequence(find_blocks(model)[1], mesh, context)

    def sum_partial_gradients() -> None:
        for parameter in model.parameters():
            # A sharded embedding's gradient comes back whole.
            if isinstance(parameter.grad, DTensor):
                parameter.grad = parameter.grad.redistribute(placements=parameter.placements)
        globs = context.shared(Blocks).partial_gradients
        partial = [
            p for names, p in named_parameters(model) if any(fnmatch.fnmatchcase(names[0], g) for g in globs)
        ]
        sum_gradients(partial, mesh.get_group())

    context.hooks.after_backward.append(sum_partial_gradients)
    return model


def _split_vocabulary(model: Any, context: Context, mesh: DeviceMesh) -> None:
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    # A norm inside the embedding would see a rank's partial lookup.
    if not isinstance(embedding, nn.Embedding) or [*embedding.children()] or not isinstance(head, nn.Linear):
        context.notes.append(
            "The embedding and the head stay whole: they are not a plain lookup and product."
        )
        return
    ties = named_parameters(model)
    frozen = [names[0] for names, parameter in ties if not parameter.requires_grad]
    parallelize_module(embedding, mesh, RowwiseParallel(input_layouts=Replicate()), src_data_rank=None)
    if not context.shared(Blocks).split_by_backend:  # some models add positions to the lookup in place
        embedding.register_forward_hook(lambda module, args, summed: summed.clone())
    parallelize_module(head, mesh, ColwiseParallel(use_local_output=False), src_data_rank=None)
    owner = next(module for module in model.modules() if head in module.children())
    for name, bias in owner.named_parameters(recurse=False):  # ESM adds its head's bias outside the Linear
        shard = distribute_tensor(bias.detach(), mesh, [Shard(0)], src_data_rank=None)
        setattr(owner, name, nn.Parameter(shard))
    for names, _ in ties:
        shared = model.get_parameter(names[0]).requires_grad_(names[0] not in frozen)
        for module_name, _, name in (alias.rpartition(".") for alias in names[1:]):
            setattr(model.get_submodule(module_name), name, shared)

    def loss_sum(logits: Tensor, targets: Tensor) -> Tensor:
        loss = cross_entropy_sum(logits, targets)
        return loss.full_tensor() if isinstance(loss, DTensor) else loss

    context.cleanup.enter_context(loss_parallel())
    context.shared(TokenLoss).total = loss_sum
