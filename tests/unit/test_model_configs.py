"""Configs as transformers saves them."""

import json
import math

import pytest
import transformers
from support import snap

import gradsnap

MAMBA2 = {"vocab_size": 31, "hidden_size": 16, "num_hidden_layers": 1, "num_heads": 4, "head_dim": 8}
MAMBA2 |= {"n_groups": 1, "state_size": 4, "chunk_size": 4}
SMALL = ("--device", "cpu", "--calibrate", "fp32", "--rows", 2, "--max-length", 9)


def save_mamba2(folder, **changes):
    transformers.Mamba2Config(**MAMBA2).save_pretrained(folder)
    path = folder / "config.json"
    assert '"__float__": "Infinity"' in path.read_text()
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    return folder


@pytest.mark.parametrize("changes", [{}, {"time_step_limit": [0.0, math.inf]}], ids=["tagged", "bare"])
def test_infinity_in_a_config_survives_the_manifest(tmp_path, changes):
    model, out = save_mamba2(tmp_path / "model", **changes), tmp_path / "golden"
    recorded = snap("record", "--model", model, "--out", out, *SMALL)
    assert recorded.code == 0, recorded.output
    json.loads((out / "manifest.json").read_text(), parse_constant=pytest.fail)  # strict JSON
    assert list(gradsnap.load(out).build_model().config.time_step_limit) == [0.0, math.inf]


@pytest.mark.parametrize(
    "setting", [{"auto_map": {"AutoConfig": "planted.Config"}}, {"_attn_implementation": "someone/kernel"}]
)
def test_such_a_config_still_needs_trust_for_code(tmp_path, setting):
    model = save_mamba2(tmp_path / "model", **setting)
    snap("record", "--model", model, "--out", tmp_path / "golden", *SMALL).refused("--trust-remote-code")
