"""Rebuild the committed goldens: python tools/make_goldens.py"""

import contextlib
import tempfile
from pathlib import Path

from architectures import write_config

import gradsnap

GOLDENS = Path(__file__).resolve().parent.parent / "goldens"

if __name__ == "__main__":
    # From inside the scratch folder, so that the manifest names the model and no path.
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        for architecture in ("esm", "llama"):
            name = f"tiny-{architecture}"
            gradsnap.record(
                GOLDENS / name, model=write_config(Path(name), architecture), device="cpu", force=True
            )
            size = sum(path.stat().st_size for path in (GOLDENS / name).iterdir())
            print(f"{name}: {size / 1e6:.2f} MB")
