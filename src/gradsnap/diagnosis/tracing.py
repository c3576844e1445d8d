"""Say what a command's trace shows: the place, and the cause that it singles out."""

import contextlib
from dataclasses import dataclass, field
from pathlib import Path

import torch

from gradsnap.diagnosis.cause import Cause
from gradsnap.diagnosis.departures import Departures
from gradsnap.diagnosis.location import Location
from gradsnap.diagnosis.origins import Origin, Search
from gradsnap.diagnosis.stored_traces import store
from gradsnap.golden.redaction import redact_source
from gradsnap.observe.trace import (
    ALL,
    BACKWARD,
    FORWARD,
    INPUT,
    LEAF,
    OPERATOR,
    SIDE_MODEL,
    Line,
    Node,
    Trace,
)

_UNREPEATED = 1e-4  # a summary's relative error, past what a kernel's order of sums leaves


@dataclass
class Finding:
    location: Location = field(default_factory=Location)
    source_line: str | None = None
    cause: Cause | None = None
    all_match: bool = False  # what every module gives, and the gradient that it is given


def find(departures: Departures, step: int, loss: str | None, failing: list[str]) -> Finding:
    """`loss` is that result's status, and `failing` are the parameters whose gradients differ."""
    search, holders = Search(departures), {name.rpartition(".")[0] for name in failing}
    for direction in (FORWARD, BACKWARD):
        if wrong := search.first_wrong(direction):
            origin = search.origin(direction, wrong)
            if origin is None or (direction == BACKWARD and not search.reaches(wrong[-1], holders)):
                return Finding()
            if direction == BACKWARD and loss == "fail" and not (origin.in_loss or origin.is_changed):
                return Finding()  # the loss has a term that no output shows, such as a gradient penalty
            return _describe(departures, origin, step, loss)
    if departures.is_low or not _covers_the_model(departures):
        return Finding()
    if holders and (origin := search.in_weights_gradients(holders)):
        finding = _place(departures.trace, origin, "backward")
        finding.cause = Cause(
            "backward", "the gradient that reaches it is right, and its weights' gradient is not"
        )
        return finding
    return Finding(all_match=True)


def _covers_the_model(departures: Departures) -> bool:
    """Whether most modules that pass a gradient could be compared, in both directions."""
    passing = [
        k for k, node in departures.nodes.items() if node.is_boundary and (BACKWARD, ALL) in node.summaries
    ]
    return all(2 * sum(key in usages for key in passing) > len(passing) for usages in departures.usages)


def _describe(departures: Departures, origin: Origin, step: int, loss: str | None) -> Finding:
    first, trace = origin.suspects[0] if origin.suspects else None, departures.trace
    if first is not None and origin.direction == FORWARD and first.kind in (LEAF, SIDE_MODEL):
        return _describe_given(trace, origin, first, step)
    wrong = departures.nodes[origin.wrong]
    tensor = f"the {'input' if wrong.kind == INPUT else 'output'} of {wrong.of}"
    factor = departures.multiple(origin.wrong, origin.direction)
    how = "differs" if factor is None else "is zero" if factor == 0 else f"is {factor:.6g} × the golden's"
    if (
        departures.usages[origin.direction].get(origin.wrong)
        and (origin.direction, ALL) not in wrong.summaries
    ):
        how = "is missing"
    acts_backward = origin.culprit is not None and bool(origin.culprit.backward_lines)
    if origin.direction == BACKWARD and departures.is_low and not acts_backward:
        return _place(trace, origin, None)  # the forward pass may be wrong too, within its tolerance
    if origin.direction == FORWARD:
        phase, cause = "forward", "forward" if origin.is_changed or step == 1 else "stale_state"
        text = f"the forward pass is right up to there, and then {tensor} {how}"
        if origin.culprit is not None and (gain := departures.gain(origin.culprit)):
            text = f"its input matches and its output is {gain:.6g} × that, and then {tensor} {how}"
        if cause == "stale_state":
            text += ", as when state left by an earlier step is wrong"
    elif origin.in_loss and (loss == "fail" or (loss != "pass" and not acts_backward)):
        phase = cause = "loss"
        text = f"every module's output matches, and the loss gives {wrong.of} another gradient: its function, its "
        text += "targets or their weights differ"
    else:
        phase = cause = "backward"
        text = f"the forward pass is right, and so is the gradient up to there. At {tensor} it {how}"
    finding = _place(trace, origin, phase)
    if origin.culprit is None and origin.is_changed and origin.module:
        text += ". Its code is not the golden's on several lines, so no one line is named"
    finding.cause = Cause(cause, text)
    return finding


