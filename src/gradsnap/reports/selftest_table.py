"""The table that `snap selftest` prints."""

from typing import TYPE_CHECKING

from gradsnap.reports.report import percent

if TYPE_CHECKING:
    from gradsnap.judge.selftest import Sensitivity

_LEGEND = """
scale: the smallest error caught in all gradients together, and in one alone (the median tensor).
zero, negate, roll, shard: gradients caught when so spoilt; a shard is one eighth, zeroed.
row: rows of matrices caught when zeroed alone. weak: gradients too noisy to check."""
_SKETCHED = "The golden is sketched. In a sketch, roll moves each band by one, and band stands in for row."


def selftest_table(results: "list[Sensitivity]") -> list[str]:
    rows = [["dtype", "scale, all", "scale, one", *results[0].counts, "weak"]]
    for result in results:
        counts = [f"{caught}/{planted}" for caught, planted in result.counts.values()]
        rows.append(
            [result.dtype, percent(result.all_scale), percent(result.one_scale), *counts, str(result.weak)]
        )
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [
        "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip() for row in rows
    ]
    missed = [
        f"{result.dtype}: passed unremarked: {fault}" for result in results for fault in result.unremarked
    ]
    lines.append(_LEGEND)
    if "band" in results[0].counts:
        lines.append(_SKETCHED)
    return [*lines, *missed]
