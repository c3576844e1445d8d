"""Hold each node of a run's trace against the golden's.

A match says that a tensor is right. A mismatch says that it is wrong only where both runs summed as many elements.
Anything else, such as a partial sum, other padding or an operator that the golden lacks, is unknown.
"""

import numpy as np

from gradsnap.diagnosis.location import ModuleError
from gradsnap.diagnosis.stored_traces import StoredTrace, means_of, relative_errors
from gradsnap.observe.trace import (
    ALL,
    BACKWARD,
    FORWARD,
    INPUT,
    MAGNITUDE,
    OPERATOR,
    OUTPUT,
    SUM,
    UNPADDED,
    Node,
    Summary,
    Trace,
    total,
)

# A tolerance is this many times a summary's noise, or the median one's, and no less than the floor.
_MARGIN, _FLOOR = 8.0, 1e-6
_LOW_MARGIN, _LOW_FLOOR = 3.0, 2e-3
_CASTS = ("to", "type", "type_as", "float", "half", "bfloat16")  # which do nothing in an fp32 golden


class Departures:
    def __init__(self, trace: Trace, golden: StoredTrace, is_low: bool) -> None:
        """`is_low` if the run computes in a lower precision than fp32."""
        self.trace, self.nodes, self.golden, self.is_low = trace, trace.nodes, golden, is_low
        noise = golden.rows["noise"].max(1) if is_low else golden.rows["noise"][:, 0].copy()
        for direction in (FORWARD, BACKWARD):
            if (measured := noise[(chosen := golden.rows["direction"] == direction) & (noise > 0)]).size:
                noise[chosen] = np.maximum(noise[chosen], np.median(measured))
        margin, floor = (_LOW_MARGIN, _LOW_FLOOR) if is_low else (_MARGIN, _FLOOR)
        self._tolerances = np.maximum(margin * noise, floor)
        # Those that the golden has too, in its order, which holds across pipeline stages.
        numbers = {key: number for key in self.nodes if (number := golden.number(key)) is not None}
        self.shared = sorted(numbers, key=numbers.__getitem__)
        self._factors = 1.0, self._fit_factor()
        # By direction and node: the error over its tolerance, where that is known.
        self.usages: list[dict[int, float]] = [
            {key: usage for key in self.nodes if (usage := self._usage(key, direction)) is not None}
            for direction in (FORWARD, BACKWARD)
        ]

    def _pairs(self, key: int, direction: int) -> list[tuple[Summary, int]]:
        """This run's summaries, each with the number of the golden's row."""
        pairs = []
        for view in (UNPADDED, ALL):
            own, number = (
                self.nodes[key].summaries.get((direction, view)),
                self.golden.number(key, direction, view),
            )
            if own and number is not None and self.golden.rows[number]["elements"]:
                pairs.append((total(own), number))
        return pairs

    def _fit_factor(self) -> float:
        """Of this run's gradients to the golden's, where they leave the loss. A script may make up for any later."""
        for key in reversed(self.shared):
            if self.nodes[key].kind == OUTPUT and self.nodes[key].axes > 1:
                for summary, number in self._pairs(key, BACKWARD):
                    row = self.golden.rows[number]
                    if summary.elements == row["elements"] and row["means"][MAGNITUDE] > 0:
                        factor = float(means_of(summary)[MAGNITUDE] / row["means"][MAGNITUDE])
                        return factor if 0 < factor < np.inf else 1.0
        return 1.0

    def _against(self, summary: Summary, numbers: np.ndarray | list[int], direction: int) -> float:
        errors = relative_errors(summary, self.golden.rows[numbers], self._factors[direction])
        return float((errors / self._tolerances[numbers]).min())

    def _usage(self, key: int, direction: int) -> float | None:
        node, pairs, rows = self.nodes[key], self._pairs(key, direction), self.golden.rows
        if (direction, ALL) not in node.summaries:
            number = self.golden.number(key, direction)
            is_cut = direction == BACKWARD and number is not None and (FORWARD, ALL) in node.summaries
            return 1 / float(self._tolerances[number]) if is_cut and rows[number]["means"].any() else None
        for summary, number in pairs:
            if summary.elements == rows[number]["elements"]:
                return self._against(summary, [number], direction)
        for summary, number in pairs:
            if not self.is_low and (usage := self._against(summary, [number], direction)) <= 1:
                return usage  # replicas that round otherwise
        if not pairs:
            return self._as_another(node, direction)
        if (BACKWARD, ALL) not in node.summaries:
            # A table of positions is as long as its micro-batch, and the longest is as long as the whole batch.
            number = pairs[-1][1]
            whole = [
                part for part in node.summaries[direction, ALL] if part.elements == rows[number]["elements"]
            ]
            return min((self._against(part, [number], direction) for part in whole), default=None)
        return self._as_copies(pairs, direction) if node.is_boundary and node.axes > 1 else None

    def _as_another(self, node: Node, direction: int) -> float | None:
        """Code that the golden lacks may still give a tensor that it has. In a low precision, too many would fit."""
        rows, summary = self.golden.rows, total(node.summaries[direction, UNPADDED])
        alike = np.flatnonzero((rows["elements"] == summary.elements) & (rows["direction"] == direction))
        if self.is_low or not alike.size or not summary.sums.any():
            return None
        # Only rows as tight as most, or one that is all noise would fit anything.
        alike = alike[self._tolerances[alike] <= 10 * np.median(self._tolerances)]
        usage = self._against(summary, alike, direction) if alike.size else np.inf
        return usage if usage <= 1 else None

    def _as_copies(self, pairs: list[tuple[Summary, int]], direction: int) -> float | None:
        """Ranks that hold other values of one tensor are wrong, unless those are its partial sums."""
        for summary, number in pairs:
            row = self.golden.rows[number]
            copies, rest = divmod(summary.elements, int(row["elements"]))
            if copies > 1 and not rest and self.trace.ranks % copies == 0 and row["means"][MAGNITUDE]:
                summed = summary.sums[SUM] / row["elements"] / self._factors[direction]
                if (
                    abs(summed - row["means"][SUM])
                    > copies * self._tolerances[number] * row["means"][MAGNITUDE]
                ):
                    return self._against(summary, [number], direction)
                break
        return None

    def error(self, key: int, direction: int) -> float:
        """Relative, of a node that both runs have."""
        return self.usages[direction][key] * float(self._tolerances[self.golden.number(key, direction)])

    def multiple(self, key: int, direction: int) -> float | None:
        """The one factor by which a node's tensor is off, if there is one."""
        for summary, number in self._pairs(key, direction):
            row = self.golden.rows[number]
            if summary.elements == row["elements"] and row["means"][MAGNITUDE]:
                factor = float(means_of(summary)[MAGNITUDE] / row["means"][MAGNITUDE])
                if factor == 0 or relative_errors(summary, row[None], factor)[0] <= self._tolerances[number]:
                    return factor / self._factors[direction] if np.isfinite(factor) else None
        return None

    def gain(self, node: Node) -> float | None:
        """The factor by which an operator multiplies an input that is right, if that is all that it does."""
        own = node.summaries.get((FORWARD, ALL))
        for key in node.inputs:
            given = self.nodes[key].summaries.get((FORWARD, ALL))
            if own and given and self.usages[FORWARD].get(key, 2) <= 1:
                after, before = means_of(total(own)), means_of(total(given))
                factor = float(after[MAGNITUDE] / (before[MAGNITUDE] or np.inf))
                if factor and np.allclose(after, factor * before, 1e-5, 1e-6 * after[MAGNITUDE]):
                    return None if np.isclose(factor, 1) else factor
        return None

    def is_changed(self, key: int) -> bool:
        """Whether an operator is on a line that the golden did not run there, or has other arguments."""
        node, number = self.nodes[key], self.golden.number(key)
        if node.kind != OPERATOR or (self.is_low and node.name in _CASTS):
            return False
        if number is None:
            return bool(node.lines or node.backward_lines)
        return bool(self.golden.rows[number]["arguments"] != node.arguments % 2**32)

    def module_errors(self) -> list[ModuleError]:
        worst: dict[tuple[str, str], float] = {}
        for key in self.shared:
            node = self.nodes[key]
            usage = self.usages[BACKWARD if node.kind == INPUT else FORWARD].get(key)
            if node.is_boundary and usage is not None:
                worst[node.of, node.kind] = max(float(f"{usage:.3g}"), worst.get((node.of, node.kind), 0.0))
        return [
            ModuleError(name, module.class_name, worst.get((name, OUTPUT)), worst.get((name, INPUT)))
            for name, module in self.trace.modules.items()
            if name
        ]
