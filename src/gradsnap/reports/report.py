"""One run's report, and how it reads. The JSON report is these fields."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from gradsnap.diagnosis.cause import Cause
from gradsnap.diagnosis.location import Location, ModuleError
from gradsnap.errors import CouldNotRun, Mismatch
from gradsnap.golden.keys import parse_key
from gradsnap.golden.redaction import redact_rerun
from gradsnap.golden.summary import plural
from gradsnap.judge.results import Check, TensorResult

_ORDER_OF_KINDS = (
    "weight",
    "buffer",
    "moment",
    "logits",
    "loss",
    "grad",
    "input_grad",
    "grad_norm",
    "update",
)


@dataclass
class Performance:
    step_seconds: float
    real_tokens_per_second: float | None
    padded_tokens_per_second: float | None
    peak_memory_bytes: int
    representative: bool  # false when ranks share a device


@dataclass
class Report:
    """The outcome of one run, one `Golden.check` or one diff."""

    id: str
    golden: str
    verdict: str = "error"  # pass, fail, error, skip or xfail
    strategy: str | None = None
    nproc: int = 1
    backend: str | None = None
    kernel: str | None = None
    dtype: str = "fp32"
    layout: str | None = None
    device: str | None = None
    options: dict[str, Any] = field(default_factory=dict)
    rule: str = "measured"  # measured, elementwise or exact
    reason: str | None = None  # why the verdict is not the one that the tensors alone give
    diagnosis: list[Cause] = field(default_factory=list)
    first_step: int | None = None
    first_module: str | None = None
    detectable_scale_error: float | None = None
    checks: list[Check] = field(default_factory=list)  # on all gradients together
    tensors: list[TensorResult] = field(default_factory=list)
    token_errors: list[list[float]] | None = None  # logit error over its tolerance, by sample and token
    overrides: list[str] = field(default_factory=list)
    environment: dict[str, str] = field(default_factory=dict)
    environment_changes: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    performance: Performance | None = None
    rerun: str | None = None  # as the terminal shows it. Files get `public_rerun`
    unexercised: list[str] = field(default_factory=list)  # what the run could not have found wrong
    observed_dtype: str | None = None  # the lowest precision that was seen, where `dtype` is what was claimed
    replayed_ties: int | None = None  # tokens that followed the golden's routing, if anything replayed it
    sketched: int = 0  # how many of `tensors` were compared by their sketches
    detectable_row_error: float | None = (
        None  # in one row of the median sketched gradient, relative to that row
    )
    guard: str | None = None  # what kept a command from the user's files
    location: Location | None = None  # of a failure
    source_line: str | None = None  # the text there, less what could be a secret
    differences: list[str] = field(default_factory=list)  # what a command was seen to do otherwise
    modules: list[ModuleError] = field(default_factory=list)  # in the step that was traced
    output: str = ""  # the end of a crashed command's, for the terminal alone

    @property
    def passed(self) -> bool:
        return self.verdict == "pass"

    def raise_for_failure(self) -> None:
        """Raise `Mismatch` if the candidate differs, and `CouldNotRun` if nothing was compared."""
        __tracebackhide__ = True
        if self.verdict in ("fail", "error", "skip"):
            raise failure([self])

    def __bool__(self) -> bool:
        # Without this, `assert golden.check(...)` could never fail.
        return self.passed

    def __str__(self) -> str:
        return "\n".join([headline(self), *details(self, for_terminal=True)])

    def __repr__(self) -> str:
        return f"<Report {self.verdict} {self.id}: {summary(self)}>"


def failure(reports: list[Report], left_out: Sequence[str] = ()) -> Mismatch | CouldNotRun:
    """The exception for these runs. Its message is fit for a file, and what only a terminal may show is a note."""
    lines = [line for report in reports for line in (headline(report), *details(report))]
    private = [line for report in reports for line in details(report, for_terminal=True) if line not in lines]
    message, output = "\n".join([*lines, *left_out]), "\n".join(r.output for r in reports if r.output)
    error = Mismatch(message) if any(r.verdict == "fail" for r in reports) else CouldNotRun(message, output)
    if private:
        error.__notes__ = ["\n".join(private)]
    return error


def public_rerun(report: Report) -> str | None:
    return redact_rerun(report.rerun) if report.rerun and "command" in report.options else report.rerun


def headline(report: Report) -> str:
    return f"{report.verdict.upper()} {after_verdict(report)}"


def after_verdict(report: Report) -> str:
    """A command's name may be hundreds of characters long, so it has a line among the details."""
    return summary(report) if _is_named_by_command(report) else f"{report.id}: {summary(report)}"


def _is_named_by_command(report: Report) -> bool:
    return "command" in report.options and " -- " in report.id


def where(report: Report) -> str | None:
    """The place of a failure, in words."""
    place = report.location or Location(report.first_step, module=report.first_module)
    classes = {module.name: f" ({module.class_name})" for module in report.modules}
    line = place.file and f"{place.file}:{place.line}"
    parts = [
        place.step and f"step {place.step}",
        f"rank {place.rank}" if place.rank is not None and report.nproc > 1 else None,
        place.phase,
        place.module and place.module + classes.get(place.module, ""),
        " at ".join(filter(None, (place.operator, line))),
    ]
    return ", ".join(part for part in parts if part) or None


def earliest_checks(report: Report) -> list[Check]:
    """The failing checks on all gradients or on routers, of the first step that has any."""
    failing = [check for check in report.checks if not check.passed]
    return [check for check in failing if parse_key(check.name).step == parse_key(failing[0].name).step]


