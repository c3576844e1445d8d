"""Have the kernel refuse this process, and all that it starts, any write outside the sandbox."""

import contextlib
import errno
import os
import struct
import sys

from gradsnap.sources.command.sandbox.layout import KERNEL_FOLDERS, SHARED_MEMORY, Layout
from gradsnap.sources.command.sandbox.libc import call

# From linux/landlock.h and linux/prctl.h. These calls have the same numbers on every architecture.
_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_ASK_VERSION, _PATH_BENEATH, _NO_NEW_PRIVILEGES = 1, 1, 38
_WRITE_FILE, _REMOVE_FILE, _MAKE_FILE, _TRUNCATE = 1 << 1, 1 << 5, 1 << 8, 1 << 14
_CHANGE_FOLDER = sum(1 << bit for bit in range(4, 14))  # remove, make or move an entry of any kind


def restrict_writes(layout: Layout) -> None:
    """Raises OSError where Landlock is missing, or is so old that it forbids all moves between folders."""
    if sys.platform != "linux" or (version := call("syscall", _CREATE_RULESET, None, 0, _ASK_VERSION)) < 2:
        raise OSError(errno.ENOSYS, "Landlock needs Linux 5.19 or later")
    write = _WRITE_FILE | (_TRUNCATE if version >= 3 else 0)
    everything = write | _CHANGE_FOLDER
    allowed = dict.fromkeys(KERNEL_FOLDERS, write) | {SHARED_MEMORY: write | _MAKE_FILE | _REMOVE_FILE}
    own = (layout.folder, os.path.dirname(layout.compiled), f"{layout.stores[0]}/shadow")
    allowed |= dict.fromkeys(own, everything)
    ruleset = call("syscall", _CREATE_RULESET, struct.pack("Q", everything), 8, 0)
    for folder, rights in allowed.items():
        with contextlib.suppress(FileNotFoundError):
            descriptor = os.open(folder, os.O_PATH)
            call("syscall", _ADD_RULE, ruleset, _PATH_BENEATH, struct.pack("=Qi", rights, descriptor), 0)
            os.close(descriptor)
    call("prctl", _NO_NEW_PRIVILEGES, 1, 0, 0, 0)
    call("syscall", _RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)


def is_restricted(layout: Layout) -> bool:
    """Whether a parent of this process has called `restrict_writes`."""
    try:
        open(f"{layout.stores[0]}/unrestricted", "w").close()
    except PermissionError:
        return True
    return False
