"""snap record, held against plain PyTorch."""

import json

import pytest
import torch
import transformers
from architectures import write_config
from safetensors.torch import load_file, save_file
from support import ESM, LLAMA, ROOT, snap

import gradsnap

QUICK = ("--device", "cpu", "--calibrate", "fp32")
ESM2 = "facebook/esm2_t6_8M_UR50D"


def manifest(golden):
    return json.loads((golden / "manifest.json").read_text())


def tensors(golden):
    """With safetensors alone, as any other tool would read them."""
    return {key: values for path in golden.glob("*.safetensors") for key, values in load_file(path).items()}


def plain_model(golden):
    task, stored = manifest(golden)["task"], tensors(golden)
    auto = (
        transformers.AutoModelForMaskedLM
        if task["kind"] == "masked_lm"
        else transformers.AutoModelForCausalLM
    )
    model = auto.from_config(transformers.AutoConfig.for_model(**task["config"]), attn_implementation="eager")
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter.copy_(stored[f"weight/{name}"])
    return model.train(), stored


def relative_error(ours, theirs):
    return ((ours - theirs).norm() / theirs.norm()).item()


def record(*arguments):
    result = snap("record", *arguments, *QUICK)
    assert result.code == 0, result.output
    return result


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    return write_config(tmp_path_factory.mktemp("model"), "llama", num_hidden_layers=2, attention_dropout=0.3)


@pytest.fixture(scope="module")
def golden(config, tmp_path_factory):
    out = tmp_path_factory.mktemp("golden")
    record("--model", config, "--out", out)
    return out


@pytest.mark.parametrize("committed", [LLAMA, ESM, None], ids=["llama", "esm", "fresh"])
def test_the_recorder_agrees_with_a_plain_step(committed, golden):
    model, stored = plain_model(committed or golden)
    output = model(**{name: stored[f"batch/{name}"] for name in ("input_ids", "attention_mask", "labels")})
    output.loss.backward()
    assert relative_error(stored["loss"], output.loss) < 1e-6
    assert relative_error(stored["logits"], output.logits[stored["batch/attention_mask"].bool()]) < 1e-5
    gradients = {f"grad/{name}": p.grad for name, p in model.named_parameters() if p.grad is not None}
    assert gradients.keys() == {key for key in stored if key.startswith("grad/")}
    assert max(relative_error(stored[key], gradient) for key, gradient in gradients.items()) < 2e-5


@pytest.mark.parametrize("name", ["adamw", "sgd"])
def test_recorded_steps_agree_with_a_plain_loop(name, config, tmp_path):
    record(
        "--model", config, "--out", tmp_path, "--steps", 3, "--optimizer", name, "--lr", 0.01, "--clip", 0.5
    )
    model, stored = plain_model(tmp_path)
    groups = [{"params": [p], "weight_decay": 0.1 * (p.ndim > 1)} for p in model.parameters()]
    adam = name == "adamw"
    optimizer = (
        torch.optim.AdamW(groups, 0.01, (0.9, 0.95), 1e-4) if adam else torch.optim.SGD(groups, 0.01, 0.9)
    )
    for prefix in ("", "step2/", "step3/"):
        optimizer.zero_grad()
        model(
            **{k: stored[f"{prefix}batch/{k}"] for k in ("input_ids", "attention_mask", "labels")}
        ).loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        before = {name: parameter.detach().clone() for name, parameter in model.named_parameters()}
        optimizer.step()
        assert norm > 0.5 and relative_error(stored[f"{prefix}grad_norm"], norm) < 1e-5
        for name, parameter in model.named_parameters():
            assert relative_error(stored[f"{prefix}update/{name}"], parameter - before[name]) < 5e-3
    assert not torch.equal(stored["batch/input_ids"], stored["step2/batch/input_ids"])


def test_ties_and_idle_parameters_are_explicit():
    parameters = manifest(ESM)["parameters"]
    assert parameters["esm.embeddings.word_embeddings.weight"]["aliases"] == ["lm_head.decoder.weight"]
    assert parameters["esm.contact_head.regression.weight"]["gradient"] == "none"


@pytest.mark.parametrize("committed", [LLAMA, ESM])
def test_the_built_in_batch_is_uneven(committed):
    stored = tensors(committed)
    lengths, targets = stored["batch/attention_mask"].sum(1), (stored["batch/labels"] != -100).sum(1)
    assert len(set(lengths.tolist())) >= 16 and len(set(targets.tolist())) > 4 and (lengths % 2).any()
    assert lengths.max() == stored["batch/input_ids"].shape[1]
    assert sum(path.stat().st_size for path in committed.iterdir()) < 2.1e6


