"""Bugs to plant in other people's trainers, each as one edit of one file. Model-labelled.

A bug's module is the innermost whose own code has it. If several have it, that is the first to run in its direction.
"""

# ruff: noqa: E501
from typing import NamedTuple

# For a bug in a backward pass, appended to the file.
FAULTY_FUNCTION = """

import torch


class Passed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, values):
        return values.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 1.1
"""


class Bug(NamedTuple):
    trainer: str
    layout: str
    phase: str
    name: str
    module: str | None  # None outside the model, and in its root
    file: str  # as it is imported
    old: str  # its last occurrence is replaced
    new: str
    has_line: bool = True  # a wrong constant in a constructor is on no line that a step runs

    def plant(self, source):
        """The edited source, and the number of the line that has the bug."""
        before, found, after = source.rpartition(self.old)
        assert found, f"{self.file} has no {self.old!r}"
        if "Passed" in self.new:
            edited = before + self.new + after + FAULTY_FUNCTION
            return edited, edited.count("\n")
        lines = self.new.split("\n")
        changed = next(number for number, line in enumerate(lines) if line.strip() != self.old)
        return before + self.new + after, before.count("\n") + 1 + changed


_LLAMA, _LOSS = "transformers.models.llama.modeling_llama", "transformers.loss.loss_utils"
_DEMO, _TITAN = "lightning.pytorch.demos.transformer", "torchtitan.models.llama3.model.model"
_CORE = "megatron.core."
_ATTENTION, _LAYERS = _CORE + "transformer.dot_product_attention", _CORE + "tensor_parallel.layers"
_NEXT = "\n        "

