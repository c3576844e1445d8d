"""DeepSpeed."""

from gradsnap.frameworks.adapter import Framework

FRAMEWORK = Framework(
    unreadable={"DeepSpeedEngine": "DeepSpeedEngine keeps its gradients in flat partitions"}
)
