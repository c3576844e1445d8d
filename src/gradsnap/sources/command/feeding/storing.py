"""Write what the reference took in: its loaders' batches, its model's arguments and its random draws."""

import math

import torch
from torch import Tensor

from gradsnap.golden.keys import key_of
from gradsnap.golden.manifest import ELEMENT_BYTES
from gradsnap.golden.writer import Writer
from gradsnap.observe.calls import Call, fingerprints
from gradsnap.sources.command.feeding.batches import Leaves, outline_of
from gradsnap.sources.command.feeding.dealing import Steps, in_turn, replicas_of, training_batches
from gradsnap.sources.command.messages import Step

# A step's draws are not stored if they have more elements than this, and than this many times its samples'.
_MOST_DRAWN, _MOST_DRAWN_TO_SAMPLES = 2**20, 8


def calls_in_order(ranks: list[Step]) -> list[Call]:
    """Ranks that share their samples count once."""
    replicas = replicas_of([[outline_of((0, 0), call, {}) for call in rank.calls] for rank in ranks])
    return [ranks[group[0]].calls[number] for group, number in in_turn(replicas)]


def write_samples(writer: Writer, steps: Steps) -> None:
    for step, ranks in steps.items():
        calls = calls_in_order(ranks)
        writer.manifest.task.num_targets.append(sum(len(fingerprints(call)) for call in calls))
        for number, call in enumerate(calls):
            _write(writer, key_of("batch", str(number), step), call)
    held = [
        {at: b for step in own for at, b in step.taken.batches.items()}
        for own in zip(*steps.values(), strict=True)
    ]
    for source, outlines in enumerate(training_batches(steps)):
        replicas = replicas_of(outlines)
        for number, (group, index) in enumerate(in_turn(replicas)):
            rank = max(group, key=lambda rank: len(outlines[rank]))
            _write(writer, key_of("loaded", f"{source}/{number}"), held[rank][outlines[rank][index].place])


def _write(writer: Writer, prefix: str, leaves: Leaves) -> None:
    for order, (path, values) in enumerate(leaves.items()):
        if str(values.dtype).removeprefix("torch.") in ELEMENT_BYTES:
            writer.add_compactly("inputs", f"{prefix}/{order}/{path}", values)


def write_draws(writer: Writer, steps: Steps) -> bool:
    """Returns whether all could be stored."""
    are_all = True
    for step, ranks in steps.items():
        replicas = replicas_of([rank.taken.called for rank in ranks])
        sizes = [[len(batch.digests) for batch in batches] for batches in replicas.values()]
        drawn = [_by_signature(steps, step, group[0]) for group in replicas]
        found = {}
        for signature in drawn[0] if drawn else {}:
            joined = _joined([own.get(signature, []) for own in drawn], sizes)
            are_all &= bool(joined)
            for number, whole in enumerate(joined):
                found[key_of("draw", f"{number}/{signature}", step)] = whole
        forms = (form for batches in replicas.values() for batch in batches for form in batch.forms.values())
        samples = sum(math.prod(form.shape) for form in forms)
        if sum(map(Tensor.numel, found.values())) <= max(_MOST_DRAWN, _MOST_DRAWN_TO_SAMPLES * samples):
            for key, whole in found.items():
                writer.add_compactly("draws", key, whole)
        else:
            are_all = False
    writer.flush()
    return are_all


def _by_signature(steps: Steps, step: int, rank: int) -> dict[str, list[Tensor]]:
    """The first step's come after whatever the script drew before its loop, so the second tells how many it has."""
    found: dict[str, list[Tensor]] = {}
    for signature, values in steps[step][rank].drawn:
        found.setdefault(signature, []).append(values)
    if step > 1 or 2 not in steps:
        return found
    counts = {signature: len(drawn) for signature, drawn in _by_signature(steps, 2, rank).items()}
    return {
        signature: drawn[-counts[signature] :] for signature, drawn in found.items() if signature in counts
    }


def _joined(replicas: list[list[Tensor]], sizes: list[list[int]]) -> list[Tensor]:
    """Each draw of a micro-batch, for all the step's samples. None if the draws do not follow the samples."""
    each, left = divmod(len(replicas[0]), len(sizes[0]))
    if len(sizes) == 1 and (
        len(sizes[0]) == 1 or (left and not any(len(d) % sum(sizes[0]) for d in replicas[0]))
    ):
        return replicas[0]
    if not each or any(len(drawn) != each * len(own) for drawn, own in zip(replicas, sizes, strict=True)):
        return []
    if len(replicas) > 1 and replicas[0][0].equal(replicas[1][0]) and replicas[0][0].is_floating_point():
        return []  # for the whole batch, on every rank
    turns = [(r, n) for n in range(max(map(len, sizes))) for r in range(len(sizes)) if n < len(sizes[r])]
    joined = []
    for number in range(each):
        parts = [replicas[r][n * each + number] for r, n in turns]
        rows = {len(part) / sizes[r][n] for part, (r, n) in zip(parts, turns, strict=True)}
        if len(rows) > 1 or not rows.pop().is_integer():
            return []
        joined.append(torch.cat(parts))
    return joined
