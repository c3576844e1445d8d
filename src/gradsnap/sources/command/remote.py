"""Keep a watched command from writing to the Hub or to an experiment tracker. Imports no torch."""

from pathlib import Path
from typing import Any

from gradsnap.errors import CouldNotRun
from gradsnap.sources.command.patching import after_import, wrap

_OFFLINE = {
    "WANDB_MODE": "offline", "SWANLAB_MODE": "offline", "NEPTUNE_MODE": "offline", "COMET_MODE": "offline",
    "COMET_START_ONLINE": "0", "CLEARML_OFFLINE_MODE": "1", "DISABLE_MLFLOW_INTEGRATION": "TRUE",
}  # fmt: skip
_TRACKER_FOLDERS = ("WANDB_DIR", "COMET_OFFLINE_DIRECTORY", "SWANLAB_LOG_DIR", "TRACKIO_DIR")


def offline_variables(folder: Path) -> dict[str, str]:
    """The environment that keeps trackers offline, with their files in the launch's `folder`."""
    trackers = folder / "trackers"
    trackers.mkdir()
    variables = _OFFLINE | dict.fromkeys(_TRACKER_FOLDERS, str(trackers))
    return variables | {"MLFLOW_TRACKING_URI": f"sqlite:///{trackers}/mlflow.db"}


def stay_offline(folder: Path) -> None:
    """Called in each of the command's Python processes, as it starts."""
    after_import("huggingface_hub.hf_api", lambda module: wrap(module.HfApi, "create_commit", _no_upload))


def _no_upload(*args: Any, **kwargs: Any) -> None:
    raise CouldNotRun("gradsnap lets no command that it watches push to the Hub. Turn pushing off.")