def _describe_given(trace: Trace, origin: Origin, given: Node, step: int) -> Finding:
    """The error is in a tensor that no traced operator made."""
    if given.name == "samples":
        return Finding(
            Location(phase="data"), cause=Cause("data", "the model is given other values than the golden's")
        )
    if given.name == "received":
        text = "a tensor from outside the traced code differs, such as one that another stage has sent"
        return Finding(Location(phase="forward"), cause=Cause("forward", text))
    finding, cause = _place(trace, origin, "forward"), "forward" if step == 1 else "stale_state"
    if given.kind == SIDE_MODEL:
        why = (
            "its weights are stale, or were updated wrongly" if step > 1 else "its weights or its code differ"
        )
        text = f"a model that runs without gradients, {given.name}, gives another output for the same input: {why}"
    elif given.name == "weight":
        text = "the weights in use there are not those that the optimizer holds" + (
            ": they are stale, or were changed outside it" if step > 1 else ""
        )
    else:
        text = f"the {given.name} that it reads has other values than the golden's"
    finding.cause = Cause(cause, text)
    return finding


def _place(trace: Trace, origin: Origin, phase: str | None) -> Finding:
    module, line, culprit = trace.modules.get(origin.module), origin.line, origin.culprit
    if line is None and module is not None and origin.module:
        line = module.definition or module.call
    location = Location(phase=phase, module=origin.module or None)
    if culprit is not None and culprit.kind == OPERATOR:
        location.operator = operator_name(culprit.name)
    if origin.suspects and len(ranks := {rank for node in origin.suspects for rank in node.ranks}) == 1:
        location.rank = ranks.pop()
    if line is not None:
        location.file, location.line = _shown(line), line.number
    return Finding(location, redact_source(line.text) if line and line.text else None)


def operator_name(name: str) -> str:
    """As ATen has it, where it does."""
    plain = name.strip("_") if name.startswith("__") else name
    plain = {"truediv": "div", "rdiv": "div", "rtruediv": "div", "rpow": "pow"}.get(plain, plain)
    return f"aten.{plain}" if plain.isidentifier() and hasattr(torch.ops.aten, plain) else plain


def _shown(line: Line) -> str:
    with contextlib.suppress(ValueError):
        return str(Path(line.file).relative_to(Path.cwd()))
    return line.file


def first_unrepeated(one: Trace, other: Trace) -> str | None:
    """The first operator that differs between two runs of one command, and where it is."""
    departures = Departures(other, store(one), is_low=False)
    for direction, keys in ((FORWARD, departures.shared), (BACKWARD, departures.shared[::-1])):
        for key in (key for key in keys if key in departures.usages[direction]):
            node = other.nodes[key]
            if node.name in ("samples", "weight") and departures.error(key, direction) > _UNREPEATED:
                return None  # no operator is to blame
            if node.kind in (OPERATOR, SIDE_MODEL) and departures.error(key, direction) > _UNREPEATED:
                if direction == BACKWARD:  # its gradient is made by an operator that takes it
                    same = {key} | {k for k, n in other.nodes.items() if n.is_boundary and key in n.inputs}
                    takers = (n for n in other.nodes.values() if n.kind == OPERATOR and n.inputs & same)
                    node = max(takers, key=lambda taker: bool(taker.backward_lines), default=node)
                return _sentence(other, node, direction)
    return None


def _sentence(trace: Trace, node: Node, direction: int) -> str:
    text = operator_name(node.name) + ("'s backward" if direction == BACKWARD else "")
    if node.module:
        text += f" in {node.module}"
    line = node.lines[-1] if node.lines else trace.modules[node.module].call if node.module else None
    return f"{text}, at {_shown(line)}:{line.number}" if line else text
