"""snap diff and snap selftest, and through them the comparator, with planted faults."""

import subprocess
import sys

import pytest
import torch
from architectures import write_config
from safetensors.torch import load_file, save_file
from support import ESM, LLAMA, read_runs, snap

import gradsnap

UP, GATE, QUERY = (
    f"grad/model.layers.1.{name}_proj.weight" for name in ("mlp.up", "mlp.gate", "self_attn.q")
)
FOREIGN_SCRIPT = """
import json, pathlib, sys
import transformers
from safetensors.torch import load_file, save_file

golden = pathlib.Path(sys.argv[1])
stored = {k: v for path in golden.glob("*.safetensors") for k, v in load_file(path).items()}
config = json.loads((golden / "manifest.json").read_text())["task"]["config"]
model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**config))
for name, parameter in model.named_parameters():
    parameter.data.copy_(stored["weight/" + name])
output = model(**{name: stored["batch/" + name] for name in ("input_ids", "attention_mask", "labels")})
output.loss.backward()
gradients = {"grad/" + name: parameter.grad for name, parameter in model.named_parameters()}
save_file({"loss": output.loss.detach(), "logits": output.logits.detach(), **gradients}, sys.argv[2])
assert "gradsnap" not in sys.modules
"""


@pytest.fixture(scope="module")
def foreign(tmp_path_factory):
    path = tmp_path_factory.mktemp("foreign") / "step.safetensors"
    subprocess.run([sys.executable, "-c", FOREIGN_SCRIPT, LLAMA, path], check=True)
    return path


@pytest.fixture
def diff(tmp_path):
    def run(tensors, *flags, golden=LLAMA):
        save_file(
            {key: values.contiguous().clone() for key, values in tensors.items()}, tmp_path / "c.safetensors"
        )
        result = snap("diff", golden, tmp_path / "c.safetensors", "--json", tmp_path / "r.json", *flags)
        (report,) = read_runs(tmp_path / "r.json")
        assert result.code == {"pass": 0, "fail": 1}[report["verdict"]]
        return report

    return run


def with_status(report, status):
    return {tensor["name"] for tensor in report["tensors"] if tensor["status"] == status}


def test_a_file_from_another_program_passes(foreign, diff):
    tensors = load_file(foreign)
    tensors["logits"][1:, -1] = torch.nan  # padding
    assert len(with_status(diff(tensors), "pass")) == 40


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda t: {UP: t[UP] * 1.001}, "scale"),
        (lambda t: {UP: t[UP].index_fill(0, torch.tensor(7), 0)}, "region"),
        (lambda t: {UP: t[UP].index_fill(1, torch.tensor(7), 0)}, "region"),
        (lambda t: {UP: t[UP].roll(1, 0)}, "permuted"),
        (lambda t: {UP: t[UP] * 0}, "zero"),
        (lambda t: {UP: t[UP].index_fill(0, torch.tensor(7), torch.nan)}, "non_finite"),
        (lambda t: {UP: None}, "missing"),
        (lambda t: {UP: t[UP][:-1]}, "shape"),
        (lambda t: {"grad/model.adapter": t[UP]}, "extra"),
        (lambda t: {QUERY: t[QUERY].T}, "transposed"),
        (lambda t: {UP: t[GATE], GATE: t[UP]}, "swapped"),
        (lambda t: {UP: t[UP] + torch.randn_like(t[UP]) * t[UP].std()}, "unknown"),
        (lambda t: {"loss": t["loss"] * 1.001}, "loss"),
    ],
)
def test_a_planted_fault_fails_alone_and_is_named(foreign, diff, change, cause):
    tensors = load_file(foreign)
    changed = change(tensors)
    report = diff({key: values for key, values in (tensors | changed).items() if values is not None})
    assert with_status(report, "fail") == changed.keys()
    assert [found["cause"] for found in report["diagnosis"]] == [cause]


@pytest.mark.parametrize("golden", [LLAMA, ESM], ids=["llama", "esm"])
@pytest.mark.parametrize(("dtype", "error"), [("fp32", 1e-4), ("bf16", 0.02)])
def test_the_smallest_errors_promised_are_caught_on_top_of_real_noise(golden, dtype, error, diff, tmp_path):
    assert gradsnap.verify(golden, dtype=dtype, device="cpu", save=tmp_path / "saved").passed
    (saved,) = (tmp_path / "saved").iterdir()
    assert snap("diff", golden, saved).code == 0
    tensors = load_file(saved)
    for factor in (1 + error, 1 - error):
        scaled = {
            key: values * factor if key.startswith("grad/") else values for key, values in tensors.items()
        }
        report = diff(scaled, "--dtype", dtype, golden=golden)
        assert report["verdict"] == "fail" and "all gradients are" in report["diagnosis"][0]["evidence"]
    key = next(key for key, values in tensors.items() if ".2." in key and values.ndim == 2)
    tensors[key][5] = 0
    assert with_status(diff(tensors, "--dtype", dtype, golden=golden), "fail") == {key}


def test_a_lower_precision_is_recognised(tmp_path):
    assert gradsnap.verify(LLAMA, dtype="fp16-mixed", device="cpu", save=tmp_path).passed
    result = snap("diff", LLAMA, next(tmp_path.iterdir()), "--dtype", "fp32")
    assert result.code == 1 and "Is TF32 left on?" in result.output


def test_what_is_left_out_is_listed_and_nothing_is_never_a_pass(foreign, diff):
    gradients = {key: values for key, values in load_file(foreign).items() if key.startswith("grad/")}
    report = diff(gradients)
    assert report["verdict"] == "pass" and with_status(report, "not_given") == {"loss", "logits"}
    assert diff(gradients, "--strict")["verdict"] == diff({})["verdict"] == "fail"


def test_a_gradient_that_is_all_noise_is_weak(tmp_path):
    model = write_config(tmp_path / "config", "bert", num_hidden_layers=1)
    golden = gradsnap.record(tmp_path / "golden", model=model, calibrate="fp32")
    (report,) = gradsnap.verify(golden)
    weak = [tensor.name for tensor in report.tensors if tensor.status == "weak"]
    assert (
        report.passed
        and weak == ["grad/bert.encoder.layer.0.attention.self.key.bias"]
        and "1 weak" in str(report)
    )


def test_goldens_with_different_inputs_are_refused():
    snap("diff", LLAMA, ESM).refused("different inputs", "weights differ", "batch tensors differ")


def test_selftest_catches_its_faults():
    result = snap("selftest", LLAMA)
    rows = {line.split()[0]: line.split() for line in result.output.splitlines()[1:6]}
    assert result.code == 0 and rows.keys() == {"fp32", "tf32", "bf16", "fp16", "fp8"}
    assert float(rows["fp32"][1].rstrip("%")) < 0.01 and 0.5 < float(rows["bf16"][1].rstrip("%")) < 2
    assert rows["bf16"][3:8] == ["38/38"] * 4 + ["2179/2179"] and rows["fp8"][3] == "38/38"
