"""A Hugging Face Trainer, with gradient accumulation and clipping.

torchrun --standalone --nproc-per-node 2 examples/hf_trainer.py goldens/tiny-llama
"""

import sys
import tempfile

from transformers import Trainer, TrainingArguments

import gradsnap
from gradsnap.trainer import check_trainer

golden = gradsnap.load(sys.argv[1])
with tempfile.TemporaryDirectory() as output_dir:
    arguments = TrainingArguments(
        output_dir,
        use_cpu=True,
        gradient_accumulation_steps=2,
        average_tokens_across_devices=True,
        max_grad_norm=0.1,
        disable_tqdm=True,
    )
    trainer = Trainer(golden.build_model(), arguments)
    report = check_trainer(trainer, golden)

if trainer.is_world_process_zero():
    print(report)
trainer.accelerator.end_training()
report.raise_for_failure()
