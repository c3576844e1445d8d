"""One run of `snap verify`, as each rank carries it out."""

import contextlib
import functools
import os
import pickle
import resource
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor

from gradsnap.environment import describe_environment
from gradsnap.errors import CouldNotRun, InputError
from gradsnap.golden.keys import key_of
from gradsnap.golden.parsing import read_manifest
from gradsnap.golden.reader import Reader
from gradsnap.judge.judge import judge
from gradsnap.judge.rules import Rule
from gradsnap.launch import collective
from gradsnap.observe.instruments.dropout import DropoutWatch
from gradsnap.observe.plan import Plan
from gradsnap.observe.records import State
from gradsnap.observe.run import Phase, Run, RunFacts, whole_results
from gradsnap.observe.snapshot.files import save_candidate
from gradsnap.reports.building import build_report
from gradsnap.reports.dropout_report import dropout_report
from gradsnap.reports.report import Performance, Report
from gradsnap.sources.builtin.context import Context
from gradsnap.sources.builtin.dropout_settings import (
    find_settings,
    not_turned_on,
    recorded_dropout,
    turned_on,
)
from gradsnap.sources.builtin.leaks import leak_causes
from gradsnap.sources.builtin.matrix import RunSpec, second_half
from gradsnap.sources.builtin.memory import release_model
from gradsnap.sources.builtin.save_and_load import load, save
from gradsnap.sources.builtin.source import OwnStep, current_device
from gradsnap.sources.builtin.step import Loop, Replay
from gradsnap.sources.builtin.tasks.opening import open_reader
from gradsnap.sources.builtin.tasks.task import open_task

T = TypeVar("T")
_FIRST_HALF = "first-half.pickle"


@functools.lru_cache(maxsize=2)
def _open(folder: Path, digest: str, trust_remote_code: bool) -> Reader:
    manifest = read_manifest(folder)
    if manifest.digest != digest:
        raise InputError(f"The golden at {folder} was replaced while it was being verified. Run again.")
    return open_reader(folder, manifest, trust_remote_code)


@dataclass
class Asked:
    run: RunSpec
    folder: Path
    digest: str
    fields: dict[str, Any]  # the report's, as far as they are known before the run
    rule: Rule
    save: Path | None


@contextlib.contextmanager
def _replaying(asked: Asked, dropout: bool = False, resumes: bool = False) -> Iterator[Replay]:
    spec = asked.run
    reader = _open(asked.folder, asked.digest, spec.trust_remote_code)
    plan = Plan(
        reader.manifest.steps, str(asked.folder), None, asked.rule.elementwise, dropout, resumes=resumes
    )
    _reset_peak_memory(current_device(spec.device))
    torch.manual_seed(0)
    source = OwnStep(open_task(reader, spec.case, spec.trust_remote_code), spec)
    with source.replay(plan, spec, deterministic=asked.rule.exact) as replay:
        if asked.save is not None and replay.blocks.placeholders and reader.manifest.sketched:
            raise CouldNotRun("Block by block, only sketches of the gradients are kept. Drop --save.")
        yield replay


def _frees_its_model(job: Callable[..., T]) -> Callable[..., T]:
    """The job is given what was `Asked`, which is sent as its fields, and then its other arguments."""

    @functools.wraps(job)
    def freeing(fields: tuple[Any, ...], *arguments: Any) -> T:
        asked = Asked(*fields)
        trusted = asked.run.trust_remote_code
        reader = collective.fail_together(lambda: _open(asked.folder, asked.digest, trusted))
        try:
            return job(asked, *arguments)
        finally:
            # On CUDA, wrappers also hold streams and buffers.
            release_model(reader.manifest, however_small=asked.run.device == "cuda")

    return freeing


@_frees_its_model
def verify_run(asked: Asked) -> Report:
    with _replaying(asked) as replay:
        return _report(asked, replay, range(1, replay.manifest.steps + 1), [], {})


