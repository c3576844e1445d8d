"""Silent training bugs, each re-created as a strategy, backend or layout that `snap verify` can run."""

import dataclasses
import math
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.tensor import DTensor, Shard
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

import gradsnap
from gradsnap.frameworks.dtensor import to_local
from gradsnap.observe.structure import find_blocks
from gradsnap.sources.builtin.assembly import Blocks
from gradsnap.sources.builtin.optimizer import make_optimizer
from gradsnap.sources.builtin.step import Loop
from gradsnap.sources.builtin.strategies.ddp import ddp
from gradsnap.sources.builtin.strategies.fsdp2 import fsdp2
from gradsnap.sources.builtin.tasks.language_model import TokenLoss, cross_entropy_sum, logits_of
from gradsnap.sources.builtin.tasks.layouts import Shapes, packed


def _own_loop(model, context, backward):
    """Replace the loop over micro-batches. `backward` gets each one's loss and the count of them."""

    def schedule(batches, loss_of):
        for batch in batches:
            with context.forward_pass(batch):
                logits = logits_of(model, batch)
            backward(loss_of(logits, batch), len(batches))

    context.shared(Loop).schedule = schedule
    return model


def _replace_in_step(context, name, function):
    context.cleanup.enter_context(mock.patch(f"gradsnap.sources.builtin.step.{name}", function))


def _block(model, index=2):
    return find_blocks(model)[1][index]


def mean_of_means(model, context):
    total, parts = context.reader.manifest.task.num_targets[0], context.dp_size * context.run.accumulate

    def loss_sum(logits, targets):
        return cross_entropy_sum(logits, targets) / (targets != -100).sum() * total / parts

    context.shared(TokenLoss).total = loss_sum
    return ddp(model, context)


def summed_loss(model, context):
    total = context.reader.manifest.task.num_targets[0]
    return _own_loop(ddp(model, context), context, lambda loss, count: (loss * total).backward())


def divided_twice(model, context):
    def hook(group, bucket):
        bucket.buffer().div_(dist.get_world_size())  # and the stock hook divides again
        return allreduce_hook(group, bucket)

    wrapped = ddp(model, context)
    wrapped.register_comm_hook(None, hook)
    return wrapped


def accumulator_divided(model, context):
    def backward(loss, count):
        (loss * count).backward()
        for parameter in model.parameters():
            if parameter.grad is not None:
                parameter.grad /= count

    return _own_loop(model, context, backward)


def buffer_overwritten(model, context):
    def backward(loss, count):
        model.zero_grad()
        loss.backward()

    return _own_loop(model, context, backward)


def bypassed_ddp(model, context):
    wrapped = ddp(model, context)
    _own_loop(wrapped.module, context, lambda loss, count: loss.backward())
    return wrapped


def norms_not_summed(model, context):
    context.shared(Blocks).partial_gradients.clear()
    return model


def partial_called_replicated(model, context):
    """A hand-written vocabulary-parallel head that never sums the gradient of its input."""
    head, mesh = model.get_output_embeddings(), context.mesh("tp")
    head._forward_pre_hooks.clear()
    head._forward_hooks.clear()

    def forward(hidden):
        shape = torch.Size([*hidden.shape[:-1], head.out_features])
        local = functional.linear(hidden, head.weight.to_local())
        return DTensor.from_local(
            local, mesh, [Shard(2)], shape=shape, stride=torch.empty(shape, device="meta").stride()
        )

    head.forward = forward
    return model


def _smoothing_case(own_columns):
    def loss(model, batch):
        logits = model(batch["tokens"])
        scores = logits.to(torch.promote_types(logits.dtype, torch.float32)).log_softmax(-1)
        return 0.9 * functional.nll_loss(scores, batch["labels"]) - 0.1 * own_columns(scores).mean(), logits

    tokens, labels = torch.randint(64, (2, 256), generator=torch.Generator().manual_seed(0))
    layers = lambda: nn.Sequential(nn.Embedding(64, 64), nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 64))  # noqa: E731
    return gradsnap.Case(layers, {"tokens": tokens, "labels": labels}, loss)


def smoothing():
    return _smoothing_case(lambda scores: scores)


def smoothing_over_own_shard():
    return _smoothing_case(lambda scores: scores.chunk(dist.get_world_size(), -1)[dist.get_rank()])


def same_rows_everywhere(model, context):
    context.shared(Blocks).split_by_backend = True
    return model


def _spoil_shard(model, context, spoil):
    wrapped = fsdp2(model, context)
    context.hooks.after_backward.append(lambda: spoil(to_local(_block(model).mlp.up_proj.weight.grad)))
    return wrapped


def shards_out_of_order(model, context):
    def spoil(shard):
        shards = [torch.empty_like(shard) for _ in range(context.dp_size)]
        dist.all_gather(shards, shard.contiguous())
        shard.copy_(shards[::-1][context.dp_rank])

    return _spoil_shard(model, context, spoil)


def shard_lost(model, context):
    return _spoil_shard(model, context, lambda shard: context.dp_rank == 1 and shard.zero_())


def row_lost(model, context):
    return _spoil_shard(model, context, lambda shard: context.dp_rank == 1 and shard[-1].zero_())


