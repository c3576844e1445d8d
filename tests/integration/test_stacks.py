"""DeepSpeed and FSDP1 on CPU ranks, and sharded parameters of kinds that gradsnap does not know."""

import functools
import subprocess
import sys

import pytest
import stack_scenarios
import torch
from architectures import write_config
from own_loop_scenarios import backward, passed_on_every_rank
from stack_scenarios import SCENARIOS
from support import LLAMA
from torch import nn

import gradsnap
from gradsnap.integrations.trainer import check_trainer


def record_goldens(folder):
    sizes = {"num_hidden_layers": 2, "hidden_size": 32, "head_dim": 8, "intermediate_size": 50}
    options = {"model": write_config(folder / "config", "llama", **sizes), "rows": 7, "max_length": 24}
    options |= {"steps": 2, "device": "cpu"}
    gradsnap.record(folder / "decayed", calibrate="fp32,bf16,fp16", **options)
    gradsnap.record(folder / "undecayed", calibrate="fp32,bf16", optimizer={"weight_decay": 0.0}, **options)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stacks")
    record_goldens(folder)
    return folder


@pytest.fixture(scope="module")
def launch(folder):
    @functools.cache
    def launch(size):
        command = [sys.executable, stack_scenarios.__file__, str(folder), str(size)]
        done = subprocess.run(command, capture_output=True, text=True, timeout=900)
        return done.stderr

    return launch


@pytest.mark.parametrize(("size", "name"), [(size, name) for size in SCENARIOS for name in SCENARIOS[size]])
def test_on_ranks(launch, folder, size, name):
    passed_on_every_rank(name, folder, size, launch(size))


@pytest.mark.parametrize(("kept", "word"), [(0, "empty"), (100, "flat")])
def test_a_parameter_that_another_library_has_sharded_could_not_run(kept, word):
    golden = gradsnap.load(LLAMA)
    model = golden.build_model()
    backward(golden, model)
    weight = model.model.layers[2].mlp.up_proj.weight
    weight.data = weight.data.flatten()[:kept]
    for call in (golden.check, golden.load_weights):
        with pytest.raises(gradsnap.CouldNotRun, match=f"layers.2.mlp.up_proj.weight' is {word} here"):
            call(model)


def test_loading_proves_that_it_loaded():
    golden = gradsnap.load(LLAMA)
    model = golden.build_model()
    mlp = model.model.layers[0].mlp
    mlp.up_proj.weight.data = mlp.gate_proj.weight.data
    with pytest.raises(gradsnap.CouldNotRun, match="does not hold the golden's values after loading"):
        golden.load_weights(model)
    # Its dense form is a temporary.
    mlp.up_proj.weight = nn.Parameter(torch.ones_like(mlp.gate_proj.weight).to_sparse())
    with pytest.raises(gradsnap.CouldNotRun, match=r"up_proj.weight' does not hold"):
        golden.load_weights(model)


@pytest.mark.parametrize("counted", [True, False])
def test_the_trainer_takes_uneven_rows_of_a_case_with_a_count(tmp_path, counted):
    from accelerate.state import AcceleratorState
    from transformers import Trainer, TrainingArguments

    class Tagger(nn.Linear):
        def forward(self, x, labels, num_items_in_batch=None, **unused):
            logits = super().forward(x).flatten(0, 1)
            total = nn.functional.cross_entropy(logits, labels.flatten(), reduction="sum")
            return {"loss": total / (num_items_in_batch or count({"labels": labels}))}

    def count(batch):
        return (batch["labels"] != -100).sum()

    def check(weighs):
        AcceleratorState._reset_state(reset_partial_state=True)
        arguments = TrainingArguments(
            tmp_path / "out", use_cpu=True, gradient_accumulation_steps=4, max_steps=1
        )
        trainer = Trainer(golden.build_model(), arguments)
        trainer.model_accepts_loss_kwargs = weighs
        return check_trainer(trainer, golden)

    torch.manual_seed(0)
    labels = torch.randint(5, (19, 6)).masked_fill(torch.arange(6) > torch.randint(6, (19, 1)), -100)
    batch, loss = {"x": torch.randn(19, 6, 16), "labels": labels}, lambda model, rows: model(**rows)["loss"]
    case = gradsnap.Case(Tagger(16, 5), batch, loss, count=count if counted else None)
    golden = gradsnap.record(tmp_path / "golden", case=case, device="cpu", calibrate="fp32")
    if counted:
        assert check(weighs=True).passed and check(weighs=False).verdict == "fail"
    else:
        with pytest.raises(gradsnap.InputError, match="19 rows do not divide"):
            check(weighs=True)
