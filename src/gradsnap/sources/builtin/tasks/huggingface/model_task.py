"""A task whose model transformers builds from a stored config."""

from typing import Any

import torch
from torch import nn

from gradsnap.sources.builtin.tasks.huggingface import empty_model as building
from gradsnap.sources.builtin.tasks.huggingface import source
from gradsnap.sources.builtin.tasks.task import Task


class ModelTask(Task):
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
