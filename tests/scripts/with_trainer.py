"""The Hugging Face Trainer. It takes the flags of TrainingArguments, and its own. `--unsharded` is a bug."""

import os

from corpus import collate, make_model, make_rows
from torch.utils.data import DataLoader, RandomSampler
from transformers import HfArgumentParser, Trainer, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint


class Unsharded(Trainer):
    def get_train_dataloader(self):
        sampler = RandomSampler(self.train_dataset)
        return DataLoader(self.train_dataset, self.args.train_batch_size, sampler=sampler, collate_fn=collate)


parser = HfArgumentParser(TrainingArguments)
parser.add_argument("--unsharded", action="store_true")
parser.add_argument("--large", action="store_true")
parser.add_argument("--resume_if_possible", action="store_true")
parser.set_defaults(use_cpu=True, learning_rate=1e-3, warmup_steps=2, max_steps=20, disable_tqdm=True)
parser.set_defaults(ddp_backend="gloo" if "RANK" in os.environ else None)
arguments, own = parser.parse_args_into_dataclasses()
trainer = (Unsharded if own.unsharded else Trainer)(make_model(own.large), arguments, collate, make_rows())
resumes = own.resume_if_possible and os.path.isdir(arguments.output_dir)
trainer.train(get_last_checkpoint(arguments.output_dir) if resumes else arguments.resume_from_checkpoint)
