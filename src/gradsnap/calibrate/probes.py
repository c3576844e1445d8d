"""Which probes measure a golden's noise. The cheaper a run is, the more there are."""

import dataclasses

from gradsnap.golden.manifest import OptimizerSettings
from gradsnap.golden.optimizers import is_elementwise
from gradsnap.observe.plan import Probe

_FP32_JITTER = 2.0**-23
# An optimizer amplifies a few elements' noise, rarely and greatly. Louder probes meet those cases.
_AMPLIFIED_JITTER = 2.0**-18
FEW = 2  # for each precision, where every probe is a launch. Each then disturbs in several ways at once
_FEW_JITTER = 2.0**-22
# It rounds as the reference did, so that each near-tie that it flips is across from the golden's.
TIES = Probe("fp32", "fp32", 99, fused_attention=True, flip_ties=True)
UNDISTURBED = Probe("fp32", "fp32", 98)


def many_probes(wanted: set[str], optimizer: OptimizerSettings | None = None) -> list[Probe]:
    """For a step that runs in warm ranks. `wanted` are names of noises."""
    counts = {"fp32": 4}
    counts["bf16"] = 6 if wanted - {"fp32"} else 0
    counts["bf16@cpu"] = 1 if wanted & {"bf16", "fp16"} else 0
    counts["fp16"] = (3 if optimizer else 1) if wanted & {"fp16", "tf32"} else 0
    counts["fp8"] = 3 if "fp8" in wanted else 0
    counts["amplified"] = 3 if optimizer else 0
    counts["optimizer"] = 3 if optimizer and not is_elementwise(optimizer) else 0
    jitters = {"fp32": _FP32_JITTER, "amplified": _AMPLIFIED_JITTER, "optimizer": _FP32_JITTER}
    probes = [
        Probe(
            noise,
            dtype="fp32" if noise in jitters else "fp16-mixed" if noise == "fp16" else "bf16-mixed",
            seed=100 * group + index,
            # Eager attention rounds its scores. A fused kernel does not, but its backward pass
            # starts from the rounded output, so each has noise that the other lacks.
            fused_attention=index % 2 == 0,
            random_rounding=index in (2, 3),
            jitter=jitters.get(noise, 0.0) if (noise, index) != ("fp32", 0) else 0.0,
            truncate_attention=(noise, index) == ("fp32", 2),
        )
        for group, (noise, count) in enumerate(counts.items())
        for index in range(count)
    ]
    return [TIES, *probes]


def few_probes(wanted: set[str], finest: str) -> list[Probe]:
    """For a command. `finest` is the noise of the most precise dtype that it can run in."""
    if finest == "fp32":
        probes = [
            Probe("fp32", "fp32", 0, jitter=_FEW_JITTER, truncate_attention=True),
            Probe("fp32", "fp32", 1, jitter=_FEW_JITTER, flip_ties=True),
            dataclasses.replace(TIES, noise="ties"),
        ]
    else:
        probes = []
    if finest != "fp8" and wanted - {"fp32"}:
        probes += [Probe("bf16", "bf16-mixed", seed) for seed in range(FEW)]
    if "fp8" in wanted:
        probes += [Probe("fp8", "bf16-mixed", seed) for seed in range(FEW if finest == "fp8" else 1)]
    return probes
