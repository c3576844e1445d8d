"""Random images and sounds for the built-in batch, in the form that a model takes, which is found by trying.

A processor would know that form. But a config has none, and many need torchvision or a download.
"""

import contextlib
import inspect
import math
import random
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor

from gradsnap.sources.builtin.tasks.token_batches import BUILT_IN_ROWS

# Rows with more values than this cost so much in a real tower that the batch has few.
_LARGE_ROW, _FEW_ROWS = 2**16, 5
_FEATURE_METHODS = ("get_image_features", "get_video_features", "get_audio_features", "get_placeholder_mask")


@dataclass(frozen=True)
class Form:
    """One row's image or sound, and what goes with it."""

    shapes: dict[str, tuple[int, ...]]
    constants: dict[str, Tensor] = field(default_factory=dict)
    flattened: tuple[str, ...] = ()  # the model takes these with the rows joined end to end
    mask: tuple[str, int] | None = None  # if rows differ in length: the mask's name, and the axis of time
    leading: Tensor | None = None  # whole numbers that come before each patch's values
    tokens: int = 0  # how many places in the text it fills

    @property
    def default_rows(self) -> int:
        return _FEW_ROWS if sum(map(math.prod, self.shapes.values())) > _LARGE_ROW else BUILT_IN_ROWS

    def rows(self, count: int, draw: random.Random) -> dict[str, Tensor]:
        generator = np.random.RandomState(draw.getrandbits(32))  # its stream never changes
        batch = {name: value.expand(count, *value.shape).clone() for name, value in self.constants.items()}
        for name, shape in self.shapes.items():
            # Each row and channel has its own level, so that pooling does not make all rows alike.
            level = generator.normal(0, 0.5, (count, shape[0] if shape[1:] else 1, *[1] * len(shape[1:])))
            batch[name] = torch.from_numpy(generator.normal(level, 1, (count, *shape))).float()
            if self.leading is not None:
                batch[name] = torch.cat([self.leading.expand(count, -1, -1), batch[name]], -1)
        if self.mask is not None:
            (name, axis), (main, shape) = self.mask, next(iter(self.shapes.items()))
            lengths = torch.tensor(
                [shape[axis], *(int(shape[axis] * draw.uniform(0.5, 1)) for _ in range(count - 1))]
            )
            batch[name] = (torch.arange(shape[axis]) < lengths[:, None]).long()
            batch[main] *= batch[name].view(count, *(-1 if n == axis else 1 for n in range(len(shape))))
        return {name: batch[name] for name in (*self.shapes, *batch)}


def parameters_of(model: Any) -> set[str]:
    return set(inspect.signature(model.forward).parameters)


def setting(config: Any, *names: str) -> Any:
    """The first of these that a config has."""
    return next((value for name in names if (value := getattr(config, name, None)) is not None), None)


def _call(model: Any, form: Form, rows: dict[str, Tensor]) -> Tensor:
    with torch.no_grad():
        return model(**{n: v.flatten(0, 1) if n in form.flattened else v for n, v in rows.items()})["logits"]


def find_form(model: Any, forms: Iterable[Form], fill: Callable[[Form], dict[str, Tensor]]) -> Form:
    """The first form that the model takes and uses. `fill` makes two whole rows with one."""
    errors = []
    for form in forms:
        try:
            form = replace(form, tokens=_tokens_filled(model, form, fill)) if form.tokens else form
            rows = fill(form)
            logits = _call(model, form, rows)
            if len(logits) != 2:
                raise ValueError(f"it gives {len(logits)} rows of logits for 2 of input")
            for name in form.shapes:
                if torch.equal(logits, _call(model, form, rows | {name: rows[name].flip(0)})):
                    raise ValueError(f"its logits do not depend on {name}")
            return form
        except Exception as error:  # whatever the model's code raises at a shape that is not its own
            errors.append(error)
    if not errors:
        raise ValueError("gradsnap knows no form of image or sound that it takes")
    raise errors[0]


def _tokens_filled(model: Any, form: Form, fill: Callable[[Form], dict[str, Tensor]]) -> int:
    """Run with one placeholder, and see how many features the model would put in its place."""
    width, counts = model.get_input_embeddings().weight.shape[-1], []

    def note(found: Any) -> None:
        found = getattr(found, "pooler_output", found)
        parts = found if isinstance(found, list | tuple) else [found]
        if parts and all(isinstance(part, Tensor) and part.is_floating_point() for part in parts):
            counts.append(sum(part.numel() for part in parts) // width)

    def watched(method: Any) -> Any:
        def call(*args: Any, **kwargs: Any) -> Any:
            for name in ("image_features", "audio_features"):
                note(kwargs.get(name))
            result = method(*args, **kwargs)
            note(result)
            return result

        return call

    with contextlib.ExitStack() as stack:
        for module, name in _feature_methods(model):
            stack.enter_context(patch.object(module, name, watched(getattr(module, name))))
        try:
            _call(model, form, fill(form))
        except Exception:
            if not counts:
                raise
    return max(1, counts[-1] // 2) if counts else form.tokens


def _feature_methods(model: Any) -> Iterator[tuple[Any, str]]:
    for path, module in model.named_modules():
        yield from ((module, name) for name in _FEATURE_METHODS if hasattr(module, name))
        if path.endswith("multi_modal_projector"):
            yield module, "forward"
