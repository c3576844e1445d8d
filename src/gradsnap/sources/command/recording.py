"""A user's command as the reference of a new golden."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from gradsnap.calibrate.calibration import Calibration
from gradsnap.calibrate.noise import Noise, NoiseTable
from gradsnap.calibrate.probes import few_probes
from gradsnap.errors import CouldNotRun
from gradsnap.golden.atomic import start_syncing
from gradsnap.golden.keys import DETAILED_STEPS, OPTIMIZER_KINDS, key_of, parse_key
from gradsnap.golden.manifest import StartEntry
from gradsnap.golden.reader import Reader
from gradsnap.golden.writer import Writer
from gradsnap.judge.settings import later_rates
from gradsnap.judge.splits import RANDOM
from gradsnap.judge.start import describe_draws
from gradsnap.observe.calls import stored_calls
from gradsnap.observe.plan import Feed, Plan
from gradsnap.observe.records import StepRecord
from gradsnap.observe.run import Run
from gradsnap.observe.samples import KnownSamples
from gradsnap.precision import PRECISIONS, ROUNDOFF
from gradsnap.sources.command.command import Command
from gradsnap.sources.command.feeding.batches import CannotFeed
from gradsnap.sources.command.feeding.dealing import (
    Steps,
    deal_at_loader,
    deal_at_model,
    deal_draws,
    training_batches,
    with_feed,
)
from gradsnap.sources.command.feeding.storing import write_draws
from gradsnap.sources.command.footprint import launches_that_fit
from gradsnap.sources.command.reference import ReferenceResults
from gradsnap.sources.command.runs import is_clipped_by_hand, run_of
from gradsnap.sources.command.side_by_side import SideBySide
from gradsnap.sources.command.traces import ProbeTraces
from gradsnap.sources.command.unreached import unreached

_MOST_FOR_GIT = 50e6  # bytes. GitHub warns of a file this large


class RecordedCommand(contextlib.ExitStack):
    """Leaving it stops any launch that is still running."""

    is_cheap = False

    def __init__(
        self, command: Command, plan: Plan, results: ReferenceResults, folder: Path, timeout: float,
        dtypes: list[str], progress: Callable[[str], None],
    ) -> None:  # fmt: skip
        """`results` are in the files of a launch that had this `plan`."""
        super().__init__()
        self._folder, self._dtypes, self._progress = folder.resolve(), dtypes, progress
        footprints = [rank.footprint for rank in results.steps[:DETAILED_STEPS][-1] if rank.footprint]
        self._launches = SideBySide(command, self._folder, timeout, launches_that_fit(footprints), progress)
        self.callback(self._launches.close)
        self._results, self._manifest = results, results.manifest
        self.plan = dataclasses.replace(plan, golden=str(self._folder), traces=True)
        self._reseeded, self._traces = dataclasses.replace(self.plan, reseeds=True), ProbeTraces()
        self.finest = PRECISIONS[self._manifest.reference["dtype"]].noise
        self._steps = dict(enumerate(results.steps, 1))
        self._feeds: list[Feed] = []  # that have not been tried
        self._stored_all_draws = True

    def write_reference(self) -> Reader:
        """While the first probe starts, for that takes longer."""
        first = few_probes(self.noises(), self.finest)[0]
        self.expect([dataclasses.replace(self.plan, probe=first, tries_interaction=True)])
        with ThreadPoolExecutor(1) as pool:
            writing = pool.submit(self._results.write, self._folder)
            while not writing.done():
                self._launches.keep_alive()
            writing.result()
        start_syncing([self._folder / name for name in self._manifest.files])
        self._reader = Reader(self._folder, self._manifest)
        self._launches.give(self._manifest)
        self._launches.expect(self._reseeded)
        self._feeds = list(self._possible_feeds())
        return self._reader

    def _possible_feeds(self) -> Iterator[Feed]:
        """They go backwards, so that labels that stay behind do not fit by luck."""
        calls = [call for rank in self._steps[1] for call in rank.calls]
        deals = [deal_at_loader] if training_batches(self._steps) else []
        # Otherwise the labels are outside the model.
        if calls and (len(calls[0]) > 1 or all(rank.model_gave_loss for rank in self._results.records[0])):
            deals.append(deal_at_model)
        for deal in deals:
            with contextlib.suppress(CannotFeed):
                yield deal(self._reader, self._steps, backwards=True)

    def noises(self) -> set[str]:
        """bf16's probes serve fp16 and TF32 too, unless the command cannot be that precise."""
        wanted = {name for rank in self._results.records[-1] for name in rank.asked_for} | {self.finest}
        wanted |= {PRECISIONS[name].noise for name in self._dtypes or ["bf16", "fp8"]}
        if wanted != {"fp32"} and self.finest != "fp8":
            wanted |= {"bf16", "fp16", "tf32"}
        return wanted - {"fp16", "tf32"} if self.finest == "bf16" else wanted

    def expect(self, plans: list[Plan]) -> None:
        """A noise's second probe will be fed, while there is a feed to try."""
        feeds, seen = list(self._feeds), set[str]()
        for plan in plans:
            probe = plan.probe
            assert probe is not None
            if probe.noise in seen and probe.routing == "follow" and feeds:
                plan = with_feed(plan, feeds.pop(0), self._manifest)
            seen.add(probe.noise)
            self._launches.expect(_as_launched(plan))

    @contextlib.contextmanager
    def run(self, plan: Plan) -> Iterator[Run]:
        with self._launches.finished(_as_launched(plan)) as running:
            if running.problem is not None:
                problem = f"Run again to measure its noise, the reference did not finish. {running.problem}"
                raise CouldNotRun(problem, running.output)
            run = run_of(running, plan, self._reader, str(self._folder))
            if plan.tries_interaction and run.weights is not None:
                self._weights, steps = run.weights.stats, running.steps()
                self._note_interaction([rank.record for step in (plan.steps, 1) for rank in steps[step]])
                self._store_draws(steps)
                self._note_casts([rank.record for rank in steps[plan.steps]])
                self._note_what_follows(later_rates([rank.record for rank in steps[plan.steps]]))
            with self._traces.taking(plan, running):
                yield run

    def _note_casts(self, ranks: list[StepRecord]) -> None:
        """From a probe, since compiled code does not say what was lifted in it."""
        assert self._manifest.command is not None
        if self.plan.lifts:
            self._manifest.command.casts_down = sorted({name for rank in ranks for name in rank.casts_down})

    def _note_what_follows(self, schedule: dict[str, float]) -> None:
        assert self._manifest.command is not None and self._manifest.command.settings is not None
        results = self._results
        self._manifest.command.settings.schedule = {} if results.ended else schedule
        if not results.ended:
            self._manifest.unexercised += unreached(results.steps, results.written, bool(schedule))

    def _store_draws(self, steps: Steps) -> None:
        """The first probe has the reference's seeds, and unlike the reference, may be slowed by the watch on them."""
        permuted = any(rank.record.loop_drew for rank in steps[max(steps)])
        self._stored_all_draws = write_draws(Writer(self._folder, self._manifest), steps) and not permuted
        assert self._manifest.command is not None
        in_model = any(rank.record.draws and rank.record.draws.in_model for rank in steps[1])
        self._manifest.command.draws_in_model = in_model and bool(self._manifest.keys("draw"))

    def next_feed(self, plan: Plan) -> Plan | None:
        if not self._feeds:
            return None
        fed = with_feed(plan, self._feeds.pop(0), self._manifest)
        self._launches.forget(lambda expected: expected.feed is fed.feed and expected != fed)
        return fed

    def _note_interaction(self, ranks: list[StepRecord]) -> None:
        manifest, module = (
            self._manifest,
            next(filter(None, (rank.interacting_module for rank in ranks)), None),
        )
        if module is not None and manifest.command is not None:
            manifest.command.interacting_module, manifest.task.rows_interact = module, True
            manifest.task.split = len(KnownSamples(stored_calls(self._reader, 1)).micro_batches)
            manifest.warnings.append(
                f"Rows interact in {module}, so only runs with the reference's micro-batches, or that join "
                "theirs as SyncBatchNorm does, can match."
            )

    def floors(self, name: str, noise: Noise, table: NoiseTable) -> Noise:
        """Probes clip and step the golden's own gradients with the reference's kernels, so they miss two errors."""
        floors, tensors = table.zeros(), self._manifest.tensors
        levels = {step: table.level(noise.values, step=step) for step in self._steps}
        for key in self._manifest.keys(*OPTIMIZER_KINDS, "average"):
            kind, parameter, step = parse_key(key)
            span, norm = table.spans[key], tensors[key].norm or 0.0
            # The norm for clipping, summed in another order or taken from the candidate's own gradients.
            pooled = noise.values[step - 1 - self._manifest.steps]
            floors[span][:2] = norm * max(self._results.norm_error, pooled, 0.1 * levels[step])
            if kind != "grad_norm" and norm:
                # Another kernel may round the new weights the other way.
                weights = self._weights[key_of("weight", parameter)]
                blocks = len(floors[span]) - 2
                sizes = weights.block_norms
                if len(sizes) != blocks or tensors[key].bands != tensors[key_of("weight", parameter)].bands:
                    sizes = np.full(blocks, weights.norm * math.sqrt(len(weights.shape) / max(1, blocks)))
                rounding = np.append([weights.norm, 0], sizes) * ROUNDOFF["fp32"]
                floors[span] = np.maximum(floors[span], rounding)
        return noise.at_least(Noise(floors, 0))

    def sums_over_tokens(self, parameter: str) -> bool:
        return True

    def _find_draws(self) -> StartEntry | None:
        self._progress("Starting the command again, to see which starting values depend on the seed")
        with self._launches.finished(self._reseeded) as running:
            if running.problem is None:
                return describe_draws(self._results.starts, [start.record for start in running.records(0)])
        self._manifest.warnings.append(
            f"Other starting values cannot be judged: with other seeds, the reference failed. {running.problem}"
        )
        return None

    def _draws_matter(self, reader: Reader, calibration: Calibration) -> bool:
        """Those that cannot be replayed. Many models draw for a layer drop that is zero."""
        if not any(rank.model_drew for rank in self._results.records[0]):
            # Its loop's draws cannot be tried apart from its loader's.
            drew = any(rank.loop_drew for rank in self._results.records[-1])
            return (drew or not self._stored_all_draws) and bool(training_batches(self._steps))
        self._progress("Running the command again, to see whether the model's random numbers matter")
        probe = few_probes(self.noises(), self.finest)[0]
        plan = dataclasses.replace(self.plan, steps=1, probe=probe, redraws=True)
        plan = with_feed(plan, deal_draws(reader, self._steps), self._manifest)
        return not calibration.is_rounding(calibration.errors_under(plan), 1)

    def examine(self, reader: Reader, calibration: Calibration) -> None:
        manifest, recorded = reader.manifest, reader.manifest.command
        assert recorded is not None
        self._traces.write(reader)
        recorded.start = self._find_draws()
        # One that was fed has matched, though its draws fell on other samples.
        if not (recorded.feedable or recorded.loader_feedable) and self._draws_matter(reader, calibration):
            recorded.random = True
            manifest.warnings.append(f"{RANDOM} So only runs with the reference's layout can match.")
        if self.finest != "fp32":
            manifest.warnings.append(
                f"The command computes in {manifest.reference['dtype']}, which gradsnap cannot turn off, so this "
                f"golden is loose: its gradients are known only to {manifest.noise[self.finest].typical:.1%}. For "
                "a check thousands of times tighter, record a reference with fp32 weights."
            )
        if (
            not manifest.sketched
            and (size := sum(file.size for file in manifest.files.values())) > _MOST_FOR_GIT
        ):
            manifest.warnings.append(
                f"At {size / 1e6:,.0f} MB this golden is too large for git. Record it with --sketch."
            )
        if is_clipped_by_hand(manifest):
            manifest.unexercised.append(
                "the gradients' scale, for the script's own clipping hides it, and only the loss shows it. Clip with "
                "torch.nn.utils.clip_grad_norm_, before which gradsnap can read them"
            )


def _as_launched(plan: Plan) -> Plan:
    """The first probe also records the random draws."""
    return dataclasses.replace(plan, draws=True) if plan.tries_interaction else plan
