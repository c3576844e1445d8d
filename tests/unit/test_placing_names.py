"""Which names a command's modules get, and which mapping is found for ranks that are built here one by one."""

import copy

import pytest
import torch
from torch import nn

import gradsnap
from gradsnap.frameworks.walking import named_storages
from gradsnap.golden.parsing import read_manifest
from gradsnap.golden.reader import Reader
from gradsnap.observe.snapshot.mapping import Mapping, renames, source_names
from gradsnap.observe.snapshot.parameters import Parameters
from gradsnap.sources.command.discovery import find_trained
from gradsnap.sources.command.placing.placement import place
from gradsnap.sources.command.placing.rules import draft


def holder(**modules):
    module = nn.Module()
    for name, child in modules.items():
        module.add_module(name, child)
    return module


def whole():
    torch.manual_seed(0)
    layers = [
        holder(router=nn.Linear(8, 4), experts=nn.ModuleList(nn.Linear(8, 8) for _ in range(4))) for _ in "ab"
    ]
    return holder(
        body=holder(embedding=nn.Embedding(11, 8), layers=nn.ModuleList(layers)), head=nn.Linear(8, 11)
    )


def loss(model, batch):
    return sum(parameter.sin().sum() for parameter in model.parameters()) * batch["x"].mean()


@pytest.fixture(scope="module")
def reader(tmp_path_factory):
    folder = tmp_path_factory.mktemp("golden")
    gradsnap.record(
        folder, case=gradsnap.Case(whole(), {"x": torch.ones(2, 1)}, loss), calibrate="fp32", device="cpu"
    )
    return Reader(folder, read_manifest(folder))


def found(model, golden, mapping=None, surveys=False):
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return find_trained(trained, model, golden, mapping, surveys)


def names(model, golden=None):
    return {names[0] for names, _ in named_storages(found(model, golden).own) if "outside." not in names[0]}


def test_a_wrapper_or_a_frozen_copy_changes_no_name(reader):
    expected, average = set(reader.manifest.parameters), whole().requires_grad_(False)
    assert names(holder(module=holder(net=whole(), average=average))) == expected
    critic = nn.Linear(3, 3).requires_grad_(False)
    assert names(holder(net=whole(), critic=critic), reader.manifest) == expected


def test_a_prefix_that_only_the_golden_has_is_added(reader):
    expected = {name for name in reader.manifest.parameters if name.startswith("body.")}
    assert names(copy.deepcopy(whole().body), reader.manifest) == expected


def experts_from_0(rank):
    model = whole()
    for layer in model.body.layers:
        layer.experts = layer.experts[2 * rank : 2 * rank + 2]
    return model


def sequential_stages(rank):
    model = whole()
    return nn.Sequential(*[model.body.embedding, *model.body.layers, model.head][2 * rank : 2 * rank + 2])


def uneven_vocabulary(rank):
    model = whole()
    for module, name in [(model.body.embedding, "weight"), (model.head, "weight"), (model.head, "bias")]:
        setattr(module, name, nn.Parameter(getattr(module, name).detach().chunk(2)[1 - rank]))
    return model


def stages_of_experts(rank):
    model = experts_from_0(rank % 2)
    del model.body.layers[1 - rank // 2]
    delattr(*((model.body, "embedding") if rank // 2 else (model, "head")))
    return model


@pytest.mark.parametrize(
    ("build", "world"),
    [(experts_from_0, 2), (sequential_stages, 2), (uneven_vocabulary, 2), (stages_of_experts, 4)],
)
def test_the_printed_draft_puts_every_value_in_its_place(reader, monkeypatch, build, world):
    models = [build(rank) for rank in range(world)]
    placement = place([found(model, reader.manifest, surveys=True).inventory for model in models], reader)
    assert bool(placement.guessed) == (build is sequential_stages)
    held = set()
    for rank, model in enumerate(models):
        monkeypatch.setattr(torch.distributed, "get_rank", lambda rank=rank: rank)
        exec(draft(placement.rules, []), pasted := {})
        own = found(model, reader.manifest, pasted["mapping"]).own
        parameters = Parameters(own, reader.manifest, pasted["mapping"])
        for bound in parameters.bound:
            for name, piece in parameters.place(bound, bound.storage.weight())[0].pieces:
                assert torch.equal(piece.values, reader.tensor(f"weight/{name}")[piece.box]), name
                held.add(name)
    assert held == set(reader.manifest.parameters)


def test_renames_go_by_module_and_keep_the_exceptions():
    wanted = {"a.0.w": "a.2.w", "a.0.b.w": "a.2.b.w", "a.0.c.w": "a.0.c.w", "a.1.weight0": "a.3.weight2"}
    mapping = Mapping()
    for rule in renames(wanted):
        mapping.rename(*rule)
    assert {name: source_names(mapping, name)[0] for name in wanted} == wanted
    assert source_names(mapping, "a.0.running_mean") == ("a.2.running_mean",)
