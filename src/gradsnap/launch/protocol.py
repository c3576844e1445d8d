"""What the caller, the fork server and the ranks say to each other. Imports no torch."""

import importlib
import traceback
from dataclasses import dataclass
from typing import Any

from gradsnap.errors import CouldNotRun, InputError


@dataclass(frozen=True)
class Ranks:
    """Runs that agree on this can share their processes."""

    count: int
    device: str
    tf32: bool = False


@dataclass(frozen=True)
class Job:
    """A function for every rank to call. Rank 0's result is the answer."""

    ranks: Ranks
    function: str  # package.module:name
    arguments: tuple[Any, ...]
    timeout: float | None = None
    reports_progress: bool = False  # it then takes a last argument, to call with a line of text


@dataclass
class Failure:
    kind: type[Exception]
    message: str
    expected: bool  # a refusal that says all there is to say, unlike a crash


def run_job(job: Job, progress: Any) -> Any:
    """The job's result, or a `Failure`."""
    try:
        module, _, name = job.function.partition(":")
        function = getattr(importlib.import_module(module), name)
        return function(*job.arguments, *([progress] if job.reports_progress else []))
    except (Exception, SystemExit) as error:
        # Libraries wrap what is raised inside their hooks and schedules.
        cause: BaseException | None = error
        while cause is not None and not isinstance(cause, InputError | CouldNotRun):
            cause = cause.__cause__
        if cause is not None:
            return Failure(type(cause), str(cause), expected=True)
        headline = traceback.format_exception_only(error)[0].strip().splitlines()[0]
        return Failure(CouldNotRun, f"{headline}\n{traceback.format_exc()}", expected=False)
