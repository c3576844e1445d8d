"""Integrity of the safetensors files: sizes, headers and chunk checksums. Imports no torch."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from gradsnap.errors import DamagedGolden, InputError
from gradsnap.golden.manifest import FileEntry, Manifest, TensorEntry, refuse_lfs_pointer


def checksum(data: Any) -> str:
    # Not xxh3_64_hexdigest, which holds the GIL in xxhash 3.
    return xxhash.xxh3_64(data).hexdigest()


def check_file(path: Path, entry: FileEntry) -> None:
    """The quick check: the file is there, whole, and has the recorded header."""
    if not path.is_file():
        raise DamagedGolden.because(f"{path} is missing.")
    try:
        with path.open("rb") as file:
            refuse_lfs_pointer(path, file.read(64))
            size = path.stat().st_size
            if size != entry.size:
                cause = "truncated" if size < entry.size else "too long"
                raise DamagedGolden.because(f"{path} is {cause}: {size} bytes, not {entry.size}.")
            file.seek(0)
            header = file.read(min(entry.header_bytes, size))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check its permissions.") from None
    if checksum(header) != entry.header_checksum:
        raise DamagedGolden.because(f"{path} is damaged: its header fails its checksum.")


def check_files(folder: Path, manifest: Manifest) -> None:
    for name, entry in manifest.stored_files.items():
        check_file(folder / name, entry)


class Shard(NamedTuple):
    path: Path
    descriptor: int


@contextlib.contextmanager
def open_shard(path: Path) -> Iterator[Shard]:
    try:
        # Not `open`: each of its extra system calls hands the GIL to another reading thread.
        descriptor = os.open(path, os.O_RDONLY)
        try:
            yield Shard(path, descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        raise DamagedGolden.because(f"Cannot read {path}: {error.strerror}.") from None


def read_rows(shard: Shard, key: str, entry: TensorEntry, first_row: int, buffer: memoryview) -> None:
    """Fill `buffer` with whole chunks from `first_row` on, and check each."""
    position, filled = entry.offset + first_row * entry.row_bytes, 0
    while filled < len(buffer):
        count = os.preadv(shard.descriptor, [buffer[filled:]], position + filled)
        if not count:
            raise DamagedGolden.because(f"{shard.path} is truncated.")
        filled += count
    if not is_intact(entry, first_row, buffer):
        raise DamagedGolden.because(f"{shard.path} is damaged: '{key}' fails its checksum.")


def is_intact(entry: TensorEntry, first_row: int, buffer: memoryview) -> bool:
    chunk_bytes = entry.chunk_rows * entry.row_bytes
    for index, start in enumerate(range(0, len(buffer), chunk_bytes or 1), first_row // entry.chunk_rows):
        if checksum(buffer[start : start + chunk_bytes]) != entry.checksums[index]:
            return False
    return True


def check_content(folder: Path, manifest: Manifest) -> None:
    """The full check: every stored byte."""
    check_files(folder, manifest)
    for key, entry in manifest.tensors.items():
        if not entry.is_derived and not manifest.files[entry.file].linked:
            with open_shard(folder / entry.file) as shard:
                for row in range(0, entry.rows, entry.chunk_rows):
                    size = min(entry.chunk_rows, entry.rows - row) * entry.row_bytes
                    read_rows(shard, key, entry, row, memoryview(bytearray(size)))
