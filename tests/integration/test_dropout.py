"""A step with dropout on. The conformance suite has new masks in a built-in strategy's recomputation."""

import pickle

import pytest
import torch
from architectures import write_config
from support import LLAMA
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import gradsnap
from gradsnap.observe.instruments.dropout import DropoutWatch
from gradsnap.observe.records import StepRecord
from gradsnap.observe.snapshot.pieces import Snapshot
from gradsnap.reports.dropout_report import dropout_report


@pytest.fixture(scope="module")
def golden(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dropout")
    model = write_config(folder / "config", "llama", num_hidden_layers=2, attention_dropout=0.1)
    return gradsnap.record(
        folder / "golden", model=model, rows=4, max_length=9, calibrate="fp32", device="cpu"
    )


def check(golden, model, **checkpointing):
    if checkpointing:
        for layer in model.model.layers:
            layer.forward = lambda *args, run=layer.forward, **kwargs: checkpoint(
                lambda *inner: run(*inner, **kwargs), *args, **checkpointing
            )
    return golden.check_dropout(model, lambda: model(**golden.batch()).loss.backward())


@pytest.mark.parametrize("reentrant", [False, True])
def test_only_recomputation_with_new_masks_fails(golden, reentrant):
    model = golden.build_model()
    check(golden, model, use_reentrant=reentrant).raise_for_failure()
    model.zero_grad()
    model(**golden.batch()).loss.backward()
    after = golden.check(model)
    assert after.passed and any("check_dropout" in entry for entry in after.unexercised), after
    report = check(golden, golden.build_model(), use_reentrant=reentrant, preserve_rng_state=False)
    assert (report.verdict, report.diagnosis[0].cause) == ("fail", "recomputation")
    assert report.first_module == "model.layers.1.self_attn"


def test_the_dropout_that_loading_turned_off_comes_back(golden):
    model, seen = golden.build_model(), []
    attention = model.model.layers[0].self_attn
    attention.attention_dropout = 0.3
    golden.load_weights(model)
    golden.check_dropout(model, lambda: seen.append(attention.attention_dropout))
    assert (seen, attention.attention_dropout) == ([0.3], 0)


def test_a_step_that_could_not_go_wrong_does_not_pass(golden):
    assert check(golden, golden.build_model()).verdict == "skip"
    plain = gradsnap.load(LLAMA)
    report = check(plain, plain.build_model(), use_reentrant=False)
    assert report.verdict == "skip" and "drew no random numbers" in report.reason
    reports = gradsnap.verify(LLAMA, dropout=True, device="cpu")
    assert len(reports) == 1 and "its model has none" in reports.left_out[0]


def test_built_in_strategies_pass(golden):
    reports = gradsnap.verify(
        golden, strategy="tp,pp", nproc=2, checkpointing=True, dropout=True, device="cpu"
    )
    assert [(r.verdict, "dropout" in r.options) for r in reports] == [("pass", False), ("pass", True)] * 2, (
        reports
    )
    for report in reports[1::2]:
        names = {tensor.name for tensor in report.tensors}
        assert {"recomputed/model.layers.0.self_attn", "recomputed/model.layers.1.self_attn"} <= names
        assert any(name.startswith("grad/") for name in names) and not report.notes


def one_rank(seed, data, **checkpointing):
    """Dropout comes last and is no module's, so only its mask shows."""
    torch.manual_seed(0)
    model, inputs = nn.Linear(16, 64), torch.randn(2, 8, 16)[data].requires_grad_()
    torch.manual_seed(seed)
    with DropoutWatch(model) as watch:
        checkpoint(
            lambda x: functional.dropout(model(x), 0.1), inputs, use_reentrant=False, **checkpointing
        ).sum().backward()
    gradients = Snapshot()
    gradients.add_whole("grad/weight", model.weight.grad)
    watch.add_findings(record := StepRecord(), gradients, 1.0)
    return pickle.loads(pickle.dumps(record))


def judge(*ranks):
    return dropout_report(ranks, id="step", golden="none")


def test_a_mask_that_no_module_returns_is_seen():
    assert judge(one_rank(1, 0)).passed
    assert judge(one_rank(1, 0, preserve_rng_state=False)).verdict == "fail"


def test_replicas_need_the_same_masks_and_other_data_gets_a_note():
    alike = judge(one_rank(1, 0), one_rank(1, 0))
    assert alike.passed and not alike.notes
    assert [cause.cause for cause in judge(one_rank(1, 0), one_rank(2, 0)).diagnosis] == ["replicas"]
    assert "same dropout masks are drawn on ranks 0-1" in judge(one_rank(1, 0), one_rank(1, 1)).notes[0]
    assert not judge(one_rank(1, 0), one_rank(2, 1)).notes
