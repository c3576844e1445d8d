"""One run of `snap verify`, as each rank carries it out."""

import contextlib
import functools
import os
import resource
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import torch

from gradsnap.diagnosis.cause import Cause
from gradsnap.diagnosis.evidence import RunFacts
from gradsnap.diagnosis.optimizers import sharpness
from gradsnap.environment import describe_environment
from gradsnap.errors import CouldNotRun, InputError
from gradsnap.golden.keys import key_of
from gradsnap.golden.manifest import read_manifest
from gradsnap.golden.reader import Reader
from gradsnap.judge.comparison import Comparison
from gradsnap.judge.replayed_ties import joined
from gradsnap.judge.rules import Rule
from gradsnap.judge.splits import excused, objection_to_run
from gradsnap.launch import collective
from gradsnap.observe.snapshot.files import save_candidate
from gradsnap.precision import precision_named
from gradsnap.reports.building import build_report
from gradsnap.reports.report import Performance, Report
from gradsnap.sources.builtin import save_and_load as resuming
from gradsnap.sources.builtin.context import Context
from gradsnap.sources.builtin.dropout_run import run_with_dropout
from gradsnap.sources.builtin.leaks import leak_causes
from gradsnap.sources.builtin.matrix import RunSpec, second_half
from gradsnap.sources.builtin.memory import release_model
from gradsnap.sources.builtin.numerics import numerics
from gradsnap.sources.builtin.step import Replay
from gradsnap.sources.builtin.tasks.opening import open_reader
from gradsnap.sources.builtin.tasks.task import open_task

T = TypeVar("T")
_KEPT = "candidate.pt"


def current_device(device_type: str) -> torch.device:
    return torch.device("cuda", torch.cuda.current_device()) if device_type == "cuda" else torch.device("cpu")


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


class _Run:
    """What outlives a replay's model, and makes the report once that is freed."""

    def __init__(self, asked: Asked, resumes: bool = False) -> None:
        self._asked, self._resumes = asked, asked.run if resumes else None
        self._run = run = second_half(asked.run) if resumes else asked.run
        self.reader = collective.fail_together(
            lambda: _open(asked.folder, asked.digest, run.trust_remote_code)
        )
        self.comparison = Comparison(
            self.reader, asked.rule, run.dtype, run.device, keep=asked.save is not None
        )
        self.fields = dict(asked.fields)

    def carry_out(self, work: Callable[[Replay], T]) -> T:
        run = self._run
        device, precision = current_device(run.device), precision_named(run.dtype)
        context = Context(run, precision, self.reader, device)
        context.resumes = self._resumes
        self.facts, self.notes, self.failure_notes = _facts(context), context.notes, context.failure_notes
        _reset_peak_memory(device)
        try:
            with numerics(precision, device, deterministic=self._asked.rule.exact), context.cleanup:
                torch.manual_seed(0)
                self._task = open_task(self.reader, run.case, run.trust_remote_code)
                return work(Replay(self._task, context))
        finally:
            del context
            # On CUDA, wrappers also hold streams and buffers.
            release_model(self.reader.manifest, however_small=device.type == "cuda")

    def compare(self, replay: Replay, first: int = 1, last: int | None = None) -> None:
        if self._asked.save is not None and replay.blocks.stand_ins and self.reader.manifest.sketched:
            raise CouldNotRun("Block by block, only sketches of the gradients are kept. Drop --save.")
        if first == 1:
            self.comparison.add_weights(replay.weights())
        steps = range(first, (last or self.reader.manifest.steps) + 1)
        self.fields |= _replay(replay, steps, self.comparison, self.facts)
        self._objection = objection_to_run(self._task, replay.context)

    def report(self) -> Report:
        run, comparison, layout = self._run, self.comparison, self._task.layout
        if (save := self._asked.save) is not None:
            collective.on_first(
                lambda: save_candidate(save, comparison.kept or {}, layout, run.dtype, run.device)
            )
            self.notes.append(f"The candidate is saved as {save}.")
        fields: dict[str, Any] = self.fields | {"environment": describe_environment(run.device)}
        report = build_report(comparison, self.facts, layout, self.notes, self.failure_notes, **fields)
        return excused(report, self._objection)


def verify_run(*asked: Any) -> Report:
    """`asked` are the fields of `Asked`, here and below."""
    run = _Run(Asked(*asked))
    run.carry_out(run.compare)
    run.notes += sharpness(run.reader.manifest, run.comparison.tensors)
    return run.report()


def dropout_run(*asked: Any) -> Report:
    request = Asked(*asked)
    fields = request.fields | {"environment": describe_environment(request.run.device), "rule": "measured"}
    return _Run(request).carry_out(lambda replay: run_with_dropout(replay, fields))


def run_and_save(checkpoint: Path, *asked: Any) -> tuple[Report, resuming.Saved | None]:
    """Saves only if the steps so far pass."""
    request = Asked(*asked)
    run = _Run(request)

    def work(replay: Replay) -> resuming.Saved | None:
        run.compare(replay, last=request.run.resume_after)
        passed = run.comparison.verdict()[0] == "pass"
        return resuming.save(replay, checkpoint, run.comparison) if passed else None

    saved = run.carry_out(work)
    if saved and request.save:  # the second half saves the candidate, with these steps in it
        collective.on_first(lambda: torch.save(run.comparison.kept, checkpoint / _KEPT))
        request.save = None
    return run.report(), saved


def load_and_run(checkpoint: Path, saved: resuming.Saved, *asked: Any) -> Report:
    request = Asked(*asked)
    run, first = _Run(request, resumes=True), (request.run.resume_after or 0) + 1

    def work(replay: Replay) -> list[Cause]:
        lost = resuming.load(replay, checkpoint, saved, run.comparison)
        run.facts.resumed_at = first
        run.compare(replay, first)
        return lost

    if run.comparison.kept is not None and collective.rank() == 0:
        run.comparison.kept |= torch.load(checkpoint / _KEPT)
    lost = run.carry_out(work)
    # A step that overflows is repeated here, so another loss scale explains nothing.
    explains = run.comparison.verdict() == ("fail", None)
    causes = [cause for cause in lost if explains and cause.cause != "loss_scale"]
    run.notes += [f"No result shows it, but {cause.evidence}." for cause in lost if cause not in causes]
    run.notes += sharpness(run.reader.manifest, run.comparison.tensors)
    if not lost:
        run.failure_notes.append(
            "The checkpoint gave back all that was saved. Verify the second layout by itself."
        )
    if causes:
        run.fields["observed_causes"] = [
            Cause(c.cause, f"on resuming at step {first}, {c.evidence}") for c in causes
        ]
    run.fields["unexercised"] += resuming.unexercised(run.comparison)
    report = run.report()
    report.first_module = None if causes else report.first_module
    if any(check.name == "checkpoint" for tensor in report.tensors for check in tensor.checks):
        report.first_step = first
    return report


def _replay(replay: Replay, steps: range, comparison: Comparison, facts: RunFacts) -> dict[str, Any]:
    facts.learning_rates = replay.learning_rates
    for step, is_update, snapshot in replay.phases(steps):
        if replay.loss_scale > 1 and comparison.first_failure is None:
            facts.numbers["the loss scale"] = replay.loss_scale
        if not is_update and comparison.reader.manifest.keys("routing", step=step):
            tallies = collective.gather(replay.routing.tally(step, comparison.precision.noise))
            comparison.add_routing(joined(tallies), step)
        comparison.splits_rows |= replay.microbatch_count * replay.context.run.nproc > 1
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
        "performance": _performance(replay, steps[-1]),
        "observed_causes": leak_causes(replay, comparison),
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
