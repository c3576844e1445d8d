"""A throwaway copy of the reference model, on which a strategy finds out whether it can split the real one."""

import contextlib
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from gradsnap.errors import CouldNotRun, InputError
from gradsnap.golden.keys import key_of
from gradsnap.sources.builtin.context import Context
from gradsnap.sources.builtin.tasks.task import open_task


def dry_run_model(context: Context) -> Any:
    """Its weights are random, untied and take next to no memory: each is overlapping windows on one vector."""
    task = open_task(context.reader, context.run.case, context.run.trust_remote_code)
    model, generator = task.build(torch.float32, "eager", True), torch.Generator().manual_seed(0)
    for module in model.modules():
        for name, old in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            values = torch.randn(sum(old.shape) + 1, generator=generator, device="cpu")
            values = values * max(1, old.shape[-1]) ** -0.5 if old.ndim > 1 else 1 + values / 10
            setattr(
                module, name, nn.Parameter(values.to(context.device).as_strided(old.shape, [1] * old.ndim))
            )
        for name, buffer in list(module.named_buffers(recurse=False)):
            if buffer.is_meta:  # made in a weight's likeness
                setattr(module, name, torch.zeros_like(buffer, device=context.device))
    return model.to(context.device)


@contextlib.contextmanager
def dry_run(strategy: str) -> Iterator[None]:
    """The golden shows that the model runs, so what it raises here is a limit of the strategy."""
    try:
        yield
    except (CouldNotRun, InputError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        frames = [f for f in traceback.extract_tb(error.__traceback__) if "modeling_" in f.filename]
        if not frames:
            raise
        raise CouldNotRun(
            f"{strategy} first tries the model on one row, split as it would be, and the model's own code stops at "
            f"{Path(frames[-1].filename).name}:{frames[-1].lineno} with {error!r:.200}. Use another strategy, or "
            "plug in your own with --strategy FILE.py:NAME."
        ) from None


def longest_row(context: Context) -> Tensor:
    """The tokens of the first batch's longest row, as a batch of one."""
    ids, mask = (context.reader.tensor(key_of("batch", name, 1)) for name in ("input_ids", "attention_mask"))
    row = int(mask.sum(1).argmax())
    return ids[row, mask[row].bool()][None].to(context.device)
