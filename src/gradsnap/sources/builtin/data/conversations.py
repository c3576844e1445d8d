"""Bring a conversation's turns, however they are spelled, to the form that chat templates take."""

from typing import Any

from gradsnap.errors import InputError
from gradsnap.sources.builtin.data.columns import plain
from gradsnap.sources.builtin.data.examples import Chat
from gradsnap.sources.builtin.data.values import as_list, as_text

_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool", "ipython", "function")},
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bard", "bing", "model", "bot", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "function_response"), "tool"),
}


def chat_of(
    prompt: list[dict[str, Any]], rest: list[dict[str, Any]], beside: dict[str, Any], where: str
) -> Chat:
    if "system" in beside and not any(turn["role"] == "system" for turn in prompt + rest):
        prompt = [*read_turns([{"role": "system", "content": beside["system"]}], where), *prompt]
    scored = [
        place
        for place, turn in enumerate(rest, len(prompt))
        if turn["role"] == "assistant" and turn.get("weight") != 0
    ]
    return Chat(prompt + rest, scored, as_list(beside.get("tools"), where, "tools") or None)


def read_turns(values: list[Any], where: str) -> list[dict[str, Any]]:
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
