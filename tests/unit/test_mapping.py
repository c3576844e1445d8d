"""Mappings against tensors laid out by hand, since loading and reading could share one mistake."""

import pytest
import torch
from torch import nn

import gradsnap
from gradsnap import InputError, Mapping

SHAPES = {"q": (24, 16), "k": (12, 16), "v": (12, 16), "head": (21, 16), "square": (16, 16), "bias": (16,)}
QKV = ["layers.*.q", "layers.*.k", "layers.*.v"]


def holder(tensors):
    layer = nn.ParameterDict({name: nn.Parameter(values.clone()) for name, values in tensors.items()})
    return nn.ModuleDict({"layers": nn.ModuleList([layer])})


def loss(model, batch):
    weights = model.layers[0]
    x = torch.tanh(batch["x"] @ weights["square"] + weights["bias"])
    return sum((x @ weights[name].T).sin().mean() for name in ("q", "k", "v", "head"))


@pytest.fixture(scope="module")
def golden(tmp_path_factory):
    generator = torch.Generator().manual_seed(0)
    model = holder({name: 0.3 * torch.randn(shape, generator=generator) for name, shape in SHAPES.items()})
    case = gradsnap.Case(model, {"x": torch.randn(8, 16, generator=generator)}, loss)
    folder = tmp_path_factory.mktemp("mapping") / "golden"
    return gradsnap.record(folder, case=case, device="cpu", calibrate="fp32")


def relaid(golden, lay_out):
    """A model that holds the right weights and gradients, in another layout."""
    reference = golden.build_model()
    loss(reference, golden.batch()).backward()
    tensors = reference.layers[0]
    model = holder(lay_out({name: tensor.detach() for name, tensor in tensors.items()}))
    for name, gradient in lay_out({name: tensor.grad for name, tensor in tensors.items()}).items():
        model.layers[0][name].grad = gradient.clone()
    return model


def without(tensors, *names):
    return {name: values for name, values in tensors.items() if name not in names}


def concatenated(t):
    return without(t, *"qkv") | {"qkv": torch.cat([t["q"], t["k"], t["v"]])}


def interleaved(t):
    parts = [t[name].chunk(3)[group] for group in range(3) for name in "qkv"]
    return without(t, *"qkv") | {"qkv": torch.cat(parts)}


def padded(t, name="head"):
    return t | {name: nn.functional.pad(t[name], (0, 0, 0, 11))}


def everything(t):
    t = padded(interleaved(t), "qkv")
    return t | {"qkv": t["qkv"].T.contiguous()}


LAYOUTS = {
    "rename": (lambda t: without(t, "q") | {"query": t["q"]}, Mapping().rename("*.query", "*.q")),
    "concatenated": (concatenated, Mapping().fuse("layers.*.qkv", QKV)),
    "interleaved": (interleaved, Mapping().fuse("layers.*.qkv", QKV, groups=3)),
    "columns": (
        lambda t: without(t, *"kv") | {"kv": torch.cat([t["k"], t["v"]], 1)},
        Mapping().fuse("layers.*.kv", QKV[1:], dim=-1),
    ),
    "transpose": (
        lambda t: t | {name: t[name].T.contiguous() for name in ("head", "square")},
        Mapping().transpose("*.head").transpose("*.square"),
    ),
    "pad": (padded, Mapping().pad("*.head")),
    "everything": (everything, Mapping().fuse("layers.*.qkv", QKV, groups=3).pad("*.qkv").transpose("*.qkv")),
}


