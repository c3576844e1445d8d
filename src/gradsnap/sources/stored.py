"""Stored results as a source: a second golden's, or those of a file that any framework wrote."""

from collections.abc import Iterator

import torch

from gradsnap.golden.keys import (
    BACKWARD_KINDS,
    GRADIENT_KINDS,
    OPTIMIZER_KINDS,
    RESULT_KINDS,
    key_of,
    parse_key,
)
from gradsnap.golden.reader import Reader
from gradsnap.judge.rules import Rule
from gradsnap.observe.run import Phase, measured
from gradsnap.observe.snapshot.pieces import Problem, Snapshot

_SAME_GRADIENT = 1e-5
_MOST_APART = 0.75  # of an update's elements


def results_of(second: Reader, reader: Reader) -> Snapshot:
    """A second golden's results, as a candidate for the first."""
    snapshot, first = Snapshot(), reader.manifest
    for key in second.manifest.keys(*RESULT_KINDS):
        entry, known = second.manifest.tensors[key], first.tensors.get(key)
        kind, name, _ = parse_key(key)
        if known is not None and (known.shape, known.bands) == (entry.shape, entry.bands) and entry.bands:
            snapshot.sketches[key] = second.stored(key)
        elif known is not None and known.shape == entry.shape:
            snapshot.add_whole(key, second.tensor(key))
        elif known is not None:
            snapshot.problems[key] = Problem(
                "shape", f"shape {entry.shape}, and the golden's is {known.shape}"
            )
        elif kind in (*GRADIENT_KINDS, "update") and entry.norm:
            snapshot.problems[key] = Problem("extra", "not zero, though the golden has none")
        elif kind == "new_buffer" and name in first.buffers and first.buffers[name].changes is False:
            snapshot.problems[key] = Problem("extra", "changed, though the golden's step leaves it alone")
    for key in first.keys("new_buffer"):
        name = parse_key(key).name
        if name in second.manifest.buffers and second.manifest.buffers[name].changes is False:
            snapshot.problems[key] = Problem("missing", "unchanged, though the golden's step changes it")
    if first.command is not None and not first.sketched:
        _keep_comparable_updates(snapshot, reader)
    return snapshot


def _keep_comparable_updates(snapshot: Snapshot, reader: Reader) -> None:
    """A command's tolerances for updates assume equal gradients, and each of two references stepped its own.

    Where a gradient is only noise, Adam makes a whole step of either sign. So elements count only while their
    gradients agree closely, and an update with too few of those is not given.
    """
    assert reader.manifest.command is not None
    for name in reader.manifest.parameters:
        apart = torch.zeros(reader.manifest.parameter_shape(name), dtype=torch.bool, device="cpu")
        for step in range(1, reader.manifest.steps + 1):
            gradient, update = key_of("grad", name, step), key_of("update", name, step)
            if gradient in reader.manifest.command.gradient_norms:  # its elements are not known
                snapshot.pieces.pop(update, None)
                snapshot.sketches.pop(update, None)
                snapshot.not_given.add(update)
            elif gradient in snapshot.pieces:
                own, golden = snapshot.pieces[gradient][0].values, reader.tensor(gradient)
                apart |= ~torch.isclose(own, golden, rtol=_SAME_GRADIENT, atol=0)
            if update in snapshot.pieces:
                own = snapshot.pieces.pop(update)[0].values
                if apart.sum() <= _MOST_APART * apart.numel():
                    snapshot.add_whole(update, torch.where(apart, reader.tensor(update), own))
                else:
                    snapshot.not_given.add(update)


def stored_phases(candidate: Snapshot, reader: Reader, rule: Rule) -> Iterator[Phase]:
    for step in range(1, reader.manifest.steps + 1):
        for kinds in (BACKWARD_KINDS, OPTIMIZER_KINDS):
            if reader.manifest.keys(*kinds, step=step):
                snapshot = _phase(candidate, reader, step, is_update=kinds == OPTIMIZER_KINDS)
                yield measured(snapshot, reader, step, kinds, elementwise=rule.elementwise)


def _phase(candidate: Snapshot, reader: Reader, step: int, is_update: bool) -> Snapshot:
    def belongs(key: str) -> bool:
        parts = parse_key(key)
        return parts.step == step and (parts.kind in OPTIMIZER_KINDS) == is_update

    # A key that the golden lacks has no phase, so it goes with the first.
    known, is_first = reader.manifest.tensors, step == 1 and not is_update
    problems = {k: p for k, p in candidate.problems.items() if (belongs(k) if k in known else is_first)}
    pieces = {key: held for key, held in candidate.pieces.items() if belongs(key)}
    optional = reader.manifest.keys("loss", "logits", "new_buffer", "average", "grad_norm", step=step)
    sketches = {key: cells for key, cells in candidate.sketches.items() if belongs(key)}
    return Snapshot(pieces, problems, {*optional, *candidate.not_given}, sketches)
