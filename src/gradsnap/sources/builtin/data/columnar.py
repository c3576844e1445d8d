"""Read Parquet and Arrow, a few rows at a time."""

import io
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from gradsnap.errors import InputError
from gradsnap.sources.builtin.data.columns import columns_to_read
from gradsnap.sources.builtin.data.streams import Record, Stream

_PARQUET, _ARROW_FILE, _ARROW_STREAM = b"PAR1", b"ARROW1\0\0", b"\xff\xff\xff\xff"
_ROWS_AT_ONCE = 16


def columnar_format(start: bytes) -> str | None:
    if start.startswith(_PARQUET) and start[4:5] < b" ":  # PAR1 is also a gene
        return "Parquet"
    return "Arrow" if start.startswith((_ARROW_FILE, _ARROW_STREAM)) else None


def read_columnar(path: Path, stream: Stream, column: str | None) -> Iterator[Record]:
    import pyarrow

    number = 0
    try:
        names, batches = _open(path, stream, column)
        for batch in batches:
            # Other columns may hold images, or types that Python lacks.
            used = batch.select(columns_to_read(batch.schema.names, column))
            for start in range(0, batch.num_rows, _ROWS_AT_ONCE):
                for values in used.slice(start, _ROWS_AT_ONCE).to_pylist():
                    number += 1
                    yield Record(f"{path}, row {number},", dict.fromkeys(names) | values, in_table=True)
    except (pyarrow.ArrowException, UnicodeError) as error:
        raise InputError(
            f"Cannot read {path} as {columnar_format(stream.start)}: {str(error).rstrip('.')}. "
            "Check that the file is whole."
        ) from None


def _open(path: Path, stream: Stream, column: str | None) -> tuple[list[str], Iterator[Any]]:
    import pyarrow
    from pyarrow import parquet

    # Mapped, because an Arrow file may be one batch of gigabytes.
    mapped = pyarrow.memory_map(str(path)) if path.is_file() else None
    if mapped is not None and mapped.read_at(len(stream.start), 0) != stream.start:
        mapped = None
    if stream.start.startswith(_ARROW_STREAM):
        reader = pyarrow.ipc.open_stream(io.BufferedReader(stream) if mapped is None else mapped)
        return reader.schema.names, iter(reader)
    if mapped is None:
        raise InputError(
            f"{path} is {columnar_format(stream.start)}, whose index is at its end, so it cannot be read from "
            "a pipe or through gzip. Save it as a plain file."
        )
    if stream.start.startswith(_ARROW_FILE):
        reader = pyarrow.ipc.open_file(mapped)
        return reader.schema.names, map(reader.get_batch, range(reader.num_record_batches))
    file = parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False)
    names = file.schema_arrow.names
    return names, file.iter_batches(_ROWS_AT_ONCE, columns=columns_to_read(names, column), use_threads=False)
