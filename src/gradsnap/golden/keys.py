"""Tensor keys, such as `loss`, `grad/lm_head.weight` and `step2/update/lm_head.weight`."""

import functools
import re
from typing import NamedTuple

# Results of these kinds locate a failure and never cause one.
DIAGNOSTIC_KINDS = ("activation", "activation_grad")
# These exist once the backward pass has run.
BACKWARD_KINDS = ("loss", "logits", "grad", "input_grad", "new_buffer", "average")
GRADIENT_KINDS = ("grad", "input_grad")
# These exist only once the optimizer has stepped.
OPTIMIZER_KINDS = ("grad_norm", "update")
RESULT_KINDS = (*BACKWARD_KINDS, *OPTIMIZER_KINDS, *DIAGNOSTIC_KINDS)
# A sketched golden stores only a sketch of the large ones among these.
SKETCHED_KINDS = ("logits", "grad", "input_grad", "update", "average")

# A command's results after this many steps are stored only as coarse sketches.
DETAILED_STEPS = 3

OUTSIDE = "outside."  # before the name of a module that a command calls beside its model

_STEP_PREFIX = re.compile(r"step([1-9]\d*)/")


class Key(NamedTuple):
    kind: str
    name: str = ""
    step: int = 1

    def __str__(self) -> str:
        prefix = f"step{self.step}/" if self.step > 1 else ""
        return prefix + self.kind + (f"/{self.name}" if self.name else "")


def key_of(kind: str, name: str = "", step: int = 1) -> str:
    return str(Key(kind, name, step))


@functools.lru_cache(maxsize=2**19)
def parse_key(key: str) -> Key:
    prefix = _STEP_PREFIX.match(key)
    kind, _, name = key[prefix.end() if prefix else 0 :].partition("/")
    return Key(kind, name, int(prefix[1]) if prefix else 1)
