"""Megatron-FSDP."""

from typing import Any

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


def _refresh_compute_weights(module: Any) -> None:
    if type(module).__name__ == "MegatronFSDP":
        module.install_optimized_model_weights()


FRAMEWORK = Framework(
    wrappers={"MegatronFSDP": "module"},
    storage=lambda parameter: _BufferStorage if hasattr(parameter, "megatron_fsdp_dist_index") else None,
    after_loading=_refresh_compute_weights,
)
