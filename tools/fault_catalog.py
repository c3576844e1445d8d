"""How to run each bug in faults.py, and what a right diagnosis of it is."""

from dataclasses import dataclass, field
from pathlib import Path

FAULTS_FILE = Path(__file__).with_name("faults.py")


@dataclass
class Fault:
    name: str
    options: dict  # for gradsnap.verify; "{}" stands for the faulty function
    causes: set  # any of these is right
    module: str | None = None
    golden: str = "decoder"  # decoder, esm, steps or smoothing
    step: int = 1
    dtypes: tuple = field(default=("fp32", "bf16"))

    def arguments(self):
        own = f"{FAULTS_FILE}:{self.name}"
        return {
            k: v.format(own, file=FAULTS_FILE) if isinstance(v, str) else v for k, v in self.options.items()
        }


_ONE, _TWO = {"strategy": "{}"}, {"strategy": "{}", "nproc": 2}
_MICRO = _ONE | {"accumulate": 4}
_STEPS = {"golden": "steps", "dtypes": ("fp32", "bf16-mixed")}
_SMOOTHING = {"case": "{}", "strategy": "tp:2", "backend": "{file}:same_rows_everywhere"}

CATALOG = [
    Fault("mean_of_means", _TWO, {"normalisation"}),
    Fault("summed_loss", _TWO, {"scale"}),
    Fault("divided_twice", _TWO, {"scale"}),
    Fault("accumulator_divided", _MICRO, {"accumulation"}),
    Fault("buffer_overwritten", _MICRO, {"accumulation"}),
    Fault("bypassed_ddp", _TWO, {"replicas"}),
    Fault("norms_not_summed", {"strategy": "{}+sp:2"}, {"replicas"}),
    Fault("partial_called_replicated", {"strategy": "{}+tp:2"}, {"replicas", "backward"}),
    Fault("smoothing_over_own_shard", _SMOOTHING, {"loss", "replicas"}, golden="smoothing"),
    Fault("shards_out_of_order", _TWO, {"permuted"}),
    Fault("shard_lost", _TWO, {"region"}),
    Fault("row_lost", _TWO, {"region"}),
    Fault("documents_attend", {"layout": "{}"}, {"sequences"}, "model.layers.0"),
    Fault("pooled_token_dropout", _ONE | {"layout": "packed"}, {"forward"}, "esm.embeddings", "esm"),
    Fault("lengths_rounded_down", {"strategy": "{}+cp:2"}, {"positions", "sequences"}, "model.layers.0"),
    Fault("causality_lost", _ONE | {"accumulate": 19}, {"forward"}, "model.layers.0"),
    Fault("dq_scaled", _ONE, {"backward", "scale"}, "model.layers.3"),
    Fault("reentrant_drops_shared", _ONE, {"backward", "zero"}, "model.layers.2"),
    Fault("branch_folded_away", _ONE, {"backward", "zero"}, "model.layers.2"),
    Fault("dummy_step", _ONE, {"optimizer"}, **_STEPS),
    Fault("stale_compute_weights", _ONE, {"stale_state"}, step=2, **_STEPS),
    Fault("forward_before_optimizer", _TWO, {"optimizer"}, **_STEPS),
    Fault("clipped_per_stage", {"strategy": "{}+pp:2"}, {"optimizer"}, **_STEPS),
    Fault("decay_everywhere", _ONE, {"optimizer"}, **_STEPS),
    Fault("backward_scales_frozen", _ONE | {"backend": "te"}, {"backward"}, golden="steps", dtypes=("fp8",)),
]
