"""What the `snap` fixture gives a test. Imports no torch until a golden is opened."""

import hashlib
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest
from filelock import FileLock

import gradsnap
from gradsnap.errors import InputError
from gradsnap.hub.uri import is_uri
from gradsnap.reports.matrix import Reports
from gradsnap.reports.report import Report

if TYPE_CHECKING:
    from torch import nn

    from gradsnap.api.golden import Golden

Name = str | os.PathLike[str]
# Of `gradsnap.record`'s arguments, those that are needed again to use the golden.
_GIVEN_EACH_TIME = ("case", "trust_remote_code")


@dataclass
class Snap:
    """A golden's name is a folder under the `snap_goldens` setting, an absolute path or an `hf://` URI."""

    _folder: Path
    _locks: Path | None  # shared by the session's workers; None without --snap-record
    _matrix: dict[str, Any]
    _properties: list[tuple[str, object]]
    _opened: "dict[str, tuple[Golden, dict[str, Any]]]" = field(default_factory=dict)
    _verified: bool = False

    def golden(self, name: Name, **recipe: Any) -> "Golden":
        """Open a golden. `recipe` is `gradsnap.record`'s arguments, with which `--snap-record` writes it."""
        __tracebackhide__ = True
        source = self._source(name)
        if recipe or source not in self._opened:
            if recipe and self._locks is not None:
                _record_once(source, recipe, self._locks, self._properties)
            _require(source)
            code = {key: recipe[key] for key in _GIVEN_EACH_TIME if key in recipe}
            self._opened[source] = (gradsnap.load(source, **code), code)
        return self._opened[source][0]

    def check(self, golden: Name, model: "nn.Module", **arguments: Any) -> Report:
        """`Golden.check`, and the test fails unless it passes."""
        __tracebackhide__ = True
        opened = golden if isinstance(golden, gradsnap.Golden) else self.golden(golden)
        report = opened.check(model, **arguments)
        report.raise_for_failure()
        return report

    def verify(self, golden: Name, **options: Any) -> Reports:
        """`gradsnap.verify` at this test's point of the matrix, and the test fails unless it passes."""
        __tracebackhide__ = True
        if twice := sorted(options.keys() & self._matrix.keys()):
            raise InputError(f"'{twice[0]}' is given both to snap_matrix and to snap.verify. Drop one.")
        source = self._source(golden)
        _require(source)
        code = self._opened[source][1] if source in self._opened else {}
        self._verified = True
        reports = gradsnap.verify(source, **code | self._matrix | options)
        self._properties += [("snap_left_out", entry) for entry in reports.left_out]
        if not reports.hunts and all(report.verdict == "skip" for report in reports):  # with allow_skip=True
            pytest.skip(reports[0].reason or "")
        reports.raise_for_failure()
        return reports

    def _source(self, name: Name) -> str:
        text = os.fspath(name)
        is_golden = not isinstance(name, str | Path)  # which has found its folder already
        return text if is_golden or is_uri(text) else str(self._folder / text)


def _require(source: str) -> None:
    __tracebackhide__ = True
    if not is_uri(source) and not Path(source).exists():
        pytest.fail(
            f"There is no golden at {source}. Record it with `snap record`, or give snap.golden a "
            "model= or case= and run pytest --snap-record.",
            pytrace=False,
        )


def _record_once(
    source: str, recipe: dict[str, Any], locks: Path, properties: list[tuple[str, object]]
) -> None:
    """So that no xdist worker replaces a golden that another is reading."""
    done = locks / f"snap-{hashlib.sha256(source.encode()).hexdigest()[:16]}"
    with FileLock(f"{done}.lock"):
        if not done.exists():
            gradsnap.record(source, force=True, **recipe)
            done.touch()
            properties.append(("snap_recorded", source))
