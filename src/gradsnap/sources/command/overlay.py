"""Keep a watched command from changing the files that were there before it.

The script sees its own changes, as on a copy-on-write file system. Under the launch's folder, `shadow`
mirrors the old files that it has rewritten, `gone` marks those that it has deleted, and `made` notes what
it has created, which really exists until `remove_new_files`. All processes share these.
"""

import _thread
import builtins
import contextlib
import errno
import functools
import hashlib
import io
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from gradsnap.sources.command.patching import after_import, wrap

TRAINING_MARK = "training-started"
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
# A larger file is not copied to be changed in place: numpy maps data sets for writing by default.
_MOST_COPIED_BYTES = 2**28
_CACHE_VARIABLES = (
    "XDG_CACHE_HOME", "HF_HOME", "HF_HUB_CACHE", "HF_DATASETS_CACHE", "TORCH_HOME", "TRITON_CACHE_DIR",
    "TORCHINDUCTOR_CACHE_DIR", "TORCH_EXTENSIONS_DIR",
)  # fmt: skip
_CACHE_PARTS = ("/__pycache__", "/.cache/", "/.triton/", "/torchinductor_")
_SAFETENSORS = ("safetensors", "safetensors.torch")  # the second may have been imported before we start
# Taken before they are wrapped.
_mkdir, _open, _listdir = os.mkdir, builtins.open, os.listdir


def _exists(path: str) -> bool:
    return os.access(path, os.F_OK, follow_symlinks=False)


def _make_parents(path: str) -> str:
    if not _exists(parent := os.path.dirname(path)):
        with contextlib.suppress(FileExistsError):
            _mkdir(_make_parents(parent))
    return path


