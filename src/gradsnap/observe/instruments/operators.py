"""Trace the operators that a script calls, with their modules, their lines, and summaries in both directions.

It watches torch's Python functions, so the graph is the same on every device, and a fused kernel is one node. A node's
key is made from its module's name and its lines' text, so that it is the same in every run of the same code.
"""

import contextlib
import functools
import os
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any

import torch
import xxhash
from torch import Tensor, nn
from torch.autograd.function import _SingleLevelFunction
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack
from torch.utils._device import DeviceContext
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakTensorKeyDictionary

from gradsnap.golden.keys import DETAILED_STEPS
from gradsnap.observe.calls import Call
from gradsnap.observe.instruments import source_lines
from gradsnap.observe.instruments.instrument import Instrument
from gradsnap.observe.instruments.summaries import Pending, real_tokens, summarize
from gradsnap.observe.records import StepRecord
from gradsnap.observe.samples import SampleIndex
from gradsnap.observe.snapshot.pieces import Snapshot
from gradsnap.observe.trace import (
    BACKWARD,
    FORWARD,
    INPUT,
    LEAF,
    OPERATOR,
    OUTPUT,
    SIDE_MODEL,
    Line,
    Node,
    Summary,
    Trace,
    TracedModule,
)

_MOST_CALLS = 4  # of one module in a pass. Later ones, as of a recurrent cell, are counted with the last
_MOST_TENSORS = 8  # of one call's inputs, or of its outputs
_MOST_LINES = 6
_CHANGES_FIRST = {"__setitem__", "register_hook", "all_reduce", "broadcast"}  # and does not return it
_UNFILLED = {"empty", "empty_like", "new_empty", "empty_strided"}
# Whole numbers given to these are sizes and places, which follow the layout.
_TAKES_SIZES = {
    *("view", "reshape", "expand", "unflatten", "narrow", "split", "chunk", "tensor_split", "__getitem__"),
    *("arange", "zeros", "ones", "full", "new_zeros", "new_ones", "new_full", "embedding", *_UNFILLED),
}
_MOVES = {
    *(
        "cat",
        "concat",
        "stack",
        "roll",
        "flip",
        "repeat",
        "repeat_interleave",
        "contiguous",
        "clone",
        "reshape",
    ),
    *(
        "flatten",
        "gather",
        "index_select",
        "pad",
        "detach",
        "to",
        "__getitem__",
        "__setitem__",
        "register_hook",
    ),
}


def digest(*parts: object) -> int:
    return xxhash.xxh3_64_intdigest(repr(parts).encode(errors="replace")) >> 1


@dataclass
class _Call:
    """Of one of the model's modules."""

    name: str
    key: tuple[str, int]  # with how often it has been called in this pass
    frame: FrameType
    forward: CodeType | None
    unplaced: Counter[str] = field(default_factory=Counter)


class _Mode(TorchFunctionMode):
    def __init__(self, call: Callable[..., Any]) -> None:
        super().__init__()
        self._call = call

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._call(func, args, kwargs or {})

    def stay(self, on: bool) -> None:
        """Join or leave this thread's modes from below, where no `with` of the script's will pop it."""
        modes = [torch._C._pop_torch_function_stack() for _ in range(torch._C._len_torch_function_stack())]
        modes = [mode for mode in reversed(modes) if mode is not self]
        if on:
            modes.insert(int(bool(modes) and isinstance(modes[0], DeviceContext)), self)
        for mode in modes:
            torch._C._push_on_torch_function_stack(mode)


