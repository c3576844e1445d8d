"""Read manifest.json: the checks that it must pass before anything trusts it, and older versions' migration."""

import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from gradsnap.errors import DamagedGolden, InputError
from gradsnap.golden.keys import RESULT_KINDS, SKETCHED_KINDS, key_of, parse_key
from gradsnap.golden.later_steps import unpacked
from gradsnap.golden.manifest import (
    ELEMENT_BYTES,
    FORMAT_VERSION,
    MANIFEST_NAME,
    SHARD_NAME,
    Manifest,
    TensorEntry,
    digest_of,
    refuse_lfs_pointer,
)
from gradsnap.golden.schema import SchemaError, check_version, decode, read_limited
from gradsnap.golden.unexercised import unexercised_parameters

MAX_MANIFEST_BYTES = 128 * 2**20
MAX_NESTING = 32
MAX_TENSORS = 500_000
MAX_DIMENSIONS = 64
# Parsed, an empty list or table takes thirty times the bytes that it has in the file.
MAX_CONTAINERS = 10 * MAX_TENSORS
MAX_VALUES = 20 * MAX_TENSORS


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST_NAME
    if folder.is_file():
        raise InputError(f"{folder} is a file, and a golden is a folder. Name the one with {MANIFEST_NAME}.")
    if not folder.is_dir():
        raise InputError(f"There is no golden folder at {folder}. Check the path, or run `snap record`.")
    if not path.is_file():
        raise DamagedGolden.because(f"{path} is missing, so {folder} is not a golden.")
    try:
        return _migrated(*_parse(path, read_limited(path, MAX_MANIFEST_BYTES)))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check its permissions.") from None
    except (ValueError, OverflowError) as error:  # SchemaError, or a number too long for Python
        cause = str(error).rstrip(".")
        cause += "" if cause.endswith("?") else "."
        raise DamagedGolden.because(f"{path} is not a valid manifest: {cause}") from None


def _parse(path: Path, data: bytes) -> tuple[Manifest, int]:
    """Also returns its format version."""
    refuse_lfs_pointer(path, data)
    if data.count(b"[") + data.count(b"{") > MAX_CONTAINERS:
        raise SchemaError(f"it holds more than the limit of {MAX_CONTAINERS:,} lists and tables.")
    if data.count(b",") > MAX_VALUES:
        raise SchemaError(f"it holds more than the limit of {MAX_VALUES:,} values.")
    try:
        fields = json.loads(data)
        too_deep = _nests_too_deep(fields)
    except RecursionError:
        too_deep = True
    except ValueError as error:
        raise SchemaError(f"it is not JSON ({error}).") from None
    if too_deep:
        raise SchemaError(f"it nests deeper than the limit of {MAX_NESTING} levels.")
    check_version(path, fields, "format", FORMAT_VERSION)
    written, fields = fields, unpacked(fields, MAX_TENSORS)
    if isinstance(fields.get("tensors"), dict) and len(fields["tensors"]) > MAX_TENSORS:
        raise SchemaError(f"it lists more than the limit of {MAX_TENSORS:,} tensors.")
    if any(isinstance(table, dict) and len(table) > MAX_TENSORS for table in (fields, *fields.values())):
        raise SchemaError(f"a table has more than the limit of {MAX_TENSORS:,} entries.")
    manifest = decode(Manifest, {name: value for name, value in fields.items() if name != "format_version"})
    for name in (
        *manifest.files,
        *(e.link.file if e.link else e.file for e in manifest.tensors.values() if e.link or not e.seeded),
    ):
        if not SHARD_NAME.fullmatch(name):
            raise SchemaError(f"the path {name!r} is not a .safetensors file inside the golden's folder.")
    if manifest.digest != digest_of(written):
        raise SchemaError("it was edited after recording, for its digest no longer matches.")
    _check_consistency(manifest)
    return manifest, fields["format_version"]


