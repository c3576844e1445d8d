"""Unedited training commands: honest layouts pass, and bugs fail with their cause."""

import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from support import LLAMA, ROOT, TORCHRUN, read_runs, snap
from warm_launcher import TORCH, serve

import gradsnap
from gradsnap.api.recording import record_golden
from gradsnap.sources.builtin.recording.request import Request

SCRIPTS = ROOT / "tests" / "scripts"
LOOP = SCRIPTS / "loop.py"


@pytest.fixture(scope="module")
def on():
    with serve(
        [*TORCH, "transformers.trainer", "transformers.models.llama.modeling_llama", "lightning"]
    ) as launcher:
        yield launcher


@pytest.fixture(scope="module")
def loop(on):
    return lambda ranks, flags="": on(ranks, LOOP, *flags.split())


@pytest.fixture(scope="module")
def golden(loop, tmp_path_factory):
    return gradsnap.record(tmp_path_factory.mktemp("loop"), command=loop(1))


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def verify(golden, command, **options):
    """The report of the command as it is. Any run in fp32 that follows must agree with it."""
    report, *lifted = gradsnap.verify(golden, command=command, timeout=200, **options)
    assert all(other.verdict == report.verdict for other in lifted), (report, *map(str, lifted))
    return report


def passes(golden, command, **options):
    report = verify(golden, command, **options)
    assert report.passed, str(report)
    return report


def fails(golden, command, cause, phrase, **options):
    report = verify(golden, command, **options)
    assert (report.verdict, [found.cause for found in report.diagnosis][:1]) == ("fail", [cause]), str(report)
    assert phrase in report.diagnosis[0].evidence, str(report)
    return report


def statuses(report, *kinds):
    return {tensor.status for tensor in report.tensors if set(tensor.name.split("/")) & set(kinds)}


@pytest.mark.parametrize(
    ("ranks", "flags", "dtype"),
    [
        (1, "--batch 4 --accumulate 4 --optimizer fused", "fp32"),
        (1, "--batch 4 --accumulate 4 --bug logs_each_norm", "fp32"),
        (2, "--batch 4 --accumulate 2 --wrap fsdp2", "fp32"),
        (2, "--batch 8 --precision bf16-mixed", "bf16-mixed"),
        (2, "--batch 8 --precision bf16-mixed --wrap fsdp2", "bf16-mixed"),
        (2, "--batch 4 --accumulate 2 --precision fp16-mixed", "fp16-mixed"),
        (1, "--precision masters --init-seed 7", "bf16-mixed"),
    ],
)
def test_an_honest_layout_passes(golden, loop, ranks, flags, dtype):
    report = passes(golden, loop(ranks, flags))
    assert (report.nproc, report.dtype) == (ranks, dtype)
    assert statuses(report, "loss", "grad", "grad_norm", "new_buffer") == {"pass"}
    # Warm-up starts at a learning rate of 0, so the updates that count come later.
    assert {t.status for t in report.tensors if t.name.startswith("step3/update/")} == {"pass"}


def test_the_real_command_under_torchrun(golden):
    command = [*TORCHRUN, "--nproc-per-node", 2, LOOP, "--batch", 8]
    result = snap("verify", os.fspath(golden), "--json", "report.json", "--", *command)
    assert result.code == 0 and "unexercised" in result.output, result.output
    (run,) = read_runs("report.json")
    assert run["nproc"] == 2 and run["detectable_scale_error"] < 1e-4 and "dropout" in run["unexercised"][0]
    assert shlex.split(run["rerun"])[3:] == ["--", *map(str, command)]


