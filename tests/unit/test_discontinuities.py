"""The probe that takes the other side of near-ties: it flips what rounding could, and nothing else."""

import contextlib
import subprocess
import sys

import pytest
import torch
from architectures import write_config
from support import ROOT
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import gradsnap
from gradsnap.golden.parsing import read_manifest
from gradsnap.observe.perturb.discontinuities import FlippedTies

GAP = 5e-7
REST = [-7.3, -2.2, -0.7, 0.2, 0.9, 1.7, 2.4, 7.1]
IMAGE = torch.arange(16.0).view(1, 1, 4, 4) ** 2
LABEL, LABELS = torch.tensor([5]), torch.tensor([[5, 7, -1, 0, 0, 0, 0, 0, 0]])


def cube(x):
    return x.view(1, 1, 1, 3, 3)


# Each function jumps where its first element passes this value.
KINKS = {
    "relu": (F.relu, 0),
    "relu in place": (lambda x: F.relu(x * 1, inplace=True), 0),
    "relu6": (F.relu6, 6),
    "hardtanh in place": (lambda x: F.hardtanh(x * 1, inplace=True), -1),
    "leaky_relu": (F.leaky_relu, 0),
    "leaky_relu in place": (lambda x: F.leaky_relu(x * 1, inplace=True), 0),
    "prelu": (lambda x: F.prelu(x, torch.tensor([0.2])), 0),
    "rrelu": (F.rrelu, 0),
    "selu": (F.selu, 0),
    "threshold": (lambda x: F.threshold(x, 0.5, -1.0), 0.5),
    "hardswish": (F.hardswish, 3),
    "hardsigmoid": (F.hardsigmoid, -3),
    "hardshrink": (F.hardshrink, 0.5),
    "softshrink": (F.softshrink, -0.5),
    "clamp": (lambda x: x.clamp(-1, 1), 1),
    "clamp at the edge": (lambda x: x.clamp(max=8), 8),
    "clamp by a tensor": (lambda x: x.clamp(min=torch.ones(9)), 1),
    "maximum": (lambda x: torch.maximum(x, torch.ones(9)), 1),
    "minimum": (lambda x: torch.minimum(torch.ones(9), x), 1),
    "abs": (torch.abs, 0),
    "l1_loss": (lambda x: F.l1_loss(x, torch.ones(9)), 1),
    "smooth_l1_loss": (lambda x: F.smooth_l1_loss(x, torch.ones(9), beta=0.0), 1),
    "1-norm": (lambda x: x.norm(1), 0),
    "infinity norm": (lambda x: x.norm(torch.inf), 7.3),
    "cdist": (lambda x: torch.cdist(x[None], torch.ones(2, 9), p=1), 1),
    "hinge_embedding_loss": (lambda x: F.hinge_embedding_loss(x, -torch.ones(9)), 1),
    "margin_ranking_loss": (lambda x: F.margin_ranking_loss(x, torch.ones(9), torch.ones(9)), 1),
    "multi_margin_loss": (lambda x: F.multi_margin_loss(x[None], LABEL), -0.1),
    "multilabel_margin_loss": (lambda x: F.multilabel_margin_loss(x[None], LABELS), 1.4),
    "where": (lambda x: torch.where(x > 1, x, 3 * x), 1),
    "where, detached": (lambda x: torch.where(x.detach() <= 1, x, 3 * x), 1),
    "round": (lambda x: x * x.detach().round(), 1.5),
    "floor": (lambda x: x * x.floor(), 2),
    "grid_sample": (
        lambda x: F.grid_sample(IMAGE, x[:2].view(1, 1, 1, 2) / 8, align_corners=False),
        2,
    ),
    "max": (torch.max, 7.1),
    "max over a dimension": (lambda x: x.max(0).values, 7.1),
    "min over a dimension": (lambda x: x.view(3, 3).min(1, keepdim=True).values, -7.3),
    "amax": (lambda x: x.view(3, 3).amax(0), 1.7),
    "amin": (lambda x: x.amin(), -7.3),
    "argmax": (lambda x: x[x.argmax()], 7.1),
    "scatter_reduce": (lambda x: x.new_zeros(1).scatter_reduce(0, torch.zeros(9).long(), x, "amax"), 7.1),
    "median": (torch.median, 0.2),
    "median over a dimension": (lambda x: x.median(0).values, 0.9),
    "kthvalue": (lambda x: x.kthvalue(2).values, -2.2),
    "cummax": (lambda x: x.cummax(0).values, 0.9),
    "sort": (lambda x: x.sort().values, 0.9),
    "argsort": (lambda x: x[x.argsort()], 0.9),
    "topk": (lambda x: x.topk(2).values, 2.4),
    "max_pool1d": (lambda x: F.max_pool1d(x[None], 3), -2.2),
    "max_pool2d": (lambda x: F.max_pool2d(cube(x)[0], 2), 0.2),
    "overlapping max_pool2d": (lambda x: F.max_pool2d(cube(x)[0], 3, 1, 1), 0.2),
    "max_pool3d": (lambda x: F.max_pool3d(cube(x), (1, 3, 3)), 7.1),
    "adaptive_max_pool2d": (lambda x: F.adaptive_max_pool2d(cube(x)[0], 1), 7.1),
    "adaptive_max_pool3d": (lambda x: F.adaptive_max_pool3d(cube(x), 1), 7.1),
    "fractional_max_pool2d": (
        lambda x: F.fractional_max_pool2d(cube(x)[0], 2, 2, _random_samples=torch.zeros(1, 1, 2)),
        0.2,
    ),
}  # fmt: skip


