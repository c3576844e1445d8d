"""TRL's trainers: with_trl.py sft|dpo FLAGS. SFT trains a LoRA adapter."""

import os
import sys

from corpus import make_model, make_rows
from datasets import Dataset
from peft import LoraConfig
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import HfArgumentParser, PreTrainedTokenizerFast
from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer

method = sys.argv.pop(1)
parser = HfArgumentParser({"sft": SFTConfig, "dpo": DPOConfig}[method])
parser.set_defaults(use_cpu=True, bf16=False, learning_rate=1e-3, max_steps=20, disable_tqdm=True)
parser.set_defaults(ddp_backend="gloo" if "RANK" in os.environ else None)
(arguments,) = parser.parse_args_into_dataclasses()

words = Tokenizer(models.WordLevel({f"w{number}": number for number in range(67)}, "w1"))
words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0", eos_token="w2")
texts = ["".join(f" w{token}" for token in row) + " " for row in make_rows()[:96]]
if method == "sft":
    rows = Dataset.from_dict({"text": texts})
    trainer = SFTTrainer(
        make_model(), arguments, train_dataset=rows, processing_class=tokenizer, peft_config=LoraConfig(r=4)
    )
else:
    rows = Dataset.from_dict({"prompt": texts[:32], "chosen": texts[32:64], "rejected": texts[64:]})
    trainer = DPOTrainer(
        make_model(), make_model(), arguments, train_dataset=rows, processing_class=tokenizer
    )
trainer.train()