@pytest.mark.parametrize(
    ("ranks", "flags", "cause", "phrase", "step"),
    [
        (2, "--batch 8 --bug mean_of_means", "normalisation", "a mean of means", 1),
        (1, "--batch 8 --accumulate 2 --bug mean_of_means", "normalisation", "a mean of means", 1),
        (2, "--batch 8 --bug skipped_sync", "replicas", "replicas disagree", 1),
        (1, "--bug doubled_loss", "scale", "2.00 × the golden", 1),
        (1, "--bug never_divided", "scale", "is the number of targets: a missing average", 1),
        (2, "--batch 8 --bug same_rows", "shared_rows", "ranks had the same rows", 1),
        (1, "--batch 8 --accumulate 2 --bug schedule_per_microbatch", "schedule", "for each micro-batch", 1),
        (2, "--batch 8 --bug other_replicas", "replicas", "before the first step", None),
        (2, "--batch 16", "batch_size", "the step has 32 rows, and the golden's has 16", 1),
        (1, "--data-seed 5", "other_rows", "one seed", 1),
        (1, "--optimizer sgd", "schedule", "the learning rate is 0.0125", 2),
        (1, "--bug other_clipping", "optimizer", "clipped to 0.3", 2),
    ],
)
def test_a_bug_fails_with_its_cause(golden, loop, ranks, flags, cause, phrase, step):
    assert fails(golden, loop(ranks, flags), cause, phrase).first_step == step


def test_low_precision_does_not_hide_a_schedule(golden, loop):
    flags = "--batch 8 --accumulate 2 --precision bf16-mixed --bug schedule_per_microbatch"
    fails(golden, loop(1, flags), "schedule", "learning rate")


@pytest.mark.parametrize(
    ("bug", "first"), [("never_zeroed", "step2/grad/"), ("spoilt_buffer", "new_buffer/age")]
)
def test_state_that_outlives_a_step_is_compared(golden, loop, bug, first):
    report = verify(golden, loop(1, f"--bug {bug}"))
    assert next(tensor.name for tensor in report.tensors if tensor.status == "fail").startswith(first)


def test_other_starting_weights_are_replaced_and_listed(golden, loop):
    assert "initialisation" in " ".join(
        passes(golden, loop(2, "--batch 8 --wrap fsdp2 --init-seed 3")).unexercised
    )
    assert "initialisation" not in " ".join(passes(golden, loop(1)).unexercised)


def test_fp32_turns_low_precision_off_or_cannot_run(golden, loop):
    for flags in ("--batch 8 --precision bf16-mixed --wrap fsdp2", "--batch 8 --precision fp16-mixed"):
        report = passes(golden, loop(2, flags), dtype="fp32")
        assert report.dtype == "fp32" and report.detectable_scale_error < 1e-4
    assert passes(golden, loop(1, "--precision bf16"), dtype="fp32").detectable_scale_error < 1e-4


def test_the_truth_is_recorded_without_autocast_and_on_several_ranks(golden, loop):
    gradsnap.record(
        "mixed", command=loop(2, "--batch 8 --precision bf16-mixed --wrap fsdp2"), calibrate="fp32"
    )
    assert snap("diff", os.fspath(golden), "mixed").code == 2  # its rows were padded otherwise
    assert passes("mixed", loop(1)).detectable_scale_error < 1e-4
    assert passes("mixed", loop(1, "--precision bf16-mixed")).dtype == "bf16-mixed"


def test_bf16_weights_hide_no_bug_of_a_later_step(golden, loop):
    low, lifted = gradsnap.verify(golden, command=loop(1, "--precision bf16 --bug never_zeroed"))
    assert (low.dtype, lifted.dtype, lifted.verdict, lifted.first_step) == ("bf16", "fp32", "fail", 2)


@pytest.mark.parametrize(("activation", "kink_probes"), [("gelu", 0), ("relu", 1)])
def test_only_a_model_with_kinks_is_launched_for_them(loop, activation, kink_probes):
    request, lines = Request(command=loop(1, f"--activation {activation}"), calibrate="fp32", steps=1), []
    record_golden(request, Path("counted"), False, lines.append)
    assert sum("near-ties" in line for line in lines) == kink_probes and len(lines) <= 5 + kink_probes


