"""Faults in transformers' tensor parallelism, packed rows and routers, shown with nothing but torch and transformers.

    python tools/transformers_faults.py [NAME...]

A case of tensor parallelism loads a tiny model twice, whole and split over two CPU ranks, and prints the gradient
that differs most. A case named packed:TYPE prints how far the logits of a packed row's second document move
when the first is changed, and when it is taken away. A case named ddp:DTYPE runs a bf16 Switch Transformer with
routers of that dtype, and prints the gradient on which two replicas differ most. The controls show what rounding
alone gives.
"""

import functools
import os
import sys
import tempfile

import torch
import torch.distributed as dist
import transformers
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from transformers.distributed import DistributedConfig

SIZES = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "head_dim": 16}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.2, "use_cache": False}
SIZES |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
# The model type, changes to its config, and how many backward passes add up.
CASES = {
    "control": ("qwen3", {}, 1),
    "head_norms_accumulated": ("qwen3", {}, 2),
    "activation_parameters": ("apertus", {}, 1),
    "activation_parameters_too": ("apertus1p5_text", {}, 1),
    "head_norms_unplanned": ("param2moe", {}, 1),
    "head_norms_unplanned_too": ("sarvam_moe", {}, 1),
    "norm_over_all_heads": ("esmc", {"hidden_size": 64, "num_key_value_heads": 4}, 1),
    "mask_by_head": ("doge", {}, 1),
    "parameters_by_head": ("neomme", {"num_hidden_layers": 2}, 1),
    "statistics_of_a_shard": (
        "gemma3n_text",
        {"num_kv_shared_layers": 0, "activation_sparsity_pattern": [0.95]},
        1,
    ),
}
# Model types that compute something else on packed rows, with changes to their configs.
_PART = {"hidden_size": 32, "num_attention_heads": 4, "num_hidden_layers": 1, "intermediate_size": 64}
_PART |= {"hidden_size_global": 32, "vocab_size": 64}
_EXPERTS = {"num_experts": 4, "n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
LEAKS = {
    "afmoe": {},
    "biogpt": {},
    "blt": {f"{part}_config": _PART for part in ("patcher", "encoder", "decoder", "global")}
    | {"encoder_hash_byte_group_vocab": 64},
    "deepseek_v4": _EXPERTS
    | {"num_key_value_heads": 1, "o_groups": 2, "compress_rates": {"heavily_compressed_attention": 4}},
    "doge": {"keep_window_size": 4},
    "falcon": {"head_dim": None},
    "gpt_oss": {"num_local_experts": 4},
    "inkling_text": _EXPERTS,
    "jamba": {"use_mamba_kernels": False},
    "kolibri1_1": _EXPERTS | {"num_hidden_layers": 5, "index_topk": 8, "index_num_heads": 2},
    "minimax": {"num_hidden_layers": 2},
    "mobilebert": {"num_hidden_layers": 0, "embedding_size": 16},  # the embedding alone
    "moshi": {},
    "openai-gpt": {},
    "opt": {},
    "recurrent_gemma": {"head_dim": 8},
    "zaya": _EXPERTS | {"num_experts_per_tok": 1},
}


def shown(model_type, run):
    """Whether a case here shows this model type's fault under this run of the census."""
    if run == "packed":  # some are mended in later releases
        return model_type in LEAKS and max(moves(model_type)) > 1e-4
    split = {kind for name, (kind, _, passes) in CASES.items() if name != "control" and passes == 1}
    return run in ("tp", "sp") and model_type in split


def tiny_model(model_type, changes):
    torch.manual_seed(0)
    sizes = {name: size for name, size in (SIZES | changes).items() if size is not None}
    config = transformers.AutoConfig.for_model(model_type, **sizes)
    return auto_class(config).from_config(config)


@torch.no_grad()
def moves(model_type):
    model = tiny_model(model_type, LEAKS.get(model_type, {})).eval()
    collate = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True, return_seq_idx=True)
    first, other, second = torch.randint(3, 16, (3, 24))
    packs = (
        collate([{"input_ids": ids} for ids in row]) for row in ([first, second], [other, second], [second])
    )
    packed, *others = (model(**pack | {"labels": None}).logits[0, -24:] for pack in packs)
    return [float((packed - logits).norm() / packed.norm()) for logits in others]


