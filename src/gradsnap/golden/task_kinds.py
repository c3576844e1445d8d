"""The kinds of task that a golden can name, and what each must store. Imports no torch."""

from dataclasses import dataclass


@dataclass(frozen=True)
class TaskKind:
    code: str  # its module among the built-in tasks, and its class
    from_case: bool = False  # the user gives its code each time, where other kinds store a config
    tokens: bool = False  # it has an output for each token, so layouts and sequence splits apply
    causal: bool = False
    stored: tuple[str, ...] = ()  # what each step must hold, besides its loss and gradients


_TOKENS = ("logits", "batch/input_ids", "batch/attention_mask", "batch/labels")
_LABELS = ("logits", "batch/labels")
_MASKED_LABELS = (*_LABELS, "batch/attention_mask")
TASKS = {
    "causal_lm": TaskKind("causal_lm:CausalLM", tokens=True, causal=True, stored=_TOKENS),
    "masked_lm": TaskKind("masked_lm:MaskedLM", tokens=True, stored=_TOKENS),
    "seq2seq": TaskKind("seq2seq:Seq2Seq", stored=_LABELS),
    "speech_seq2seq": TaskKind("seq2seq:SpeechSeq2Seq", stored=_LABELS),
    "image_seq2seq": TaskKind("seq2seq:ImageSeq2Seq", stored=_LABELS),
    "sequence_classification": TaskKind("classification:SequenceClassification", stored=_LABELS),
    "token_classification": TaskKind("classification:TokenClassification", stored=_MASKED_LABELS),
    "image_classification": TaskKind("classification:ImageClassification", stored=_LABELS),
    "image_text": TaskKind("image_text:ImageText", causal=True, stored=_MASKED_LABELS),
    "audio_text": TaskKind("image_text:AudioText", causal=True, stored=_MASKED_LABELS),
    "ctc": TaskKind("ctc:CTC", stored=_LABELS),
    "case": TaskKind("user_case:UserCase", from_case=True),
    "command": TaskKind("command:Command", from_case=True),
}
