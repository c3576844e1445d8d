"""Hold the near-ties that a run had replayed to the number that rounding explains."""

from collections.abc import Iterable

from gradsnap.golden.manifest import NoiseEntry
from gradsnap.judge.results import Check

# For each `routing/` key whose router ran: the golden's rows of the tokens that were replayed.
Routing = dict[str, set[int]]


def joined(ranks: Iterable[Routing | None]) -> Routing:
    """Replicas replay the same tokens, which count once."""
    whole: Routing = {}
    for routing in ranks:
        for key, rows in (routing or {}).items():
            whole.setdefault(key, set()).update(rows)
    return whole


def excess_replays(routing: Routing, noise: NoiseEntry | None) -> list[Check]:
    """A failed check for each router that had more. Format version 1 has no bounds."""
    bounds = noise.near_ties if noise else {}
    checks = (
        Check(key, len(rows), bounds[key].most, "tokens replayed")
        for key, rows in routing.items()
        if key in bounds
    )
    return [check for check in checks if not check.passed]
