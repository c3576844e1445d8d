"""snap.toml: the goldens and matrices that a bare `snap verify` runs. Imports no torch."""

import dataclasses
import math
import os
import tomllib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from packaging.requirements import InvalidRequirement, Requirement

from gradsnap.api.verifying import Matrix
from gradsnap.errors import InputError, suggest
from gradsnap.expectations import ExpectedFailure
from gradsnap.matrix import AXES, check_options, split_list
from gradsnap.rules import Override, Rule
from gradsnap.schema import SchemaError, decode

DEFAULT_PATH = Path("snap.toml")
_MAX_BYTES = 2**20
_RULE_TYPES = {"rtol": float, "atol": float, "exact": bool, "strict": bool}
# Not trust_remote_code: that is given on the command line, each time.
_SETTING_TYPES = {
    "device": str,
    "case": str,
    "compile": bool,
    "checkpointing": bool,
    "pack_tokens": int,
    "pack_multiple": int,
}


@dataclass
class _Tolerance:
    tensor: str
    factor: float
    reason: str
    golden: str | None = None


@dataclass
class Config:
    version: int = 1
    goldens: dict[str, str] = field(default_factory=dict)
    matrix: list[dict[str, Any]] = field(default_factory=list)
    xfail: list[dict[str, Any]] = field(default_factory=list)
    tolerance: list[_Tolerance] = field(default_factory=list)


@dataclass
class Project:
    path: Path | None
    config: Config

    def matrices(self, goldens: tuple[str, ...], options: dict[str, Any], rule: Rule) -> list[Matrix]:
        """Named goldens run the command line's matrix. With none, its options replace the config's."""
        if goldens:
            return [self._matrix(self._source(name, from_file=False), options, rule) for name in goldens]
        if not self.config.matrix and not self.config.goldens:
            where = (
                f"{self.path} has no [goldens] or [[matrix]]"
                if self.path
                else f"there is no {DEFAULT_PATH} here"
            )
            raise InputError(f"No golden was named, and {where}. Name one: snap verify GOLDEN.")
        found = []
        for entry in self.config.matrix or [{}]:
            given = {
                name: value for name, value in vars(rule).items() if value is not None and value is not False
            }
            merged = Rule(**{name: entry[name] for name in _RULE_TYPES if name in entry} | given)
            own = {
                name: self._rebase_code(value)
                for name, value in entry.items()
                if name in (*AXES, *_SETTING_TYPES)
            }
            for name in _as_list(entry.get("goldens", list(self.config.goldens))):
                found.append(self._matrix(self._source(name, from_file=True), own | options, merged))
        return found

    def _matrix(self, source: str, options: dict[str, Any], rule: Rule) -> Matrix:
        def concerns(names: Any) -> bool:
            meant = [self._source(name, from_file=True) for name in _as_list(names or [])]
            return not meant or os.path.realpath(source) in map(os.path.realpath, meant)

        overrides = tuple(
            Override(t.tensor, t.factor, t.reason) for t in self.config.tolerance if concerns(t.golden)
        )
        expected = [self._expected(entry) for entry in self.config.xfail if concerns(entry.get("golden"))]
        flags = ["--config", str(self.path)] if self.path not in (None, DEFAULT_PATH) else []
        return Matrix(source, options, dataclasses.replace(rule, overrides=overrides), expected, flags)

    def _expected(self, entry: dict[str, Any]) -> ExpectedFailure:
        runs = {
            name: split_list(name, self._rebase_code(value)) for name, value in entry.items() if name in AXES
        }
        runs |= {name: [entry[name]] for name in ("device", "compile", "checkpointing") if name in entry}
        return ExpectedFailure(
            entry["reason"], runs, entry.get("gpu_architecture"), _as_list(entry.get("package", []))
        )

    def _source(self, name: str, from_file: bool) -> str:
        if name in self.config.goldens and (from_file or not Path(name).exists()):
            name, from_file = self.config.goldens[name], True
        return self._rebase(name) if from_file and not name.startswith("hf://") else name

    def _rebase(self, path: str) -> str:
        """Paths in the file start from its own folder."""
        return os.path.normpath((self.path or DEFAULT_PATH).parent / path)

    def _rebase_code(self, value: Any) -> Any:
        if isinstance(value, list):
            return list(map(self._rebase_code, value))
        if not isinstance(value, str) or ".py:" not in value:
            return value
        items = (item.strip().split("+") for item in value.split(","))
        return ",".join(
            "+".join(self._rebase(part) if ".py:" in part else part for part in item) for item in items
        )


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def read_config(path: Path | None) -> Project:
    if path is None and not DEFAULT_PATH.exists():
        return Project(None, Config())
    path = path or DEFAULT_PATH
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_BYTES + 1)
        if len(data) > _MAX_BYTES:
            raise SchemaError("it is larger than the limit of 1 MiB.")
        fields = tomllib.loads(
            data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
        )
        if fields.get("version", 1) != 1:
            raise SchemaError(
                f"its version is {fields['version']}, and this gradsnap reads version 1. Upgrade gradsnap."
            )
        config = decode(Config, fields)
        _validate(config)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except (ValueError, RecursionError, InputError) as error:
        raise InputError(
            f"In {path}: {str(error).rstrip('.')}. Correct the file.".replace("?.", "?")
        ) from None
    return Project(path, config)


def _validate(config: Config) -> None:
    matrix_keys = {"goldens": list[str], **_SETTING_TYPES, **_RULE_TYPES}
    xfail_keys = {"reason": str, "golden": list[str], "gpu_architecture": str, "package": list[str]}
    xfail_keys |= {name: _SETTING_TYPES[name] for name in ("device", "compile", "checkpointing")}
    for table, entries, keys in (("matrix", config.matrix, matrix_keys), ("xfail", config.xfail, xfail_keys)):
        for entry in entries:
            for name, value in entry.items():
                if name not in keys and name not in AXES:
                    raise SchemaError(f"unknown key '{name}' in [[{table}]].{suggest(name, [*keys, *AXES])}")
                if name in keys:
                    _check_type(
                        table, name, keys[name], _as_list(value) if keys[name] == list[str] else value
                    )
            check_options(entry)
    for entry in config.matrix:
        if not entry.get("goldens", config.goldens):
            raise SchemaError("a [[matrix]] has no goldens. Name some there, or in [goldens].")
    for entry in config.xfail:
        if not entry.get("reason", "").strip():
            raise SchemaError("an [[xfail]] has no reason. Say why it fails.")
        for requirement in _as_list(entry.get("package", [])):
            try:
                Requirement(requirement)
            except InvalidRequirement:
                raise SchemaError(f"'{requirement}' is not a requirement such as 'torch<2.14'.") from None
    for tolerance in config.tolerance:
        if not tolerance.reason.strip() or not 0 < tolerance.factor < math.inf:
            raise SchemaError(
                f"the [[tolerance]] for '{tolerance.tensor}' needs a reason, and a factor above 0."
            )


def _check_type(table: str, name: str, kind: Any, value: Any) -> None:
    try:
        decode(kind, value)
    except SchemaError as error:
        raise SchemaError(f"'{name}' in [[{table}]] must be{str(error).partition('must be')[2]}") from None
