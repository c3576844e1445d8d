"""Put the process's arithmetic in the state that a dtype names, prove it, and put it back."""

import contextlib
from collections.abc import Iterator

import torch

from gradsnap.errors import CouldNotRun, Unavailable
from gradsnap.observe.instruments.autograd_graph import graph_nodes
from gradsnap.precision import Precision


@contextlib.contextmanager
def numerics(precision: Precision, device: torch.device, deterministic: bool) -> Iterator[None]:
    wants_tf32 = precision.name == "tf32"
    if wants_tf32 and (device.type != "cuda" or torch.cuda.get_device_capability(device)[0] < 8):
        raise Unavailable("tf32 needs an NVIDIA GPU, Ampere or later. Run it on one, or use fp32.")
    cuda, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    before = (cuda.allow_tf32, cudnn.allow_tf32, torch.are_deterministic_algorithms_enabled())
    cudnn_attention = torch.backends.cuda.cudnn_sdp_enabled()
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    try:
        cuda.allow_tf32 = cudnn.allow_tf32 = wants_tf32
        if deterministic and device.type == "cuda":
            torch.use_deterministic_algorithms(True, warn_only=True)
            torch.backends.cuda.enable_cudnn_sdp(False)  # it has no repeatable backward pass
        if device.type == "cuda" and precision.name in ("fp32", "tf32") and _uses_tf32(device) != wants_tf32:
            raise CouldNotRun(
                f"A test product shows TF32 {'off' if wants_tf32 else 'on'} in this {precision.name} run. Check "
                "NVIDIA_TF32_OVERRIDE and TORCH_ALLOW_TF32_CUBLAS_OVERRIDE, which hold for a whole process."
            )
        yield
    finally:
        cuda.allow_tf32, cudnn.allow_tf32 = before[:2]
        if deterministic and device.type == "cuda":
            torch.use_deterministic_algorithms(before[2], warn_only=warn_only)
            torch.backends.cuda.enable_cudnn_sdp(cudnn_attention)


def make_attention_repeatable(loss: torch.Tensor) -> None:
    """Fused attention takes its repeatable path only in torch's strict mode, which refuses other operations."""
    if not (
        torch.are_deterministic_algorithms_enabled() and torch.is_deterministic_algorithms_warn_only_enabled()
    ):
        return
    for node in graph_nodes(loss):
        if node.name().startswith(("ScaledDotProductFlash", "ScaledDotProductEfficient")):
            node.register_prehook(lambda *_: torch.set_deterministic_debug_mode("error"))
            node.register_hook(lambda *_: torch.set_deterministic_debug_mode("warn"))


def _uses_tf32(device: torch.device) -> bool:
    values = torch.linspace(1, 2, 256 * 256, device=device).view(256, 256)
    return not torch.equal(values @ torch.eye(256, device=device), values)
