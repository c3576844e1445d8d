"""The part of the sandbox that each Python process of the command sets up for itself."""

import contextlib
import os
import stat
import sys
import time
from typing import Any

from gradsnap.observe.compiling import runs_while_tracing
from gradsnap.sources.command.channel import VARIABLE
from gradsnap.sources.command.patching import after_import, wrap
from gradsnap.sources.command.sandbox.layout import (
    CHANGED_MARK,
    GUARD_MARK,
    NAMESPACE_MARK,
    Layout,
    read_layout,
)
from gradsnap.sources.command.sandbox.locks import RealLocks
from gradsnap.sources.command.sandbox.redirect import Redirection, move_across_overlays
from gradsnap.sources.command.sandbox.shadow import Shadow

_CLOCK_TICK = 0.01  # a file's times may lag the clock by this many seconds
_marks: list[str] = []  # the one that this process has yet to leave


def guard_this_process() -> None:
    layout = read_layout(os.environ[VARIABLE])
    shadow = Shadow(layout)
    _marks.append(f"{layout.folder}/{CHANGED_MARK}")
    if stat.S_ISCHR(os.stat(f"{layout.folder}/{NAMESPACE_MARK}").st_mode):
        for name in ("rename", "replace"):
            wrap(os, name, move_across_overlays)
    else:
        _restrict(layout)
        _redirect(layout, shadow)
    RealLocks(layout, shadow.path_of).install()
    _use_compile_cache(layout.compiled)


def _restrict(layout: Layout) -> None:
    """A process that a server started, as Slurm does, has inherited no guard."""
    from gradsnap.sources.command.sandbox.landlock import is_restricted, restrict_writes

    guard = "python" if "python" in layout.guards else "landlock"
    try:
        if guard == "landlock" and not is_restricted(layout):
            restrict_writes(layout)
    except OSError:
        guard = "none"
    open(f"{layout.folder}/{GUARD_MARK}{guard}", "w").close()
    if guard == "none":
        os._exit(3)


def _redirect(layout: Layout, shadow: Shadow) -> None:
    shadow.move_in(nearby=False)
    if "tempfile" in sys.modules:
        vars(sys.modules["tempfile"])["tempdir"] = None
    Redirection(shadow).install()
    # Otherwise Python would name the script by its place in the tree, which is new each time.
    if os.path.isfile(sys.argv[0]):
        vars(sys.modules["__main__"]).setdefault("__file__", os.path.abspath(sys.argv[0]))
    # Xet downloads, and compilers write, out of the redirection's reach.
    os.environ["HF_HUB_DISABLE_XET"] = "1"
    os.environ["TORCH_EXTENSIONS_DIR"] = f"{os.path.dirname(layout.compiled)}/extensions"


def _use_compile_cache(folder: str) -> None:
    """torch's caches know `F.dropout` by its name, so they cannot tell our graphs from the user's."""

    def set_variables() -> None:
        os.environ.update(TORCHINDUCTOR_CACHE_DIR=folder, TRITON_CACHE_DIR=f"{folder}/triton")

    def ours(find_folder: Any, *args: Any) -> Any:
        set_variables()  # again, for the script may have set them since
        return find_folder(*args)

    def add_tag(config: Any) -> None:
        """For caches that are no folder, such as Redis and saved artifacts."""
        config.cache_key_tag += f"gradsnap-{os.path.basename(folder)}"

    set_variables()
    after_import("torch._inductor.runtime.cache_dir_utils", lambda module: wrap(module, "cache_dir", ours))
    after_import("torch.compiler.config", add_tag)


@runs_while_tracing
def mark_run_changed() -> None:
    """Call before changing what the script computes. No file that it finishes from now on is kept."""
    while _marks:
        time.sleep(1.1 * _CLOCK_TICK)
        with contextlib.suppress(FileExistsError, IndexError):
            os.symlink(str(time.time_ns() - int(_CLOCK_TICK * 1e9)), _marks.pop())
