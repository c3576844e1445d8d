"""hf://[datasets/]ORG/REPO[@REVISION]/PATH: where a golden lives on the Hub."""

import dataclasses
import re
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote

from gradsnap.environment import require_package
from gradsnap.errors import InputError

DEFAULT_REVISION = "main"
COMMIT = re.compile(r"[0-9a-f]{40}")

# One slash is enough, because Path("hf://x") is "hf:/x".
_SCHEME = re.compile(r"hf://?")


@dataclass(frozen=True)
class Uri:
    repo_type: str  # model or dataset
    repo_id: str
    revision: str
    path: str  # of the golden's folder; empty for the repository's root

    def __str__(self) -> str:
        kind = "datasets/" if self.repo_type == "dataset" else ""
        revision = "" if self.revision == DEFAULT_REVISION else "@" + quote(self.revision, safe="")
        return f"hf://{kind}{self.repo_id}{revision}/{self.path}".removesuffix("/")

    @property
    def is_pinned(self) -> bool:
        return bool(COMMIT.fullmatch(self.revision))

    @property
    def name(self) -> str:
        return (self.path or self.repo_id).rpartition("/")[2]

    @property
    def repo(self) -> dict[str, Any]:
        """The arguments by which huggingface_hub's functions name the repository at this revision."""
        return {"repo_id": self.repo_id, "repo_type": self.repo_type, "revision": self.revision}

    def at(self, revision: str) -> "Uri":
        return dataclasses.replace(self, revision=revision)

    def same_place(self, other: "Uri") -> bool:
        """Whatever the revisions. The Hub ignores case in a repository's name, but not in a path."""
        mine, theirs = ((uri.repo_type, uri.repo_id.lower(), uri.path) for uri in (self, other))
        return mine == theirs

    def file(self, name: str) -> str:
        return f"{self.path}/{name}" if self.path else name


def is_uri(text: str) -> bool:
    return bool(_SCHEME.match(text))


def parse_uri(text: str) -> Uri:
    require_package("huggingface_hub", "A golden on the Hub")
    from huggingface_hub import errors, parse_hf_uri  # slow, and a local golden needs only is_uri

    def refuse(cause: str) -> InputError:
        return InputError(
            f"{text!r} is not a golden's URI: {cause}. Write hf://[datasets/]ORG/REPO[@REVISION]/PATH."
        )

    if not is_uri(text):
        raise refuse("it does not start with hf://")
    try:
        parts = parse_hf_uri(_SCHEME.sub("hf://", text, count=1))
    except errors.HfUriError as error:
        raise refuse(error.msg.rstrip(". ")) from None
    if parts.type not in ("model", "dataset"):
        raise refuse("a golden lives in a model or dataset repository")
    uri = Uri(parts.type, parts.id, parts.revision or DEFAULT_REVISION, parts.path_in_repo)
    # Both become paths inside the cache.
    if not _is_plain_path(uri.revision):
        raise refuse(f"{uri.revision!r} is not a branch, tag or commit")
    if uri.path and not _is_plain_path(uri.path):
        raise refuse(f"{uri.path!r} is not a plain path inside the repository")
    return uri


def _is_plain_path(text: str) -> bool:
    return text.isprintable() and "\\" not in text and not {"", ".", "..", ".git"} & set(text.split("/"))
