"""A Megatron-Core training script that knows nothing of gradsnap. `--bug` plants one."""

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

parser = argparse.ArgumentParser()
parser.add_argument("--tensor", type=int, default=1)
parser.add_argument("--pipeline", type=int, default=1)
parser.add_argument("--distributed-optimizer", action="store_true")
parser.add_argument("--bf16", action="store_true")
parser.add_argument("--bug", action="store_true")
args = parser.parse_args()
ROWS, LENGTH, VOCABULARY = 8, 32, 128

torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl")
parallel_state.initialize_model_parallel(args.tensor, args.pipeline)
torch.manual_seed(0)
tensor_parallel.model_parallel_cuda_manual_seed(0)
dtype = torch.bfloat16 if args.bf16 else torch.float32
config = TransformerConfig(
    num_layers=2, hidden_size=64, ffn_hidden_size=128, num_attention_heads=4, num_query_groups=2,
    normalization="RMSNorm", gated_linear_unit=True, activation_func=torch.nn.functional.silu,
    add_bias_linear=False, tensor_model_parallel_size=args.tensor, sequence_parallel=args.tensor > 1,
    pipeline_model_parallel_size=args.pipeline, bf16=args.bf16, params_dtype=dtype, pipeline_dtype=dtype,
)  # fmt: skip
model = GPTModel(
    config, gpt_layer_specs.get_gpt_layer_with_transformer_engine_spec(), VOCABULARY, LENGTH,
    pre_process=parallel_state.is_pipeline_first_stage(), post_process=parallel_state.is_pipeline_last_stage(),
    position_embedding_type="rope", share_embeddings_and_output_weights=True,
).to("cuda", dtype)  # fmt: skip
if args.bug:  # the norms' gradients are then not summed over the sequence's parts
    model.decoder.layers[0].mlp.linear_fc1.layer_norm_weight.sequence_parallel = False
sharded = {"use_distributed_optimizer": args.distributed_optimizer}
model = DistributedDataParallel(
    config, DistributedDataParallelConfig(grad_reduce_in_fp32=True, **sharded), model
)
adam = OptimizerConfig(lr=1e-3, clip_grad=0.1, bf16=args.bf16, params_dtype=dtype, **sharded)
optimizer = get_megatron_optimizer(adam, [model])
config.finalize_model_grads_func = finalize_model_grads


def forward(microbatches, module):
    rows = next(microbatches).cuda()
    return module(rows[:, :-1], None, None, labels=rows[:, 1:].contiguous()), lambda losses: (
        losses.mean(),
        {},
    )


sampler = torch.Generator().manual_seed(0)
for _ in range(100):
    rows = torch.randint(VOCABULARY, (ROWS, LENGTH + 1), generator=sampler)
    own = rows.chunk(parallel_state.get_data_parallel_world_size())[parallel_state.get_data_parallel_rank()]
    model.zero_grad_buffer()
    optimizer.zero_grad()
    get_forward_backward_func()(
        forward_step_func=forward, data_iterator=iter(own.split(2)), model=model, num_microbatches=len(own) // 2,
        seq_length=LENGTH, micro_batch_size=2,
    )  # fmt: skip
    optimizer.step()
