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

from gradsnap.calibrate.results import write_result, write_routers
from gradsnap.diagnosis.differences import join_setups
from gradsnap.errors import InputError
from gradsnap.golden.keys import DETAILED_STEPS, key_of, parse_key
from gradsnap.golden.manifest import BufferEntry, CommandEntry, Manifest, TensorEntry
from gradsnap.golden.unexercised import first_few
from gradsnap.golden.writer import PACKED, Writer
from gradsnap.judge.dtypes import dtype_name
from gradsnap.judge.settings import describe_settings
from gradsnap.judge.splits import own_sums_objection
from gradsnap.observe.measure.ranks import RankSums
from gradsnap.observe.measure.sketched import add_cells
from gradsnap.observe.records import Observed, StepRecord, even_tokens, rates_of
from gradsnap.observe.snapshot.pieces import joined
from gradsnap.sources.command.feeding.storing import write_samples
from gradsnap.sources.command.messages import Start, Step
from gradsnap.sources.command.placing.outside import drop_uncalled
from gradsnap.sources.command.runs import DROPOUT, mean_loss
from gradsnap.sources.command.sinks import Stored
from gradsnap.sources.command.sketches import bands_of
from gradsnap.sources.command.supervisor import Launch

_MOST_THREADS = 8  # each holds a shard in memory
# Past these, for one step, routing is not stored: a router's tokens, and all the numbers of a full or sketched golden.
_MOST_ROUTED_TOKENS, _MOST_ROUTING, _MOST_SKETCHED_ROUTING = 2**15, 2**24, 2**18


class ReferenceResults:
    """Its manifest lists no tensors until `write` has run."""

    def __init__(self, launch: Launch, text: str) -> None:
        starts: list[Start] = launch.records(0)
        self.steps: list[list[Step]] = [launch.records(step) for step in range(1, launch.steps_made() + 1)]
        self.starts = [start.record for start in starts]
        self.records = [[rank.record for rank in ranks] for ranks in self.steps]
        if objection := own_sums_objection(self.records):
            raise InputError(objection)
        self.manifest, self._weights = (
            _describe(starts, self.records, text),
            [start.weights for start in starts],
        )
        self.ended, self.written = launch.ended_early, list(launch.written)
        self._model, self._norm_errors = copy.copy(self.manifest), [0.0]  # this one keeps the weights' shapes
        self.manifest.tensors = {}
        self._gradient_norms = {
            key: n for ranks in self.steps for rank in ranks for key, n in rank.norms.items()
        }
        assert self.manifest.command is not None
        self.manifest.command.gradient_norms = self._gradient_norms

    @property
    def norm_error(self) -> float:
        """How far, relatively, an fp32 sum of these gradients' squares strays."""
        return max(self._norm_errors)

    def write(self, folder: Path) -> None:
        """Each part fills files of its own, so that they are written side by side."""
        manifest, steps = self.manifest, range(1, len(self.steps) + 1)
        parts: list[Callable[[Writer], None]] = [self._write_weights, self._write_inputs]
        for step in steps[:DETAILED_STEPS]:
            parts += [functools.partial(write, step) for write in (self._backward, self._update)]
        parts.append(self._write_later_steps)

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

    def _write_later_steps(self, writer: Writer) -> None:
        for step in range(DETAILED_STEPS + 1, len(self.steps) + 1):
            self._backward(step, writer)
            self._update(step, writer)

    def _write_weights(self, writer: Writer) -> None:
        for name in self.manifest.parameters:
            key = key_of("weight", name)
            if self._model.tensors[key].seeded:
                writer.note(key, self._model.tensors[key])
            else:
                self._describe_sketch(key, writer.add("weights", key, self._stored(self._weights, key)))

    def _stored(self, ranks: list[RankSums], key: str) -> Tensor:
        """The tensor, or its sketch."""
        if not (bands := bands_of(key, self._model)):
            return _whole(ranks, key)
        kind, name, _ = parse_key(key)
        held = [{key: [stored.cells for stored in _held([rank], key)]} for rank in ranks]
        summed = add_cells(held, {key: list(self._model.parameter_shape(name))}, {key: bands})[key]
        cells = torch.from_numpy(summed.cells)
        return cells if kind == "weight" else cells.float()

    def _describe_sketch(self, key: str, entry: TensorEntry | None) -> None:
        if entry is not None and (bands := bands_of(key, self._model)):
            entry.shape, entry.bands = list(self._model.parameter_shape(parse_key(key).name)), bands
            entry.rolled, entry.coarse = entry.rolled and [], parse_key(key).step > DETAILED_STEPS or None

    def _norms(self, ranks: list[RankSums], key: str, stored: Tensor) -> tuple[float, float]:
        """Of the tensor itself: summed in fp32, and exactly."""
        if not bands_of(key, self._model):
            return float(stored.norm()), float(stored.norm(dtype=torch.float64))
        held = _held(ranks, key)
        return math.hypot(*(cells.rough_norm for cells in held)), self._gradient_norms[key]

    def _write_inputs(self, writer: Writer) -> None:
        buffers = {name: _whole(self._weights, key_of("buffer", name)) for name in self.manifest.buffers}
        for name, values in buffers.items():
            writer.add("inputs", key_of("buffer", name), values)
        write_samples(writer, dict(enumerate(self.steps, 1)))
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
                    _write(writer, key, values.float())

    def _reached(self, step: int) -> list[str]:
        backward = [rank.backward for rank in self.steps[step - 1]]
        return [name for name in self.manifest.parameters if _held(backward, key_of("grad", name, step))]

    def _backward(self, step: int, writer: Writer) -> None:
        ranks, rough, exact = self.steps[step - 1], list[float](), list[float]()
        if (loss := mean_loss(self.records[step - 1])) is not None:
            _write(writer, key_of("loss", step=step), torch.tensor(loss))
        backward = [rank.backward for rank in ranks]
        for key in (key_of("grad", name, step) for name in self._reached(step)):
            values = self._stored(backward, key)
            self._describe_sketch(key, _write(writer, key, values))
            for norms, norm in zip((rough, exact), self._norms(backward, key, values), strict=True):
                norms.append(norm)
        if any(exact):
            self._norm_errors.append(abs(math.hypot(*rough) / math.hypot(*exact) - 1))
        for key in (key_of("average", name, step) for name in self.manifest.parameters):
            if _held(backward, key) and (values := self._stored(backward, key)).any():
                self._describe_sketch(key, _write(writer, key, values))
        self._write_routers(step, writer)

    def _write_routers(self, step: int, writer: Writer) -> None:
        records = self.records[step - 1]
        routers = [rows for rank in records for rows in rank.routers.values()]
        most = _MOST_SKETCHED_ROUTING if self._model.sketched else _MOST_ROUTING
        tokens = max(map(len, routers), default=0) * len(records)
        if tokens <= _MOST_ROUTED_TOKENS and sum(rows.size for rows in routers) <= most:
            write_routers(writer, records, step, _group(step))

    def _update(self, step: int, writer: Writer) -> None:
        update = [rank.update for rank in self.steps[step - 1]]
        for key in (
            key_of("grad_norm", step=step),
            *(key_of("update", n, step) for n in self._reached(step)),
        ):
            if _held(update, key):
                self._describe_sketch(key, _write(writer, key, self._stored(update, key)))