def test_several_optimizers_and_no_clipping(loop):
    gradsnap.record("two", command=loop(1, "--optimizer two --clip 0"), calibrate="fp32")
    report = passes("two", loop(2, "--optimizer two --clip 0 --batch 8"))
    assert sum(tensor.name.startswith("step3/update/") for tensor in report.tensors) == 19
    assert verify("two", loop(1, "--clip 0")).verdict == "fail"
    unmeasured = verify("two", loop(1, "--optimizer two --clip 0 --precision bf16-mixed"))
    assert unmeasured.verdict == "error" and "--calibrate" in unmeasured.reason


@pytest.mark.parametrize(
    ("bug", "phrase"),
    [
        ("unseeded_rows", "its rows differ"),
        ("unseeded_noise", "something else"),
    ],
)
def test_a_reference_that_is_not_repeatable_is_refused(loop, bug, phrase):
    snap("record", "--out", "golden", "--", *loop(1, f"--bug {bug}")).refused("not repeatable", phrase)
    assert not list(Path().iterdir())


def test_a_reference_is_not_refused_for_its_initialisation(loop):
    command = loop(1, "--bug unseeded_weights")
    gradsnap.record("golden", command=command, calibrate="fp32", steps=1)
    assert "initialisation" in " ".join(passes("golden", command).unexercised)


SELF_CONTAINED = """
import os, random, sys, torch
from torch import nn
rank, world = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
class Model(nn.Sequential):
    def forward(self, x, y):
        if "draws" in sys.argv:
            x = x + torch.tensor([[random.random()] for _ in x]) * ("in_vain" not in sys.argv)
        return nn.functional.mse_loss(super().forward(x), y)
torch.manual_seed(0)
model = Model(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 16))
if "renamed" in sys.argv:
    model._modules = {f"layer{name}": module for name, module in model._modules.items()}
optimizer = torch.optim.Adam(model.parameters(), 1e-3)
if world > 1:
    torch.distributed.init_process_group("gloo")
    model = nn.parallel.DistributedDataParallel(model)
torch.manual_seed(1 + rank + ("reseeded" in sys.argv))
while True:
    loss = model(*torch.randn(2, 16 // world, 16)) * (2 if "doubled" in sys.argv else 1)
    loss.backward()
    if "by_hand" in sys.argv:
        norm = torch.cat([p.grad.flatten() for p in model.parameters()]).norm()
        for p in model.parameters():
            p.grad *= 0.01 / norm
    optimizer.step()
    optimizer.zero_grad()
"""


@pytest.fixture(scope="module")
def regression(on, tmp_path_factory):
    script = tmp_path_factory.mktemp("regression") / "train.py"
    script.write_text(SELF_CONTAINED)
    return gradsnap.record(script.with_name("golden"), command=on(1, script), calibrate="fp32"), script


def test_feeding_serves_a_sampler_that_is_seeded_by_rank(regression, on):
    golden, script = regression
    assert "the loader" in " ".join(passes(golden, on(2, script)).unexercised)
    fails(golden, on(2, script, "doubled"), "scale", "2.00")
    # In the reference's own layout, it must be asked for.
    fails(golden, on(1, script, "reseeded"), "other_rows", "one seed")
    passes(golden, on(1, script, "reseeded"), feed=True)


def test_feeding_is_refused_where_something_would_stay_behind(regression, on):
    drawn = "model(*(batch := torch.tensor(numpy.random.randn(2, 16 // world, 16)).float())) * batch[0, 0, 0]"
    script = SELF_CONTAINED.replace("model(*torch.randn(2, 16 // world, 16))", drawn)
    Path("outside.py").write_text(f"import numpy{script}")
    gradsnap.record("outside", command=on(1, "outside.py"), calibrate="fp32")
    snap("verify", "outside", "--feed", "--", *on(2, "outside.py")).refused("would stay behind")
    report = verify("outside", on(2, "outside.py"))
    assert report.verdict == "error" and "outside its model's arguments" in report.reason


FIXED_ROWS = SELF_CONTAINED.replace(
    "model(*torch.randn(2, 16 // world, 16))",
    "model(*torch.randn(2, 16, 16, generator=rows)[:, rank::world])",
).replace("while True:", "rows = torch.Generator().manual_seed(0)\nwhile True:")


