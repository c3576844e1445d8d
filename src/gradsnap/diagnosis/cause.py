"""What a diagnosis gives."""

from dataclasses import dataclass


@dataclass
class Cause:
    """One explanation that fits a failure."""

    cause: str
    evidence: str
