"""snap.toml: the goldens and matrices that a bare `snap verify` runs. Imports no torch."""

import dataclasses
import json
import math
import os
import re
import tomllib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gradsnap.api.expectations import ExpectedFailure, check_conditions
from gradsnap.api.settings import Matrix
from gradsnap.errors import InputError, suggest
from gradsnap.golden.manifest import MANIFEST_NAME
from gradsnap.golden.schema import SchemaError, decode, read_limited
from gradsnap.hub.uri import is_uri
from gradsnap.hunt.variations import names_in, read_values
from gradsnap.judge.rules import Override, Rule
from gradsnap.sources.builtin.matrix import AXES, check_options, flag, split_list
from gradsnap.sources.command.command import Command

DEFAULT_PATH = Path("snap.toml")
_MAX_BYTES = 2**20
# tomllib takes quadratic time in the parts of a dotted key.
_DEEP_KEY = re.compile(r"""(?:\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+){32}""")
_NAMES = list[str]  # in the file, a lone name needs no brackets
_RULE_TYPES = {"rtol": float, "atol": float, "exact": bool, "strict": bool}
_SWITCH_TYPES = {
    "device": str,
    "compile": bool,
    "checkpointing": bool,
    "async_save": bool,
    "dropout": bool,
    "block_by_block": bool,
}
_SETTING_TYPES = _SWITCH_TYPES | {
    "case": str,
    "optimizer": str,
    "pack_tokens": int,
    "pack_multiple": int,
    "feed": bool,
    "mapping": str,
    "vary": Any,
    "every": bool,
}
_AXIS_TYPES = dict.fromkeys(AXES, Any)
_TABLES: dict[str, dict[str, Any]] = {
    "matrix": {
        "goldens": _NAMES, "command": Any, "resume": Any, "reference": Any,
        **_AXIS_TYPES, **_SETTING_TYPES, **_RULE_TYPES,
    },
    "xfail": {
        "reason": str, "golden": _NAMES, "gpu_architecture": str, "package": _NAMES, "vary": Any, "cause": _NAMES,
        **_AXIS_TYPES, **_SWITCH_TYPES,
    },
    "tolerance": {"tensor": str, "factor": float, "reason": str, "golden": _NAMES},
}  # fmt: skip
# These describe the machine, or whom its owner trusts, and so are given each time.
_FLAGS_ONLY = ("trust_remote_code", "require_gpus", "allow_skip", "timeout")


@dataclass
class Config:
    version: int = 1
    goldens: dict[str, str] = field(default_factory=dict)
    matrix: list[dict[str, Any]] = field(default_factory=list)
    xfail: list[dict[str, Any]] = field(default_factory=list)
    tolerance: list[dict[str, Any]] = field(default_factory=list)


