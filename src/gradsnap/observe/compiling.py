"""Let a function of ours be called from code that torch.compile traces. Imports no torch."""

from collections.abc import Callable
from typing import ParamSpec

_Arguments = ParamSpec("_Arguments")


def runs_while_tracing(function: Callable[_Arguments, None]) -> Callable[_Arguments, None]:
    """The compiler calls it, and leaves it out of the graph. This is `assume_constant_result`, without its imports."""
    vars(function)["_dynamo_marked_constant"] = True
    return function
