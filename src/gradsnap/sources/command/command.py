"""A user's command line. Imports no torch."""

import os
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass

from gradsnap.errors import InputError
from gradsnap.golden.redaction import mask, mask_words, redact


@dataclass(frozen=True)
class Command:
    """Text is run by the shell, and a list of words as it is."""

    given: str | Sequence[str | os.PathLike[str]]
    folder: str | None = None  # to run it in

    def __post_init__(self) -> None:
        if not (self.given.strip() if isinstance(self.given, str) else self.given):
            raise InputError("The command is empty. Give one after --, as in: -- python train.py")

    @property
    def words(self) -> list[str]:
        if isinstance(self.given, str):
            return ["sh", "-c", self.given]
        words = list(map(str, self.given))
        if len(words) == 1 and " " in words[0] and not os.path.exists(words[0]):  # all of it in quotes
            return ["sh", "-c", words[0]]
        return ["env", *words] if re.match(r"\w+=", words[0]) else words

    @property
    def is_shell(self) -> bool:
        return len(self.words) == 3 and self.words[:2] == ["sh", "-c"]

    @property
    def typed(self) -> str:
        """With all its secrets, so never to be shown or stored."""
        return self.words[2] if self.is_shell else shlex.join(map(str, self.given))

    @property
    def text(self) -> str:
        """For goldens and reports: only what is plainly harmless."""
        return redact(self.typed, self.folder or ".")

    @property
    def shown(self) -> str:
        """For the terminal: all but what looks like a secret."""
        return mask(self.typed) if self.is_shell else mask_words(map(str, self.given))
