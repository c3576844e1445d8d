"""Imported as each Python process of a watched command starts. It loads nothing that the script does not."""

import gc
import importlib
import os
import sys
from pathlib import Path
from typing import Any

from gradsnap.sources.command.channel import VARIABLE, read_plan
from gradsnap.sources.command.patching import after_import
from gradsnap.sources.command.remote import stay_offline
from gradsnap.sources.command.sandbox.inside import guard_this_process


def _only_launches() -> bool:
    """Whether this process is torchrun, with ranks that start afresh. The hooks would double its start-up."""
    words = sys.orig_argv[1:]
    is_torchrun = words[:2] == ["-m", "torch.distributed.run"] or os.path.basename(sys.argv[0]) == "torchrun"
    return is_torchrun and not any("fork" in word for word in words)


def _boot(folder: Path) -> None:
    plan = read_plan(folder)
    (folder / "python-started").touch()

    def watch(torch: Any) -> None:
        importlib.import_module("gradsnap.sources.command.installing").install(plan, folder)

    guard_this_process()
    stay_offline(folder)
    # Models, schedulers and averages are found through the garbage collector, which lists nothing that is frozen.
    gc.freeze = lambda: None
    if not _only_launches():
        after_import("torch", watch)


if VARIABLE in os.environ:
    try:
        _boot(Path(os.environ[VARIABLE]))
    except Exception:  # Python would go on to run the script, unwatched and perhaps unguarded
        sys.excepthook(*sys.exc_info())
        os._exit(3)
