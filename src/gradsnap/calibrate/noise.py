"""A probe's errors as one flat vector, which is also how a golden stores each dtype's noise."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch

from gradsnap.golden.keys import RESULT_KINDS, Key, key_of, parse_key
from gradsnap.golden.manifest import Manifest, NearTies, NoiseEntry
from gradsnap.golden.writer import Writer
from gradsnap.judge.tolerances import noise_length
from gradsnap.judge.verdict import pooled_scale_error
from gradsnap.observe.measure.statistics import MIN_BLOCK_ELEMENTS, Floats, Stats, working_shape

_LUCK = 3.0  # two draws of a number are under a third of its deviation one time in ten
_SHARE_OF_TYPICAL = 0.5


@dataclass
class Noise:
    """Each result's noise, one after another, and then each step's pooled scale's."""

    values: Floats
    probes: int
    near_ties: dict[str, NearTies] = field(default_factory=dict)

    def at_least(self, *others: "Noise | None") -> "Noise":
        return Noise(np.max([self.values, *(other.values for other in others if other)], axis=0), self.probes)

    def times(self, factor: float | Floats) -> "Noise":
        return Noise(self.values * factor, self.probes)


class NoiseTable:
    """Gives each result of the manifest its place in the vector."""

    def __init__(self, manifest: Manifest) -> None:
        self.manifest, self.spans, self._length = manifest, dict[str, slice](), 0
        for key in manifest.keys(*RESULT_KINDS):
            entry = manifest.tensors[key]
            entry.noise_at = self._length
            self._length += noise_length(entry)
            self.spans[key] = slice(entry.noise_at, self._length)

    def zeros(self) -> Floats:
        return np.zeros(self._length + self.manifest.steps)

    def pooled_over_steps(self, values: Floats) -> Floats:
        """Two draws say little of a tensor that has few elements or cells, so there its other steps' count too."""
        pooled, tensors, alike = values.copy(), self.manifest.tensors, dict[tuple[object, ...], list[str]]()
        for key in self.spans:
            if tensors[key].coarse or math.prod(tensors[key].shape) < MIN_BLOCK_ELEMENTS:
                alike.setdefault(parse_key(key)[:2], []).append(key)
        for keys in alike.values():
            found = np.array([values[self.spans[key]][:2] for key in keys])  # of the norm and the scale
            if math.prod(tensors[keys[0]].shape) >= MIN_BLOCK_ELEMENTS:
                # The median, for a flipped near-tie in one step says nothing of the others.
                norms = np.array([[tensors[key].norm or 0.0] for key in keys])
                usual = np.median(found / np.where(norms, norms, np.inf), axis=0) * norms
            else:
                usual = np.sqrt(np.mean(found**2, axis=0))
            for key, own in zip(keys, np.maximum(found, usual), strict=True):
                pooled[self.spans[key]][:2] = own
        return pooled

    def with_unlucky_blocks(self, values: Floats) -> Floats:
        """Where a block's terms cancel, its error is nearly one number, and two draws of that may both be small.

        So a quiet block counts as the most that its draws leave likely, up to a share of its tensor's typical block.
        """
        raised = values.copy()
        for key, span in self.spans.items():
            if len(blocks := raised[span][2:]):
                axes = len(working_shape(self.manifest.tensors[key].stored_shape))
                typical = values[span.start] * math.sqrt(axes / len(blocks))
                np.maximum(blocks, np.minimum(_LUCK * blocks, _SHARE_OF_TYPICAL * typical), out=blocks)
        return raised

    def fill(self, errors: Floats, phase: dict[str, Stats]) -> None:
        for key, stats in phase.items():
            along, blocks = abs(stats.scale_error) * stats.norm, stats.block_errors
            errors[self.spans[key]] = np.append([stats.error, along], blocks)[: len(errors[self.spans[key]])]
        if gradients := [key for key in phase if parse_key(key).kind == "grad"]:
            pooled = pooled_scale_error([phase[key] for key in gradients])
            errors[self._length + parse_key(gradients[0]).step - 1] = abs(pooled)

    def level(self, errors: Floats, kind: str = "grad", step: int = 1) -> float:
        """The median tensor's relative error."""
        norms = {key: self.manifest.tensors[key].norm for key in self.manifest.keys(kind, step=step)}
        return float(
            np.median([errors[self.spans[key].start] / norm for key, norm in norms.items() if norm] or 0)
        )

    def mask(self, wanted: Callable[[Key], bool]) -> Floats:
        """One for the values of the results that are wanted, and for the pooled scale of every later step."""
        mask = self.zeros() + 1
        mask[self._length] = 0
        for key, span in self.spans.items():
            mask[span] = wanted(parse_key(key))
        return mask

    def write(self, folder: Path, noise: dict[str, Noise]) -> Manifest:
        writer = Writer(folder, self.manifest)
        for name, found in noise.items():
            values, pooled = found.values[: self._length], found.values[self._length :]
            typical = float(f"{self.level(values):.3g}")
            scales = [float(f"{value:.4g}") for value in pooled]
            self.manifest.noise[name] = NoiseEntry(found.probes, typical, scales, found.near_ties)
            writer.add("noise", key_of("noise", name), torch.from_numpy(values).float())
        writer.flush()
        return self.manifest
