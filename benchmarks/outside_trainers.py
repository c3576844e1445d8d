"""Run one of several trainers on a CPU, with a small model. It knows nothing of gradsnap.

    python outside_trainers.py TRAINER LAYOUT DTYPE CHECKOUTS [MODULE FILE]

CHECKOUTS has the folders nanoGPT, torchtitan and megatron. MODULE is imported from FILE, which has a bug.
"""

import collections
import contextlib
import functools
import importlib.util
import os
import pickle
import runpy
import shutil
import sys
import types
from pathlib import Path
from unittest.mock import MagicMock

import torch
import torch.distributed as dist

name, layout, dtype, checkouts, *edited = sys.argv[1:]
checkouts, low = Path(checkouts), dtype == "bf16"
PARTS = 2 if layout == "accumulate" else 1
SAMPLES = 8 // PARTS // (2 if layout == "ddp" else 1)  # in one micro-batch
sys.path.append(str(Path(__file__).parents[1] / "tests" / "scripts"))


class Edited:
    def find_spec(self, module, *ignored):
        return importlib.util.spec_from_file_location(*edited) if module == edited[0] else None


def trainer_arguments():
    return {
        "per_device_train_batch_size": SAMPLES, "gradient_accumulation_steps": PARTS, "bf16": low, "use_cpu": True,
        "max_steps": 4, "disable_tqdm": True, "ddp_backend": "gloo" if layout == "ddp" else None,
    }  # fmt: skip


def trainer():
    from corpus import collate, make_model, make_rows
    from transformers import Trainer, TrainingArguments

    Trainer(make_model(), TrainingArguments(**trainer_arguments()), collate, make_rows()).train()


def trl():
    from corpus import make_model, make_rows
    from datasets import Dataset
    from peft import LoraConfig
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast
    from trl import SFTConfig, SFTTrainer

    words = Tokenizer(models.WordLevel({f"w{number}": number for number in range(67)}, "w1"))
    SFTTrainer(
        make_model(),
        SFTConfig(**trainer_arguments()),
        train_dataset=Dataset.from_dict({"input_ids": [row.tolist() for row in make_rows()]}),
        processing_class=PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0", eos_token="w2"),
        peft_config=LoraConfig(r=4, target_modules="all-linear"),
    ).train()


def lightning():
    import lightning
    from lightning.pytorch.demos.transformer import Transformer
    from torch.utils.data import DataLoader, TensorDataset

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Transformer(vocab_size=67, ninp=32, nhid=48, nlayers=1, dropout=0.0)

        def training_step(self, batch, index):
            return torch.nn.functional.nll_loss(self.net(*batch), batch[1].flatten())

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    lightning.seed_everything(0)
    samples = DataLoader(TensorDataset(*torch.randint(67, (2, 8, 12))), SAMPLES)
    lightning.Trainer(
        accelerator="cpu", devices=2 if layout == "ddp" else 1, accumulate_grad_batches=PARTS, max_epochs=4,
        precision="bf16-mixed" if low else "32", logger=False, enable_checkpointing=False, enable_progress_bar=False,
    ).fit(Model(), samples)  # fmt: skip


def nanogpt():
    sys.path.insert(0, str(checkouts / "nanoGPT"))
    shutil.copy(checkouts / "nanoGPT" / "configurator.py", ".")
    os.makedirs("data/random", exist_ok=True)
    tokens = torch.randint(64, (4096,), generator=torch.Generator().manual_seed(0)).numpy().astype("uint16")
    for split in ("train", "val"):
        tokens.tofile(f"data/random/{split}.bin")
    Path("data/random/meta.pkl").write_bytes(pickle.dumps({"vocab_size": 64}))
    sys.argv[1:] = (
        "--device=cpu --compile=False --dataset=random --n_layer=2 --n_head=4 --n_embd=32 --block_size=24 "
        f"--batch_size={SAMPLES} --gradient_accumulation_steps={PARTS} --eval_iters={PARTS} --max_iters=4 "
        "--dtype=float32"
    ).split()
    runpy.run_path(str(checkouts / "nanoGPT" / "train.py"), run_name="__main__")


def join_alone():
    """These trainers want a process group even on one rank."""
    if "RANK" not in os.environ:
        os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")


