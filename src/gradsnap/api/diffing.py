"""Compare a golden with stored results."""

from pathlib import Path

from gradsnap.diagnosis.evidence import RunFacts
from gradsnap.environment import environment_changes
from gradsnap.errors import InputError
from gradsnap.golden.changes import input_changes
from gradsnap.golden.keys import GRADIENT_KINDS, OPTIMIZER_KINDS, RESULT_KINDS, parse_key
from gradsnap.golden.manifest import Manifest
from gradsnap.golden.reader import Reader
from gradsnap.golden.shards import check_content
from gradsnap.hub.locate import locate
from gradsnap.hub.uri import is_uri
from gradsnap.judge.comparison import Comparison
from gradsnap.judge.rules import Rule
from gradsnap.observe.snapshot.files import load_candidate
from gradsnap.observe.snapshot.pieces import Problem, Snapshot
from gradsnap.precision import PRECISIONS
from gradsnap.reports.building import build_report
from gradsnap.reports.report import Report
from gradsnap.sources.builtin.tasks.task import open_task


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
        candidate, noted = _results_of(second, manifest), second.manifest.reference
        moved = environment_changes(manifest.environment, second.manifest.environment)
    elif Path(other).exists():
        candidate, noted = load_candidate(Path(other), manifest, layout_of)
    else:
        raise InputError(f"There is no file or golden at {other}. Check the path.")
    dtype = dtype or (noted["dtype"] if noted.get("dtype") in PRECISIONS else "fp32")
    # Of unknown origin, it may have come from a CPU, whose low-precision budgets are the wider.
    comparison = Comparison(reader, rule, dtype, device or noted.get("device") or "cpu")
    for step in range(1, manifest.steps + 1):
        comparison.add_routing(None, step)
        comparison.add_backward(_phase(candidate, reader, step, is_update=False), step)
        if manifest.optimizer is not None:
            comparison.add_update(_phase(candidate, reader, step, is_update=True), step)
    name = f"{golden} against {other}"
    return build_report(comparison, RunFacts(), layout_of, id=name, golden=golden, environment_changes=moved)


def _open(source: str) -> Reader:
    folder, manifest = locate(source)
    check_content(folder, manifest)  # the weights too, which a diff would otherwise never read
    return Reader(folder, manifest)


def _results_of(second: Reader, first: Manifest) -> Snapshot:
    snapshot = Snapshot()
    for key in second.manifest.keys(*RESULT_KINDS):
        entry, known = second.manifest.tensors[key], first.tensors.get(key)
        kind, name, _ = parse_key(key)
        if known is not None and (known.shape, known.bands) == (entry.shape, entry.bands) and entry.bands:
            snapshot.sketches[key] = second.stored(key)
        elif known is not None and known.shape == entry.shape:
            snapshot.add_whole(key, second.tensor(key))
        elif known is not None:
            snapshot.problems[key] = Problem(
                "shape", f"shape {entry.shape}, and the golden's is {known.shape}"
            )
        elif kind in (*GRADIENT_KINDS, "update") and entry.norm:
            snapshot.problems[key] = Problem("extra", "not zero, though the golden has none")
        elif kind == "new_buffer" and name in first.buffers and first.buffers[name].changes is False:
            snapshot.problems[key] = Problem("extra", "changed, though the golden's step leaves it alone")
    # The second's step left these as they were. One of format version 1 does not say.
    for key in first.keys("new_buffer"):
        name = parse_key(key).name
        if name in second.manifest.buffers and second.manifest.buffers[name].changes is False:
            snapshot.problems[key] = Problem("missing", "unchanged, though the golden's step changes it")
    return snapshot


def _phase(candidate: Snapshot, reader: Reader, step: int, is_update: bool) -> Snapshot:
    def belongs(key: str) -> bool:
        parts = parse_key(key)
        return parts.step == step and (parts.kind in OPTIMIZER_KINDS) == is_update

    # A key that the golden lacks has no phase, so it goes with the first.
    known, is_first = reader.manifest.tensors, step == 1 and not is_update
    problems = {k: p for k, p in candidate.problems.items() if (belongs(k) if k in known else is_first)}
    pieces = {key: held for key, held in candidate.pieces.items() if belongs(key)}
    optional = reader.manifest.keys("loss", "logits", "new_buffer", "grad_norm", step=step)
    sketches = {key: cells for key, cells in candidate.sketches.items() if belongs(key)}
    return Snapshot(pieces, problems, set(optional), sketches)
