"""DeepSpeed. ZeRO notes on each parameter where its ranges lie, so `engine.module` serves as well as the engine."""

from collections.abc import Iterator
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from gradsnap.errors import CouldNotRun
from gradsnap.frameworks.adapter import FlatRange, Framework, Held, Place, Storage
from gradsnap.frameworks.unknown import SAVE_AND_DIFF

_NO_GRADIENTS = (
    "DeepSpeed holds gradients only between a step's last engine.backward(loss) and engine.step(), and has none "
    "now. Check there. Accelerate's backward also steps, so call the engine's own for the last micro-batch."
)


def _gradient(fragment: Any, index: int) -> Tensor:
    try:
        return fragment.get_lp_grad_fragment(index).reshape(-1)
    except ValueError:
        raise CouldNotRun(_NO_GRADIENTS) from None


class _FragmentStorage(Storage):
    """Stages 1 and 2: every rank has the whole weight, and perhaps a range of its master copy and gradient."""

    def weight(self) -> Held:
        fragment = self.parameter._hp_mapping
        return self.locate(fragment.hp_fragment if fragment else self.parameter.new_empty(0))

    def copies(self) -> list[Held]:
        return [super().locate(self.parameter)]

    def gradient_tensor(self) -> Tensor | None:
        if not (fragment := self.parameter._hp_mapping):
            return None
        gradient = _gradient(fragment, self.parameter._index_in_param_group)
        # Stage 1 with bf16 weights and fp32 gradients keeps them whole.
        at = fragment.lp_fragment_address
        return gradient if len(gradient) == at.numel else gradient[at.start : at.start + at.numel]

    def locate(self, tensor: Tensor) -> Held:
        fragment = self.parameter._hp_mapping
        return FlatRange(tensor.detach(), fragment.lp_fragment_address.start if fragment else 0, self.shape())


class _RoundRobinStorage(_FragmentStorage):
    """With `round_robin_gradients`, the fragments name the wrong parameters: see tools/deepspeed_faults.py.

    The weights are views of one flat buffer, whose order is the true one. Any `fragment` leads to the partition.
    """

    def __init__(self, name: str, parameter: Any, fragment: Any) -> None:
        super().__init__(name, parameter)
        self._fragment, at = fragment, _offset_in_partition(parameter, fragment)
        self._start, self._range = max(0, -at), slice(max(0, at), max(0, at + parameter.numel()))

    def weight(self) -> Held:
        return self.locate(self._fragment.hp_fragment._base[self._range])

    def gradient_tensor(self) -> Tensor | None:
        index = at = 0
        while self.weight().values.numel():
            gradient = _gradient(self._fragment, index)
            if at == self._range.start:
                return gradient
            index, at = index + 1, at + len(gradient)
        return None

    def locate(self, tensor: Tensor) -> Held:
        return FlatRange(tensor.detach(), self._start, self.shape())


def _offset_in_partition(parameter: Any, fragment: Any) -> int:
    return parameter.storage_offset() - len(fragment.hp_fragment._base) * dist.get_rank(parameter._dp_group)


def _is_misplaced(parameter: Any) -> bool:
    if not (fragment := parameter._hp_mapping):
        return False
    flat_size = len(fragment.hp_fragment._base) * dist.get_world_size(parameter._dp_group)
    noted = fragment.hp_fragment_address.start - fragment.lp_fragment_address.start
    in_flat_buffer = parameter.untyped_storage().nbytes() == flat_size * parameter.itemsize
    return in_flat_buffer and noted != _offset_in_partition(parameter, fragment)


def _round_robin(model: nn.Module) -> Iterator[tuple[list[Place], Storage]]:
    buffers: dict[int, dict[Any, list[Place]]] = {}
    for module in model.modules():
        for name, parameter in module._parameters.items():
            if parameter is not None and hasattr(parameter, "_hp_mapping") and not _unreadable(parameter):
                members = buffers.setdefault(parameter.untyped_storage().data_ptr(), {})
                members.setdefault(parameter, []).append((module, name))
    for members in buffers.values():
        if (misplaced := next(filter(_is_misplaced, members), None)) is not None:
            for member, places in members.items():
                yield places, _RoundRobinStorage(places[0][1], member, misplaced._hp_mapping)


