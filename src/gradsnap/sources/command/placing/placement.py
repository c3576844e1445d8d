"""Find a mapping for each rank, and say afterwards whether a verdict that rests on it can be trusted."""

import math
from dataclasses import dataclass, field

from gradsnap.errors import CouldNotRun
from gradsnap.golden.keys import key_of, parse_key
from gradsnap.golden.manifest import Manifest
from gradsnap.golden.reader import Reader
from gradsnap.golden.unexercised import first_few
from gradsnap.judge.results import TensorResult
from gradsnap.observe.records import StepRecord
from gradsnap.reports.report import Report
from gradsnap.sources.command.placing.inventory import Inventory, Own
from gradsnap.sources.command.placing.names import NUMBER, as_they_are, by_order, by_renumbering
from gradsnap.sources.command.placing.rules import Rule, draft, rules_of
from gradsnap.sources.command.placing.slices import Cut, agrees, find_cuts
from gradsnap.sources.command.placing.survey import Names, Survey

_PASTE = "save it as mapping.py, and add --mapping mapping.py:mapping."
# A misplaced weight must be expected to move the loss by this many tolerances, for a right loss to vouch for it.
_LOSS_TOLERANCES = 30


@dataclass
class Placement:
    rules: list[list[Rule]]  # for each rank
    guessed: list[str] = field(default_factory=list)  # the golden's parameters whose places no values prove
    by_order: bool = False  # whether names were guessed from nothing but the parameters' order
    notes: list[str] = field(default_factory=list)

    def settle(self, report: Report, golden: Manifest, first_step: list[StepRecord]) -> None:
        """A wrong guess fails as a bug does. So a failure stands only if the run itself bears the guess out."""
        report.notes += self.notes
        if report.passed and self.by_order:
            _require_same_dropout(first_step, golden)
        if report.verdict != "fail" or not report.tensors:
            return
        results = {result.name: result for result in report.tensors}
        if doubted := [name for name in self.guessed if not self._is_borne_out(name, results, golden)]:
            seen = (
                f" If it is right, the cause is: {report.diagnosis[0].evidence}." if report.diagnosis else ""
            )
            raise CouldNotRun(
                f"The command differs from the golden, but gradsnap had to guess which ranks hold what of "
                f"{first_few(doubted)}, and a wrong guess would differ too.{seen}\n"
                f"For a verdict, check this mapping, {_PASTE}\n{draft(self.rules, [])}"
            )

    def _is_borne_out(self, name: str, results: dict[str, TensorResult], golden: Manifest) -> bool:
        start = results.get(key_of("weight", name))
        if start is not None and any(check.name == "start" for check in start.checks):
            return False  # its values may be the golden's, in an order that changes nothing
        first = [result for key, result in results.items() if parse_key(key)[::2] == ("grad", 1)]
        gradient = results.get(key := key_of("grad", name))
        if gradient is None or gradient.status == "weak" or not golden.tensors.get(key, None):
            return all(map(_has_right_direction, first))  # it has nothing to show by itself
        if _has_right_direction(gradient):
            return True
        loss, weight = results.get("loss"), golden.tensors[key_of("weight", name)]
        if loss is None or loss.status != "pass" or self.by_order:
            return False
        if len(weight.shape) < 2:  # it goes with the matrices around it
            return any(len(golden.parameter_shape(other)) > 1 for other in self.guessed)
        draw = golden.command.start.draws.get(name) if golden.command and golden.command.start else None
        moved = (golden.tensors[key].norm or 0.0) * math.sqrt(draw.variance if draw else 0.0)
        return moved > _LOSS_TOLERANCES * loss.checks[0].limit * (golden.tensors["loss"].norm or 1.0)


def _require_same_dropout(ranks: list[StepRecord], golden: Manifest) -> None:
    """The verdict compares rates by their modules' names, and the parameters' order does not give those."""
    if golden.command and golden.command.settings:
        own = {rate for rank in ranks for rates in rank.dropout_rates.values() for rate in rates if rate}
        recorded = {rate for rates in golden.command.settings.dropout[0].values() for rate in rates if rate}
        if own != recorded:
            raise CouldNotRun(
                f"The command's dropout rates are {sorted(own)}, and the golden's are {sorted(recorded)}. Its modules "
                "have other names, so gradsnap cannot say where. Give both commands the same rates."
            )


def _has_right_direction(gradient: TensorResult) -> bool:
    """Whether it is the golden's, or clearly a multiple of it."""
    checks = {check.name: check for check in gradient.checks}
    if gradient.status != "fail" or not {"norm", "scale"} <= checks.keys():
        return gradient.status != "fail"
    error, scale = checks["norm"].value, checks["scale"].value
    return (
        scale > 0.01 and abs(scale - 1) + abs(error - 1) > 0.002 and error**2 - scale**2 < (1e-3 * scale) ** 2
    )