@_frees_its_model
def dropout_run(asked: Asked) -> Report:
    """The first step's backward pass, with dropout on."""
    with _replaying(asked, dropout=True) as replay:
        context, paths = replay.context, recorded_dropout(replay.task)
        settings = find_settings(replay.model, paths)
        replay.start()
        # Tensor-parallel ranks, which are neighbours, repeat each other's work and need the same masks.
        torch.manual_seed(1 + collective.rank() // context.sizes["tp"])
        with turned_on(settings.values()), DropoutWatch(replay.model) as watch:
            replay.monitor.instruments.append(watch)
            *_, ranks = next(replay.phases(range(1, 2)))
        unexercised = not_turned_on(paths, collective.gather(list(settings)))
    fields = asked.fields | {"environment": describe_environment(asked.run.device), "rule": "measured"}
    return dropout_report(ranks, unexercised, notes=context.notes, **fields)


@_frees_its_model
def run_and_save(asked: Asked, checkpoint: Path) -> Report | None:
    """Returns a report only if the steps so far do not pass. Then nothing is saved."""
    with _replaying(asked) as replay:
        runs, kept = list[Run](), dict[str, Tensor]()
        report = _report(asked, replay, range(1, (asked.run.resume_after or 0) + 1), runs, kept)
        if not report.passed:
            report.notes.append("Nothing was saved: the steps before the checkpoint do not pass.")
            return report
        runs[0].saved = save(replay, checkpoint)
        first_half = pickle.dumps((runs[0], kept, replay.context.shared(Loop).checkpointer.format))
        collective.on_first(lambda: (checkpoint / _FIRST_HALF).write_bytes(first_half))
    return None


@_frees_its_model
def load_and_run(asked: Asked, checkpoint: Path) -> Report:
    first, kept, saved_with = pickle.loads((checkpoint / _FIRST_HALF).read_bytes())
    after, second = asked.run.resume_after or 0, second_half(asked.run)
    ranks = "1 new rank" if second.nproc == 1 else f"{second.nproc} new ranks"
    first.notes.insert(
        0, f"Saved after step {after} with {saved_with}, and resumed in {ranks} under {second.strategy}."
    )
    with _replaying(asked, resumes=True) as replay:
        loaded = load(replay, checkpoint, saved_with)
        return _report(asked, replay, range(after + 1, replay.manifest.steps + 1), [first], kept, loaded)


def _report(
    asked: Asked,
    replay: Replay,
    steps: range,
    runs: list[Run],
    kept: dict[str, Tensor],
    loaded: Sequence[State] = (),
) -> Report:
    """Make these steps, add them to `runs`, and judge all. For `--save`, their results are added to `kept`."""
    context, run, made = replay.context, replay.run(steps), list[Phase]()

    def noted(phases: Iterable[Phase]) -> Iterator[Phase]:
        for phase in phases:
            if asked.run.resume_after:
                made.append(phase._replace(snapshot=None))
            if asked.save is not None:
                kept.update(whole_results(phase, replay.manifest))
            yield phase

    run.phases, run.facts, run.loaded = noted(run.phases), _facts(context), list(loaded)
    runs.append(run)
    judgement = judge(context.reader, runs, asked.rule)
    run.phases = made
    performance, leaks = _performance(replay, steps[-1]), leak_causes(replay, judgement.comparison)
    if (path := asked.save) is not None:
        layout, spec = replay.task.layout, context.run
        collective.on_first(lambda: save_candidate(path, kept, layout, spec.dtype, spec.device))
        context.notes.append(f"The candidate is saved as {path}.")
    fields = asked.fields | {
        "environment": describe_environment(context.run.device),
        "performance": performance,
    }
    report = build_report(judgement, replay.task.layout, leaks, **fields)
    if context.task.from_case and context.run.backend == "eager" and report.kernel not in (None, "eager"):
        report.notes.insert(
            0, f"A case's model chooses its own kernels. This one ran {report.kernel}, not eager."
        )
    return report


def _facts(context: Context) -> RunFacts:
    sizes, ranks = context.sizes, context.run.nproc
    numbers: dict[str, float] = {
        "the data-parallel size": context.dp_size,
        "the tensor-parallel size": sizes["tp"],
        "the context-parallel size": sizes["cp"],
        "the pipeline size": sizes["pp"],
        "the expert-parallel size": sizes["ep"],
        "the replica count": sizes["dp_replicate"] if sizes["dp_replicate"] != context.dp_size else 1,
        "the shard count": sizes["dp_shard"] if sizes["dp_shard"] != context.dp_size else 1,
        "the world size": ranks if ranks not in (context.dp_size, *sizes.values()) else 1,
        "the accumulation count": context.run.accumulate,
    }
    return RunFacts(numbers)


def _reset_peak_memory(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
    else:
        with contextlib.suppress(OSError):
            Path("/proc/self/clear_refs").write_text("5")


def _performance(replay: Replay, step: int) -> Performance:
    """Of the last step's forward and backward passes."""
    context, manifest, device = replay.context, replay.manifest, replay.context.device
    if device.type == "cuda":
        peak = torch.cuda.max_memory_allocated(device)
        identity = str(torch.cuda.get_device_properties(device).uuid)
    else:
        peak, identity = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024, os.uname().nodename
    counted = context.coordinate("tp") == context.coordinate("pp") == 0
    everyone = collective.gather((replay.seconds, replay.padded_tokens * counted, peak, identity))
    all_seconds, padded, peaks, devices = zip(*everyone, strict=True)
    seconds, shared = max(all_seconds), len(set(devices)) < len(devices)
    if shared and device.type == "cuda":
        context.notes.append(
            f"{len(devices)} ranks share {len(set(devices))} GPU, so timings are not representative."
        )
    if not context.task.tokens:
        return Performance(seconds, None, None, max(peaks), not shared)
    real = manifest.tensors[key_of("logits", step=step)].rows
    return Performance(seconds, real / seconds, sum(padded) / seconds, max(peaks), not shared)
