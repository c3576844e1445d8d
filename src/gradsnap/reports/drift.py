"""What changed between two JSON reports."""

import json
import math
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gradsnap.environment import environment_changes
from gradsnap.errors import InputError
from gradsnap.golden.redaction import mask, redact
from gradsnap.golden.schema import check_version, decode
from gradsnap.golden.summary import plural
from gradsnap.judge.results import Check
from gradsnap.reports.json_report import SCHEMA_VERSION
from gradsnap.reports.report import percent

# A tensor has moved if its share of its tolerance grew by this much, and by this factor.
_LEAST_STEP, _LEAST_FACTOR = 0.05, 1.25
_MOST_TENSORS = 5  # for each run


@dataclass
class Run:
    id: str
    golden: str
    device: str | None
    verdict: str
    environment: dict[str, str]
    usages: dict[str, float]  # each tensor's largest share of a tolerance
    outline: str = ""  # of a command's name: what is left of it on any machine

    @property
    def settings(self) -> str:
        words = (self.outline or self.id).removeprefix(self.golden.rstrip("/")).split()
        return " ".join(word for word in words if word != self.device)


def read_runs(path: Path) -> list[Run]:
    try:
        fields = json.loads(path.read_bytes())
        check_version(path, fields, "schema", SCHEMA_VERSION)
        return [_run(run) for run in fields["runs"]]
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error).rstrip(".")
        raise InputError(
            f"{path} is not a report: {cause}. Give a file that `snap verify --json` wrote."
        ) from None


def _run(fields: dict[str, Any]) -> Run:
    checks = {tensor["name"]: tensor["checks"] for tensor in fields["tensors"]}
    checks |= {check["name"]: [check] for check in fields["checks"]}
    usages = {name: max(map(_usage, found)) for name, found in checks.items() if found}
    named = {name: fields[name] for name in ("id", "golden", "device", "verdict", "environment")}
    run = decode(Run, named | {"usages": usages})
    options = fields.get("options", {})
    if "command" in options:
        # A report of 0.1 has whole commands in its names, and must still pair with one that hides their values.
        flags, _, command = re.sub(r" #\d+$", "", run.id).partition(" -- ")
        resume = decode(str, options.get("resume", ""), "resume")
        run.outline = " ".join(
            [flags.partition(" --resume ")[0], redact(resume, None), "--", redact(command, None)]
        )
        run.id = mask(run.id)
    return run


def _usage(check: dict[str, Any]) -> float:
    """JSON has null for infinity."""
    value, limit = (math.inf if check[name] is None else check[name] for name in ("value", "limit"))
    return math.inf if value == math.inf else Check("", value, limit).usage


def describe_drift(old: list[Run], new: list[Run]) -> tuple[list[str], bool]:
    """With whether any verdict changed."""
    pairs, gone, added = _pair(old, new)
    if not pairs:
        raise InputError("The two reports have no run in common. Give two of the same matrix.")
    verdicts = [
        f"{now.id}: {was.verdict} -> {now.verdict}" for was, now in pairs if was.verdict != now.verdict
    ]
    moves = [(now.id, found) for was, now in pairs if (found := _moves(was, now))]
    known = [(was.environment, now.environment) for was, now in pairs if was.environment and now.environment]
    sections = {
        "Verdicts that changed": verdicts,
        "Tensors that moved towards their tolerances, with the share used": [
            line for name, found in moves for line in (name, *found)
        ],
        "Packages and hardware": list(dict.fromkeys(c for pair in known for c in environment_changes(*pair))),
        "Only in the old report": [f"{run.id}: {run.verdict}" for run in gone],
        "Only in the new report": [f"{run.id}: {run.verdict}" for run in added],
    }
    lines = [
        line
        for title, found in sections.items()
        if found
        for line in (title, *(f"  {item}" for item in found))
    ]
    tally = f"{len(verdicts)} changed verdict, {len(moves)} moved towards a tolerance"
    return [*lines, f"{plural(len(pairs), 'run')} in both: {tally}"], bool(verdicts)


def _pair(old: list[Run], new: list[Run]) -> tuple[list[tuple[Run, Run]], list[Run], list[Run]]:
    """By name. Then, where that is not ambiguous, whatever the device, and wherever the golden's folder lay."""
    pairs = []
    names: list[Callable[[Run], object]] = [
        lambda run: run.id,
        lambda run: (run.golden, run.settings),
        lambda run: (Path(run.golden).name, run.settings),
    ]
    for name in names:
        waiting: dict[object, list[Run]] = {}
        for run in old:
            waiting.setdefault(name(run), []).append(run)
        old_counts, counts, left = Counter(map(name, old)), Counter(map(name, new)), []
        for run in new:
            others = waiting.get(name(run), [])
            # Commands that differ only in hidden values pair in their order, if both reports have as many.
            is_clear = old_counts[name(run)] == counts[name(run)] and (run.outline or counts[name(run)] == 1)
            if others and (name is names[0] or is_clear):
                pairs.append((others.pop(0), run))
            else:
                left.append(run)
        old, new = [run for runs in waiting.values() for run in runs], left
    return pairs, old, new


def _moves(was: Run, now: Run) -> list[str]:
    both = ((usage, was.usages[name], name) for name, usage in now.usages.items() if name in was.usages)
    moved = sorted(
        (found for found in both if found[0] > max(found[1] + _LEAST_STEP, found[1] * _LEAST_FACTOR)),
        reverse=True,
    )
    lines = [f"  {name}: {_share(before)} -> {_share(after)}" for after, before, name in moved]
    if len(lines) > _MOST_TENSORS:
        return [*lines[:_MOST_TENSORS], f"  and {len(lines) - _MOST_TENSORS} more"]
    return lines


def _share(usage: float) -> str:
    return percent(usage) if usage < 10 else f"{usage:.3g} times"
