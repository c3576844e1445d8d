"""Faults that hunts found in Accelerate, the Trainer, TRL, DeepSpeed and torch, shown without gradsnap. A CPU will do.

    torchrun --standalone --nproc-per-node 2 tools/hunted_faults.py CASE

Each case first prints a control. The last three then raise the library's own error.
"""

import copy
import os
import sys
import tempfile

import torch
import transformers
from torch import nn
from torch.utils.checkpoint import checkpoint

os.environ["DS_ACCELERATOR"] = "cpu"
QUIET = {"use_cpu": True, "bf16": False, "ddp_backend": "gloo", "disable_tqdm": True, "save_strategy": "no"}
ONE_STEP = QUIET | {"max_steps": 1, "optim": "sgd", "learning_rate": 1.0}


def say(text):
    if os.environ["RANK"] == "0":
        print(text, flush=True)


def llama():
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 4}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=64, **sizes))


def update(trainer):
    """What one step adds to the weights. With SGD at a rate of 1, that is minus the clipped gradient."""
    model = trainer.model
    before = nn.utils.parameters_to_vector(model.parameters()).detach()
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()
    return nn.utils.parameters_to_vector(model.parameters()).detach() - before


def import_deepspeed():
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # so that nothing is compiled
    return deepspeed


def last_window():
    """Every sample has the gradient 1, so every step's should be 1."""
    from accelerate import Accelerator

    accelerator, model = Accelerator(cpu=True, gradient_accumulation_steps=4), nn.Linear(1, 1, bias=False)
    optimizer, loader = torch.optim.SGD(model.parameters(), 0), torch.utils.data.DataLoader(torch.ones(10, 1))
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    for number, x in enumerate(loader, 1):
        with accelerator.accumulate(model):
            accelerator.backward(model(x).mean())
            if accelerator.sync_gradients:
                say(
                    f"the step after micro-batch {number} has the gradient {next(model.parameters()).grad.item()}"
                )
            optimizer.step()
            optimizer.zero_grad()


def ignored_clipping():
    import_deepspeed()
    rows = [{"input_ids": row, "labels": row} for row in torch.arange(32).view(8, 4)]
    config = {"train_micro_batch_size_per_gpu": "auto", "zero_allow_untested_optimizer": True}
    config["zero_optimization"] = {"stage": 2, "reduce_bucket_size": 5000}
    for clipping in ({"gradient_clipping": "auto"}, {}):
        arguments = transformers.TrainingArguments(
            tempfile.mkdtemp(), max_grad_norm=0.01, deepspeed=config | clipping, **ONE_STEP
        )
        norm = update(transformers.Trainer(llama(), arguments, train_dataset=rows)).norm()
        say(f"max_grad_norm=0.01, and the config has {clipping}: the clipped gradient's norm is {norm:.3g}")


def dpo_trainer(**options):
    from datasets import Dataset
    from tokenizers import Tokenizer, models, pre_tokenizers
    from trl import DPOConfig, DPOTrainer

    words = Tokenizer(models.WordLevel({str(number): number for number in range(64)}, "1"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="0", eos_token="2")
    answers = [f" {10 + number}" * (1 + 3 * number) + " " for number in range(8)]
    rows = Dataset.from_dict({"prompt": ["3 4"] * 8, "chosen": answers, "rejected": [" 5 6 "] * 8})
    arguments = DPOConfig(tempfile.mkdtemp(), max_grad_norm=0, **ONE_STEP, **options)
    return DPOTrainer(llama(), llama(), arguments, train_dataset=rows, processing_class=tokenizer)


def dpo_mean_of_means():
    for loss in ("sigmoid", "sft"):
        whole, split = (
            update(
                dpo_trainer(loss_type=loss, per_device_train_batch_size=4 // n, gradient_accumulation_steps=n)
            )
            for n in (1, 4)
        )
        say(
            f"loss_type={loss}: four micro-batches move the gradient by {(split - whole).norm() / whole.norm():.2g}"
        )


def dpo_precomputed():
    for precompute in (False, True):
        dpo_trainer(precompute_ref_log_probs=precompute)
        say(f"precompute_ref_log_probs={precompute}: the trainer was made")


def static_graph():
    rows = [{"input_ids": row, "labels": row} for row in torch.arange(256).view(64, 4) % 64]
    for parts in (1, 2):
        arguments = transformers.TrainingArguments(
            tempfile.mkdtemp(), ddp_static_graph=True, gradient_accumulation_steps=parts, **ONE_STEP
        )
        update(transformers.Trainer(llama(), arguments, train_dataset=rows))
        say(f"gradient_accumulation_steps={parts}: the step was made")


def shared_recomputed():
    deepspeed, layer = import_deepspeed(), nn.Linear(8, 8)
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "zero_optimization": {"stage": 2, "reduce_bucket_size": 1000},
    }
    for reentrant in (False, True):
        model = copy.deepcopy(layer)
        optimizer = torch.optim.AdamW(model.parameters())
        engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]
        x = torch.ones(1, 8, requires_grad=True)
        for _ in range(2):
            x = checkpoint(model, x, use_reentrant=reentrant)
        engine.backward(x.sum())
        say(f"use_reentrant={reentrant}: the backward pass was made")


CASES = (last_window, ignored_clipping, dpo_mean_of_means, dpo_precomputed, static_graph, shared_recomputed)

if __name__ == "__main__":
    cases = {case.__name__: case for case in CASES}
    if len(sys.argv) != 2 or sys.argv[1] not in cases:
        sys.exit(f"Name one case: {', '.join(cases)}")
    transformers.logging.set_verbosity_error()
    with tempfile.TemporaryDirectory() as tempfile.tempdir:
        cases[sys.argv[1]]()
