"""Run the trusted step, and stream its results into the golden."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from gradsnap.calibrate.results import write_result, write_routers, write_sketch
from gradsnap.errors import InputError
from gradsnap.frameworks.dtensor import to_local
from gradsnap.golden.keys import BACKWARD_KINDS, DIAGNOSTIC_KINDS, RESULT_KINDS, parse_key
from gradsnap.golden.manifest import Manifest
from gradsnap.golden.writer import Writer
from gradsnap.launch import collective
from gradsnap.observe.snapshot.buffers import SavedBuffers, add_buffers
from gradsnap.observe.snapshot.pieces import Snapshot, assemble
from gradsnap.sources.builtin.recording.sketches import sketch_results, unstacked
from gradsnap.sources.builtin.step import Replay

_SOFTMAX = (torch.softmax, Tensor.softmax, torch.nn.functional.softmax)


class _WideSoftmax(TorchFunctionMode):
    """Eager attention takes its softmax in fp32, where fp64's mask value is -inf and a fully masked row is NaN."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        in_fp32 = func in _SOFTMAX and kwargs.get("dtype") == torch.float32
        if in_fp32 and args and args[0].dtype == torch.float64:
            return func(*args, **kwargs | {"dtype": torch.float64}).float()
        return func(*args, **kwargs)


def write_results(replay: Replay, writer: Writer) -> str | None:
    """Collective, though only rank 0's writer writes. Returns the attention kernel that ran."""
    manifest, buffers, kernels = writer.manifest, SavedBuffers(replay.model), set[str]()
    if replay.context.weight_dtype == torch.float64:
        replay.context.hooks.around_forward.append(_WideSoftmax)
    for entry in manifest.buffers.values():
        entry.changes = False if entry.persistent else None
    for step, kinds, snapshot, ranks in replay.phases(range(1, manifest.steps + 1)):
        if kinds == BACKWARD_KINDS:
            _add_changed_buffers(snapshot, buffers, manifest, step)
        keys = _keys(snapshot, writer, step)
        sketches = sketch_results(snapshot) if manifest.sketched else {}
        for key, stack in snapshot.sketches.items():
            sketches[key] = unstacked(key, stack.numpy(), list(manifest.parameter_shape(parse_key(key).name)))
        for key in keys:
            if key in sketches:
                collective.fail_together(functools.partial(write_sketch, writer, key, sketches[key]))
            else:
                whole = assemble(snapshot.pieces.get(key, []))
                collective.fail_together(functools.partial(write_result, writer, key, whole))
        if kinds == BACKWARD_KINDS and collective.rank() == 0:
            write_routers(writer, ranks, step)
        kernels.update(*(rank.kernels for rank in ranks))
    collective.fail_together(writer.flush)
    return "+".join(sorted(kernels)) or None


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
