"""Disturb the reference's arithmetic as correct hardware might, without knowing its code."""

import contextlib
import math
from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from gradsnap.frameworks.adapter import Held
from gradsnap.frameworks.quantized import is_quantized
from gradsnap.observe.perturb.discontinuities import FlippedTies
from gradsnap.observe.perturb.emulation import (
    FreshRoundings,
    TruncatedAttention,
)
from gradsnap.observe.perturb.rounding import Rounding
from gradsnap.observe.perturb.sums import OtherSums
from gradsnap.observe.plan import Plan, Probe
from gradsnap.observe.snapshot.parameters import Parameters
from gradsnap.observe.snapshot.pieces import Piece
from gradsnap.precision import ROUNDOFF

# Enough to tip roundings in an optimizer that works in bf16, as Muon does.
_GRADIENT_JITTER = 2.0**-19


class ScriptProbe:
    """With no probe in the plan, it disturbs nothing."""

    def __init__(self, plan: Plan) -> None:
        self._probe = plan.probe or Probe("fp32", "fp32", 0)
        self.ties = FlippedTies(self._probe.tie_roundoff)
        self._rounding = Rounding(self._probe) if self._probe.dtype != "fp32" else None
        self._updating = contextlib.ExitStack()
        if plan.probe:
            torch.compiler.set_stance("force_eager")  # compiled code is out of a dispatch mode's reach
        if self._probe.truncate_attention:
            OtherSums().__enter__()  # for good, since a loss may be summed outside any module

    def arithmetic(self, weights: Iterable[Tensor], is_captured: bool = False) -> AbstractContextManager[Any]:
        """For one pass, which reads these `weights`."""
        if self._rounding is not None:
            return self._rounding.in_pass(weights)
        if self._probe.flip_ties and not is_captured:  # it reads values, which a capture has not
            return self.ties
        return TruncatedAttention() if self._probe.truncate_attention else contextlib.nullcontext()

    def disturb_weights(self, pieces: list[Piece]) -> None:
        if self._probe.jitter:
            self._jitter(
                [p for p in pieces if not is_quantized(p.values)],
                self._probe.jitter,
            )

    def disturb_gradients(self, pieces: list[Piece]) -> None:
        """Those that the optimizer is about to take."""
        if self._probe.jitter:
            self._jitter(pieces, _GRADIENT_JITTER)
        if self._probe.dtype != "fp32":
            for piece in pieces:
                piece.values.copy_(piece.values.bfloat16())

    def before_update(self, device: torch.device) -> None:
        """An optimizer that computes in a low dtype, as Muon does, rounds otherwise in each layout."""
        if self._probe.jitter:
            generator = torch.Generator(device).manual_seed(self._probe.seed)
            self._updating.enter_context(FreshRoundings(self._probe, generator))

    def after_update(self, stepped: Parameters, before: list[Held], groups: list[dict[str, Any]]) -> None:
        """A compiled or capturable Adam works out 1 - beta ** step in fp32, where most of the digits cancel."""
        self._updating.close()
        given = tree_leaves([group.get("betas") for group in groups])
        betas = [float(beta) for beta in given if isinstance(beta, float | Tensor) and beta < 1]
        if self._probe.jitter and betas:
            # A rounding's typical size, halved by the square root.
            error = ROUNDOFF["fp32"] / math.sqrt(12) / (1 - max(betas)) / 2
            for bound, copy in zip(stepped.bound, before, strict=True):
                bound.storage.weight().values.lerp_(copy.values, error)

    def _jitter(self, pieces: list[Piece], size: float) -> None:
        # A generator of our own leaves the script's draws alone, and replicas get the same noise.
        generators = {
            device: torch.Generator(device).manual_seed(self._probe.seed)
            for device in {p.values.device for p in pieces}
        }
        for values in (piece.values for piece in pieces):
            values.addcmul_(
                values, torch.empty_like(values).uniform_(-size, size, generator=generators[values.device])
            )
