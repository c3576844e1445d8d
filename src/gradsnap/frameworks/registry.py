"""Every framework. The first that claims a parameter locates it."""

from gradsnap.frameworks import (
    deepspeed,
    dtensor,
    fsdp1,
    fsdp2,
    megatron,
    megatron_fsdp,
    plain,
    quantized,
    unknown,
)

FRAMEWORKS = [
    module.FRAMEWORK
    for module in (megatron_fsdp, fsdp2, dtensor, fsdp1, deepspeed, megatron, quantized, unknown, plain)
]