@dataclass
class Project:
    path: Path | None
    config: Config

    def matrices(self, goldens: tuple[str, ...], options: dict[str, Any], rule: Rule) -> list[Matrix]:
        """Named goldens run the command line's matrix. With none, its options replace the config's."""
        if goldens:
            return [self._matrix(self._source(name, from_file=False), options, rule) for name in goldens]
        if not self.config.matrix and not self.config.goldens:
            lacking = f"{self.path} has no [goldens] or [[matrix]]"
            where = lacking if self.path else f"there is no {DEFAULT_PATH} here"
            raise InputError(f"No golden was named, and {where}. Name one: snap verify GOLDEN.")
        every = list(self.config.goldens)
        pairs = [
            (s, entry) for entry in self.config.matrix for s in self._sources(entry.get("goldens", every))
        ]
        # A golden that every matrix leaves out must not go unchecked behind an exit code of 0.
        pairs += [(source, {}) for source in self._sources(every) if source not in dict(pairs)]
        found: list[Matrix] = []
        for source, entry in pairs:
            merged = _merge_options(self._options(entry), options)
            matrix = self._matrix(source, merged, _merge_rule(entry, rule))
            if matrix not in found:  # options from the command line can make two entries the same
                found.append(matrix)
        return found

    def references(self, source: str) -> list[Command]:
        """The trusted commands that matrices give for recording this golden again."""
        found, folder = [], self._rebase(".")
        for entry in (entry for entry in self.config.matrix if "reference" in entry):
            meant = map(os.path.realpath, self._sources(entry.get("goldens", list(self.config.goldens))))
            if os.path.realpath(source) in meant:
                found.append(Command(entry["reference"], None if folder == "." else folder))
        return found

    def _matrix(self, source: str, options: dict[str, Any], rule: Rule) -> Matrix:
        def concerns(entry: dict[str, Any]) -> bool:
            meant = map(os.path.realpath, self._sources(entry.get("golden", [])))
            return "golden" not in entry or os.path.realpath(source) in meant

        overrides = tuple(
            Override(entry["tensor"], entry["factor"], entry["reason"])
            for entry in filter(concerns, self.config.tolerance)
        )
        expected = [self._expected(entry) for entry in filter(concerns, self.config.xfail)]
        flags = ["--config", str(self.path)] if self.path not in (None, DEFAULT_PATH) else []
        return Matrix(source, options, dataclasses.replace(rule, overrides=overrides), expected, flags)

    def _options(self, entry: dict[str, Any]) -> dict[str, Any]:
        options = {name: entry[name] for name in _SETTING_TYPES if name in entry}
        options |= {
            name: self._rebase_code(entry[name]) for name in ("case", "mapping", "optimizer") if name in entry
        }
        for which in filter(entry.__contains__, ("command", "resume")):
            folder = self._rebase(".")
            options[which] = Command(entry[which], None if folder == "." else folder)
        for name in (name for name in AXES if name in entry):
            options[name] = [
                "+".join(map(self._rebase_code, value.split("+")))
                if name.endswith("strategy")
                else self._rebase_code(value)
                for value in split_list(name, entry[name])
            ]
        return options

    def _expected(self, entry: dict[str, Any]) -> ExpectedFailure:
        runs = {name: _as_list(value) for name, value in self._options(entry).items() if name != "vary"}
        conditions = entry.get("gpu_architecture"), entry.get("package", []), entry.get("vary", {})
        return ExpectedFailure(entry["reason"], runs, *conditions, entry.get("cause", []))

    def _sources(self, names: list[str]) -> list[str]:
        return [self._source(name, from_file=True) for name in names]

    def _source(self, name: str, from_file: bool) -> str:
        # A name wins over a folder that shares it, unless that folder is a golden too.
        if name in self.config.goldens and (from_file or not Path(name, MANIFEST_NAME).exists()):
            name, from_file = self.config.goldens[name], True
        return self._rebase(name) if from_file and not is_uri(name) else name

    def _rebase(self, path: str) -> str:
        """Paths in the file start from its own folder."""
        return os.path.normpath((self.path or DEFAULT_PATH).parent / os.path.expanduser(path))

    def _rebase_code(self, value: Any) -> Any:
        return self._rebase(value) if ".py:" in str(value) else value


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _merge_options(own: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """A flag replaces the entry's key. But --vary replaces only its names, and a new command has none of the old's."""
    if "command" in given:
        return {name: value for name, value in own.items() if name not in ("vary", "every")} | given
    if "vary" in own and "vary" in given:
        return own | given | {"vary": own["vary"] | given["vary"]}
    return own | given


def _merge_rule(entry: dict[str, Any], given: Rule) -> Rule:
    """A rule on the command line replaces the entry's whole. Either can ask for strictness."""
    own = Rule(**{name: entry[name] for name in _RULE_TYPES if name in entry})
    return dataclasses.replace(own if given.name == "measured" else given, strict=own.strict or given.strict)


def read_config(path: Path | None) -> Project:
    if path is None and not os.path.lexists(DEFAULT_PATH):
        return Project(None, Config())
    path = path or DEFAULT_PATH
    try:
        fields = _read_toml(path)
        if type(version := fields.get("version")) is int and version > 1:
            raise InputError(f"{path} has version {version}, and this gradsnap reads 1. Upgrade gradsnap.")
        return Project(path, _validate(fields, path.parent))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except SchemaError as error:
        raise InputError(f"In {path}: {error} Correct the file.") from None


def _read_toml(path: Path) -> dict[str, Any]:
    data = read_limited(path, _MAX_BYTES)
    try:
        if _DEEP_KEY.search(text := data.decode(json.detect_encoding(data))):
            raise ValueError("a key has more than the limit of 32 parts")
        return tomllib.loads(text)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise SchemaError(f"line {line} is not UTF-8 text. Save it as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        raise SchemaError(f"it is not TOML: {error}.") from None


def _validate(fields: dict[str, Any], folder: Path) -> Config:
    for table in _TABLES:
        if isinstance(fields.get(table), dict):
            raise SchemaError(f"[{table}] needs double brackets, as in [[{table}]].")
    _refuse_flags(fields)
    config = decode(Config, fields)
    if config.version != 1:
        raise SchemaError("'version' must be 1.")
    for table in _TABLES:
        for number, entry in enumerate(getattr(config, table), 1):
            try:
                _check_keys(entry, _TABLES[table])
                _check_goldens(entry, config, folder)
                _check_values(table, entry, config)
            except (SchemaError, InputError) as error:
                raise SchemaError(f"[[{table}]] number {number}: {error}") from None
    return config


def _refuse_flags(entry: dict[str, Any]) -> None:
    for name in entry:
        if name.replace("-", "_") in _FLAGS_ONLY:
            raise SchemaError(f"'{name}' cannot be set here. Give {flag(name)} on the command line.")


def _check_keys(entry: dict[str, Any], kinds: dict[str, Any]) -> None:
    """Also turns a lone name into a list."""
    _refuse_flags(entry)
    for name, value in entry.items():
        if name not in kinds:
            raise SchemaError(f"unknown key '{name}'.{suggest(name, kinds)}")
        # An empty condition would otherwise match every run.
        if value == [] or (isinstance(value, str) and not value.strip()):
            raise SchemaError(f"'{name}' is empty.")
        entry[name] = decode(kinds[name], _as_list(value) if kinds[name] is _NAMES else value, name)
    if "vary" in entry:
        entry["vary"] = read_values(entry["vary"])
    check_options(entry)


def _check_goldens(entry: dict[str, Any], config: Config, folder: Path) -> None:
    for name in entry.get("goldens", entry.get("golden", [])):
        # A path may be fetched or recorded later. A bare word that is nowhere is a misspelt name.
        if name not in config.goldens and "/" not in name and not os.path.isdir(folder / name):
            raise SchemaError(f"'{name}' is not in [goldens], nor a folder.{suggest(name, config.goldens)}")


def _check_values(table: str, entry: dict[str, Any], config: Config) -> None:
    for name in {"xfail": ["reason"], "tolerance": ["tensor", "factor", "reason"]}.get(table, []):
        if name not in entry:
            raise SchemaError(f"the key '{name}' is missing.")
    if table == "matrix":
        _merge_rule(entry, Rule())
        for name in ("command", "resume", "reference"):
            if not isinstance(words := entry.get(name, ""), str):
                decode(_NAMES, words, name)
        if "reference" in entry and set(names_in(Command(entry["reference"]))) & set(entry.get("vary", ())):
            raise SchemaError("a golden has one 'reference', so that cannot vary. Give each its own matrix.")
        if not entry.get("goldens", config.goldens):
            raise SchemaError("it has no goldens. Name some there, or in [goldens].")
    elif table == "xfail":
        if entry.keys() <= {"reason", "cause"}:
            raise SchemaError(
                "it would forgive every run. Add a key such as golden, backend, vary or package."
            )
        check_conditions(entry.get("gpu_architecture"), entry.get("package", []))
    elif not 0 < entry["factor"] < math.inf:
        raise SchemaError("'factor' must be finite and above 0.")
