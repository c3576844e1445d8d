"""PEFT, whose names depend on how an adapter was attached and what it was called."""

import re

_SHELLS = re.compile(r"^base_model\.model\.|(?<=\.)base_layer\.")
_ADAPTER = re.compile(r"\b(lora_\w+|ia3_l|modules_to_save|trainable_tokens_delta)\.[^.]+(?=\.|$)")


def plain_name(name: str) -> str:
    """Without `PeftModel`'s prefix, the layer around an adapted weight, or the adapter's name."""
    name = _SHELLS.sub("", name)
    # A checkpoint, or LoRA written by hand, has `lora_A.weight`.
    return _ADAPTER.sub(lambda found: found[0] if found[0].endswith((".weight", ".bias")) else found[1], name)
