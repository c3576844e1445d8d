"""Turn examples into rows of tokens."""

import re
from functools import cached_property
from typing import Any, NamedTuple

from gradsnap.errors import InputError
from gradsnap.sources.builtin.data.examples import Chat, Example, Pair, Row
from gradsnap.sources.builtin.data.templates import encode_chat

_RESIDUES = re.compile(r"[A-Za-z*.\s-]+")


class Encoded(NamedTuple):
    row: Row
    truncated: bool
    upper_cased: bool
    prompt_scored: bool  # because the assistant's turns could not be found


class Encoder:
    def __init__(self, tokenizer: Any, length: int) -> None:
        self._tokenizer, self._length = tokenizer, length
        # Tokenizing takes a hundred bytes a character, so it gets only this many: far more than `length` tokens.
        self._keep = max(2**16, 32 * length)
        self._clipped = self._upper_cased = False

    def encode(self, example: Example) -> Encoded:
        content, length, found = example.content, self._length, True
        self._clipped = self._upper_cased = False
        if isinstance(content, Row):
            row = content
        elif self._tokenizer is None:
            raise InputError(
                f"{example.where} needs a tokenizer, and none could be loaded for the model. Give rows of "
                "input_ids, or a .safetensors file with input_ids, attention_mask and labels."
            )
        elif isinstance(content, str):
            row = self._text(content)
        elif isinstance(content, Pair):
            row = self._pair(*map(self._prepare, content))
        elif content.needs_template or self._tokenizer.chat_template:
            row, found = encode_chat(self._start_of(content), self._tokenizer, length, example.where)
        else:
            *prompt, answer = (self._prepare(turn["content"]) for turn in content.turns)
            row = self._pair("".join(f"{text}\n\n" for text in prompt), answer)
        truncated = self._clipped or len(row.ids) > length
        return Encoded(Row(row.ids[:length], row.scored[:length]), truncated, self._upper_cased, not found)

    def _tokens(self, text: str, special: bool = False) -> list[int]:
        return self._tokenizer(text, add_special_tokens=special, verbose=False)["input_ids"]

    @cached_property
    def _knows_only_capitals(self) -> bool:
        unknown = self._tokenizer.unk_token_id
        return all(unknown in self._tokens(c.lower()) and unknown not in self._tokens(c) for c in "ACGT")

    def _prepare(self, text: str, from_end: bool = False) -> str:
        self._clipped |= len(text) > self._keep
        text = text[-self._keep :] if from_end else text[: self._keep]
        if self._knows_only_capitals and _RESIDUES.fullmatch(text) and text != text.upper():
            self._upper_cased, text = True, text.upper()
        return text

    def _text(self, text: str) -> Row:
        text = self._prepare(text, from_end=self._tokenizer.truncation_side == "left")
        self._clipped |= len(self._tokens(text, special=True)) > self._length
        ids = self._tokenizer(text, truncation=True, max_length=self._length)["input_ids"]
        return Row(ids, [True] * len(ids))

    @cached_property
    def _wrapping(self) -> tuple[list[int], list[int]]:
        """The special tokens that the tokenizer puts before and after a text."""
        bare, wrapped = self._tokens("A"), self._tokens("A", special=True)
        start = next(i for i in range(len(wrapped) + 1) if wrapped[i : i + len(bare)] == bare)
        return wrapped[:start], wrapped[start + len(bare) :]

    def _pair(self, prompt: str, completion: str) -> Row:
        (before, after), end = self._wrapping, self._tokenizer.eos_token_id
        asked, ids = self._tokens(prompt), self._tokens(prompt + completion)
        if ids[: len(asked)] != asked:  # a token spans the two, and could be neither masked nor scored
            ids = asked + self._tokens(completion)
        if ids[: len(before)] == before:
            before = []
        if end is not None and ids[-1:] == [end]:
            after = []
        elif end is not None and not after:
            ids = [*ids, end]
        room = max(0, self._length - len(before) - len(after))
        self._clipped |= len(ids) > room
        scored = [place >= len(asked) for place in range(len(ids))][:room]
        return Row(before + ids[:room] + after, [False] * len(before) + scored + [any(scored)] * len(after))

    def _start_of(self, chat: Chat) -> Chat:
        turns, size = list[dict[str, Any]](), 0
        for turn in chat.turns:
            if size > self._keep:
                self._clipped = True
                break
            turns.append(turn | {"content": self._prepare(turn["content"])})
            size += len(turn["content"])
        return chat._replace(turns=turns, scored=[place for place in chat.scored if place < len(turns)])
