"""Make an example of a record, whichever format it came in."""

from typing import Any

from gradsnap.errors import InputError
from gradsnap.sources.builtin.data.columns import TARGET_MASKS, choices, no_column, plain
from gradsnap.sources.builtin.data.examples import (
    Chat,
    Example,
    Pair,
    Row,
    as_list,
    as_text,
    is_blank,
    shorten,
)
from gradsnap.sources.builtin.data.streams import Record

_NO_LABEL = -100
_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool", "ipython", "function")},
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bard", "bing", "model", "bot", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "function_response"), "tool"),
}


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
    return None if content is None else Example(where, content, chosen, tuple(map(",".join, others)))


def _single(value: Any, beside: dict[str, Any], where: str, what: str) -> str | Pair | Chat | Row | None:
    if is_blank(value):
        return None
    if isinstance(value, list) and isinstance(value[0], dict):
        return _chat_of([], _read_turns(value, where), beside, where)
    if isinstance(value, list) and isinstance(value[0], int | float):
        return _row_of_ids(value, beside, where)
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
        _read_turns(value if isinstance(value, list) else [{"role": role, "content": value}], where)
        for value, role in ((prompt, "user"), (completion, "assistant"))
    )
    if answer[: len(asked)] == asked:  # preference sets repeat the prompt in each answer
        answer = answer[len(asked) :]
    return _chat_of(asked, answer, beside, where)._replace(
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
    turns = _read_turns(
        [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(texts)], where
    )
    return _chat_of(turns[:-1], turns[-1:], beside, where)._replace(needs_template=False)


def _chat_of(
    prompt: list[dict[str, Any]], rest: list[dict[str, Any]], beside: dict[str, Any], where: str
) -> Chat:
    if "system" in beside and not any(turn["role"] == "system" for turn in prompt + rest):
        prompt = [*_read_turns([{"role": "system", "content": beside["system"]}], where), *prompt]
    scored = [
        place
        for place, turn in enumerate(rest, len(prompt))
        if turn["role"] == "assistant" and turn.get("weight") != 0
    ]
    return Chat(prompt + rest, scored, as_list(beside.get("tools"), where, "tools") or None)


def _read_turns(values: list[Any], where: str) -> list[dict[str, Any]]:
    turns = []
    for number, value in enumerate(values, 1):
        # Parquet gives every turn the fields of all.
        turn = (
            {key: item for key, item in value.items() if item is not None} if isinstance(value, dict) else {}
        )
        role, content = turn.pop("role", turn.pop("from", None)), turn.pop("content", turn.pop("value", None))
        if role is None or (content is None and not {"tool_calls", "content", "value"} & value.keys()):
            raise InputError(
                f'{where} turn {number}, lacks "role" and "content", or "from" and "value". Add them.'
            )
        if (known := _ROLES.get(plain(str(role)))) is None:
            raise InputError(
                f"{where} turn {number}, has the role {role!r}. Use system, user, assistant or tool."
            )
        parts = content if isinstance(content, list) else [] if content is None else [content]
        texts = [_text_of_part(part, f"{where} turn {number},") for part in parts]
        turns.append(turn | {"role": known, "content": "".join(texts)})
    return turns


def _text_of_part(part: Any, where: str) -> str:
    if isinstance(part, dict):
        if (kind := part.get("type") or "text") not in ("text", "input_text", "output_text"):
            raise InputError(f"{where} holds a part of type {kind!r}, and only text is read. Use --case.")
        part = part.get("text")
    return as_text(part, where, "its content")


def _row_of_ids(values: list[Any], beside: dict[str, Any], where: str) -> Row | None:
    def numbers(name: str, items: list[Any], allowed: range) -> list[int]:
        if len(items) != len(values):
            raise InputError(
                f'{where} has {len(values)} token ids and {len(items)} of "{name}". Give one for each.'
            )
        for item in items:
            if not (isinstance(item, int | float) and item % 1 == 0 and int(item) in allowed):
                raise InputError(f'{where} has {shorten(repr(item))} in "{name}". Correct it.')
        return [int(item) for item in items]

    def companion(name: str, default: list[int], allowed: range = range(2)) -> list[int]:
        items = as_list(beside.get(name, default), where, name)
        if not isinstance(items, list):
            raise InputError(
                f'{where} has one "{name}" for the row, not one for each token. Remove the column.'
            )
        return default if items is default else numbers(name, items, allowed)

    ids, ones = numbers("input_ids", values, range(2**31)), [1] * len(values)
    labels = companion("labels", ids, range(_NO_LABEL, 2**31))
    masks = [companion(name, ones) for name in TARGET_MASKS]
    real = [place for place, kept in enumerate(companion("attention_mask", ones)) if kept]
    if wrong := [place for place in real if labels[place] not in (ids[place], _NO_LABEL)]:
        raise InputError(
            f"{where} has the label {labels[wrong[0]]} for the token {ids[wrong[0]]}. Here a label is its own token, "
            "unshifted, or -100. For other labels, give a .safetensors file."
        )
    scored = [labels[place] != _NO_LABEL and all(mask[place] for mask in masks) for place in real]
    return Row([ids[place] for place in real], scored) if real else None
