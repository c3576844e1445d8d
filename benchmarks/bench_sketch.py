"""Time the sketching of a Llama's gradients against a plain `sum` of each.

    python benchmarks/bench_sketch.py [--device cuda] [--size 8b] [--dtype float32] [--tf32]

The gradients are random, and are the model's matrices. Both times end when the results are on the host.
"""

import time

import click
import torch
from bench_compare import seconds

from gradsnap.observe.measure.sketching import Item, choose_bands, queue_sketches, sketch_pieces
from gradsnap.observe.snapshot.pieces import Piece

# Hidden size, that of the keys, that of the MLP, layers and vocabulary.
SIZES = {
    "135m": (576, 192, 1536, 30, 49152),
    "1b": (2048, 512, 8192, 16, 128256),
    "3b": (3072, 1024, 8192, 28, 128256),
    "8b": (4096, 1024, 14336, 32, 128256),
}


@click.command(help=__doc__)
@click.option("--device", default="cpu")
@click.option("--size", type=click.Choice(list(SIZES)), default="135m")
@click.option("--dtype", type=click.Choice(["float32", "bfloat16", "float64"]), default="float32")
@click.option("--tf32", is_flag=True, help="Turn TF32 on first, which must change nothing.")
def main(device, size, dtype, tf32):
    torch.backends.cuda.matmul.allow_tf32 = tf32
    hidden, keys, wide, layers, vocabulary = SIZES[size]
    block = [(hidden, hidden), (keys, hidden), (wide, hidden)] * 2 + [(hidden, wide)]
    shapes = [(vocabulary, hidden)] * (2 if size == "8b" else 1) + block * layers
    items = []
    for number, shape in enumerate(shapes):
        key, values = f"grad/{number}", torch.rand(shape, device=device, dtype=getattr(torch, dtype))
        items.append(Item(key, tuple(choose_bands(key, shape)), Piece(values, (0, 0))))
    gigabytes = sum(item.piece.values.nbytes for item in items) / 1e9

    plain = seconds(lambda: torch.stack([item.piece.values.sum() for item in items]).cpu(), device, 7)
    start = time.perf_counter()
    stored = 4 * sum(cells.size for cells in sketch_pieces(items))
    times = {
        "plain sum": plain,
        "sketching, the first time": time.perf_counter() - start,
        "sketching": seconds(lambda: [sums.cpu() for _, sums in queue_sketches(items)], device, 7),
        "sketching, and sorting the cells on the host": seconds(lambda: sketch_pieces(items), device, 7),
    }
    print(f"{len(items)} matrices in {dtype} on {device}: {gigabytes:.2f} GB become {stored / 1e6:.1f} MB")
    for name, taken in times.items():
        print(
            f"{name}: {taken * 1e3:.1f} ms, {gigabytes / taken:.1f} GB/s, {plain / taken:.0%} of the sum's speed"
        )


if __name__ == "__main__":
    main()
