"""The search through combinations, against made-up scripts whose bugs are known."""

import itertools
import random

import pytest

from gradsnap.hunt.pairs import all_pairs, changes, pairs_of
from gradsnap.hunt.search import Search


def hunt(sizes, outcome, at_once=1, every=False, seed=0):
    """Runs end in a seeded order."""
    search, running, chance = Search(sizes, every), [], random.Random(seed)
    while True:
        while len(running) < at_once and (chosen := search.choose(running)):
            assert chosen not in search.outcomes and chosen not in running
            running.append(chosen)
        if not running:
            return search
        ended = running.pop(chance.randrange(len(running)))
        search.record(ended, outcome(ended))


def script(**needs):
    """For each outcome, the sets of values that give it. The first outcome that fits wins."""
    return lambda combination: next(
        (name for name, sets in needs.items() for each in sets if set(each) <= set(enumerate(combination))),
        "pass",
    )


def found(search, outcome="fail"):
    assert not any(culprit.untried for culprit in search.culprits)
    return sorted(sorted(changes(c.combination)) for c in search.culprits if c.outcome == outcome)


def changed_pairs(sizes):
    return [list(pair) for pair in all_pairs(sizes) if all(number for _, number in pair)]


@pytest.mark.parametrize(
    ("sizes", "most"), [([3], 3), ([1, 1], 1), ([2] * 5, 6), ([3, 2, 2], 7), ([4, 4, 2], 16), ([3] * 8, 17)]
)
def test_few_runs_cover_every_pair(sizes, most):
    search = hunt(sizes, script())
    assert search.passed_pairs() == set(all_pairs(sizes)) and len(search.outcomes) <= most


@pytest.mark.parametrize(
    ("sizes", "at_once"), [([2] * 5, 1), ([2] * 5, 8), ([4, 2, 2, 2], 1), ([4, 2, 2, 2], 4)]
)
def test_among_32_any_bug_of_two_flags_is_narrowed_in_under_20_runs(sizes, at_once):
    for bug in changed_pairs(sizes):
        search = hunt(sizes, script(fail=[bug]), at_once)
        assert found(search) == [bug] and len(search.outcomes) < 20, (bug, len(search.outcomes))


@pytest.mark.parametrize("at_once", [1, 2, 16])
def test_among_32_two_bugs_are_both_found(at_once):
    for bugs in itertools.combinations(changed_pairs([2] * 5), 2):
        assert found(hunt([2] * 5, script(fail=bugs), at_once)) == list(bugs)


@pytest.mark.parametrize("seed", range(20))
def test_no_bug_or_rejection_hides_another_or_a_pair(seed):
    chance = random.Random(seed)
    sizes = [chance.randint(2, 3) for _ in range(chance.randint(4, 5))]
    drawn = [pair[: chance.choice([1, 2, 2])] for pair in chance.sample(changed_pairs(sizes), 4)]
    kept = [one for one in drawn if sum(set(other) <= set(one) for other in drawn) == 1]
    rejected, crashing, bugs = kept[:1], kept[1:2] if seed % 2 else [], kept[1 + seed % 2 :]
    outcome = script(skip=rejected, error=crashing, fail=bugs)
    search = hunt(sizes, outcome, at_once=chance.choice([1, 3, 8]), seed=seed)
    assert (found(search), found(search, "skip"), found(search, "error")) == (
        sorted(bugs),
        rejected,
        crashing,
    )
    passing = [each for each in itertools.product(*map(range, sizes)) if outcome(each) == "pass"]
    assert search.passed_pairs() == set().union(*map(pairs_of, passing))


def test_a_flag_that_is_rejected_without_another_is_tried_with_it():
    def outcome(combination):
        layout, sequence_parallel, recompute, _ = combination
        if sequence_parallel and layout != 2:
            return "skip"
        return "fail" if sequence_parallel and recompute else "pass"

    search = hunt([3, 2, 2, 2], outcome)
    assert found(search, "skip") == [[(1, 1)]] and found(search) == [[(0, 2), (1, 1), (2, 1)]]
    assert ((1, 1), (3, 1)) in search.passed_pairs()


def test_a_rejected_pair_is_tried_with_a_value_that_fails_elsewhere():
    outcomes = {(1, 1, 0): "skip", (1, 0, 1): "fail"}
    search = hunt([2, 2, 2], lambda combination: outcomes.get(combination, "pass"))
    assert search.passed_pairs() == set(all_pairs([2, 2, 2]))


def test_a_failing_baseline_does_not_hide_a_second_bug():
    search = hunt([2] * 4, script(fail=[[(0, 0)], [(0, 1), (2, 1)]]))
    assert found(search) == [[], [(0, 1), (2, 1)]]


def test_an_expected_failure_does_not_hide_a_second_bug():
    search = hunt([2] * 5, script(xfail=[[(0, 1)]], fail=[[(1, 1), (2, 1)]]))
    assert found(search) == [[(1, 1), (2, 1)]]


def test_every_runs_them_all_and_finds_a_bug_of_four_flags():
    bug = [(0, 1), (1, 1), (2, 1), (4, 1)]
    search = hunt([2] * 5, script(fail=[bug]), at_once=3, every=True)
    assert len(search.outcomes) == 32 and found(search) == [bug]


@pytest.mark.parametrize("outcome", ["skip", "error", "fail"])
def test_a_script_that_never_passes_is_given_up(outcome):
    search = hunt([2] * 6, lambda combination: outcome)
    assert found(search, outcome) == [[]] and len(search.outcomes) < 16
