"""A strategy that uses all that release 0.1.0 documents of `Context`, and says what it saw."""

import contextlib
import json
from pathlib import Path

import torch

import gradsnap


def strategy(model, context):
    assert isinstance(context, gradsnap.Context) and isinstance(context.mapping, gradsnap.Mapping)
    assert context.device.type == "cpu" and (context.dp_rank, context.dp_size) == (0, 1)
    assert (context.weight_dtype, context.compute_dtype) == (torch.float32, torch.bfloat16)
    for axis in ("dp", "pp", "ep", "dp_replicate", "dp_shard", "cp", "tp"):
        assert context.mesh(axis).size() == 1
    assert context.mesh("dp_shard", "tp").ndim == 2

    context.mapping = gradsnap.Mapping()
    torch.nn.init.zeros_(next(model.parameters()))
    context.load_weights(model)

    events = []

    @contextlib.contextmanager
    def own_autocast():
        events.append("around_forward")
        with torch.autocast("cpu", torch.bfloat16):
            yield

    def double_gradients():
        for parameter in model.parameters():
            parameter.grad *= 2

    assert context.needs.autocast is True
    context.needs.autocast = False
    context.hooks.around_forward.append(own_autocast)
    for name in ("before_step", "after_backward", "after_optimizer"):
        getattr(context.hooks, name).append(lambda name=name: events.append(name))
    context.hooks.after_backward.append(double_gradients)  # so that the report has a cause

    here = Path(__file__).parent
    options = [name for name in json.loads((here / "options.json").read_text()) if hasattr(context.run, name)]
    context.cleanup.callback(lambda: (here / "seen.json").write_text(json.dumps([events, options])))
    return model
