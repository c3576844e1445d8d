"""Megatron-Core. Its distributed optimizer reduces and updates only one range of each bucket on each rank."""

import gc
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from gradsnap.errors import CouldNotRun
from gradsnap.frameworks.adapter import FlatRange, Framework, Held, Place, Storage
from gradsnap.frameworks.unknown import SAVE_AND_DIFF


class _MasterStorage(Storage):
    """Without the distributed optimizer, a low-precision weight has a whole master copy."""

    def weight(self) -> Held:
        return self.locate(self.parameter.main_param)

    def copies(self) -> list[Held]:
        return [self.locate(self.parameter)]


class _RangeStorage(Storage):
    """Every rank has the whole weight and `main_grad`, and only its own range of that is reduced."""

    def __init__(self, name: str, parameter: Any, buckets: Any) -> None:
        super().__init__(name, parameter)
        self._buckets, bucket = buckets, buckets.param_to_bucket[parameter]
        share = bucket.grad_data.numel() // buckets.intra_distributed_optimizer_instance_size
        # Not the bucket's `param_to_index`, which leaves out the padding between parameters.
        offset = parameter.main_grad.storage_offset() - bucket.grad_data.storage_offset()
        start = share * buckets.intra_distributed_optimizer_instance_rank - offset
        self._range = slice(max(0, start), max(0, start + share))

    def weight(self) -> Held:
        master = getattr(self.parameter, "main_param", None)
        return self.locate(self.parameter.detach().view(-1)[self._range] if master is None else master)

    def copies(self) -> list[Held]:
        return [super().locate(self.parameter)]

    def gradient_tensor(self) -> Tensor | None:
        if self._buckets.grad_reduce_handle is not None:
            raise CouldNotRun("Megatron is still reducing the gradients. Check after finalize_model_grads.")
        return self.parameter.main_grad.view(-1)[self._range]

    def locate(self, tensor: Tensor) -> Held:
        return FlatRange(tensor.detach(), self._range.start, self.shape())


def is_data_parallel(module: Any) -> bool:
    return type(module).__name__ == "DistributedDataParallel" and "param_to_bucket_group" in vars(module)


def _in_buckets(parameter: Any) -> bool:
    """Megatron-FSDP sets the same mark, and is read through its DTensors."""
    return hasattr(parameter, "grad_added_to_main_grad") and not hasattr(parameter, "__fsdp_param__")


def _wrappers(model: nn.Module) -> list[Any]:
    """No parameter leads to its wrapper, so for the module inside one, every living wrapper is considered."""
    inside = list(filter(is_data_parallel, model.modules()))
    if inside or not any(map(_in_buckets, model.parameters())):
        return inside
    return list(filter(is_data_parallel, gc.get_objects()))


def _ranges(model: nn.Module) -> Iterator[tuple[list[Place], Storage]]:
    buckets = {
        parameter: found
        for wrapper in _wrappers(model)
        if wrapper.ddp_config.use_distributed_optimizer
        for parameter, found in wrapper.param_to_bucket_group.items()
        # An earlier wrapper of the same model may still live.
        if _shares_memory(parameter, found.param_to_bucket[parameter].param_data)
    }
    if not buckets:
        return iter(())
    places: dict[Any, list[Place]] = {}
    for module in model.modules():
        for name, parameter in module._parameters.items():
            if parameter in buckets:
                places.setdefault(parameter, []).append((module, name))
    return (
        (held, _RangeStorage(held[0][1], parameter, buckets[parameter])) for parameter, held in places.items()
    )


def _shares_memory(parameter: Tensor, bucket: Tensor | None) -> bool:
    plain = type(parameter) is nn.Parameter and bucket is not None
    return plain and parameter.untyped_storage().data_ptr() == bucket.untyped_storage().data_ptr()  # type: ignore[union-attr]


def _unreadable(parameter: Any) -> str | None:
    """Reached only by a parameter for which no range was found."""
    if not _in_buckets(parameter):
        return None
    flat = type(parameter) is nn.Parameter and parameter.untyped_storage().nbytes() > parameter.nbytes
    if flat or getattr(parameter, "main_param_sharded", False):
        return f"Megatron keeps it quantized, or in a buffer that is not known here. Turn that off, or {SAVE_AND_DIFF}"
    return None


def _storage(parameter: Any) -> type[Storage] | None:
    master = getattr(parameter, "main_param", None)
    return _MasterStorage if isinstance(master, Tensor) and master.shape == parameter.shape else None


FRAMEWORK = Framework(merged=_ranges, unreadable=_unreadable, storage=_storage, keeps_layout=is_data_parallel)
