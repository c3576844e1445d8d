"""A task whose model transformers builds from a stored config."""

from typing import Any

import torch
from torch import Tensor, nn

from gradsnap.errors import InputError
from gradsnap.golden.keys import key_of
from gradsnap.observe.calls import IGNORE
from gradsnap.observe.snapshot.layout import RowLayout, TokenLayout
from gradsnap.sources.builtin.data.rows import step_spans
from gradsnap.sources.builtin.tasks.huggingface import empty_model as building
from gradsnap.sources.builtin.tasks.huggingface import source
from gradsnap.sources.builtin.tasks.splitting import FILLER
from gradsnap.sources.builtin.tasks.task import Batches, BatchOptions, Task


class ModelTask(Task):
    """With `has_labels`, some tokens each have a label and the loss is a mean over those. Else each row has one."""

    shift = 0  # how far after its logits a token's label stands
    head: str  # how its Auto class's name ends, and so do most of its classes'
    model_types: str  # transformers' table of the model types that have such a class
    other_heads: tuple[tuple[str, str], ...] = ()  # both again, where transformers files some elsewhere

    @classmethod
    def preference(cls, config: dict[str, Any], named: bool) -> int | None:
        """Of the tasks that have a class for a config, the highest wins. `named` says that it names this one's."""
        return None if config.get("is_encoder_decoder") else 1

    @property
    def text_config(self) -> dict[str, Any]:
        config = self.reader.manifest.task.config or {}
        decoder = config.get("decoder")
        return config.get("text_config") or (decoder if isinstance(decoder, dict) else config)

    def targets(self, batch: dict[str, Tensor]) -> Tensor:
        """What each position's logits are scored against."""
        return nn.functional.pad(batch["labels"][:, self.shift :], (0, self.shift), value=IGNORE)

    def count(self, batch: dict[str, Tensor], step: int) -> float:
        if "labels" not in batch:
            raise InputError("rescale_loss counts the batch's 'labels', and it has none. Keep them in it.")
        return int((self.targets(batch) != IGNORE).sum()) if self.has_labels else len(batch["labels"])

    def select(self, step: int, rows: list[int]) -> dict[str, Tensor]:
        batch = super().select(step, rows)
        if self.has_labels:
            batch["labels"][torch.tensor(rows, device="cpu") == FILLER] = IGNORE
        return batch

    def layout(self, step: int) -> RowLayout:
        if self.has_labels:
            return TokenLayout(self.reader.tensor(key_of("batch", "attention_mask", step)))
        return super().layout(step)

    def by_step(self, tensors: dict[str, Tensor], options: BatchOptions) -> Batches:
        """The rows of a file of tensors, dealt to the steps."""
        count, notes = len(tensors["labels"]), self.reader.manifest.warnings
        spans = step_spans(str(options.data), count, options.rows or count, options.steps, notes)
        return [{name: values[span] for name, values in tensors.items()} for span in spans]

    def adopt(self, model: Any) -> None:
        """Take the model of a new golden."""
        task = self.reader.manifest.task
        _turn_cache_off(model)
        task.default_backend = source.default_backend(model, task.config or {})

    def _new_model(self, dtype: torch.dtype, attention: str, eager_experts: bool) -> nn.Module:
        model: Any = building.build_empty(self.reader, self.trusted, dtype, attention, eager_experts)
        _turn_cache_off(model)
        return model


def _turn_cache_off(model: Any) -> None:
    """A cache turns off the detection of packed rows, and some hybrids cannot build one."""
    model.config.get_text_config(decoder=True).use_cache = False
    for module in model.modules():
        if getattr(getattr(module, "config", None), "use_cache", False):
            module.config.use_cache = False
