"""Unedited commands under DeepSpeed, FSDP1 and TRL."""

import json

import pytest
from support import ROOT
from test_commands import fails, passes, statuses
from warm_launcher import TORCH, serve

import gradsnap

SCRIPTS = ROOT / "tests" / "scripts"


@pytest.fixture(scope="module")
def on():
    libraries = [
        "transformers.models.llama.modeling_llama",
        "trl.trainer.sft_trainer",
        "trl.trainer.dpo_trainer",
    ]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(ROOT / "tests"), prepend=":")
        with serve([*TORCH, "deepspeed_on_cpu", *libraries]) as launcher:
            yield launcher


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def loop(on):
    return lambda ranks, flags: on(ranks, SCRIPTS / "flat_stacks.py", *flags.split())


@pytest.fixture(scope="module")
def golden(loop, tmp_path_factory):
    return gradsnap.record(tmp_path_factory.mktemp("plain"), command=loop(1, "plain"))


@pytest.mark.parametrize(
    ("ranks", "flags", "dtype"),
    [
        (2, "zero0", "fp32"),
        (3, "zero1", "fp32"),
        (2, "zero2", "fp32"),
        (3, "zero3", "fp32"),
        (2, "zero1 --precision fp16", "fp16-mixed"),
        (2, "zero2 --precision bf16", "bf16-mixed"),
        (2, "zero3 --precision bf16", "bf16-mixed"),
        (2, "zero3 --precision fp16", "fp16-mixed"),
        (3, "fsdp1", "fp32"),
        (2, "fsdp1-flat", "fp32"),
        (2, "fsdp1 --precision bf16", "bf16-mixed"),
    ],
)
def test_an_honest_stack_passes(golden, loop, ranks, flags, dtype):
    report = passes(golden, loop(ranks, f"{flags} --accumulate 2"))
    assert (report.dtype, report.nproc) == (dtype, ranks)
    assert statuses(report, "loss", "grad") == {"pass"} <= statuses(report, "update")


@pytest.mark.parametrize(
    ("flags", "cause", "phrase"),
    [
        ("zero2 --accumulate 2 --bug divided_twice", "scale", "0.5"),
        ("zero3 --bug other_clipping", "optimizer", "clipped to 0.03"),
        ("fsdp1 --bug clips_its_shard", "optimizer", "norm used for clipping"),
    ],
)
def test_a_bug_fails(golden, loop, flags, cause, phrase):
    fails(golden, loop(2, flags), cause, phrase)


@pytest.mark.parametrize("stack", ["fsdp1", "zero2"])
def test_fp32_turns_a_stacks_casts_off(golden, loop, stack):
    assert passes(golden, loop(2, f"{stack} --precision bf16"), dtype="fp32").dtype == "fp32"


def test_a_sharded_command_can_be_the_reference(loop):
    golden = gradsnap.record("golden", command=loop(2, "zero3"), steps=2, calibrate="fp32")
    passes(golden, loop(1, "plain"))


def trainer_flags(batch, accumulate):
    flags = f"--per_device_train_batch_size {batch} --gradient_accumulation_steps {accumulate}"
    return [*flags.split(), "--output_dir", "out", "--save_strategy", "no"]


def test_the_trainer_under_a_deepspeed_config(on, tmp_path):
    script = SCRIPTS / "with_trainer.py"
    golden = gradsnap.record("golden", command=on(1, script, *trainer_flags(8, 1)), calibrate="fp32")
    auto = dict.fromkeys(
        ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping"), "auto"
    )
    for stage in (2, 3):
        (tmp_path / "ds.json").write_text(
            json.dumps(auto | {"zero_optimization": {"stage": stage, "reduce_bucket_size": 5000}})
        )
        command = on(2, script, *trainer_flags(2, 2), "--deepspeed", "ds.json")
        assert passes(golden, command).nproc == 2
    fails(golden, [*command, "--average_tokens_across_devices", "False"], "normalisation", "mean of means")


@pytest.mark.parametrize("method", ["sft", "dpo"])
def test_trl(on, method):
    script = SCRIPTS / "with_trl.py"
    golden = gradsnap.record("golden", command=on(1, script, method, *trainer_flags(8, 1)), calibrate="fp32")
    passes(golden, on(2, script, method, *trainer_flags(2, 2)))
    fails(golden, on(2, script, method, *trainer_flags(2, 1)), "batch_size", "the step has")