def leak(model_type):
    beside_other, alone = moves(model_type)
    return f"its logits move by {beside_other:.2g} of their norm beside another document, and by {alone:.2g} alone"


def say(name, model_type, find):
    try:
        result = find() if model_type in transformers.CONFIG_MAPPING else f"this release has no {model_type}"
    except (RuntimeError, ValueError) as error:
        result = f"raises {str(error).splitlines()[0][:150]}"
    if not dist.is_initialized() or dist.get_rank() == 0:
        print(f"transformers {transformers.__version__}, {name}: {result}", flush=True)


def gradients(model, passes):
    ids = torch.randint(3, 64, (passes, 2, 24), generator=torch.Generator().manual_seed(1))
    for rows in ids:
        model.train()(input_ids=rows, labels=rows).loss.backward()
    found = {
        name: parameter.grad for name, parameter in model.named_parameters() if parameter.grad is not None
    }
    return {name: grad.full_tensor() if isinstance(grad, DTensor) else grad for name, grad in found.items()}


def auto_class(config):
    causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    return transformers.AutoModelForCausalLM if causal else transformers.AutoModelForMaskedLM


def compare(folder, model_type, changes, passes):
    if dist.get_rank() == 0:
        tiny_model(model_type, changes).save_pretrained(folder, save_original_format=False)
    dist.barrier()
    load = auto_class(transformers.AutoConfig.from_pretrained(folder)).from_pretrained
    whole = gradients(load(folder, dtype=torch.float32), passes)
    split = gradients(
        load(folder, dtype=torch.float32, distributed_config=DistributedConfig(tp_size=2)), passes
    )
    errors = {
        name: float((split[name] - grad).norm() / grad.norm()) for name, grad in whole.items() if grad.any()
    }
    worst = max(errors, key=errors.get)
    return f"{worst} is off by {errors[worst]:.2g} of its norm"


def replicas(router_dtype):
    torch.manual_seed(0)
    sizes = {"vocab_size": 64, "d_model": 32, "d_ff": 64, "num_experts": 2, "decoder_start_token_id": 0}
    config = transformers.SwitchTransformersConfig(**sizes, router_dtype=router_dtype)
    model = transformers.SwitchTransformersForConditionalGeneration(config).bfloat16()
    rows = torch.randint(3, 64, (2, 24), generator=torch.Generator().manual_seed(dist.get_rank()))
    wrapped = DistributedDataParallel(model, find_unused_parameters=True)
    wrapped(input_ids=rows, labels=rows).loss.backward()
    both = [{}, {}]
    dist.all_gather_object(
        both, {n: p.grad.float() for n, p in model.named_parameters() if p.grad is not None}
    )
    gaps = {n: float((grad - both[1][n]).norm() / grad.norm()) for n, grad in both[0].items() if grad.any()}
    worst = max(gaps, key=gaps.get)
    return f"{worst} differs between replicas by {gaps[worst]:.2g} of its norm"


def rank_main(rank, folder, names):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2")
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
    for name in names:
        if name.startswith("ddp:"):
            say(name, "switch_transformers", functools.partial(replicas, name.removeprefix("ddp:")))
        else:
            say(name, CASES[name][0], functools.partial(compare, f"{folder}/{name}", *CASES[name]))


if __name__ == "__main__":
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    packed = [f"packed:{model_type}" for model_type in ("llama", *LEAKS)]
    names = sys.argv[1:] or [*CASES, "ddp:bfloat16", "ddp:float32", *packed]
    if split := [name for name in names if not name.startswith("packed:")]:
        with tempfile.TemporaryDirectory() as scratch:
            torch.multiprocessing.start_processes(rank_main, (scratch, split), nprocs=2, start_method="fork")
    for name in (name for name in names if name not in split):
        model_type = name.removeprefix("packed:")
        say(name, model_type, functools.partial(leak, model_type))
