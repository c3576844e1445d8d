"""Read Parquet and Arrow, a few rows at a time."""

from collections.abc import Iterator
from pathlib import Path

from gradsnap.environment import require_package
from gradsnap.errors import InputError
from gradsnap.sources.builtin.data.columns import columns_to_read
from gradsnap.sources.builtin.data.streams import Record

_ROWS_AT_ONCE = 16


def read_columnar(path: Path, name: str, column: str | None) -> Iterator[Record]:
    require_package("pyarrow", f"Reading {name}")
    import pyarrow
    from pyarrow import ipc, parquet

    if not path.is_file():
        raise InputError(f"{path} is a pipe, and {name} cannot be read from one. Save it as a plain file.")
    source, number = pyarrow.memory_map(str(path)), 0  # an Arrow file may be one batch of gigabytes
    try:
        if name == "Parquet":
            file = parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False)
            names = file.schema_arrow.names
            batches = file.iter_batches(_ROWS_AT_ONCE, columns=columns_to_read(names, column))
        elif source.read_at(6, 0) == b"ARROW1":
            file = ipc.open_file(source)
            names, batches = file.schema.names, map(file.get_batch, range(file.num_record_batches))
        else:  # the streaming format, which `datasets` saves under the same suffix
            batches = ipc.open_stream(source)
            names = batches.schema.names
        for batch in batches:
            # Other columns may hold images, or types that Python lacks.
            used = batch.select(columns_to_read(names, column))
            for start in range(0, batch.num_rows, _ROWS_AT_ONCE):
                for values in used.slice(start, _ROWS_AT_ONCE).to_pylist():
                    number += 1
                    yield Record(f"{path}, row {number},", dict.fromkeys(names) | values, in_table=True)
    except (pyarrow.ArrowException, UnicodeError) as error:
        raise InputError(
            f"Cannot read {path} as {name}: {str(error).rstrip('.')}. Check that the file is whole, and unpack it "
            "if it is not a plain file."
        ) from None
