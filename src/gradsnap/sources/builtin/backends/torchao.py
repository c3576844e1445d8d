"""torchao's FP8 linear layers, with its default recipe: each tensor scaled by its own largest value."""

import math

import torch
from torch import nn

from gradsnap.errors import CouldNotRun, Unavailable
from gradsnap.golden.unexercised import first_few
from gradsnap.observe.structure import find_blocks
from gradsnap.sources.builtin.backends.huggingface import huggingface
from gradsnap.sources.builtin.backends.optional import import_on_gpu, import_problem, refuse_axes
from gradsnap.sources.builtin.context import Context, accepts_meta
from gradsnap.sources.builtin.tasks.layouts import Shapes

_LIBRARY = ("torchao.float8", "torchao")
_MULTIPLE = 16  # of each size of an FP8 product
_OLD_GPU = "needs a GPU with FP8: Ada, Hopper or later"


def features(device: str) -> dict[str, str | None]:
    return {"torchao": import_problem(*_LIBRARY, device) or (None if _has_fp8() else _OLD_GPU)}


def _has_fp8() -> bool:
    return torch.cuda.get_device_capability() >= (8, 9)


@accepts_meta
def torchao(model: nn.Module, context: Context) -> nn.Module:
    float8 = import_on_gpu(*_LIBRARY, context.device.type)
    if not _has_fp8():
        raise Unavailable(f"torchao {_OLD_GPU}.")
    refuse_axes(context, "tp")
    if not context.task.tokens:
        raise CouldNotRun(
            "The torchao backend pads a language model's rows to suit FP8. Convert any other yourself."
        )
    # The embedding and the head stay out of FP8, as they do when its noise is measured.
    prefix, blocks = find_blocks(model)
    linears = {name: module for name, module in blocks.named_modules() if type(module) is nn.Linear}
    left = [name for name, module in linears.items() if any(size % _MULTIPLE for size in module.weight.shape)]
    if len(left) == len(linears):
        raise CouldNotRun(
            f"No block has an nn.Linear whose sizes are multiples of {_MULTIPLE}, as FP8 needs."
        )
    if left:
        names = first_few([f"{prefix}.{name}" for name in left])
        context.notes.append(
            f"These stay in bf16, since FP8 needs sizes that are multiples of {_MULTIPLE}: {names}."
        )
    float8.convert_to_float8_training(
        blocks, module_filter_fn=lambda _, name: name in linears and name not in left
    )
    shapes = context.shared(Shapes)
    shapes.width_multiple = math.lcm(shapes.width_multiple, _MULTIPLE * context.sizes["cp"])
    return huggingface(model, context)
