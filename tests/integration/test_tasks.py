"""The tasks beyond language models, each with an honest run and a planted bug."""

import functools
import json

import pytest
import torch
import transformers
from model_types import architectures, default_config
from safetensors.torch import save_file
from support import snap
from task_models import MODELS, save
from torch.utils.checkpoint import checkpoint

import gradsnap
from gradsnap.golden.manifest import Manifest
from gradsnap.golden.reader import Reader
from gradsnap.integrations.trainer import check_trainer
from gradsnap.sources.builtin.tasks.huggingface.source import describe_model
from gradsnap.sources.builtin.tasks.task import BatchOptions, open_task

QUICK = ("--device", "cpu", "--calibrate", "fp32", "--rows", 5)


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    @functools.cache
    def record(task):
        folder = tmp_path_factory.mktemp(task)
        result = snap(
            "record", "--model", save(folder / "model", *MODELS[task]), "--out", folder / "g", *QUICK
        )
        assert result.code == 0 and f"({task})" in result.output, result.output
        return folder / "g"

    return record


def accumulate(golden, model, rescale=True):
    for part in range(2):
        loss = model(**golden.batch(part, 2)).loss
        ((golden.rescale_loss(loss) if rescale else loss) / 2).backward()
    return golden.check(model)


@pytest.mark.parametrize("task", MODELS)
def test_an_honest_loop_passes_and_a_mean_of_means_fails(recorded, task):
    golden = gradsnap.load(recorded(task))
    model = golden.build_model(attention="eager")
    output = model(**golden.batch())
    output.loss.backward()
    reports = [
        golden.check(model, loss=output.loss, logits=output.logits),
        accumulate(golden, golden.build_model()),
    ]
    assert all(reports), reports
    assert accumulate(golden, golden.build_model(), rescale=False).verdict == "fail"


def test_every_task_passes_data_parallel_runs_with_idle_micro_batches(recorded):
    options = ("--strategy", "fsdp2", "--nproc", 2, "--accumulate", 3, "--device", "cpu")
    result = snap("verify", *map(recorded, MODELS), *options)
    assert result.code == 0 and f"{len(MODELS)} passed" in result.output, result.output


def test_what_splits_a_language_model_is_refused(recorded):
    reports = gradsnap.verify(recorded("image_text"), strategy="tp,cp,pp,ep", nproc=1, device="cpu")
    reports += gradsnap.verify(recorded("seq2seq"), layout="packed", device="cpu")
    assert len(reports) == 5 and "ForCausalLM" in reports[0].reason
    assert all(r.verdict == "error" and "is for causal and masked" in r.reason for r in reports), reports


@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize(("reentrant", "verdict"), [(False, "pass"), (True, "fail")])
def test_a_tower_that_checkpointing_cuts_off_is_caught(recorded, reentrant, verdict):
    golden = gradsnap.load(recorded("image_text"))
    model = golden.build_model()
    patches = model.model.vision_tower.embeddings
    plain = patches.forward
    patches.forward = lambda pixels, **_: checkpoint(plain, pixels, use_reentrant=reentrant)
    model(**golden.batch()).loss.backward()
    assert golden.check(model).verdict == verdict


def test_an_encoder_that_attends_to_padding_is_caught(recorded):
    golden = gradsnap.load(recorded("seq2seq"))
    model, batch = golden.build_model(), golden.batch()
    output = model(input_ids=batch["input_ids"], labels=batch["labels"])
    output.loss.backward()
    report = golden.check(model, logits=output.logits)
    assert report.verdict == "fail" and report.diagnosis[0].cause == "forward"


def test_loading_weights_turns_layer_drop_and_spec_augment_off(recorded):
    golden = gradsnap.load(recorded("ctc"))
    model = transformers.Wav2Vec2ForCTC(transformers.Wav2Vec2Config(**MODELS["ctc"][2])).train()
    golden.load_weights(model)
    assert golden.num_targets == 1 and accumulate(golden, model).passed


