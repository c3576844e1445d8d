"""Find what a command wrote, and put in place the new files that later runs need and gradsnap cannot have changed.

Those are downloads, bytecode, and data that was finished before gradsnap first changed the run. Nothing is replaced.
"""

import contextlib
import os
import re
import shutil
import stat
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from gradsnap.environment import cache_folder
from gradsnap.errors import InputError
from gradsnap.golden.atomic import staging
from gradsnap.sources.command.sandbox.layout import Layout, is_under
from gradsnap.sources.command.sandbox.locks import MADE_FOLDERS
from gradsnap.sources.command.sandbox.shadow import PLACEHOLDER, Shadow, link_target

# The Hub's files, in any cache_dir.
_HUB_REPOSITORY = re.compile(r"/(models|datasets)--[^/]+/(blobs|snapshots|refs|\.no_exist)/")
_RUN_RECORD = re.compile(
    r".*(config|args|params|settings|overrides|hydra)\w*\.(json|ya?ml|txt)|.*\.log|events\.out\..*"
)
_UNFINISHED = (".incomplete", ".partial", ".tmp")


@dataclass
class _File:
    place: str  # in the scratch folder
    status: os.stat_result
    is_new: bool  # and neither a changed file nor one in a folder that took an old one's name


class Changes:
    """All that the command did to files. Make it once the command has ended."""

    def __init__(self, layout: Layout, changed_at: Callable[[os.stat_result], int]) -> None:
        """`changed_at` says when gradsnap first changed the run, by the clock of a file's disk."""
        self._layout, self._shadow, self._changed_at = layout, Shadow(layout), changed_at
        self._files: dict[str, _File] = {}
        self._new_folders: dict[str, os.stat_result] = {}
        self._removed: list[str] = []
        made = Path(layout.stores[0], MADE_FOLDERS)
        self._made_for_locks = os.fsdecode(made.read_bytes()).split("\0") if made.exists() else []
        for store in layout.stores:
            for layer in Path(store).glob("layers/*"):
                self._walk(f"{layer}/upper", os.readlink(layer / "real"), True)
        if not link_target(self._shadow.tree):
            self._walk(self._shadow.tree, "/", True)

    def _walk(self, place: str, folder: str, is_visible: bool) -> None:
        """A folder `is_visible` unless it, or one above it, took an old folder's name."""
        old_names = self._old_names(place, folder) or set()
        entries = []
        with contextlib.suppress(OSError):
            entries = list(os.scandir(place))
        self._removed += [os.path.join(folder, name) for name in old_names - {"", *(e.name for e in entries)}]
        for entry in entries:
            path = os.path.join(folder, entry.name)
            if entry.is_symlink() and link_target(entry.path).startswith(PLACEHOLDER):
                continue
            status = entry.stat(follow_symlinks=False)
            if stat.S_ISCHR(status.st_mode):  # how an overlay notes a deletion
                self._removed.append(path)
            elif stat.S_ISDIR(status.st_mode):
                is_new = not os.path.lexists(path) or path in self._made_for_locks
                replaces = not is_new and self._old_names(entry.path, path) is None
                if is_new:
                    self._new_folders[path] = status
                if replaces:
                    self._removed.append(path)
                self._walk(entry.path, path, is_visible and not replaces)
            elif (entry.is_symlink() or entry.is_file()) and not _is_copy(entry.path, path):
                is_old = (
                    os.path.lexists(path) or entry.name in old_names or "origin" in _overlay_notes(entry.path)
                )
                self._files[path] = _File(entry.path, status, is_visible and not is_old)

    def _old_names(self, place: str, folder: str) -> set[str] | None:
        """Those that the shadow tree knows of. None if the folder does not continue a real one."""
        if is_under(place, self._shadow.tree):
            return self._shadow.old_names(folder)
        return None if _overlay_notes(place) & {"opaque", "redirect"} else set()

    def _is_late(self, status: os.stat_result) -> bool:
        return status.st_ctime_ns >= self._changed_at(status)

    def written_in_training(self) -> dict[str, int]:
        """Each file's size."""
        return {
            path: file.status.st_size
            for path, file in sorted(self._files.items())
            if self._is_late(file.status)
            and "/__pycache__/" not in path
            and not self._layout.is_temporary(path)
        }

    def keep(self, open_files: set[str]) -> None:
        """`open_files` were being written when the command was stopped."""
        unfinished = set(map(self._shadow.path_of, open_files))
        partial = tuple(f"{folder}/" for folder in self._new_folders if folder.endswith(_UNFINISHED))
        unfinished |= {path for path in self._files if path.endswith(_UNFINISHED) or path.startswith(partial)}
        late = unfinished | {path for path, file in self._files.items() if self._is_late(file.status)}
        # A new folder that was still being filled is a run's output, or half of a data set.
        in_use = {folder for folder, status in self._new_folders.items() if self._is_late(status)}
        in_use |= set(map(os.path.dirname, late)) & self._new_folders.keys()
        moved, downloads, kept = self._removed_files(), _download_folders(), set()
        for path, file in self._files.items():
            folder = os.path.dirname(path)
            if not file.is_new or path in unfinished or _identity(file.status) in moved:
                continue
            if path.endswith(".pyc"):
                wanted = os.path.dirname(folder) not in self._new_folders and (
                    "-packages/" in path or path not in late
                )
            elif _is_download(path, downloads):
                wanted = True
            else:
                wanted = path not in late and folder not in in_use
            if wanted and not self._layout.is_temporary(path):
                kept.add(path)
        kept -= {path for path in self._run_records(kept) if not _is_download(path, downloads)}
        kept -= self._repository_changes(kept)
        self._put_in_place([path for path in kept if self._leads_somewhere(path, kept)])

    def _run_records(self, paths: set[str]) -> set[str]:
        """The files of each new folder that holds only settings and logs. A script may refuse to use it again."""
        by_folder = defaultdict(set)
        for path in paths:
            outermost = path
            while os.path.dirname(outermost) in self._new_folders:
                outermost = os.path.dirname(outermost)
            if outermost != path or path.endswith(".log"):
                by_folder[outermost].add(path)
        records = set()
        for inner in by_folder.values():
            if all(_RUN_RECORD.fullmatch(os.path.basename(path)) for path in inner):
                records |= inner
        return records

    def _repository_changes(self, paths: set[str]) -> set[str]:
        """What git added to a repository that was there before. A new file in it can be a tag, or move a branch.

        So goes each new submodule or work tree, whose `.git` is a file that names a folder in that repository.
        """
        folders = set(filter(_is_in_old_repository, set(map(os.path.dirname, paths))))
        trees = []
        for path in (path for path in paths if os.path.basename(path) == ".git"):
            with contextlib.suppress(OSError):
                named = (
                    os.fsdecode(Path(self._files[path].place).read_bytes()).removeprefix("gitdir:").strip()
                )
                if _is_in_old_repository(os.path.join(os.path.dirname(path), named)):
                    trees.append(os.path.dirname(path) + "/")
        return {path for path in paths if os.path.dirname(path) in folders or path.startswith(tuple(trees))}

    def _removed_files(self) -> set[tuple[int, int]]:
        """A new file like one of these is an old one that was moved."""
        found = set()
        for removed in self._removed:
            inner = [] if os.path.islink(removed) else list(os.walk(removed))
            for path in (removed, *(f"{folder}/{name}" for folder, _, names in inner for name in names)):
                with contextlib.suppress(OSError):
                    found.add(_identity(os.lstat(path)))
        return found

    def _leads_somewhere(self, path: str, kept: set[str]) -> bool:
        """False for a link to what is not kept."""
        if not (target := link_target(self._files[path].place)):
            return True
        target = os.path.normpath(os.path.join(os.path.dirname(path), target))
        if is_under(target, self._layout.stores[0]):
            return False
        return target in kept or os.path.exists(target) or any(is_under(each, target) for each in kept)

    def _put_in_place(self, paths: list[str]) -> None:
        """Each new folder appears whole. Where the user's disk refuses, the next run makes the files again."""
        by_parent = defaultdict(list)
        for path in paths:
            parent = os.path.dirname(path)
            while not os.path.lexists(parent):
                parent = os.path.dirname(parent)
            by_parent[parent].append(path)
        for parent in filter(os.path.isdir, by_parent):
            with contextlib.suppress(InputError), staging(Path(parent)) as staged:
                for path in by_parent[parent]:
                    target = staged / os.path.relpath(path, parent)
                    target.parent.mkdir(parents=True, exist_ok=True)
                    shutil.move(self._files[path].place, target)
                for folder, status in self._new_folders.items():
                    if (
                        is_under(folder, parent)
                        and (made := staged / os.path.relpath(folder, parent)).is_dir()
                    ):
                        made.chmod(stat.S_IMODE(status.st_mode) | stat.S_IRWXU)
                        os.utime(made, ns=(status.st_atime_ns, status.st_mtime_ns))
                for entry in list(staged.iterdir()):
                    _add(entry, Path(parent, entry.name))