class Overlay:
    def __init__(self, folder: Path) -> None:
        self._folder = os.path.realpath(folder)
        self._outside = ("/dev/", "/proc/", "/sys/", self._folder + "/")
        self._busy: set[int] = set()  # threads that are inside one of these functions

    def install(self) -> None:
        changes: dict[str, Callable[..., Any]] = {"open": self._open_descriptor, "mkdir": self._mkdir}
        changes |= {"listdir": self._listdir, "scandir": self._scandir, "truncate": self._change}
        changes |= dict.fromkeys(("stat", "lstat", "readlink"), self._read)
        changes |= dict.fromkeys(("remove", "unlink", "rmdir"), self._remove)
        changes |= dict.fromkeys(("rename", "replace"), self._rename)
        changes |= dict.fromkeys(("symlink", "link"), self._link)
        for name, change in changes.items():
            self._intercept(os, name, change)
        self._intercept(io, "open", self._open)
        builtins.open = io.open
        shutil._use_fd_functions = False  # type: ignore[attr-defined]  # so that rmtree names whole paths
        vars(shutil)["_rmtree_impl"] = vars(shutil)["_rmtree_unsafe"]  # the same, from Python 3.13 on
        # These write from compiled code.
        for name in ("torch.serialization", "torch"):
            after_import(name, lambda module: wrap(module, "save", self._saver(1, "f")))
        for name in _SAFETENSORS:
            after_import(name, lambda module: wrap(module, "serialize_file", self._saver(1, "filename")))
        # And these read from it.
        for name in ("torch.serialization", "torch"):
            after_import(name, lambda module: wrap(module, "load", self._loader("f")))
        for name in _SAFETENSORS:
            after_import(name, lambda module: wrap(module, "safe_open", self._loader("filename")))
        after_import("tokenizers", lambda module: wrap(module.Tokenizer, "save", self._saver(1, "path")))

    def _intercept(self, owner: Any, name: str, change: Callable[..., Any]) -> None:
        original = getattr(owner, name)

        def around(*args: Any, **kwargs: Any) -> Any:
            thread = _thread.get_ident()
            relative = any(kwargs.get(key) is not None for key in ("dir_fd", "src_dir_fd", "dst_dir_fd"))
            if thread in self._busy or relative:
                return original(*args, **kwargs)
            self._busy.add(thread)
            try:
                named = [kwargs.pop(key) for key in ("file", "path", "src", "dst") if key in kwargs]
                if not (args := (*args, *named)) or not isinstance(args[0], str | bytes | os.PathLike):
                    return original(*args, **kwargs)
                return change(original, *args, **kwargs)
            finally:
                self._busy.discard(thread)

        # A partial is not bound as a method when a class keeps it, and nor is the built-in that it replaces.
        replacement = functools.update_wrapper(functools.partial(around), original)
        for abilities in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
            abilities.update([replacement] if original in abilities else [])
        setattr(owner, name, replacement)

    def _note(self, kind: str, path: str) -> str:
        return f"{self._folder}/{kind}/{hashlib.sha256(os.fsencode(path)).hexdigest()}"

    def _shadow(self, path: str) -> str:
        return f"{self._folder}/shadow{path}"

    def _whole(self, path: Any, follow: bool = False) -> str:
        parent, name = os.path.split(os.path.abspath(os.fsdecode(path)))
        return (
            os.path.realpath(os.path.join(parent, name))
            if follow
            else os.path.join(os.path.realpath(parent), name)
        )

    def _is_old(self, path: str) -> bool:
        """Whether it exists, and the command did not make it."""
        if path.startswith(self._outside) or not _exists(path):
            return False
        return not any(_exists(self._note("made", str(above))) for above in (path, *Path(path).parents))

    def _is_gone(self, path: str) -> bool:
        return _exists(self._note("gone", path))

    def _mark(self, kind: str, path: str) -> None:
        """The note holds the path if it must be removed afterwards. What precedes training, such as data, stays."""
        training = _exists(f"{self._folder}/{TRAINING_MARK}")
        with _open(_make_parents(self._note(kind, path)), "wb") as note:
            note.write(os.fsencode(path) if training else b"")

    def _restore(self, path: str) -> bool:
        """Forget that the script deleted it. Returns whether it had."""
        with contextlib.suppress(FileNotFoundError):
            os.remove(self._note("gone", path))
            return True
        return False

    def _to_read(self, given: Any, follow: bool = True) -> Any:
        # Most commands never touch an old file, and then a read costs only these two look-ups.
        if not _exists(f"{self._folder}/shadow") and not _exists(f"{self._folder}/gone"):
            return given
        path = self._whole(given, follow)
        if self._is_gone(path):
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), given)
        shadow = self._shadow(path)
        return shadow if os.path.isfile(shadow) or os.path.islink(shadow) else given

    def _to_write(self, given: Any, keep: bool, follow: bool = True) -> Any:
        """With `keep`, the write adds to what the file holds."""
        path = self._whole(given, follow)
        if not _exists(path) and not path.startswith(self._outside):
            self._mark("made", path)
        if not self._is_old(path) or not (os.path.isfile(path) or os.path.islink(path)):
            return given
        shadow, was_gone = _make_parents(self._shadow(path)), self._restore(path)
        if keep and not was_gone and not _exists(shadow):
            if os.path.getsize(path) > _MOST_COPIED_BYTES:
                return given
            shutil.copyfile(path, shadow)
        return shadow

    def _read(self, call: Callable[..., Any], path: Any, *args: Any, **kwargs: Any) -> Any:
        follow = call.__name__ == "stat" and kwargs.get("follow_symlinks", True)
        return call(self._to_read(path, follow), *args, **kwargs)

    def _change(self, call: Callable[..., Any], path: Any, *args: Any, **kwargs: Any) -> Any:
        return call(self._to_write(path, keep=True), *args, **kwargs)

    def _open(self, call: Callable[..., Any], file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if "x" in mode:
            return call(self._to_create(file), mode, *args, **kwargs)
        file = self._to_write(file, "w" not in mode) if set(mode) & set("wa+") else self._to_read(file)
        return call(file, mode, *args, **kwargs)

    def _open_descriptor(
        self, call: Callable[..., Any], path: Any, flags: int, *args: Any, **kwargs: Any
    ) -> Any:
        if flags & os.O_EXCL:
            return call(self._to_create(path), flags, *args, **kwargs)
        if not flags & os.O_CREAT:
            found = self._to_read(path)
            if not flags & _WRITING or not os.path.isfile(found):
                return call(found, flags, *args, **kwargs)
        return call(self._to_write(path, not flags & os.O_TRUNC), flags | os.O_CREAT, *args, **kwargs)

    def _to_create(self, given: Any) -> Any:
        """For a call that fails if the path is taken."""
        path = self._whole(given)
        return given if _exists(path) and not self._is_gone(path) else self._to_write(given, False, False)

    def _link(self, call: Callable[..., Any], source: Any, target: Any, *args: Any, **kwargs: Any) -> None:
        if call.__name__ == "link" and self._is_old(
            self._whole(source)
        ):  # a write through it would reach both
            shutil.copyfile(self._to_read(source), self._to_create(target))
        else:
            call(source, self._to_create(target), *args, **kwargs)

    def _mkdir(self, call: Callable[..., Any], given: Any, *args: Any, **kwargs: Any) -> None:
        if not (os.path.isdir(path := self._whole(given)) and self._restore(path)):
            call(self._to_create(given), *args, **kwargs)

    def _listdir(self, call: Callable[..., Any], given: Any) -> list[Any]:
        names = call(self._to_read(given))
        if not _exists(f"{self._folder}/gone"):
            return names
        folder = self._whole(given, follow=True)
        return [name for name in names if not self._is_gone(os.path.join(folder, os.fsdecode(name)))]

    def _scandir(self, call: Callable[..., Any], given: Any) -> Any:
        if not _exists(f"{self._folder}/gone"):
            return call(given)
        names = set(self._listdir(_listdir, given))
        return _Entries(entry for entry in list(call(given)) if entry.name in names)

    def _remove(self, call: Callable[..., Any], given: Any, **kwargs: Any) -> None:
        if not self._is_old(path := self._whole(given)):
            return call(given)
        is_folder = os.path.isdir(self._to_read(given, follow=False)) and not os.path.islink(path)
        if is_folder != (call.__name__ == "rmdir") or (is_folder and self._listdir(_listdir, path)):
            code = (
                errno.ENOTDIR
                if not is_folder
                else errno.ENOTEMPTY
                if call.__name__ == "rmdir"
                else errno.EISDIR
            )
            raise OSError(code, os.strerror(code), given)
        self._forget(path)

    def _forget(self, path: str) -> None:
        with contextlib.suppress(OSError):
            os.remove(self._shadow(path))
        self._mark("gone", path)

    def _rename(self, call: Callable[..., Any], source: Any, target: Any, **kwargs: Any) -> None:
        source, target = self._whole(source), self._whole(target)
        old = self._is_old(source)
        if not old and not self._is_old(target):
            call(source, self._to_write(target, keep=False, follow=False))
        elif os.path.isdir(source) and not os.path.islink(source):
            if not os.path.isdir(target) or self._is_gone(target):
                self._mkdir(_mkdir, target)
            for name in self._listdir(_listdir, source):
                self._rename(call, os.path.join(source, name), os.path.join(target, name))
            self._remove(os.rmdir, source)
        else:
            content, place = self._to_read(source, follow=False), self._to_write(target, False, follow=False)
            with contextlib.suppress(FileNotFoundError):
                os.remove(place)
            shutil.copy2(content, place, follow_symlinks=False)
            self._remove(os.remove, source)

    def _saver(self, position: int, keyword: str) -> Callable[..., Any]:
        def around(save: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            path = args[position] if len(args) > position else kwargs.pop(keyword)
            if isinstance(path, str | os.PathLike):
                with open(path, "wb") as file:  # which decides where it really goes
                    path = file.name
            return save(*args[:position], path, *args[position + 1 :], **kwargs)

        return around

    def _loader(self, keyword: str) -> Callable[..., Any]:
        def around(load: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            path = args[0] if args else kwargs.pop(keyword)
            return load(
                self._to_read(path) if isinstance(path, str | os.PathLike) else path, *args[1:], **kwargs
            )

        return around


class _Entries:
    """What `os.scandir` returns, less the entries that the script has deleted."""

    def __init__(self, entries: Iterator[os.DirEntry[Any]]) -> None:
        self._entries = entries

    def __iter__(self) -> "_Entries":
        return self

    def __next__(self) -> os.DirEntry[Any]:
        return next(self._entries)

    __enter__ = __iter__

    def close(self, *exception: object) -> None:
        pass

    __exit__ = close


def new_files(folder: Path) -> list[str]:
    """What the command made while it trained, except caches. A folder stands for all that is in it."""
    caches = tuple(
        os.path.realpath(os.environ[name]) + "/" for name in _CACHE_VARIABLES if os.environ.get(name)
    )
    names = {os.fsdecode(note.read_bytes()) for note in (folder / "made").glob("*")}
    return sorted(
        name
        for name in names
        if name and _exists(name) and names.isdisjoint(map(str, Path(name).parents))
        if not (name + "/").startswith(caches) and not any(part in name + "/" for part in _CACHE_PARTS)
    )


def rewritten_files(folder: Path) -> list[str]:
    shadow = folder / "shadow"
    return sorted(f"/{path.relative_to(shadow)}" for path in shadow.rglob("*") if path.is_file())


def inherit_changes(earlier: Path, folder: Path) -> None:
    """Let the launch in `folder` see old files as the earlier one left them."""
    for name in ("shadow", "gone"):
        if (earlier / name).exists():  # copied, since the later launch may rewrite them in place
            shutil.copytree(earlier / name, folder / name, symlinks=True)


def remove_new_files(folder: Path) -> int:
    """Returns how many bytes the command wrote."""
    written = _size(folder / "shadow")
    for path in map(Path, new_files(folder)):
        written += _size(path)
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path, ignore_errors=True)
        else:
            path.unlink(missing_ok=True)
    return written


def _size(path: Path) -> int:
    return sum(file.lstat().st_size for file in (path, *path.rglob("*")) if file.is_file())
