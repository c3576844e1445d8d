"""The pass rules in use elsewhere, applied to a candidate and a same-dtype reference."""

import torch
from safetensors.torch import load_file

_DTYPES = {"fp32": torch.float32, "tf32": torch.float32, "fp16": torch.float16}


def rival_verdicts(candidate_file, reference_file, dtype):
    """For each rule, whether it passes. All see every step, and the worst replica."""
    candidate, reference = load_file(candidate_file), load_file(reference_file)
    pairs = {key: (candidate.get(key, torch.zeros_like(values)), values) for key, values in reference.items()}
    gradients = [
        (c.flatten().double(), r.flatten().double()) for key, (c, r) in pairs.items() if "grad/" in key
    ]
    losses = [pair for key, pair in pairs.items() if key.endswith("loss")]
    kind = _DTYPES.get(dtype.removesuffix("-mixed"), torch.bfloat16)
    return {
        "assert_close": all(_close(c.to(kind), r.to(kind)) for c, r in pairs.values()),
        "cosine > 0.8": all(
            c @ r >= 0.8 * c.norm() * r.norm() and (c.any() or not r.any()) for c, r in gradients
        ),
        "relative error < 8.3%": all((c - r).norm() <= 0.083 * r.norm() for c, r in gradients),
        "loss within 5%": all((c - r).abs() <= 0.05 * r.abs() for c, r in losses),
    }


def _close(candidate, reference):
    try:
        torch.testing.assert_close(candidate, reference)
    except AssertionError:
        return False
    return True
