"""Recording and verifying with one block's weights in memory at a time."""

import weakref

import numpy as np
import pytest
import torch
import transformers
from architectures import write_config
from support import ROOT, SIZES, snap
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import gradsnap
from gradsnap.golden.parsing import read_manifest
from gradsnap.golden.reader import Reader
from gradsnap.sources.builtin import fitting
from gradsnap.sources.builtin.recording.inputs import write_inputs
from gradsnap.sources.builtin.recording.recorder import record_into
from gradsnap.sources.builtin.recording.request import Request

BATCH = {"rows": 3, "max_length": 9, "device": "cpu"}
FAULTS = ROOT / "tests/block_faults.py"
UP = "grad/model.layers.1.mlp.up_proj.weight"


def record(folder, model=None, **options):
    """In this process, where memory can be watched."""
    folder.mkdir()
    options = (
        {"calibrate": "fp32", "sketch": True} | (BATCH | {"model": str(model)} if model else {}) | options
    )
    record_into(Request(**options), folder, "cpu", lambda line: None)
    return folder


def reader_of(folder):
    return Reader(folder, read_manifest(folder))


def assert_agree(whole, blocks):
    one, other = reader_of(whole), reader_of(blocks)
    assert other.manifest.reference["block_by_block"] and "block_by_block" not in one.manifest.reference
    assert list(one.manifest.tensors) == list(other.manifest.tensors)
    assert one.manifest.parameters == other.manifest.parameters and one.manifest.task == other.manifest.task
    for key, entry in one.manifest.tensors.items():
        if not key.startswith("noise"):
            torch.testing.assert_close(
                other.stored(key), one.stored(key), rtol=1e-6, atol=1e-9, equal_nan=True
            )
            np.testing.assert_allclose(
                other.manifest.tensors[key].rolled or [], entry.rolled or [], rtol=0.02
            )
    for name, noise in one.manifest.noise.items():
        assert other.manifest.noise[name].typical == pytest.approx(noise.typical, rel=0.3)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_config(tmp_path_factory.mktemp("blocks") / "model", "llama", **SIZES)


@pytest.fixture(scope="module")
def golden(model):
    return record(model.with_name("golden"), model, calibrate="bf16,fp16,fp8", block_by_block=True)


def test_goldens_recorded_whole_and_block_by_block_agree(model, golden, tmp_path):
    assert read_manifest(golden).parameters["model.embed_tokens.weight"].aliases == ["lm_head.weight"]
    assert_agree(record(tmp_path / "whole", model, calibrate="bf16,fp16,fp8"), golden)


@pytest.mark.parametrize(
    ("architecture", "changes", "options"),
    [
        ("qwen3_moe", {"output_router_logits": True, "hidden_size": 96}, {"split": 2}),
        ("bert", SIZES, {"sketch": False, "split": 2}),
    ],
)
def test_so_do_experts_micro_batches_and_full_goldens(tmp_path, architecture, changes, options):
    model = write_config(tmp_path / "model", architecture, **changes)
    blocks = record(tmp_path / "blocks", model, block_by_block=True, **options)
    assert_agree(record(tmp_path / "whole", model, **options), blocks)
    assert bool(read_manifest(blocks).task.auxiliary_weight) == (architecture == "qwen3_moe")


def test_honest_runs_pass(golden):
    reports = gradsnap.verify(golden, dtype="fp32,bf16,fp16-mixed", accumulate=2, block_by_block=True)
    reports += gradsnap.verify(golden, backend="eager", layout="packed", block_by_block=True)
    assert all("It ran block by block." in report.notes for report in reports)
    assert "--block-by-block" in reports[0].rerun
    reports += gradsnap.verify(golden, dtype="fp32,bf16-mixed")
    reports.raise_for_failure()
    assert len({report.sketched for report in reports}) == 1


def test_planted_bugs_are_caught_and_those_that_would_be_lost_are_refused(golden):
    caught = ["gradient_scaled", "rows_swapped", "gradient_lost", "other_activation"]
    refused = {
        "weight_edited": "reads, changes or replaces a block's weights",
        "weight_replaced": "reads, changes or replaces a block's weights",
        "edited_after_the_step": "acts before or after the step",
        "zeroed_before_the_forward_pass": "changed while they were not loaded",
        "reference_kept": "is used outside its block's forward pass",
    }
    backends = [f"{FAULTS}:{name}" for name in (*caught, *refused)]
    reports = gradsnap.verify(golden, backend=backends, block_by_block=True)
    assert [report.verdict for report in reports] == ["fail"] * 4 + ["error"] * 5, reports
    for report in reports[:3]:
        assert [tensor.name for tensor in report.tensors if tensor.status == "fail"] == [UP]
    assert "layers.1.mlp" in reports[3].first_module
    assert all(reason in str(report) for report, reason in zip(reports[4:], refused.values(), strict=True))


