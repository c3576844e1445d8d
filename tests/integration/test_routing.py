"""Replaying a mixture of experts' near-ties must forgive rounding, and nothing else."""

import copy

import pytest
import torch
from architectures import write_config
from safetensors.torch import save_file
from support import ROOT, read_runs, snap
from torch import nn

import gradsnap
from gradsnap.golden.parsing import read_manifest

FORMAT_1 = ROOT / "tests/compat/frozen" / "format-1-experts"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("routing")
    config = write_config(folder / "config", "mixtral")
    gradsnap.record(folder / "golden", model=config, device="cpu", calibrate="bf16")
    return folder / "golden"


def route(model, choose):
    """Give each router `choose(probabilities, k)` in place of its top-k."""
    for layer in model.model.layers:

        def forward(hidden, gate=layer.mlp.gate):
            logits = nn.functional.linear(hidden.reshape(-1, hidden.shape[-1]), gate.weight)
            probabilities = logits.float().softmax(-1)
            indices = choose(probabilities, gate.top_k)
            weights = probabilities.gather(1, indices)
            return logits, weights / weights.sum(-1, keepdim=True), indices

        layer.mlp.gate.forward = forward
    return model


def checked(golden, model, dtype):
    output = model(**golden.batch())
    output.loss.backward()
    return golden.check(model, loss=output.loss, logits=output.logits, dtype=dtype)


def run(source, dtype, choose):
    golden = gradsnap.load(source)
    model = golden.build_model(dtype=torch.bfloat16 if dtype == "bf16" else torch.float32)
    return checked(golden, route(model, choose), dtype)


def honest(scores, k):
    return scores.topk(k).indices


def worst(scores, k):
    return scores.topk(k, largest=False).indices


def biased(scores, k):
    return (scores + 0.05 * torch.arange(scores.shape[1])).topk(k).indices


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
def test_only_an_honest_router_passes(folder, dtype):
    report = run(folder, dtype, honest)
    assert report.passed and (report.replayed_ties > 0) == (dtype == "bf16")
    assert (f"{report.replayed_ties} near-ties" in str(report)) == (dtype == "bf16")
    assert run(folder, dtype, worst).verdict == run(folder, dtype, biased).verdict == "fail"


def test_a_router_may_rank_in_other_units(folder):
    report = run(folder, "bf16", lambda scores, k: scores.log().topk(k).indices)
    assert report.passed and report.replayed_ties > 0


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
def test_format_1_keeps_its_window_without_the_wrong_sign(dtype):
    assert run(FORMAT_1, dtype, honest).passed
    assert run(FORMAT_1, dtype, worst).verdict == "fail"


def test_a_router_that_breaks_every_near_tie_the_wrong_way_fails(folder):
    window = min(ties.window for ties in read_manifest(folder).noise["bf16"].near_ties.values())

    def contrary(scores, k):
        values, indices = scores.sort(descending=True)
        near = values[:, k - 1] - values[:, k] < window / 2
        return scores.scatter_add(1, indices[:, k : k + 1], near[:, None] * window / 2).topk(k).indices

    golden = gradsnap.load(folder)
    with torch.autocast("cpu", torch.bfloat16):
        report = checked(golden, route(golden.build_model(), contrary), "bf16-mixed")
    assert report.verdict == "fail" and [cause.cause for cause in report.diagnosis] == ["routing"]


def test_a_copy_of_the_model_and_another_handle_still_count(folder):
    model = copy.deepcopy(gradsnap.load(folder).build_model(dtype=torch.bfloat16))
    report = checked(gradsnap.load(folder), model, "bf16")
    assert report.passed and report.replayed_ties > 0 and "looser" not in str(report)


