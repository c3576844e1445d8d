"""How a command's run is named in reports. Imports no torch."""

import shlex
from typing import Any

from gradsnap.api.settings import Matrix
from gradsnap.sources.command.command import Command


def describe_command(
    matrix: Matrix, command: Command, dtype: str | None, dropout: bool, resume: Command | None
) -> dict[str, Any]:
    """The fields of the run's report that are known before it starts."""
    text, flags = command.text, ["--dtype", dtype] if dtype else []
    options: dict[str, Any] = {"command": text}
    if resume:
        options["resume"] = resume.text
    if (feed := matrix.options.get("feed")) is not None:
        flags.append("--feed" if feed else "--no-feed")
        options["feed"] = feed
    if mapping := matrix.options.get("mapping"):
        flags += ["--mapping", mapping]
        options["mapping"] = mapping
    if dropout:
        flags.append("--dropout")
        options["dropout"] = True
    name = [matrix.golden.rstrip("/"), *flags]
    if resume:
        name += ["--resume", resume.text]
        flags += ["--resume", _from_here(resume)]
    words = ["snap", "verify", matrix.golden, *flags, *matrix.rule.flags(), *matrix.rerun_flags]
    again = shlex.quote(_from_here(command)) if command.folder or command.is_shell else command.shown
    return {
        "id": f"{shlex.join(name)} -- {text}",
        "golden": matrix.golden,
        "options": options,
        "rerun": f"{shlex.join(words)} -- {again}",
    }


def _from_here(command: Command) -> str:
    return f"cd {shlex.quote(command.folder)} && {command.shown}" if command.folder else command.shown
