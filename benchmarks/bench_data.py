"""Record from a large data file, and from its start alone: python benchmarks/bench_data.py [GIB] [FOLDER]

Prints the best time of three, and the most memory that one process held. The files are deleted afterwards.
"""

import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from architectures import write_config
from peak_memory import HostPeak

from gradsnap.golden.parsing import read_manifest

RESIDUES = "LAGVSERTIDPKQNFYMHWC"


def write_repeated(path, text, size):
    with path.open("w") as file:
        for _ in range(-(-size // len(text))):
            file.write(text)


def record(model, data, out):
    """Seconds, peak bytes, and the checksums of the batch."""
    command = [sys.executable, "-m", "gradsnap", "record", "--model", model, "--data", data, "--out", out]
    start = time.perf_counter()
    with HostPeak(0.02, descendants=True) as peak:
        subprocess.run([*command, "--calibrate", "fp32", "--force"], check=True, stdout=subprocess.DEVNULL)
    seconds, manifest = time.perf_counter() - start, read_manifest(out)
    return seconds, peak.bytes, [manifest.tensors[key].checksums for key in manifest.keys("batch")]


def compare(folder, model, name, small, size):
    start, whole = folder / f"start-{name}", folder / name
    start.write_text(small)
    write_repeated(whole, small, size)
    runs = [[record(model, data, folder / "golden") for data in (start, whole)] for _ in range(3)]
    for data, results in zip((start, whole), zip(*runs, strict=True), strict=True):
        seconds, peaks, batches = zip(*results, strict=True)
        assert all(batch == runs[0][0][2] for batch in batches), "the batches differ"
        print(
            f"{data.name:22} {data.stat().st_size / 2**20:8.2f} MiB  {min(seconds):5.1f} s  "
            f"peak {max(peaks) / 2**20:.0f} MiB",
            flush=True,
        )
    whole.unlink()


if __name__ == "__main__":
    size = int(float(sys.argv[1] if sys.argv[1:] else 2) * 2**30)
    with tempfile.TemporaryDirectory(dir=sys.argv[2] if sys.argv[2:] else None) as scratch:
        folder, generator = Path(scratch), random.Random(0)
        model = write_config(folder / "model", "esm", num_hidden_layers=1)
        (model / "vocab.txt").write_text("\n".join(["<cls>", "<pad>", "<eos>", "<unk>", *RESIDUES, "<mask>"]))
        rows = ["".join(generator.choices(RESIDUES, k=generator.randint(50, 900))) for _ in range(100)]
        compare(folder, model, "rows.jsonl", "".join(json.dumps({"text": row}) + "\n" for row in rows), size)
        compare(folder, model, "one-line.txt", "".join(rows), 100 * 2**20)
