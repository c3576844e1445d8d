"""Put a conversation through the tokenizer's template, and find the assistant's tokens in it."""

import itertools
import operator
import re
from collections.abc import Sequence
from typing import Any

from jinja2 import TemplateError

from gradsnap.errors import InputError
from gradsnap.sources.builtin.data.examples import Chat, Row

_GENERATION_TAG = re.compile(r"{%-?\s*generation\s*-?%}")
_PLACEHOLDER = "\ue000\ue001"  # private-use characters, which no answer starts or ends with
_TEMPLATE_ERRORS = (TemplateError, TypeError, ValueError, LookupError)


class _Template:
    def __init__(self, tokenizer: Any, chat: Chat, where: str) -> None:
        self._tokenizer, self._chat = tokenizer, chat
        # A multimodal model's template may take only a list of parts, and write nothing for a string.
        turns, place = chat.turns, chat.scored[0] if chat.scored else len(chat.turns) - 1
        probe = [*turns[:place], {"role": turns[place]["role"], "content": _PLACEHOLDER}]
        errors = []
        for in_parts in (False, True):
            self._in_parts = in_parts
            try:
                if _PLACEHOLDER in self.apply(probe, tokenize=False):
                    return
            except _TEMPLATE_ERRORS as error:
                errors.append(error)
        if len(errors) == 2:
            raise errors[0]
        raise InputError(
            f"{where} turn {place + 1}, is left out by the tokenizer's chat template. Use a template that "
            'writes each turn\'s "content", or save the rows as "prompt" and "completion".'
        )

    def apply(self, turns: list[dict[str, Any]], **options: bool) -> Any:
        if self._in_parts:
            turns = [turn | {"content": [{"type": "text", "text": turn["content"]}]} for turn in turns]
        return self._tokenizer.apply_chat_template(turns, tools=self._chat.tools, **options)

    def span(self, place: int, whole: str) -> tuple[int, int] | None:
        """The characters of one answer, which are those that change when it is replaced, and its closing mark.

        Rendering the turns so far would not do, since many templates write the last turn differently.
        """
        turns = self._chat.turns
        so_far = [*turns[:place], {"role": "assistant", "content": _PLACEHOLDER}]
        try:
            replaced = self.apply(so_far + turns[place + 1 :], tokenize=False)
            closing = self.apply(so_far, tokenize=False).partition(_PLACEHOLDER)[2]
        except _TEMPLATE_ERRORS:  # such as a tool's result that now follows no call
            return None
        if _PLACEHOLDER not in replaced:
            return None
        start = _shared(whole, replaced)
        end = max(start, len(whole) - _shared(whole[::-1], replaced[::-1]))
        return start, end + _shared(whole[end:], closing)


def encode_chat(chat: Chat, tokenizer: Any, length: int, where: str) -> tuple[Row, bool]:
    """The row, which is right for its first `length` tokens, and whether the assistant's turns were found."""
    if not tokenizer.chat_template:
        raise InputError(
            f"{where} is a conversation, and the model's tokenizer has no chat template. Use the instruction-tuned "
            'model, put a chat_template.jinja beside the tokenizer, or save the rows as "prompt" and "completion".'
        )

    def tokens(text: str) -> list[int]:
        return tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]

    try:
        template = _Template(tokenizer, chat, where)
        answers = [place for place, turn in enumerate(chat.turns) if turn["role"] == "assistant"]
        tagged = _GENERATION_TAG.search(tokenizer.get_chat_template(tools=chat.tools))
        if tagged and tokenizer.is_fast and chat.scored == answers:
            marked = template.apply(chat.turns, return_dict=True, return_assistant_tokens_mask=True)
            return Row(marked["input_ids"], [*map(bool, marked["assistant_masks"])]), True
        whole = template.apply(chat.turns, tokenize=False)
    except _TEMPLATE_ERRORS as error:
        raise InputError(
            f"{where} is refused by the tokenizer's chat template: {str(error).rstrip('.')}. Correct the row."
        ) from None
    ids = tokens(whole)
    scored = [False] * len(ids)
    for place in chat.scored:
        if (span := template.span(place, whole)) is None:
            return Row(ids, [True] * len(ids)), False
        # Not by offsets, which tokenizers written in Python lack.
        start, end = (_shared(ids, tokens(whole[:edge])) for edge in span)
        scored[start:end] = [True] * (end - start)
        if end >= length:
            break
    return Row(ids, scored), True


def _shared(first: Sequence[Any], second: Sequence[Any]) -> int:
    """The length of the start that they have in common."""
    return sum(1 for _ in itertools.takewhile(bool, map(operator.eq, first, second)))
