"""Put one piece of training through gradsnap's three ways in: the built-in step, a loop and a command.

All three have the same model, weights, batches and optimizer settings. The loop and the command also run the same
code, which is plain_training.py's.
"""

import contextlib
import dataclasses
import json
import pickle
import subprocess
from dataclasses import dataclass
from pathlib import Path

import torch
from architectures import write_config
from fault_catalog import CATALOG, FAULTS_FILE, GOLDENS
from warm_launcher import TORCH, serve

import gradsnap
from gradsnap.golden.manifest import OptimizerSettings

WAYS = ("built-in", "loop", "command")
_SCRIPT, _LOOP = (
    Path(__file__).resolve().with_name(name) for name in ("plain_training.py", "checked_loop.py")
)
_MODELS = [f"transformers.models.{name}.modeling_{name}" for name in ("llama", "esm", "mistral", "mixtral")]


@dataclass(frozen=True)
class Layout:
    parallel: str = "single"  # any other takes two ranks
    accumulate: int = 1
    packed: bool = False
    resumes: bool = False
    recomputes: bool = False  # with a run that has dropout on

    def __str__(self):
        flags = [name for name in ("packed", "resumes", "recomputes") if getattr(self, name)]
        return "-".join([f"{self.parallel}x{self.accumulate}", *flags])

    @property
    def ranks(self):
        return 1 if self.parallel == "single" else 2

    def builtin_options(self):
        options = {"strategy": self.parallel, "nproc": self.ranks, "accumulate": self.accumulate}
        if self.parallel == "replicated":
            options |= {"strategy": "tp", "backend": f"{FAULTS_FILE}:same_rows_everywhere"}
        if self.packed:
            options["layout"] = "packed"
        if self.resumes:
            options["resume_after"] = 2
        if self.recomputes:
            options |= {"checkpointing": True, "dropout": True}
        return options


# The layout in which plain_training.py has each of the catalog's bugs.
_BUGS_BY_LAYOUT = {
    Layout(): """pooled_token_dropout dq_scaled reentrant_drops_shared branch_folded_away dummy_step
        stale_compute_weights decay_everywhere wrong_router sliding_window_dropped buffer_spoilt
        convolution_crosses_documents nan_gradients""",
    Layout(accumulate=4): "accumulator_divided buffer_overwritten token_weight_dropped stray_token_weight",
    Layout(accumulate=19): "causality_lost",
    Layout(packed=True): "documents_attend",
    Layout(
        resumes=True
    ): """moments_dropped step_count_reset schedule_restarted data_restarted masters_from_bf16
        untied_on_load""",
    Layout(recomputes=True): "new_masks_in_recomputation",
    Layout(
        "ddp"
    ): "mean_of_means summed_loss divided_twice bypassed_ddp lora_factor_unreduced rate_times_ranks",
    Layout("fsdp2"): "shards_out_of_order shard_lost row_lost forward_before_optimizer muon_on_shards",
    Layout("tp"): "partial_called_replicated",
    Layout("sp"): "norms_not_summed",
    Layout("cp"): "lengths_rounded_down",
    Layout("pp"): "clipped_per_stage",
    Layout("replicated"): "smoothing_over_own_shard",
}
LAYOUT_OF = {name: layout for layout, names in _BUGS_BY_LAYOUT.items() for name in names.split()}
FAULTS = [fault for fault in CATALOG if fault.name in LAYOUT_OF]


@dataclass(frozen=True)
class Trial:
    """One piece of training, to put through any way in."""

    golden: str  # the kind
    layout: Layout = Layout()
    dtype: str = "fp32"
    bug: str = ""  # plain_training.py's name for it
    case: str | None = None  # in the place of the golden's
    builtin: tuple = ()  # the options that plant the bug in the built-in step, if the case does not

    def __str__(self):
        name = self.bug or (self.case or "").rpartition(":")[2] or "correct"
        return f"{name}-{self.golden}-{self.layout}-{self.dtype}"

    def twin(self):
        return Trial(self.golden, self.layout, self.dtype)


def trial_of(fault, dtype="fp32"):
    options = fault.arguments()
    return Trial(
        fault.golden, LAYOUT_OF[fault.name], dtype, fault.name, options.get("case"), tuple(options.items())
    )


@contextlib.contextmanager
def ways_in(work, kinds=GOLDENS, calibrate="fp32"):
    with serve([*TORCH, *_MODELS, "checked_loop", "gradsnap.api.golden"]) as launcher:
        yield WaysIn(Path(work).resolve(), launcher, kinds, calibrate)


