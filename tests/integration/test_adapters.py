"""--lora, and an adapter's folder as --model."""

import json

import pytest
import torch
from architectures import write_config
from peft import LoraConfig, get_peft_model
from support import snap
from transformers import AutoConfig, AutoModelForCausalLM

import gradsnap

SMALL = {"rows": 5, "max_length": 24, "calibrate": "fp32", "device": "cpu"}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = write_config(tmp_path_factory.mktemp("adapters") / "base", "llama", num_hidden_layers=2)
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder)).save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def golden(base, tmp_path_factory):
    out = tmp_path_factory.mktemp("lora")
    done = snap("record", "--model", base, "--lora", 4, "--rows", 5, "--calibrate", "fp32", "--out", out)
    assert done.code == 0 and "LoRA: r 4, lora_alpha 8" in done.output, done.output
    return gradsnap.load(out)


def test_strategies_pass_or_are_refused(golden):
    reports = gradsnap.verify(golden, strategy="ddp,fsdp2,pp,cp,tp", nproc=2, device="cpu")
    assert [report.verdict for report in reports] == ["pass"] * 4 + ["error"], "\n".join(map(str, reports))
    assert "adapter" in reports[-1].reason and "Traceback" not in reports[-1].reason
    gradients = [tensor for tensor in reports[0].tensors if tensor.name.startswith("grad/")]
    assert len(gradients) == 2 * 7 * 2 and {tensor.status for tensor in gradients} == {"pass"}


def test_an_adapter_on_stacked_experts_is_refused_where_they_are_cut(tmp_path):
    config = write_config(tmp_path / "config", "mixtral", num_hidden_layers=1)
    golden = gradsnap.record(tmp_path / "golden", model=config, lora=4, **SMALL)
    passed, *refused = gradsnap.verify(golden, strategy="fsdp2,ep,fsdp1:2", nproc=2, device="cpu")
    assert passed.passed, passed
    assert [report.reason.endswith("Use fsdp2 or ZeRO.") for report in refused] == [True, True]


@pytest.mark.parametrize("bug", [None, "scaling", "factor"])
def test_pefts_own_model_needs_no_mapping(golden, base, bug):
    config = LoraConfig(r=4, lora_alpha=4 if bug == "scaling" else 8, target_modules="all-linear")
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(base), config, "mine")
    golden.load_weights(model)
    model(**golden.batch()).loss.backward()
    if bug == "factor":
        model.model.model.layers[0].mlp.up_proj.lora_A["mine"].weight.grad.mul_(0.5)
    assert golden.check(model).verdict == ("fail" if bug else "pass")


def test_a_saved_adapter_is_recorded_with_its_own_weights(base, tmp_path):
    torch.manual_seed(1)
    config = LoraConfig(
        r=2, use_dora=True, init_lora_weights=False, modules_to_save=["norm"], lora_dropout=0.1
    )
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(base), config).eval()
    model.save_pretrained(tmp_path / "adapter")
    path = tmp_path / "adapter" / "adapter_config.json"
    fields = json.loads(path.read_text())
    path.write_text(json.dumps(fields), encoding="utf-8-sig")  # as an editor on Windows saves it
    golden = gradsnap.record(tmp_path / "golden", model=tmp_path / "adapter", **SMALL)
    output = model(**golden.batch())
    output.loss.backward()
    report = golden.check(model, loss=output.loss, logits=output.logits)
    assert report.passed and "Dropout" in " ".join(report.unexercised), str(report)

    for change, phrase in [
        ({"peft_type": "IA3"}, "not LoRA"),
        ({"r": 3}, "size mismatch"),
        ({"target_modules": ["q_proj"]}, "do not fit"),
        ({"layer_replication": [[0, 2]]}, "layer_replication"),
        ({"base_model_name_or_path": None}, "names no plain model"),
    ]:
        path.write_text(json.dumps(fields | change))
        with pytest.raises(gradsnap.InputError, match=phrase):
            gradsnap.record(tmp_path / "other", model=tmp_path / "adapter", **SMALL)
