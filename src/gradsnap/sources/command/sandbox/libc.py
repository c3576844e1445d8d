"""Call the C library, for the system calls that Python lacks."""

import ctypes
import errno
import os

_LIBC = ctypes.CDLL(None, use_errno=True)


def call(name: str, *arguments: str | bytes | int | None) -> int:
    if not hasattr(_LIBC, name):
        raise OSError(errno.ENOSYS, f"{name}: {os.strerror(errno.ENOSYS)}")
    converted = [
        ctypes.c_long(each) if isinstance(each, int) else None if each is None else os.fsencode(each)
        for each in arguments
    ]
    result: int = getattr(_LIBC, name)(*converted)
    if result < 0:
        raise OSError(code := ctypes.get_errno(), f"{name}: {os.strerror(code)}")
    return result
