"""Turn the pieces that a reference command's ranks stored into a golden's tensors."""

import copy
import functools
import math
import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from gradsnap.errors import InputError
from gradsnap.golden.keys import key_of, parse_key
from gradsnap.golden.manifest import ELEMENT_BYTES, BufferEntry, CommandEntry, Manifest, TensorEntry
from gradsnap.golden.writer import Writer
from gradsnap.observe.measure.ranks import RankSums
from gradsnap.sources.builtin.recording.reference import write_result
from gradsnap.sources.command.records import Start, Step, even_tokens, learning_rates, mean_loss
from gradsnap.sources.command.samples import Call, fingerprints
from gradsnap.sources.command.sinks import Stored
from gradsnap.sources.command.sketches import added, bands_of
from gradsnap.sources.command.supervisor import Launch

_MOST_THREADS = 8  # each holds a shard in memory
DROPOUT = "dropout, which was turned off. Add --dropout, for a run with it on"


class Truth:
    """Its manifest lists no tensors until `write` has run."""

    def __init__(self, launch: Launch, text: str) -> None:
        starts: list[Start] = launch.records(0)
        self.steps: list[list[Step]] = [launch.records(step) for step in range(1, launch.steps_made() + 1)]
        self.manifest, self._weights = (
            _describe(starts, self.steps, text),
            [start.weights for start in starts],
        )
        self._model, self._norm_errors = copy.copy(self.manifest), [0.0]  # this one keeps the weights' shapes
        self.manifest.tensors = {}

    @property
    def norm_error(self) -> float:
        """How far, relatively, an fp32 sum of these gradients' squares strays."""
        return max(self._norm_errors)

    def write(self, folder: Path) -> None:
        """Each part fills files of its own, so that they are written side by side."""
        manifest, steps = self.manifest, range(1, len(self.steps) + 1)
        parts: list[Callable[[Writer], None]] = [self._write_weights, self._write_inputs]
        parts += [
            functools.partial(write, step) for step in steps for write in (self._backward, self._update)
        ]

        def written(part: Callable[[Writer], None]) -> Manifest:
            writer = Writer(folder, Manifest(manifest.task))
            part(writer)
            writer.flush()
            return writer.manifest

        with ThreadPoolExecutor(min(_MOST_THREADS, os.cpu_count() or 1)) as pool:
            for found in pool.map(written, parts):
                manifest.files |= found.files
                manifest.tensors |= found.tensors
                manifest.losses += found.losses
        for name, entry in manifest.parameters.items():
            if any(key_of("grad", name, step) in manifest.tensors for step in steps):
                entry.gradient = "recorded"
            elif entry.gradient == "recorded":
                entry.gradient = "none"

    def _write_weights(self, writer: Writer) -> None:
        for name in self.manifest.parameters:
            key = key_of("weight", name)
            self._describe_sketch(key, writer.add("weights", key, self._stored(self._weights, key)))

    def _stored(self, ranks: list[RankSums], key: str) -> Tensor:
        """The tensor, or its sketch."""
        if not (bands := bands_of(key, self._model)):
            return _whole(ranks, key)
        kind, name, _ = parse_key(key)
        cells = torch.from_numpy(added(_held(ranks, key), bands, self._model.parameter_shape(name)))
        return cells if kind == "weight" else cells.float()

    def _describe_sketch(self, key: str, entry: TensorEntry | None) -> None:
        if entry is not None and (bands := bands_of(key, self._model)):
            entry.shape, entry.bands = list(self._model.parameter_shape(parse_key(key).name)), bands
            entry.rolled = entry.rolled and []

    def _norms(self, ranks: list[RankSums], key: str, stored: Tensor) -> tuple[float, float]:
        """Of the tensor itself: summed in fp32, and exactly."""
        if not bands_of(key, self._model):
            return float(stored.norm()), float(stored.norm(dtype=torch.float64))
        held = _held(ranks, key)
        return math.hypot(*(cells.rough_norm for cells in held)), math.hypot(*(cells.norm for cells in held))

    def gradient_norms(self) -> dict[str, float]:
        """In place of `write`, for a launch that only measures these."""
        norms = {}
        for step, ranks in enumerate(self.steps, 1):
            backward = [rank.backward for rank in ranks]
            for key in (key_of("grad", name, step) for name in self._reached(step)):
                norms[key] = float(f"{self._norms(backward, key, self._stored(backward, key))[1]:.7g}")
        if not all(map(math.isfinite, norms.values())):
            raise InputError("The command's gradients hold NaN or infinity. Check the model and the data.")
        return norms

    def _write_inputs(self, writer: Writer) -> None:
        buffers = {name: _whole(self._weights, key_of("buffer", name)) for name in self.manifest.buffers}
        for name, values in buffers.items():
            writer.add("inputs", key_of("buffer", name), values)
        for step, ranks in enumerate(self.steps, 1):
            calls = _calls_in_order(ranks)
            self.manifest.task.num_targets.append(sum(len(fingerprints(call)) for call in calls))
            for number, call in enumerate(calls):
                for order, (path, values) in enumerate(call.items()):
                    if str(values.dtype).removeprefix("torch.") in ELEMENT_BYTES:
                        writer.add("inputs", key_of("batch", f"{number}/{order}/{path}", step), values)
        self._write_buffers(writer, buffers)

    def _write_buffers(self, writer: Writer, first: dict[str, Tensor]) -> None:
        for name, before in first.items():
            keys = [key_of("new_buffer", name, step) for step in range(1, len(self.steps) + 1)]
            after = [
                _whole([r.backward for r in ranks], key) for key, ranks in zip(keys, self.steps, strict=True)
            ]
            if before.numel() and not all(torch.equal(values, before) for values in after):
                self.manifest.buffers[name] = BufferEntry(True, changes=True)
                for key, values in zip(keys, after, strict=True):
                    write_result(writer, key, values.float())

    def _reached(self, step: int) -> list[str]:
        backward = [rank.backward for rank in self.steps[step - 1]]
        return [name for name in self.manifest.parameters if _held(backward, key_of("grad", name, step))]

    def _backward(self, step: int, writer: Writer) -> None:
        ranks, rough, exact = self.steps[step - 1], list[float](), list[float]()
        if (loss := mean_loss(ranks)) is not None:
            write_result(writer, key_of("loss", step=step), torch.tensor(loss))
        backward = [rank.backward for rank in ranks]
        for key in (key_of("grad", name, step) for name in self._reached(step)):
            values = self._stored(backward, key)
            self._describe_sketch(key, write_result(writer, key, values))
            for norms, norm in zip((rough, exact), self._norms(backward, key, values), strict=True):
                norms.append(norm)
        self._norm_errors.append(abs(math.hypot(*rough) / (math.hypot(*exact) or 1) - 1) * any(exact))

    def _update(self, step: int, writer: Writer) -> None:
        update = [rank.update for rank in self.steps[step - 1]]
        for key in (
            key_of("grad_norm", step=step),
            *(key_of("update", n, step) for n in self._reached(step)),
        ):
            if _held(update, key):
                self._describe_sketch(key, write_result(writer, key, self._stored(update, key)))


