"""Every architecture in transformers that `--model` has a task for, with its full-size default config."""

import zlib
from collections.abc import Iterator

# transformers' table for each task. A class that stands in several is listed under the first.
TABLES = {
    "sequence_classification": "SEQUENCE_CLASSIFICATION",
    "token_classification": "TOKEN_CLASSIFICATION",
    "image_classification": "IMAGE_CLASSIFICATION",
    "image_text": "IMAGE_TEXT_TO_TEXT",
    "speech_seq2seq": "SPEECH_SEQ_2_SEQ",
    "seq2seq": "SEQ_TO_SEQ_CAUSAL_LM",
    "ctc": "CTC",
}
TASKS = ("causal_lm", "masked_lm", *TABLES)


def architectures() -> list[tuple[str, str, str]]:
    """Each task, model type and class, in a fixed shuffled order, so that any stretch is a fair sample."""
    from transformers.models.auto import modeling_auto as auto

    # A type that has both heads is masked, unless that makes it an encoder-decoder.
    language = dict.fromkeys(auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, ("causal_lm", "ForCausalLM"))
    for name, cls in auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES.items():
        if name not in language or not cls.endswith("ConditionalGeneration"):
            language[name] = ("masked_lm", "ForMaskedLM")
    found = {(name, cls): task for name, (task, cls) in language.items()}
    for task, table in TABLES.items():
        for name, classes in getattr(auto, f"MODEL_FOR_{table}_MAPPING_NAMES").items():
            found.setdefault((name, classes if isinstance(classes, str) else classes[0]), task)
    listed = [(task, name, cls) for (name, cls), task in found.items()]
    return sorted(listed, key=lambda item: zlib.crc32(item[1].encode()))


def default_config(task: str, model_type: str, cls: str) -> dict:
    """As config.json would hold it. Where transformers has no defaults, it has only the type and the class."""
    import json

    import transformers

    try:
        fields = json.loads(transformers.CONFIG_MAPPING[model_type]().to_json_string())
    except Exception:  # such as a wrapper around any two models; recording it then says what it lacks
        fields = {}
    if task == "image_text" and fields.get("vision_config", {}) is None:  # the tower is optional
        fields["vision_config"] = {}
    if task in ("causal_lm", "masked_lm"):
        fields["is_encoder_decoder"] = False  # as the decoder's own class saves it
    return fields | {"model_type": model_type, "architectures": [cls]}


def model_types(*tasks: str) -> Iterator[tuple[str, str, dict]]:
    """The task, the model type, and the fields of a config.json that names its class. By default, of every task."""
    for task, model_type, cls in architectures():
        if task in (tasks or TASKS):
            yield task, model_type, default_config(task, model_type, cls)
