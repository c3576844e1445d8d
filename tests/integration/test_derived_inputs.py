"""Inputs that a golden does not store: seeded ones, and weights that are linked to a checkpoint."""

import math
import shutil

import pytest
import torch
import transformers
from architectures import CONFIGS
from safetensors.torch import load_file, save_file
from support import LLAMA, snap

import gradsnap
from gradsnap.golden import writer
from gradsnap.golden.manifest import Manifest, TaskEntry, dump_manifest
from gradsnap.golden.parsing import read_manifest
from gradsnap.golden.reader import Reader
from gradsnap.sources.builtin.recording.request import Request
from gradsnap.sources.builtin.recording.storing import InputStore

SMALL = {"rows": 3, "max_length": 9, "calibrate": "fp32"}


def test_only_noise_and_constants_become_seeds_and_any_slice_is_drawn_alone(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "CHUNK_BYTES", 2**12)
    noise = torch.randn(300, 100, generator=torch.Generator().manual_seed(0))
    drawn = {"normal": 0.02 * noise, "shifted": 1 + 0.1 * noise, "ones": torch.ones(300, 100)}
    kept = {
        "small": noise[:80],
        "identity": torch.eye(100) + 1e-3,
        "sines": torch.arange(300.0).outer(torch.logspace(0, -4, 100)).sin(),
        "padded": noise * (torch.arange(100) < 95),
    }
    images = noise.view(5, 3, 40, 50) + torch.arange(15.0).view(5, 3, 1, 1)
    manifest = Manifest(TaskEntry("causal_lm", [1], str(tmp_path)), sketched=True)
    out = writer.Writer(tmp_path, manifest)
    store = InputStore(Request(str(tmp_path), device="cpu"), out)
    for name, values in (drawn | kept).items():
        store.add_weight(name, values)
    store.add_batch("batch/images", images)
    out.flush()
    reader = Reader(tmp_path, manifest)
    assert [key.partition("/")[2] for key, entry in manifest.tensors.items() if entry.seeded] == [
        *drawn,
        "images",
    ]
    assert all(torch.equal(reader.tensor(f"weight/{name}"), values) for name, values in kept.items())
    for name, values in drawn.items():
        found = reader.tensor(f"weight/{name}")
        assert abs(found.mean() - values.mean()) <= 0.05 * values.std()
        assert math.isclose(found.std(), values.std(), rel_tol=0.05)
    assert (reader.tensor("batch/images") - images).mean((2, 3)).abs().max() < 0.15
    for key, rows in (("weight/normal", (133, 150)), ("batch/images", (3, 4))):
        ((window, part),) = reader.stream(reader.windows(key, [rows]), torch.device("cpu"))
        assert len(part) <= 20 and torch.equal(part, reader.tensor(key)[window.start : window.stop])
    manifest.tensors["weight/normal"].seeded.seed = "another"
    with pytest.raises(gradsnap.InputError, match="fails its checksum"):
        Reader(tmp_path, manifest).tensor("weight/normal")


def checkpoint(folder, architecture, **changes):
    config = transformers.AutoConfig.for_model(architecture, **CONFIGS[architecture] | changes)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder, max_shard_size="50KB")
    return folder


def test_a_local_checkpoint_is_read_in_place(tmp_path):
    model, golden = checkpoint(tmp_path / "model", "llama", num_hidden_layers=1), tmp_path / "golden"
    gradsnap.record(golden, model=model, link_weights=True, sketch=True, **SMALL)
    assert (
        not list(golden.glob("weights-*"))
        and "with the weights linked" in snap("show", golden, "--check").output
    )
    gradsnap.verify(golden, strategy="fsdp2:2").raise_for_failure()
    assert "nothing moved" in snap("update", golden).output
    entries = [entry for key, entry in read_manifest(golden).tensors.items() if key.startswith("weight/")]
    assert all(entry.link for entry in entries) and len({entry.link.file for entry in entries}) > 1

    link, build = entries[0].link, lambda: gradsnap.load(golden).build_model()
    tensors = {name: values.clone() for name, values in load_file(model / link.file).items()}
    tensors[link.name][-1, -1] += 1
    save_file(tensors, model / link.file)
    with pytest.raises(gradsnap.InputError, match=r"is not the golden's.*Restore that checkpoint"):
        build()
    shutil.rmtree(model)
    with pytest.raises(gradsnap.InputError, match="Put the checkpoint back"):
        build()
    manifest = read_manifest(golden)
    manifest.tensors[manifest.keys("weight")[0]].link.file = "../other.safetensors"
    (golden / "manifest.json").write_text(dump_manifest(manifest))
    snap("show", golden).refused("../other.safetensors")


def test_weights_that_transformers_joins_are_rebuilt(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    model, golden = checkpoint(tmp_path / "model", "mixtral", num_hidden_layers=1), tmp_path / "golden"
    opened = gradsnap.record(golden, model=model, link_weights=True, sketch=True, **SMALL)
    tensors = read_manifest(golden).tensors
    assert {key.split(".")[-2] for key in tensors if key.startswith("weight/") and not tensors[key].link} == {
        "experts"
    }
    built = opened.build_model()
    built(**opened.batch()).loss.backward()
    assert opened.check(built).passed and not list(golden.glob("weights-*"))


def test_weights_linked_as_the_release_did_are_still_rebuilt(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    stored = gradsnap.load(LLAMA).build_model()
    stored.save_pretrained(tmp_path / "model")
    golden = shutil.copytree(LLAMA, tmp_path / "golden", ignore=shutil.ignore_patterns("weights-*"))
    manifest = read_manifest(golden)
    manifest.task.model = str(tmp_path / "model")
    manifest.files[manifest.tensors[manifest.keys("weight")[0]].file].linked = True
    (golden / "manifest.json").write_text(dump_manifest(manifest))
    assert all(map(torch.equal, gradsnap.load(golden).build_model().parameters(), stored.parameters()))
