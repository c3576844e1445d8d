"""Run torchtitan with a bug that begins at step 90: its rotary table is built again, with the default base."""

import importlib
import itertools
import runpy
import sys

sys.path.insert(0, "")
Transformer = importlib.import_module("torchtitan.models.llama3").Transformer
calls, forward = itertools.count(1), Transformer.forward


def with_bug(model, *args, **kwargs):
    if next(calls) == 90:
        model.model_args.rope_theta = 10000
        model.freqs_cis.copy_(model._precompute_freqs_cis())
    return forward(model, *args, **kwargs)


Transformer.forward = with_bug
runpy.run_module("torchtitan.train", run_name="__main__", alter_sys=True)
