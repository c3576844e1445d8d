"""The Hugging Face model that a user names for recording: its config, weights and tokenizer."""

import copy
import json
from pathlib import Path
from typing import Any

import torch
from torch import nn

from gradsnap.errors import InputError, suggest
from gradsnap.golden.manifest import TaskEntry
from gradsnap.golden.task_kinds import TASKS
from gradsnap.observe.structure import dropout_in_config, is_random_setting
from gradsnap.sources.builtin.tasks.huggingface.config import refuse_code, settings
from gradsnap.sources.builtin.tasks.huggingface.empty_model import (
    auto_class,
    classes_of,
    from_config,
    import_transformers,
    make_config,
)
from gradsnap.sources.builtin.tasks.huggingface.shrink import describe_changes, shrink_config, stir
from gradsnap.sources.builtin.tasks.task import task_class

_TOKENIZER_FILES = ("tokenizer*", "vocab.*", "*.model")
_WEIGHT_FILES = ("model*.safetensors*", "pytorch_model*")
RANDOM_WEIGHTS = "The folder has no weights, so they are random."
_NOT_STORED = ("_name_or_path", "transformers_version", "dtype", "torch_dtype")


def describe_model(
    model: str, revision: str | None, overrides: dict[str, Any], trusted: bool, shrink: bool, notes: list[str]
) -> TaskEntry:
    import_transformers()
    from huggingface_hub import hf_hub_download

    if Path(model).is_dir():
        if revision:
            raise InputError(f"--revision is for Hub models, and {model} is a folder. Drop it.")
        path, commit = Path(model) / "config.json", None
    else:
        try:
            path = Path(hf_hub_download(model, "config.json", revision=revision))
        except Exception as error:
            reason = " ".join(str(error).split())
            raise InputError(
                f"'{model}' is not a folder, and the Hub did not give its config.json: {reason} "
                "Check the name, the revision and your token."
            ) from None
        commit = path.parent.name
    try:
        fields = dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"Cannot read {path}: {error}. Give a folder with a model's config.json.") from None
    task = TaskEntry("", [], model, commit, fields)
    if fields.get("model_type") == "mistral" and "layer_types" in fields:
        fields["model_type"] = "ministral"  # as AutoConfig reads it
    if shrink:
        _configure_shrunk(task, overrides, trusted, str(path), notes)
    else:
        configure(task, overrides, trusted, str(path))
    return task


def _configure_shrunk(
    task: TaskEntry, overrides: dict[str, Any], trusted: bool, where: str, notes: list[str]
) -> None:
    """Switches are set first, since they decide what there is to shrink. Then all that was set is kept."""
    assert task.config is not None
    if task.config.pop("quantization_config", None):
        notes.append("--shrink dropped quantization_config, since its weights are not quantized.")
    switches = {n: v for n, v in overrides.items() if type(v) not in (int, list) or n == "architectures"}
    configure(task, switches, trusted, where)
    whole = copy.deepcopy(task.config)
    task.config = shrink_config(task, overrides, trusted)
    task.config |= {name: value for name, value in overrides.items() if name in whole}
    configure(task, overrides, trusted, where)
    notes.append(describe_changes(whole, task.config))


def configure(task: TaskEntry, overrides: dict[str, Any], trusted: bool, where: str) -> None:
    """Apply `--set`, turn dropout off, and write out every default, so that no later release changes one."""
    assert task.config is not None
    early = {name: value for name, value in overrides.items() if name in task.config}
    refuse_code(task.config | early, where, trusted)
    task.config |= early
    if task.config.get("quantization_config"):
        raise InputError(f"{where} describes a quantized model, which has no gradients. Use the original.")
    if (
        not task.config.get("auto_map")
        and task.config.get("model_type") not in import_transformers().CONFIG_MAPPING
    ):
        raise InputError(
            f"{where} has no model_type that transformers knows. Check it, or upgrade transformers."
        )
    known = make_config(task, trusted).to_dict()
    for name, value in overrides.items():
        path = name.split(".")
        if path[0] not in known and path[0] not in task.config:
            raise InputError(f"--set {name}: the config has no such key.{suggest(path[0], known)}")
        table = task.config
        for part in path[:-1]:
            table = table.setdefault(part, known.get(part) or {})
        table[path[-1]] = value
    refuse_code(task.config, where, trusted)
    if "num_hidden_layers" in overrides and "layer_types" not in overrides and task.config.get("layer_types"):
        layers = overrides["num_hidden_layers"]
        task.config["layer_types"] = (task.config["layer_types"] * layers)[:layers]
    text = make_config(task, trusted).to_json_string(use_diff=False)
    kept = {name: value for name, value in task.dropout.items() if name not in overrides}
    task.dropout = kept | dropout_in_config(json.loads(text))
    fields = _without_randomness(json.loads(text))
    task.config = {name: value for name, value in fields.items() if name not in _NOT_STORED}
    task.kind = task.kind or _kind(task.config, where)
    if task.config.get("is_encoder_decoder") or task.kind == "sequence_classification":
        _name_token(task.config, "pad_token_id", "eos_token_id")
    if task.config.get("is_encoder_decoder"):
        _name_token(task.config, "decoder_start_token_id", "bos_token_id")


