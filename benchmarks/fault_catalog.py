"""How to run each bug in the files named below, and what a right diagnosis of it is. Model-labelled."""

from dataclasses import dataclass, field
from fnmatch import fnmatch
from pathlib import Path

FAULTS_FILE = Path(__file__).with_name("faults.py")
CASES_FILE = Path(__file__).with_name("fault_cases.py")
TIED = f"{Path(__file__).with_name('training_faults.py')}:tied"
# For each kind of golden, how it is recorded. A model is an architecture's name.
GOLDENS = {
    "decoder": {},
    "steps": {"steps": 5},
    "esm": {"model": "esm"},
    "experts": {"model": "mixtral"},
    "window": {"model": "mistral", "overrides": {"sliding_window": 128}},
    "smoothing": {"case": f"{FAULTS_FILE}:smoothing"},
    "weighted": {"case": f"{CASES_FILE}:weighted"},
    "convolution": {"case": f"{CASES_FILE}:packed_convolution"},
    "lora": {"case": f"{CASES_FILE}:lora", "steps": 2},
    "statistics": {"case": f"{CASES_FILE}:running_statistics"},
    "scheduled": {"case": TIED, "steps": 4, "optimizer": {"schedule": "linear"}},
    "muon": {"case": TIED, "steps": 2, "optimizer": {"name": "muon"}},
}


@dataclass
class Fault:
    name: str
    options: dict  # for gradsnap.verify; "{}" stands for the faulty function
    causes: set  # any of these is right, and any other but `unknown` is wrong
    module: str | None = None
    golden: str = "decoder"  # a key of GOLDENS
    step: int = 1
    also_in: str = ""  # a glob of other modules that have the same bug
    dtypes: tuple = field(default=("fp32", "bf16"))
    twin: str | None = None  # what takes the faulty function's place in an honest run

    def arguments(self, honest=False):
        case = GOLDENS[self.golden].get("case", "")
        own = self.twin if honest else f"{case.rpartition(':')[0] or FAULTS_FILE}:{self.name}"
        options = ({"case": case} if case else {}) | self.options
        return {k: v.format(own, file=FAULTS_FILE) if isinstance(v, str) else v for k, v in options.items()}

    def wrong_causes(self, causes):
        return [cause for cause in causes if cause not in {*self.causes, "unknown"}]

    def is_wrong_module(self, module):
        """A module around the right one is only less sharp."""
        around = f"{self.module}.".startswith(f"{module}.")
        return bool(module) and not around and not fnmatch(module, self.also_in)


_ONE, _TWO = {"strategy": "{}"}, {"strategy": "{}", "nproc": 2}
_MICRO = _ONE | {"accumulate": 4}
_STEPS = {"golden": "steps", "dtypes": ("fp32", "bf16-mixed")}
_SMOOTHING = {"case": "{}", "strategy": "tp:2", "backend": "{file}:same_rows_everywhere"}
_ATTENTION, _UP = "model.layers.0.self_attn", "model.layers.2.mlp.up_proj"
_RESUMED = {"resume_after": 2, "resume_strategy": "{}"}
_SCHEDULED = _STEPS | {"golden": "scheduled"}
_LOADING = _SCHEDULED | {"step": 3, "twin": "single"}
_RECOMPUTED = {"backend": "{}", "checkpointing": True, "dropout": True}

