"""A tiny model's config for each task beyond language models."""

import json

LAYER = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
TEXT, IMAGE = LAYER | {"vocab_size": 50}, LAYER | {"image_size": 8, "patch_size": 4}
DECODER = TEXT | {"num_key_value_heads": 2, "head_dim": 8}
SIDES = {"layers": 1, "attention_heads": 2, "ffn_dim": 32}
WHISPER = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in SIDES.items()}
WHISPER |= {"d_model": 16, "vocab_size": 50, "num_mel_bins": 8, "max_source_positions": 8}
WHISPER |= {f"{name}_token_id": 1 for name in ("pad", "bos", "eos", "decoder_start")}
WAVE = {"conv_dim": [8, 8], "conv_stride": [4, 2], "conv_kernel": [4, 2], "num_conv_pos_embeddings": 4}
WAVE |= {"num_conv_pos_embedding_groups": 2, "layerdrop": 0.9, "mask_time_prob": 0.5}
GEMMA = {"text_config": DECODER, "vision_config": IMAGE | {"vision_use_head": False}}
GEMMA |= {"mm_tokens_per_image": 4, "image_token_index": 49}
MODELS = {
    "seq2seq": ("t5", None, {"vocab_size": 50, "d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 1}),
    "sequence_classification": ("llama", "LlamaForSequenceClassification", DECODER),
    "token_classification": ("bert", "BertForTokenClassification", TEXT),
    "image_classification": ("vit", "ViTForImageClassification", IMAGE),
    "image_text": ("gemma3", None, GEMMA),
    "speech_seq2seq": ("whisper", "WhisperForConditionalGeneration", WHISPER),
    "ctc": ("wav2vec2", "Wav2Vec2ForCTC", TEXT | WAVE),  # its loss is a sum
}


def save(folder, model_type, cls, fields):
    folder.mkdir()
    config = {"model_type": model_type, "architectures": cls and [cls], **fields}
    (folder / "config.json").write_text(json.dumps(config))
    return folder
