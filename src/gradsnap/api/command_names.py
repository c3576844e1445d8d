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
    if matrix.options.get("feed"):
        flags.append("--feed")
        options["feed"] = True
    if mapping := matrix.options.get("mapping"):
        flags += ["--mapping", mapping]
        options["mapping"] = mapping
    if dropout:
        flags.append("--dropout")
        options["dropout"] = True
    if resume:
        flags += ["--resume", resume.text]
    words = ["snap", "verify", matrix.golden, *flags, *matrix.rule.flags(), *matrix.rerun_flags]
    elsewhere = f"cd {shlex.quote(command.folder)} && " if command.folder else ""
    quoted = shlex.quote(elsewhere + text) if elsewhere or command.words[:2] == ["sh", "-c"] else text
    name = shlex.join([matrix.golden.rstrip("/"), *flags])
    return {
        "id": f"{name} -- {text}",
        "golden": matrix.golden,
        "options": options,
        "rerun": f"{shlex.join(words)} -- {quoted}",
    }
