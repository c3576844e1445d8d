"""`Mapping.infer`, `permute` and `ignore`, and PEFT's names."""

import copy

import pytest
import torch
from layouts_by_hand import fused_and_rotated, holder, megatron, relaid, rotated, torchtitan, transposed
from own_loop_scenarios import backward, failing, scramble
from support import LLAMA
from torch import nn

import gradsnap
from gradsnap import InputError, Mapping


@pytest.fixture(scope="module")
def golden():
    return gradsnap.load(LLAMA)


@pytest.fixture(scope="module")
def reference(golden):
    model = golden.build_model()
    backward(golden, model)
    return model


@pytest.mark.parametrize(
    ("convert", "rules", "phrase"),
    [
        (dict, 0, "gradsnap.Mapping()"),
        (megatron, 9, 'v_proj.weight"], groups=2)'),
        (torchtitan, 13, '.permute("layers.*.self_attn.k_proj.weight", heads=2)'),
        (transposed, 7, '.transpose("h.*.c_attn")'),
        (fused_and_rotated, 2, "order=[0, 8, 1, 9,"),
    ],
)
def test_the_printed_code_loads_and_checks(golden, reference, convert, rules, phrase):
    model = relaid(reference, convert)
    inferred = Mapping.infer(model, golden)
    assert not inferred.unresolved and phrase in str(inferred), str(inferred)
    assert str(inferred).count("\n    .") == rules, str(inferred)
    assert eval(str(inferred)) == inferred
    assert golden.check(model, mapping=inferred).passed
    loaded = scramble(copy.deepcopy(model))
    golden.load_weights(loaded, mapping=inferred)
    assert all(torch.equal(*pair) for pair in zip(loaded.parameters(), model.parameters(), strict=True))
    for dtype in (torch.bfloat16, torch.float16):
        assert Mapping.infer(copy.deepcopy(model).to(dtype), golden) == inferred


def test_a_converters_mistakes_are_named(golden, reference):
    model = relaid(reference, megatron)
    layers = model.decoder.layers
    with torch.no_grad():
        layers.get_parameter("1.qkv.weight")[70, 30] += 0.01
        layers.get_parameter("2.fc2.weight").normal_()
        layers.get_parameter("3.fc1.weight").copy_(layers.get_parameter("3.fc1.weight").roll(128, 0))
    inferred = Mapping.infer(model, golden)
    assert set(inferred.unresolved) == {
        "'decoder.layers.1.qkv.weight' matches nothing in the golden",
        "'decoder.layers.2.fc2.weight' matches nothing in the golden",
        "none of the golden's 'model.layers.2.mlp.down_proj.weight' was found",
        *(f"none of the golden's 'model.layers.1.self_attn.{name}_proj.weight' was found" for name in "qkv"),
    }
    assert "# 'decoder.layers.1.qkv.weight' matches nothing" in str(inferred)
    # The odd layer out gets a rule of its own.
    assert '"decoder.layers.3.fc1.weight", ["model.layers.3.mlp.up_proj.weight", "model' in str(inferred)


def test_one_shard_alone_is_found_and_said_to_be_a_part(golden, reference):
    inferred = Mapping.infer(relaid(reference, lambda tensors: megatron(tensors, 1, 2)), golden)
    assert '.shard("decoder.layers.*.fc2.weight", dim=1, rank=1, size=2)' in str(inferred)
    assert "only part of the golden's 'model.layers.0.mlp.up_proj.weight' was found" in inferred.unresolved


