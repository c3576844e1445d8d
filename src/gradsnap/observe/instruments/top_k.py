"""See, and replace, the experts that a router chooses for each token."""

import functools
import re
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _disable_current_modes

from gradsnap.observe.instruments.instrument import CallTable, Watch

_TOP_K = (torch.topk, Tensor.topk)
_MAXIMA = (torch.argmax, Tensor.argmax, torch.max, Tensor.max)


class _TopK(TorchFunctionMode):
    """Lets `choose(call, scores, indices)` see, and replace, each top-k over the last dimension."""

    def __init__(
        self,
        tokens: Tensor,
        choose: Callable[[str, Tensor, Tensor], Tensor],
        maxima: bool,
        breaks_graphs: bool,
    ) -> None:
        super().__init__()
        self._breaks_graphs = breaks_graphs
        self._count, self._choose, self._maxima = tokens.shape[:-1].numel(), choose, maxima
        self._calls = Counter[str]()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_compiling() and not self._breaks_graphs:
            return func(*args, **(kwargs or {}))
        call = functools.partial(func, *args, **(kwargs or {}))
        if func in _TOP_K and args:
            if (chosen := self._route("", lambda: call()[1], args[0])) is not None:
                return torch.return_types.topk((args[0].gather(-1, chosen), chosen))
        elif self._maxima and func in _MAXIMA and args and (found := self._maximum(call)) is not None:
            return found
        return call()

    def _maximum(self, call: "functools.partial[Any]") -> Any:
        """A top-k of one, as Switch Transformers chooses by."""
        scores, *rest = call.args
        options = dict(zip(("dim", "keepdim"), rest, strict=False)) | call.keywords
        if type(dim := options.get("dim")) is not int or dim not in (-1, scores.ndim - 1):
            return None
        if not scores.is_floating_point():
            return None
        chosen = self._route(kind := call.func.__name__, lambda: scores.argmax(-1, keepdim=True), scores)
        if chosen is None:
            return None
        pair = scores.gather(-1, chosen), chosen
        pair = pair if options.get("keepdim") else (pair[0][..., 0], pair[1][..., 0])
        return pair[1] if kind == "argmax" else torch.return_types.max(pair)

    @torch.compiler.disable
    def _route(self, kind: str, choices: Callable[[], Tensor], scores: Tensor) -> Tensor | None:
        """Out of the noise probes' sight: a replayed choice is no discontinuity, and nor are our own comparisons."""
        with _disable_current_modes():
            indices = choices()
            if indices.shape[:-1] != scores.shape[:-1] or indices.shape[:-1].numel() != self._count:
                return None
            self._calls[kind] += 1
            flat, call = scores.detach().reshape(self._count, -1), f"{kind}{self._calls[kind]}"
            return self._choose(call, flat, indices.reshape(self._count, -1)).view_as(indices)


def intercept(
    module: nn.Module, owner: object, choose: Callable[[Tensor, str, Tensor, Tensor], Tensor], watch: Watch
) -> None:
    """`choose` is given the module's input, the name of a top-k within its call, the scores and the choices."""
    active: list[_TopK] = []
    # Other gates take maxima that choose no expert.
    maxima = bool(re.search(r"router|top[\dk]", type(module).__name__.lower()))
    breaks_graphs = not isinstance(watch, CallTable)  # a script's compiled code must stay as it is

    @torch.compiler.disable
    def enter(module: nn.Module, args: Any, kwargs: Any) -> None:
        if args and isinstance(args[0], Tensor) and args[0].is_floating_point():
            active.append(
                _TopK(args[0], functools.partial(choose, args[0]), maxima, breaks_graphs).__enter__()
            )

    @torch.compiler.disable
    def leave(module: nn.Module, args: Any, output: Any) -> None:
        if active:
            active.pop().__exit__(None, None, None)

    # On the hook, which a copy of the model shares.
    vars(enter)["routing_owner"] = owner
    watch(module, enter, leave)
