"""Losses that depend on the split, and the model's own objective."""

import json
import shlex

import pytest
import torch
import transformers
from architectures import write_config
from support import read_runs, snap

import gradsnap
from gradsnap.integrations.trainer import check_trainer

QUICK = {"device": "cpu", "calibrate": "fp32", "rows": 7, "max_length": 12}
FLAGS = ("--device", "cpu", "--rows", 5, "--max-length", 12)
WEIGHT = 0.05
SMALL = {"vocab_size": 50, "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1}


def save(folder, **config):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def notes(golden):
    return " ".join(snap("show", golden.__fspath__()).output.split())


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    folder = tmp_path_factory.mktemp("experts")
    changes = {"output_router_logits": True, "router_aux_loss_coef": WEIGHT, "num_hidden_layers": 1}
    return gradsnap.record(
        folder / "whole", model=write_config(folder / "model", "mixtral", **changes), **QUICK
    )


@pytest.fixture(scope="module")
def halves(whole):
    """Recorded by the command that a refused run names."""
    (report,) = gradsnap.verify(whole, strategy="ddp", nproc=2, device="cpu")
    assert report.verdict == "error" and not report.diagnosis, str(report)
    command = shlex.split(report.reason.partition("snap ")[2])
    assert snap(*command, "--calibrate", "fp32", "--device", "cpu").code == 0
    return gradsnap.load(command[-1])


def accumulate(golden, parts, balance=None):
    """The loss is put together here, so that nothing but the forward passes shows the split."""
    model, batch = golden.build_model(), golden.batch()
    for rows in parts:
        part = {name: values[rows] for name, values in batch.items()}
        targets, output = part.pop("labels")[:, 1:], model(**part)
        summed = torch.nn.functional.cross_entropy(
            output.logits[:, :-1].transpose(1, 2), targets, reduction="sum"
        )
        share = (targets != -100).sum() / golden.num_targets if balance is None else balance
        (summed / golden.num_targets + share * WEIGHT * output.aux_loss).backward()
    return golden.check(model)


DEALT, CHUNKED = [slice(0, None, 2), slice(1, None, 2)], [slice(0, 4), slice(4, None)]


def test_the_auxiliary_loss_is_part_of_the_objective(whole, tmp_path):
    assert accumulate(whole, [slice(None)]).passed
    assert accumulate(whole, [slice(None)], balance=0).verdict == "fail"
    arguments = transformers.TrainingArguments(tmp_path, use_cpu=True, max_steps=1, report_to=[])
    report = check_trainer(transformers.Trainer(whole.build_model(), arguments), whole)
    assert report.passed, str(report)
    assert "auxiliary loss (" not in notes(whole) and "another loss" not in notes(whole)


def test_a_golden_is_good_for_its_own_split(halves):
    reports = gradsnap.verify(halves, strategy="fsdp2,ep,pp", nproc=2, device="cpu")
    reports += gradsnap.verify(halves, accumulate="2,3", device="cpu")
    assert [report.verdict for report in reports] == ["pass", "pass", "error", "pass", "error"], reports
    assert "auxiliary loss" in reports[2].reason and "--split 3" in reports[4].reason


def test_an_own_loop_is_judged_under_the_split_that_it_made(whole, halves):
    assert accumulate(halves, DEALT).passed
    assert accumulate(halves, DEALT, balance=1).verdict == "fail"  # each part adds its whole auxiliary loss
    assert accumulate(halves, DEALT[:1]).verdict == accumulate(whole, CHUNKED[:1]).verdict == "fail"
    for golden, parts, remedy in ((whole, DEALT, "--split 2"), (halves, CHUNKED, "rows[part::2]")):
        report = accumulate(golden, parts)
        assert report.verdict == "error" and remedy in report.reason and not report.diagnosis
    model = halves.build_model()
    for part in range(2):
        (halves.rescale_loss(model(**halves.batch(part, 2)).loss) / 2).backward()
    assert halves.check(model).passed


def test_one_pack_is_one_part(whole):
    reports = [*gradsnap.verify(whole, layout="packed", device="cpu")]
    reports += gradsnap.verify(whole, layout="packed", pack_multiple=8, device="cpu")
    assert reports[0].passed and reports[1].verdict == "error" and "filler" in reports[1].reason
    for restarts, verdict in ((True, "pass"), (False, "fail")):
        model, pack = whole.build_model(), transformers.DataCollatorWithFlattening()(whole.samples())
        model(**pack | ({} if restarts else {"position_ids": None})).loss.backward()
        assert whole.check(model).verdict == verdict


def test_wrong_weights_fail_under_any_split(whole):
    model = whole.build_model()
    model.lm_head.weight.data *= 2
    for part in range(2):
        model(**whole.batch(part, 2)).loss.backward()
    assert whole.check(model).verdict == "fail"


def test_from_keeps_the_objective_and_the_split(halves, tmp_path):
    options = {"from_golden": halves, "device": "cpu", "calibrate": "fp32"}
    assert accumulate(gradsnap.record(tmp_path / "again", **options), DEALT).passed
    plain = gradsnap.record(tmp_path / "plain", **options, overrides={"output_router_logits": False})
    assert "--set output_router_logits=true" in notes(plain) and "only runs" not in notes(plain)
    snap("record", "--from", tmp_path / "plain", "--out", tmp_path / "x", "--split", 0).refused("--split")


def test_check_records_each_split_for_a_model_that_sees_its_padding(tmp_path):
    model = save(tmp_path / "model", model_type="fnet", **SMALL)
    options = ("--strategy", "single,ddp:2", "--keep", tmp_path / "g", "--json", tmp_path / "r.json")
    result = snap("check", "--model", model, *FLAGS, *options)
    assert result.code == 0, result.output
    assert [run["golden"] for run in read_runs(tmp_path / "r.json")] == [
        str(tmp_path / "g"),
        str(tmp_path / "g-split2"),
    ]
    refused = snap("verify", tmp_path / "g", "--accumulate", 2, "--device", "cpu")
    assert refused.code == 3 and "--split 2" in " ".join(refused.output.split())


def test_a_decoder_that_does_not_shift_its_labels_is_named(tmp_path):
    sizes = {
        "vocab_size": 50,
        "d_model": 16,
        "decoder_layers": 1,
        "decoder_attention_heads": 2,
        "decoder_ffn_dim": 32,
    }
    model = save(
        tmp_path / "model",
        model_type="bart",
        architectures=["BartForCausalLM"],
        is_encoder_decoder=False,
        is_decoder=True,
        **sizes,
    )
    assert "does not shift the labels" in notes(gradsnap.record(tmp_path / "g", model=model, **QUICK))