def gradient(function, values, flipped=False):
    x = torch.as_tensor(values).clone().requires_grad_()
    with FlippedTies() if flipped else contextlib.nullcontext():
        output = function(x).flatten()
        (output * torch.arange(1, len(output) + 1)).sum().backward()
    return x.grad


@pytest.mark.parametrize("name", KINKS)
def test_a_near_tie_is_flipped_and_a_clear_decision_is_not(name):
    function, kink = KINKS[name]
    for side in (1, -1):
        gap = side * GAP * max(1, abs(kink))
        near, opposite, clear = ([kink + gap * times, *REST] for times in (1, -1, 1000))
        jump = (gradient(function, opposite) - gradient(function, near)).norm()
        moved = (gradient(function, near, flipped=True) - gradient(function, near)).norm()
        assert jump > 0.01 and 0.49 * jump <= moved <= 1.01 * jump
        assert torch.equal(gradient(function, clear, flipped=True), gradient(function, clear))


PADDING = torch.arange(64) >= 3
UNTOUCHED = {
    "zeros after a ReLU": lambda x: F.max_pool1d(F.relu(x - 1), 2).abs().clamp(min=0),
    "zeros sorted": lambda x: (x * ~PADDING).sort().values,
    "equal padding": lambda x: F.max_pool1d(x * ~PADDING + (x - x.detach()) + 0.5, 4),
    "a mask's fill value": lambda x: x.masked_fill(PADDING, -1e9).amax(1),
    "an added mask": lambda x: (x + PADDING * torch.finfo().min).max(1).values,
    "an infinite mask": lambda x: x.masked_fill(PADDING, -torch.inf).topk(2).values,
    "small probabilities": lambda x: (x * 5).softmax(1).clamp(min=1e-12).log(),
    "an unclipped ratio": lambda x: torch.minimum((x - x.detach()).exp(), (x - x.detach()).exp().clamp(0.8, 1.2)),
    "a tolerance": lambda x: x * (torch.cdist(x, x, p=3) <= 1e-7 * x.norm(dim=1)),
    "a fixed grid": lambda x: x * (torch.arange(64) * 0.1 > 0.9000001),
    "a bound that all keep": lambda x: x * ((x * 9).sigmoid() <= 1).all(),
}  # fmt: skip


@pytest.mark.parametrize("name", UNTOUCHED)
def test_what_is_the_same_in_every_run_is_left_alone(name):
    values = torch.randn(64, 64, generator=torch.Generator().manual_seed(0))
    assert torch.equal(gradient(UNTOUCHED[name], values, flipped=True), gradient(UNTOUCHED[name], values))


@pytest.mark.parametrize(
    "name", ["relu", "leaky_relu in place", "relu6", "clamp", "abs", "amin", "max_pool1d"]
)
def test_ties_are_wider_after_a_convolution_that_may_use_winograd(name):
    function, kink = KINKS[name]
    values, identity = [kink + 2e-5 * max(1, abs(kink)), *REST], F.pad(torch.ones(1, 1, 1, 1), (1, 1, 1, 1))
    convolved = lambda x: function(F.conv2d(cube(x)[0], identity, padding=1).flatten())  # noqa: E731
    assert torch.equal(gradient(function, values, flipped=True), gradient(function, values))
    assert not torch.equal(gradient(convolved, values, flipped=True), gradient(convolved, values))


