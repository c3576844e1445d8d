"""How a candidate is judged: measured tolerances, or the classic elementwise check."""

import fnmatch
import math
from dataclasses import dataclass

from gradsnap.errors import InputError


@dataclass(frozen=True)
class Override:
    """Multiplies the measured limits of the tensors whose keys match a glob."""

    tensor: str
    factor: float
    reason: str

    def matches(self, key: str) -> bool:
        return fnmatch.fnmatchcase(key, self.tensor)

    def __str__(self) -> str:
        return f"limits of {self.tensor} × {self.factor:g}: {self.reason}"


@dataclass(frozen=True)
class Rule:
    rtol: float | None = None
    atol: float | None = None
    exact: bool = False
    strict: bool = False
    overrides: tuple[Override, ...] = ()

    def __post_init__(self) -> None:
        for flag, value in (("--rtol", self.rtol), ("--atol", self.atol)):
            if value is not None and self.exact:
                raise InputError(f"--exact asks for bit equality, so it cannot go with {flag}. Drop one.")
            if value is not None and not (math.isfinite(value) and value >= 0):
                raise InputError(f"{flag} is {value}. Give a finite number, zero or more.")

    @property
    def name(self) -> str:
        if self.exact:
            return "exact"
        return "measured" if self.rtol is None and self.atol is None else "elementwise"

    @property
    def elementwise(self) -> tuple[float, float] | None:
        """`(rtol, atol)`, unless measured tolerances judge."""
        return None if self.name == "measured" else (self.rtol or 0.0, self.atol or 0.0)

    def flags(self) -> list[str]:
        words = []
        for flag, value in (("--rtol", self.rtol), ("--atol", self.atol)):
            words += [] if value is None else [flag, repr(value)]
        return words + [flag for flag, given in (("--exact", self.exact), ("--strict", self.strict)) if given]

    def factor(self, key: str) -> float:
        return max((o.factor for o in self.overrides if o.matches(key)), default=1.0)