class Operators(Instrument):
    """It turns torch.compile off. It stays until the process is stopped, and idles after a few steps."""

    def __init__(self, names: list[tuple[str, nn.Module]]) -> None:
        """`names` are the golden's for the model's modules."""
        self._names = {id(module): name for name, module in names}
        self._modules = dict(names)  # the innermost of each name
        self._buffers = {
            id(value): (value, owner, name)
            for owner, module in names
            for name, value in (*vars(module).items(), *module._buffers.items())
            if isinstance(value, Tensor)
        }
        self._call: Call = {}  # that the model was last given
        self._process, self._mode = os.getpid(), _Mode(self._call_function)
        self._thread = threading.current_thread()
        self._stack: list[_Call] = []
        self._counts = Counter[str]()
        self._real: Tensor | None = None
        self._paused = self._is_done = self._recomputing = False
        self._hooks = contextlib.ExitStack()
        self._forget()
        call_module = nn.Module._call_impl
        nn.Module._call_impl = lambda *args, **kwargs: self._call_module(call_module, *args, **kwargs)  # type: ignore[method-assign]
        # Through a base class, so that an `apply` that a library bound earlier is seen too.
        _SingleLevelFunction.apply = classmethod(lambda *args, **kwargs: self._apply(*args, **kwargs))  # type: ignore[attr-defined]
        self._mode.stay(True)
        torch.compiler.set_stance("force_eager")

    def _forget(self) -> None:
        self._trace, self._makers = Trace(), WeakTensorKeyDictionary()
        self._pending: list[tuple[Node, int, dict[int, Pending]]] = []
        self._hooks.close()

    def begin_step(self, step: int) -> None:
        super().begin_step(step)
        if step > DETAILED_STEPS:
            self.give_up()

    def give_up(self) -> None:
        self._is_done = True
        self._mode.stay(False)

    def before_forward(self, samples: SampleIndex) -> None:
        with self._ours():
            if samples.call or not self._counts:
                self._real, self._call = real_tokens(samples), samples.call

    def before_backward(self, loss: Tensor | None) -> None:
        self._counts.clear()

    def _is_on(self) -> bool:
        """Not while code is compiled or traced, nor in a loader's workers or threads."""
        if self._paused or self._is_done or torch.compiler.is_compiling() or torch.jit.is_tracing():
            return False
        if os.getpid() != self._process:
            return False
        return threading.current_thread() is self._thread or _in_backward()

    @contextlib.contextmanager
    def _pausing(self) -> Iterator[None]:
        was_paused, self._paused = self._paused, True
        try:
            yield
        finally:
            self._paused = was_paused

    @contextlib.contextmanager
    def _ours(self) -> Iterator[None]:
        """A trace only explains, so a tensor that cannot be traced ends the tracing, and not the run."""
        try:
            with self._pausing(), torch._C.DisableTorchFunction():
                yield
        except Exception:
            self._is_done = True

    def _call_module(self, call: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if not self._is_on():
            return call(module, *args, **kwargs)
        if not self._stack and source_lines.is_called_by("_metadata_inference", "_shape_inference"):
            with self._pausing():  # a pipeline learns its shapes on values that mean nothing
                return call(module, *args, **kwargs)
        if not self._stack and not torch.is_grad_enabled():
            return self._call_side_model(call, module, args, kwargs)
        name = self._names.get(id(module))
        if name is None or (self._stack and self._stack[-1].name == name):  # not the model's, or wrapped
            return call(module, *args, **kwargs)
        with contextlib.ExitStack() as undo:
            with self._ours():
                first, entered = self._enter(name, args, kwargs, sys._getframe(), undo)
            if self._is_done:
                return call(module, *args, **kwargs)
            if self._mode not in _get_current_function_mode_stack():  # torch leaves it for the backward pass
                undo.enter_context(self._mode)
            output = call(module, *args, **kwargs)
            with self._ours():
                self._leave(first, entered, output)
            return output

    def _enter(
        self, name: str, args: Any, kwargs: Any, frame: FrameType, undo: contextlib.ExitStack
    ) -> tuple[Tensor | None, int]:
        """Returns the module's first input, and that node's key."""
        module, called_at = self._modules[name], self._lines(most=1)
        # A new pass begins with the first module again, or on either side of a recomputation.
        if not self._stack:
            was_recomputing, self._recomputing = self._recomputing, _in_backward()
            if was_recomputing or self._recomputing or name == next(iter(self._counts), None):
                self._counts.clear()
        self._counts[name] += bool(name)
        forward = source_lines.code_of(module.forward) or source_lines.code_of(type(module).forward)
        call = _Call(name, (name, min(self._counts[name], _MOST_CALLS)), frame, forward)
        site = tuple(line for line, _ in called_at)
        if name not in self._trace.modules:
            self._trace.compiles |= source_lines.is_called_by("compile_wrapper")
            self._trace.modules[name] = self._describe(module, site[-1] if site else None)
        tensors = _tensors((args, kwargs))
        first = next((tensor for tensor in tensors if tensor.is_floating_point()), next(iter(tensors), None))
        key = digest(call.key, INPUT)
        if first is not None and name:
            caller = self._stack[-1].name if self._stack else name.rpartition(".")[0]
            undo.callback(self._restore_maker, first, self._makers.get(first), key)
            self._add(key, Node(INPUT, "", caller, site, of=name), first, self._keys_of([first], key, caller))
        self._stack.append(call)
        undo.callback(self._stack.pop)
        return first, key

    def _describe(self, module: nn.Module, site: Line | None) -> TracedModule:
        # Libraries put classes of their own making in front of a module's, as FSDP does.
        kind = next(kind for kind in type(module).__mro__ if "forward" in vars(kind))
        shown = kind if type(module).__module__.startswith("torch.distributed") else type(module)
        parts = [self._names.get(id(part)) for part in module.modules() if part._parameters]
        definition = source_lines.definition_of(source_lines.code_of(vars(kind)["forward"]))
        return TracedModule(shown.__name__, definition, site, digest(parts))

    def _restore_maker(self, tensor: Tensor, maker: int | None, key: int) -> None:
        """Other modules may take the same input."""
        if self._makers.get(tensor) == key:
            self._makers[tensor] = maker

    def _leave(self, first: Tensor | None, entered: int, output: Any) -> None:
        call = self._stack[-1]
        if first is not None and output is first and self._makers.get(first) == entered:
            # It did nothing, and may hold the place of another pipeline stage's module.
            self._trace.nodes.pop(entered, None)
            return
        for number, tensor in enumerate(_tensors(output) if call.name else []):
            node = Node(OUTPUT, "", call.name, of=call.name)
            self._add(digest(call.key, OUTPUT, number), node, tensor, {self._makers.get(tensor) or entered})

    def _call_side_model(self, call: Callable[..., Any], module: nn.Module, args: Any, kwargs: Any) -> Any:
        """A teacher, a reference policy or a sampler is one node, for it may be called hundreds of times."""
        with self._pausing():
            output = call(module, *args, **kwargs)
        with self._ours():
            name, site = type(module).__name__, tuple(line for line, _ in self._lines(most=1))
            for number, tensor in enumerate(_tensors(output)):
                key = digest(SIDE_MODEL, name, number)
                inputs = self._keys_of(_tensors((args, kwargs))[:1], key, "")
                self._add(key, Node(SIDE_MODEL, name, "", site), tensor, inputs)
        return output

    def _apply(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Call a custom autograd function. Its forward's operators are traced too."""
        result = super(_SingleLevelFunction, function).apply(*args, **kwargs)  # type: ignore[misc]
        if self._is_on() and (self._stack or not _in_backward()):
            with self._ours():
                outputs, lines = _tensors(result), source_lines.statements_of(function.backward)
                self._note(f"{function.__name__}.apply", _tensors(args), outputs, 0, lines)
        return result

    def _call_function(self, function: Any, args: Any, kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        name = getattr(function, "__name__", "")
        if name == "__get__":
            name = getattr(function.__self__, "__name__", "")
        made = args[0] if name in _CHANGES_FIRST and args else result
        if isinstance(made, Tensor | tuple | list) and self._is_on() and (self._stack or not _in_backward()):
            with self._ours():
                outputs, inputs = _tensors(made), _tensors((args, kwargs))
                is_same = any(made is tensor for tensor in inputs)
                if outputs and name != "grad" and (not is_same or name.endswith("_") or made is not result):
                    kinds = (float, bool, str) if name in _TAKES_SIZES else (float, bool, str, int)
                    plain = [a for a in (*args, *kwargs.values()) if type(a) in kinds and name != "to"]
                    self._note(name, inputs, outputs, digest(plain))
        return result

    def _note(
        self,
        name: str,
        inputs: list[Tensor],
        outputs: list[Tensor],
        arguments: int,
        backward_lines: tuple[Line, ...] = (),
    ) -> None:
        call = self._stack[-1] if self._stack else None
        module = call.name if call else ""
        is_torchs = name.endswith(".apply") and not backward_lines  # as a wrapper's functions are
        places = [] if is_torchs else self._lines(_MOST_LINES if module else 1)
        follows = any(self._makers.get(tensor) for tensor in inputs) or any(t.requires_grad for t in outputs)
        if not follows and not (call and places):  # loading data, logging, or a wrapper's own work
            return
        place = (call.key if call and module else None, name, [expression for _, expression in places])
        # torch's own code has no lines, so its operators go by their order.
        if call and module and not places:
            call.unplaced[name] += 1
            place[2].append(str(min(call.unplaced[name], _MOST_CALLS)))
        before = self._keys_of(inputs, digest(place), module)
        for number, tensor in enumerate(outputs):
            node = Node(OPERATOR, name, module, tuple(line for line, _ in places), arguments=arguments)
            node.only_moves = name in _MOVES or tensor._is_view()
            node.backward_lines = backward_lines
            inner = self._makers.get(tensor)  # of a custom function's forward, or of what is changed in place
            self._add(key := digest(place, number), node, tensor, before | {inner} if inner else before)
            if inner and tensor._base is not None and any(tensor is given for given in inputs):
                self._trace.nodes[key].inputs |= {self._makers.get(tensor._base) or inner}
                self._makers[tensor._base] = key

    def _lines(self, most: int) -> list[tuple[Line, str]]:
        call = self._stack[-1] if self._stack else None
        return source_lines.running_lines(sys._getframe(), call and call.frame, call and call.forward, most)  # type: ignore[arg-type]

    def _keys_of(self, tensors: list[Tensor], taker: int, module: str) -> set[int]:
        """Those that no traced operator made become leaves."""
        keys = set()
        for number, tensor in enumerate(tensors):
            if not (key := self._makers.get(tensor)):
                self._add(key := digest(taker, LEAF, number), self._leaf(tensor, module), tensor, set())
            keys.add(key)
        return keys

    def _leaf(self, tensor: Tensor, module: str) -> Node:
        if isinstance(tensor, nn.Parameter):
            return Node(LEAF, "weight", module)
        if any(tensor is given for given in self._call.values()):
            return Node(LEAF, "samples", "")
        if tensor.requires_grad:
            return Node(LEAF, "received", "")
        held, owner, name = self._buffers.get(id(tensor), (None, module, ""))
        return Node(LEAF, f"buffer {name}", owner) if held is tensor else Node(LEAF, "tensor", module)

    def _add(self, key: int, node: Node, tensor: Tensor, inputs: set[int]) -> None:
        node = self._trace.nodes.setdefault(key, node)
        node.inputs |= inputs - {key}
        node.axes, real = tensor.ndim, self._real
        if node.kind != LEAF and not isinstance(tensor, nn.Parameter):
            self._makers[tensor] = key
        if not _in_backward() and node.name not in _UNFILLED:  # a recomputed block only shows its gradients
            self._pending.append((node, FORWARD, summarize(tensor, real)))
        if node.kind == LEAF:
            return
        if tensor.grad_fn is not None:
            number = tensor.output_nr
            tensor.grad_fn.register_prehook(lambda given: self._keep_gradient(node, real, given[number]))
        elif tensor.requires_grad and node.kind == INPUT and not _in_backward():  # a pipeline stage's input
            self._hooks.enter_context(
                tensor.register_hook(functools.partial(self._keep_gradient, node, real))
            )

    def _keep_gradient(self, node: Node, real: Tensor | None, gradient: Tensor | None) -> None:
        if gradient is not None and not self._is_done:
            with self._ours():
                self._pending.append((node, BACKWARD, summarize(gradient, real)))

    def add_findings(self, record: StepRecord, snapshot: Snapshot, loss_scale: float) -> None:
        """With several optimizers, the trace ends where the first of them steps."""
        with self._ours():
            if record.trace is None and not self._is_done:
                for node, direction, views in self._pending:
                    for view, (elements, width, sums) in views.items():
                        summary = Summary(elements, width, sums.cpu().numpy())
                        node.summaries.setdefault((direction, view), []).append(summary)
                record.trace = _without_dead_ends(self._trace)
        self._forget()


def _in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def _tensors(value: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)][:_MOST_TENSORS]


def _without_dead_ends(trace: Trace) -> Trace:
    """Only what leads to a module's output or has a gradient. Metrics do neither."""
    nodes = trace.nodes
    waiting = [key for key, node in nodes.items() if node.kind == OUTPUT or (BACKWARD, 0) in node.summaries]
    kept = set()
    while waiting:
        if (key := waiting.pop()) in nodes and key not in kept:
            kept.add(key)
            waiting += nodes[key].inputs
    trace.nodes = {key: node for key, node in nodes.items() if key in kept}
    for node in trace.nodes.values():
        node.inputs &= kept
    return trace
