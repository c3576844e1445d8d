"""Split a model's layers as its plan in transformers says, with transformers' own code for the unusual styles."""

import contextlib
import functools
import inspect
import math
import re
import traceback
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from gradsnap.environment import package_version
from gradsnap.errors import CouldNotRun
from gradsnap.observe.structure import find_blocks
from gradsnap.sources.builtin.assembly import Blocks
from gradsnap.sources.builtin.context import Context
from gradsnap.sources.builtin.mesh import require_split
from gradsnap.sources.builtin.strategies.sp import split_sequence_in_block

# transformers has no plan for ESM, BERT and their kin, which share these names.
_ENCODER_PLAN = {
    **{f"attention.self.{name}": "colwise" for name in ("query", "key", "value")},
    "intermediate.dense": "colwise",
    "output.dense": "rowwise",
}
_NOT_THEIR_PLAN = (
    "The heads' norms had their gradients summed once, as gradsnap does it. transformers' own tensor parallelism "
    "sums them after each micro-batch, so this run does not vouch for it."
)
_HEAD_NORM = "replicated_with_grad_allreduce"
_KEY_PROJECTIONS = ("k_proj", "key", "qkv_proj", "query_key_value")


def planned_styles(model: nn.Module, plan: dict[str, str]) -> dict[str, str]:
    """The modules and parameters that `plan` names, each with its style."""
    found = {}
    for name, _ in (*model.named_modules(), *model.named_parameters()):
        parts = ["*" if part.isdigit() else part for part in name.split(".")]
        endings = (".".join(parts[start:]) for start in range(len(parts)))
        if style := next((plan[ending] for ending in endings if ending in plan), None):
            found[name] = style
    return found


def library_style(name: str) -> Any:
    """None if this release of transformers has no such style."""
    try:
        from transformers.distributed.tensor_parallel import ALL_PARALLEL_STYLES
    except ImportError:
        return None
    return ALL_PARALLEL_STYLES.get(name)