def failing(report):
    assert report.verdict == "fail"
    return {tensor.name: tensor.worst.name for tensor in report.tensors if tensor.status == "fail"}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_both_directions(golden, layout):
    lay_out, mapping = LAYOUTS[layout]
    model = relaid(golden, lay_out)
    golden.check(model, mapping=mapping).raise_for_failure()
    empty = holder({name: torch.full_like(values, 7) for name, values in model.layers[0].items()})
    golden.load_weights(empty, mapping=mapping)
    torch.testing.assert_close(empty.state_dict(), model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("rank", range(4))
def test_each_plain_shard_loads_its_chunk(golden, rank):
    def lay_out(t):
        t = padded(interleaved(t))
        cut = {"qkv": t["qkv"], "head": t["head"], "square": t["square"].T}
        return t | {name: values.chunk(4)[rank].contiguous() for name, values in cut.items()}

    mapping = Mapping().fuse("layers.*.qkv", QKV, groups=3).pad("*.head").transpose("*.square")
    for name in ("qkv", "head", "square"):
        mapping.shard(f"*.{name}", dim=0, rank=rank, size=4)
    model = relaid(golden, lay_out)
    empty = holder({name: torch.full_like(values, 7) for name, values in model.layers[0].items()})
    golden.load_weights(empty, mapping=mapping)
    torch.testing.assert_close(empty.state_dict(), model.state_dict(), rtol=0, atol=0)
    # One shard is not the tensor.
    assert failing(golden.check(model, mapping=mapping))["grad/layers.0.square"] == "missing"


def test_an_error_in_a_fused_tensor_names_its_part(golden):
    model = relaid(golden, interleaved)
    model.layers[0]["qkv"].grad[16 + 8] *= 1.01  # the second group's first key row
    assert set(failing(golden.check(model, mapping=LAYOUTS["interleaved"][1]))) == {"grad/layers.0.k"}


def test_the_wrong_layout_fails(golden):
    assert "weight/layers.0.q" in failing(
        golden.check(relaid(golden, interleaved), mapping=LAYOUTS["concatenated"][1])
    )
    report = golden.check(relaid(golden, LAYOUTS["transpose"][0]))
    assert failing(report)["grad/layers.0.head"] == "shape" and "grad/layers.0.square" in failing(report)


@pytest.mark.parametrize("value", [1e-20, float("nan")])
def test_padding_must_have_no_gradient(golden, value):
    model = relaid(golden, padded)
    model.layers[0]["head"].grad[-1, 0] = value
    assert failing(golden.check(model, mapping=Mapping().pad("*.head"))) == {"grad/layers.0.head": "padding"}


def test_padding_is_filled(golden):
    model = relaid(golden, padded)
    golden.load_weights(model, mapping=Mapping().pad("*.head", fill=-2.0))
    assert (model.layers[0]["head"][21:] == -2).all() and (model.layers[0]["head"][:21] != -2).all()


def test_absent_is_declared_and_reported(golden):
    model, mapping = relaid(golden, lambda t: without(t, "bias")), Mapping().absent("*.bias")
    assert failing(golden.check(model))["grad/layers.0.bias"] == "missing"
    report = golden.check(model, mapping=mapping)
    assert report.passed and {t.name: t.status for t in report.tensors}["grad/layers.0.bias"] == "not_given"
    assert not golden.check(model, mapping=mapping, strict=True).passed
    assert golden.check(nn.Identity(), mapping=Mapping().absent("*")).verdict == "error"


def test_absent_does_not_excuse_a_parameter_that_is_there(golden):
    model = relaid(golden, lambda t: t)
    model.layers[0]["bias"].grad *= 2
    assert set(failing(golden.check(model, mapping=Mapping().absent("*.bias")))) == {"grad/layers.0.bias"}


@pytest.mark.parametrize(
    ("lay_out", "mapping", "message"),
    [
        (lambda t: without(t, "square") | {"sqaure": t["square"]}, None, "Did you mean 'layers.0.square'"),
        (lambda t: t, Mapping().rename("*.head", "*.haed"), "mapped to 'layers.0.haed'.*'layers.0.head'"),
        (concatenated, Mapping().fuse("layers.*.qkv", QKV, groups=5), "in 5 groups"),
        (padded, Mapping().pad("*.head", dim=2), "names dimension 2"),
        (padded, None, r"has shape \[32, 16\], and the golden's is \[21, 16\]"),
    ],
)
def test_a_bad_mapping_is_refused_before_anything_is_loaded(golden, lay_out, mapping, message):
    model = holder(lay_out({name: torch.zeros(shape) for name, shape in SHAPES.items()}))
    with pytest.raises(InputError, match=message):
        golden.load_weights(model, mapping=mapping)
    assert not any(parameter.any() for parameter in model.parameters())


def test_rules_that_cannot_hold_are_refused():
    with pytest.raises(InputError, match="give a list"):
        Mapping().fuse("qkv", "q")
    with pytest.raises(InputError, match="more stars"):
        Mapping().rename("query", "*.q")
    with pytest.raises(InputError, match="shard 2 of 2"):
        Mapping().shard("q", dim=0, rank=2, size=2)