def test_vectors_and_equal_tensors(tmp_path):
    generator = torch.Generator().manual_seed(0)
    q, k, v, twin = (torch.randn(32, generator=generator) for _ in range(4))
    tensors = {"q": q, "k": k, "v": v, "a": twin, "b": twin, "one": torch.ones(32), "other": torch.ones(32)}
    loss = lambda model, batch: sum((batch["x"] * p).sin().mean() for p in model.parameters())  # noqa: E731
    case = gradsnap.Case(holder(tensors), {"x": torch.randn(4, 32, generator=generator)}, loss)
    golden = gradsnap.record(tmp_path / "golden", case=case, device="cpu", calibrate="fp32")
    own = {"query": rotated(q, 2), "kv": torch.cat([k, v]), "a": twin, "c": twin, "one": torch.ones(32)}
    inferred = Mapping.infer(holder(own | {"scale": torch.ones(32), "zero": torch.zeros(40)}), golden)
    assert inferred == Mapping().rename("query", "q").fuse("kv", ["k", "v"]).permute("query", heads=2)
    assert inferred.unresolved[:3] == [
        "'c' is ambiguous: it could be a, b",
        "'scale' is ambiguous: it could be one, other",
        "'zero' holds only 0.0, which says nothing",
    ]


def test_a_wrong_permutation_fails_where_it_is_wrong(golden, reference):
    model, queries = relaid(reference, torchtitan), "layers.*.self_attn.q_proj.weight"
    renamed = lambda: Mapping().rename("*", "model.*").permute("*.k_proj.weight", heads=2)  # noqa: E731
    order = rotated(torch.arange(64), 4)
    assert golden.check(model, mapping=renamed().permute(queries, order=order)).passed
    wrong = failing(golden.check(model, mapping=renamed().permute(queries, heads=2)))
    assert len(wrong) == 8 and all("q_proj" in name for name in wrong)
    for bad in ({"heads": 5}, {"order": [1, 0]}, {"order": [0, 0]}, {}, {"heads": 4, "order": order}):
        with pytest.raises(InputError, match="q_proj"):
            golden.check(model, mapping=renamed().permute(queries, **bad))


def test_only_a_frozen_extra_can_be_ignored(golden, reference):
    model, mapping = relaid(reference, dict), Mapping().ignore("teacher.*")
    model.teacher = nn.Linear(3, 3)
    with pytest.raises(InputError, match=r"ignores 'teacher.weight', which trains"):
        golden.check(model, mapping=mapping)
    before = model.teacher.requires_grad_(False).weight.clone()
    with pytest.raises(InputError, match=r"use Mapping.ignore"):
        golden.check(model)
    golden.load_weights(model, mapping=mapping)
    assert golden.check(model, mapping=mapping).passed and torch.equal(model.teacher.weight, before)
    model.model.norm.requires_grad_(False)
    assert "grad/model.norm.weight" in failing(golden.check(model, mapping=mapping.ignore("*.norm.weight")))


def test_pefts_names_need_no_mapping(tmp_path):
    import peft

    def network():
        return nn.Sequential(nn.Linear(16, 24), nn.Tanh(), nn.Linear(24, 16))

    def config():
        return peft.LoraConfig(r=4, target_modules=["0", "2"], init_lora_weights=False)

    def check(model, **options):
        golden.load_weights(model, **options)
        case.loss(model, golden.batch()).backward()
        return golden.check(model, **options)

    torch.manual_seed(0)
    loss = lambda model, batch: model(batch["x"]).square().mean()  # noqa: E731
    case = gradsnap.Case(peft.get_peft_model(network(), config()), {"x": torch.randn(8, 16)}, loss)
    golden = gradsnap.record(tmp_path / "golden", case=case, device="cpu", calibrate="fp32")
    assert check(peft.inject_adapter_in_model(config(), network())).passed
    assert check(peft.get_peft_model(network(), config(), adapter_name="policy")).passed

    model = peft.get_peft_model(network(), config(), adapter_name="ref")
    model.add_adapter("policy", config())
    model.set_adapter("policy")
    with pytest.raises(InputError, match=r"lora_A.ref.weight' is not in the golden.*Mapping.ignore"):
        check(model)
    assert check(model, mapping=Mapping().ignore("*.ref.weight")).passed
    for name, parameter in model.named_parameters():
        parameter.data = model.get_parameter(name.replace(".ref.", ".policy.")).data.clone()
    inferred = Mapping.infer(model, golden)
    assert str(inferred).count(".ignore(") == 2 and golden.check(model, mapping=inferred).passed
