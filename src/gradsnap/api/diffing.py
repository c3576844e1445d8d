"""Compare a golden with stored results."""

from pathlib import Path

from gradsnap.environment import environment_changes
from gradsnap.errors import InputError
from gradsnap.golden.changes import input_changes
from gradsnap.golden.reader import Reader
from gradsnap.golden.shards import check_content
from gradsnap.hub.locate import locate
from gradsnap.hub.uri import is_uri
from gradsnap.judge.judge import judge
from gradsnap.judge.rules import Rule
from gradsnap.observe.run import Run
from gradsnap.observe.snapshot.files import load_candidate
from gradsnap.precision import PRECISIONS
from gradsnap.reports.building import build_report
from gradsnap.reports.report import Report
from gradsnap.sources.builtin.tasks.task import open_task
from gradsnap.sources.stored import results_of, stored_phases


def diff_against(golden: str, other: str, dtype: str | None, device: str | None, rule: Rule) -> Report:
    reader = _open(golden)
    manifest, layout_of, moved = reader.manifest, open_task(reader, None, False).layout, []
    if is_uri(other) or Path(other).is_dir():
        second = _open(other)
        if changes := input_changes(manifest, second.manifest):
            raise InputError(
                f"{golden} and {other} have different inputs, so their results cannot be compared: "
                f"{'; '.join(changes)}. Record the second with --from the first."
            )
        if second.manifest.sketched and not manifest.sketched:
            raise InputError(
                f"{other} is sketched, so it can only be the first of the two: snap diff {other} {golden}"
            )
        candidate, noted = results_of(second, reader), second.manifest.reference
        moved = environment_changes(manifest.environment, second.manifest.environment)
    elif Path(other).exists():
        candidate, noted = load_candidate(Path(other), manifest, layout_of)
    else:
        raise InputError(f"There is no file or golden at {other}. Check the path.")
    dtype = dtype or (noted["dtype"] if noted.get("dtype") in PRECISIONS else "fp32")
    # Of unknown origin, it may have come from a CPU, whose low-precision tolerances are the wider.
    run = Run(golden, stored_phases(candidate, reader, rule), device or noted.get("device") or "cpu", dtype)
    name = f"{golden} against {other}"
    return build_report(judge(reader, [run], rule), layout_of, id=name, environment_changes=moved)


def _open(source: str) -> Reader:
    folder, manifest = locate(source)
    check_content(folder, manifest)  # the weights too, which a diff would otherwise never read
    return Reader(folder, manifest)