def test_what_cannot_run_so_is_refused(model, golden, tmp_path):
    result = snap("record", "--model", model, "--out", tmp_path / "out", "--steps", 1, "--block-by-block")
    assert result.code == 3 and "no optimizer steps" in result.output, result.output
    for flags, reason in [
        (["--strategy", "ddp"], "on one rank, with no strategy"),
        (["--checkpointing"], "already run twice"),
        (["--save", tmp_path / "saved"], "Drop --save"),
    ]:
        result = snap("verify", golden, "--block-by-block", *flags)
        assert result.code == 3 and reason in " ".join(result.output.split()), result.output


class PeakBytes(TorchDispatchMode):
    """The most that the tensors made under it held at once. Memory that was never written does not count."""

    def __init__(self):
        super().__init__()
        self.live, self.now, self.peak = set(), 0, 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        for tensor in tree_leaves([] if func.is_view or "empty" in str(func) else result):
            if isinstance(tensor, torch.Tensor) and not tensor.is_meta:
                self.note(tensor.untyped_storage())
        return result

    def note(self, storage):
        if id(storage) not in self.live:
            self.live.add(id(storage))
            self.now += storage.nbytes()
            self.peak = max(self.peak, self.now)
            weakref.finalize(storage, self.free, id(storage), storage.nbytes())

    def free(self, number, size):
        self.live.remove(number)
        self.now -= size


DEEP = {"hidden_size": 160, "intermediate_size": 256, "num_hidden_layers": 8}


@pytest.mark.parametrize("weights", ["seeded", "linked", "from a golden"])
def test_the_whole_model_is_never_built_on_the_host(tmp_path, weights):
    model = write_config(tmp_path / "model", "llama", **DEEP)
    options = {"model": str(model), "sketch": True, **BATCH}
    if weights == "linked":
        config = transformers.AutoConfig.from_pretrained(model)
        real = transformers.AutoModelForCausalLM.from_config(config).to(torch.bfloat16)
        real.save_pretrained(model)
        options["link_weights"] = True
    elif weights == "from a golden":
        options = {"from_golden": str(record(tmp_path / "old", model, dtype="fp32")), "sketch": True}
    with PeakBytes() as memory:
        manifest = write_inputs(Request(**options), tmp_path)
    assert memory.peak < 0.5 * 4 * manifest.parameter_count()
    if weights == "linked":
        for name, parameter in real.named_parameters():
            assert torch.equal(Reader(tmp_path, manifest).tensor(f"weight/{name}"), parameter.float())


def test_it_is_chosen_for_a_model_that_does_not_fit_and_holds_one_block_at_a_time(tmp_path, monkeypatch):
    from gradsnap.sources.builtin.blockwise import BlockByBlock

    memory, fetch, take = PeakBytes(), BlockByBlock._fetch, BlockByBlock._take

    def watched_fetch(self, *arguments):
        values = fetch(self, *arguments)
        memory.note(values.untyped_storage())
        return values

    def watched_take(self, bound, parameter):
        if parameter.grad.numel() > 2**13:  # smaller ones are kept whole
            memory.note(parameter.grad.untyped_storage())
        take(self, bound, parameter)

    monkeypatch.setattr(BlockByBlock, "_fetch", watched_fetch)
    monkeypatch.setattr(BlockByBlock, "_take", watched_take)
    monkeypatch.setattr(fitting, "total_memory", lambda device: 6 * 2**20)
    model = write_config(tmp_path / "model", "llama", **DEEP)
    manifest = read_manifest(record(tmp_path / "golden", model, dtype="fp32"))
    assert manifest.reference["block_by_block"]
    assert 0 < memory.peak < 2.2 * 4 * manifest.parameter_count() / 8
    with pytest.raises(gradsnap.CouldNotRun, match=r"and this device has .* no optimizer steps"):
        record(tmp_path / "steps", model, steps=1)


def test_seeds_follow_the_models_own_initialisation(tmp_path):
    changes = {"n_embd": 128, "n_layer": 2, "initializer_range": 0.04}
    manifest = write_inputs(
        Request(str(write_config(tmp_path / "gpt2", "gpt2", **changes)), sketch=True, **BATCH), tmp_path
    )
    for name, deviation in {"c_fc": 0.04, "c_proj": 0.02}.items():  # scaled by the depth
        values = Reader(tmp_path, manifest).tensor(f"weight/transformer.h.1.mlp.{name}.weight")
        assert float(values.std()) == pytest.approx(deviation, rel=0.03)
