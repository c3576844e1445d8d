"""Models whose gradient the Hugging Face Trainer gets wrong under accumulation, shown without gradsnap.

    python tools/trainer_faults.py

Each takes one step on the same 8 rows, whole and as two micro-batches, and the gradients' norms are compared. The rows
are equally long, so that a mean of means would be right. Llama is the control.
"""

import tempfile

import torch
import transformers

SIZES = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 4, "hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
BART = {"vocab_size": 64, "d_model": 32, "encoder_layers": 1, "decoder_layers": 1, "dropout": 0.0}
MODELS = {
    "LlamaForCausalLM": SIZES,
    "BertForSequenceClassification": SIZES,
    "BertForMaskedLM": SIZES,
    "BartForConditionalGeneration": BART,
}


def gradient_norm(name, micro_batches):
    torch.manual_seed(0)
    kind = getattr(transformers, name)
    model, tokens = kind(kind.config_class(**MODELS[name])), torch.randint(3, 64, (8, 12))
    rows = [{"input_ids": row, "labels": row[0] % 2 if "Classification" in name else row} for row in tokens]
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder, per_device_train_batch_size=8 // micro_batches, gradient_accumulation_steps=micro_batches,
            max_steps=1, logging_steps=1, use_cpu=True, disable_tqdm=True,
        )  # fmt: skip
        trainer = transformers.Trainer(model, arguments, train_dataset=rows)
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
    return trainer.state.log_history[0]["grad_norm"]


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    for name in MODELS:
        ratio = gradient_norm(name, 2) / gradient_norm(name, 1)
        print(
            f"transformers {transformers.__version__}, {name}: two micro-batches give {ratio:.3f} × the gradient"
        )
