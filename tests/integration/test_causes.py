"""A cause is stated only where the evidence tells it from its rivals, and the module is the innermost."""

import fault_cases
import pytest
import torch
from architectures import write_config
from bench_verdict import fault_golden
from fault_catalog import FAULTS_FILE
from support import LLAMA, ROOT, handmade_golden

import gradsnap
from gradsnap.golden.keys import BACKWARD_KINDS, OPTIMIZER_KINDS
from gradsnap.golden.manifest import CommandEntry
from gradsnap.judge.judge import judge
from gradsnap.judge.rules import Rule
from gradsnap.observe.run import Run, RunFacts, measured
from gradsnap.observe.snapshot.layout import RowLayout
from gradsnap.observe.snapshot.pieces import Snapshot
from gradsnap.reports.building import build_report

GRADIENTS = [f"grad/layer{index}.weight" for index in range(4)]
UPDATES = [key.replace("grad/", "update/") for key in GRADIENTS]


def causes(report):
    assert report.verdict == "fail", str(report)
    return [cause.cause for cause in report.diagnosis]


@pytest.fixture
def changed(tmp_path):
    """The report on results with no sketches, as a command's or a user's loop's are, after a change."""

    def report(change, keys=GRADIENTS, loss=True, command=False, shape=(64, 64)):
        torch.manual_seed(0)
        results = {key: torch.randn(shape) for key in keys} | ({"loss": torch.tensor(2.0)} if loss else {})
        reader, snapshot = handmade_golden(tmp_path, results, 1e-6), Snapshot()
        reader.manifest.reference["dtype"] = "fp32"
        reader.manifest.command = CommandEntry("train") if command else None
        for key, values in results.items():
            snapshot.add_whole(key, change(key, values))
        phase = measured(snapshot, reader, 1, OPTIMIZER_KINDS if keys is UPDATES else BACKWARD_KINDS)
        run = Run("golden", [phase], "cpu", "fp32", facts=RunFacts({"the data-parallel size": 2}))
        return build_report(judge(reader, [run], Rule()), lambda step: RowLayout(1), id="run")

    return report


@pytest.mark.parametrize("factor", [2, 0.5])
def test_a_factor_on_updates_is_the_learning_rates_and_no_average(changed, factor):
    report = changed(lambda key, values: values * factor, UPDATES, loss=False)
    assert causes(report) == ["optimizer"] and "warm-up" in str(report)
    assert "average" not in str(report) and "division" not in str(report)


def test_a_factor_on_gradients_names_its_rival_unless_the_loss_is_right(changed):
    right = changed(lambda key, values: values * (1 if key == "loss" else 2))
    assert causes(right) == ["scale"] and "a missing average" in str(right) and "same" not in str(right)
    assert "weight of that size on the loss" in str(changed(lambda key, values: values * 2, loss=False))
    assert causes(changed(lambda key, values: values * 2)) == ["scale"]


def test_a_small_factor_is_not_zero(changed):
    assert causes(changed(lambda key, values: values / 65536, loss=False)) == ["scale"]
    assert causes(changed(lambda key, values: values * 0, loss=False)) == ["zero"]


def test_nan_gradients_silence_the_loss(changed):
    report = changed(lambda key, values: values * (1.5 if key == "loss" else torch.nan))
    assert causes(report) == ["non_finite"]


@pytest.mark.parametrize("shape", [(512, 512), (4096,)])
@pytest.mark.parametrize("share", [0.06, 1.0])
def test_other_values_of_the_same_size_are_not_a_permutation(changed, share, shape):
    def mixed(key, values):
        return (1 - share**2) ** 0.5 * values + share * torch.randn_like(values)

    assert causes(changed(mixed, loss=False, shape=shape)) == ["unknown"]
    assert causes(changed(lambda key, values: values.flip(0), loss=False, shape=shape)) == ["permuted"]


@pytest.mark.parametrize("loss", [True, False])
def test_a_command_with_every_gradient_off_gets_the_rivals(changed, loss):
    report = changed(lambda key, values: values + 0.1 * torch.randn_like(values), loss=loss, command=True)
    assert causes(report) == ["unknown"] and report.first_module is None
    assert all(rival in str(report) for rival in ("forward pass", "rows or targets", "weighted wrongly"))
    assert "rescale_loss" not in str(report) and "Giving the logits" not in str(report)


def test_a_buffer_has_a_cause_beside_a_gradients(changed):
    keys = [*GRADIENTS, "new_buffer/norm.running_mean"]
    report = changed(lambda key, values: values * (0.9 if key in keys[-2:] else 1), keys)
    assert causes(report) == ["scale", "buffers"]


