"""Random starting weights for a sketched golden, which stores their seeds. The reference is given them too."""

import dataclasses
import math
from pathlib import Path

import torch

from gradsnap.golden.derived import draw_rows
from gradsnap.golden.keys import key_of
from gradsnap.golden.manifest import Seeded, TensorEntry
from gradsnap.golden.writer import checksums_of, entry_for
from gradsnap.judge.start import draws_of, joined_boxes
from gradsnap.observe.plan import Plan
from gradsnap.sources.command.command import Command
from gradsnap.sources.command.messages import Start
from gradsnap.sources.command.sketches import bands_of
from gradsnap.sources.command.supervisor import launch


def seeded_weights(command: Command, plan: Plan, folder: Path, timeout: float) -> dict[str, TensorEntry]:
    """For each large trained weight that depends on the seed, a draw with its mean and spread.

    Empty if the command does not start, which the reference's own launch will explain.
    """
    own, reseeded = list[Start](), list[Start]()
    for starts, reseeds in ((own, False), (reseeded, True)):
        with launch(command, dataclasses.replace(plan, reseeds=reseeds), folder, timeout) as running:
            running.wait(for_start=True)
            if running.problem is not None:
                return {}
            starts += running.records(0)
    first, second = (joined_boxes([start.record for start in starts]) for starts in (own, reseeded))
    draws, entries = draws_of(first), {}
    for model in filter(None, (start.model for start in own)):
        for name, parameter in model.parameters.items():
            key, is_drawn = key_of("weight", name), name in first and first[name] != second.get(name)
            if is_drawn and parameter.gradient == "recorded" and bands_of(key, model) and key not in entries:
                seeded = Seeded(draws[name].twin, math.sqrt(3 * draws[name].variance), [draws[name].mean])
                entries[key] = _entry(key, list(model.parameter_shape(name)), seeded)
    return entries


def _entry(key: str, shape: list[int], seeded: Seeded) -> TensorEntry:
    entry = dataclasses.replace(entry_for(key, torch.empty(shape, device="meta")), seeded=seeded)
    for row in range(0, entry.rows, entry.chunk_rows):
        stop = min(entry.rows, row + entry.chunk_rows)
        entry.checksums += checksums_of(entry, draw_rows(seeded, shape, row, stop, "cpu"))
    return entry
