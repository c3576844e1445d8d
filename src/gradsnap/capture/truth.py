"""Turn the pieces that a reference command's ranks stored into a golden's tensors."""

import math
import time
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from gradsnap.capture.process import Launch
from gradsnap.capture.records import Start, Step, even_tokens, learning_rates, mean_loss
from gradsnap.capture.rows import Call, fingerprints
from gradsnap.capture.sinks import Stored
from gradsnap.compare.measure import RankSums
from gradsnap.errors import InputError
from gradsnap.golden.keys import key_of
from gradsnap.golden.manifest import ELEMENT_BYTES, BufferEntry, CommandEntry, Manifest
from gradsnap.golden.writer import Writer
from gradsnap.recording.truth import write_result

DROPOUT = "dropout, which was turned off. Nothing checks how its masks are drawn: test those by themselves"


class Truth:
    def __init__(self, launch: Launch, text: str, folder: Path) -> None:
        starts: list[Start] = launch.records(0)
        self.steps: list[list[Step]] = [launch.records(step) for step in range(1, launch.steps_made() + 1)]
        self.manifest = manifest = _describe(starts, self.steps, text)
        self.norm_error = 0.0  # how far, relatively, an fp32 sum of these gradients' squares strays
        writer, weights = Writer(folder, manifest), [start.weights for start in starts]
        for name in manifest.parameters:
            writer.add("weights", key_of("weight", name), _whole(weights, key_of("weight", name)))
        buffers = {name: _whole(weights, key_of("buffer", name)) for name in manifest.buffers}
        for name, values in buffers.items():
            writer.add("inputs", key_of("buffer", name), values)
        for step, ranks in enumerate(self.steps, 1):
            calls = _calls_in_order(ranks)
            manifest.task.num_targets.append(sum(len(fingerprints(call)) for call in calls))
            for number, call in enumerate(calls):
                for order, (path, values) in enumerate(call.items()):
                    if str(values.dtype).removeprefix("torch.") in ELEMENT_BYTES:
                        writer.add("inputs", key_of("batch", f"{number}/{order}/{path}", step), values)
        self._write_buffers(writer, buffers)
        for step, ranks in enumerate(self.steps, 1):
            self._write_step(writer, step, ranks)
        writer.flush()
        for name, entry in manifest.parameters.items():
            reached = any(
                key_of("grad", name, step) in manifest.tensors for step in range(1, manifest.steps + 1)
            )
            entry.gradient = "none" if entry.gradient == "recorded" and not reached else entry.gradient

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

    def _write_step(self, writer: Writer, step: int, ranks: list[Step]) -> None:
        backward, update = [rank.backward for rank in ranks], [rank.update for rank in ranks]
        if (loss := mean_loss(ranks)) is not None:
            write_result(writer, key_of("loss", step=step), torch.tensor(loss))
        reached = [name for name in self.manifest.parameters if _held(backward, key_of("grad", name, step))]
        rough, exact = [], []
        for name in reached:
            values = _whole(backward, key_of("grad", name, step))
            write_result(writer, key_of("grad", name, step), values)
            rough.append(float(values.norm()))
            exact.append(float(values.norm(dtype=torch.float64)))
        self.norm_error = max(
            self.norm_error, abs(math.hypot(*rough) / (math.hypot(*exact) or 1) - 1) * any(exact)
        )
        for key in (key_of("grad_norm", step=step), *(key_of("update", name, step) for name in reached)):
            if _held(update, key):
                write_result(writer, key, _whole(update, key))


def _describe(starts: list[Start], steps: list[list[Step]], text: str) -> Manifest:
    models = [start.model for start in starts if start.model is not None]
    manifest, last = models[0], steps[-1]
    for other in models[1:]:  # pipeline stages hold different parameters
        manifest.parameters |= other.parameters
        manifest.buffers |= other.buffers
        for key, entry in other.tensors.items():
            if manifest.tensors.setdefault(key, entry).shape != entry.shape:
                raise InputError(f"The reference's ranks hold {key} in different shapes. Record on one rank.")
    manifest.tensors, manifest.environment = {}, starts[0].environment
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
