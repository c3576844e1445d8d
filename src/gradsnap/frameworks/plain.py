"""Wrappers that leave each parameter whole: DDP, compile, checkpointing, Fabric and Megatron's cast."""

from gradsnap.frameworks.adapter import Framework, Storage

FRAMEWORK = Framework(
    wrappers=dict.fromkeys(
        ("DistributedDataParallel", "DataParallel", "Float16Module", "PipelinePart"), "module"
    )
    | {"OptimizedModule": "_orig_mod", "ActivationWrapper": "_checkpoint_wrapped_module"}
    | {"_FabricModule": "_forward_module"},
    storage=lambda parameter: Storage,
)