def test_recording_twice_gives_the_same_bytes(config, golden, tmp_path):
    record("--model", config, "--out", tmp_path / "again")
    record("--from", golden, "--out", tmp_path / "from")
    for other in ("again", "from"):
        shards = {path.name: path.read_bytes() for path in (tmp_path / other).glob("*.safetensors")}
        assert shards == {path.name: path.read_bytes() for path in golden.glob("*.safetensors")}


def test_only_force_replaces_and_it_says_what_moved(config, tmp_path):
    record("--model", config, "--out", tmp_path)
    snap("record", "--model", config, "--out", tmp_path).refused("--force")
    output = record("--from", tmp_path, "--out", tmp_path, "--force", "--set", "rms_norm_eps=0.01").output
    assert "config rms_norm_eps 1e-05 -> 0.01" in output and "20 of 20 gradients moved" in output
    assert {path.name for path in tmp_path.iterdir()} == {"manifest.json", *manifest(tmp_path)["files"]}


def test_what_cannot_be_recorded_leaves_nothing(config, tmp_path):
    ids, out = torch.ones(2, 8, dtype=torch.long), ("--model", config, "--out", tmp_path / "out", *QUICK)
    data = tmp_path / "data.safetensors"
    save_file({"input_ids": ids, "attention_mask": ids.clone(), "labels": ids * -100}, data)
    snap("record", *out, "--data", data).refused("no targets")
    snap("record", *out, "--set", "rms_norm_eps=-100.0").refused("not finite")
    snap("record", *out, "--set", "hiden_size=8").refused("Did you mean 'hidden_size'")
    snap("record", *out, "--link-weights").refused("from the Hub")
    assert list(tmp_path.iterdir()) == [data]


def test_a_same_precision_golden_serves_the_classic_rules(golden, tmp_path):
    record("--from", golden, "--out", tmp_path, "--dtype", "bf16")

    def verify(*flags):
        return snap("verify", tmp_path, "--dtype", "bf16", "--device", "cpu", *flags)

    assert (exact := verify("--exact")).code == 0 and "exact rule" in exact.output
    assert verify("--exact", "--backend", "eager").code == 1
    assert verify("--rtol", 0.016, "--atol", 1e-5, "--backend", "eager").code == 1
    loose = verify("--atol", 0.5, "--backend", "eager")
    assert loose.code == 3 and "elementwise rule" in loose.output and "gradients zeroed" in loose.output
    assert verify("--atol", 1e-5).code == 0


def test_recording_under_fsdp2_gives_the_same_golden(golden, tmp_path):
    result = snap(
        "record", "--from", golden, "--out", tmp_path, "--strategy", "fsdp2", "--nproc", 2, "--device", "cpu",
        "--calibrate", "bf16",
    )  # fmt: skip
    assert result.code == 0, result.output
    assert snap("diff", golden, tmp_path).code == 0
    assert gradsnap.verify(tmp_path, dtype="fp32,bf16").passed


def test_fp32_noise_covers_a_gpus_truncating_attention(tmp_path):
    model = write_config(tmp_path / "model", "roberta", num_hidden_layers=2)
    assert snap("record", "--model", model, "--max-length", 200, "--out", tmp_path / "g", *QUICK).code == 0
    plain, truncating = gradsnap.verify(
        tmp_path / "g", backend=["sdpa", f"{ROOT}/tests/tensor_core_attention.py:backend"], device="cpu"
    )
    truncating.raise_for_failure()
    assert truncating.checks[0].value > plain.checks[0].value and truncating.detectable_scale_error < 1e-5


def test_left_padding_replays(config, tmp_path):
    ids = torch.randint(3, 100, (4, 9), generator=torch.Generator().manual_seed(0))
    mask = (torch.arange(9) >= torch.arange(4)[:, None]).long()
    labels = ids.masked_fill(torch.arange(9) <= torch.arange(4)[:, None], -100)
    save_file({"input_ids": ids, "attention_mask": mask, "labels": labels}, tmp_path / "left.safetensors")
    record("--model", config, "--out", tmp_path / "out", "--data", tmp_path / "left.safetensors")
    gradsnap.verify(tmp_path / "out", strategy="ddp:2", backend="eager,sdpa").raise_for_failure()


def test_real_esm2_with_linked_weights(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    out = tmp_path / "golden"
    record("--model", ESM2, "--out", out, "--link-weights", "--max-length", 31)
    assert len(manifest(out)["task"]["revision"]) == 40 and not list(out.glob("weights-*"))
    reports = gradsnap.verify(out, strategy="ddp,fsdp2,tp,cp", nproc=2)
    reports.raise_for_failure()
    assert [len(report.tensors) for report in reports] == [106] * 4
