"""FullyShardedDataParallel."""

from gradsnap.frameworks.adapter import Framework

FRAMEWORK = Framework(
    unreadable={"FullyShardedDataParallel": "FSDP1 (FullyShardedDataParallel) flattens its parameters"}
)