CATALOG = [
    Fault("mean_of_means", _TWO, {"normalisation"}),
    Fault("summed_loss", _TWO, {"scale"}),
    Fault("divided_twice", _TWO, {"scale"}),
    Fault("accumulator_divided", _MICRO, {"accumulation"}),
    Fault("buffer_overwritten", _MICRO, {"accumulation"}),
    Fault("bypassed_ddp", _TWO, {"replicas"}),
    Fault("norms_not_summed", {"strategy": "{}+sp:2"}, {"replicas"}),
    Fault("partial_called_replicated", {"strategy": "{}+tp:2"}, {"replicas"}),
    Fault("smoothing_over_own_shard", _SMOOTHING, {"loss", "replicas"}, golden="smoothing"),
    Fault("shards_out_of_order", _TWO, {"permuted"}, _UP),
    Fault("shard_lost", _TWO, {"region"}, _UP),
    Fault("row_lost", _TWO, {"region"}, _UP),
    Fault("documents_attend", {"layout": "{}"}, {"forward", "sequences"}, _ATTENTION),
    Fault("pooled_token_dropout", _ONE | {"layout": "packed"}, {"forward"}, "esm.embeddings", "esm"),
    Fault("lengths_rounded_down", {"strategy": "{}+cp:2"}, {"forward", "positions"}, _ATTENTION),
    Fault("causality_lost", _ONE | {"accumulate": 19}, {"forward", "sequences"}, _ATTENTION),
    Fault("dq_scaled", _ONE, {"backward"}, "model.layers.3.self_attn", also_in="*.self_attn"),
    Fault("reentrant_drops_shared", _ONE, {"backward"}, "model.layers.2.self_attn.v_proj"),
    Fault("branch_folded_away", _ONE, {"backward"}, "model.layers.2.mlp.act_fn"),
    Fault("dummy_step", _ONE, {"optimizer"}, **_STEPS),
    Fault(
        "stale_compute_weights", _ONE, {"stale_state"}, "model.embed_tokens", step=2, also_in="*", **_STEPS
    ),
    Fault("forward_before_optimizer", _TWO, {"optimizer"}, **_STEPS),
    Fault("clipped_per_stage", {"strategy": "{}+pp:2"}, {"optimizer"}, **_STEPS),
    Fault("decay_everywhere", _ONE, {"optimizer"}, **_STEPS),
    Fault(
        "backward_scales_frozen", _ONE | {"backend": "te"}, {"fp8_scaling"}, golden="steps", dtypes=("fp8",)
    ),
    Fault("wrong_router", _ONE, {"forward"}, "model.layers.0.mlp.gate", "experts"),
    Fault("sliding_window_dropped", _ONE, {"forward", "positions"}, _ATTENTION, "window"),
    Fault("lora_factor_unreduced", _TWO, {"replicas"}, step=2, **_STEPS | {"golden": "lora"}),
    Fault("buffer_spoilt", _ONE, {"buffers"}, golden="statistics"),
    Fault("token_weight_dropped", {"case": "{}", "accumulate": 4}, {"loss"}, golden="weighted"),
    Fault("stray_token_weight", _MICRO, {"loss"}),
    Fault("convolution_crosses_documents", {"case": "{}"}, {"forward"}, "layers.0.mixer", "convolution"),
    Fault("nan_gradients", _ONE, {"non_finite"}, "model.layers.2.mlp.act_fn"),
    Fault("rate_times_ranks", _TWO, {"optimizer"}, **_STEPS),
    Fault("moments_dropped", _RESUMED, {"moments"}, **_LOADING),
    Fault("step_count_reset", _RESUMED, {"step_count"}, **_LOADING),
    Fault("schedule_restarted", _RESUMED, {"schedule"}, **_LOADING),
    Fault("data_restarted", _RESUMED, {"data"}, **_LOADING),
    Fault("masters_from_bf16", _RESUMED, {"master_weights"}, **_LOADING),
    Fault("untied_on_load", _RESUMED, {"tied_weights"}, **_LOADING),
    Fault("muon_on_shards", _TWO, {"optimizer"}, twin="fsdp2", **_STEPS | {"golden": "muon"}),
    Fault(
        "new_masks_in_recomputation",
        _RECOMPUTED,
        {"recomputation"},
        "layers.1.drop",
        also_in="*.drop",
        twin="eager",
        **_SCHEDULED,
    ),
]


def with_distinct_twins():
    """One bug for each honest twin, since several may share it."""
    return list({str(fault.arguments(honest=True)): fault for fault in CATALOG if fault.twin}.values())
