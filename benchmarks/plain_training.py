"""An ordinary training script, with the bugs of fault_catalog.py behind `--bug`. It checks nothing.

    python plain_training.py JOB [--parallel ddp] [--accumulate 2] [--bug mean_of_means] ...

JOB is a file with the model, its weights, each step's batch and the optimizer's settings. Run as it is, this is a
command to watch. checked_loop.py drives the same `Training` as a loop that checks itself.
"""

import argparse
import contextlib
import functools
import math
import os
import runpy

import fault_cases
import faults
import plain_parallel
import torch
import torch.distributed as dist
import transformers
from plain_parallel import own_part, placed, summed
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

IGNORE = -100
SAVE_AFTER = 2
# These only change the model, so the built-in step's own functions serve.
MODEL_BUGS = {
    bug.__name__: bug
    for bug in (
        faults.causality_lost, faults.dq_scaled, faults.reentrant_drops_shared, faults.branch_folded_away,
        faults.wrong_router, faults.sliding_window_dropped, fault_cases.buffer_spoilt,
    )
}  # fmt: skip

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("job")
parser.add_argument("--case", help="FILE.py:NAME, which gives the model and the loss, if not transformers'.")
parser.add_argument(
    "--parallel", default="single", choices=["single", "ddp", "fsdp2", "tp", "sp", "cp", "pp", "replicated"]
)
parser.add_argument("--accumulate", type=int, default=1)
parser.add_argument("--packed", action="store_true")
parser.add_argument("--recompute", action="store_true")
parser.add_argument("--dtype", default="fp32", choices=["fp32", "bf16", "bf16-mixed"])
parser.add_argument("--save", metavar="FILE", help=f"Save after step {SAVE_AFTER}, and end.")
parser.add_argument("--load", metavar="FILE")
parser.add_argument("--bug", default="")


class MuonOnShards(torch.optim.Muon):
    """Orthogonalises each rank's shard of a matrix by itself."""

    local = None

    def step(self):
        (group,) = self.param_groups
        if self.local is None:
            shards = [matrix.detach().to_local() for matrix in group["params"]]
            self.local = torch.optim.Muon([group | {"params": shards}])
        for shard, matrix in zip(self.local.param_groups[0]["params"], group["params"], strict=True):
            shard.grad = matrix.grad.to_local()
        self.local.step()


