"""A Llama golden against Megatron-Core's GPTModel, with no mapping rule written by hand.

    torchrun --standalone --nproc-per-node 8 examples/megatron_core.py goldens/tiny-llama

Tensor 2 with sequence parallelism, pipeline 2, the other ranks data parallel, and the distributed optimizer.
It needs megatron-core, Transformer Engine and one GPU, which the ranks share if there are no more.
"""

import argparse
import os

import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.models.gpt import GPTModel, gpt_layer_specs
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer import TransformerConfig
from torch.nn import functional

import gradsnap

parser = argparse.ArgumentParser()
parser.add_argument("golden")
parser.add_argument("--tensor", type=int, default=2)
parser.add_argument("--pipeline", type=int, default=2)
parser.add_argument("--dtype", choices=["fp32", "bf16-mixed"], default="fp32")
parser.add_argument("--bug", action="store_true", help="Leave out a norm's sum over the sequence's parts.")
args = parser.parse_args()

os.environ.update(NVIDIA_TF32_OVERRIDE="0", CUDA_DEVICE_MAX_CONNECTIONS="1")
if torch.cuda.device_count() < int(os.environ["WORLD_SIZE"]):  # NCCL refuses two ranks of one host on a card
    os.environ.update(NCCL_HOSTID=os.environ["RANK"], NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
dist.init_process_group("nccl")

parallel_state.initialize_model_parallel(args.tensor, args.pipeline)
tensor_parallel.model_parallel_cuda_manual_seed(0)
golden = gradsnap.load(args.golden)
reference = golden.build_model()
llama, low = reference.config, args.dtype != "fp32"
dtype = torch.bfloat16 if low else torch.float32
config = TransformerConfig(
    num_layers=llama.num_hidden_layers, hidden_size=llama.hidden_size, ffn_hidden_size=llama.intermediate_size,
    num_attention_heads=llama.num_attention_heads, num_query_groups=llama.num_key_value_heads,
    kv_channels=llama.head_dim, normalization="RMSNorm", layernorm_epsilon=llama.rms_norm_eps,
    gated_linear_unit=True, activation_func=functional.silu, add_bias_linear=False, hidden_dropout=0,
    attention_dropout=0, tensor_model_parallel_size=args.tensor, sequence_parallel=args.tensor > 1,
    pipeline_model_parallel_size=args.pipeline, bf16=low, params_dtype=dtype, pipeline_dtype=dtype,
    calculate_per_token_loss=True,
)  # fmt: skip
padding = -llama.vocab_size % args.tensor
model = GPTModel(
    config, gpt_layer_specs.get_gpt_layer_with_transformer_engine_spec(), llama.vocab_size + padding,
    llama.max_position_embeddings, pre_process=parallel_state.is_pipeline_first_stage(),
    post_process=parallel_state.is_pipeline_last_stage(), parallel_output=False, position_embedding_type="rope",
    rotary_base=llama.rope_parameters["rope_theta"], share_embeddings_and_output_weights=llama.tie_word_embeddings,
).to("cuda", dtype)  # fmt: skip


@torch.no_grad()
def convert(source, target):
    """Your own converter goes here. gradsnap reads the rules off what it loaded."""

    def share(weight, dim=0):
        return weight.chunk(args.tensor, dim)[parallel_state.get_tensor_model_parallel_rank()]

    def vocabulary(weight):
        return share(functional.pad(weight, (0, 0, 0, padding)))

    if target.pre_process:
        target.embedding.word_embeddings.weight.copy_(vocabulary(source.model.embed_tokens.weight))
    if target.post_process:
        target.decoder.final_layernorm.weight.copy_(source.model.norm.weight)
        if target.output_layer.weight is not None:
            target.output_layer.weight.copy_(vocabulary(source.lm_head.weight))
    for layer in target.decoder.layers:
        own, mlp = layer.self_attention, layer.mlp
        block = source.model.layers[layer.layer_number - 1]
        projections = (block.self_attn.q_proj, block.self_attn.k_proj, block.self_attn.v_proj)
        groups = [each.weight.unflatten(0, (llama.num_key_value_heads, -1)) for each in projections]
        own.linear_qkv.weight.copy_(share(torch.cat(groups, 1).flatten(0, 1)))
        own.linear_qkv.layer_norm_weight.copy_(block.input_layernorm.weight)
        own.linear_proj.weight.copy_(share(block.self_attn.o_proj.weight, 1))
        mlp.linear_fc1.weight.copy_(
            torch.cat([share(block.mlp.gate_proj.weight), share(block.mlp.up_proj.weight)])
        )
        mlp.linear_fc1.layer_norm_weight.copy_(block.post_attention_layernorm.weight)
        mlp.linear_fc2.weight.copy_(share(block.mlp.down_proj.weight, 1))


convert(reference, model)
mapping = gradsnap.Mapping.infer(model, golden)
assert not mapping.unresolved, mapping

buckets = DistributedDataParallelConfig(use_distributed_optimizer=True, grad_reduce_in_fp32=True)
wrapped = DistributedDataParallel(config, buckets, model)
settings, optimizer = golden.optimizer_settings, None
if settings is not None:  # it was recorded with --steps
    adam = OptimizerConfig(
        lr=settings.lr, weight_decay=settings.weight_decay, clip_grad=settings.clip, adam_beta1=settings.beta1,
        adam_beta2=settings.beta2, adam_eps=settings.eps, bf16=low, params_dtype=dtype,
        use_distributed_optimizer=True,
    )  # fmt: skip
    optimizer = get_megatron_optimizer(adam, [wrapped])
    for group in optimizer.param_groups:  # as Megatron's schedule would
        group["weight_decay"] = settings.weight_decay * group["wd_mult"]
golden.load_weights(wrapped, mapping=mapping)  # the master copies too, which were made from rounded weights


def forward(microbatches, module):
    ids, targets = (values.cuda() for values in next(microbatches))

    def loss(logits):
        scores = logits[..., : llama.vocab_size].float().flatten(0, 1)
        total = functional.cross_entropy(scores, targets.flatten(), reduction="sum")
        return total, (targets >= 0).sum().int(), total.detach().clone()

    return module(ids, None, None), loss


config.finalize_model_grads_func = finalize_model_grads
if args.bug:
    model.decoder.layers[0].mlp.linear_fc1.layer_norm_weight.sequence_parallel = False
reports = []
for step in range(1, golden.steps + 1):
    batch = golden.batch(
        parallel_state.get_data_parallel_rank(), parallel_state.get_data_parallel_world_size(), step=step
    )
    extra = -batch["input_ids"].shape[1] % args.tensor  # sequence parallelism cuts each row
    ids = functional.pad(batch["input_ids"], (0, extra))
    targets = functional.pad(batch["labels"][:, 1:], (0, extra + 1), value=-100)
    wrapped.zero_grad_buffer()
    get_forward_backward_func()(
        forward_step_func=forward, data_iterator=zip(ids.split(1), targets.split(1), strict=True), model=wrapped,
        num_microbatches=len(ids), seq_length=ids.shape[1], micro_batch_size=1,
    )  # fmt: skip
    reports.append(golden.check(wrapped, mapping=mapping, dtype=args.dtype))
    if optimizer is not None:
        _, norm, _ = optimizer.step()
        reports.append(golden.check_update(wrapped, grad_norm=norm))

if dist.get_rank() == 0:
    print(mapping, *reports, sep="\n")
dist.destroy_process_group()
for report in reports:
    report.raise_for_failure()