class _PartitionStorage(Storage):
    """Stage 3: each parameter is padded, and cut into one equal range for each rank."""

    def shape(self) -> tuple[int, ...]:
        return tuple(self.parameter.ds_shape)

    def _optimizer(self) -> Any:
        """None for a parameter that it does not train."""
        optimizer = getattr(self.parameter, "_z3_optimizer", None)
        return (
            optimizer
            if optimizer and optimizer.get_param_id(self.parameter) in optimizer.grad_position
            else None
        )

    def weight(self) -> Held:
        if not (optimizer := self._optimizer()):
            return self.locate(self.parameter.ds_tensor)
        # The public safe_get_local_ functions may return copies, which could not be written to.
        return self.locate(optimizer._get_fp32_opt_state_partition(self.parameter, False)[0])

    def copies(self) -> list[Held]:
        gathered = [super().locate(self.parameter)] if self.parameter.ds_status.name == "AVAILABLE" else []
        return [self.locate(self.parameter.ds_tensor), *gathered]

    def gradient_tensor(self) -> Tensor | None:
        if not (optimizer := self._optimizer()) or not self.parameter.requires_grad:
            return None
        # The buffers outlive the step, with its stale values.
        if not optimizer._epilogue_ran_this_backward:
            raise CouldNotRun(_NO_GRADIENTS)
        return optimizer._get_fp32_grad_state_partition(self.parameter, False)[0]

    def locate(self, tensor: Tensor) -> Held:
        parameter = self.parameter
        start = parameter.ds_tensor.ds_numel * dist.get_rank(parameter.ds_process_group)
        return FlatRange(tensor.detach()[: max(0, parameter.ds_numel - start)], start, self.shape())


def _storage(parameter: Any) -> type[Storage] | None:
    if hasattr(parameter, "ds_id"):
        return _PartitionStorage
    return _FragmentStorage if hasattr(parameter, "_hp_mapping") else None


def _unreadable_model(model: nn.Module) -> str | None:
    fragments = [vars(p)["_hp_mapping"] for p in model.parameters() if "_hp_mapping" in vars(p)]
    if fragments and not any(fragments):
        return (
            "this rank has no range of it, as after its DeepSpeed engine is destroyed. Keep the engine alive."
        )
    return None


def _unreadable(parameter: Any) -> str | None:
    partition, optimizer = getattr(parameter, "ds_tensor", None), getattr(parameter, "_z3_optimizer", None)
    if getattr(partition, "final_location", None) == "nvme" or getattr(optimizer, "swap_optimizer", False):
        return "DeepSpeed keeps it on NVMe. Offload to the CPU for this check."
    if hasattr(partition, "ds_quant_scale"):
        return "DeepSpeed keeps it quantized. Turn zero_quantized_nontrainable_weights off for this check."
    if hasattr(parameter, "_hp_mapping") and getattr(parameter, "use_muon", False):
        return (
            f"ZeRO 1 and 2 replace its gradient by Muon's update. Use another optimizer, or {SAVE_AND_DIFF}"
        )
    return None


def _drop_stale_copies(module: nn.Module) -> None:
    parameter: Any
    for parameter in module.parameters(recurse=False):
        if hasattr(parameter, "ds_id"):
            parameter.ds_secondary_tensor = None  # ZeRO++'s, which a step drops too
            if parameter.ds_status.name == "INFLIGHT":
                parameter._z3_optimizer._partition_all_parameters()


def engine_of(model: nn.Module) -> Any:
    """`model` if it is an engine, and else None."""
    return model if any(kind.__name__ == "DeepSpeedEngine" for kind in type(model).__mro__) else None


def loss_scale_of(engine: Any) -> float:
    return float(engine._get_optimizer_loss_scale()) if engine.fp16_enabled() else 1.0


def _refresh_unlinked_masters(module: nn.Module) -> None:
    """Without ZeRO, no parameter leads to its master copy."""
    engine = engine_of(module)
    if engine and not engine.zero_optimization() and hasattr(engine.optimizer, "refresh_fp32_params"):
        engine.optimizer.refresh_fp32_params()


FRAMEWORK = Framework(
    wrappers={"DeepSpeedEngine": "module"},
    keeps_layout=lambda module: engine_of(module) is not None,
    merged=_round_robin,
    storage=_storage,
    unreadable_model=_unreadable_model,
    unreadable=_unreadable,
    before_loading=_drop_stale_copies,
    after_loading=_refresh_unlinked_masters,
)
