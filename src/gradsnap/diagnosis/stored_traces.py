"""A trace as a golden stores it: numbers and digests, with no text of the user's code."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
import xxhash

from gradsnap.errors import DamagedGolden
from gradsnap.golden.keys import key_of
from gradsnap.golden.reader import Reader
from gradsnap.golden.writer import Writer
from gradsnap.observe.trace import (
    ALL,
    FORWARD,
    MAGNITUDE,
    PROJECTIONS,
    SQUARE,
    SUMS,
    UNPADDED,
    Line,
    Summary,
    Trace,
    total,
)

# One summary. Its noise is the relative error that probes left: in the finest precision, and in bf16.
ROW = np.dtype(
    [
        *(("key", "<i8"), ("direction", "u1"), ("view", "u1"), ("arguments", "<u4")),
        *(("elements", "<i8"), ("width", "<i4"), ("means", "<f4", SUMS), ("noise", "<f4", 2)),
    ]
)
_MOST_BYTES = 768 * 2**10  # later steps are stored only while all of them fit
_LARGEST_ERROR = 2.0


def line_digest(line: Line) -> int:
    return xxhash.xxh32_intdigest(line.text.encode(errors="replace")) >> 1


def means_of(summary: Summary) -> np.ndarray:
    """Each is proportional to the tensor."""
    means = summary.sums / max(1, summary.elements)
    means[SQUARE] = np.sqrt(means[SQUARE])
    return means


def relative_errors(summary: Summary, rows: np.ndarray, factor: float = 1.0) -> np.ndarray:
    """Against each of these rows, the largest among the sums, once the summary is divided by `factor`."""
    own, golden = means_of(summary) / factor, rows["means"].astype(np.float64)
    if not np.isfinite(own).all():
        return np.where(np.isfinite(golden).all(1), _LARGEST_ERROR, 0.0)
    sizes = np.maximum(own, golden)
    sizes[:, 0] = sizes[:, MAGNITUDE]
    # A row's projection may cancel, and then it is no measure of its own rounding.
    sizes[:, PROJECTIONS] = np.maximum(
        sizes[:, PROJECTIONS], sizes[:, [MAGNITUDE]] / (summary.width or 1) ** 0.5
    )
    with np.errstate(invalid="ignore"):  # the golden's may be infinite, as of a buffer that is not filled yet
        errors = np.nan_to_num(np.abs(own - golden) / np.maximum(sizes, 1e-300))
    errors[(rows["width"] != summary.width) | (summary.width == 0), PROJECTIONS] = 0
    return errors.max(1)


@dataclass
class StoredTrace:
    rows: np.ndarray  # in the order in which their nodes ran
    lines: np.ndarray  # the digests of the user's lines that ran

    @cached_property
    def _numbers(self) -> dict[tuple[int, int, int], int]:
        places = zip(*(self.rows[name].tolist() for name in ("key", "direction", "view")), strict=True)
        return {place: number for number, place in enumerate(places)}

    def number(self, key: int, direction: int = FORWARD, view: int = ALL) -> int | None:
        """Of the row. Without padding, both views have one."""
        return self._numbers.get((key, direction, view), self._numbers.get((key, direction, ALL)))

    def has_line(self, line: Line) -> bool:
        return line_digest(line) in self.lines

    def add_noise(self, probe: Trace, is_low: bool) -> None:
        for (key, direction, view), number in self._numbers.items():
            if key in probe.nodes and (found := probe.nodes[key].summaries.get((direction, view))):
                summary, row = total(found), self.rows[number : number + 1]
                if summary.elements == row["elements"]:
                    noise = row["noise"][:, int(is_low)]
                    np.maximum(noise, relative_errors(summary, row), out=noise, casting="same_kind")


def store(trace: Trace) -> StoredTrace:
    rows, nothing = [], [Summary(0, 0, np.zeros(SUMS))]
    for key, node in trace.nodes.items():
        totals = {
            place: total(found) for place, found in ({(FORWARD, ALL): nothing} | node.summaries).items()
        }
        for (direction, view), summary in totals.items():
            if view != UNPADDED or summary.elements != totals[direction, ALL].elements:
                numbers = summary.elements, summary.width, means_of(summary), (0, 0)
                rows.append((key, direction, view, node.arguments % 2**32, *numbers))
    lines = {
        line_digest(line) for node in trace.nodes.values() for line in (*node.lines, *node.backward_lines)
    }
    with np.errstate(over="ignore"):
        return StoredTrace(np.array(rows, ROW), np.array(sorted(lines), np.int32))


def write_traces(writer: Writer, steps: list[StoredTrace]) -> None:
    size = 0
    for step, stored in enumerate(steps, 1):
        size += stored.rows.nbytes
        if not len(stored.rows) or (step > 1 and size > _MOST_BYTES):
            break
        writer.add("traces", key_of("trace", "rows", step), torch.from_numpy(stored.rows.view(np.uint8)))
        writer.add("traces", key_of("trace", "lines", step), torch.from_numpy(stored.lines))
    writer.flush()


def read_trace(reader: Reader, step: int) -> StoredTrace | None:
    keys = [key_of("trace", name, step) for name in ("rows", "lines")]
    if not all(key in reader.manifest.tensors for key in keys):
        return None
    rows, lines = map(reader.tensor, keys)
    if rows.dtype != torch.uint8 or rows.numel() % ROW.itemsize or lines.dtype != torch.int32:
        raise DamagedGolden.because(f"The tensor '{keys[0]}' of {reader.folder} is not a trace.")
    return StoredTrace(rows.flatten().numpy().view(ROW), lines.flatten().numpy())
