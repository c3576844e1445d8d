"""Load code by name: `FILE.py:NAME`, `package.module:NAME`, or an installed entry point."""

import hashlib
import importlib
import importlib.util
import os
import sys
import traceback
from importlib import metadata
from pathlib import Path
from types import ModuleType
from typing import Any

from gradsnap.errors import InputError, suggest


def is_reference(text: str) -> bool:
    return text.rpartition(":")[2].isidentifier() and ":" in text


def entry_point_names(group: str) -> list[str]:
    return sorted(metadata.entry_points(group=f"gradsnap.{group}").names)


def load_plugin(group: str, text: str) -> Any:
    if not is_reference(text):
        for entry_point in metadata.entry_points(group=f"gradsnap.{group}", name=text):
            return entry_point.load()
        raise InputError(f"'{text}' names no code. Write FILE.py:NAME or package.module:NAME.")
    location, _, name = text.rpartition(":")
    try:
        module = _import_file(Path(location)) if location.endswith(".py") else _import_module(location)
    except InputError:
        raise
    except Exception as error:
        frames = [f for f in traceback.extract_tb(error.__traceback__)[1:] if not f.filename.startswith("<")]
        where = f" at {frames[-1].filename}, line {frames[-1].lineno}" if frames else ""
        raise InputError(f"Importing {location} failed{where}: {error!r}. Fix it and try again.") from None
    if not hasattr(module, name):
        public = [attribute for attribute in vars(module) if not attribute.startswith("_")]
        raise InputError(f"{location} defines no '{name}'.{suggest(name, public)} Check the name.")
    return getattr(module, name)


def _import_module(name: str) -> ModuleType:
    # As `python -m` does, so that `snap` and `python -m gradsnap` find the same modules.
    if os.getcwd() not in sys.path and not name.startswith("gradsnap."):
        sys.path.append(os.getcwd())
    if importlib.util.find_spec(name.partition(".")[0]) is None:
        raise InputError(f"There is no module '{name}'. Install it, or name a file as FILE.py:NAME.")
    return importlib.import_module(name)


def _import_file(path: Path) -> ModuleType:
    if not path.is_file():
        raise InputError(f"There is no file {path}. Give its path from the current folder.")
    path = path.resolve()
    name = f"gradsnap_plugin_{hashlib.sha256(bytes(path) + path.read_bytes()).hexdigest()[:12]}"
    if name not in sys.modules:
        if str(path.parent) not in sys.path:
            sys.path.append(str(path.parent))  # for the file's own neighbours
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec is not None and spec.loader is not None
        sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]
