"""The dtypes that a run may name, and what each means."""

from dataclasses import dataclass

from gradsnap.errors import require_choice


@dataclass(frozen=True)
class Precision:
    name: str
    weights: str  # the torch dtype that the optimizer updates
    compute: str  # the torch dtype of activations
    noise: str  # which of the golden's measured noises sets the tolerances

    @property
    def mixed(self) -> bool:
        return self.weights != self.compute

    @property
    def has_master_weights(self) -> bool:
        return self.weights in ("float32", "float64")


PRECISIONS = {
    precision.name: precision
    for precision in (
        Precision("fp32", "float32", "float32", "fp32"),
        Precision("tf32", "float32", "float32", "tf32"),
        Precision("bf16", "bfloat16", "bfloat16", "bf16"),
        Precision("fp16", "float16", "float16", "fp16"),
        Precision("bf16-mixed", "float32", "bfloat16", "bf16"),
        Precision("fp16-mixed", "float32", "float16", "fp16"),
        Precision("fp8", "float32", "bfloat16", "fp8"),
    )
}
FP64 = Precision("fp64", "float64", "float64", "fp32")  # only the recorder runs in it

# The largest relative error of one rounding. FP8 runs round everything but GEMM inputs to bf16.
ROUNDOFF = {"fp32": 2.0**-24, "tf32": 2.0**-11, "fp16": 2.0**-11, "bf16": 2.0**-8, "fp8": 2.0**-8}


def precision_named(name: str) -> Precision:
    return PRECISIONS[require_choice("dtype", name, PRECISIONS)]
