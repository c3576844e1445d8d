"""A small tensor's update noise, worked out from its gradient's.

Adam is steep where a gradient is near zero, so one such element can be all of a small update's error. A few
probes sample that element badly, while they sample the gradient's noise over every element.
"""

import math

import torch
from torch import Tensor, nn

from gradsnap.calibrate.noise import Noise, NoiseTable
from gradsnap.golden.keys import key_of
from gradsnap.golden.optimizers import CUSTOM
from gradsnap.golden.reader import Reader
from gradsnap.sources.builtin.optimizer import clip_factor, make_optimizer, make_schedule

_MOST_ELEMENTS = 2**13


def with_small_updates(noise: Noise, table: NoiseTable, reader: Reader) -> Noise:
    manifest, floors = reader.manifest, table.zeros()
    if (settings := manifest.optimizer) is None or settings.name == CUSTOM:
        return noise
    steps = range(1, manifest.steps + 1)
    clips = [clip_factor(float(reader.tensor(key_of("grad_norm", step=n))), settings) for n in steps]
    for name in manifest.parameters:
        keys = [(key_of("grad", name, n), key_of("update", name, n)) for n in steps]
        count = math.prod(manifest.parameter_shape(name))
        if not 0 < count <= _MOST_ELEMENTS or not all(key in table.spans for pair in keys for key in pair):
            continue
        if settings.name == "muon" and len(manifest.parameter_shape(name)) == 2:
            continue
        plain, moved = (nn.Parameter(torch.zeros(count, dtype=torch.float64, device="cpu")) for _ in range(2))
        optimizer = make_optimizer([plain, moved], settings)
        schedule = make_schedule(optimizer, settings, manifest.steps)
        for clip, (gradient_key, update_key) in zip(clips, keys, strict=True):
            gradient: Tensor = reader.tensor(gradient_key).double().flatten()
            typical = noise.values[table.spans[gradient_key].start] / math.sqrt(count)
            plain.grad, moved.grad = clip * gradient, clip * (gradient - typical * gradient.sign())
            before = (plain - moved).detach()
            optimizer.step()
            schedule.step()
            floors[table.spans[update_key].start] = float(((plain - moved).detach() - before).norm())
    return noise.at_least(Noise(floors, 0))
