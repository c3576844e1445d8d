"""What a row may be: a text, a prompt and its completion, a conversation, or token ids; and checks of their values."""

import ast
import contextlib
import json
import re
from typing import Any, NamedTuple

from gradsnap.errors import InputError

_WRITTEN_TURNS = re.compile(r"""\s*\[\s*{\s*["'](role|content|from|value)["']\s*:""")
_SURROGATE = re.compile("[\ud800-\udfff]")


class Pair(NamedTuple):
    prompt: str
    completion: str


class Chat(NamedTuple):
    turns: list[dict[str, Any]]
    scored: list[int]  # the turns that are targets
    tools: list[Any] | None = None
    needs_template: bool = True  # an instruction and its output can do without


class Row(NamedTuple):
    ids: list[int]
    scored: list[bool]  # for each token, whether it may be a target


class Example(NamedTuple):
    where: str
    content: str | Pair | Chat | Row
    columns: tuple[str, ...] = ()
    passed_over: tuple[str, ...] = ()  # other columns that would have made a row


def describe(content: str | Pair | Chat | Row) -> str:
    if isinstance(content, Pair):
        return f"the prompt {describe(content.prompt)}, then {describe(content.completion)}"
    if isinstance(content, Chat):
        return listed([f"{turn['role']} {describe(turn['content'])}" for turn in content.turns], 3)
    return shorten(str(content.ids[:30])) if isinstance(content, Row) else repr(shorten(content))


def is_blank(value: Any) -> bool:
    return value is None or value == [] or (isinstance(value, str) and (not value or value.isspace()))


def as_list(value: Any, where: str, name: str, surely_a_list: bool = True) -> Any:
    """A list that was saved as a string, as it is in a CSV cell. pandas writes Python's notation."""
    if not isinstance(value, str) or not (surely_a_list or _WRITTEN_TURNS.match(value)):
        return value
    for parse in (json.loads, ast.literal_eval):
        with contextlib.suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            if isinstance(parsed := parse(value.strip()), list):
                return parsed
    raise InputError(
        f'{where} has {shorten(value)!r} as "{name}", which is not a list. Save it as a JSON list.'
    )


def as_text(value: Any, where: str, what: str) -> str:
    if not isinstance(value, str):
        raise InputError(
            f"{where} has {shorten(repr(value))} as {what}, which is not text. Correct it, or use --column."
        )
    if not value.isascii() and _SURROGATE.search(value):  # tokenizers raise a bare TypeError on these
        raise InputError(f"{where} has half of a \\u surrogate pair. Remove it.")
    return value


def shorten(text: str, most: int = 60) -> str:
    return text if len(text) <= most else f"{text[:most]}..."


def listed(items: list[str], most: int) -> str:
    return ", ".join(items if len(items) <= most else [*items[:most], "..."])
