"""Turn parsed JSON or TOML into typed dataclasses, or say exactly which field is wrong."""

import dataclasses
import functools
import types
import typing
from pathlib import Path
from typing import Any, TypeVar

from gradsnap.errors import InputError, suggest

T = TypeVar("T")

_TYPE_NAMES = {str: "text", int: "a whole number", float: "a number", bool: "true or false"}
_type_hints = functools.cache(typing.get_type_hints)


class SchemaError(ValueError):
    pass


def read_limited(path: Path, most_bytes: int) -> bytes:
    with path.open("rb") as file:
        data = file.read(most_bytes + 1)
    if len(data) > most_bytes:
        raise SchemaError(f"it is larger than the limit of {most_bytes // 2**20} MiB.")
    return data


def check_version(path: Path, fields: Any, kind: str, newest: int) -> None:
    version = fields.get(f"{kind}_version") if isinstance(fields, dict) else None
    if type(version) is not int or version < 1:
        raise SchemaError(f"it has no valid {kind}_version.")
    if version > newest:
        raise InputError(
            f"{path} has {kind} version {version}, and this gradsnap reads up to version {newest}. Upgrade gradsnap."
        )


def decode(kind: type[T], value: Any, path: str = "") -> T:
    return _decode(kind, value, path)


def _decode(kind: Any, value: Any, path: str) -> Any:
    if kind is Any or type(value) is kind:
        return value
    if kind in _TYPE_NAMES:
        _expect(kind is float and type(value) is int, path, _TYPE_NAMES[kind])
        return value
    origin, arguments = _parts_of(kind)
    if origin is types.UnionType:
        return None if value is None else _decode(arguments[0], value, path)
    if origin is list:
        _expect(isinstance(value, list), path, "a list")
        if set(map(type, value)) == {arguments[0]}:  # plain values, of which there may be millions
            return value
        return [_decode(arguments[0], item, f"{path}[{index}]") for index, item in enumerate(value)]
    _expect(isinstance(value, dict), path, "a table")
    prefix = f"{path}." if path else ""
    if origin is dict:
        return {name: _decode(arguments[1], item, prefix + name) for name, item in value.items()}
    hints = _type_hints(kind)
    for name in value:
        if name not in hints:
            raise SchemaError(f"unknown key '{prefix}{name}'.{suggest(name, hints)}")
    for name in _required_fields(kind):
        if name not in value:
            raise SchemaError(f"the key '{prefix}{name}' is missing.")
    return kind(**{name: _decode(hints[name], item, prefix + name) for name, item in value.items()})


@functools.cache
def _parts_of(kind: Any) -> tuple[Any, tuple[Any, ...]]:
    return typing.get_origin(kind), typing.get_args(kind)


@functools.cache
def _required_fields(kind: Any) -> list[str]:
    return [f.name for f in dataclasses.fields(kind) if f.default is f.default_factory is dataclasses.MISSING]


def _expect(condition: bool, path: str, expected: str) -> None:
    if not condition:
        raise SchemaError(f"'{path or 'the top level'}' must be {expected}.")
