"""Decide which combination to run next, from the outcomes so far. Nothing here starts a run."""

import itertools
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from gradsnap.hunt.pairs import Combination, Pair, Value, all_pairs, changes, cover, pairs_of, with_values

PASS, REJECTED, ERROR = "pass", "skip", "error"  # any other outcome is some kind of difference
_HOW_FAR = {REJECTED: 0, ERROR: 1, PASS: 3}  # a difference is 2


@dataclass
class Culprit:
    """The fewest changes from the baseline that are known to give an outcome other than a pass."""

    combination: Combination
    outcome: str
    cures: list[frozenset[Value]]  # the changes of the runs that had these too, and yet got further
    untried: list[Combination]  # those with one change fewer. It is narrowed once none is left

    def explains(self, combination: Combination) -> bool:
        made = changes(combination)
        return changes(self.combination) <= made and not any(cure <= made for cure in self.cures)


class Search:
    """Runs the baseline, and then covers all pairs with runs that pass. Whatever does not pass is narrowed first."""

    def __init__(self, sizes: Sequence[int], every: bool = False) -> None:
        self._sizes, self._every = sizes, every
        self.baseline: Combination = (0,) * len(sizes)
        self.outcomes: dict[Combination, str] = {}
        self.culprits: list[Culprit] = []
        self._plan: list[Combination] = []
        self._is_stale = False  # whether the plan was made without something that is now known

    def record(self, combination: Combination, outcome: str) -> None:
        self.outcomes[combination] = outcome
        self.culprits = []
        for each in sorted(self.outcomes, key=lambda each: len(changes(each))):
            if self.outcomes[each] != PASS and not self._is_explained(each, self.outcomes[each]):
                self.culprits.append(self._culprit(each))
        self._is_stale |= outcome != PASS or combination not in self._plan

    def choose(self, running: Collection[Combination] = ()) -> Combination | None:
        """None if nothing can start until one of those `running` ends. With none running, the search is over."""
        taken = {*self.outcomes, *running}
        if self._every:
            return next(
                (each for each in itertools.product(*map(range, self._sizes)) if each not in taken), None
            )
        if self.baseline not in taken:
            return self.baseline
        # One at a time, since two failures often narrow to the same values.
        narrower = next((culprit.untried[0] for culprit in self.culprits if culprit.untried), None)
        if narrower is not None:
            # A new plan would meet the same failure again, so until it is narrowed only the old one goes on.
            planned = (each for each in self._plan if not self._is_explained(each))
            return next((each for each in (narrower, *planned) if each not in taken), None)
        if self._is_stale or taken.issuperset(self._plan):
            self._plan, self._is_stale = self._cover(running), False
        if not self._plan and not running:
            self._plan = list(self._possible_cures()) or self._cover_masked()
        return next((each for each in self._plan if each not in taken), None)

    def passed_pairs(self) -> set[Pair]:
        return {pair for each in self._with_outcome(PASS) for pair in pairs_of(each)}

    def _with_outcome(self, outcome: str) -> list[Combination]:
        return [each for each, found in self.outcomes.items() if found == outcome]

    def _is_explained(self, combination: Combination, outcome: str | None = None) -> bool:
        return any(c.explains(combination) for c in self.culprits if outcome in (None, c.outcome))

    def _culprit(self, combination: Combination) -> Culprit:
        outcome, made = self.outcomes[combination], changes(combination)
        cures = [
            changes(other)
            for other, found in self.outcomes.items()
            if _HOW_FAR.get(found, 2) > _HOW_FAR.get(outcome, 2) and made <= changes(other)
        ]
        smaller = [each for each in _one_change_fewer(combination) if each not in self.outcomes]
        untried = [each for each in smaller if not self._is_explained(each, outcome)]
        if len(untried) < len(smaller):
            # Some would meet an earlier culprit, since this run has its cure. A smaller cure leaves more to try.
            untried += self._smaller_cures(made)
        # First those that most likely still fail: they keep the most pairs that have never passed.
        passed = self.passed_pairs()
        untried.sort(key=lambda each: -sum(all(n for _, n in pair) for pair in pairs_of(each) - passed))
        return Culprit(combination, outcome, cures, untried)

    def _smaller_cures(self, made: frozenset[Value]) -> Iterator[Combination]:
        for culprit in self.culprits:
            for cure in sorted((cure for cure in culprit.cures if cure <= made), key=len)[:1]:
                for each in _one_change_fewer(with_values(self.baseline, *cure)):
                    if each not in self.outcomes and culprit.explains(each):
                        yield each

    def _cover(self, running: Collection[Combination]) -> list[Combination]:
        """For the pairs that have not passed, combinations that avoid every culprit."""

        def is_allowed(combination: Combination) -> bool:
            return combination not in self.outcomes and not self._is_explained(combination)

        covered = self.passed_pairs().union(*map(pairs_of, running))
        bases, starts = [self.baseline, *self._with_outcome(PASS)], {}
        for pair in all_pairs(self._sizes):
            options = (with_values(base, *pair) for base in bases)
            if pair not in covered and (start := next(filter(is_allowed, options), None)):
                starts[pair] = start
        return cover(self._sizes, starts, is_allowed)

    def _possible_cures(self) -> Iterator[Combination]:
        """A script may reject a flag only for lack of another, so each other value is added to it once."""
        rejections = [culprit for culprit in self.culprits if culprit.outcome == REJECTED]
        for culprit in rejections:
            for name, size in enumerate(self._sizes):
                if culprit.combination[name]:
                    continue
                for number in range(1, size):
                    each = with_values(culprit.combination, (name, number))
                    if each not in self.outcomes and sum(other.explains(each) for other in rejections) == 1:
                        yield each

    def _cover_masked(self) -> list[Combination]:
        """A pair that cannot avoid a culprit is still run once, since one of its values may be a cure."""
        tried = {pair for each in self.outcomes for pair in pairs_of(each)}
        starts = {
            pair: with_values(self.baseline, *pair) for pair in all_pairs(self._sizes) if pair not in tried
        }

        def is_allowed(combination: Combination) -> bool:
            met = [culprit for culprit in self.culprits if culprit.explains(combination)]
            return len(met) <= 1 and combination not in self.outcomes

        return cover(self._sizes, starts, is_allowed)


def _one_change_fewer(combination: Combination) -> list[Combination]:
    return [with_values(combination, (name, 0)) for name, _ in sorted(changes(combination))]
