"""Each node may read its own copy of a golden. They must all be the same one."""

import socket
from typing import Any

from gradsnap.errors import InputError
from gradsnap.launch import collective

_MOST_HOSTS = 4


def require_same_golden(source: str, digest: str, date: str | None) -> None:
    """Collective. `date` is when this rank's copy was recorded, which helps to tell the stale one."""
    copies: dict[str, list[tuple[Any, ...]]] = {}
    for rank, (held, *facts) in enumerate(collective.gather((digest, socket.gethostname(), source, date))):
        copies.setdefault(held, []).append((rank, *facts))
    if len(copies) == 1:
        return
    lines = []
    # The commonest copy, or else rank 0's, is taken for the right one.
    for held in sorted(copies, key=lambda held: -len(copies[held])):
        ranks, hosts, sources, dates = zip(*copies[held], strict=True)
        names = list(dict.fromkeys(hosts))
        where = ", ".join(names if len(names) <= _MOST_HOSTS else [*names[:_MOST_HOSTS], "..."])
        recorded = f", recorded {dates[0]}" if dates[0] else ""
        lines.append(f"{collective.name_ranks(ranks)} on {where} ({sources[0]}, {held[:19]}{recorded})")
    raise InputError(
        f"A copy of the golden is stale, so nothing was compared: that of {' and of '.join(lines[1:])} is not "
        f"that of {lines[0]}. Copy the right one to every node, or pin an hf:// URI to a commit."
    )