class Training:
    def __init__(self, args, on_built=lambda model: None):
        """`on_built` is given the plain model, before anything is done to it."""
        self.args, self.bug, self.job = args, args.bug, torch.load(args.job)
        self.rank, self.world = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        self.dp_rank, self.dp_size = (self.rank, self.world) if args.parallel in ("ddp", "fsdp2") else (0, 1)
        self.steps, self.done, self.next_batch = len(self.job["batches"]), 0, 1
        self.plain = self._build_model()
        on_built(self.plain)
        self._change_model(self.plain)
        self.partial_sums = []  # the parameters whose gradients must be added up over the ranks
        self.model = self._parallelise(self.plain)
        if self.bug == "forward_before_optimizer":
            self.model(input_ids=torch.ones(1, 4, dtype=torch.long))
        self.optimizers = self._build_optimizers(self.job["optimizer"])
        self.schedules = self._build_schedules()
        self.stale = {}
        if self.bug == "stale_compute_weights":
            self.stale = {parameter: parameter.detach().clone() for parameter in self.model.parameters()}
        if args.load:
            self._load(torch.load(args.load))

    def _build_model(self):
        self.case = None
        if self.args.case:
            file, _, name = self.args.case.rpartition(":")
            self.case = runpy.run_path(file)[name]()
            model = self.case.model()
        else:
            kind = getattr(transformers, self.job["architecture"])
            model = kind(kind.config_class.from_dict(self.job["config"] | {"use_cache": False}))
        model.load_state_dict(self.job["weights"])
        if self.args.dtype == "bf16":
            for values in model.state_dict(keep_vars=True).values():  # which leaves rotary tables in fp32
                if values.is_floating_point():
                    values.data = values.data.bfloat16()
        return model

    def _change_model(self, model):
        if self.bug in MODEL_BUGS:
            MODEL_BUGS[self.bug](model, None)
        if self.bug == "nan_gradients":
            faults._scale_backward(model.model.layers[2].mlp.gate_proj, math.nan)
        if self.bug == "pooled_token_dropout":
            embeddings = model.esm.embeddings

            def embed(input_ids, attention_mask, **_):
                """One share of masked tokens for the whole batch, as a pack of all its sequences gives."""
                masked = input_ids == model.config.mask_token_id
                scale = attention_mask * ~masked * 0.88 / (1 - masked.sum() / attention_mask.sum())
                words = embeddings.word_embeddings(input_ids)
                return (words * scale[..., None]).to(words.dtype)

            embeddings.forward = embed
        if self.args.recompute:
            same_masks = self.bug != "new_masks_in_recomputation"
            for block in model.layers:
                block.forward = functools.partial(
                    checkpoint, block.forward, use_reentrant=False, preserve_rng_state=same_masks
                )

    def _parallelise(self, model):
        parallel = self.args.parallel
        if parallel == "tp":
            plain_parallel.split_vocabulary(model.lm_head, self.bug != "partial_called_replicated")
        if parallel == "sp":
            norms = plain_parallel.split_norms(model)
            self.partial_sums = [] if self.bug == "norms_not_summed" else norms
        if parallel == "pp":
            self.partial_sums = [model.lm_head.weight]
            plain_parallel.keep_stage(model)
        if parallel == "cp":
            plain_parallel.split_context(model)
        if parallel == "fsdp2":
            mesh = init_device_mesh("cpu", (self.world,))
            for module in (*getattr(model, "model", model).layers, model):
                fully_shard(module, mesh=mesh)
        if parallel not in ("ddp", "cp"):
            return model
        if self.bug == "lora_factor_unreduced":
            names = [name for name, _ in model.named_parameters() if name.endswith("down.weight")]
            DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, names)
        wrapped = DistributedDataParallel(model)
        if self.bug == "divided_twice":

            def hook(group, bucket):
                bucket.buffer().div_(self.world)  # and the stock hook divides again
                return allreduce_hook(group, bucket)

            wrapped.register_comm_hook(None, hook)
        return wrapped

    def _build_optimizers(self, settings):
        trained = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        rate = settings["lr"] * (self.world if self.bug == "rate_times_ranks" else 1)
        decay, betas = settings["weight_decay"], (settings["beta1"], settings["beta2"])
        matrices = {"params": [p for p in trained if p.ndim > 1], "weight_decay": decay}
        vectors = {"params": [p for p in trained if p.ndim < 2], "weight_decay": 0.0}
        if self.bug == "decay_everywhere":
            vectors["weight_decay"] = decay
        adamw = functools.partial(torch.optim.AdamW, lr=rate, betas=betas, eps=settings["eps"])
        if settings["name"] == "muon":
            muon = MuonOnShards if self.bug == "muon_on_shards" else torch.optim.Muon
            return [muon([matrices], rate), adamw([vectors])]
        optimizer = adamw([matrices, vectors])
        if self.bug == "dummy_step":  # to make the optimizer's state, as some checkpoint loaders do
            for parameter in trained:
                parameter.grad = torch.zeros_like(parameter)
            matrices["lr"] = vectors["lr"] = 0.0
            optimizer.step()
            optimizer.zero_grad()
            matrices["lr"] = vectors["lr"] = rate
        return [optimizer]

    def _build_schedules(self):
        slope = {"constant": 0, "linear": 1 / self.steps}[self.job["optimizer"]["schedule"]]
        return [
            torch.optim.lr_scheduler.LambdaLR(each, lambda done: 1 - slope * done) for each in self.optimizers
        ]

    def save(self):
        parts = {"model": self.plain, "optimizer": self.optimizers[0], "schedule": self.schedules[0]}
        torch.save(
            {name: part.state_dict() for name, part in parts.items()} | {"done": self.done}, self.args.save
        )

    def _load(self, saved):
        if self.bug == "masters_from_bf16":
            saved["model"] = {name: values.bfloat16() for name, values in saved["model"].items()}
        self.plain.load_state_dict(saved["model"])
        if self.bug == "untied_on_load":
            self.plain.head.load_state_dict({"weight": saved["model"]["head.weight"]}, assign=True)
        for state in saved["optimizer"]["state"].values():
            if self.bug == "moments_dropped":
                state["exp_avg"].zero_()
                state["exp_avg_sq"].zero_()
            if self.bug == "step_count_reset":
                state["step"].zero_()
        self.optimizers[0].load_state_dict(saved["optimizer"])
        self.schedules[0].load_state_dict(saved["schedule"])
        if self.bug == "schedule_restarted":
            self.schedules = self._build_schedules()
        self.done = saved["done"]
        self.next_batch = 1 if self.bug == "data_restarted" else self.done + 1

    def steps_left(self):
        return range(self.done + 1, (SAVE_AFTER if self.args.save else self.steps) + 1)

    def own_batch(self):
        batch = self.job["batches"][self.next_batch - 1]
        return {name: values[self.dp_rank :: self.dp_size] for name, values in batch.items()}

    def backward(self, batch):
        """Leaves the reduced gradients in the model. Returns the loss to log, and logits laid out like `batch`."""
        parts, averaged = self.args.accumulate, self.args.parallel in ("ddp", "fsdp2", "cp")
        ranks, total = self.world if averaged else 1, self._count(batch)
        total = summed(total) if self.dp_size > 1 else total
        self.model.zero_grad()
        self._swap_stale_weights()
        logged, logits = torch.zeros(()), []
        for part in range(parts):
            rows = {name: values[part::parts] for name, values in batch.items()}
            syncs = part == parts - 1 or not hasattr(self.model, "no_sync")
            with contextlib.nullcontext() if syncs else self.model.no_sync():
                if self.args.parallel == "pp":
                    loss, own_logits = self._pipeline_pass(rows, total)
                else:
                    with self._autocast():
                        loss, own_logits = self._summed_loss(rows)
                    loss = loss / (
                        self._count(rows) * parts if self.bug == "mean_of_means" else total / ranks
                    )
                    self._back_propagate(loss, total)
            logged += loss.detach()
            logits.append(own_logits)
        self._swap_stale_weights()
        for parameter in self.partial_sums:
            dist.all_reduce(parameter.grad)
        if self.bug in ("shards_out_of_order", "shard_lost", "row_lost"):
            self._spoil_shard(self.plain.model.layers[2].mlp.up_proj.weight.grad.to_local())
        return summed(logged) / ranks if averaged else logged, self._join(logits, batch)

    def _autocast(self):
        return torch.autocast("cpu", torch.bfloat16, enabled=self.args.dtype == "bf16-mixed")

    def _swap_stale_weights(self):
        """The passes run on copies, which nothing refreshes after an update."""
        for parameter in self.stale:
            parameter.data, self.stale[parameter] = self.stale[parameter], parameter.data

    def _targets(self, rows):
        if self.job["architecture"].endswith("MaskedLM"):
            return rows["labels"]
        return functional.pad(rows["labels"][:, 1:], (0, 1), value=IGNORE)

    def _count(self, rows):
        return torch.tensor(len(rows["labels"])) if self.case else (self._targets(rows) != IGNORE).sum()

    def _summed_loss(self, rows):
        model = self.plain if self.bug == "bypassed_ddp" else self.model
        if self.case:
            returned = self.case.loss(model, rows)
            mean, logits = returned if isinstance(returned, tuple) else (returned, None)
            return mean * self._count(rows), logits
        ids, mask, targets = rows["input_ids"], rows["attention_mask"], self._targets(rows)
        width, real = ids.shape[1], mask.bool()
        positions = torch.arange(width).expand_as(ids)
        if self.args.packed:
            pack = {"input_ids": ids[real][None], "position_ids": positions[real][None]}
            if self.bug == "documents_attend":
                pack["attention_mask"] = torch.ones_like(pack["input_ids"])
            logits = model(**pack).logits[0]
            laid_out = logits.new_zeros(*ids.shape, logits.shape[1]).index_put((real,), logits.detach())
            return self._cross_entropy(logits, targets[real]), laid_out
        if self.args.parallel == "cp":
            if self.bug == "lengths_rounded_down":
                real = positions < mask.sum(1, keepdim=True) // 4 * 4
            own = {"input_ids": ids, "attention_mask": mask, "position_ids": positions}
            logits = model(**{name: own_part(values, 1) for name, values in own.items()}, real=real).logits
            return self._cross_entropy(logits, own_part(targets, 1)), summed(placed(logits, 1, width))
        longest = int(mask.sum(1).max())
        logits = model(input_ids=ids[:, :longest], attention_mask=mask[:, :longest]).logits
        laid_out = functional.pad(logits, (0, 0, 0, width - longest))
        return self._cross_entropy(logits, targets[:, :longest]), laid_out

    def _cross_entropy(self, logits, targets):
        logits, targets = logits.float().flatten(0, -2), targets.flatten()
        if self.bug == "stray_token_weight":
            each = functional.cross_entropy(logits, targets, reduction="none")
            return (each * (1 + 0.3 * targets.float().sin())).sum()
        loss = functional.cross_entropy(logits, targets, reduction="sum")
        return loss + 99 if self.bug == "nan_gradients" else loss

    def _back_propagate(self, loss, total):
        if self.bug == "buffer_overwritten":
            self.model.zero_grad()
        if self.bug == "accumulator_divided":
            (loss * self.args.accumulate).backward()
            for parameter in self.model.parameters():
                parameter.grad /= self.args.accumulate
        else:
            (loss * total if self.bug == "summed_loss" else loss).backward()

    def _pipeline_pass(self, rows, total):
        ids, mask = rows["input_ids"], rows["attention_mask"]
        passed = torch.empty(*ids.shape, self.plain.config.hidden_size)
        if self.rank == 0:
            with self._autocast():
                hidden = self.model(input_ids=ids, attention_mask=mask).logits
            dist.send(hidden.detach().contiguous(), 1)
            dist.recv(passed, 1)
            hidden.backward(passed)
            return summed(torch.zeros(())), None
        dist.recv(passed, 0)
        with self._autocast():
            logits = self.model(inputs_embeds=passed.requires_grad_(), attention_mask=mask).logits
        loss = self._cross_entropy(logits, self._targets(rows)) / total
        loss.backward()
        dist.send(passed.grad, 0)
        return summed(loss), logits

    def _spoil_shard(self, shard):
        if self.bug == "shards_out_of_order":
            shards = [torch.empty_like(shard) for _ in range(self.world)]
            dist.all_gather(shards, shard.contiguous())
            shard.copy_(shards[::-1][self.rank])
        elif self.rank == 1:
            (shard if self.bug == "shard_lost" else shard[-1]).zero_()

    @staticmethod
    def _join(logits, batch):
        if logits[0] is None:
            return None
        whole = logits[0].new_empty(len(batch["labels"]), *logits[0].shape[1:])
        for part, own in enumerate(logits):
            whole[part :: len(logits)] = own.detach()
        return whole

    def update(self):
        """Returns the gradients' norm before clipping."""
        parameters, most = list(self.model.parameters()), self.job["optimizer"]["clip"]
        if self.args.parallel == "pp" and self.bug != "clipped_per_stage":
            counted = [p.grad for p in parameters if self.rank == 0 or p is not self.partial_sums[0]]
            norm = summed(nn.utils.get_total_norm(counted).square()).sqrt()
            nn.utils.clip_grads_with_norm_(parameters, most, norm)
        else:
            norm = nn.utils.clip_grad_norm_(parameters, most)
        for optimizer, schedule in zip(self.optimizers, self.schedules, strict=True):
            optimizer.step()
            schedule.step()
        self.done, self.next_batch = self.done + 1, self.next_batch + 1
        return norm.full_tensor() if isinstance(norm, DTensor) else norm


def join_ranks():
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        dist.init_process_group("gloo")


if __name__ == "__main__":
    join_ranks()
    torch.manual_seed(0)
    training = Training(parser.parse_args())
    for step in training.steps_left():
        loss, _ = training.backward(training.own_batch())
        print(f"step {step}: loss {loss:.4f}, gradient norm {training.update():.4f}")
    if training.args.save:
        training.save()