def _describe(starts: list[Start], steps: list[list[Step]], text: str) -> Manifest:
    models = [start.model for start in starts if start.model is not None]
    manifest, last = models[0], steps[-1]
    for other in models[1:]:  # pipeline stages hold different parameters
        manifest.parameters |= other.parameters
        manifest.buffers |= other.buffers
        for key, entry in other.tensors.items():
            if manifest.tensors.setdefault(key, entry).shape != entry.shape:
                raise InputError(f"The reference's ranks hold {key} in different shapes. Record on one rank.")
    manifest.environment = starts[0].environment
    manifest.command = CommandEntry(
        text,
        learning_rates=list(map(learning_rates, steps)),
        scheduler_steps=[ranks[0].scheduler_steps for ranks in steps],
        even_tokens=list(map(even_tokens, steps)),
    )
    manifest.reference = {"dtype": last[0].dtype, "device": starts[0].device, "nproc": len(starts)}
    manifest.reference["date"] = time.strftime("%Y-%m-%d", time.gmtime())
    manifest.unexercised += [DROPOUT] * any(rank.had_dropout for rank in last)
    if {rank.clipping_acted for ranks in steps for rank in ranks} - {None} == {False}:
        manifest.unexercised.append(
            "clipping, for no step's norm reached its limit. Lower the limit in both commands"
        )
    if not all(manifest.command.even_tokens):
        manifest.warnings.append(
            "The reference gives its targets unequal weights, as a mean of micro-batches' means does, so only runs "
            "that split the rows in the same way can match. Record with one micro-batch on one rank."
        )
    return manifest


def _calls_in_order(ranks: list[Step]) -> list[Call]:
    """Micro-batch after micro-batch, and within one, rank after rank."""
    most = max(len(rank.passes.calls) for rank in ranks)
    return [
        call for number in range(most) for rank in ranks for call in rank.passes.calls[number : number + 1]
    ]


def _held(ranks: list[RankSums], key: str) -> list[Any]:
    return [stored for rank in ranks for stored in rank.parts.get(key, [])]


def _whole(ranks: list[RankSums], key: str) -> Tensor:
    pieces = list(map(Stored.take, _held(ranks, key)))
    if len(pieces) < 2:
        return pieces[0].values if pieces else torch.empty(0)
    whole = pieces[0].values.new_zeros(
        [max(axis.stop for axis in axes) for axes in zip(*(p.box for p in pieces), strict=True)]
    )
    for piece in pieces:
        whole[piece.box] = piece.values
    return whole
