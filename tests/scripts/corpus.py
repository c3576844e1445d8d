"""The tiny Llama and the rows that the framework scripts share."""

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import LlamaConfig, LlamaForCausalLM


def make_model():
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    return LlamaForCausalLM(LlamaConfig(vocab_size=67, attention_dropout=0.1, use_cache=False, **sizes))


def make_rows():
    generator = torch.Generator().manual_seed(0)
    lengths = torch.randint(4, 24, (256,), generator=generator)
    return [torch.randint(3, 67, (length,), generator=generator) for length in lengths]


def collate(rows):
    labels = pad_sequence(rows, batch_first=True, padding_value=-100)
    return {"input_ids": labels.clamp(min=0), "attention_mask": (labels >= 0).long(), "labels": labels}