def torchtitan():
    """It asks its device for a name and for statistics, and imports a GPU's kernels that this model does not use."""
    join_alone()
    os.chdir(checkouts / "torchtitan")
    sys.path.insert(0, os.getcwd())
    torch._utils._get_available_device_type = lambda: "cpu"
    vars(torch.cpu).update(
        get_device_name=lambda *_: "cpu",
        get_device_properties=lambda *_: types.SimpleNamespace(total_memory=1),
        memory_stats=lambda *_: collections.Counter(),
        reset_peak_memory_stats=lambda *_: None,
        empty_cache=lambda: None,
    )
    barrier = dist.barrier
    dist.barrier = lambda *args, device_ids=None, **options: barrier(*args, **options)
    sys.modules.update(
        dict.fromkeys(("torch.utils.tensorboard", "torchtitan.models.moe.kernels"), MagicMock())
    )
    flags = {
        "tp": "--parallelism.tensor_parallel_degree 2",
        "pp": "--parallelism.pipeline_parallel_degree 2 --parallelism.pipeline_parallel_schedule 1F1B "
        "--parallelism.pipeline_parallel_microbatch_size 2",
    }
    sys.argv[1:] = (
        "--job.config_file torchtitan/models/llama3/train_configs/debug_model.toml --debug.seed 1 "
        f"--training.seq_len 24 --training.local_batch_size 4 {flags.get(layout, '')}"
    ).split()
    llama = importlib.import_module("torchtitan.models.llama3")
    # On a CPU, DTensor would draw the same starting values for every shard.
    draw = llama.Transformer.init_weights
    llama.Transformer.init_weights = lambda *args, **options: (
        torch.manual_seed(dist.get_rank()),
        draw(*args, **options),
    )
    small = llama.llama3_args["debugmodel"]
    small.dim, small.n_layers, small.n_heads, small.multiple_of = 64, 2, 4, 32
    runpy.run_module("torchtitan.train", run_name="__main__", alter_sys=True)


def cpu_for_cuda():
    """Megatron-Core's local layers name CUDA only to place tensors, to wait and to seed."""

    def on_cpu(make, *args, device=None, **options):
        return make(*args, device="cpu" if "cuda" in str(device) else device, **options)

    for maker in ("tensor", "zeros", "ones", "empty", "full", "arange"):
        setattr(torch, maker, functools.partial(on_cpu, getattr(torch, maker)))
    vars(torch.cuda).update(
        dict.fromkeys(
            ("synchronize", "Stream", "Event", "current_stream", "default_stream", "nvtx"), MagicMock()
        ),
        current_device=lambda: "cpu",
        stream=contextlib.nullcontext,
        is_current_stream_capturing=lambda: False,
    )
    type_of = torch.Tensor.type
    torch.Tensor.type = lambda t, *args: (
        type_of(t, *args) if args else "torch.cuda." + type_of(t).split(".")[-1]
    )
    torch.compile = lambda function=None, **options: function or (lambda function: function)
    tracker = importlib.import_module("megatron.core.tensor_parallel.random")
    tracker.CudaRNGStatesTracker.fork = lambda *_: contextlib.nullcontext()


def megatron():
    join_alone()
    sys.path.insert(0, str(checkouts / "megatron"))
    cpu_for_cuda()
    from megatron.core import distributed, optimizer, parallel_state, pipeline_parallel, transformer
    from megatron.core.models.gpt import GPTModel, gpt_layer_specs

    tensor, stages = (2 if layout == kind else 1 for kind in ("tp", "pp"))
    dist.init_process_group("gloo")
    parallel_state.initialize_model_parallel(tensor, stages)
    torch.manual_seed(parallel_state.get_pipeline_model_parallel_rank())
    precision = {"bf16": low, "params_dtype": torch.bfloat16 if low else torch.float32}
    config = transformer.TransformerConfig(
        num_layers=2, hidden_size=32, ffn_hidden_size=80, num_attention_heads=4, normalization="RMSNorm",
        gated_linear_unit=True, activation_func=torch.nn.functional.silu, add_bias_linear=False, init_method_std=0.1,
        hidden_dropout=0.0, attention_dropout=0.0, use_cpu_initialization=True, tensor_model_parallel_size=tensor,
        pipeline_model_parallel_size=stages, pipeline_dtype=precision["params_dtype"],
        finalize_model_grads_func=distributed.finalize_model_grads, deallocate_pipeline_outputs=True, **precision,
    )  # fmt: skip
    model = GPTModel(
        config, gpt_layer_specs.get_gpt_layer_local_spec(normalization="RMSNorm"), 128, 24,
        parallel_state.is_pipeline_first_stage(), parallel_state.is_pipeline_last_stage(),
        position_embedding_type="rope",
    ).to(precision["params_dtype"])  # fmt: skip
    model = distributed.DistributedDataParallel(
        config, distributed.DistributedDataParallelConfig(grad_reduce_in_fp32=True), model
    )
    adam = optimizer.get_megatron_optimizer(optimizer.OptimizerConfig(lr=1e-3, **precision), [model])
    future = torch.ones(1, 1, 24, 24, dtype=torch.bool).triu(1)

    def forward(micro_batches, module):
        tokens = next(micro_batches)
        return module(tokens[:, :-1], None, future, labels=tokens[:, 1:]), lambda each: (each.mean(), {})

    for batch in torch.randint(128, (4, 8, 25), generator=torch.Generator().manual_seed(0)):
        model.zero_grad_buffer()
        adam.zero_grad()
        pipeline_parallel.get_forward_backward_func()(
            forward_step_func=forward, data_iterator=iter(batch.split(4)), model=model, num_microbatches=2,
            seq_length=24, micro_batch_size=4,
        )  # fmt: skip
        adam.step()


if edited:
    sys.meta_path.insert(0, Edited())
    if (loaded := sys.modules.get(edited[0])) is not None:  # by the process that this one forked from
        exec(compile(Path(edited[1]).read_text(), edited[1], "exec"), vars(loaded))
globals()[name]()
