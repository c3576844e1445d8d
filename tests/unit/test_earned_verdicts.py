"""A pass must be one that zeros, or a tensor with a hole in it, could not have had."""

import pytest
import torch
from support import handmade_golden, read_runs, snap
from torch import nn

import gradsnap
from gradsnap.golden.keys import OPTIMIZER_KINDS
from gradsnap.judge.comparison import Comparison
from gradsnap.judge.rules import Override, Rule
from gradsnap.observe.run import measured
from gradsnap.observe.snapshot.pieces import Piece, Snapshot

QUICK = {"device": "cpu", "calibrate": "fp32"}


def random(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def mean_loss(model, batch):
    return (model(batch["x"]) - batch["y"]).square().mean()


def case(model, steps=1):
    batches = [{"x": random(8, 16, seed=step), "y": random(8, 16, seed=9 + step)} for step in range(steps)]
    return gradsnap.Case(model, batches, mean_loss)


def backward(golden, dtype=torch.float32, step=1, model=None):
    model = golden.build_model(dtype=dtype) if model is None else model
    loss = mean_loss(model, {name: values.to(dtype) for name, values in golden.batch(step=step).items()})
    loss.backward()
    return model, loss


def statuses(report):
    return {tensor.name: tensor.status for tensor in report.tensors}


@pytest.fixture(scope="module")
def linear(tmp_path_factory):
    folder = tmp_path_factory.mktemp("linear")
    return gradsnap.record(
        folder, case=case(lambda: nn.Linear(16, 16)), steps=1, device="cpu", calibrate="bf16"
    )


def test_the_right_loss_alone_earns_nothing(linear):
    model, loss = backward(linear)
    empty = linear.check(nn.Identity(), loss=loss, mapping=gradsnap.Mapping().absent("*"))
    assert empty.verdict == "error" and "gradients zeroed" in empty.reason
    model.bias = None
    assert linear.check(model, loss=loss, mapping=gradsnap.Mapping().absent("bias")).passed


def test_a_tolerance_that_zeros_meet_earns_nothing(linear):
    model, loss = backward(linear)
    assert linear.check(model, loss=loss, atol=1e-3).passed
    model.zero_grad(set_to_none=False)
    report = linear.check(model, loss=loss, atol=0.5)
    assert (report.verdict, statuses(report)["loss"]) == ("error", "pass") and "Lower atol" in report.reason


def test_overrides_that_zeros_meet_earn_nothing(tmp_path):
    results = {"loss": torch.tensor(2.0), "grad/w": random(8, 8)}
    reader, snapshot = handmade_golden(tmp_path, results, 1e-3), Snapshot()
    for key, values in results.items():
        snapshot.add_whole(key, values)
    for factor, verdict in ((2, "pass"), (1e6, "error")):
        comparison = Comparison(reader, Rule(overrides=(Override("grad/*", factor, ""),)), "fp32", "cpu")
        comparison.add(measured(snapshot, comparison.reader, elementwise=comparison.rule.elementwise))
        assert comparison.verdict()[0] == verdict


def test_the_right_gradient_norm_does_not_stand_for_the_updates(linear):
    for dtype, name, stepped, verdict in (
        (torch.bfloat16, "bf16", False, "error"),
        (torch.float32, "fp32", True, "pass"),
    ):
        model, loss = backward(linear, dtype)
        assert linear.check(model, loss=loss, dtype=name).passed
        norm = nn.utils.clip_grad_norm_(model.parameters(), linear.optimizer_settings.clip)
        if stepped:
            linear.build_optimizer(model.parameters()).step()
        report = linear.check_update(model, grad_norm=norm)
        assert (report.verdict, statuses(report)["grad_norm"]) == (verdict, "pass")


@pytest.mark.parametrize(("dtype", "rule"), [("fp32", Rule()), ("bf16", Rule()), ("fp32", Rule(atol=0.1))])
def test_where_the_golden_stands_still_only_a_zero_update_passes(tmp_path, dtype, rule):
    reader = handmade_golden(tmp_path, {"update/w": torch.zeros(8, 8)}, 1e-3)
    reader.manifest.noise["bf16"] = reader.manifest.noise["fp32"]
    reader.manifest.tensors["noise/bf16"] = reader.manifest.tensors["noise/fp32"]
    for size, verdict in ((0.0, "pass"), (1e-6, "fail")):
        comparison, snapshot = Comparison(reader, rule, dtype, "cpu"), Snapshot()
        snapshot.add_whole("update/w", size * random(8, 8))
        comparison.add(
            measured(snapshot, comparison.reader, 1, OPTIMIZER_KINDS, elementwise=comparison.rule.elementwise)
        )
        assert comparison.verdict()[0] == verdict


class Adapted(nn.Module):
    def __init__(self):
        super().__init__()
        self.A, self.B = nn.Parameter(random(4, 16)), nn.Parameter(torch.zeros(16, 4))
        self.unused = nn.Parameter(torch.ones(3))

    def forward(self, x):
        return x + x @ self.A.T @ self.B.T


def test_a_zero_gradient_is_weak_and_recording_names_the_remedy(tmp_path):
    golden = gradsnap.record(tmp_path / "one", case=case(Adapted), **QUICK)
    model, loss = backward(golden)
    for rule in ({}, {"atol": 1e-5}):
        report = golden.check(model, loss=loss, **rule)
        assert report.passed and (statuses(report)["grad/A"], statuses(report)["grad/B"]) == ("weak", "pass")
    assert golden.check(model, loss=loss, strict=True).verdict == "fail"
    absent, zero = report.unexercised
    assert "(unused)" in absent and "(A)" in zero and "--steps 2" in zero and "2 unexercised" in str(report)
    assert "(A) will be weak" in snap("show", tmp_path / "one").output
    model.A.grad += 1e-3
    assert statuses(golden.check(model))["grad/A"] == "fail"

    two = gradsnap.record(tmp_path / "two", case=case(Adapted, 2), steps=2, **QUICK)
    assert two.check(backward(two)[0]).unexercised == [absent]


def test_a_diff_sees_a_gradient_that_only_the_second_golden_has(tmp_path):
    def frozen():
        model = nn.Linear(16, 16)
        model.bias.requires_grad_(False)
        return model

    gradsnap.record(tmp_path / "first", case=case(frozen), **QUICK)
    gradsnap.record(tmp_path / "second", case=case(lambda: nn.Linear(16, 16)), **QUICK)
    assert snap("diff", tmp_path / "first", tmp_path / "second", "--json", tmp_path / "r.json").code == 1
    (run,) = read_runs(tmp_path / "r.json")
    assert [tensor["name"] for tensor in run["tensors"] if tensor["status"] == "fail"] == ["grad/bias"]


@pytest.mark.parametrize(
    ("columns", "verdict"),
    [([(0, 40), (10, 34)], "fail"), ([(0, 32), (1, 33)], "fail"), ([(0, 40), (30, 64)], "pass")],
)
def test_pieces_are_located_and_not_counted(tmp_path, columns, verdict):
    values = random(8, 64)
    comparison = Comparison(handmade_golden(tmp_path, {"grad/w": values}, 1e-3), Rule(), "fp32", "cpu")
    snapshot = Snapshot()
    for start, stop in columns:
        snapshot.add("grad/w", Piece(values[:, start:stop], (0, start)))
    comparison.add(measured(snapshot, comparison.reader, elementwise=comparison.rule.elementwise))
    assert comparison.verdict()[0] == verdict
