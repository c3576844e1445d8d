"""Read Parquet and Arrow, a few rows at a time."""

import gzip
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from gradsnap.environment import require_package
from gradsnap.errors import InputError
from gradsnap.sources.builtin.data.columns import columns_to_read
from gradsnap.sources.builtin.data.streams import Record

_ROWS_AT_ONCE = 16


def read_columnar(path: Path, stream: Any, name: str, column: str | None) -> Iterator[Record]:
    require_package("pyarrow", f"Reading {name}")
    import pyarrow
    from pyarrow import ipc, parquet

    # Mapped, because an Arrow file may be one batch of gigabytes.
    is_plain = path.is_file() and not isinstance(stream, gzip.GzipFile)
    source, number = pyarrow.memory_map(str(path)) if is_plain else stream, 0
    try:
        if stream.peek(1).startswith(b"\xff"):  # Arrow's streaming format
            batches = file = ipc.open_stream(source)
        elif not is_plain:
            raise InputError(
                f"{path} is {name}, which cannot be read from a pipe or gzip. Save it as a plain file."
            )
        elif name == "Arrow":
            file = ipc.open_file(source)
            batches = map(file.get_batch, range(file.num_record_batches))
        else:
            file = parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False)
            batches = file.iter_batches(
                _ROWS_AT_ONCE, columns=columns_to_read(file.schema_arrow.names, column)
            )
        names = getattr(file, "schema_arrow", file.schema).names
        for batch in batches:
            used = batch.select(
                columns_to_read(names, column)
            )  # others may hold images, or types that Python lacks
            for start in range(0, batch.num_rows, _ROWS_AT_ONCE):
                for values in used.slice(start, _ROWS_AT_ONCE).to_pylist():
                    number += 1
                    yield Record(f"{path}, row {number},", dict.fromkeys(names) | values, in_table=True)
    except (pyarrow.ArrowException, UnicodeError) as error:
        raise InputError(
            f"Cannot read {path} as {name}: {str(error).rstrip('.')}. Check that the file is whole."
        ) from None
