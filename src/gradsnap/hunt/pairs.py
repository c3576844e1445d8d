"""Choose few combinations that together hold every pair of values."""

import itertools
import random
from collections.abc import Callable, Sequence

Combination = tuple[int, ...]  # for each name, the number of its value. Number 0 is its baseline
Value = tuple[int, int]  # a name's number, and its value's
Pair = tuple[Value, ...]  # two values, or one where there is only one name

_ATTEMPTS = 20


def all_pairs(sizes: Sequence[int]) -> list[Pair]:
    values = [[(name, number) for number in range(size)] for name, size in enumerate(sizes)]
    names = itertools.combinations(values, min(2, len(sizes)))
    return [pair for chosen in names for pair in itertools.product(*chosen)]


def pairs_of(combination: Combination) -> set[Pair]:
    return set(itertools.combinations(enumerate(combination), min(2, len(combination))))


def changes(combination: Combination) -> frozenset[Value]:
    """Its values that are not the baseline's."""
    return frozenset((name, number) for name, number in enumerate(combination) if number)


def with_values(combination: Combination, *values: Value) -> Combination:
    given = dict(values)
    return tuple(given.get(name, number) for name, number in enumerate(combination))


def cover(
    sizes: Sequence[int], starts: dict[Pair, Combination], is_allowed: Callable[[Combination], bool]
) -> list[Combination]:
    """Combinations that hold all the pairs in `starts`, which gives for each pair one that may be run.

    This is the shortest of several greedy attempts, and is the same each time.
    """
    attempts = (_greedy(sizes, starts, is_allowed, random.Random(seed)) for seed in range(_ATTEMPTS))
    return min(attempts, key=len)


def _greedy(
    sizes: Sequence[int],
    starts: dict[Pair, Combination],
    is_allowed: Callable[[Combination], bool],
    chance: random.Random,
) -> list[Combination]:
    missing, chosen = set(starts), []
    order = chance.sample(list(starts), len(starts))
    # The pairs of the two longest lists each need a run, so the others are fitted around those.
    order.sort(key=lambda pair: -sum(sizes[name] for name, _ in pair))
    for pair in order:
        if pair not in missing:
            continue
        combination = starts[pair]
        free = [name for name in range(len(sizes)) if name not in dict(pair)]
        chance.shuffle(free)
        for name in free * 2:  # the second time, it knows what the later names took
            numbers = chance.sample(range(sizes[name]), sizes[name])
            options = [with_values(combination, (name, number)) for number in numbers]
            options.sort(key=lambda option: -len(pairs_of(option) & missing))
            combination = next(option for option in options if option == combination or is_allowed(option))
        chosen.append(combination)
        missing -= pairs_of(combination)
    return chosen
