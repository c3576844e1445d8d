"""Find a small error of one sign that is inside each step's tolerance, and lasts. This is a CUSUM test."""

from dataclasses import dataclass

from gradsnap.golden.keys import key_of, parse_key
from gradsnap.judge.results import Check

# In shares of a step's tolerance on a scale, which is six times its noise. Rounding has a bias of its own, since
# the same weights are rounded in the same way in every step. What exceeds that may add up to this much.
BIAS = 1 / 3
MOST_EXCESS = 1.5


@dataclass
class _Streak:
    first_step: int
    excess: float = 0.0
    error: float = 0.0  # the sum over its steps


class LastingErrors:
    def __init__(self) -> None:
        self._streaks: dict[tuple[str, str, int], _Streak] = {}  # by a result's kind and name, and the sign
        self.found: Check | None = None  # the first to fail

    def add(self, key: str, error: float, limit: float) -> None:
        """A result's fitted scale less 1, and its step's tolerance on that."""
        kind, name, step = parse_key(key)
        for sign in (1, -1):
            streak = self._streaks.pop((kind, name, sign), None) or _Streak(step)
            streak.excess += sign * error / limit - BIAS
            streak.error += error
            if streak.excess > 0:
                self._streaks[kind, name, sign] = streak
            if streak.excess > MOST_EXCESS and self.found is None:
                scale = 1 + streak.error / (step - streak.first_step + 1)
                where = f"fitted × {scale:.8g} on average over steps {streak.first_step} to {step}"
                self.found = Check(
                    key_of("lasting", f"{kind}/{name}".rstrip("/"), step), streak.excess, MOST_EXCESS, where
                )