def test_a_random_model_is_checked_only_in_the_references_layout(on):
    Path("train.py").write_text(FIXED_ROWS)
    recorded = snap("record", "--out", "golden", "--calibrate", "fp32", "--", *on(1, "train.py", "draws"))
    assert "only runs with the reference's layout" in " ".join(recorded.output.split())
    passes("golden", on(1, "train.py", "draws"))
    fails("golden", on(1, "train.py", "draws", "doubled"), "scale", "2.00")
    split = verify("golden", on(2, "train.py", "draws"))
    assert (split.verdict, "draws random numbers" in split.reason) == ("error", True)


def test_drawing_to_no_effect_excuses_nothing(on):
    # A factor that follows the seed keeps it from being fed, which would settle the matter.
    script = FIXED_ROWS.replace("while True:", "factor = torch.initial_seed() - rank\nwhile True:")
    Path("train.py").write_text(script.replace("loss.backward()", "(loss * factor).backward()"))
    gradsnap.record("golden", command=on(1, "train.py", "draws", "in_vain"), calibrate="fp32")
    assert not json.loads(Path("golden/manifest.json").read_text())["command"]["feedable"]
    fails("golden", on(2, "train.py", "draws", "in_vain", "doubled"), "scale", "2.00")


def test_adams_bias_correction_may_be_worked_out_in_fp32(on):
    """As it is when the step is compiled. At zero, a bias has no rounding of its own to hide that."""
    script = FIXED_ROWS.replace("optimizer = ", "nn.init.zeros_(model[0].bias)\noptimizer = ")
    Path("train.py").write_text(script)
    Path("compiled.py").write_text(
        script.replace("optimizer.step()", "torch.compile(optimizer.step, backend='eager')()")
    )
    Path("faster.py").write_text(script.replace("1e-3", "1.0003e-3"))
    gradsnap.record("golden", command=on(1, "train.py"), calibrate="fp32")
    passes("golden", on(1, "compiled.py"))
    fails("golden", on(1, "faster.py"), "schedule", "0.0010003")


def test_a_closure_that_runs_several_times_and_a_complex_buffer(on):
    script = FIXED_ROWS.partition("while True:")[0].replace(
        "optimizer = torch.optim.Adam(model.parameters(), 1e-3)",
        "model.register_buffer('table', torch.ones(3, dtype=torch.cfloat))\n"
        "optimizer = torch.optim.LBFGS(model.parameters(), 0.5, 2 + ('longer' in sys.argv), 9)",
    )
    script += """
def closure():
    optimizer.zero_grad()
    (loss := model(*batch)).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 100)
    return loss
while True:
    batch = torch.randn(2, 16, 16, generator=rows)
    optimizer.step(closure)
"""
    Path("train.py").write_text(script)
    gradsnap.record("golden", command=on(1, "train.py"), calibrate="fp32")
    passes("golden", on(1, "train.py"))
    fails("golden", on(1, "train.py", "longer"), "optimizer", "the gradients are right")


def test_a_parameter_that_is_frozen_at_the_first_forward_pass_is_compared(on):
    """As a GAN's discriminator is. In the last step, nothing else could show its error."""
    script = (
        FIXED_ROWS.partition("optimizer = ")[0]
        + """
rows, optimizers = torch.Generator().manual_seed(0), [torch.optim.SGD(model[n].parameters(), 0.1) for n in (0, 2)]
while True:
    for turn, optimizer in zip((0, 2), optimizers):
        model.requires_grad_(False)[turn].requires_grad_()
        model(*torch.randn(2, 16, 16, generator=rows)).backward()
        if turn and "doubled" in sys.argv:
            model[2].bias.grad *= 2
        optimizer.step()
        optimizer.zero_grad()
"""
    )
    Path("train.py").write_text(script)
    gradsnap.record("golden", command=on(1, "train.py"), calibrate="fp32", steps=1)
    passes("golden", on(1, "train.py"))
    report = verify("golden", on(1, "train.py", "doubled"))
    assert [tensor.name for tensor in report.tensors if tensor.status == "fail"] == ["grad/2.bias"]