class WaysIn:
    """Records goldens in `work` as they are needed. A run gives its reports, up to the first that is no pass."""

    def __init__(self, work, launcher, kinds, calibrate):
        """A kind of golden is the options that record it, or has the `folder` of one that exists."""
        self._work, self._launcher, self._kinds, self._calibrate = work, launcher, kinds, calibrate
        self._loop_reports = {}

    def run(self, way, trial):
        return {"built-in": self._builtin, "loop": self._loop, "command": self._command}[way](trial)

    def golden(self, kind):
        """For the built-in step and the loop."""
        options = {"calibrate": self._calibrate} | self._kinds[kind]
        folder = options.get("folder", self._work / kind)
        if not folder.exists():
            if "case" not in options:
                options["model"] = write_config(self._work / "configs" / kind, options.get("model", "llama"))
            gradsnap.record(folder, device="cpu", **options)
        return folder

    def command_golden(self, kind):
        folder = self._work / f"{kind}-command"
        if not folder.exists():
            self.record_command(folder, Trial(kind, Layout(accumulate=self._kinds[kind].get("split", 1))))
        return folder

    def record_command(self, folder, trial, **options):
        kind, (words,) = self._kinds[trial.golden], self._launches(trial)
        options |= {"steps": kind.get("steps", 1), "calibrate": kind.get("calibrate", self._calibrate)}
        with self._in_empty_folder():
            gradsnap.record(folder, command=self._launcher(trial.layout.ranks, _SCRIPT, *words), **options)
        return folder

    def _in_empty_folder(self):
        (folder := self._work / "empty").mkdir(exist_ok=True)
        return contextlib.chdir(folder)

    def _job(self, kind):
        """The built-in golden's inputs, in a file that a script can read by itself."""
        file = self._work / f"{kind}.pt"
        if not file.exists():
            golden = gradsnap.load(self.golden(kind), case=self._kinds[kind].get("case"))
            model = golden.build_model()
            job = {
                "architecture": type(model).__name__,
                "config": json.loads(model.config.to_json_string(False))
                if hasattr(model, "config")
                else None,
                "weights": model.state_dict(),
                "batches": [golden.batch(step=step + 1) for step in range(golden.steps)],
                "optimizer": dataclasses.asdict(golden.optimizer_settings or OptimizerSettings()),
            }
            torch.save(job, file)
        return file

    def _launches(self, trial):
        """The script's words: once, or for the run that saves and the one that resumes."""
        layout = trial.layout
        words = [str(self._job(trial.golden)), "--parallel", layout.parallel, "--dtype", trial.dtype]
        words += ["--accumulate", str(layout.accumulate), f"--bug={trial.bug}"]
        if case := trial.case or self._kinds[trial.golden].get("case"):
            words += ["--case", case]
        if layout.packed:
            words.append("--packed")
        if layout.recomputes:
            words.append("--recompute")
        if layout.resumes:
            return [[*words, flag, "checkpoint.pt"] for flag in ("--save", "--load")]
        return [words]

    def _builtin(self, trial):
        options = dict(trial.builtin) or trial.layout.builtin_options()
        if case := trial.case or self._kinds[trial.golden].get("case"):
            options["case"] = case
        return _until_one_fails(
            gradsnap.verify(self.golden(trial.golden), device="cpu", dtype=trial.dtype, **options)
        )

    def _command(self, trial):
        first, *second = (
            self._launcher(trial.layout.ranks, _SCRIPT, *words) for words in self._launches(trial)
        )
        options = {"resume": second[0] if second else None, "dropout": trial.layout.recomputes}
        if trial.dtype != "fp32":  # or a second run, lifted to fp32, would catch what this one misses
            options["dtype"] = trial.dtype
        golden = self.command_golden(trial.golden)
        with self._in_empty_folder():
            return _until_one_fails(gradsnap.verify(golden, command=first, timeout=200, **options))

    def _loop(self, trial):
        self.run_loops([trial])
        return self._loop_reports[trial]

    def run_loops(self, trials):
        """Ahead of `run`, so that they share one launch for each number of ranks."""
        new = [trial for trial in dict.fromkeys(trials) if trial not in self._loop_reports]
        for ranks in sorted({trial.layout.ranks for trial in new}):
            some = [trial for trial in new if trial.layout.ranks == ranks]
            scenarios = [
                {
                    "golden": str(self.golden(t.golden)),
                    "launches": self._launches(t),
                    "dropout": t.layout.recomputes,
                }
                for t in some
            ]
            given, taken = self._work / "scenarios.json", self._work / "reports.pickle"
            given.write_text(json.dumps(scenarios))
            subprocess.run(
                self._launcher(ranks, _LOOP, given, taken), cwd=self._work, check=True, timeout=900
            )
            self._loop_reports.update(zip(some, pickle.loads(taken.read_bytes()), strict=True))


def _until_one_fails(reports):
    reports = list(reports)
    return reports[: next((number for number, report in enumerate(reports, 1) if not report.passed), None)]
