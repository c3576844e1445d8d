"""Honest runs pass, under every strategy, dtype and layout that a CPU has."""

import json
import shlex

import pytest
from architectures import write_config
from fault_catalog import FAULTS_FILE
from support import ESM, LLAMA, ROOT, read_runs, snap

import gradsnap

both = pytest.mark.parametrize("golden", [LLAMA, ESM], ids=["llama", "esm"])


def passes(golden, count, **matrix):
    reports = gradsnap.verify(golden, device="cpu", strict=True, **matrix)
    reports.raise_for_failure()
    assert len(reports) == count
    return reports


def tiny(architecture, folder, **options):
    model = write_config(folder / "config", architecture)
    return gradsnap.record(folder / "golden", model=model, device="cpu", **{"calibrate": "fp32"} | options)


@both
def test_data_parallel_in_every_dtype(golden):
    passes(golden, 10, strategy="ddp,fsdp2", nproc=3, dtype="fp32,bf16,fp16,bf16-mixed,fp16-mixed")
    reports = passes(golden, 8, backend="eager,sdpa:math,sdpa:flash,sdpa", accumulate="1,4")
    assert [report.kernel for report in reports[::2]] == ["eager", "sdpa:math", "sdpa:flash", "sdpa:flash"]


def test_more_ranks_and_micro_batches_than_rows(tmp_path):
    passes(
        tiny("esm", tmp_path, rows=2),
        8,
        strategy="ddp,fsdp2",
        nproc=3,
        accumulate="1,2",
        layout="padded,packed",
    )


@both
def test_model_parallel(golden):
    passes(golden, 8, strategy="tp,sp,cp,pp", nproc=2, layout="padded,packed")
    passes(golden, 2, strategy="cp", nproc=3, backend="eager", layout="padded,packed")


@both
def test_packs_whose_multiple_does_not_divide_their_budget(golden):
    passes(golden, 2, strategy="fsdp2,pp", nproc=2, layout="packed", pack_tokens=150, pack_multiple=8)


def test_compositions():
    strategies = "hsdp,ddp+cp:2,ddp+tp:2,fsdp2+pp:2,pp:2+sp:2"
    passes(LLAMA, 5, strategy=strategies, nproc=4, pp_schedule="1f1b", accumulate=3, checkpointing=True)
    passes(LLAMA, 1, strategy="fsdp2+tp:2+cp:2", nproc=8)


def test_qwen3_whose_head_norms_see_only_some_heads(tmp_path):
    passes(tiny("qwen3", tmp_path), 5, strategy="hsdp,tp,sp,cp,pp", nproc=2)


def test_experts_and_their_near_ties(tmp_path):
    golden = tiny("mixtral", tmp_path, calibrate="bf16")
    fp32, bf16 = passes(golden, 2, strategy="ep:2", dtype="fp32,bf16")
    assert "near-ties" in " ".join(bf16.notes) and "near-ties" not in " ".join(fp32.notes)
    assert bf16.detectable_scale_error < 0.03
    passes(golden, 1, strategy="fsdp2+ep:2", nproc=4)


def test_compile(tmp_path):
    golden = tiny("llama", tmp_path, overrides={"num_hidden_layers": 1})
    (report,) = passes(golden, 1, strategy="fsdp2", compile=True)
    assert report.kernel == "sdpa:compiled"


def test_five_steps(tmp_path):
    golden = tiny("llama", tmp_path, steps=5, calibrate="bf16", overrides={"num_hidden_layers": 2})
    passes(golden, 8, strategy="ddp,fsdp2", nproc=2, layout="padded,packed", dtype="fp32,bf16-mixed")
    (pure,) = gradsnap.verify(golden, dtype="bf16")
    assert pure.passed and {t.status for t in pure.tensors if "update/" in t.name} == {"weak"}
    assert not gradsnap.verify(golden, dtype="bf16", strict=True).passed


def test_the_first_format_still_verifies():
    frozen = ROOT / "tests/compat/frozen" / "format-1"
    assert json.loads((frozen / "manifest.json").read_text())["format_version"] == 1
    passes(frozen, 2, strategy="ddp:2", dtype="fp32,bf16-mixed")