def test_routing_that_is_not_replayed_gets_its_own_budget(folder, tmp_path):
    golden = gradsnap.load(folder)
    loaded = golden.build_model(dtype=torch.bfloat16)

    def unhooked():
        model = type(loaded)(loaded.config).to(torch.bfloat16)
        model.load_state_dict(loaded.state_dict())
        return model

    model = unhooked()
    report = checked(golden, model, "bf16")
    assert report.passed and report.replayed_ties is None and "looser" in str(report)
    assert report.detectable_scale_error < 0.1
    assert checked(golden, route(unhooked(), worst), "bf16").verdict == "fail"

    for factor, code in ((1, 0), (1.25, 1)):
        gradients = {f"grad/{name}": factor * p.grad for name, p in model.named_parameters()}
        save_file(gradients, tmp_path / "c.safetensors")
        result = snap(
            "diff", folder, tmp_path / "c.safetensors", "--dtype", "bf16", "--json", tmp_path / "r.json"
        )
        assert result.code == code and "looser" in read_runs(tmp_path / "r.json")[0]["notes"][0]


def test_recomputation_does_not_count_a_token_twice(folder):
    plain, again = (
        gradsnap.verify(folder, dtype="bf16", device="cpu", checkpointing=on)[0] for on in (False, True)
    )
    assert plain.passed and again.passed and plain.replayed_ties == again.replayed_ties > 0


def test_the_auxiliary_loss_is_listed_and_busy_experts_are_not(folder):
    entries = " ".join(read_manifest(folder).unexercised)
    assert "router_aux_loss_coef=0.001" in entries and "experts" not in entries


class MoeLayer(nn.Module):
    """Its scores depend on more than its first argument, and it never picks its last expert."""

    def __init__(self):
        super().__init__()
        self.score, self.experts = nn.Linear(16, 4), nn.Parameter(torch.randn(4, 16))

    def forward(self, x, context):
        weights, indices = (self.score(x + context) - 99 * torch.eye(4)[3]).softmax(-1).topk(2)
        return (weights[..., None] * self.experts[indices]).sum(1)


def test_tokens_with_one_input_are_told_apart_and_an_idle_expert_is_listed(tmp_path):
    def loss(model, batch):
        return model[0](batch["x"], batch["context"]).square().mean()

    batch = {
        "x": torch.ones(32, 16),
        "context": torch.randn(32, 16, generator=torch.Generator().manual_seed(0)),
    }
    case = gradsnap.Case(lambda: nn.ModuleList([MoeLayer()]), batch, loss)
    golden = gradsnap.record(tmp_path, case=case, device="cpu", calibrate="fp32")
    model = golden.build_model()
    loss(model, golden.batch()).backward()
    report = golden.check(model)
    assert report.passed and report.detectable_scale_error < 1e-4
    assert "No token reaches 1 of the 4 experts (3 of 0)" in report.unexercised[0]


class Top1Router(nn.Module):
    """Chooses as Switch Transformers does. Its first two experts tie, for every token."""

    def __init__(self):
        super().__init__()
        self.score, self.experts = nn.Linear(16, 1), nn.Parameter(torch.randn(3, 16))
        self.shares = [1, 1, 0.5]

    def forward(self, x):
        scores = self.score(x).sigmoid() * x.new_tensor(self.shares)
        return torch.max(scores, dim=-1).values[:, None] * self.experts[scores.argmax(-1)]


@pytest.mark.parametrize(("shares", "verdict"), [([1, 1 + 1e-6, 0.5], "pass"), ([0.5, 0.5, 1], "fail")])
def test_a_choice_by_argmax_is_replayed(shares, verdict, tmp_path):
    def loss(model, batch):
        return model[0](batch["x"]).square().mean()

    batch = {"x": torch.randn(32, 16, generator=torch.Generator().manual_seed(0))}
    case = gradsnap.Case(lambda: nn.ModuleList([Top1Router()]), batch, loss)
    golden = gradsnap.record(tmp_path, case=case, device="cpu", calibrate="fp32")
    model = golden.build_model()
    model[0].shares = shares
    loss(model, golden.batch()).backward()
    report = golden.check(model)
    assert (report.verdict, bool(report.replayed_ties)) == (verdict, verdict == "pass"), str(report)
    assert verdict == "fail" or report.detectable_scale_error < 1e-4
