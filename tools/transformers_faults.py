"""Faults in transformers' own tensor parallelism, shown with nothing but torch and transformers.

    python tools/transformers_faults.py [NAME...]

Each case loads a tiny model twice, whole and split over two CPU ranks, and prints the gradient that differs most.
The controls differ from a fault in one thing, and show what rounding alone gives.
"""

import os
import sys
import tempfile

import torch
import torch.distributed as dist
import transformers
from torch.distributed.tensor import DTensor
from transformers.distributed import DistributedConfig

SIZES = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "head_dim": 16}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.2, "use_cache": False}
SIZES |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
# The model type, changes to its config, and how many backward passes add up.
CASES = {
    "control": ("qwen3", {}, 1),
    "head_norms_accumulated": ("qwen3", {}, 2),
    "activation_parameters": ("apertus", {}, 1),
    "norm_over_all_heads": ("esmc", {"hidden_size": 64, "num_key_value_heads": 4}, 1),
    "mask_by_head": ("doge", {}, 1),
    "parameters_by_head": ("neomme", {"num_hidden_layers": 2}, 1),
}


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


def compare(folder, passes):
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


def rank_main(rank, folder, names):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2")
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
    for name in names:
        model_type, changes, passes = CASES[name]
        if model_type not in transformers.CONFIG_MAPPING:
            result = f"this release has no {model_type}"
        else:
            if rank == 0:
                torch.manual_seed(0)
                config = transformers.AutoConfig.for_model(model_type, **SIZES | changes)
                auto_class(config).from_config(config).save_pretrained(f"{folder}/{name}")
            dist.barrier()
            try:
                result = compare(f"{folder}/{name}", passes)
            except (RuntimeError, ValueError) as error:
                result = f"raises {str(error).splitlines()[0][:150]}"
        if rank == 0:
            print(f"transformers {transformers.__version__}, {name}: {result}", flush=True)


if __name__ == "__main__":
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as scratch:
        arguments = (scratch, sys.argv[1:] or list(CASES))
        torch.multiprocessing.start_processes(rank_main, arguments, nprocs=2, start_method="fork")