def test_spec_augment_is_off_where_the_config_has_no_switch_for_it(tmp_path):
    model = save(tmp_path / "model", "data2vec-audio", "Data2VecAudioForCTC", MODELS["ctc"][2])
    result = snap("record", "--model", model, "--out", tmp_path / "g", *QUICK)
    assert result.code == 0, result.output  # a random step is refused


def test_the_trainer_with_a_collator_of_its_own(recorded, tmp_path):
    def collate(samples):
        def padded(name, value):
            rows = [sample[name] for sample in samples]
            return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=value)

        ids = padded("input_ids", -1)
        return {"input_ids": ids.clamp(min=0), "attention_mask": ids >= 0, "labels": padded("labels", -100)}

    golden = gradsnap.load(recorded("seq2seq"))
    arguments = transformers.TrainingArguments(tmp_path, use_cpu=True, max_steps=1, report_to=[])
    report = check_trainer(transformers.Trainer(golden.build_model(), arguments), golden, collate=collate)
    assert report.passed, str(report)


def test_check_records_batch_norm_for_each_split(tmp_path):
    fields = {
        "hidden_sizes": [8],
        "depths": [1],
        "embedding_size": 4,
        "layer_type": "basic",
        "image_size": 16,
    }
    model = save(tmp_path / "model", "resnet", "ResNetForImageClassification", fields)
    result = snap("check", "--model", model, *QUICK, "--strategy", "ddp", "--nproc", 2)
    assert result.code == 0 and "split=2" in result.output, result.output
    low = ("--calibrate", "bf16", "--dtype", "bf16-mixed", "--strategy", "zero1")
    result = snap("check", "--model", model, *QUICK, *low)
    assert result.code == 0, result.output


def test_a_batch_of_ones_own(recorded, tmp_path):
    model, data = recorded("image_classification").parent / "model", tmp_path / "d.safetensors"
    record = ("record", "--model", model, "--out", tmp_path / "g", *QUICK, "--data")
    pixels = torch.randn(3, 3, 8, 8, generator=torch.Generator().manual_seed(0))
    save_file({"pixel_values": pixels, "labels": torch.tensor([0, 1, 7])}, data)
    snap(*record, data).refused("out of bounds", "correct the --data")
    save_file({"pixel_values": pixels, "labels": torch.tensor([0, 1])}, data)
    snap(*record, data).refused("'pixel_values' has shape", "2 rows")
    (tmp_path / "d.txt").write_text("A sentence.\n")
    snap(*record, tmp_path / "d.txt").refused(".safetensors")
    save_file({"pixel_values": pixels, "labels": torch.tensor([0, 1, 1])}, data)
    assert snap(*record, data).code == 0
    assert torch.equal(gradsnap.load(tmp_path / "g").batch()["pixel_values"], pixels)


def test_a_model_with_another_objective_is_refused(tmp_path):
    model = save(tmp_path / "model", "clip", "CLIPModel", {})
    snap("record", "--model", model, "--shrink", "--out", tmp_path / "g").refused("CLIPModel", "--case")


@pytest.mark.parametrize("model_type", ["qwen2_5_vl", "llava_next", "swin", "voxtral"])
def test_a_shrunk_tower_gets_gradients(tmp_path, model_type):
    (found,) = (item for item in architectures() if item[1] == model_type)
    (tmp_path / "config.json").write_text(json.dumps(default_config(*found)))
    entry = describe_model(str(tmp_path), None, {}, False, True, [])
    task = open_task(Reader(tmp_path, Manifest(entry)), None, False)
    model, (batch,) = task.first_inputs(BatchOptions(1, 0, None, 2, None, None, 0, True))
    model(**task.arguments(batch)).loss.backward()
    first = next(module for module in model.modules() if "Conv" in type(module).__name__)
    assert first.weight.grad.norm() > 0 and sum(p.numel() for p in model.parameters()) < 4e6
