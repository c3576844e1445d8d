"""What the `te` and `te-layer` backends share: they replace a Hugging Face model's layers, and keep the rest."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from gradsnap.errors import CouldNotRun, Unavailable
from gradsnap.observe.structure import find_blocks
from gradsnap.sources.builtin.assembly import Blocks
from gradsnap.sources.builtin.backends.spans import Spans, provide_spans
from gradsnap.sources.builtin.backends.te import runtime
from gradsnap.sources.builtin.backends.te.architectures import Architecture, describe, layer_mapping
from gradsnap.sources.builtin.context import Context
from gradsnap.sources.builtin.mesh import require_split

_NO_HF_ATTENTION = "gradsnap_transformer_engine"


class Block(nn.Module):
    """Takes a Hugging Face layer's arguments, and runs sequence-first or packed, as Transformer Engine does."""

    def __init__(self, te: Any, architecture: Architecture, index: int, context: Context) -> None:
        super().__init__()
        self.architecture = architecture
        self.window = architecture.windows[index]
        self.backend_name = context.run.backend
        self.splits_context = context.sizes["cp"] > 1
        self.comm_type = context.run.cp_comm
        tp = context.sizes["tp"]
        self.tensor_parallel = {
            "tp_group": context.mesh("tp").get_group() if tp > 1 else None,
            "tp_size": tp,
            "sequence_parallel": tp > 1 and "sp" in context.axes,
        }
        self.module_options = {**self.tensor_parallel, "params_dtype": context.weight_dtype, "device": "meta"}

    def compute(self, hidden: Tensor, rotation: tuple[Tensor, Tensor], spans: Spans) -> Tensor:
        """`hidden` and both tables are [sequence, batch, ...], or [tokens, ...] when packed."""
        raise NotImplementedError

    def forward(
        self, hidden_states: Tensor, *args: Any, position_embeddings: Any, spans: Spans, **kwargs: Any
    ) -> Tensor:
        def arrange(values: Tensor) -> Tensor:
            return values[0] if spans.packed else values.transpose(0, 1).contiguous()

        cos, sin = position_embeddings
        try:
            output = self.compute(arrange(hidden_states), (arrange(cos), arrange(sin)), spans)
        except ValueError as error:
            if "No dot product attention backend" not in str(error):
                raise
            raise Unavailable(self._no_kernel(hidden_states.dtype, spans)) from None
        if spans.packed and spans.has_gaps and runtime.selected_kernel() == "unfused":
            raise Unavailable(
                "Transformer Engine's unfused kernel ignores gaps in a pack. Drop --pack-multiple."
            )
        return output[None] if spans.packed else output.transpose(0, 1).contiguous()

    def _no_kernel(self, dtype: torch.dtype, spans: Spans) -> str:
        facts = [str(dtype).removeprefix("torch."), f"head size {self.architecture.head_size}"]
        if spans.packed:
            facts.append("packed with gaps" if spans.has_gaps else "packed")
        if self.splits_context:
            facts.append("context parallel")
        if self.window:
            facts.append("a sliding window")
        return (
            f"{self.backend_name} has no attention kernel for this input ({', '.join(facts)}). Only the unfused "
            "kernel has fp32, it takes no gaps and no context parallelism, and flash needs the flash-attn package."
        )

    def attention_arguments(self, spans: Spans) -> tuple[str, dict[str, Any]]:
        """The mask type, and the keyword arguments that DotProductAttention and TransformerLayer share."""
        causal = not self.architecture.is_esm
        mask_type = "padding_causal" if causal else "padding"
        windowed = self.window is not None and self.window < spans.max_length
        arguments: dict[str, Any] = {"window_size": ((self.window or 0) - 1, 0)} if windowed else {}
        if self.splits_context:
            self._check_context_parallel(spans, windowed)
        if spans.packed:
            for side in ("q", "kv"):
                arguments[f"cu_seqlens_{side}"] = spans.real_offsets
                arguments[f"max_seqlen_{side}"] = spans.max_length
                if spans.has_gaps or self.splits_context:
                    arguments[f"cu_seqlens_{side}_padded"] = spans.offsets
            return mask_type, arguments | {"pad_between_seqs": spans.has_gaps}
        if self.splits_context:
            return "causal", arguments  # no real token sees the padding on its right
        return mask_type, arguments | {"attention_mask": ~spans.real[:, None, None, :]}

    def _check_context_parallel(self, spans: Spans, windowed: bool) -> None:
        who = f"Transformer Engine's {self.comm_type} context parallelism"
        version = runtime.installed_version()
        if spans.packed and self.comm_type == "all_gather" and not runtime.gathers_packed_input(version):
            raise CouldNotRun(
                f"{who} takes packed input from 2.18 on, and this is {version}. Use --cp-comm p2p or a2a."
            )
        if not spans.packed and self.architecture.is_esm:
            raise CouldNotRun(f"{who} takes a padding mask only on packed input. Use --layout packed.")
        if windowed and self.comm_type == "p2p":
            raise CouldNotRun(f"{who} has no sliding window. Use --cp-comm a2a.")


def replace_layers(
    model: Any,
    context: Context,
    make: Callable[[Any, Architecture, int, Context], Block],
    own_names: dict[str, str],
) -> nn.Module:
    from transformers import AttentionInterface

    architecture = describe(getattr(model, "config", None))
    te = runtime.start(context)
    runtime.choose_attention(context, context.run.backend.partition(":")[2])
    tp, cp = context.sizes["tp"], context.sizes["cp"]
    heads = {"heads": architecture.heads, "key-value heads": architecture.kv_heads}
    require_split(tp, heads | {"feed-forward units": architecture.intermediate})
    if context.run.cp_comm == "a2a":
        require_split(tp * cp, heads)
    prefix, layers = find_blocks(model)
    for index in range(len(layers)):
        layers[index] = make(te, architecture, index, context)
    if cp > 1:
        group, stream = context.mesh("cp").get_group(), torch.cuda.Stream()
        for module in model.modules():
            if isinstance(module, te.DotProductAttention):
                module.set_context_parallel_group(
                    group, dist.get_process_group_ranks(group), stream, context.run.cp_comm
                )
    # transformers builds no mask for an implementation that it does not know. No layer is left to call this one.
    AttentionInterface.register(_NO_HF_ATTENTION, Block.compute)
    model.config._attn_implementation = _NO_HF_ATTENTION
    provide_spans(model, context)
    context.mapping = layer_mapping(architecture, prefix, own_names, context.coordinate("tp"), tp)
    context.shared(Blocks).split_by_backend = True
    context.shared(Blocks).checkpoint = lambda block, *args, **kwargs: te.checkpoint(
        block, *args, use_reentrant=False, **kwargs
    )
    context.shared(Blocks).partial_gradients += _partial_gradients(own_names, "sp" in context.axes)
    return model


def _partial_gradients(own_names: dict[str, str], sequence_parallel: bool) -> list[str]:
    """Replicated parameters that see only a rank's own heads, or only its own tokens."""
    names = [f"{own_names[role]}weight" for role in ("q_norm", "k_norm")]
    if sequence_parallel:
        norms = ("attention_norm", "mlp_norm")
        names += [f"{own_names[role]}{kind}" for role in norms for kind in ("weight", "bias")]
        names += [f"{own_names[role]}bias" for role in ("proj", "fc2")]
    return [f"*.{name}" for name in names]
