"""The tiny Llama and the rows that the framework scripts share."""

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import LlamaConfig, LlamaForCausalLM


def make_model(large=False):
    """The large one has 113 million parameters."""
    torch.manual_seed(0)
    width, layers, heads = (768, 12, 12) if large else (32, 2, 4)
    sizes = {"hidden_size": width, "intermediate_size": width * (4 if large else 2)}
    sizes |= {"num_hidden_layers": layers, "num_attention_heads": heads}
    return LlamaForCausalLM(LlamaConfig(vocab_size=67, attention_dropout=0.1, use_cache=False, **sizes))


def make_rows():
    generator = torch.Generator().manual_seed(0)
    lengths = torch.randint(4, 24, (256,), generator=generator)
    return [torch.randint(3, 67, (length,), generator=generator) for length in lengths]


def collate(rows):
    labels = pad_sequence(rows, batch_first=True, padding_value=-100)
    return {"input_ids": labels.clamp(min=0), "attention_mask": (labels >= 0).long(), "labels": labels}