LATE_GROUP = """Adam(model[0].parameters())
model(*torch.ones(2, 16))
optimizer.add_param_group({"params": model[2].parameters()})"""


@pytest.mark.parametrize(
    ("old", "new", "phrase"),
    [
        ("nn.Linear(16, 32)", "nn.LazyLinear(32)", "Call it once before"),
        ("Adam(model.parameters(), 1e-3)", LATE_GROUP, "would go unchecked"),
    ],
    ids=["lazy", "late_group"],
)
def test_parameters_that_cannot_be_followed_are_refused(on, old, new, phrase):
    Path("train.py").write_text(SELF_CONTAINED.replace(old, new))
    with pytest.raises(gradsnap.CouldNotRun, match=phrase):
        gradsnap.record("golden", command=on(1, "train.py"))


def test_a_mapping_serves_other_names(regression, on):
    golden, script = regression
    assert "found the names" in str(passes(golden, on(1, script, "renamed")))
    Path("names.py").write_text("import gradsnap\nmapping = gradsnap.Mapping().rename('layer*', '*')")
    passes(golden, on(1, script, "renamed"), mapping="names.py:mapping")


def test_the_loss_shows_a_scale_that_clipping_by_hand_hides(regression, on):
    script = regression[1]
    gradsnap.record("golden", command=on(1, script, "by_hand"), calibrate="fp32")
    assert "own clipping" in " ".join(passes("golden", on(1, script, "by_hand")).unexercised)
    assert verify("golden", on(1, script, "by_hand", "doubled")).verdict == "fail"


def test_dropout_adds_a_run_that_sees_new_masks(golden, loop):
    for bug, verdict, causes in [("", "pass", []), ("--bug new_masks", "fail", ["recomputation"])]:
        reports = gradsnap.verify(golden, command=loop(2, f"--batch 8 --recompute {bug}"), dropout=True)
        assert [report.verdict for report in reports] == [verdict, "pass"], "\n".join(map(str, reports))
        assert [cause.cause for cause in reports[0].diagnosis] == causes and "--dropout" in reports[0].rerun


@pytest.mark.parametrize(
    ("bug", "cause", "phrase"),
    [
        ("moments_dropped", "moments", "zero or absent"),
        ("count_reset", "step_count", "it is 0, and was 2"),
        ("schedule_restarted", "schedule", "next learning rate is 0,"),
        ("data_restarted", "data", "the next batch is 1, and was 3"),
        ("weights_rounded", "master_weights", "rounded to bf16"),
        ("weights_not_loaded", "weights", "not the saved ones"),
    ],
)
def test_a_resumed_command_is_told_what_it_lost(golden, loop, bug, cause, phrase):
    first = loop(1, "--save-after 2 --steps 2")
    report = fails(golden, first, cause, phrase, resume=loop(1, f"--load --bug {bug}"))
    assert len(report.diagnosis) == 1 or bug == "weights_not_loaded", str(report)


def test_an_honest_resume_passes_and_keeps_no_checkpoint(golden, loop):
    second = loop(2, "--load --batch 8 --precision fp16-mixed")
    report = passes(golden, loop(1, "--save-after 2 --steps 2 --precision fp16-mixed"), resume=second)
    assert "none of it was kept: checkpoint.pt" in str(
        report
    ) and "loss scale was lost: it is 1024, and was 2048" in str(report)
    # This one is stopped at the last step, and saves over a checkpoint that was there.
    assert not Path("checkpoint.pt").exists()
    Path("checkpoint.pt").write_bytes(before := b"another run's")
    report = passes(golden, loop(2, "--save-after 1 --batch 8"), resume=loop(1, "--load"))
    assert "after step 1" in str(report)
    assert Path("checkpoint.pt").read_bytes() == before


