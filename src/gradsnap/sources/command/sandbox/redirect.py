"""Send Python's file functions, and those of libraries that open files in compiled code, to the shadow tree."""

import _io
import builtins
import contextlib
import errno
import functools
import importlib
import io
import os
import posix
import sys
from collections.abc import Callable, Iterator
from typing import Any

from gradsnap.sources.command.patching import after_import, wrap
from gradsnap.sources.command.sandbox.shadow import PLACEHOLDER, Shadow, link_target

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_TRUNC
# Each one's module and name, what it does to the file, and the position and keyword of the file's path.
_LIBRARY_FUNCTIONS = (
    ("torch.serialization", "save", "w", 1, "f"),
    ("torch.serialization", "load", "r", 0, "f"),
    ("torch", "save", "w", 1, "f"),
    ("torch", "load", "r", 0, "f"),
    ("torch", "jit.save", "w", 1, "f"),
    ("torch", "jit.load", "r", 0, "f"),
    ("torch", "jit.RecursiveScriptModule.save", "w", 1, "f"),
    ("safetensors", "serialize_file", "w", 1, "filename"),
    ("safetensors", "safe_open", "r", 0, "filename"),
    ("safetensors.torch", "serialize_file", "w", 1, "filename"),
    ("safetensors.torch", "safe_open", "r", 0, "filename"),
    ("tokenizers", "Tokenizer.save", "w", 1, "path"),
    ("tokenizers", "Tokenizer.from_file", "r", 0, "path"),
    ("sentencepiece", "SentencePieceProcessor.LoadFromFile", "r", 1, "arg"),
    ("pyarrow", "memory_map", "r", 0, "path"),
    ("pyarrow.parquet", "write_table", "w", 1, "where"),
    ("pyarrow.parquet", "read_table", "r", 0, "source"),
    ("sqlite3", "connect", "a", 0, "database"),
    ("subprocess", "Popen.__init__", "d", 10, "cwd"),
)
# Modules that keep `open` under a name of their own.
_OTHER_OPENS = {"bz2": "_builtin_open", "tokenize": "_builtin_open", "tarfile": "bltn_open"}


def _is_path(given: Any) -> bool:
    return isinstance(given, str | bytes | os.PathLike) and bool(os.fspath(given))


