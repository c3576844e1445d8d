"""The HTML report's pictures, as coordinates and shades for its template to draw."""

import bisect
import itertools
import math
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from gradsnap.golden.keys import parse_key
from gradsnap.judge.results import TensorResult

T = TypeVar("T")

_WIDTH, _HEIGHT, _LEFT, _TOP, _FLOOR = 1080, 200, 76, 10, 176
# Past these counts, each mark stands for the worst of its neighbours.
_MOST_MARKS, _MOST_CELLS = 400, 512
_LOWEST_DECADE, _HIGHEST_DECADE = -3, 9
_SHADES = 7
_TOKEN_LIMITS = (0.1, 1, 10, 100, 1000, 10_000)
_TOKEN_SHADES = ("quiet", "near", "heat2", "heat3", "heat4", "heat5", "heat6")


def severity(usage: float) -> float:
    """NaN is as bad as it gets, and would otherwise lose every comparison."""
    return math.inf if math.isnan(usage) else usage


def times(usage: float) -> str:
    if not math.isfinite(usage):
        return "∞"
    # Three digits near the tolerance, so that a narrow failure is not rounded to 1.
    return f"{usage:,.0f}×" if 100 <= usage < 1e6 else f"{usage:.{3 if usage > 0.9 else 2}g}×"


def shade(usage: float | None) -> str:
    """The class that colours an error, which is given over its tolerance."""
    return (
        "unknown"
        if usage is None
        else _TOKEN_SHADES[max(1, bisect.bisect_left(_TOKEN_LIMITS, usage)) if usage > 1 else 0]
    )


def _worst_of_groups(items: Sequence[T], size: int, usage: Callable[[T], float]) -> list[T]:
    groups = (items[start : start + size] for start in range(0, len(items), size))
    return [max(group, key=lambda item: severity(usage(item))) for group in groups]


def depth_chart(measured: list[TensorResult]) -> dict[str, Any]:
    """Each tensor's error over its tolerance, in the model's order, on a log scale."""
    size = -(-len(measured) // _MOST_MARKS)
    marks = _worst_of_groups(measured, size, lambda tensor: tensor.usage)
    decades = [math.log10(mark.usage) for mark in marks if 0 < mark.usage < math.inf]
    low = max(_LOWEST_DECADE, math.floor(min([-1, *decades])))
    high = min(_HIGHEST_DECADE, math.ceil(max([1, *decades])))
    pitch = (_WIDTH - _LEFT) / len(marks)

    def height(usage: float) -> float:
        decade = min(high, math.log10(max(severity(usage), 10.0**low)))
        return round(_TOP + (high - decade) / (high - low) * (_FLOOR - _TOP - 6), 1)

    ruled = [10.0**decade for decade in range(low, high + 1) if decade % (1 + (high - low) // 8) == 0]
    return {
        "frame": (_WIDTH, _HEIGHT, _LEFT, _FLOOR),
        "bands": _bands(marks, pitch),
        "rules": [(usage, height(usage)) for usage in ruled],
        "marks": [(mark, _LEFT + (i + 0.5) * pitch, height(mark.usage)) for i, mark in enumerate(marks)],
        "radius": 4 if pitch > 8 else 2.5,
        "group": size,
    }


def _bands(marks: list[TensorResult], pitch: float) -> Iterator[tuple[float, float, str]]:
    """Each layer's stripe: its left edge, its width, and its label where there is room."""
    left, free_from = float(_LEFT), 0.0
    for label, group in itertools.groupby(marks, lambda mark: _place(mark.name)):
        width = len(list(group)) * pitch
        if len(label) * 7 > width:
            label = label.replace("layer ", "")
        middle, half = left + width / 2, len(label) * 3.5
        if fits := label and free_from <= middle - half and middle + half <= _WIDTH:
            free_from = middle + half + 6
        yield left, width, label if fits else ""
        left += width


def _place(name: str) -> str:
    key = parse_key(name)
    step = f"step {key.step}: " if key.step > 1 else ""
    if key.kind in ("loss", "logits"):
        return f"{step}outputs"
    if layer := re.search(r"(?:^|\.)([0-9]{1,6})\.", key.name):
        return f"{step}{'' if key.kind == 'grad' else f'{key.kind} '}layer {layer[1]}"
    return ""


def heat_map(grid: list[list[float]]) -> dict[str, Any]:
    """Where in one tensor the error lies."""
    if len(grid[0]) == 1:  # a vector reads better lying down
        grid = [[row[0] for row in grid]]
    largest = max((value for row in grid for value in row if math.isfinite(value)), default=0.0)

    def shade(value: float) -> str:
        return f"heat{round(min(1.0, severity(value) / (largest or 1.0)) * (_SHADES - 1))}"

    return {"ramp": range(_SHADES), "largest": largest} | _cells([list(map(shade, row)) for row in grid])


def token_map(errors: list[list[float]]) -> dict[str, Any]:
    """Each token's logit error over its tolerance: a line for each sample."""
    size = -(-max(map(len, errors)) // _MOST_CELLS)
    worst = (map(severity, _worst_of_groups(row, size, float)) for row in errors)
    shades = [[_TOKEN_SHADES[bisect.bisect_left(_TOKEN_LIMITS, usage)] for usage in row] for row in worst]
    labels = [*(f"≤ {times(limit)}" for limit in _TOKEN_LIMITS), "more"]
    over = [place for row in errors for place, usage in enumerate(row) if severity(usage) > 1]
    return {"legend": zip(_TOKEN_SHADES, labels, strict=True), "over": over} | _cells(shades)


def _cells(shades: list[list[str]]) -> dict[str, Any]:
    """One path for each shade, which is far smaller than an element for each cell."""
    paths: dict[str, list[str]] = {}
    for y, row in enumerate(shades):
        x = 0
        for shade, run in itertools.groupby(row):
            length = len(list(run))
            paths.setdefault(shade, []).append(f"M{x} {y}h{length}v1H{x}z")
            x += length
    return {"paths": paths, "width": max(map(len, shades)), "height": len(shades)}
