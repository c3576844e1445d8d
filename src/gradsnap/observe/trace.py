"""The graph of a step's operators, with summaries of what each gave and of its gradient. All of it can be pickled."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

# A node is an operator's result, a module's first input or one of its outputs, a tensor that no traced operator made,
# or the output of a model that was called without gradients.
OPERATOR, INPUT, OUTPUT, LEAF, SIDE_MODEL = "operator", "input", "output", "leaf", "side model"
FORWARD, BACKWARD = 0, 1
ALL, UNPADDED = 0, 1
# A summary's sums: of the values, their magnitudes, their squares, and the magnitudes of each row's projections.
SUM, MAGNITUDE, SQUARE, PROJECTIONS = 0, 1, 2, slice(3, 6)
SUMS = 6


class Line(NamedTuple):
    file: str
    number: int
    text: str  # as it is in the file, so it may hold secrets


class Summary(NamedTuple):
    """Of one tensor. It adds up over samples, tokens and shards, in any order."""

    elements: int
    width: int  # of the last axis. Projections mean the same only at the same width
    sums: np.ndarray


@dataclass
class Node:
    """One place in the code, however many micro-batches or turns of a loop pass through it."""

    kind: str
    name: str  # of the operator. For a leaf, what it is
    module: str  # whose own code this is. An input is the caller's, and the root's name is empty
    lines: tuple[Line, ...] = ()  # the user's, from the module's forward inwards
    of: str = ""  # the module whose input or output this is
    inputs: set[int] = field(default_factory=set)  # the keys of other nodes
    arguments: int = 0  # a digest of those that are no tensors
    ranks: set[int] = field(default_factory=set)  # that ran it
    axes: int = 0
    only_moves: bool = False  # values, which a summary may not show
    backward_lines: tuple[Line, ...] = ()  # the statements of a custom autograd function's backward
    # By direction, and by whether padding is left out: one for each call.
    summaries: dict[tuple[int, int], list[Summary]] = field(default_factory=dict)

    @property
    def is_boundary(self) -> bool:
        return self.kind in (INPUT, OUTPUT)


class TracedModule(NamedTuple):
    class_name: str
    definition: Line | None  # of its forward, unless that is torch's
    call: Line | None  # the user's line that called it
    contents: int  # a digest of its parts' names, which differ between pipeline stages


@dataclass
class Trace:
    nodes: dict[int, Node] = field(default_factory=dict)  # in the order in which they first ran
    modules: dict[str, TracedModule] = field(default_factory=dict)
    ranks: int = 1
    compiles: bool = False  # the script asked for torch.compile, which a traced run goes without

    def drop_projections(self) -> None:
        """For a model whose modules may have their features in another order than the golden's."""
        for node in self.nodes.values():
            for summaries in node.summaries.values():
                summaries[:] = [summary._replace(width=0) for summary in summaries]


def join_ranks(ranks: list[Trace]) -> Trace:
    """Less the inputs and outputs of a module of which ranks hold different parts."""
    joined = Trace(ranks=len(ranks), compiles=any(rank.compiles for rank in ranks))
    staged = set()
    for number, rank in enumerate(ranks):
        for name, module in rank.modules.items():
            if joined.modules.setdefault(name, module).contents != module.contents:
                staged.add(name)
        for key, node in rank.nodes.items():
            known = joined.nodes.setdefault(key, node)
            known.ranks.add(number)
            if known is node:
                continue
            known.inputs |= node.inputs
            for view, summaries in node.summaries.items():
                known.summaries.setdefault(view, []).extend(summaries)
    for node in joined.nodes.values():
        if node.is_boundary and node.of in staged:
            node.summaries = {}
    return joined


def total(summaries: list[Summary]) -> Summary:
    """Equal ones count once: they are replicas, or a weight or a table that each micro-batch reads again."""
    with np.errstate(over="ignore"):
        distinct = {(s.elements, s.sums.astype(np.float32).tobytes()): s for s in summaries}.values()
    widths = {summary.width for summary in distinct}
    elements, sums = sum(s.elements for s in distinct), np.sum([s.sums for s in distinct], axis=0)
    return Summary(elements, widths.pop() if len(widths) == 1 else 0, sums)
