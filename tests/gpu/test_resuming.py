"""Resuming, Muon and dropout on CUDA, with Megatron-FSDP and Transformer Engine. Each case stands alone."""

import textwrap

import pytest
from architectures import write_config
from support import ROOT

import gradsnap
from gradsnap.reports.report import details

ENGINE, MEGATRON = "transformer_engine", "megatron_fsdp"
LISTED = {"mfsdp_output": "list"}
PACKED = {"backend": "te", "layout": "packed", "strategy": "fsdp2:2+cp:2"}
FORGETS_SCALES = """
    from gradsnap.sources.builtin.step import Loop

    def strategy(model, context):
        def forget(replay):
            for module in model.modules():
                if "scaling_fwd" in getattr(module, "fp8_meta", {}):
                    module.reset_fp8_meta_tensors()

        context.shared(Loop).after_loading.append(forget)
        return model
"""


def record(folder, calibrate, **optimizer):
    model = write_config(folder / "config", "llama", num_hidden_layers=2, attention_dropout=0.1)
    return gradsnap.record(folder / "golden", model=model, steps=4, optimizer=optimizer, calibrate=calibrate)


@pytest.fixture(scope="module")
def golden(tmp_path_factory):
    return record(tmp_path_factory.mktemp("adamw"), "bf16,fp8", schedule="cosine")


def verify(golden, capsys, **options):
    """Prints each report whole, whatever its verdict."""
    reports = gradsnap.verify(golden, device="cuda", timeout=120, **options)
    with capsys.disabled():
        for report in reports:
            usage = max((tensor.usage for tensor in report.tensors), default=0)
            print(f"\n{str(report).splitlines()[0]}\n  uses {usage:.2f} of its tightest limit")
            print(*details(report, most_tensors=10), sep="\n")
    return reports


def case(name, *packages, **options):
    return pytest.param(options, id=name, marks=pytest.mark.gpu(*packages))


@pytest.mark.parametrize(
    "options",
    [
        case("mfsdp", MEGATRON, strategy="mfsdp:2", **LISTED),
        case(
            "mfsdp-resharded",
            MEGATRON,
            strategy="mfsdp",
            nproc=3,
            resume_nproc=2,
            dtype="bf16-mixed",
            **LISTED,
        ),
        case(
            "mfsdp-to-single",
            MEGATRON,
            strategy="mfsdp:2",
            resume_strategy="single",
            **LISTED,
        ),
        case(
            "te-cp-packed", ENGINE, dtype="bf16-mixed", resume_strategy="fsdp2:2", async_save=True, **PACKED
        ),
        case("te-cp-packed-fp8", ENGINE, dtype="fp8", **PACKED),
        case("te-fp8-recipes", ENGINE, backend="te", dtype="fp8", fp8_recipe="delayed,current"),
    ],
)
def test_resuming_passes_and_loses_nothing(golden, options, capsys):
    for report in verify(golden, capsys, resume_after=2, **options):
        assert report.passed and not any("was lost" in n or "were lost" in n for n in report.notes), str(
            report
        )


@pytest.mark.gpu(ENGINE)
def test_lost_fp8_scales_are_named(golden, tmp_path, capsys):
    (tmp_path / "forgets.py").write_text(textwrap.dedent(FORGETS_SCALES))
    faulty = f"{tmp_path}/forgets.py:strategy"
    (report,) = verify(golden, capsys, backend="te", dtype="fp8", resume_after=2, resume_strategy=faulty)
    assert (report.verdict, [cause.cause for cause in report.diagnosis]) == ("fail", ["fp8_scaling"])


@pytest.mark.gpu(MEGATRON)
def test_async_save_of_megatron_fsdp_passes_or_says_why_not(golden, capsys):
    (report,) = verify(golden, capsys, strategy="mfsdp:2", resume_after=2, async_save=True, **LISTED)
    assert report.passed or (report.verdict == "error" and "Drop --async-save" in report.reason)


@pytest.mark.gpu
def test_dropout_in_fused_attention_is_recomputed_alike(golden, capsys):
    reports = verify(golden, capsys, dropout=True, checkpointing=True, dtype="fp32,bf16-mixed")
    assert [report.verdict for report in reports] == ["pass"] * 4


@pytest.mark.gpu
def test_muon_on_a_gpu_matches_muon_on_a_cpu(tmp_path, capsys):
    model = write_config(tmp_path / "config", "llama", num_hidden_layers=2)
    settings = {"steps": 2, "optimizer": {"name": "muon"}, "calibrate": "fp32"}
    muon = gradsnap.record(tmp_path / "golden", model=model, device="cpu", **settings)
    verify(muon, capsys).raise_for_failure()


@pytest.mark.gpu(ENGINE)
def test_frozen_backward_scales_are_named(golden, capsys):
    faulty = f"{ROOT}/benchmarks/faults.py:backward_scales_frozen"
    (report,) = verify(golden, capsys, backend="te", dtype="fp8", strategy=faulty)
    assert (report.verdict, [cause.cause for cause in report.diagnosis]) == ("fail", ["fp8_scaling"])
