"""What a diagnosis may look at: the first phase that failed, and a few facts about the run."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from gradsnap.golden.keys import key_of, parse_key
from gradsnap.golden.reader import Reader
from gradsnap.judge.results import TensorResult
from gradsnap.judge.tolerances import Tolerances
from gradsnap.judge.verdict import block_usage, structural_result
from gradsnap.observe.measure.ranks import Measurement
from gradsnap.observe.measure.statistics import MIN_BLOCK_ELEMENTS, Stats
from gradsnap.observe.run import RunFacts


@dataclass
class Evidence:
    reader: Reader
    measurement: Measurement
    results: dict[str, TensorResult]
    tolerances: Tolerances | None
    step: int
    facts: RunFacts
    device: str | None
    tokens: np.ndarray | None  # each stored row's row and position in the batch, if outputs are tokens

    def status(self, kind: str) -> str | None:
        result = self.results.get(key_of(kind, step=self.step))
        return result.status if result else None

    def failing(self, *kinds: str, check: str | None = None) -> list[str]:
        """The results of these kinds that fail; with `check`, only those that fail that one."""
        failed = {key: result for key, result in self.results.items() if result.status == "fail"}
        keys = (key for key in failed if parse_key(key).kind in kinds or not kinds)
        return [key for key in keys if check in (None, failed[key].checks[0].name)]

    def differs(self, kind: str) -> bool:
        """Whether this result was measured, and is wrong."""
        return self.status(kind) == "fail" and key_of(kind, step=self.step) in self.measured

    @property
    def is_split(self) -> bool:
        """Whether the batch may have been cut among ranks or micro-batches."""
        known = bool(self.facts.numbers) and not self.facts.own_loop and not self.reader.manifest.command
        return not known or self.parts > 1

    @property
    def parts(self) -> float:
        """At most how many ranks and micro-batches are known to share the batch."""
        return math.prod(n for name, n in self.facts.numbers.items() if name != "the loss scale")

    @cached_property
    def measured(self) -> dict[str, Stats]:
        """Everything whole and finite, activations included."""
        stats = self.measurement.stats
        return {key: stats[key] for key in stats if structural_result(key, self.measurement) is None}

    @property
    def parameter_kind(self) -> str:
        return "update" if any(parse_key(key).kind == "update" for key in self.results) else "grad"

    @cached_property
    def strong(self) -> dict[str, Stats]:
        """The gradients, or updates, whose verdict means something, in the model's order."""
        return {
            key: self.measured[key]
            for key, result in self.results.items()
            if parse_key(key).kind == self.parameter_kind
            and key in self.measured
            and result.status != "weak"
            and self.measured[key].norm > 2 * self.noise(key)
        }

    @cached_property
    def wrong(self) -> dict[str, Stats]:
        return {key: stats for key, stats in self.strong.items() if self.results[key].status == "fail"}

    @cached_property
    def token_usage(self) -> np.ndarray | None:
        """Each token's logit error over its limit, if each token is a block of its own."""
        key = key_of("logits", step=self.step)
        stats = self.measured.get(key)
        if (
            stats is None
            or self.tolerances is None
            or self.tokens is None
            or stats.shape[1] < MIN_BLOCK_ELEMENTS
        ):
            return None
        return block_usage(stats, self.tolerances.limits(key, stats))[: stats.shape[0]]

    def noise(self, key: str) -> float:
        return self.tolerances.noise(key) if self.tolerances else 1e-6 * self.measured[key].norm

    def is_multiple(self, key: str) -> bool:
        """Whether the tensor is the golden's times one factor, to within noise."""
        stats = self.measured[key]
        residual = math.sqrt(max(0.0, stats.error**2 - (stats.scale_error * stats.norm) ** 2))
        # The sums are fp32, so the subtraction above is good to about a part in a thousand.
        return residual <= 4 * self.noise(key) * max(1.0, abs(1 + stats.scale_error)) + 2e-3 * stats.error
