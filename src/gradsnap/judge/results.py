"""What a comparison finds of one tensor, as plain records."""

from dataclasses import dataclass, field


@dataclass
class Check:
    """One number against its limit. It passes when `value <= limit`."""

    name: str
    value: float
    limit: float
    where: str = ""

    @property
    def passed(self) -> bool:
        return self.value <= self.limit

    @property
    def usage(self) -> float:
        """The share of the limit that was used; above 1 is a failure."""
        if self.limit > 0:
            return self.value / self.limit
        return 0.0 if self.passed else float("inf")


@dataclass
class TensorResult:
    name: str
    status: str  # pass, fail, weak or not_given
    checks: list[Check] = field(default_factory=list)
    # Root-mean-square error on a coarse grid, kept for the worst failing tensors only.
    heat_map: list[list[float]] | None = None

    @property
    def worst(self) -> Check | None:
        return max(self.checks, key=lambda check: check.usage, default=None)

    @property
    def usage(self) -> float:
        return self.worst.usage if self.worst else 0.0
