"""One run of `snap verify`, as each rank carries it out."""

import contextlib
import functools
import os
import resource
from pathlib import Path
from typing import Any

import torch

from gradsnap.compare.comparison import Comparison
from gradsnap.compare.routing import joined
from gradsnap.compare.rules import Rule
from gradsnap.diagnosis.evidence import RunFacts
from gradsnap.errors import InputError
from gradsnap.golden.manifest import read_manifest
from gradsnap.golden.reader import Reader
from gradsnap.launch import collective
from gradsnap.replay.memory import release_model
from gradsnap.replay.numerics import numerics
from gradsnap.replay.splits import excused, objection_to_run
from gradsnap.replay.step import Replay
from gradsnap.reports.building import build_report
from gradsnap.reports.report import Performance, Report
from gradsnap.run.context import Context
from gradsnap.run.environment import describe_environment
from gradsnap.run.matrix import RunSpec
from gradsnap.run.precision import precision_named
from gradsnap.snapshot.files import save_candidate
from gradsnap.tasks.opening import open_reader
from gradsnap.tasks.task import open_task


def current_device(device_type: str) -> torch.device:
    return torch.device("cuda", torch.cuda.current_device()) if device_type == "cuda" else torch.device("cpu")


@functools.lru_cache(maxsize=2)
def _open(folder: Path, digest: str, trust_remote_code: bool) -> Reader:
    manifest = read_manifest(folder)
    if manifest.digest != digest:
        raise InputError(f"The golden at {folder} was replaced while it was being verified. Run again.")
    return open_reader(folder, manifest, trust_remote_code)


def verify_run(
    run: RunSpec, folder: Path, digest: str, fields: dict[str, Any], rule: Rule, save: Path | None
) -> Report:
    """`fields` are the report's, as far as they are known before the run."""
    reader = collective.fail_together(lambda: _open(folder, digest, run.trust_remote_code))
    device, precision = current_device(run.device), precision_named(run.dtype)
    context = Context(run, precision, reader, device)
    comparison = Comparison(reader, rule, run.dtype, run.device, keep=save is not None)
    facts = _facts(context)
    notes, failure_notes = context.notes, context.failure_notes
    _reset_peak_memory(device)
    try:
        with numerics(precision, device, deterministic=rule.exact), context.cleanup:
            torch.manual_seed(0)
            task = open_task(reader, run.case, run.trust_remote_code)
            fields = fields | _replay(Replay(task, context), comparison, facts)
            objection = objection_to_run(task, context)
    finally:
        del context
        # On CUDA, wrappers also hold streams and buffers.
        release_model(reader.manifest, however_small=device.type == "cuda")
    if save is not None:
        collective.on_first(
            lambda: save_candidate(save, comparison.kept or {}, task.layout, run.dtype, run.device)
        )
        notes.append(f"The candidate is saved as {save}.")
    environment = describe_environment(run.device)
    report = build_report(
        comparison, facts, task.layout, notes, failure_notes, environment=environment, **fields
    )
    return excused(report, objection)


def _replay(replay: Replay, comparison: Comparison, facts: RunFacts) -> dict[str, Any]:
    comparison.add_weights(replay.weights())
    for step, is_update, snapshot in replay.phases():
        if replay.loss_scale > 1 and comparison.first_failure is None:
            facts.numbers["the loss scale"] = replay.loss_scale
        if not is_update and comparison.reader.manifest.keys("routing", step=step):
            tallies = collective.gather(replay.routing.tally(step, comparison.precision.noise))
            comparison.add_routing(joined(tallies), step)
        comparison.splits_rows = replay.microbatch_count * replay.context.run.nproc > 1
        with replay.phase("compare"):
            (comparison.add_update if is_update else comparison.add_backward)(snapshot, step)
    kernel = "+".join(sorted(set().union(*collective.gather(replay.kernels)))) or None
    context, observed, claimed = replay.context, replay.observed(), comparison.precision
    if context.task.from_case and context.run.backend == "eager" and kernel not in (None, "eager"):
        context.notes.append(f"A case's model chooses its own kernels. This one ran {kernel}, not eager.")
    comparison.refusal = observed.refusal(claimed)
    return {
        "kernel": kernel,
        "observed_dtype": observed.name(claimed),
        "unexercised": observed.unexercised(claimed),
        "performance": _performance(replay),
    }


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


def _performance(replay: Replay) -> Performance:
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
    real = manifest.tensors[manifest.keys("logits")[-1]].rows
    return Performance(seconds, real / seconds, sum(padded) / seconds, max(peaks), not shared)
