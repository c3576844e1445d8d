"""The operations that a backward pass will run."""

from collections.abc import Container
from typing import Any

from torch import Tensor


def graph_nodes(loss: Tensor, ends: Container[Any] = ()) -> set[Any]:
    """Without `ends`, and what lies only behind them."""
    pending: list[Any] = [loss.grad_fn]
    seen: set[Any] = set()
    while pending:
        node = pending.pop()
        if node is not None and node not in seen and node not in ends:
            seen.add(node)
            pending += [following for following, _ in node.next_functions]
    return seen
