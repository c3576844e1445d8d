"""Megatron-FSDP."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from gradsnap.frameworks.adapter import Framework
from gradsnap.frameworks.dtensor import DTensorStorage


class _BufferStorage(DTensorStorage):
    def chunk_of(self, tensor: Any) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Its shards follow a flat buffer, not torch.chunk. It notes their place for checkpoints."""
        parameter = self.parameter
        if not any(hasattr(placement, "dim") for placement in parameter.placements):
            return (0,) * parameter.ndim, tuple(parameter.shape)
        buffers = parameter._megatron_fsdp_model.param_and_grad_buffer
        main_weight = buffers.dist_main_weight[buffers.param_to_name[parameter.orig_param]]
        (chunk,) = main_weight._local_tensor.__create_chunk_list__()
        return tuple(chunk.offsets), tuple(chunk.sizes)


def _is_wrapper(module: Any) -> bool:
    return type(module).__name__ == "MegatronFSDP"


def _shards(module: Any) -> Iterator[tuple[Tensor, nn.Parameter]]:
    """From a forward pass to the next reduction it shows the weights that it computes with."""
    if _is_wrapper(module):
        for _, parameter in module.param_and_grad_buffer.optimizer_named_parameters:
            yield parameter.orig_param, parameter


def _drop_gathered_weights(module: Any) -> None:
    if _is_wrapper(module) and not module.is_param_fsdp_distributed:
        module.synchronize_param_gather()


def _refresh_compute_weights(module: Any) -> None:
    if _is_wrapper(module):
        module.install_optimized_model_weights()


FRAMEWORK = Framework(
    wrappers=dict.fromkeys(("MegatronFSDP", "_BaseDataParallel"), "module"),
    storage=lambda parameter: _BufferStorage if hasattr(parameter, "megatron_fsdp_dist_index") else None,
    keeps_layout=_is_wrapper,
    shown_and_trained=_shards,
    before_loading=_drop_gathered_weights,
    after_loading=_refresh_compute_weights,
)
