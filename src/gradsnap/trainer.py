"""The public path of `check_trainer`."""

from gradsnap.integrations.trainer import check_trainer

__all__ = ["check_trainer"]