def test_the_json_report_and_the_command_to_rerun(tmp_path):
    matrix = ["--strategy", f"single,ddp,{FAULTS_FILE}:divided_twice", "--nproc", 2, "--device", "cpu"]
    result = snap("verify", LLAMA, *matrix, "--json", tmp_path / "report.json")
    assert result.code == 1 and "Left out single on 2 ranks" in result.output
    assert (
        "all gradients are 0.50 × the golden, and that is 1/2, and 2 is the data-parallel size"
        in result.output
    )
    good, bad = read_runs(tmp_path / "report.json")
    assert (good["verdict"], good["nproc"], good["kernel"], good["diagnosis"]) == (
        "pass",
        2,
        "sdpa:flash",
        [],
    )
    assert not good["performance"]["representative"]
    assert good["performance"]["real_tokens_per_second"] < good["performance"]["padded_tokens_per_second"]
    scale = next(check for check in bad["tensors"][-1]["checks"] if check["name"] == "scale")
    assert scale["value"] == pytest.approx(0.5, abs=1e-4) and scale["limit"] < 1e-4
    again = snap(*shlex.split(bad["rerun"])[1:])
    assert again.code == 1 and "1 run: 1 failed" in again.output


@pytest.mark.parametrize(
    ("flags", "code", "phrase"),
    [
        ("--strategy tp:3", 3, "3 ranks cannot split 4 heads"),
        ("--strategy pp:5", 3, "5 pipeline stages cannot split 4 layers"),
        ("--strategy ep:2", 3, "no stacked experts"),
        ("--strategy tp:3 --allow-skip", 3, "could not run"),
        ("--layout packed --pack-tokens 20", 3, "does not fit"),
        ("--backend te", 3, "needs a CUDA GPU"),
        ("--backend te --allow-skip", 3, "1 skipped"),
        ("--backend te,sdpa --allow-skip", 0, "1 passed, 1 skipped"),
        ("--backend sdpa:cudnn", 3, "cannot take this input"),
        ("--strategy mfsdp", 3, "needs a CUDA GPU"),
        ("--strategy mfsdp", 3, "mfsdp-output=unchanged"),
        ("--strategy single,mfsdp --mfsdp-output unchanged,list --allow-skip", 0, "1 passed, 2 skipped"),
        ("--mfsdp-output list", 0, "--mfsdp-output applies to none"),
        ("--strategy mfsdp --mfsdp-output lists", 2, "Did you mean 'list'"),
        ("--dtype tf32", 3, "needs an NVIDIA GPU"),
        ("--require-gpus 99 --allow-skip", 3, "--require-gpus"),
        (f"--dtype tf32,fp32 --strategy {FAULTS_FILE}:dq_scaled", 1, "1 failed, 1 could not run"),
        ("--strategy single --nproc 4", 2, "No run is left"),
        ("--strategy fsdp", 2, "Did you mean 'fsdp2'"),
        ("--strategy tp+cp", 2, "only one axis"),
        ("--backend nowhere.py:name", 2, "no file nowhere.py"),
        ("--exact --rtol 0.1", 2, "Drop one"),
    ],
)
def test_exit_codes(flags, code, phrase):
    result = snap("verify", LLAMA, "--device", "cpu", *flags.split())
    assert (result.code, phrase in result.output, "Traceback" in result.output) == (code, True, False), (
        result.output
    )


def test_order_does_not_matter():
    axes = {"strategy": ["tp", "fsdp2", "cp"], "backend": ["sdpa:math", "sdpa"], "dtype": ["bf16", "fp32"]}
    forward = gradsnap.verify(LLAMA, nproc=2, **axes)
    backward = gradsnap.verify(LLAMA, nproc=2, **{name: values[::-1] for name, values in axes.items()})
    assert forward.passed
    assert [(r.id, r.kernel, r.tensors) for r in forward] == [
        (r.id, r.kernel, r.tensors) for r in backward[::-1]
    ]


def test_a_package_adds_a_strategy_through_an_entry_point(tmp_path, monkeypatch):
    (tmp_path / "doubler.py").write_text(
        "def strategy(model, context):\n"
        "    for parameter in model.parameters():\n"
        "        parameter.register_hook(lambda gradient: gradient * 2)\n"
        "    return model\n"
    )
    info = tmp_path / "doubler-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: doubler\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[gradsnap.strategies]\ndouble = doubler:strategy\n")
    monkeypatch.syspath_prepend(tmp_path)
    for report in gradsnap.verify(LLAMA, strategy="double,doubler:strategy"):
        assert "all gradients are 2.00 × the golden" in str(report)


def test_a_model_that_fits_no_plan_is_refused(tmp_path):
    config = write_config(tmp_path / "model", "bert", model_type="mpnet", num_hidden_layers=2)
    gradsnap.record(tmp_path / "golden", model=config, device="cpu", calibrate="fp32")
    (tp,) = gradsnap.verify(tmp_path / "golden", strategy="tp", nproc=2, device="cpu")
    assert "no tensor-parallel plan" in tp.reason
