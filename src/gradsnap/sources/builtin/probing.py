"""Make our own step compute as a noise probe says."""

import contextlib
import random

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from gradsnap.frameworks.dtensor import to_local
from gradsnap.observe.perturb.discontinuities import FlippedTies
from gradsnap.observe.perturb.emulation import (
    LOW,
    FreshRoundings,
    RoughConvolutions,
    TruncatedAttention,
    WideAccumulation,
    emulate_fp8,
    quantize,
    round_at_random,
)
from gradsnap.observe.plan import Probe
from gradsnap.observe.structure import cast_running_statistics
from gradsnap.sources.builtin.blockwise import BlockByBlock
from gradsnap.sources.builtin.step import Loop, Replay
from gradsnap.sources.builtin.tasks.placeholders import placeholder


class Emulation:
    """Makes a replay with fp32 master weights behave like `probe`, from each step's start to its gradients."""

    def __init__(self, probe: Probe, replay: Replay) -> None:
        model, task, context, self._monitor = replay.model, replay.task, replay.context, replay.monitor
        self._probe, self._model, self._dtype = probe, model, context.compute_dtype
        self._generator = torch.Generator(context.device).manual_seed(probe.seed + 1000 * context.dp_rank)
        self._headroom = random.Random(probe.seed).uniform(0.5, 1.0)
        self._quantized = emulate_fp8(task.fp8_part(model), self._headroom) if probe.noise == "fp8" else set()
        self._needs_masters = context.reader.manifest.optimizer is not None
        self.ties, self._step = FlippedTies(probe.tie_roundoff), 0
        self._masters: list[tuple[nn.Parameter, Tensor]] = []
        self._modes = context.cleanup.enter_context(contextlib.ExitStack())
        self._blocks = context.shared(BlockByBlock)
        self._blocks.perturb = self._perturb_fetched
        context.needs.autocast = False
        context.hooks.before_step.append(self._begin)
        context.hooks.after_backward.append(self._end)
        if probe.noise == "optimizer":
            roundings = FreshRoundings(probe, self._generator)
            context.shared(Loop).around_update = lambda: roundings
        # Batch norm wants its statistics to match. transformers keeps its own buffers in fp32.
        if context.task.from_case:
            for module in model.modules():
                for name, buffer in module.named_buffers(recurse=False):
                    setattr(module, name, buffer.to(self._dtype) if buffer.is_floating_point() else buffer)
        cast_running_statistics(model, self._dtype)
        # Far from 0, a rotary angle's own fp32 rounding outweighs all the rest, and is in the golden too.
        if probe.jitter and context.reader.manifest.task.position_offset:
            for name, buffer in model.named_buffers():
                if name.endswith("inv_freq"):
                    buffer.copy_(self._perturb(buffer, False))

    def _begin(self) -> None:
        self._step += 1
        for parameter in self._model.parameters():
            if id(parameter) in self._blocks.placeholders:
                parameter.data = placeholder(parameter.shape, self._dtype, parameter.device)
                continue
            master = to_local(parameter)
            sharded = isinstance(parameter, DTensor)  # then FSDP's policy does the cast
            if self._needs_masters:
                self._masters.append((parameter, master.clone() if sharded else master))
            noisy = self._perturb(master, id(parameter) in self._quantized)
            if sharded:
                master.copy_(noisy)
            else:
                parameter.data = noisy.to(self._dtype)
        if self._dtype in LOW:
            is_large = bool(self._blocks.placeholders)
            wide = WideAccumulation(self._probe, is_large and self._dtype == torch.bfloat16)
            self._blocks.rewound = [self._modes.enter_context(wide).random]
        elif self._probe.flip_ties and self._step >= self._probe.first_flipped_step:
            self._modes.enter_context(self.ties)
        elif self._probe.truncate_attention:
            self._modes.enter_context(RoughConvolutions())
            if self._generator.device.type == "cpu":
                self._modes.enter_context(TruncatedAttention())

    def _perturb_fetched(self, parameter: nn.Parameter, number: int, weights: Tensor) -> Tensor:
        self._generator.manual_seed(self._probe.seed + 1000 * (number + 1))
        return self._perturb(weights, id(parameter) in self._quantized)

    def _perturb(self, weights: Tensor, in_fp8: bool) -> Tensor:
        if in_fp8:
            return quantize(weights, torch.float8_e4m3fn, self._headroom)
        if jitter := self._probe.jitter:
            noise = torch.empty_like(weights).uniform_(-jitter, jitter, generator=self._generator)
            return noise.mul_(weights).add_(weights)
        # Real runs round to nearest, so most probes do. The rest stand in for other dtypes' draws.
        if self._dtype in LOW and self._probe.random_rounding:
            return round_at_random(weights, self._dtype, self._generator)
        return weights

    def _end(self) -> None:
        self._modes.close()
        self._monitor.record.met_ties = self.ties.met_one
        while self._masters:
            parameter, master = self._masters.pop()
            if isinstance(parameter, DTensor):
                to_local(parameter).copy_(master)
            else:
                gradient, parameter.grad, parameter.data = parameter.grad, None, master
                parameter.grad = None if gradient is None else gradient.float()
