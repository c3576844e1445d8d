"""What the tests of data files share."""

import json
from functools import cache

from gradsnap.sources.builtin.data.formats import open_records
from gradsnap.sources.builtin.data.schemas import example_of

CHATML = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
PROTEIN_TOKENS = ["<cls>", "<pad>", "<eos>", "<unk>", *"LAGVSERTIDPKQNFYMHWCXBUZO.-", "<null_1>", "<mask>"]


def read_examples(path, column=None):
    """What each row of the file holds, before it is tokenized."""
    with open_records(path, column, []) as (_, records):
        return [example.content for record in records if (example := example_of(record, column))]


def json_lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


@cache
def _byte_pairs():
    from tokenizers import ByteLevelBPETokenizer, processors

    learned = ByteLevelBPETokenizer()
    words = ["the cat sat on the mat", " the user", "assistant", "system", "Yes", " Yes"] * 4
    learned.train_from_iterator(
        words, special_tokens=["<s>", "</s>", "<|start|>", "<|end|>"], show_progress=False
    )
    learned.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    return learned.to_str()


def text_tokenizer(template=CHATML, **options):
    """Like Llama's: byte pairs, with a token before each text and none after."""
    from tokenizers import Tokenizer
    from transformers import PreTrainedTokenizerFast

    return PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(_byte_pairs()),
        bos_token="<s>",
        eos_token="</s>",
        chat_template=template,
        **options,
    )
