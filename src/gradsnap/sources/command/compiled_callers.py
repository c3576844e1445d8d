"""Watch a model that is called from a compiled function, such as a whole training step.

The compiler would trace that call, and the watcher would never see it. So in a second launch the function's graph is
split at the call. The model and the code around it are both still compiled.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._C._dynamo.eval_frame import set_eval_frame

from gradsnap.observe.compiling import runs_while_tracing
from gradsnap.sources.command.patching import wrap

_traced: set[bool] = set()


@runs_while_tracing
def note_traced_call() -> None:
    _traced.add(True)


def has_traced_a_call() -> bool:
    return bool(_traced)


@contextlib.contextmanager
def compiling_with(compiler: Any) -> Iterator[Any]:
    """Under a compiled function every call is compiled, ours too, unless this is None. Gives the one before."""
    before = set_eval_frame(compiler)
    try:
        yield before
    finally:
        set_eval_frame(before)


def outside_the_graph(hook: Callable[..., Any], is_eager: bool) -> Callable[..., Any]:
    """A `hook(original, ...)` that the compiler stops for. It goes on inside `original`, unless the run `is_eager`."""

    def allow_splits(compile_it: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if is_eager:  # at the model's call, it would be too late to say so
            torch.compiler.set_stance("force_eager")
        return compile_it(*args, **kwargs | {"fullgraph": False})

    def compiled(compiler: Any, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with compiling_with(compiler):
            return _call(original, args, kwargs)

    def uncompiled(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with compiling_with(None) as compiler:
            return hook(functools.partial(compiled, compiler, original), *args, **kwargs)

    wrap(torch, "compile", allow_splits)
    return torch.compiler.disable(uncompiled, recursive=False)


def _call(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """A frame to compile, for the compiler starts at none of torch's own."""
    return function(*args, **kwargs)