def split_layers(model: Any, context: Context, mesh: DeviceMesh, sequence_parallel: bool) -> None:
    # Experts stay whole where they are another axis's to split, or see only a part of the sequence.
    styles = _styles(model, whole_experts=sequence_parallel or context.sizes["ep"] > 1)
    modules, partial = dict(model.named_modules()), context.shared(Blocks).partial_gradients
    config = model.config.get_text_config() if hasattr(model.config, "get_text_config") else model.config
    if sequence_parallel:
        _require_plain_blocks(model, styles)
    require_split(mesh.size(), _counts(config, styles, modules))
    # Parameters first: a module's style may look at how they are split.
    for name, style in sorted(styles.items(), key=lambda item: item[0] in modules):
        module = modules.get(name)
        if style == _HEAD_NORM:
            # Summed once. transformers sums the whole gradient again after each micro-batch.
            partial += [name, f"{name}.*"]
            context.notes.append(_NOT_THEIR_PLAN)
        elif style == "colwise" and isinstance(module, nn.Linear):
            parallelize_module(module, mesh, ColwiseParallel(), src_data_rank=None)
        elif style == "rowwise" and isinstance(module, nn.Linear):
            output = Shard(1) if sequence_parallel else Replicate()
            parallelize_module(module, mesh, RowwiseParallel(output_layouts=output), src_data_rank=None)
            # DTensor's local tensor cannot be written to, and some models add to this one in place.
            module.register_forward_hook(lambda module, args, summed: summed.clone())
        else:
            _apply_library_style(style, name, modules, mesh, config)
    for name in (name for name in styles if name.endswith(".attention.self.query")):
        attention = modules[name.removesuffix(".query")]  # BERT's older kin reshape by these counts
        for count in {"num_attention_heads", "all_head_size"} & vars(attention).keys():
            setattr(attention, count, getattr(attention, count) // mesh.size())
    prefix, blocks = find_blocks(model)
    if sequence_parallel:
        for index, block in enumerate(blocks):
            columns = [
                name for name, style in _within(styles, f"{prefix}.{index}").items() if style == "colwise"
            ]
            partial += [f"{prefix}.{index}.{name}" for name in split_sequence_in_block(block, columns, mesh)]
    context.hooks.around_forward.append(
        functools.partial(_explain_misfit, type(model).__name__, sequence_parallel)
    )


def _within(styles: dict[str, str], prefix: str) -> dict[str, str]:
    return {name[len(prefix) + 1 :]: style for name, style in styles.items() if name.startswith(f"{prefix}.")}


def _styles(model: Any, whole_experts: bool) -> dict[str, str]:
    config, prefix = getattr(model, "config", None), find_blocks(model)[0]
    plan = (getattr(config, "base_model_tp_plan", None) or {}) | (getattr(model, "tp_plan", None) or {})
    styles = planned_styles(model, plan)
    if not _within(styles, prefix):
        styles = {
            n: style for n, style in planned_styles(model, _ENCODER_PLAN).items() if n.startswith(prefix)
        }
        styles = styles if _is_plain_encoder(model, styles) else {}
    if not styles and (named := [name for name in plan if "*" in name]):
        raise CouldNotRun(
            f"The tensor-parallel plan in transformers splits layers such as {named[0]}, and this config of "
            f"{type(model).__name__} has none of them. Record one that has, or plug in your own with "
            "--strategy FILE.py:NAME."
        )
    if config is None or not styles:
        raise CouldNotRun(
            f"{type(model).__name__} has no tensor-parallel plan for its layers in transformers "
            f"{package_version('transformers')}. Plug in your own with --strategy FILE.py:NAME."
        )
    getters = (getattr(model, f"get_{end}_embeddings", lambda: None) for end in ("input", "output"))
    ends = {getter() for getter in getters}  # these are split by vocabulary, along with the loss
    skipped = {name for name, module in model.named_modules() if module in ends}
    return {
        name: style
        for name, style in styles.items()
        if name not in skipped and not (whole_experts and "experts" in name.split("."))
    }


def _is_plain_encoder(model: nn.Module, styles: dict[str, str]) -> bool:
    """Whether the attention is three projections and no more. Anything else in it would see only some heads."""
    owners = [name.removesuffix(".query") for name in styles if name.endswith(".query")]
    inside = (
        f"{owner}.{name}".rpartition(".")[0]
        for owner in owners
        for name, _ in model.get_submodule(owner).named_parameters()
    )
    linear = all(isinstance(model.get_submodule(name), nn.Linear) for name in styles)
    return bool(owners) and linear and all(name in styles for name in inside)


def _require_plain_blocks(model: nn.Module, styles: dict[str, str]) -> None:
    prefix, blocks = find_blocks(model)
    for index, block in enumerate(blocks):
        own = _within(styles, f"{prefix}.{index}")
        columns = {name.rpartition(".")[0] for name, style in own.items() if style == "colwise"}
        rows = tuple(f"{owner}." for owner in columns)
        # Whatever is not split sees only a part of the sequence, so it must work token by token.
        mixes = any(
            re.search("attention|attn|conv|mamba|mixer|delta|recurrent", type(module).__name__.lower())
            and not re.search("norm", type(module).__name__.lower())
            and not any(f"{owner}.".startswith(f"{name}.") for owner in columns)
            and not name.startswith(rows)
            for name, module in block.named_modules()
            if name
        )
        if (
            mixes
            or "" in columns
            or not {"colwise", "rowwise"} <= {*own.values()} <= {"colwise", "rowwise", _HEAD_NORM}
        ):
            raise CouldNotRun(
                f"sp needs blocks made of plain column and row splits, and {type(block).__name__} is not. "
                "Use --strategy tp."
            )


def _counts(config: Any, styles: dict[str, str], modules: dict[str, nn.Module]) -> dict[str, int]:
    """What the ranks must divide."""
    columns = {name: modules.get(name) for name, style in styles.items() if style == "colwise"}
    counts: dict[str, int] = {}
    for layer in getattr(config, "per_layer_config", None) or [config]:
        heads = getattr(layer, "num_attention_heads", None)
        if heads and any(re.search("attn|attention|mixer", name) for name in columns):
            counts["heads"] = math.gcd(heads, counts.get("heads", 0))
        if heads and any(name.rpartition(".")[2] in _KEY_PROJECTIONS for name in columns):
            key_heads = getattr(layer, "num_key_value_heads", None) or heads
            counts["key-value heads"] = math.gcd(key_heads, counts.get("key-value heads", 0))
    linears = {name: module for name, module in columns.items() if isinstance(module, nn.Linear)}
    return counts | {f"outputs of {name}": linear.out_features for name, linear in linears.items()}


def _apply_library_style(
    style_name: str, name: str, modules: dict[str, Any], mesh: DeviceMesh, config: Any
) -> None:
    if (style := library_style(style_name)) is None:
        raise CouldNotRun(
            f"The plan splits {name} as '{style_name}', which needs code that transformers "
            f"{package_version('transformers')} does not have there. Upgrade it."
        )

    def call(method: Callable[..., Any], *args: Any) -> None:
        known = {"config": config, "mesh_manager": _UnitMeshes(mesh)}  # later releases ask for these
        method(*args, **{key: v for key, v in known.items() if key in inspect.signature(method).parameters})

    owner, _, own_name = name.rpartition(".")
    module = modules.get(name, modules[owner])
    parameters = [*dict(module.named_parameters(recurse=False))] if name in modules else [own_name]
    try:
        for parameter in parameters:
            style.validate_param(module, parameter, mesh, parameter_name=name)
            call(style.shard_param, module, parameter, mesh)
        if name in modules:
            if style_name == "mla_kv_a_proj":
                module.config = config  # where earlier releases look for it
            call(style.install_forward, module, mesh)
    except ValueError as error:
        raise CouldNotRun(f"transformers cannot split {name} as its plan says: {error}") from None


class _UnitMeshes:
    """What a style asks of transformers' mesh manager: the ranks as groups that each hold whole heads."""

    def __init__(self, mesh: DeviceMesh) -> None:
        self._mesh = mesh

    def get_unit_mesh(self, units: int) -> DeviceMesh:
        return _unit_mesh(self._mesh, math.gcd(units, self._mesh.size()))


@functools.cache
def _unit_mesh(mesh: DeviceMesh, groups: int) -> DeviceMesh:
    return mesh._unflatten(0, (groups, mesh.size() // groups), ("tp_units", "tp_replicas"))


@contextlib.contextmanager
def _explain_misfit(model_name: str, sequence_parallel: bool) -> Iterator[None]:
    """A model that cannot run on its plan's parts gives nothing to compare. Say where it stopped."""
    try:
        yield
    except RuntimeError as error:
        frames = [
            frame for frame in traceback.extract_tb(error.__traceback__) if "modeling_" in frame.filename
        ]
        if not frames or not re.search("shape|size|DTensor", str(error)):
            raise
        where = f"{frames[-1].filename.rpartition('/')[2]}:{frames[-1].lineno}"
        parts = (
            "a part of the sequence, as sp needs"
            if sequence_parallel
            else "the parts that its plan leaves a rank"
        )
        raise CouldNotRun(
            f"{model_name}'s own code does not run on {parts}. At {where}: {str(error).splitlines()[0].rstrip('.')}. "
            "Plug in your own with --strategy FILE.py:NAME."
        ) from None
