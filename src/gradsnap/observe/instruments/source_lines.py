"""The lines of the user's code that are running. The user's is all but torch's, Python's and our own."""

import ast
import functools
import inspect
import itertools
import linecache
import os
import sys
import sysconfig
import textwrap
import traceback
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any

import torch

from gradsnap.observe.trace import Line

_LONGEST_CALL = 16  # lines
_LIBRARIES = (os.path.dirname(torch.__file__) + os.sep, __file__.rpartition("observe")[0], "<frozen")


@functools.cache
def _is_users(file: str) -> bool:
    is_standard = file.startswith(sysconfig.get_path("stdlib")) and "-packages" not in file
    return not is_standard and not file.startswith(_LIBRARIES)


def _line(file: str, number: int) -> Line:
    return Line(os.path.abspath(file), number, linecache.getline(file, number).strip())


@functools.cache
def _position(file: str, code: CodeType, instruction: int) -> list[tuple[Line, str]]:
    """An expression's lines, the first last, each with a name that edits elsewhere in the file do not change."""
    first, last, start, stop = next(itertools.islice(code.co_positions(), instruction // 2, None))
    line = _line(file, first or code.co_firstlineno)
    if not line.text:
        return [(line, f"{code.co_name}:{line.number - code.co_firstlineno}:{start}")]
    indent = linecache.getline(file, line.number).index(line.text)
    twins = sum(_line(file, earlier).text == line.text for earlier in range(code.co_firstlineno, line.number))
    further = [_line(file, number) for number in range(line.number + 1, (last or 0) + 1)][:_LONGEST_CALL]
    name = f"{line.text}:{twins}:{(start or 0) - indent}:{(stop or 0) - indent}"
    return [*((other, other.text) for other in further), (line, name)]


def running_lines(
    frame: FrameType | None, outermost: FrameType | None, forward: CodeType | None, most: int
) -> list[tuple[Line, str]]:
    """Of up to `most` frames, the innermost last. They stop at the code `forward` or the frame `outermost`."""
    found: list[list[tuple[Line, str]]] = []
    while frame is not None and frame is not outermost and len(found) < most:
        if _is_users(file := frame.f_code.co_filename):
            found.append(_position(file, frame.f_code, frame.f_lasti))
        if frame.f_code is forward:
            break
        frame = frame.f_back
    return [place for expression in reversed(found) for place in expression]


def code_of(function: Any) -> CodeType | None:
    return getattr(inspect.unwrap(function), "__code__", None)


def definition_of(code: CodeType | None) -> Line | None:
    """The line of its `def`, past any decorators."""
    if code is None or not _is_users(code.co_filename):
        return None
    lines = (_line(code.co_filename, code.co_firstlineno + ahead) for ahead in range(20))
    first = _line(code.co_filename, code.co_firstlineno)
    return next((line for line in lines if "def " in line.text or "lambda" in line.text), first)


@functools.cache
def statements_of(function: Callable[..., Any]) -> tuple[Line, ...]:
    """Its `def`, and the first line of each simple statement. Empty if it is not the user's."""
    code = code_of(function)
    if code is None or (definition := definition_of(code)) is None:
        return ()
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(code)))
    except (OSError, SyntaxError):
        return (definition,)
    simple = (node for node in ast.walk(tree) if isinstance(node, ast.Assign | ast.AugAssign | ast.Return))
    numbers = sorted({code.co_firstlineno + node.lineno - 1 for node in simple})
    return (definition, *(_line(code.co_filename, number) for number in numbers))


def is_called_by(*endings: str) -> bool:
    """Whether a function of torch's whose name ends so is running."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    return any(f.f_code.co_name.endswith(endings) and not _is_users(f.f_code.co_filename) for f in frames)
