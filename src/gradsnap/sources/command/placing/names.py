"""Guess the golden's names for parameters that stages or ranks number from 0, or that have other names altogether."""

import itertools
import re
from collections.abc import Iterator

from gradsnap.sources.command.placing.inventory import Own
from gradsnap.sources.command.placing.survey import Axis, Names, Survey

NUMBER = re.compile(r"(?<![^.])\d+(?=\.)")
_PART = re.compile(r"^model\d+\.")
_DEEPEST_LIST = 3
Line = list[list[Own]]  # the stages of one copy of the model, in order


def as_they_are(survey: Survey) -> Names:
    return {own: own.golden or _PART.sub("", own.name) for own in survey.rank_of}


def by_renumbering(survey: Survey, names: Names) -> Names:
    """Layers may be spread along one axis of ranks, and the experts in them along another."""
    for depth in range(_DEEPEST_LIST):
        tried = [(axis, _renumbered(survey, names, lines, depth)) for axis, lines in _orders(survey)]
        names = _best(survey, names, tried)
    return names


def by_order(survey: Survey, names: Names) -> Names:
    return _best(survey, names, [(axis, _in_order(survey, names, lines)) for axis, lines in _orders(survey)])


def _best(survey: Survey, names: Names, tried: list[tuple[Axis, Names]]) -> Names:
    """Of those that leave less unexplained than `names`, the one that values and process groups speak for."""

    def gaps(names: Names) -> int:
        return len(survey.unplaced(names)) + len(survey.uncovered(names))

    def evidence(axis: Axis, names: Names) -> tuple[int, ...]:
        equal = sum(survey.has_values_of(own, name) for own, name in names.items())
        versions = len({(name, own.digest) for own, name in names.items()})  # replicas should agree
        return -gaps(names), equal, -versions, survey.is_group(axis), axis.stride

    before = gaps(names)
    better = [pair for pair in tried if gaps(pair[1]) < before]
    return max(better, key=lambda pair: evidence(*pair))[1] if better else names


def _orders(survey: Survey) -> Iterator[tuple[Axis, list[Line]]]:
    """A rank's several parts take turns with the other ranks', round and round or there and back."""
    ranks = survey.ranks
    for axis, turns_back in itertools.product(survey.axes, (False, True)):
        lines = list(axis.lines(len(ranks)))
        if not any(_has_replicas(survey, line) for line in lines):
            yield axis, [_stages(survey, line, turns_back) for line in lines]


def _has_replicas(survey: Survey, line: list[int]) -> bool:
    held = (survey.ranks[rank] for rank in line)
    seen = {(*each.stages, *((own.name, own.digest) for own in each.parameters)) for each in held}
    return len(seen) < len(line)


def _stages(survey: Survey, line: list[int], turns_back: bool) -> Line:
    stages: dict[tuple[int, int, int], list[Own]] = {}
    for at, held in enumerate(survey.ranks[rank] for rank in line):
        for own in held.parameters:
            number = held.stages[own.part] if own.part < len(held.stages) else None
            place = -at if turns_back and own.part % 2 else at
            stages.setdefault((0, number, at) if number is not None else (1, own.part, place), []).append(own)
    return [stages[key] for key in sorted(stages)]


def _split(name: str, depth: int) -> tuple[str, int, str] | None:
    """Into its list's name, its number in that list, and the rest. `depth` lists lie around that one."""
    found = next(itertools.islice(NUMBER.finditer(name), depth, None), None)
    return found and (name[: found.start()], int(found[0]), name[found.end() :])


def _renumbered(survey: Survey, names: Names, lines: list[Line], depth: int) -> Names:
    """Only lists whose members, over all the stages, are as many as the golden's."""
    golden: dict[str, set[int]] = {}
    for name, number, _ in filter(None, (_split(name, depth) for name in survey.manifest.parameters)):
        golden.setdefault(name, set()).add(number)
    found = dict(names)
    for line in lines:
        lists: dict[str, dict[tuple[int, int], list[tuple[Own, str]]]] = {}
        for stage, held in enumerate(line):
            for own in held:
                if parts := _split(names[own], depth):
                    lists.setdefault(parts[0], {}).setdefault((stage, parts[1]), []).append((own, parts[2]))
        for name, members in lists.items():
            numbers = golden.get(name, set())
            if len(members) == len(numbers) and {number for _, number in members} != numbers:
                for member, number in zip(sorted(members), sorted(numbers), strict=True):
                    found |= {own: f"{name}{number}{rest}" for own, rest in members[member]}
    return found


def _in_order(survey: Survey, names: Names, lines: list[Line]) -> Names:
    """Each takes the first of the golden's that is free and fits, unless values or its name's end say another."""
    entries, found = survey.manifest.parameters, dict(names)
    for line in lines:
        held = [own for stage in line for own in stage]
        sure = {own for own in held if survey.could_be(own, names[own]) and not NUMBER.search(names[own])}
        taken = {names[own] for own in sure}
        free = [name for name in entries if name not in taken]
        free += [name for name, entry in entries.items() for _ in entry.aliases]  # stages may each hold it
        for own in (own for own in held if own not in sure):
            alike = (name for name in free if (entries[name].gradient != "frozen") == own.trains)
            if fitting := [name for name in alike if survey.could_be(own, name)]:
                end = own.name.rpartition(".")[2]
                found[own] = max(fitting, key=lambda n: (survey.has_values_of(own, n), n.endswith(end)))
                free.remove(found[own])
    return found
