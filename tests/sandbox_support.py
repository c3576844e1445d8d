"""Run gradsnap's sandbox as another user, or on a machine that refuses a guard.

    python sandbox_support.py LIMITS COMMAND...

LIMITS is JSON, with any of `user`, `refuse` (system calls) and `disks` (a size for each folder that gets a tmpfs).
"""

import ctypes
import errno
import functools
import json
import os
import platform
import struct
import subprocess
import sys
from pathlib import Path

NOBODY = 65534
_UNSHARE = {"x86_64": 272, "aarch64": 97}
_LIBC = ctypes.CDLL(None, use_errno=True)
_NEW_MOUNTS, _NEW_USERS, _BIND, _PRIVATE_TREE = 0x20000, 0x10000000, 0x1000, 0x44000


def limited(words, **limits):
    return [sys.executable, __file__, json.dumps(limits), *map(str, words)]


@functools.cache
def _lacks(guard, user):
    """Asks the kernel, and not gradsnap, so that a broken guard fails its tests and does not skip them."""
    if (
        user
        and subprocess.run(limited([sys.executable, "-c", ""], user=user), capture_output=True).returncode
    ):
        return "an ordinary user who can run this Python"
    if guard == "landlock":
        return "Landlock" if _LIBC.syscall(444, None, 0, 1) < 2 else None
    mount = ["unshare", "--map-root-user", "--mount", "mount", "-t", "tmpfs", "none", "/tmp"]
    return (
        "mount namespaces"
        if subprocess.run(limited(mount, user=user), capture_output=True).returncode
        else None
    )


def require(guard, user=None):
    import pytest

    if lacking := _lacks(guard, user):
        pytest.skip(f"needs {lacking}")


def is_running(pid):
    import psutil

    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def _check(result):
    if result:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def _mount(source, target, kind=None, flags=0, options=None):
    source, target, kind, options = (each and os.fsencode(each) for each in (source, target, kind, options))
    _check(_LIBC.mount(source, target, kind, ctypes.c_ulong(flags), options))


def _own_mounts():
    user, group = os.getuid(), os.getgid()
    _check(_LIBC.unshare(_NEW_MOUNTS | (_NEW_USERS if user else 0)))
    if user:
        for name, text in (
            ("setgroups", "deny"),
            ("uid_map", f"{user} {user} 1"),
            ("gid_map", f"{group} {group} 1"),
        ):
            Path("/proc/self", name).write_text(text)
    _mount(None, "/", flags=_PRIVATE_TREE)


def _show_python_to_all():
    """It may be in root's home. In this process's own mounts, that becomes a folder with nothing else in it."""
    needed = {
        Path(each).resolve() for each in (sys.base_prefix, sys.prefix, *sys.path) if os.path.isdir(each)
    }
    closed = {above for path in needed for above in path.parents if not above.stat().st_mode & 0o001}
    hidden = [path for path in needed if closed & set(path.parents) and not needed & set(path.parents)]
    if hidden:
        _own_mounts()
    opened = {path: os.open(path, os.O_PATH) for path in hidden}
    for folder in closed:
        if not closed & set(folder.parents):
            _mount("none", folder, "tmpfs", options="mode=755")
    for path, descriptor in opened.items():
        path.mkdir(parents=True)
        _mount(f"/proc/self/fd/{descriptor}", path, flags=_BIND)


def _refuse(calls):
    """With a seccomp filter, as Docker does."""
    numbers = {"unshare": _UNSHARE[platform.machine()], "landlock": 444}
    load_number, jump_unless, answer, allow, fail = 0x20, 0x15, 0x06, 0x7FFF0000, 0x50000 | errno.EPERM
    steps = [(load_number, 0, 0, 0)]
    for call in calls:
        steps += [(jump_unless, 0, 1, numbers[call]), (answer, 0, 0, fail)]
    steps.append((answer, 0, 0, allow))
    program = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    _check(_LIBC.prctl(38, 1, 0, 0, 0))
    _check(_LIBC.prctl(22, 2, struct.pack("HP", len(steps), ctypes.addressof(program)), 0, 0))


def _run(words, user=None, refuse=(), disks=None):
    if disks:
        _own_mounts()
        for folder, size in disks.items():
            _mount("none", folder, "tmpfs", options=f"size={size}")
    if user:
        _show_python_to_all()
        os.setgroups([])
        os.setgid(user)
        os.setuid(user)
    if refuse:
        _refuse(refuse)
    os.execvp(words[0], words)


if __name__ == "__main__":
    _run(sys.argv[2:], **json.loads(sys.argv[1]))
