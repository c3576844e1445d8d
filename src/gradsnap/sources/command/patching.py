"""Wrap a library's functions once the script imports it, where the library offers no hook."""

import contextlib
import functools
import importlib.util
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from importlib.machinery import ModuleSpec
from typing import Any


def wrap(owner: Any, name: str, around: Callable[..., Any]) -> None:
    """From now on, `owner.name(...)` is `around(original, ...)`."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs)

    vars(wrapper)["__prepare_scriptable__"] = lambda: original  # TorchScript cannot compile the wrapper
    setattr(owner, name, wrapper)


@contextlib.contextmanager
def unwrapped(owner: Any, name: str, original: Any) -> Iterator[None]:
    ours = getattr(owner, name)
    setattr(owner, name, original)
    try:
        yield
    finally:
        setattr(owner, name, ours)


def enter_on_every_thread(mode: AbstractContextManager[Any]) -> None:
    """On this one and on all that start later, for good. torch keeps its modes for each thread."""

    def run(run_thread: Callable[[], None]) -> None:
        with mode:
            run_thread()

    def start(start_thread: Callable[[threading.Thread], None], thread: threading.Thread) -> None:
        wrap(thread, "run", run)
        start_thread(thread)

    mode.__enter__()
    wrap(threading.Thread, "start", start)


class _AfterImport:
    def __init__(self, name: str, then: Callable[[Any], None]) -> None:
        self._name, self._then, self._searching = name, then, False

    def find_spec(self, name: str, *ignored: object) -> ModuleSpec | None:
        if name != self._name or self._searching:
            return None
        self._searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec is not None and spec.loader is not None:
            wrap(spec.loader, "exec_module", self._execute)
        return spec

    def _execute(self, execute: Callable[[Any], None], module: Any) -> None:
        execute(module)
        if module.__name__ == self._name and self in sys.meta_path:
            sys.meta_path.remove(self)
            self._then(module)


def after_import(name: str, then: Callable[[Any], None]) -> None:
    if sys.modules.get(name) is not None:
        then(sys.modules[name])
    else:
        sys.meta_path.insert(0, _AfterImport(name, then))
