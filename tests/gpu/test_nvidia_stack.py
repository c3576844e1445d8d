"""Transformer Engine, Megatron-FSDP and FP8, against goldens recorded on a CPU."""

import pytest
from architectures import write_config
from bench_fp8 import planted
from support import ESM, LLAMA

import gradsnap
from gradsnap.environment import package_version
from gradsnap.sources.builtin.strategies.mfsdp import known_faults

both = pytest.mark.parametrize("golden", [LLAMA, ESM], ids=["llama", "esm"])


@pytest.mark.gpu
def test_tf32_is_really_on_and_really_off():
    fp32, tf32 = gradsnap.verify(LLAMA, dtype="fp32,tf32", device="cuda")
    assert fp32.passed and tf32.passed
    assert tf32.tensors[-1].checks[0].value > 100 * fp32.tensors[-1].checks[0].value


@pytest.mark.gpu
def test_long_rows_record_and_replay_to_the_bit(tmp_path):
    model = write_config(tmp_path / "config", "llama", max_position_embeddings=1024)
    for name in ("one", "other"):
        gradsnap.record(tmp_path / name, model=model, max_length=1023, dtype="bf16", calibrate="bf16")
    one, other = ({path.name for path in (tmp_path / name).iterdir()} for name in ("one", "other"))
    assert one == other  # files are named after their content
    gradsnap.verify(tmp_path / "one", dtype="bf16", exact=True).raise_for_failure()


@pytest.mark.gpu("transformer_engine")
def test_a_pinned_kernel_runs_and_does_not_leak():
    reports = gradsnap.verify(LLAMA, backend="te:unfused,te,te:fused", dtype="bf16,fp32", layout="packed")
    assert [report.verdict for report in reports] == ["pass"] * 5 + ["error"], reports
    assert reports[0].kernel == reports[3].kernel == "te:unfused" != reports[2].kernel
    assert reports[4].kernel == "te:fused" and "no attention kernel" in reports[5].reason


@pytest.mark.gpu("transformer_engine")
def test_the_whole_layer_is_another_function_for_esm():
    fp32, bf16 = gradsnap.verify(ESM, backend="te-layer", dtype="fp32,bf16")
    assert (fp32.verdict, fp32.first_module, bf16.verdict) == ("fail", "esm.encoder.layer.0", "pass")


@both
@pytest.mark.gpu("transformer_engine")
def test_fp8_passes_and_still_catches_gross_faults(golden):
    found = [(report.verdict, verdicts) for report, verdicts in planted(golden)]
    assert found == [("pass", ["pass", "fail", "fail", "fail"])] * 3


@pytest.mark.gpu("megatron_fsdp")
def test_megatron_fsdp_spoils_a_dict_output_and_not_a_list():
    unchanged, listed = gradsnap.verify(ESM, strategy="mfsdp:2", mfsdp_output="unchanged,list")
    assert listed.verdict == "pass" and "output as a list" in str(listed)
    if "dict" in known_faults(package_version("megatron-fsdp")) or not unchanged.passed:
        assert unchanged.verdict == "fail" and "--mfsdp-output list" in str(unchanged)


@pytest.mark.gpu("transformer_engine", "megatron_fsdp")
def test_sharded_and_split_layouts():
    gradsnap.verify(LLAMA, strategy="mfsdp,sp", nproc=2, backend="te").raise_for_failure()
    gradsnap.verify(ESM, strategy="cp:2", backend="te", dtype="bf16", layout="packed").raise_for_failure()
