"""Each example passes on 2 CPU ranks, and fails with a one-line bug planted in it."""

import json
import runpy
import subprocess
import sys

import pytest
from support import LLAMA, ROOT

import gradsnap

EXAMPLES = ROOT / "examples"
# The example, the text to replace, the bug, and what the report must say.
BUGS = {
    "bypassed-ddp": ("torchrun_loop", "model(**batch)", "model.module(**batch)", "replicas disagree"),
    "mean-of-means": ("torchrun_loop", "golden.rescale_loss(output.loss)", "output.loss", "rescale_loss"),
    "local-count": ("hf_trainer", "across_devices=True", "across_devices=False", "weighted wrongly"),
    "divided-twice": ("accelerate_loop", "loss * MICROBATCHES", "loss", "0.50 × the golden"),
    "missing-average": (
        "lightning_module",
        "targets / self.trainer.world_size",
        "targets",
        "0.50 × the golden",
    ),
    "leaky-packing": (
        "fused_model",
        "(sequence[:, None] == sequence) & (position[:, None] >= position)",
        "torch.ones(len(tokens), len(tokens)).tril().bool()",
        "mask between packed sequences",
    ),
    "unmasked-padding": ("fused_model", ">= self.vocabulary", "> self.vocabulary", "padding"),
    "not-interleaved": ("fused_model", "groups=config.num_key_value_heads", "groups=1", "another function"),
    "unequal-shares": ("vision", "golden.rescale_loss(loss).backward()", "loss.backward()", "rescale_loss"),
}
ALL = sorted(path.stem for path in EXAMPLES.glob("*.py"))
NAMES = [name for name in ALL if name != "megatron_core"]  # which needs a GPU: see gpu/test_other_stacks.py


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("examples")
    gradsnap.record(folder / "golden", case=runpy.run_path(str(EXAMPLES / "vision.py"))["case"], device="cpu")
    goldens = dict.fromkeys(NAMES, str(LLAMA)) | {"vision": str(folder / "golden")}
    jobs = {name: [str(EXAMPLES / f"{name}.py"), goldens[name]] for name in NAMES}
    for bug, (name, right, wrong, _) in BUGS.items():
        text = (EXAMPLES / f"{name}.py").read_text()
        assert text.count(right) == 1, bug
        (folder / f"{bug}.py").write_text(text.replace(right, wrong))
        jobs[bug] = [str(folder / f"{bug}.py"), goldens[name]]
    (folder / "jobs.json").write_text(json.dumps(jobs))
    command = [sys.executable, ROOT / "tests" / "example_runner.py", folder / "jobs.json"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr[-4000:]
    return {name: json.loads((folder / f"{name}.json").read_text()) for name in jobs}


@pytest.mark.parametrize("name", NAMES)
def test_example_passes(outcomes, name):
    for outcome, text in outcomes[name]:
        assert outcome == "pass", text
    assert "PASS" in outcomes[name][0][1] and "nproc=2" in outcomes[name][0][1]


@pytest.mark.parametrize("bug", BUGS)
def test_planted_bug_fails_on_every_rank(outcomes, bug):
    for outcome, text in outcomes[bug]:
        assert outcome == "mismatch" and BUGS[bug][3] in text, text


def test_every_example_has_a_bug_and_a_line_in_the_manual():
    assert {bug[0] for bug in BUGS.values()} == set(NAMES)
    manual = (ROOT / "docs" / "api.md").read_text()
    assert [name for name in ALL if f"examples/{name}.py" not in manual] == []
