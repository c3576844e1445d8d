"""Choose the columns that a row is made of."""

from collections.abc import Iterable
from typing import Any

from gradsnap.errors import InputError, suggest
from gradsnap.sources.builtin.data.examples import listed, shorten
from gradsnap.sources.builtin.data.streams import Record

# In order of preference.
_SCHEMAS = (
    ("text",),
    ("sequence",),
    ("input_ids",),
    ("messages",),
    ("conversations",),
    ("conversation",),
    ("prompt", "completion"),
    ("prompt", "response"),
    ("instruction", "output"),
    ("instruction", "response"),
)
TARGET_MASKS = ("completion_mask", "assistant_masks", "loss_mask")
_COMPANIONS = ("attention_mask", "labels", *TARGET_MASKS, "input", "context", "history", "system", "tools")


def plain(name: str) -> str:
    return name.strip().lower()


def choices(names: Iterable[str], column: str | None) -> list[tuple[str, ...]]:
    """Each set of these columns that makes a row, the best first. An exact name wins over another spelling."""
    exact = {name: name for name in names}
    spelled = {plain(name): name for name in exact}
    schemas = _SCHEMAS if column is None else ((column,), tuple(column.split(",", 1)))
    found = [tuple(exact[name] for name in schema) for schema in schemas if exact.keys() >= {*schema}]
    found += [
        tuple(spelled[plain(name)] for name in schema)
        for schema in schemas
        if spelled.keys() >= {*map(plain, schema)}
    ]
    return list(dict.fromkeys(found))


def columns_to_read(names: list[str], column: str | None) -> list[str]:
    chosen = next(iter(choices(names, column)), names[:1])
    return [name for name in dict.fromkeys(names) if name in chosen or plain(name) in _COMPANIONS]


def is_part_of_a_row(value: Any) -> bool:
    """A token id or a turn, as against a whole row."""
    if isinstance(value, dict):
        return not choices(value, None) and any(
            {*keys} <= value.keys() for keys in (("role", "content"), ("from", "value"))
        )
    return type(value) is int


def no_column(record: Record, column: str | None) -> InputError:
    names = [name for name in record.value if name]
    shown = listed([repr(shorten(name, 30)) for name in names], 12)
    has = f"The header names {shown}" if record.in_table else f"It has {shown}"
    if column is not None:
        return InputError(f'{record.where} has no "{column}" (--column).{suggest(column, names)} {has}.')
    fix = ", or add a header if that is a row" if record.in_table else ""
    if any(
        isinstance(value, list) and value and isinstance(value[0], dict) for value in record.value.values()
    ):
        fix = ". If the rows are a list inside this object, save that list alone"
    return InputError(
        f'{record.where} has no "text" or "sequence", nor messages, a prompt and completion, or input_ids. '
        f"{has}. Choose with --column NAME or --column PROMPT,COMPLETION{fix}."
    )
