"""The three answers other than a match. Each has its own exit code."""

import difflib
from collections.abc import Iterable


class InputError(Exception):
    """Bad usage, or a bad or missing input. Exit code 2."""


class DamagedGolden(InputError):
    """A golden's files are not as they were recorded."""

    problem: str  # the message without its next step, for a caller that knows a better one

    @classmethod
    def because(cls, problem: str) -> "DamagedGolden":
        step = "Fetch the golden again (`snap pull`), restore it from version control, or record it again."
        error = cls(f"{problem} {step}")
        error.problem = problem
        return error


class CouldNotRun(Exception):
    """Nothing was compared, because the run could not be made. Exit code 3."""

    def __init__(self, message: str | None, output: str = "") -> None:
        """`output` is what a command printed. It may hold secrets, so it is no part of the message."""
        super().__init__(message)
        self.output = output
        if output:
            self.add_note(output)  # so that a traceback shows it


class Unavailable(CouldNotRun):
    """This machine lacks a device, package or kernel. `--allow-skip` forgives only this."""


class Mismatch(AssertionError):
    """The candidate differs from the golden. Exit code 1."""


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence that names the closest of `known`, or nothing."""
    name, known = name[:200], list(known)  # matching takes quadratic time
    closest = difflib.get_close_matches(
        name, [k for k in known if k.startswith(name)] or known, n=1, cutoff=0.4
    )
    return f" Did you mean '{closest[0]}'?" if closest else ""


def require_choice(what: str, value: str, choices: Iterable[str]) -> str:
    known = list(choices)
    if value not in known:
        raise InputError(f"Unknown {what} '{value}'.{suggest(value, known)} Choose from: {', '.join(known)}.")
    return value