@pytest.mark.parametrize(("second", "phrase"), [("--load", "No such file"), ("", "wrote no file")])
def test_a_first_command_that_never_saves_could_not_run(golden, loop, second, phrase):
    report = verify(golden, loop(1), resume=loop(1, second))
    assert report.verdict == "error" and phrase in report.reason + report.output, str(report)


def test_a_golden_may_start_from_a_checkpoint(loop):
    subprocess.run(loop(1, "--steps 30 --save-after 30"), check=True)
    gradsnap.record("late", command=loop(1, "--load"), calibrate="fp32", steps=4)
    assert "initialisation" not in str(passes("late", loop(2, "--load --batch 8")))
    fails("late", loop(1, "--load --bug weights_not_loaded"), "initialisation", "depend on no seed")
    assert verify("late", loop(1, "--load --bug moments_dropped")).first_step == 1


def test_a_sketched_golden(loop):
    wide = "--width 256"
    golden = gradsnap.record(
        "golden", command=loop(2, f"{wide} --batch 8 --wrap fsdp2"), sketch=True, steps=2
    )
    assert sum(path.stat().st_size for path in Path("golden").iterdir()) < 1.5e6  # a full one has 19 MB
    report = passes(golden, loop(2, f"{wide} --batch 4 --accumulate 2"))
    assert "sketched" in str(report) and "initialisation" not in str(report)
    assert passes(golden, loop(1, f"{wide} --precision masters")).dtype == "bf16-mixed"
    fails(golden, loop(1, f"{wide} --bug doubled_loss"), "scale", "2")
    fails(golden, loop(2, f"{wide} --batch 8 --bug skipped_sync"), "replicas", "disagree")
    fails(golden, loop(1, f"{wide} --bug other_clipping"), "optimizer", "clipped to 0.3")
    assert "initialisation" in str(passes(golden, loop(1, f"{wide} --init-seed 1")))
    assert snap("show", "golden").code == snap("selftest", "golden").code == 0
    doubled = loop(2, f"{wide} --batch 8 --wrap fsdp2 --bug doubled_loss")
    gradsnap.record("doubled", command=doubled, sketch=True, steps=2, calibrate="fp32")
    assert snap("diff", "golden", "doubled").code == 1


def test_a_pipeline_whose_later_stage_is_given_no_rows(on):
    script = SCRIPTS / "pipeline.py"
    gradsnap.record("golden", command=on(1, script), calibrate="fp32")
    passes("golden", on(2, script))
    fails("golden", on(2, script, "unscaled"), "scale", "4.00")


def test_the_trainer(on):
    def trainer(ranks, flags):
        return on(ranks, SCRIPTS / "with_trainer.py", "--output_dir", "out", *flags.split())

    gradsnap.record("golden", command=trainer(1, "--per_device_train_batch_size 16 --bf16"))
    split = "--per_device_train_batch_size 4 --gradient_accumulation_steps 2"
    assert statuses(passes("golden", trainer(2, split)), "loss", "grad", "grad_norm") == {"pass"}
    assert passes("golden", trainer(2, f"{split} --bf16 --gradient_checkpointing")).dtype == "bf16-mixed"
    fails(
        "golden",
        trainer(2, f"{split} --average_tokens_across_devices false"),
        "normalisation",
        "mean of means",
    )
    fails("golden", trainer(2, f"{split} --unsharded"), "shared_rows", "ranks had the same rows")

    whole = "--per_device_train_batch_size 16"
    resumed = f"{whole} --resume_from_checkpoint out/checkpoint-2"
    first = trainer(2, f"{split} --save_steps 2")
    fails("golden", first, "data", "next batch is 1", resume=trainer(1, f"{resumed} --ignore_data_skip"))
    # An old checkpoint is neither replaced nor taken for the new one.
    Path("out/checkpoint-2").mkdir(parents=True)
    Path("out/checkpoint-2/model.safetensors").write_text("another run's")
    passes("golden", first, resume=trainer(1, resumed))
    assert Path("out/checkpoint-2/model.safetensors").read_text() == "another run's"


