"""hf://[datasets/]ORG/REPO[@REVISION]/PATH, parsed without importing huggingface_hub."""

import dataclasses
import re
from dataclasses import dataclass
from urllib.parse import quote, unquote

from gradsnap.errors import InputError

DEFAULT_REVISION = "main"
COMMIT = re.compile(r"[0-9a-f]{40}")

# One slash is enough, because Path("hf://x") is "hf:/x".
_SCHEME = re.compile(r"hf://?")
_NAME = re.compile(r"(?!.*(--|\.\.))\w([\w.-]{0,94}\w)?", re.ASCII)
_PARTS = re.compile(
    r"(?:(?P<kind>datasets|models|spaces|buckets)/)?+(?P<owner>[^/@]+)/(?P<repo>[^/@]+)"
    r"(?:@(?P<revision>refs/pr/\d+|[^/]*))?(?:/(?P<path>.*))?"
)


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
    def refuse(cause: str) -> InputError:
        return InputError(
            f"{text!r} is not a golden's URI: {cause}. Write hf://[datasets/]ORG/REPO[@REVISION]/PATH."
        )

    scheme = _SCHEME.match(text)
    if not scheme:
        raise refuse("it does not start with hf://")
    parts = _PARTS.fullmatch(text[scheme.end() :].rstrip("/"))
    if not parts:
        raise refuse("it does not name an owner and a repository")
    if parts["kind"] in ("spaces", "buckets"):
        raise refuse("a golden lives in a model or dataset repository")
    for name in (parts["owner"], parts["repo"]):
        if not _NAME.fullmatch(name):
            raise refuse(f"the Hub does not allow the name {name!r}")
    revision = DEFAULT_REVISION if parts["revision"] is None else unquote(parts["revision"])
    # Both become paths inside the cache.
    if not _is_plain_path(revision):
        raise refuse(f"{revision!r} is not a branch, tag or commit")
    if parts["path"] and not _is_plain_path(parts["path"]):
        raise refuse(f"{parts['path']!r} is not a plain path inside the repository")
    repo_type = "dataset" if parts["kind"] == "datasets" else "model"
    return Uri(repo_type, f"{parts['owner']}/{parts['repo']}", revision, parts["path"] or "")


def _is_plain_path(text: str) -> bool:
    return text.isprintable() and "\\" not in text and not {"", ".", "..", ".git"} & set(text.split("/"))
