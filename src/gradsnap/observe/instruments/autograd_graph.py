"""The operations that a backward pass will run."""

from typing import Any

from torch import Tensor


def graph_nodes(loss: Tensor) -> set[Any]:
    pending: list[Any] = [loss.grad_fn]
    seen: set[Any] = set()
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            pending += [following for following, _ in node.next_functions]
    return seen
