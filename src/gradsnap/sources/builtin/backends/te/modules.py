"""Backends that put one Transformer Engine module in place of its twin from `twins`."""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from gradsnap.launch.tensor_parallel import gather, scatter
from gradsnap.sources.builtin.assembly import Blocks
from gradsnap.sources.builtin.backends.te import runtime, twins
from gradsnap.sources.builtin.context import Context
from gradsnap.sources.builtin.mesh import require_split

_COLUMN_SPLIT = ("*layernorm_qkv.weight", "*layernorm_qkv.bias", "*fc1_weight", "*fc1_bias")
_ROW_SPLIT = ("*proj.weight", "*fc2_weight")
_SEES_OWN_TOKENS = ("*layer_norm_weight", "*layer_norm_bias", "*proj.bias", "*fc2_bias")


class _Whole(nn.Module):
    """Takes and returns whole batch-first tensors, around a module that holds a part, sequence-first."""

    def __init__(
        self, layer: nn.Module, mesh: DeviceMesh, input_dim: int | None, output_dim: int | None
    ) -> None:
        super().__init__()
        self.layer, self._mesh, self._dims = layer, mesh, (input_dim, output_dim)

    def forward(self, x: Tensor) -> Tensor:
        x = x.transpose(0, 1).contiguous()
        y = self.layer(x if self._dims[0] is None else scatter(x, self._mesh, self._dims[0]).contiguous())
        return (y if self._dims[1] is None else gather(y, self._mesh, self._dims[1])).transpose(0, 1)


def _replace(model: nn.Module, context: Context, *, row: bool, main_grad: bool) -> nn.Module:
    te, mesh, mapping = runtime.start(context), context.mesh("tp"), context.mapping
    size, by_sequence = mesh.size(), "sp" in context.axes and mesh.size() > 1
    require_split(size, {"heads": twins.HEADS} | ({"tokens": twins.TOKENS} if by_sequence else {}))
    placement = {"params_dtype": context.weight_dtype, "device": context.device}
    options: dict[str, Any] = placement | {
        "bias": any(
            name.endswith(("fc1_bias", "proj.bias")) or name == "bias" for name, _ in model.named_parameters()
        ),
        "tp_group": mesh.get_group(),
        "tp_size": size,
        "sequence_parallel": by_sequence,
        "fuse_wgrad_accumulation": main_grad,
    }
    tokens = 0 if by_sequence else None
    dims, by_column, by_row, partial = (tokens, tokens), [*_COLUMN_SPLIT], [*_ROW_SPLIT], [*_SEES_OWN_TOKENS]
    if isinstance(model, twins.LayerNorm | twins.RMSNorm):
        layer = getattr(te, type(model).__name__)(
            twins.HIDDEN, eps=twins.EPS, dtype=context.weight_dtype, device=context.device
        )
        partial = ["*"]
    elif isinstance(model, twins.Linear) and row:
        layer = te.Linear(twins.HIDDEN, twins.HIDDEN, parallel_mode="row", **options)
        dims, by_row, partial = (2, tokens), ["layer.weight"], ["layer.bias"]
    elif isinstance(model, twins.Linear | twins.LayerNormLinear):
        layer = getattr(te, type(model).__name__)(
            twins.HIDDEN, twins.HIDDEN, parallel_mode="column", **options
        )
        dims, by_column = (tokens, 2), ["layer.weight", "layer.bias"]
    elif isinstance(model, twins.LayerNormMLP):
        layer = te.LayerNormMLP(twins.HIDDEN, twins.FEED_FORWARD, set_parallel_mode=True, **options)
    else:
        runtime.choose_attention(context, "")
        layer = te.TransformerLayer(
            twins.HIDDEN, twins.FEED_FORWARD, twins.HEADS, hidden_dropout=0.0, attention_dropout=0.0,
            fuse_qkv_params=True, set_parallel_mode=True, **options,
        )  # fmt: skip
    mapping.rename("layer.*", "*")
    for dim, names in enumerate((by_column, by_row)):
        for name in names:
            mapping.shard(name, dim=dim, rank=mesh.get_local_rank(), size=size)
    context.shared(Blocks).split_by_backend = True
    context.shared(Blocks).partial_gradients += partial if by_sequence else []
    if main_grad:
        context.hooks.before_step.append(functools.partial(_zero_main_grads, layer))
    whole = _Whole(layer, mesh, *dims)
    context.load_weights(whole)
    return whole


def _zero_main_grads(layer: nn.Module) -> None:
    for parameter in layer.parameters():
        if parameter.ndim > 1:  # only weight gradients are accumulated by the kernel
            parameter.main_grad = torch.zeros_like(parameter, dtype=torch.float32)  # type: ignore[attr-defined]


column = functools.partial(_replace, row=False, main_grad=False)
column_main_grad = functools.partial(_replace, row=False, main_grad=True)
row = functools.partial(_replace, row=True, main_grad=False)
row_main_grad = functools.partial(_replace, row=True, main_grad=True)