def _describe(starts: list[Start], steps: list[list[StepRecord]], text: str) -> Manifest:
    for start, record in zip(starts, steps[-1], strict=True):
        if start.model is not None:
            drop_uncalled(start.model, start.record, record)
    models = [start.model for start in starts if start.model is not None]
    manifest, last = models[0], steps[-1]
    for other in models[1:]:  # pipeline stages hold different parameters
        manifest.parameters |= other.parameters
        manifest.buffers |= other.buffers
        manifest.boundaries += other.boundaries
        for key, entry in other.tensors.items():
            if manifest.tensors.setdefault(key, entry).shape != entry.shape:
                raise InputError(f"The reference's ranks hold {key} in different shapes. Record on one rank.")
    manifest.environment = starts[0].environment
    manifest.command = CommandEntry(
        text,
        learning_rates=list(map(rates_of, steps)),
        scheduler_steps=[ranks[0].scheduler_steps for ranks in steps],
        even_tokens=list(map(even_tokens, steps)),
        settings=describe_settings(steps),
        exact_norms=True,
        # The first step's early calls came before it was watched.
        calls_model_early=any(rank.called_early for ranks in steps[1:2] for rank in ranks),
        setup=join_setups(steps[0]),
        targets=[[count for rank in ranks for count in rank.targets] for ranks in steps],
    )
    dtype = dtype_name(functools.reduce(Observed.__or__, (rank.precision for rank in last)))
    manifest.reference = {"dtype": dtype, "device": starts[0].device, "nproc": len(starts)}
    manifest.reference["date"] = time.strftime("%Y-%m-%d", time.gmtime())
    if any(rank.had_dropout for rank in last):
        manifest.unexercised.append(DROPOUT)
    if {rank.clipping_acted for ranks in steps for rank in ranks} - {None} == {False}:
        manifest.unexercised.append(
            "clipping, for no step's norm reached its limit. Lower the limit in both commands"
        )
    acted = {name for rank in last for name, took_both in rank.branches.items() if took_both}
    if idle := sorted({name for rank in last for name in rank.branches} - acted):
        manifest.unexercised.append(
            f"a side of some branches in the loss, which no value took: {first_few(idle)}. Record more --steps, or "
            "start from a later checkpoint"
        )
    if not all(manifest.command.even_tokens):
        manifest.warnings.append(
            "The reference gives its targets unequal weights, as a mean of micro-batches' means does, so only runs "
            "that split the rows in the same way can match. Record with one micro-batch on one rank."
        )
    return manifest


def _group(step: int) -> str:
    return PACKED if step > DETAILED_STEPS else "results"


def _write(writer: Writer, key: str, values: Tensor) -> TensorEntry | None:
    return write_result(writer, key, values, _group(parse_key(key).step))


def _held(ranks: list[RankSums], key: str) -> list[Any]:
    return [stored for rank in ranks for stored in rank.parts.get(key, [])]


def _whole(ranks: list[RankSums], key: str) -> Tensor:
    pieces = list(map(Stored.take, _held(ranks, key)))
    return joined(pieces) if pieces else torch.empty(0)
