"""What a row may be: a text, a prompt and its completion, a conversation, or token ids."""

from typing import Any, NamedTuple

from gradsnap.sources.builtin.data.values import shorten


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
        shown = [f"{turn['role']} {describe(turn['content'])}" for turn in content.turns[:3]]
        return ", ".join(shown) + ", ..." * (len(content.turns) > 3)
    return shorten(str(content.ids[:30])) if isinstance(content, Row) else repr(shorten(content))
