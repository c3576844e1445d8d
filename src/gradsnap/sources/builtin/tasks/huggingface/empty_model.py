"""Build the Hugging Face model that a golden describes, with no weights in it yet."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as module_hooks

from gradsnap.environment import require_package
from gradsnap.errors import CouldNotRun, InputError, Unavailable
from gradsnap.golden.manifest import MANIFEST_NAME, TaskEntry
from gradsnap.golden.reader import Reader
from gradsnap.sources.builtin.tasks.huggingface.adapters import with_adapter
from gradsnap.sources.builtin.tasks.huggingface.config import refuse_code, refuse_huge_counts
from gradsnap.sources.builtin.tasks.task import task_class

# A config may ask for this many times the elements stored, since tied weights are built twice.
MAX_SIZE_RATIO = 4
_SIZE_SLACK = 2**24
_size_checked: set[str] = set()


def import_transformers() -> Any:
    require_package("transformers", "A built-in Hugging Face model")
    import transformers

    return transformers


def classes_of(kind: str, model_type: str) -> dict[str, tuple[str, ...]]:
    """For each Auto class of a task, by how its name ends, the classes that it has for a model type."""
    import_transformers()
    from transformers.models.auto import modeling_auto  # seconds to import, which `snap diff` must not pay

    task: Any = task_class(kind)
    tables = ((task.head, task.model_types), *task.other_heads)
    found = {head: getattr(modeling_auto, table).get(model_type, ()) for head, table in tables}
    return {head: (names,) if isinstance(names, str) else names for head, names in found.items()}


def auto_class(kind: str, model_type: str = "") -> Any:
    classes = classes_of(kind, model_type)
    return getattr(import_transformers(), f"AutoModel{max(classes, key=lambda head: bool(classes[head]))}")


def make_config(task: TaskEntry, trusted: bool) -> Any:
    # Fields are kept as transformers writes them, with infinity as {"__float__": "Infinity"}.
    transformers = import_transformers()
    fields = transformers.PreTrainedConfig._decode_special_floats(task.config or {})  # a deep copy
    if fields.get("auto_map") and trusted:
        found = transformers.AutoConfig.from_pretrained(
            task.model, revision=task.revision, trust_remote_code=True
        )
        config = type(found).from_dict(fields)
        config.name_or_path = task.model
        return config
    if fields.get("model_type") not in transformers.CONFIG_MAPPING:
        raise Unavailable(
            f"transformers {transformers.__version__} has no model type '{fields.get('model_type')}'. "
            "Upgrade it."
        )
    try:
        return transformers.CONFIG_MAPPING[fields["model_type"]].from_dict(fields)
    except Exception as error:
        raise InputError(f"transformers rejects the model's config: {error}. Correct the config.") from None


def from_config(
    task: TaskEntry, trusted: bool, dtype: torch.dtype, attention: str, eager_experts: bool = False
) -> Any:
    options: dict[str, Any] = {"dtype": dtype, "attn_implementation": attention, "trust_remote_code": trusted}
    if eager_experts:
        options["experts_implementation"] = "eager"
    if trusted and task.revision:
        options["code_revision"] = task.revision
    config = make_config(task, trusted)
    return auto_class(task.kind, config.model_type).from_config(config, **options)


def build_empty(
    reader: Reader, trusted: bool, dtype: torch.dtype, attention: str, eager_experts: bool
) -> nn.Module:
    """Parameters are on the meta device. Buffers are real, for only the model's code can compute them."""
    manifest = reader.manifest
    check_config(reader, trusted)
    # In deterministic mode torch would fill each parameter on the host, just before it is dropped.
    determinism: Any = torch.utils.deterministic
    fills, determinism.fill_uninitialized_memory = determinism.fill_uninitialized_memory, False
    try:
        with module_hooks.register_module_parameter_registration_hook(_to_meta):
            return with_adapter(
                from_config(manifest.task, trusted, dtype, attention, eager_experts), manifest.task
            )
    except ImportError as error:
        raise Unavailable(f"Attention '{attention}' cannot be loaded: {error}") from None
    except ValueError as error:
        reason = str(error).split(". ")[0]
        raise CouldNotRun(f"{reason}. Use --backend {manifest.task.default_backend}.") from None
    finally:
        determinism.fill_uninitialized_memory = fills


def check_config(reader: Reader, trusted: bool) -> None:
    """Refuse a config that names code, or that asks for a model far larger than the stored weights."""
    manifest, where = reader.manifest, str(reader.folder / MANIFEST_NAME)
    refuse_code(manifest.task.config or {}, where, trusted)
    if not manifest.digest or manifest.digest in _size_checked:  # a golden being recorded has no digest
        return
    stored = [math.prod(manifest.tensors[key].shape) for key in manifest.keys("weight", "buffer")]
    refuse_huge_counts(manifest.task.config or {}, where, len(stored), sum(stored))
    limit, seen = MAX_SIZE_RATIO * sum(stored) + _SIZE_SLACK, dict[int, Tensor]()
    total = 0

    def count(module: nn.Module, name: str, tensor: Tensor | None) -> None:
        nonlocal total
        if tensor is not None and id(tensor) not in seen:
            seen[id(tensor)] = tensor
            total += tensor.numel()
        if total > limit or len(seen) > MAX_SIZE_RATIO * len(stored) + 1000:
            raise InputError(
                f"The config in {where} asks for a model over {MAX_SIZE_RATIO} times the size of the weights "
                "that are stored, which is the limit. Fetch the golden again, or record it again."
            )

    with (
        module_hooks.register_module_parameter_registration_hook(count),
        module_hooks.register_module_buffer_registration_hook(count),
        torch.device("meta"),
    ):
        try:
            with_adapter(from_config(manifest.task, trusted, torch.float32, "eager"), manifest.task)
        except (InputError, CouldNotRun):
            raise
        except (ImportError, OSError) as error:  # this machine's lack, and not the golden's fault
            raise Unavailable(f"The model in {where} cannot be built here: {error}") from None
        except Exception as error:
            raise InputError(
                f"The config in {where} builds no model: {error!r}. Record the golden again."
            ) from None
    _size_checked.add(manifest.digest)


def _to_meta(module: nn.Module, name: str, parameter: nn.Parameter | None) -> Any:
    if parameter is None or parameter.is_meta:
        return None  # unchanged, which keeps a tie
    return nn.Parameter(parameter.to("meta"), parameter.requires_grad)
