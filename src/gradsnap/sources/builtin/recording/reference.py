"""Run the trusted step, and stream its results into the golden."""

import functools
import math
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from gradsnap.errors import InputError
from gradsnap.frameworks.dtensor import to_local
from gradsnap.golden.keys import DIAGNOSTIC_KINDS, RESULT_KINDS, key_of, parse_key
from gradsnap.golden.manifest import Manifest, TensorEntry
from gradsnap.golden.writer import Writer
from gradsnap.launch import collective
from gradsnap.observe.instruments.routing import RoutingRecorder
from gradsnap.observe.snapshot.buffers import SavedBuffers, add_buffers
from gradsnap.observe.snapshot.pieces import Snapshot, assemble
from gradsnap.sources.builtin.blockwise import BlockByBlock
from gradsnap.sources.builtin.context import Context
from gradsnap.sources.builtin.numerics import numerics
from gradsnap.sources.builtin.recording.sketches import Sketched, sketch_results, stacked_sketches, unstacked
from gradsnap.sources.builtin.step import Replay
from gradsnap.sources.builtin.tasks.task import Task

_SLICE_ELEMENTS = 2**24
_SOFTMAX = (torch.softmax, Tensor.softmax, torch.nn.functional.softmax)


class _WideSoftmax(TorchFunctionMode):
    """Eager attention takes its softmax in fp32, where fp64's mask value is -inf and a fully masked row is NaN."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        in_fp32 = func in _SOFTMAX and kwargs.get("dtype") == torch.float32
        if in_fp32 and args and args[0].dtype == torch.float64:
            return func(*args, **kwargs | {"dtype": torch.float64}).float()
        return func(*args, **kwargs)


def write_truth(task: Task, context: Context, writer: Writer) -> str | None:
    """Collective, though only rank 0's writer writes. Returns the attention kernel that ran."""
    with numerics(context.precision, context.device, deterministic=True), context.cleanup:
        torch.manual_seed(0)
        if context.weight_dtype == torch.float64:
            context.hooks.around_forward.append(_WideSoftmax)
        if writer.manifest.sketched:
            context.shared(BlockByBlock).sketch = stacked_sketches
        replay = Replay(task, context)
        routing, buffers = RoutingRecorder(replay.model, context), SavedBuffers(replay.model)
        for entry in writer.manifest.buffers.values():
            entry.changes = False if entry.persistent else None
        for step, is_update, snapshot in replay.phases():
            if not is_update:
                _add_changed_buffers(snapshot, buffers, writer.manifest, step)
            keys = _keys(snapshot, writer, step)
            sketches = sketch_results(snapshot) if writer.manifest.sketched else {}
            for key, stack in snapshot.sketches.items():
                shape = writer.manifest.parameter_shape(parse_key(key).name)
                sketches[key] = unstacked(key, stack.numpy(), list(shape))
            for key in keys:
                if key in sketches:
                    collective.fail_together(functools.partial(write_sketch, writer, key, sketches[key]))
                    continue
                whole = assemble(snapshot.pieces.get(key, []))
                collective.fail_together(functools.partial(write_result, writer, key, whole))
            everyone = collective.gather_to_first(routing.drain())
            for kind, name in everyone[0] if everyone else ():
                rows = torch.cat([seen[kind, name] for seen in everyone])
                writer.add("results", key_of(kind, name, step), rows)
    collective.fail_together(writer.flush)
    return "+".join(sorted(replay.kernels)) or None


def _add_changed_buffers(snapshot: Snapshot, start: SavedBuffers, manifest: Manifest, step: int) -> None:
    """Those that differ from before the first step. A mask or a running minimum may rightly be infinite."""
    changed = {name: buffer for name, buffer in start.changed().items() if name in manifest.buffers}
    finite = {name: buffer for name, buffer in changed.items() if to_local(buffer).isfinite().all()}
    add_buffers(snapshot, finite, "new_buffer", step)
    for name in changed:
        manifest.buffers[name].changes = manifest.buffers[name].follows_split = True


def _keys(snapshot: Snapshot, writer: Writer, step: int) -> list[str]:
    """The results that any rank holds, by kind and then in the model's order."""
    parameters = writer.manifest.parameters
    everyone = collective.gather(([*snapshot.pieces, *snapshot.sketches], snapshot.problems))
    keys = list(dict.fromkeys(key for held, _ in everyone for key in held))
    for key, problem in (item for _, problems in everyone for item in problems.items()):
        kind, name, _ = parse_key(key)
        if kind == "grad" and problem.check == "missing" and step == 1:
            parameters[name].gradient = "none"
        elif kind == "grad":
            raise InputError(
                f"{key}: {problem.detail}. Every step must reach the same parameters: use more rows."
            )
        elif kind not in DIAGNOSTIC_KINDS:
            raise InputError(
                f"{key} cannot be recorded: {problem.detail}. Its first dimension must be the row."
            )
    order = {name: index for index, name in enumerate(parameters)}
    return sorted(
        keys, key=lambda key: (RESULT_KINDS.index(parse_key(key).kind), order.get(parse_key(key).name, 0))
    )


def write_result(writer: Writer, key: str, values: Tensor | None) -> TensorEntry | None:
    if values is None:
        return None
    squares = _dot(values, values)
    if not math.isfinite(squares):
        if parse_key(key).kind in DIAGNOSTIC_KINDS:
            return None
        raise InputError(
            f"The result is not finite: {key} holds NaN or infinity. Check the model and the data."
        )
    if parse_key(key).kind == "loss":
        writer.manifest.losses.append(_short(float(values)))
    entry = writer.add("results", key, values)
    entry.norm, entry.largest = _short(math.sqrt(squares)), _short(float(values.abs().max()))
    entry.rolled = []
    for axis in range(values.ndim if squares else 0):
        scale_error = _dot(values.roll(1, axis), values) / squares - 1
        # A tensor that is constant along an axis is still right when rolled.
        if scale_error < -1e-6:
            entry.rolled.append([_short(math.sqrt(-2 * scale_error), 3), _short(scale_error, 3)])
    return entry


def write_sketch(writer: Writer, key: str, sketch: Sketched) -> None:
    if collective.rank():
        return
    cells = torch.from_numpy(sketch.cells)
    entry = write_result(writer, key, cells.float())
    assert entry is not None
    entry.shape, entry.bands, entry.rolled = sketch.shape, sketch.bands, []
    for rolled in map(torch.from_numpy, sketch.rolled if entry.norm else []):
        change, squares = rolled - cells, _dot(cells, cells)
        if (error := math.sqrt(_dot(change, change) / squares)) > 1e-3:
            entry.rolled.append([_short(error, 3), _short(_dot(change, cells) / squares, 3)])


def _dot(one: Tensor, other: Tensor) -> float:
    pairs = zip(one.reshape(-1).split(_SLICE_ELEMENTS), other.reshape(-1).split(_SLICE_ELEMENTS), strict=True)
    return float(sum(torch.dot(left.double(), right.double()) for left, right in pairs))


def _short(value: float, digits: int = 7) -> float:
    return float(f"{value:.{digits}g}")
