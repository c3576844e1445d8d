"""An Accelerate loop that accumulates over micro-batches.

torchrun --standalone --nproc-per-node 2 examples/accelerate_loop.py goldens/tiny-llama
"""

import sys

import torch
from accelerate import Accelerator

import gradsnap

MICROBATCHES = 2

accelerator = Accelerator(cpu=True, gradient_accumulation_steps=MICROBATCHES)
golden = gradsnap.load(sys.argv[1])
model = accelerator.prepare(golden.build_model())

batch = golden.batch(dp_rank=accelerator.process_index, dp_size=accelerator.num_processes)
total = torch.zeros(())
for index in range(MICROBATCHES):
    microbatch = {name: values.tensor_split(MICROBATCHES)[index] for name, values in batch.items()}
    with accelerator.accumulate(model):
        loss = golden.rescale_loss(model(**microbatch).loss, microbatch)
        # Accelerate divides by the number of micro-batches, which this loss has allowed for already.
        accelerator.backward(loss * MICROBATCHES)
    total += loss.detach()

report = golden.check(model, loss=accelerator.reduce(total, "sum") / accelerator.num_processes)
accelerator.print(report)
accelerator.end_training()
report.raise_for_failure()