class Redirection:
    def __init__(self, shadow: Shadow) -> None:
        self._shadow = shadow
        installed = (entry for entry in sys.path if entry.endswith("-packages"))
        self._libraries = tuple(f"{folder}/" for folder in (os.path.dirname(os.__file__), *installed))
        self._above_libraries = {
            folder[:end] for folder in self._libraries for end, letter in enumerate(folder) if letter == "/"
        }

    def install(self) -> None:
        changes: dict[str, Callable[..., Any]] = {"open": self._open_descriptor, "rmdir": self._rmdir}
        changes |= {"listdir": self._listdir, "scandir": self._scandir, "chdir": self._chdir}
        changes |= {
            "symlink": self._symlink,
            "link": self._link,
            "rename": self._rename,
            "replace": self._rename,
        }
        changes |= dict.fromkeys(("stat", "lstat", "readlink", "access", "statvfs"), self._read)
        changes |= dict.fromkeys(("getxattr", "listxattr"), self._read)
        changes |= dict.fromkeys(
            ("truncate", "chmod", "chown", "utime", "setxattr", "removexattr"), self._change
        )
        changes |= dict.fromkeys(("mkdir", "mkfifo", "remove", "unlink"), self._change_entry)
        for name, change in changes.items():
            if hasattr(os, name):
                self._intercept(os, name, change)
        self._intercept(io, "open", self._open)
        builtins.open = _io.open = io.open
        _replace_kept_functions()
        wrap(os, "getcwd", lambda getcwd: self._shadow.path_of(getcwd()))
        vars(importlib._bootstrap_external)["_os"] = (
            os  # so that a module that the script writes can be imported
        )
        after_import("shutil", _remove_trees_by_path)
        for module, name, mode, position, keyword in _LIBRARY_FUNCTIONS:
            after_import(module, functools.partial(self._wrap_library, name, mode, position, keyword))

    def _intercept(self, owner: Any, name: str, change: Callable[..., Any]) -> None:
        original, count = getattr(owner, name), 2 if name in ("symlink", "link", "rename", "replace") else 1

        def around(*args: Any, **kwargs: Any) -> Any:
            if len(args) == 1 and self._looks_at_library(name, args[0]):
                return original(*args, **kwargs)
            args += tuple(kwargs.pop(key) for key in ("file", "path", "src", "dst") if key in kwargs)
            if name in ("listdir", "scandir") and args in ((), (None,)):
                args = (".",)
            if len(args) < count or not all(map(_is_path, args[:count])):
                return original(*args, **kwargs)
            paths = list(args[:count])
            for key, at in (("dir_fd", -1), ("src_dir_fd", 0), ("dst_dir_fd", -1)):
                if (folder := kwargs.pop(key, None)) is not None:
                    paths[at] = os.path.join(
                        posix.readlink(f"/proc/self/fd/{folder}"), os.fsdecode(paths[at])
                    )
            try:
                return change(original, *paths, *args[count:], **kwargs)
            except OSError as error:
                if error.filename is not None:
                    error.filename = self._shadow.path_of(os.fsdecode(args[0]))
                raise

        # A partial is not bound as a method when a class keeps it, and nor is the built-in that it replaces.
        replacement = functools.update_wrapper(functools.partial(around), original)
        for abilities in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
            if original in abilities:
                abilities.add(replacement)
        setattr(owner, name, replacement)

    def _looks_at_library(self, function: str, path: Any) -> bool:
        """Importing torch does so 25,000 times, mostly in `realpath`, which asks whether each folder is a link."""
        if function not in ("stat", "lstat") or not isinstance(path, str):
            return False
        return path.startswith(self._libraries) or (function == "lstat" and path in self._above_libraries)

    def _place(self, given: Any, mode: str = "r", follow: bool = True) -> str:
        """`mode` is as for `open`, or "d" for a folder to work in."""
        path = os.fsdecode(given)
        if mode == "d":
            return self._shadow.expand(path)
        if "x" in mode:
            return self._shadow.entry(path)
        if "w" in mode or "a" in mode or "+" in mode:
            return self._shadow.writable(path, "w" not in mode, follow)
        if path.startswith(self._libraries):  # most reads are imports, which must stay quick
            return path
        return self._shadow.find(path, follow)[1]

    def _read(self, call: Any, path: Any, *args: Any, **kwargs: Any) -> Any:
        follow = call.__name__ not in ("lstat", "readlink") and kwargs.get("follow_symlinks", True)
        return call(_like(path, self._place(path, "r", follow)), *args, **kwargs)

    def _change(self, call: Any, path: Any, *args: Any, **kwargs: Any) -> Any:
        return call(self._place(path, "a", kwargs.get("follow_symlinks", True)), *args, **kwargs)

    def _change_entry(self, call: Any, path: Any, *args: Any, **kwargs: Any) -> Any:
        return call(self._entry(path, call.__name__ in ("remove", "unlink")), *args, **kwargs)

    def _entry(self, given: Any, expand: bool) -> str:
        """With `expand`, a folder is one to the kernel too, and no placeholder."""
        path = os.fsdecode(given).rstrip("/") or "/"
        own = self._shadow.entry(path)
        if expand and link_target(own).startswith(PLACEHOLDER):
            self._shadow.expand(path)
        return own

    def _open(self, call: Any, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("opener"):  # which is given the path, and calls os.open
            return call(file, mode, *args, **kwargs)
        opened = call(self._place(file, mode), mode, *args, **kwargs)
        buffer = getattr(opened, "buffer", opened)
        getattr(buffer, "raw", buffer).name = os.fspath(file)
        return opened

    def _open_descriptor(self, call: Any, path: Any, flags: int, *args: Any, **kwargs: Any) -> Any:
        mode = "a" if flags & (_WRITING | os.O_CREAT) else "r"
        if flags & os.O_CREAT and flags & os.O_EXCL:
            mode = "x"
        elif flags & os.O_TRUNC:
            mode = "w"
        return call(self._place(path, mode, not flags & os.O_NOFOLLOW), flags, *args, **kwargs)

    def _listdir(self, call: Any, path: Any) -> Any:
        return call(_like(path, self._place(path)))

    def _scandir(self, call: Any, given: Any) -> Any:
        if os.fsdecode(given).startswith(self._libraries):
            return call(given)
        return _Entries(given, list(call(_like(given, self._place(given)))))

    def _chdir(self, call: Any, path: Any) -> None:
        call(self._place(path, "d"))

    def _rmdir(self, call: Any, given: Any) -> None:
        call(own := self._entry(given, expand=True))
        self._shadow.forget(self._shadow.path_of(own))

    def _rename(self, call: Any, source: Any, target: Any) -> None:
        own = self._entry(source, expand=True)
        call(own, self._entry(target, expand=True))
        self._shadow.forget(self._shadow.path_of(own))

    def _symlink(self, call: Any, target: Any, link: Any, *args: Any, **kwargs: Any) -> None:
        call(target, self._place(link, "x"), *args, **kwargs)

    def _link(self, call: Any, source: Any, link: Any, **kwargs: Any) -> None:
        call(self._place(source, "a", follow=False), self._place(link, "x"), **kwargs)

    def _wrap_library(self, name: str, mode: str, position: int, keyword: str, owner: Any) -> None:
        def placed(given: Any) -> Any:
            if not _is_path(given) or ":" in os.fsdecode(given).partition("/")[0]:  # as in s3:// and :memory:
                return given
            place = self._place(given, mode)
            return given if mode == "r" and not place.startswith(self._shadow.tree) else place

        def around(call: Any, *args: Any, **kwargs: Any) -> Any:
            if len(args) > position:
                args = (*args[:position], placed(args[position]), *args[position + 1 :])
            elif keyword in kwargs:
                kwargs[keyword] = placed(kwargs[keyword])
            return call(*args, **kwargs)

        *way, name = name.split(".")
        with contextlib.suppress(AttributeError):  # other versions of a library have other functions
            wrap(functools.reduce(getattr, way, owner), name, around)


def _replace_kept_functions() -> None:
    """In the standard modules that have been imported already, as by another package's .pth file."""
    for module, name in _OTHER_OPENS.items():
        if module in sys.modules:
            setattr(sys.modules[module], name, io.open)
    if tempfile := sys.modules.get("tempfile"):
        closer = tempfile._TemporaryFileCloser
        remove = closer.cleanup if sys.version_info >= (3, 12) else closer.close
        remove.__defaults__ = (*remove.__defaults__[:-1], os.unlink)
    if sys.version_info[:2] == (3, 13) and (glob := sys.modules.get("glob")):  # which `Path.glob` uses
        glob._StringGlobber.lstat = staticmethod(os.lstat)
        glob._StringGlobber.scandir = staticmethod(os.scandir)


def _like(given: Any, place: str) -> str | bytes:
    return os.fsencode(place) if isinstance(given, bytes) else place


def _remove_trees_by_path(shutil: Any) -> None:
    """And not by descriptor, for one of an old folder does not show what the script has done there."""
    shutil._use_fd_functions = False
    shutil._rmtree_impl = shutil._rmtree_unsafe  # the same, from Python 3.13 on


class _Entry:
    """An `os.DirEntry` under the name that the script used, and to which a placeholder is no link."""

    def __init__(self, folder: Any, entry: os.DirEntry[Any]) -> None:
        self.name, self.path, self._entry = entry.name, os.path.join(folder, entry.name), entry
        self.inode = entry.inode

    def __fspath__(self) -> Any:
        return self.path

    def is_junction(self) -> bool:
        return False

    def is_symlink(self) -> bool:
        return self._entry.is_symlink() and os.path.islink(self.path)

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        if not self._entry.is_symlink():
            return self._entry.is_dir()
        return (follow_symlinks or not self.is_symlink()) and os.path.isdir(self.path)

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        if not self._entry.is_symlink():
            return self._entry.is_file()
        return (follow_symlinks or not self.is_symlink()) and os.path.isfile(self.path)

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return os.stat(self.path, follow_symlinks=follow_symlinks)


class _Entries(contextlib.AbstractContextManager["_Entries"], Iterator[_Entry]):
    """What `os.scandir` returns."""

    def __init__(self, folder: Any, entries: list[os.DirEntry[Any]]) -> None:
        self._entries = (_Entry(folder, entry) for entry in entries)

    def __next__(self) -> _Entry:
        return next(self._entries)

    def close(self, *exception: object) -> None:
        self._entries.close()

    __exit__ = close


def move_across_overlays(rename: Any, source: Any, target: Any, **kwargs: Any) -> None:
    """In a user namespace, the kernel will not rename an old folder, or from one overlay of a disk to another."""
    try:
        rename(source, target, **kwargs)
    except OSError as error:
        if error.errno != errno.EXDEV or any(value is not None for value in kwargs.values()):
            raise
        import shutil

        staged = f"{os.fsdecode(target).rstrip('/')}.{os.urandom(4).hex()}"
        remove: Callable[[Any], None] = os.unlink
        if os.path.isdir(source) and not os.path.islink(source):
            shutil.copytree(source, staged, symlinks=True)
            remove = shutil.rmtree
        else:
            shutil.copy2(source, staged, follow_symlinks=False)
        try:
            rename(staged, target)
        except OSError:
            remove(staged)
            raise
        remove(source)