@pytest.mark.parametrize("name", ["token_weight_dropped", "convolution_crosses_documents"])
def test_a_loop_that_shows_no_sketches_is_not_given_a_guess(name, tmp_path):
    honest = fault_cases.weighted() if "weight" in name else fault_cases.packed_convolution()
    golden = gradsnap.record(tmp_path / "golden", case=honest, calibrate="fp32", device="cpu")

    def check(case):
        model = case.model()
        golden.load_weights(model)
        loss = case.loss(model, golden.batch())
        loss = loss[0] if isinstance(loss, tuple) else loss
        loss.backward()
        return golden.check(model, loss=loss)

    assert check(honest).passed
    report = check(getattr(fault_cases, name)())
    assert causes(report) == ["unknown"] and "lacks a term or a weight" in str(report)
    assert "mean of their means" not in str(report)


def test_an_error_in_every_token_is_not_blamed_on_some_positions():
    golden = gradsnap.load(LLAMA)
    model = golden.build_model()
    output = model(**golden.batch())
    output.loss.backward()
    noise = torch.randn(output.logits.shape, generator=torch.Generator().manual_seed(0))
    straddled = 0
    for size in torch.logspace(-6.5, -4.5, 25):
        report = golden.check(model, logits=output.logits + size * noise)
        if not report.passed:
            assert not {"positions", "sequences"} & set(causes(report)), str(report)
            usages = [usage for row in report.token_errors for usage in row if usage is not None]
            straddled += 0.8 < sum(usage > 1 for usage in usages) / len(usages) < 1
    assert straddled


def test_a_mean_of_rank_means_is_known_by_its_loss(tmp_path):
    model = write_config(tmp_path / "config", "llama", num_hidden_layers=1)
    golden = gradsnap.record(tmp_path / "golden", model=model, rows=6, calibrate="fp32", device="cpu")

    def check(weights):
        model = golden.build_model()
        loss = sum(weight * model(**golden.batch(rank, 2)).loss for rank, weight in enumerate(weights))
        loss.backward()
        return golden.check(model, loss=loss)

    assert causes(check([0.5, 0.5])) == ["normalisation"]
    assert causes(check([0.9, 0.3])) == ["unknown"]


BACKENDS = """
import torch

def _on(name, hook):
    def backend(model, context):
        model.get_submodule(name).register_forward_hook(hook)
        return model
    return backend

def _wrong_input_gradient(module, args, output):
    return output + 0.5 * (args[0] - args[0].detach()).sum(-1, keepdim=True)

def cut_residual(model, context):
    layer = model.model.layers[1]
    def forward(hidden, **options):
        hidden = hidden + layer.self_attn(hidden_states=layer.input_layernorm(hidden), **options)[0]
        return hidden.detach() + layer.mlp(layer.post_attention_layernorm(hidden))
    layer.forward = forward
    return model

activation = _on("model.layers.1.mlp.act_fn", lambda module, args, output: output.relu())
projection = _on("model.layers.2.self_attn.o_proj", lambda module, args, output: output * 1.01)
norm_backward = _on("model.layers.1.post_attention_layernorm", _wrong_input_gradient)
down_backward = _on("model.layers.0.mlp.down_proj", _wrong_input_gradient)
up_backward = _on("model.layers.3.mlp.up_proj", _wrong_input_gradient)
"""


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    work = tmp_path_factory.mktemp("work")
    (work / "bugs.py").write_text(BACKENDS)
    return fault_golden(work, "decoder", tuning=True, calibrate="fp32", rows=5)


@pytest.mark.parametrize(
    ("bug", "options", "cause", "module"),
    [
        ("activation", {"layout": "packed", "accumulate": 2}, "forward", "model.layers.1.mlp.act_fn"),
        ("activation", {"strategy": "tp:2"}, "forward", "model.layers.1.mlp"),  # its inside is sharded
        ("projection", {"strategy": "fsdp2:2"}, "forward", "model.layers.2.self_attn.o_proj"),
        ("norm_backward", {"checkpointing": True}, "backward", "model.layers.1.post_attention_layernorm"),
        ("down_backward", {}, "backward", "model.layers.0.mlp.down_proj"),
        ("up_backward", {}, "backward", "model.layers.3.mlp"),  # gate_proj takes the same input
        ("cut_residual", {}, "backward", "model.layers.1"),
    ],
)
def test_the_first_module_is_the_innermost_that_is_known(llama, bug, options, cause, module):
    (report,) = gradsnap.verify(llama, backend=f"{llama.parent}/bugs.py:{bug}", device="cpu", **options)
    assert (causes(report), report.first_module) == ([cause], module), str(report)


def test_a_golden_without_inner_sketches_gives_the_block():
    golden = ROOT / "tests/compat/frozen" / "format-1"
    (report,) = gradsnap.verify(golden, strategy=f"{FAULTS_FILE}:causality_lost", accumulate=19, device="cpu")
    assert (causes(report)[0], report.first_module) == ("forward", "model.layers.0"), str(report)
