"""Where a launch's sandbox keeps things, as all its processes know it."""

import json
import os
import re
from typing import NamedTuple

GUARD_VARIABLE = "GRADSNAP_GUARD"
GUARDS = ("namespace", "landlock", "python")  # strongest first. The last is used only if the user names it
SHARED_MEMORY = "/dev/shm"
KERNEL_FOLDERS = ("/dev", "/proc", "/sys")
ALLOW_NAMESPACES = (
    "allow mount namespaces (in Docker: --security-opt seccomp=unconfined --security-opt apparmor=unconfined)"
)
NO_GUARD = (
    "This machine gives gradsnap neither a mount namespace nor Landlock (Linux 5.19 or later), so it cannot keep the "
    f"command from changing your files. Either {ALLOW_NAMESPACES}, or set {GUARD_VARIABLE}=python, which protects "
    "them only from Python's own file functions."
)
# Files in the launch's folder.
CHANGED_MARK = "run-changed"  # a link to the time when gradsnap first changed what the script computes
NAMESPACE_MARK = "in-namespace"  # /dev/null is mounted on it there
GUARD_MARK = "guard-"  # followed by a guard that some process ran under, or by "none"
LOCK_SOCKET = "locks"
_FILE = "sandbox.json"
_TEMPORARY_NAME = re.compile(r"(tmp\.?|pymp-|torchelastic_|hf_datasets-)\w{8}|torchinductor_")


class Layout(NamedTuple):
    folder: str  # the launch's
    # Scratch folders for what the command writes, one on each disk. The first has the shadow tree.
    stores: list[str]
    memory_store: str | None  # the one in shared memory
    temporary: str  # the user's folder for temporary files
    temporary_link: str  # a short path to its shadow, since a socket's path has at most 107 bytes
    compiled: str  # the compile cache that launches share
    recording: str | None  # the golden that is being written while the command starts
    guards: list[str]  # that may be used

    def write(self) -> None:
        with open(f"{self.folder}/{_FILE}", "w") as file:
            json.dump(self, file)

    def is_temporary(self, path: str) -> bool:
        """Whether it has a name that no later run will look for."""
        if os.path.dirname(path) == SHARED_MEMORY and not os.path.isdir(path):
            return True
        return is_under(path, self.temporary) and bool(_TEMPORARY_NAME.match(path, len(self.temporary) + 1))


def read_layout(folder: str) -> Layout:
    with open(f"{folder}/{_FILE}") as file:
        return Layout(*json.load(file))


def is_under(path: str, folder: str) -> bool:
    """True for the folder itself too."""
    return path == folder or path.startswith(folder.rstrip("/") + "/")
