"""Record a golden for each split that a matrix of runs needs. Imports no torch."""

from pathlib import Path
from typing import Any

from gradsnap.api.recording import record_golden
from gradsnap.api.settings import Observer
from gradsnap.errors import CouldNotRun, InputError
from gradsnap.golden.atomic import check_destination
from gradsnap.golden.manifest import Manifest
from gradsnap.golden.parsing import read_manifest
from gradsnap.golden.task_kinds import TASKS
from gradsnap.plugins import is_reference
from gradsnap.precision import PRECISIONS
from gradsnap.sources.builtin.matrix import RunSpec, expand, strategy_sizes
from gradsnap.sources.builtin.recording.request import Request
from gradsnap.sources.builtin.registry import strategy_named

Options = dict[str, Any]


def goldens_for_splits(
    golden: Path, options: Options, observer: Observer | None = None, replace: bool = True
) -> list[tuple[Path, Options]]:
    """Goldens, each with the options of `verify` that it is good for. Together they make up `options`.

    That is `golden` alone unless it depends on the split. The others are recorded beside it, as GOLDEN-splitN,
    in place of any golden there if `replace`.
    """
    manifest, observer = read_manifest(golden), observer or Observer()
    entry = manifest.task
    if not (entry.rows_interact or (entry.sees_padding and TASKS[entry.kind].tokens)):
        return [(golden, options)]
    runs, left_out = expand(str(golden), entry.default_backend, options)
    splits = {(run.strategy, run.nproc, run.accumulate): _parts(run) for run in runs}
    if set(splits.values()) <= {entry.split}:
        return [(golden, options)]
    for note in left_out:
        observer.on_note(note)
    folders = {entry.split: golden}
    for split in sorted(set(splits.values()) - {entry.split}):
        out = golden.with_name(f"{golden.name}-split{split}")
        check_destination(out, replace)
        try:
            record_golden(_request(golden, manifest, split, options), out, replace, observer.on_start)
            folders[split] = out
        except (InputError, CouldNotRun) as error:
            observer.on_note(f"No golden could be recorded in {split} parts: {str(error).splitlines()[0]}")
    return [
        (
            folders.get(split, golden),
            options | {"strategy": strategy, "nproc": nproc, "accumulate": accumulate},
        )
        for (strategy, nproc, accumulate), split in splits.items()
    ]


def _parts(run: RunSpec) -> int:
    parts = run.accumulate
    for name, size in strategy_sizes(run.strategy, run.nproc).items():
        parts *= 1 if strategy_named(name).axes[0] in ("tp", "cp", "pp") else size
    return parts


def _request(golden: Path, manifest: Manifest, split: int, options: Options) -> Request:
    return Request(
        from_golden=str(golden),
        split=split,
        case=options.get("case"),
        optimizer={"name": own} if is_reference(own := options.get("optimizer") or "") else {},
        device=manifest.reference["device"],
        trust_remote_code=bool(options.get("trust_remote_code")),
        calibrate=[name for name, precision in PRECISIONS.items() if precision.noise in manifest.noise],
    )
