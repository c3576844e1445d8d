"""The HTML report's pictures, as inline SVG."""

import bisect
import itertools
import math
import re
from collections.abc import Callable, Sequence
from typing import TypeVar

from gradsnap.compare.results import TensorResult
from gradsnap.golden.keys import parse_key
from gradsnap.reports.html_tags import Markup, tag
from gradsnap.reports.report import describe_check

T = TypeVar("T")

_WIDTH, _HEIGHT, _LEFT, _TOP, _BOTTOM = 1080, 200, 76, 10, 24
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
    # Three digits near the limit, so that a narrow failure is not rounded to 1.
    return f"{usage:,.0f}×" if 100 <= usage < 1e6 else f"{usage:.{3 if usage > 0.9 else 2}g}×"


def _worst_of_groups(items: Sequence[T], size: int, usage: Callable[[T], float]) -> list[T]:
    groups = (items[start : start + size] for start in range(0, len(items), size))
    return [max(group, key=lambda item: severity(usage(item))) for group in groups]


def depth_chart(tensors: list[TensorResult]) -> Markup | None:
    """Each tensor's error over its limit, in the model's order, on a log scale."""
    measured = [tensor for tensor in tensors if tensor.checks]
    if not measured:
        return None
    size = -(-len(measured) // _MOST_MARKS)
    marks = _worst_of_groups(measured, size, lambda tensor: tensor.usage)
    decades = [math.log10(mark.usage) for mark in marks if 0 < mark.usage < math.inf]
    low = max(_LOWEST_DECADE, math.floor(min([-1, *decades])))
    high = min(_HIGHEST_DECADE, math.ceil(max([1, *decades])))
    pitch, floor = (_WIDTH - _LEFT) / len(marks), _HEIGHT - _BOTTOM

    def height(usage: float) -> float:
        decade = min(high, math.log10(max(severity(usage), 10.0**low)))
        return round(_TOP + (high - decade) / (high - low) * (floor - _TOP - 6), 1)

    parts = _bands(marks, pitch, floor)
    for decade in range(low, high + 1):
        if decade % (1 + (high - low) // 8) == 0:
            y, kind = height(10.0**decade), "rule" if decade else "limit"
            label = times(10.0**decade) if decade else "limit"
            parts.append(tag("line", x1=_LEFT, x2=_WIDTH, y1=y, y2=y, class_=kind))
            parts.append(tag("text", label, x=_LEFT - 6, y=round(y + 4, 1), text_anchor="end", class_=kind))
    for index, mark in enumerate(marks):
        title = tag("title", f"{mark.name}: {describe_check(mark.worst)}" if mark.worst else mark.name)
        x, radius = round(_LEFT + (index + 0.5) * pitch, 1), 4 if pitch > 8 else 2.5
        parts.append(tag("circle", title, cx=x, cy=height(mark.usage), r=radius, class_=mark.status))
    grouped = f" Each mark is the worst of {size} tensors." if size > 1 else ""
    return tag(
        "figure",
        tag("figcaption", tag("b", "Error against budget, by depth."), " Above the line fails.", grouped),
        tag("svg", parts, viewBox=f"0 0 {_WIDTH} {_HEIGHT}", role="img", aria_label="Error by depth"),
        class_="depth",
    )


def _bands(marks: list[TensorResult], pitch: float, floor: int) -> list[Markup]:
    """A stripe for each layer, labelled where there is room."""
    parts: list[Markup] = []
    left, free_from = float(_LEFT), 0.0
    for index, (label, group) in enumerate(itertools.groupby(marks, lambda mark: _place(mark.name))):
        width = len(list(group)) * pitch
        if index % 2:
            parts.append(tag("rect", x=round(left, 1), width=round(width, 1), height=floor, class_="band"))
        if len(label) * 7 > width:
            label = label.replace("layer ", "")
        middle, half = left + width / 2, len(label) * 3.5
        if label and free_from <= middle - half and middle + half <= _WIDTH:
            parts.append(tag("text", label, x=round(middle, 1), y=floor + 16, text_anchor="middle"))
            free_from = middle + half + 6
        left += width
    return parts


def _place(name: str) -> str:
    key = parse_key(name)
    step = f"step {key.step}: " if key.step > 1 else ""
    if key.kind in ("loss", "logits"):
        return f"{step}outputs"
    if layer := re.search(r"(?:^|\.)([0-9]{1,6})\.", key.name):
        return f"{step}{'' if key.kind == 'grad' else f'{key.kind} '}layer {layer[1]}"
    return ""


def heat_map(tensor: TensorResult) -> Markup | None:
    """Where in one tensor the error lies."""
    if not tensor.heat_map:
        return None
    grid = tensor.heat_map
    if len(grid[0]) == 1:  # a vector reads better lying down
        grid = [[row[0] for row in grid]]
    largest = max((value for row in grid for value in row if math.isfinite(value)), default=0.0)

    def shade(value: float) -> str:
        return f"heat{round(min(1.0, severity(value) / (largest or 1.0)) * (_SHADES - 1))}"

    ramp = [tag("i", class_=f"heat{level}") for level in range(_SHADES)]
    return tag(
        "figure",
        tag("figcaption", tag("code", tensor.name)),
        _cells([list(map(shade, row)) for row in grid], f"Error in {tensor.name}"),
        tag("p", "0 ", ramp, f" {largest:.2g}", class_="legend"),
        class_="heat",
    )


def token_map(errors: list[list[float]] | None) -> Markup | None:
    """Each token's logit error over its limit: a line for each row of the batch."""
    longest = max(map(len, errors or []), default=0)
    if not errors or not longest:
        return None
    size = -(-longest // _MOST_CELLS)
    shades = [
        [
            _TOKEN_SHADES[bisect.bisect_left(_TOKEN_LIMITS, severity(usage))]
            for usage in _worst_of_groups(row, size, float)
        ]
        for row in errors
    ]
    labels = [*(f"≤ {times(limit)}" for limit in _TOKEN_LIMITS), "more"]
    over = [place for row in errors for place, usage in enumerate(row) if severity(usage) > 1]
    found = f"{len(over)} of {sum(map(len, errors))} tokens are over their limit"
    return tag(
        "figure",
        tag(
            "figcaption",
            tag("b", "Logit error by token."),
            f" {found}{f', from position {min(over)} on' if over else ''}.",
            f" Rows 0 to {len(errors) - 1} run down, and positions 0 to {longest - 1} across.",
        ),
        _cells(shades, "Logit error by token"),
        tag(
            "p",
            (
                [tag("i", class_=shade), f" {label} "]
                for shade, label in zip(_TOKEN_SHADES, labels, strict=True)
            ),
            class_="legend",
        ),
        class_="tokens",
    )


def _cells(shades: list[list[str]], label: str) -> Markup:
    """One path for each shade, which is far smaller than an element for each cell."""
    paths: dict[str, list[str]] = {}
    for y, row in enumerate(shades):
        x = 0
        for shade, run in itertools.groupby(row):
            length = len(list(run))
            paths.setdefault(shade, []).append(f"M{x} {y}h{length}v1H{x}z")
            x += length
    return tag(
        "svg",
        (tag("path", d="".join(boxes), class_=shade) for shade, boxes in paths.items()),
        viewBox=f"0 0 {max(map(len, shades))} {len(shades)}",
        preserveAspectRatio="none",
        role="img",
        aria_label=label,
        class_="cells",
    )
