"""Make an example of a record, whichever format it came in."""

from typing import Any

from gradsnap.errors import InputError
from gradsnap.sources.builtin.data.columns import choices, no_column, plain
from gradsnap.sources.builtin.data.conversations import chat_of, read_turns
from gradsnap.sources.builtin.data.examples import Chat, Example, Pair, Row
from gradsnap.sources.builtin.data.streams import Record
from gradsnap.sources.builtin.data.token_ids import row_of_ids
from gradsnap.sources.builtin.data.values import as_list, as_text, is_blank


def example_of(record: Record, column: str | None) -> Example | None:
    """None for an empty row."""
    where, fields = record.where, record.value
    if not isinstance(fields, dict):
        if column is not None:
            raise InputError(f'{where} has no columns, so it has no "{column}". Drop --column.')
        if not isinstance(fields, str | list):
            raise InputError(f'{where} has no "text" or "sequence" string. Add one.')
        content = _single(fields, {}, where, "the row")
        return None if content is None else Example(where, content)
    if not fields:
        return None
    chosen, *others = choices(fields, column) or [()]
    if not chosen:
        raise no_column(record, column)
    if record.in_table and column is None and others and plain(others[0][0]) in ("text", "sequence"):
        raise InputError(f'{where} has both "{chosen[0]}" and "{others[0][0]}". Choose one with --column.')
    beside = {
        plain(name): value for name, value in fields.items() if name not in chosen and not is_blank(value)
    }
    name, values = plain(chosen[0]), [fields[name] for name in chosen]
    if all(map(is_blank, values)):
        return None
    if len(chosen) == 2:
        make = _instruction if name == "instruction" else _pair
        content = None if is_blank(values[1]) else make(values, chosen, beside, where)
    else:
        nested = name in ("input_ids", "messages", "conversations", "conversation")
        value = as_list(values[0], where, chosen[0], nested) if nested or column else values[0]
        content = _single(value, beside, where, f'"{chosen[0]}"')
    return (
        None
        if content is None
        else Example(where, content, chosen, tuple(",".join(names) for names in others))
    )


def _single(value: Any, beside: dict[str, Any], where: str, what: str) -> str | Pair | Chat | Row | None:
    if is_blank(value):
        return None
    if isinstance(value, list) and isinstance(value[0], dict):
        return chat_of([], read_turns(value, where), beside, where)
    if isinstance(value, list) and isinstance(value[0], int | float):
        return row_of_ids(value, beside, where)
    if isinstance(value, list):
        raise InputError(
            f"{where} has a list as {what}, but not of token ids or turns. Put one row in each record."
        )
    return as_text(value, where, what)


def _pair(values: list[Any], names: tuple[str, ...], beside: dict[str, Any], where: str) -> Pair | Chat:
    prompt, completion = (
        "" if value is None else as_list(value, where, name, surely_a_list=False)
        for value, name in zip(values, names, strict=True)
    )
    if not isinstance(prompt, list) and not isinstance(completion, list):
        pair = Pair(as_text(prompt, where, f'"{names[0]}"'), as_text(completion, where, f'"{names[1]}"'))
        if "system" not in beside:
            return pair
    asked, answer = (
        read_turns(value if isinstance(value, list) else [{"role": role, "content": value}], where)
        for value, role in ((prompt, "user"), (completion, "assistant"))
    )
    if answer[: len(asked)] == asked:  # preference sets repeat the prompt in each answer
        answer = answer[len(asked) :]
    return chat_of(asked, answer, beside, where)._replace(
        needs_template=list in (type(prompt), type(completion))
    )


def _instruction(values: list[Any], names: tuple[str, ...], beside: dict[str, Any], where: str) -> Chat:
    parts = (values[0], beside.get("input"), beside.get("context"))
    asked = "\n\n".join(
        as_text(part, where, "the instruction or its input") for part in parts if not is_blank(part)
    )
    history = as_list(beside.get("history", []), where, "history")
    if not isinstance(history, list) or not all(
        isinstance(pair, list) and len(pair) == 2 for pair in history
    ):
        raise InputError(f'{where} has a "history" that is not a list of [prompt, answer] pairs. Correct it.')
    texts = [*(text for pair in history for text in pair), asked, as_text(values[1], where, f'"{names[1]}"')]
    turns = read_turns(
        [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(texts)], where
    )
    return chat_of(turns[:-1], turns[-1:], beside, where)._replace(needs_template=False)