def earliest_failures(report: Report) -> list[TensorResult]:
    """The failing tensors in the order in which training makes them. The last layer's gradient comes first."""

    def order(numbered: tuple[int, TensorResult]) -> tuple[int, int, int]:
        kind, _, step = parse_key(numbered[1].name)
        place = _ORDER_OF_KINDS.index(kind) if kind in _ORDER_OF_KINDS else len(_ORDER_OF_KINDS)
        return step, place, -numbered[0] if kind == "grad" else numbered[0]

    return [tensor for _, tensor in sorted(enumerate(report.tensors), key=order) if tensor.status == "fail"]


def failures(report: Report) -> list[TensorResult]:
    """The failing tensors, worst first."""
    return sorted((t for t in report.tensors if t.status == "fail"), key=lambda tensor: -tensor.usage)


def option_words(options: dict[str, Any]) -> list[str]:
    """Those of a run's changed options that belong in its name."""
    hidden = ("case", "optimizer", "trust_remote_code", "vary")
    shown = {k.replace("_", "-"): value for k, value in options.items() if k not in hidden}
    return [name if value is True else f"{name}={value}" for name, value in shown.items()]


def percent(fraction: float) -> str:
    digits = f"{fraction * 100:.2g}"
    return f"{float(digits):f}".rstrip("0").rstrip(".") + "%"


def summary(report: Report) -> str:
    """The verdict line, after the verdict and the run's name."""
    if not report.tensors:
        return (report.reason or "nothing was compared").splitlines()[0]
    statuses = [tensor.status for tensor in report.tensors]
    parts = [f"{statuses.count('pass')} of {len(statuses)} tensors match"]
    labels = {"fail": "differ", "weak": "weak", "not_given": "not given"}
    if "fail" in statuses and "command" in report.options:
        parts = [f"{statuses.count('fail')} of {len(statuses)} tensors {labels.pop('fail')}"]
    for status, label in labels.items():
        if status in statuses:
            parts.append(f"{statuses.count(status)} {label}")
    if report.sketched:
        parts.append(f"{report.sketched} sketched")
    if report.unexercised:
        parts.append(f"{len(report.unexercised)} unexercised")
    if "command" in report.options:  # its name gives neither
        parts.append(f"ran in {report.observed_dtype} on {plural(report.nproc, 'rank')}")
    elif report.observed_dtype not in (None, report.dtype):
        parts.append(f"ran in {report.observed_dtype}")
    if report.guard:
        parts.append(f"{report.guard} guard")
    if report.kernel and report.kernel != report.backend:
        parts.append(f"kernel {report.kernel}")
    if report.rule != "measured":
        parts.append(f"{report.rule} rule")
    text = ", ".join(parts)
    if report.passed and report.rule == "measured":
        usage = max([*(t.usage for t in report.tensors), *(check.usage for check in report.checks)])
        text += f"; used {percent(usage)} of its tightest tolerance"
    if report.passed and report.detectable_scale_error is not None:
        text += f"; would have caught a {percent(report.detectable_scale_error)} scale error"
        if report.detectable_row_error is not None:
            text += f", or about {percent(report.detectable_row_error)} in one row"
    return text


def describe_check(check: Check) -> str:
    where = f" ({check.where})" if check.where else ""
    return f"{check.name} {check.value:.3g}, tolerance {check.limit:.3g}{where}"


def check_subject(check: Check) -> str:
    return {"routing": "near-ties", "lasting": "over steps"}.get(parse_key(check.name).kind, "all gradients")


def details(
    report: Report, most_tensors: int = 4, explain_xfail: bool = False, for_terminal: bool = False
) -> list[str]:
    """The lines under the verdict line. Those `for_terminal` may hold secrets."""
    differs = report.verdict == "fail" or (explain_xfail and report.verdict == "xfail")
    reason, *draft = (report.reason or "").partition("\nimport gradsnap\n")
    lines = reason.splitlines()[0 if report.tensors else 1 :]
    if for_terminal:
        lines += report.output.splitlines()
    if report.guard and not report.tensors:
        lines.append(f"guard: {report.guard}")
    if differs:
        if place := where(report):
            lines.append(f"where: {place}")
        if report.source_line:
            lines.append(f"       {report.source_line}")
        lines += [f"cause: {cause.evidence}" for cause in report.diagnosis]
        lines += [f"differs: {difference}" for difference in report.differences]
        lines += [f"{check_subject(check)}: {describe_check(check)}" for check in earliest_checks(report)]
        failing = earliest_failures(report)
        lines += [f"{t.name}: {describe_check(t.worst)}" for t in failing[:most_tensors] if t.worst]
        if len(failing) > most_tensors:
            lines.append(f"and {len(failing) - most_tensors} more")
        if changes := [change for change in report.environment_changes if change not in report.differences]:
            lines.append(f"changed since the recording: {'; '.join(changes)}")
    if _is_named_by_command(report):
        lines.append(f"run: {report.id}")
    lines += [f"override: {override}" for override in report.overrides]
    lines += [f"note: {note}" for note in report.notes]
    lines += [f"unexercised: {entry}" for entry in report.unexercised]
    if report.rerun and (differs or report.verdict == "error"):
        lines.append(f"rerun: {report.rerun if for_terminal else public_rerun(report)}")
    return [f"  {line}" for line in lines] + "".join(draft).splitlines()  # code is not indented, to be pasted
