"""Packed rows tell a model its documents' boundaries, and a leak across them is named."""

import json

import torch
from shrunk_models import refused, shrunk
from support import LLAMA
from transformers import DataCollatorWithFlattening

import gradsnap

PLUGINS = """
import json, pathlib, torch

def spy(model, context):
    def keep(module, args, kwargs):
        seen = {k: [v.tolist(), str(v.dtype)] if torch.is_tensor(v) else v for k, v in kwargs.items()}
        pathlib.Path(__file__).with_name("seen.json").write_text(json.dumps(seen))

    model.register_forward_pre_hook(keep, with_kwargs=True)
    return model

def narrow(model, context):
    forward = model.forward
    model.forward = lambda input_ids, position_ids: forward(input_ids, position_ids=position_ids)
    return model
"""


def test_a_model_gets_what_the_flattening_collator_gives_if_it_takes_that(tmp_path):
    (plugins := tmp_path / "plugins.py").write_text(PLUGINS)
    backends = [f"{plugins}:spy", f"{plugins}:narrow"]
    gradsnap.verify(LLAMA, backend=backends, layout="packed", device="cpu").raise_for_failure()
    collate = DataCollatorWithFlattening(return_flash_attn_kwargs=True, return_seq_idx=True)
    wanted = collate([{"input_ids": row["input_ids"]} for row in gradsnap.load(LLAMA).samples()])
    del wanted["labels"]
    wanted = {k: [v.tolist(), str(v.dtype)] if torch.is_tensor(v) else v for k, v in wanted.items()}
    assert json.loads((tmp_path / "seen.json").read_text()) == wanted


def test_a_recurrence_that_ignores_the_boundaries_is_named(tmp_path):
    golden = shrunk(tmp_path, "minimax", num_local_experts=2)
    for report in gradsnap.verify(golden, layout="packed", strategy="single,pp:2", device="cpu"):
        assert [cause.cause for cause in report.diagnosis] == ["forward", "sequences"], str(report)
        assert "state crosses documents in model.layers.1.self_attn" in report.diagnosis[1].evidence


def test_a_hybrid_without_the_kernels_that_take_boundaries_could_not_run(tmp_path):
    golden = shrunk(tmp_path, "lfm2", full_attn_idxs=[1])
    (report,) = gradsnap.verify(golden, layout="packed", device="cpu")
    refused(report, "causal_conv1d")