def _migrated(manifest: Manifest, version: int) -> Manifest:
    """Each version only adds fields, and an older golden takes their defaults. Its files are not changed."""
    if version == 1:  # it lists nothing as unexercised, though its tensors show the idle parameters
        manifest.unexercised = unexercised_parameters(manifest)
    if version < 3:  # only a warning says so
        manifest.lacks_noise = any(
            warning.startswith("The step cannot run in") for warning in manifest.warnings
        )
    if version == 2 and manifest.command is not None:  # it marks only the buffers that change
        for buffer in manifest.buffers.values():
            buffer.changes = bool(buffer.changes)
    return manifest


def _nests_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_NESTING + 1):
        containers = [item for item in level if isinstance(item, dict | list)]
        level = [child for c in containers for child in (c.values() if isinstance(c, dict) else c)]
    return bool(containers)


def _check_consistency(manifest: Manifest) -> None:
    sketched_kinds = SKETCHED_KINDS if manifest.command is None else (*SKETCHED_KINDS, "weight")
    for key, entry in manifest.tensors.items():
        if entry.bands is not None and not (
            (manifest.sketched or entry.coarse)
            and parse_key(key).kind in sketched_kinds
            and entry.dtype in ("float32", "float64")
            and len(entry.bands) == len(entry.shape) > 0
            and all(0 < width <= 2 * size for width, size in zip(entry.bands, entry.shape, strict=True))
        ):
            raise SchemaError(f"the bands of tensor '{key}' do not fit it.")
        file = manifest.files.get(entry.file)
        if (
            not {entry.dtype, entry.given_as or entry.dtype} <= ELEMENT_BYTES.keys()
            or len(entry.shape) > MAX_DIMENSIONS
            or not all(0 <= size < 2**63 for size in entry.shape)
            or entry.chunk_rows < 1
            or len(entry.checksums) != -(-entry.rows // entry.chunk_rows)
            or not (
                _can_be_derived(key, entry)
                if entry.is_derived
                else file and file.header_bytes <= entry.offset <= file.size - entry.rows * entry.row_bytes
            )
        ):
            raise SchemaError(f"the entry of tensor '{key}' does not fit its file.")
        if parse_key(key).kind in RESULT_KINDS and (entry.norm is None or entry.noise_at is None):
            raise SchemaError(f"the result '{key}' has no norm or noise.")
    if not manifest.steps:
        raise SchemaError("its task has no steps.")
    if any(len(entry.pooled_scale) != manifest.steps for entry in manifest.noise.values()):
        raise SchemaError("its noise does not cover every step.")
    for name, parameter in manifest.parameters.items():
        if parameter.gradient not in ("recorded", "none", "frozen"):
            raise SchemaError(f"the parameter '{name}' has an unknown kind of gradient.")
    for key in _needed_keys(manifest):
        if key not in manifest.tensors:
            raise SchemaError(f"the tensor '{key}' is not listed.")


def _can_be_derived(key: str, entry: TensorEntry) -> bool:
    kinds, elements = ("weight",) if entry.link else ("weight", "batch"), math.prod(entry.shape)
    if entry.seeded and (
        entry.link or not entry.seeded.means or not elements or elements % len(entry.seeded.means)
    ):
        return False
    return not entry.file and entry.dtype == "float32" and parse_key(key).kind in kinds


def _needed_keys(manifest: Manifest) -> Iterator[str]:
    """A result that is not listed would not be compared, and so would pass."""
    yield from (key_of("noise", name) for name in manifest.noise)
    yield from (key_of("buffer", name) for name in manifest.buffers)
    yield from (key_of("weight", name) for name in manifest.parameters)
    trained = [name for name, entry in manifest.parameters.items() if entry.gradient == "recorded"]
    # A command's loss may be unknown, and its steps need not reach the same parameters.
    if manifest.command is None:
        for step in range(1, manifest.steps + 1):
            yield key_of("loss", step=step)
            yield from (key_of("grad", name, step) for name in trained)