def documents_attend(rows, context):
    """A mask of ones turns off transformers' detection of packed sequences."""
    return [pack | {"attention_mask": torch.ones_like(pack["input_ids"])} for pack in packed(rows, context)]


def pooled_token_dropout(model, context):
    def pool(batch):
        masked = batch["input_ids"] == model.config.mask_token_id
        batch["spans"].token_scale = (~masked * 0.88 / (1 - masked.float().mean()))[..., None]
        return batch

    context.shared(Shapes).prepare.append(pool)
    return model


def lengths_rounded_down(model, context):
    def round_down(batch):
        spans, chunks = batch["spans"], 2 * context.sizes["cp"]
        spans.real = spans.position < spans.real.sum(1, keepdim=True) // chunks * chunks
        return batch

    context.shared(Shapes).prepare.append(round_down)
    return ddp(model, context)


def causality_lost(model, context):
    """transformers builds no mask for a batch without padding, and relies on this flag."""
    for block in find_blocks(model)[1]:
        block.self_attn.is_causal = False
    return model


def _scale_backward(module, factor):
    def hook(module, args, output):
        output.register_hook(lambda gradient: gradient * factor)

    module.register_forward_hook(hook)


def dq_scaled(model, context):
    for block in find_blocks(model)[1]:
        _scale_backward(block.self_attn.q_proj, math.log(2))  # a kernel that works in base 2 and forgets it
    return model


def reentrant_drops_shared(model, context):
    """The values leave a re-entrant checkpoint by the side, as shared keys and values do."""
    projection, shared = _block(model).self_attn.v_proj, {}
    project = projection.forward

    def produce(hidden):
        shared["values"] = project(hidden)
        return shared["values"] * 0

    projection.forward = lambda hidden: checkpoint(produce, hidden, use_reentrant=True) + shared["values"]
    return model


def branch_folded_away(model, context):
    _scale_backward(_block(model).mlp.gate_proj, 0.0)
    return model


def dummy_step(model, context):
    def make(parameters, settings):
        optimizer = make_optimizer(parameters, settings)
        for group in optimizer.param_groups:
            group["lr"] = 0.0
            for parameter in group["params"]:
                parameter.grad = torch.zeros_like(parameter)
        optimizer.step()
        for group in optimizer.param_groups:
            group["lr"] = settings.lr
        return optimizer

    _replace_in_step(context, "make_optimizer", make)
    return model


def stale_compute_weights(model, context):
    other = {parameter: parameter.detach().clone() for parameter in model.parameters()}

    def swap():
        for parameter in other:
            parameter.data, other[parameter] = other[parameter], parameter.data

    context.hooks.before_step.append(swap)
    context.hooks.after_backward.append(swap)
    return model


def forward_before_optimizer(model, context):
    """After a forward pass FSDP2 leaves the root's gathered parameters in place, and the optimizer takes those."""
    wrapped = fsdp2(model, context)
    ids = torch.ones(1, 4, dtype=torch.long, device=context.device)
    context.shared(Loop).before_training.append(lambda: wrapped(input_ids=ids))
    return wrapped


def clipped_per_stage(model, context):
    def own_norm(snapshot):
        return float(nn.utils.get_total_norm([p.grad for p in model.parameters()]))

    _replace_in_step(context, "gradient_norm", own_norm)
    return model


def decay_everywhere(model, context):
    def make(parameters, settings):
        optimizer = make_optimizer(parameters, settings)
        for group in optimizer.param_groups:
            group["weight_decay"] = settings.weight_decay
        return optimizer

    _replace_in_step(context, "make_optimizer", make)
    return model


def backward_scales_frozen(model, context):
    def freeze():
        for module in model.modules():
            if "scaling_bwd" in getattr(module, "fp8_meta", {}):
                module.fp8_meta["scaling_bwd"].scale.fill_(1.0)

    context.hooks.before_step.append(freeze)
    return model


class _LeastLikely(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        wrong = {"largest": False} if func in (torch.topk, torch.Tensor.topk) else {}
        return func(*args, **(kwargs or {}) | wrong)


def wrong_router(model, context):
    """Inside the router, so that routing replay sees the wrong choice, as it would a user's."""
    for block in find_blocks(model)[1]:

        def forward(hidden, route=block.mlp.gate.forward):
            with _LeastLikely():
                return route(hidden)

        block.mlp.gate.forward = forward
    return model


def sliding_window_dropped(model, context):
    model.config.sliding_window = None
    return model


def nan_gradients(model, context):
    """A kernel's backward pass divides 0 by 0. The loss is off too, which must not hide that."""
    _scale_backward(_block(model).mlp.gate_proj, math.nan)
    context.shared(TokenLoss).total = lambda logits, targets: cross_entropy_sum(logits, targets) + 99
    return model


def rate_times_ranks(model, context):
    def make(parameters, settings):
        return make_optimizer(parameters, dataclasses.replace(settings, lr=settings.lr * context.dp_size))

    _replace_in_step(context, "make_optimizer", make)
    return ddp(model, context)


def stray_token_weight(model, context):
    def loss_sum(logits, targets):
        each = functional.cross_entropy(logits.float().flatten(0, -2), targets.flatten(), reduction="none")
        return (each * (1 + 0.3 * targets.flatten().float().sin())).sum()

    context.shared(TokenLoss).total = loss_sum
    return model