def place(ranks: list[Inventory], reader: Reader) -> Placement | None:
    """None if the parameters are best taken as they are. Raises CouldNotRun, with a draft, if some stay unplaced."""
    survey = Survey(ranks, reader)
    if not survey.rank_of:
        return None
    names, is_by_order = _find_names(survey)
    cuts = find_cuts(survey, names)
    unresolved = _unresolved(survey, names, cuts)
    placed = {own: name for own, name in names.items() if survey.could_be(own, name)}
    rules = [rules_of(rank, held, placed, cuts) for rank, held in enumerate(ranks)]
    if unresolved:
        raise CouldNotRun(
            f"The command's parameters are not the golden's: {unresolved[0]}.\n"
            f"If it is the same model, finish this draft, {_PASTE}\n{draft(rules, unresolved)}"
        )
    moved = {own: name for own, name in placed.items() if name != own.golden or own in cuts}
    if not moved:
        return None
    notes = [f"gradsnap found the names or shards of {len(set(moved.values()))} parameters by itself."]
    if padded := sorted({names[own] for own, cut in cuts.items() if cut and cut.padded}):
        notes.append(f"Rows past the golden's were taken for padding in {first_few(padded)}.")
    guessed = sorted(set(moved.values()))
    return Placement(
        rules, guessed if is_by_order or not _is_proved(survey, moved, cuts) else [], is_by_order, notes
    )


def _lacking(survey: Survey, names: Names, gradient: str) -> list[str]:
    return [name for name in survey.uncovered(names) if survey.manifest.parameters[name].gradient == gradient]


def _strays(survey: Survey, names: Names) -> list[Own]:
    """Those that need a place and have none. A frozen one is an extra, unless the golden has some left over."""
    needs_frozen = bool(_lacking(survey, names, "frozen"))
    return [own for own in survey.unplaced(names) if own.trains or own.golden or needs_frozen]


def _find_names(survey: Survey) -> tuple[Names, bool]:
    """Also returns whether they go by order. A guess is taken only if it explains everything."""

    def is_complete(names: Names) -> bool:
        return not _strays(survey, names) and not _lacking(survey, names, "recorded")

    if is_complete(own := as_they_are(survey)):
        return own, False
    if is_complete(renumbered := by_renumbering(survey, own)):
        return renumbered, False
    if is_complete(ordered := by_order(survey, own)) and all(find_cuts(survey, ordered).values()):
        return ordered, True
    return own, False


def _unresolved(survey: Survey, names: Names, cuts: dict[Own, Cut | None]) -> list[str]:
    """A sentence for each parameter. One that no rank holds is not enough: that is for the verdict to say."""
    found = []
    for own in [*_strays(survey, names), *(own for own, cut in cuts.items() if cut is None)]:
        if names[own] in survey.manifest.parameters:
            golden = list(survey.manifest.parameter_shape(names[own]))
            found.append(f"{own.name!r} has shape {list(own.shape)}, and the golden's is {golden}")
        else:
            advice = "" if own.trains else ". If it is a frozen extra, use .ignore"
            found.append(f"{own.name!r}, of shape {list(own.shape)}, is not in the golden{advice}")
    if lacking := _lacking(survey, names, "recorded"):
        found += [f"several stages hold a {name!r}" for name in _in_several_stages(survey, names)]
    if found:
        lacking += _lacking(survey, names, "frozen")
        shape_of = survey.manifest.parameter_shape
        found += [f"no rank holds the golden's {name!r}, of shape {list(shape_of(name))}" for name in lacking]
    return list(dict.fromkeys(found))


def _in_several_stages(survey: Survey, names: Names) -> list[str]:
    """Layers' parameters that parts with different contents have, as when each counts from 0."""
    parts: dict[tuple[int, int], set[str]] = {}
    for own, name in names.items():
        parts.setdefault((survey.rank_of[own], own.part), set()).add(name)
    kinds = {frozenset(held) for held in parts.values()}
    return sorted(
        {name for one in kinds for other in kinds - {one} for name in one & other if NUMBER.search(name)}
    )


def _is_proved(survey: Survey, moved: Names, cuts: dict[Own, Cut | None]) -> bool:
    """Whether they all start with the golden's values. Those that hold one number go with the others."""
    telling = [own for own, name in moved.items() if own.prints is None or survey.prints(own, name)]
    return bool(telling) and all(
        agrees(survey, own, moved[own], cut)
        if (cut := cuts.get(own))
        else survey.has_values_of(own, moved[own])
        for own in telling
    )
