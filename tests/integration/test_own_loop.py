"""`Golden.check` in the user's own loop: under torchrun, and in one process."""

import functools
import subprocess
import sys

import numpy as np
import own_loop_scenarios
import pytest
import torch
from architectures import write_config
from own_loop_scenarios import (
    SCENARIOS,
    backward,
    failing,
    fails,
    passed_on_every_rank,
    passes,
    regression_case,
)
from support import ESM, LLAMA

import gradsnap


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("own-loop")
    model, quick = write_config(folder / "config", "llama"), {"device": "cpu", "calibrate": "fp32,bf16"}
    gradsnap.record(folder / "three-rows", model=model, rows=3, max_length=32, steps=2, **quick)
    gradsnap.record(folder / "case", case=regression_case(), **quick)
    return folder


@pytest.fixture(scope="module")
def launch(folder):
    @functools.cache
    def launch(size):
        command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
        command += ["--nproc-per-node", str(size), own_loop_scenarios.__file__, str(folder)]
        done = subprocess.run(command, capture_output=True, text=True)
        return done.stderr

    return launch


@pytest.mark.parametrize(("size", "name"), [(size, name) for size in SCENARIOS for name in SCENARIOS[size]])
def test_under_torchrun(launch, folder, size, name):
    passed_on_every_rank(name, folder, size, launch(size))


def stepped(source=LLAMA, **options):
    golden = gradsnap.load(source)
    model = golden.build_model(**options)
    return golden, model, backward(golden, model)


@pytest.mark.parametrize("source", [LLAMA, ESM], ids=["llama", "esm"])
def test_plain_model(source):
    golden, model, given = stepped(source)
    passes(golden.check(model, strict=True, **given))
    passes(golden.check(model, loss=np.float32(given["loss"])), ["logits"])
    fails(golden.check(model, strict=True), "not given")


def test_dtype_names_the_budget():
    golden, model, given = stepped(dtype=torch.bfloat16)
    passes(golden.check(model, dtype="bf16", **given))
    fails(golden.check(model, **given))


def test_the_default_device_does_not_change_a_report():
    golden, model, given = stepped()
    next(model.parameters()).grad[0] += 1
    expected = golden.check(model, **given)
    with torch.device("meta"):
        report = golden.check(model, **given)
    assert report.tensors == expected.tensors and any(tensor.heat_map for tensor in report.tensors)


def test_no_backward_pass_is_a_failure():
    golden, model, given = stepped()
    model.zero_grad()
    report = golden.check(model, **given)
    assert not report
    with pytest.raises(gradsnap.Mismatch, match="missing"):
        report.raise_for_failure()


def test_samples_are_the_batch_without_padding():
    golden = gradsnap.load(ESM)
    whole = golden.batch()
    samples = [sample for rank in range(3) for sample in golden.samples(rank, 3)]
    assert sorted(sample["row"] for sample in samples) == list(range(len(whole["labels"])))
    for sample in samples:
        real = whole["attention_mask"][sample["row"]].bool()
        assert all(torch.equal(sample[k], whole[k][sample["row"]][real]) for k in ("input_ids", "labels"))
    assert sum((sample["labels"] != -100).sum() for sample in samples) == golden.num_targets


def test_logits_padded_to_another_width():
    golden, model, given = stepped()
    passes(golden.check(model, logits=torch.nn.functional.pad(given["logits"], (0, 0, 0, 5))), ["loss"])
    longest = golden.batch()["attention_mask"].sum(1).max()
    assert failing(golden.check(model, logits=given["logits"][:, : longest - 1])) == {"logits"}


def test_check_update_needs_a_check_and_a_step(folder):
    golden, model, given = stepped(folder / "three-rows")
    with pytest.raises(gradsnap.InputError, match="a call of check before the step"):
        golden.check_update(model)
    passes(golden.check(model, **given))
    fails(golden.check_update(model), "updates")
    with pytest.raises(gradsnap.InputError, match="Record it with --steps"):
        gradsnap.load(LLAMA).build_optimizer(model.parameters())


def test_a_case_golden_checks_a_model_without_its_case(folder):
    golden, case = gradsnap.load(folder / "case"), regression_case()
    model = own_loop_scenarios.scramble(case.model)
    golden.load_weights(model)
    order = torch.tensor([2, 0, 1])
    batch = {name: values.detach()[order] for name, values in golden.batch().items()}
    batch["x"].requires_grad_()
    loss, output = case.loss(model, batch)
    loss.backward()
    given = {"loss": loss, "logits": output, "input_grads": {"x": batch["x"].grad}}
    passes(golden.check(model, positions=order, **given))
    assert failing(golden.check(model, **given)) == {"logits", "input_grad/x"}
    with pytest.raises(gradsnap.InputError, match="each below 3"):
        golden.check(model, positions=order + 1, **given)
    # Only the case knows how many terms a row has.
    for call in (golden.build_model, lambda: golden.rescale_loss(loss)):
        with pytest.raises(gradsnap.InputError, match="case= in Python"):
            call()