# fmt: off
BUGS = [
    Bug("trainer", "ddp", "forward", "queries_scaled_in_one_layer", "model.layers.1.self_attn", _LLAMA,
        "cos, sin = position_embeddings",
        f"cos, sin = position_embeddings{_NEXT}query_states = query_states * 1.05 if self.layer_idx else query_states"),
    Bug("trainer", "ddp", "forward", "rotation_reversed", "model.layers.0.self_attn", _LLAMA,
        "torch.cat((-x2, x1), dim=-1)", "torch.cat((x2, -x1), dim=-1)"),
    Bug("trainer", "ddp", "forward", "heads_not_moved_back", "model.layers.0.self_attn", _LLAMA,
        "attn_output.reshape(*input_shape, -1)", "attn_output.transpose(1, 2).reshape(*input_shape, -1)"),
    Bug("trainer", "accumulate", "forward", "epsilon_outside_the_root", "model.layers.0.input_layernorm", _LLAMA,
        "* torch.rsqrt(variance + self.variance_epsilon)", "/ (variance.sqrt() + self.variance_epsilon)"),
    Bug("trainer", "accumulate", "forward", "sines_scaled", "model.rotary_emb", _LLAMA,
        "emb.sin() * self.attention_scaling", "emb.sin() * 1.02"),
    Bug("trainer", "ddp", "backward", "gate_detached", "model.layers.1.mlp", _LLAMA,
        "self.act_fn(self.gate_proj(x)) *", "self.act_fn(self.gate_proj(x)).detach() *"),
    Bug("trainer", "accumulate", "backward", "variance_detached", "model.norm", _LLAMA,
        "hidden_states.pow(2).mean(", "hidden_states.detach().pow(2).mean("),
    Bug("trainer", "ddp", "loss", "labels_smoothed", None, _LOSS,
        "ignore_index=ignore_index, reduction=reduction)", "ignore_index=ignore_index, reduction=reduction, label_smoothing=0.1)"),
    Bug("trl", "ddp", "forward", "gate_and_up_swapped", "model.layers.0.mlp", _LLAMA,
        "self.act_fn(self.gate_proj(x)) * self.up_proj(x)", "self.act_fn(self.up_proj(x)) * self.gate_proj(x)"),
    Bug("trl", "accumulate", "forward", "norm_skipped", "model.layers.0", _LLAMA,
        "hidden_states = self.mlp(hidden_states)", "hidden_states = self.mlp(residual)"),
    Bug("trl", "accumulate", "backward", "values_gradient_scaled", "model.layers.1.self_attn", _LLAMA,
        "self.v_proj(hidden_states).view", "Passed.apply(self.v_proj(hidden_states)).view"),
    Bug("trl", "accumulate", "backward", "residual_detached", "model.layers.1", _LLAMA,
        "hidden_states = residual + hidden_states", "hidden_states = residual.detach() + hidden_states"),
    Bug("lightning", "ddp", "forward", "embeddings_not_scaled", None, _DEMO,
        "self.embedding(target) * math.sqrt(self.ninp)", "self.embedding(target) * 1.0"),
    Bug("lightning", "ddp", "forward", "positions_subtracted", "pos_encoder", _DEMO, "x + self.pe[", "x - self.pe["),
    Bug("lightning", "accumulate", "backward", "decoder_input_scaled", None, _DEMO,
        "self.decoder(output)", "self.decoder(Passed.apply(output))"),
    Bug("lightning", "ddp", "loss", "temperature", None, _DEMO,
        "F.log_softmax(output, dim=-1)", "F.log_softmax(output / 1.1, dim=-1)"),
    Bug("nanogpt", "accumulate", "forward", "not_causal", "transformer.h.0.attn", "model", "is_causal=True", "is_causal=False"),
    Bug("nanogpt", "accumulate", "forward", "keys_and_queries_swapped", "transformer.h.0.attn", "model",
        "attention(q, k, v,", "attention(k, q, v,"),
    Bug("nanogpt", "accumulate", "forward", "other_epsilon", "transformer.h.0.ln_1", "model", "1e-5)", "1e-6)"),
    Bug("nanogpt", "accumulate", "forward", "tokens_shifted", "transformer.h.0.mlp", "model",
        "x = self.gelu(x)", "x = self.gelu(x).roll(1, 1)"),
    Bug("nanogpt", "accumulate", "forward", "positions_reversed", None, "model",
        "self.transformer.wpe(pos)", "self.transformer.wpe(pos.flip(0))"),
    Bug("nanogpt", "accumulate", "backward", "hook_halves_keys", "transformer.h.1.attn", "model",
        "if self.flash:", "k.requires_grad and k.register_hook(lambda gradient: gradient / 2)" + _NEXT + "if self.flash:"),
    Bug("nanogpt", "accumulate", "backward", "norm_weights_gradient_scaled", "transformer.ln_f", "model",
        "self.weight.shape, self.weight,", "self.weight.shape, Passed.apply(self.weight),"),
    Bug("torchtitan", "tp", "forward", "gelu_for_silu", "layers.0.feed_forward", _TITAN, "F.silu(self.w1", "F.gelu(self.w1"),
    Bug("torchtitan", "tp", "forward", "keys_rotated_backwards", "layers.0.attention", _TITAN,
        "xk_ * freqs_cis)", "xk_ * freqs_cis.conj())"),
    Bug("torchtitan", "tp", "forward", "residual_from_the_input", "layers.0", _TITAN,
        "out = h + self.feed_forward", "out = x + self.feed_forward"),
    Bug("torchtitan", "pp", "forward", "last_norm_scaled", None, _TITAN, "h = self.norm(h) if", "h = self.norm(h) * 1.1 if"),
    Bug("torchtitan", "tp", "backward", "keys_detached", "layers.1.attention", _TITAN,
        "xk = xk.transpose(1, 2)", "xk = xk.transpose(1, 2) * 0.5 + xk.detach().transpose(1, 2) * 0.5"),
    Bug("torchtitan", "pp", "backward", "up_gradient_scaled", "layers.1.feed_forward", _TITAN,
        "* self.w3(x))", "* Passed.apply(self.w3(x)))"),
    Bug("torchtitan", "tp", "loss", "logits_capped", None, "torchtitan.components.loss",
        "pred.flatten(0, 1).float(),", "pred.flatten(0, 1).float().clamp(max=1),"),
    Bug("megatron", "tp", "forward", "other_rotary_base", "rotary_pos_emb", _CORE + "models.common.embeddings.rotary_pos_embedding",
        "if rope_scaling:", "self.inv_freq = self.inv_freq ** 0.99" + _NEXT + "if rope_scaling:", has_line=False),
    Bug("megatron", "tp", "forward", "softmax_scale", "decoder.layers.0.self_attention.core_attention", _ATTENTION,
        "alpha=self.softmax_scale,", "alpha=self.softmax_scale * 1.1,"),
    Bug("megatron", "tp", "forward", "partial_sums_not_reduced", "decoder.layers.0.self_attention.linear_proj", _LAYERS,
        "reduce_from_tensor_model_parallel_region(output_parallel, group=self.tp_group)", "output_parallel * 1"),
    Bug("megatron", "pp", "forward", "gate_offset_in_the_last_stage", "decoder.layers.1.mlp", _CORE + "transformer.mlp",
        "x_glu, x_linear = torch.chunk(x, 2, dim=-1)", "x_glu, x_linear = torch.chunk(x + 0.1 * torch.distributed.get_rank(), 2, dim=-1)"),
    Bug("megatron", "tp", "backward", "probabilities_gradient_scaled", "decoder.layers.1.self_attention.core_attention", _ATTENTION,
        "torch.bmm(attention_probs,", "torch.bmm(Passed.apply(attention_probs),"),
    Bug("megatron", "pp", "backward", "residual_gradient_scaled", "decoder.layers.1", _CORE + "fusions.fused_bias_dropout",
        "out = residual + out", "out = Passed.apply(residual) + out"),
    Bug("megatron", "tp", "backward", "input_gradient_scaled", "output_layer", _LAYERS,
        "grad_input = grad_output.matmul(weight)", "grad_input = grad_output.matmul(weight) * 1.1"),
]
# fmt: on