def _name_token(config: dict[str, Any], name: str, substitute: str) -> None:
    """Many configs leave it to the training script, and the model cannot take a batch without it."""
    parts = [table for part in ("decoder", "text_config") if isinstance(table := config.get(part), dict)]
    found = (table.get(key) for key in (name, substitute) for table in (config, *parts))
    config[name] = next((token for token in found if type(token) is int), 0)
    for table in parts:
        if table.get(name, "") is None:
            table[name] = config[name]


def _without_randomness(fields: dict[str, Any]) -> dict[str, Any]:
    nested = {name: _without_randomness(value) for name, value in fields.items() if isinstance(value, dict)}
    zeros = {name: type(value)(0) for name, value in fields.items() if is_random_setting(name, value)}
    if "mask_time_prob" in fields:  # data2vec reads the switch, and does not declare it
        zeros["apply_spec_augment"] = False
    return fields | nested | zeros


def _kind(config: dict[str, Any], where: str) -> str:
    architectures, model_type = config.get("architectures") or [], config["model_type"]
    named, allowed = " ".join([*architectures, *(config.get("auto_map") or {})]), {}
    for name in (name for name, kind in TASKS.items() if not kind.from_case):
        task: Any = task_class(name)
        classes = [cls for found in classes_of(name, model_type).values() for cls in found]
        # Some causal tasks' classes are the whole model, with its towers. Only a head's name asks for text alone.
        is_named = task.head in named or (not TASKS[name].tokens and bool({*classes} & {*architectures}))
        if (classes or task.head in named) and (rank := task.preference(config, is_named)) is not None:
            allowed[name] = rank
    if not allowed:
        raise InputError(
            f"{where} describes a '{model_type}'{f' ({architectures[0]})' if architectures else ''}, which is not "
            "a language model, a classifier, or a model from images or speech to text. Name such a class with "
            "--set 'architectures=[\"NAME\"]', or record it with --case FILE.py:NAME."
        )
    return max(allowed, key=allowed.__getitem__)


def prefer_text(task: TaskEntry) -> None:
    """Rows of text alone go to a causal model as they are, though it could also take images."""
    model_type = (task.config or {})["model_type"]
    if task.kind == "image_text" and any(classes_of("causal_lm", model_type).values()):
        task.kind = "causal_lm"


def default_backend(model: Any, config: dict[str, Any]) -> str:
    # SDPA cannot soft-cap scores, and some releases of transformers drop the cap in silence.
    capped = any(value and name == "attn_logit_softcapping" for name, value in settings(config))
    return "sdpa" if model._supports_sdpa and not capped else "eager"


def _has_files(task: TaskEntry, patterns: tuple[str, ...]) -> bool:
    folder = Path(task.model or "")
    return task.revision is not None or any(any(folder.glob(pattern)) for pattern in patterns)


def has_weights(task: TaskEntry) -> bool:
    return _has_files(task, _WEIGHT_FILES)


def load_model(task: TaskEntry, trusted: bool, notes: list[str]) -> nn.Module:
    """In fp32 on the CPU. Whatever the checkpoint lacks comes from torch's seeded generator."""
    try:
        if not has_weights(task):
            notes.append(RANDOM_WEIGHTS)
            model = from_config(task, trusted, torch.float32, "eager")
            # A projector that starts at zero would hide the whole tower behind it.
            return randomize_vectors(model) if TASKS[task.kind].tokens else stir(model)
        model, loading = auto_class(task.kind, (task.config or {})["model_type"]).from_pretrained(
            task.model,
            revision=task.revision,
            config=make_config(task, trusted),
            dtype=torch.float32,
            attn_implementation="eager",
            trust_remote_code=trusted,
            output_loading_info=True,
        )
    except InputError:
        raise
    except Exception as error:
        raise cannot_load(task, error) from None
    if missing := sorted(loading["missing_keys"]):
        notes.append(f"The checkpoint lacks {len(missing)} tensors, so they are random, first {missing[0]}.")
    return model


def cannot_load(task: TaskEntry, error: Exception) -> InputError:
    reason = " ".join(str(error).split())
    return InputError(f"Cannot load the model {task.model}: {reason} Check its files and any --set.")


@torch.no_grad()
def randomize_vectors(model: nn.Module) -> nn.Module:
    """Biases of zero and norm weights of one would hide a bias added twice, or two norms swapped."""
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter.add_(torch.randn_like(parameter), alpha=0.05)
    return model


def load_tokenizer(task: TaskEntry, trusted: bool) -> Any | None:
    if not _has_files(task, _TOKENIZER_FILES):
        return None
    try:
        tokenizer = import_transformers().AutoTokenizer.from_pretrained(
            task.model, revision=task.revision, trust_remote_code=trusted
        )
    except (OSError, ValueError, TypeError, ImportError):
        return None
    # Without its files, transformers may return a tokenizer that has only special tokens.
    return tokenizer if len(tokenizer) > len(tokenizer.all_special_ids) + 1 else None
