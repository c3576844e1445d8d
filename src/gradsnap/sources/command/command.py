"""A user's command line. Imports no torch."""

import os
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass

from gradsnap.errors import InputError

_SECRET = r"(?:[\w.]+[-_.])*(?:token|(?:api|access|secret)?key|secret|passw(?:or)?d|pass|auth|credentials?)"
_VALUE = r"""(?:'[^']*'|"[^"]*"|[^\s'"]+)"""
_SECRETS = (
    re.compile(rf"(?i)((?<![\w-])--?{_SECRET}(?:=|\s+(?!-))){_VALUE}"),
    re.compile(rf"(?i)((?<![\w.-]){_SECRET}(?:_ID)?=){_VALUE}"),
    re.compile(rf"""(?i)("{_SECRET}"\s*:\s*){_VALUE}"""),
    re.compile(r"(://)[^/\s@]+(?=@)"),
    re.compile(r"(?i)(\bBearer\s+|[?&](?:sig|signature|X-Amz-\w+)=)[^\s'\"&]+"),
    re.compile(r"()\b(?:hf_|ghp_|github_pat_|sk-|AKIA)[A-Za-z0-9_-]{16,}"),
)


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
    def text(self) -> str:
        """For people, and without what looks like a secret."""
        text = self.words[2] if self.words[:2] == ["sh", "-c"] else shlex.join(map(str, self.given))
        for secret in _SECRETS:
            text = secret.sub(r"\1***", text)
        return text
