"""A task whose model transformers builds from a stored config."""

from abc import abstractmethod
from typing import Any

import torch
from torch import nn

from gradsnap.errors import InputError
from gradsnap.tasks.huggingface import building, shrink, source
from gradsnap.tasks.task import Batches, BatchOptions, Task


class ModelTask(Task):
    head: str  # how its classes' names end, and so its Auto class's
    model_types: str  # transformers' table of the model types that have such a class

    @classmethod
    def preference(cls, config: dict[str, Any], named: bool) -> int:
        """Of the tasks that a config allows, the highest wins. `named` says that it names this one's head."""
        return 1

    @property
    def text_config(self) -> dict[str, Any]:
        config = self.reader.manifest.task.config or {}
        return config.get("text_config") or config

    @abstractmethod
    def make_batches(self, options: BatchOptions) -> Batches: ...

    def first_inputs(self, options: BatchOptions) -> tuple[nn.Module, Batches]:
        manifest, batches = self.reader.manifest, self.make_batches(options)
        for batch in batches:
            try:
                self.check_batch(batch, options.data or "the built-in batch")
            except InputError as error:
                if options.shrink and "vocabulary" in str(error):
                    raise InputError(
                        f"{error} --shrink cut the vocabulary: keep it with --set vocab_size=N."
                    ) from None
                raise
        torch.manual_seed(options.seed)
        if options.shrink:
            model = shrink.build_shrunk(manifest.task, self.trusted, batches[0])
        else:
            model = source.load_model(manifest.task, self.trusted, manifest.warnings)
        _turn_cache_off(model)
        manifest.task.default_backend = source.default_backend(model, manifest.task.config or {})
        return model, batches

    def _new_model(self, dtype: torch.dtype, attention: str, eager_experts: bool) -> nn.Module:
        model: Any = building.build_empty(self.reader, self.trusted, dtype, attention, eager_experts)
        _turn_cache_off(model)
        return model


def _turn_cache_off(model: Any) -> None:
    """A cache turns off the detection of packed rows, and some hybrids cannot build one."""
    model.config.get_text_config().use_cache = False
