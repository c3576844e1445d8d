"""The README.md that a push writes, and how a later push knows that nobody has edited it."""

import hashlib
import shlex
from pathlib import Path

from huggingface_hub import CardData

from gradsnap.golden.manifest import Manifest
from gradsnap.golden.summary import describe_golden, printable
from gradsnap.hub.uri import Uri

CARD_NAME = "README.md"

_ABOUT = (
    "A gradsnap golden is one recorded training step: its weights, batch, loss, logits and gradients, with\n"
    "measured tolerances. `snap verify` replays it under any parallel layout, kernel or precision.\n"
)
_SEAL = "<!-- Written by `snap push`, which leaves this file alone once it is edited. "


def golden_card(uri: Uri, folder: Path, manifest: Manifest) -> str:
    # Indented, not fenced, so that no text in a manifest can end the block.
    facts = "".join(f"    {printable(line)}\n" for line in describe_golden(folder, manifest))
    return _card(uri, uri.name, f"    snap verify {shlex.quote(str(uri))}\n\nThis one holds:\n\n{facts}")


def repository_card(uri: Uri) -> str:
    """For the front page of a repository whose goldens are in folders."""
    root = Uri(uri.repo_type, uri.repo_id, uri.revision, "")
    body = f"Each folder here with a `manifest.json` is one.\n\n    snap verify {root}/FOLDER\n"
    return _card(uri, uri.repo_id, body)


def is_generated(text: str) -> bool:
    return text == _sealed(text.rpartition(_SEAL)[0])


def _card(uri: Uri, title: str, body: str) -> str:
    # The dataset viewer would try to read the manifests as a table.
    metadata = CardData(tags=["gradsnap"], viewer=False if uri.repo_type == "dataset" else None)
    return _sealed(f"---\n{metadata.to_yaml()}\n---\n\n# {title}\n\n{_ABOUT}\n{body}\n")


def _sealed(text: str) -> str:
    return f"{text}{_SEAL}{hashlib.sha256(text.encode()).hexdigest()[:16]} -->\n"