def test_accelerate_through_snap_check(on):
    script, reference = SCRIPTS / "with_accelerate.py", shlex.join(on(1, SCRIPTS / "with_accelerate.py", 16))
    flags = ["--reference", reference, "--calibrate", "fp32"]
    launch = [sys.executable, "-m", "accelerate.commands.launch", "--cpu", script, 16]
    result = snap("check", *flags, "--keep", "kept", "--", *launch)
    assert result.code == 0 and "1 run: 1 passed" in result.output, result.output
    passes("kept", on(2, script, 8))
    result = snap("check", *flags, "--steps", 1, "--", *on(2, script, 8, "mean_of_means"))
    assert result.code == 1 and "a mean of means" in result.output and "rerun: snap check" in result.output


def test_lightning_and_its_own_subprocesses(on):
    script = SCRIPTS / "with_lightning.py"
    gradsnap.record("golden", command=on(1, script, 1, 16), calibrate="fp32")
    assert passes("golden", [sys.executable, script, "2", "8"]).nproc == 2
    fails("golden", on(1, script, 1, 16, 2), "scale", "2.00 × the golden")


def test_snap_toml_runs_commands_from_its_own_folder(golden, loop, monkeypatch):
    Path("project").mkdir()
    Path("project/train.sh").write_text(shlex.join(loop(2, "--batch 8")) + ' "$@"')
    Path("project/snap.toml").write_text(f"""
        [[matrix]]
        goldens = "{os.fspath(golden)}"
        command = "sh train.sh --bug skipped_sync"
        [[matrix]]
        goldens = "{os.fspath(golden)}"
        command = ["sh", "train.sh", "--precision", "bf16-mixed"]
        dtype = "fp32"
    """)
    result = snap("verify", "--config", "project/snap.toml", "--json", "report.json")
    bad, good = read_runs("report.json")
    assert (result.code, bad["verdict"], good["verdict"], good["dtype"]) == (1, "fail", "pass", "fp32")
    assert snap(*shlex.split(good["rerun"])[1:]).code == 0


def test_other_commands_read_such_a_golden(golden, loop):
    path = os.fspath(golden)
    assert "own training rows" in snap("show", path, "--check").output
    assert snap("selftest", path).code == 0
    for name, flags, code in (("fused", "--optimizer fused", 0), ("doubled", "--bug doubled_loss", 1)):
        gradsnap.record(name, command=loop(1, flags), calibrate="fp32")
        result = snap("diff", path, name)
        assert result.code == code, result.output
    with pytest.raises(gradsnap.InputError, match="recorded from a command"):
        golden.build_model()
    assert json.loads(Path(path, "manifest.json").read_text())["command"]["text"].endswith("loop.py")


@pytest.mark.parametrize(
    ("words", "phrase"),
    [
        ("verify GOLDEN", "never runs one"),
        ("verify GOLDEN --", "The command is empty"),
        ("verify GOLDEN --strategy ddp -- true", "--strategy does not apply"),
        ("verify GOLDEN --mapping absent.py:name -- true", "names no code"),
        (f"verify {LLAMA} -- true", "was not recorded from a command"),
        (f"verify {LLAMA} --feed", "--feed is for a command"),
        ("record --out new --model some -- true", "--model does not apply"),
        ("record --out new --from GOLDEN", "recorded from a command"),
        ("check -- true", "Give --reference"),
        ("check --reference true --nproc 2 -- true", "--nproc does not apply"),
    ],
)
def test_bad_usage_is_refused(golden, words, phrase):
    snap(*words.replace("GOLDEN", os.fspath(golden)).split()).refused(phrase)


def test_a_golden_may_still_follow_two_dashes_and_check_takes_a_case():
    assert snap("verify", "--device", "cpu", "--", LLAMA).code == 0
    result = snap(
        "check", "--case", ROOT / "tests/compat/frozen/case.py:case", "--strategy", "ddp:2", "--device", "cpu"
    )
    assert result.code == 0 and "case.py:case ddp:2" in result.output, result.output