def _add(staged: Path, target: Path) -> None:
    """Unless another process has taken the name. A hard link checks that atomically, where one can be made."""
    try:
        os.link(staged, target, follow_symlinks=False)
    except OSError:
        if not os.path.lexists(target):
            staged.rename(target)


def _is_in_old_repository(folder: str) -> bool:
    """In git's own folder, which a bare repository does not call `.git`."""
    path = Path(os.path.normpath(folder))
    return any(
        os.path.isfile(f"{each}/HEAD") and os.path.isdir(f"{each}/objects") for each in (path, *path.parents)
    )


def _identity(status: os.stat_result) -> tuple[int, int]:
    return status.st_size, status.st_mtime_ns


def _is_copy(place: str, path: str) -> bool:
    if target := link_target(place):
        return target == link_target(path)
    try:
        return _identity(os.lstat(place)) == _identity(os.lstat(path))
    except OSError:
        return False


def _overlay_notes(place: str) -> set[str]:
    try:
        return {name.partition(".overlay.")[2] for name in os.listxattr(place, follow_symlinks=False)}
    except (OSError, AttributeError):
        return set()


def _is_download(path: str, folders: tuple[str, ...]) -> bool:
    return path.startswith(folders) or bool(_HUB_REPOSITORY.search(path))


def _download_folders() -> tuple[str, ...]:
    cache, variable = cache_folder().parent, os.environ.get
    hub = variable("HF_HUB_CACHE") or f"{variable('HF_HOME') or cache / 'huggingface'}/hub"
    torch_hub = f"{variable('TORCH_HOME') or cache / 'torch'}/hub"
    return tuple(os.path.realpath(os.path.expanduser(folder)) + "/" for folder in (hub, torch_hub))
