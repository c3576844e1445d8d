"""Run a script with CUDA as torch's default device: `on_cuda.py SCRIPT [WORD...]`."""

import runpy
import sys

import torch

torch.set_default_device("cuda")
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
