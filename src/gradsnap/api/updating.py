"""Plan how to record goldens again, each with its own settings. Imports no torch."""

import os
from pathlib import Path
from typing import Any

from gradsnap.api.config import DEFAULT_PATH, Project
from gradsnap.api.settings import DEFAULT_TIMEOUT
from gradsnap.api.verifying import verify
from gradsnap.errors import InputError
from gradsnap.golden.manifest import Manifest
from gradsnap.golden.optimizers import CUSTOM
from gradsnap.golden.redaction import HIDDEN, redact
from gradsnap.golden.task_kinds import TASKS
from gradsnap.hub.locate import locate
from gradsnap.hub.uri import is_uri
from gradsnap.judge.rules import Rule
from gradsnap.sources.builtin.recording.inheriting import calibrated
from gradsnap.sources.builtin.recording.request import Request
from gradsnap.sources.builtin.registry import BACKEND_NAMES
from gradsnap.sources.command.command import Command


def plan_updates(
    project: Project, names: tuple[str, ...], given: dict[str, Any]
) -> tuple[dict[Path, Request], list[str]]:
    """Every refusal comes before any golden is replaced. Also returns those on the Hub, which are left alone."""
    configured = project.config.goldens or project.config.matrix
    if not names and not configured:
        raise InputError(
            f"No golden was named, and no {DEFAULT_PATH} lists any. Name one: snap update GOLDEN."
        )
    matrices = project.matrices((), {}, Rule()) if configured else []
    sources = dict.fromkeys(m.golden for m in (project.matrices(names, {}, Rule()) if names else matrices))
    remote = [source for source in sources if is_uri(source)]
    if remote and (names or len(remote) == len(sources)):
        raise InputError(
            f"{remote[0]} is on the Hub. Fetch it with `snap pull`, update that, and `snap push` it."
        )
    requests = {}
    for source in (source for source in sources if source not in remote):
        options = [m.options for m in matrices if os.path.realpath(m.golden) == os.path.realpath(source)]
        manifest = locate(source)[1]
        if manifest.command is None:
            requests[Path(source)] = _replay(source, manifest, options, given)
        else:
            command = _reference(source, manifest.command.text, project, options, given["timeout"])
            requests[Path(source)] = Request(
                command=command,
                steps=manifest.steps,
                calibrate=calibrated(manifest),
                timeout=given["timeout"],
                sketch=manifest.sketched,
            )
    return requests, remote


def _replay(source: str, manifest: Manifest, options: list[dict[str, Any]], given: dict[str, Any]) -> Request:
    old = manifest.reference
    if old.get("backend") not in BACKEND_NAMES:
        raise InputError(
            f"{source} was recorded with a backend of your own, and a golden never names code. "
            f"Use: snap record --from {source} --out {source} --force --backend FILE.py:NAME"
        )
    case = _code("case", source, options, given) if TASKS[manifest.task.kind].from_case else None
    is_custom = manifest.optimizer is not None and manifest.optimizer.name == CUSTOM
    # A case may bring its optimizer with it.
    needs_optimizer = is_custom and (not case or any(entry.get("optimizer") for entry in (given, *options)))
    return Request(
        from_golden=source,
        case=case,
        optimizer={"name": _code("optimizer", source, options, given)} if needs_optimizer else {},
        seed=old.get("seed", 0),
        backend=old["backend"],
        dtype=None if old.get("dtype") == "fp64" else old.get("dtype"),
        device=given["device"] or old.get("device"),
        strategy=old.get("strategy", "single"),
        nproc=old.get("nproc", 1),
        split=manifest.task.split if manifest.task.split > 1 else None,
        link_weights=manifest.links_weights,
        trust_remote_code=given["trust_remote_code"],
    )


def _code(name: str, source: str, options: list[dict[str, Any]], given: dict[str, Any]) -> str:
    found = {given[name]} if given[name] else {entry[name] for entry in options if name in entry}
    if len(found) != 1:
        raise InputError(
            f"{source} was recorded with your own {name}, and {DEFAULT_PATH} names {len(found) or 'none'} for it. "
            f"Give the one that you trust with --{name} FILE.py:NAME."
        )
    return found.pop()


def _reference(
    source: str, recorded: str, project: Project, options: list[dict[str, Any]], timeout: float | None
) -> Command:
    """A matrix's command is under test, so it becomes the reference only if it is the one that was recorded."""
    tested = [entry["command"] for entry in options if "command" in entry]
    same = project.references(source) or [c for c in tested if recorded in (c.typed, c.shown)]
    commands = same or [c for c in tested if redact(c.typed, None) == redact(recorded, None)]
    problem = "a golden never runs one"
    if len({tuple(command.words) for command in commands}) == 1:
        command = commands[0]
        if same or (command.text == recorded and HIDDEN not in recorded):
            return command
        # A hidden value may be what makes this one a candidate, so it must show that it computes the same.
        if verify(source, command=command, timeout=timeout or DEFAULT_TIMEOUT):
            return command
        problem = "the matrix's may be another, for it does not pass and the golden hides some values"
    raise InputError(
        f"{source} was recorded from a command, and {problem}. Give it one `reference` in a "
        f"[[matrix]] of {project.path or DEFAULT_PATH}. It was recorded from: {redact(recorded)}"
    )
