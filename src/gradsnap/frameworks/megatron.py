"""Megatron-Core. Its distributed optimizer reduces only each rank's range of `main_grad`, and is not read yet."""

from typing import Any

from torch import nn

from gradsnap.frameworks.adapter import Framework
from gradsnap.frameworks.unknown import SAVE_AND_DIFF

_WHY = f"Megatron's distributed optimizer shards it. Set use_distributed_optimizer=False, or {SAVE_AND_DIFF}"


def _unreadable_model(model: Any) -> str | None:
    # Megatron-FSDP has this setting too, and is read through its DTensors.
    wrappers = (module for module in model.modules() if type(module).__name__ == "DistributedDataParallel")
    configs = (getattr(wrapper, "ddp_config", None) for wrapper in wrappers)
    return _WHY if any(getattr(config, "use_distributed_optimizer", False) for config in configs) else None


def _unreadable(parameter: Any) -> str | None:
    """Without the wrapper, the sign is that the weights too were moved into a flat buffer."""
    if type(parameter) is not nn.Parameter or not hasattr(parameter, "grad_added_to_main_grad"):
        return None
    # Megatron-FSDP's gathered weights lie in one too.
    flat = parameter.untyped_storage().nbytes() > parameter.nbytes and not hasattr(
        parameter, "__fsdp_param__"
    )
    return _WHY if flat else None


FRAMEWORK = Framework(unreadable_model=_unreadable_model, unreadable=_unreadable)