def test_a_lone_exact_tie_is_chance():
    values = torch.randn(2000, 2, generator=torch.Generator().manual_seed(0))
    values[7] = 0.3
    pool = lambda x: F.max_pool1d(x, 2)  # noqa: E731
    assert (gradient(pool, values, flipped=True) != gradient(pool, values)).any(1).nonzero().tolist() == [[7]]


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("name", ["relu", "where, detached", "topk", "max_pool2d", "clamp"])
def test_recomputation_decides_as_the_forward_pass_did(name, reentrant):
    function, kink = KINKS[name]
    squared = lambda x: function(x * 1).square() + function(x * 1)  # noqa: E731
    values = [kink + GAP * max(1, kink), *REST]
    x = torch.tensor(values, requires_grad=True)
    with FlippedTies():
        output = checkpoint(squared, x, use_reentrant=reentrant).flatten()
        assert torch.equal(output, squared(x).flatten())
    with FlippedTies():
        (output * torch.arange(1, len(output) + 1)).sum().backward()
    assert torch.equal(x.grad, gradient(squared, values, flipped=True))


def test_unusual_tensors_pass_through():
    x = torch.randn(4, 4, requires_grad=True)
    with FlippedTies():
        assert x[:0].relu().shape == x[:0].sort().values.shape == (0, 4)
        assert x.sum().max(0).values == x.sum()
        assert x.to("meta").relu().is_meta and x.to_sparse().relu().is_sparse
        assert x.bfloat16().relu().dtype == x.bfloat16().max(1).values.dtype == torch.bfloat16
        assert torch.equal(
            torch.ops.higher_order.cond(x.sum() > 99, torch.sin, torch.cos, (y := x.detach(),)), y.cos()
        )
        assert (x * torch.nan).max(1).values.isnan().all()
        assert torch.equal(torch.gt(x, 0, out=torch.empty(4, 4, dtype=torch.bool)), x > 0)


def test_a_flipped_pool_passes_and_a_small_bug_still_fails(tmp_path):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 32, bias=False), nn.MaxPool1d(2), nn.Linear(16, 4))
    x, (first, second) = torch.randn(256, 16), model[0].weight.detach().double()[:2]
    apart = first - second
    x[0] -= (apart * (x[0].double() @ apart - 1e-6) / (apart @ apart)).float()
    case = gradsnap.Case(model, {"x": x}, lambda model, batch: model(batch["x"]).square().mean())
    golden = gradsnap.record(tmp_path / "golden", case=case, calibrate="fp32", device="cpu")

    def check(nudge, factor=1.0):
        model, batch = golden.build_model(), golden.batch()
        batch["x"][0] -= (nudge * apart / (apart @ apart)).float()
        case.loss(model, batch).backward()
        model[2].weight.grad *= factor
        return golden.check(model), model[0].weight.grad

    (kept, before), (flipped, after) = check(0.0), check(2e-6)
    assert (after - before).norm() > 1e-3 * before.norm()
    assert kept.passed and flipped.passed, flipped
    assert check(0.0, 1.0001)[0].verdict == "fail"


def test_rare_jumps_in_low_precision_are_no_alarm(tmp_path):
    # The campaign's runs of a pool in fp16, a ReLU in bf16 at step 2, and Adam on a gradient near zero.
    runs = [(11, 1000190), (17, 1000446), (7, 2000047)]
    code = f"import campaign\nfor run in {runs}: print(campaign.rows_of('{tmp_path}', *run)[0][0]['verdict'])"
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=ROOT / "benchmarks", capture_output=True, text=True
    )
    assert done.stdout.split() == ["pass"] * 3, done.stderr


def test_replayed_routing_does_not_blunt_a_golden(tmp_path):
    model = write_config(tmp_path / "config", "mixtral")
    gradsnap.record(tmp_path / "golden", model=model, seed=19, rows=5, calibrate="fp16", device="cpu")
    noise = read_manifest(tmp_path / "golden").noise
    assert noise["fp32"].typical < 1e-5 and noise["fp16"].typical < 0.01


@pytest.mark.parametrize(
    ("has_gradient", "reads_indices", "jumps"),
    [(False, False, False), (False, True, True), (True, False, True)],
)
def test_a_maximum_jumps_only_if_something_uses_its_place(has_gradient, reads_indices, jumps):
    logits = torch.randn(4, 9, requires_grad=True)
    with FlippedTies() as ties, torch.set_grad_enabled(has_gradient):
        largest, indices = logits.max(-1, keepdim=True)
        logits - (logits.gather(1, indices) if reads_indices else largest)
    assert ties.met_one == jumps
