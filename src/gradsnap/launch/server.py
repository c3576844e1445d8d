"""The fork server. It imports the heavy libraries once and then only forks.

It must never run a torch operation or touch CUDA: a child of such a process hangs or cannot use the GPU.
"""

import contextlib
import gc
import importlib
import os
import shutil
import sys
import warnings
from multiprocessing.connection import Connection
from pathlib import Path

_PRELOAD = (
    "gradsnap.recording.recorder",
    "gradsnap.replay.capabilities",
    "transformers.models.llama.modeling_llama",
    "transformers.models.esm.modeling_esm",
)


def serve(caller: Connection, scratch: Path) -> None:
    # Makes torch ask NVML whether there is a GPU, which leaves CUDA untouched.
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    gc.disable()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for name in _PRELOAD:
            importlib.import_module(name)
    # Otherwise each rank's first collection would walk, and so copy, everything imported.
    gc.freeze()
    gc.enable()
    import torch

    from gradsnap.launch.pool import Pool

    pool: Pool | None = None
    try:
        caller.send(("done", torch.cuda.device_count()))
        while True:
            job, (environment, directory, sys.path[:]) = caller.recv()
            if pool and pool.alive and (job is None or job.ranks != pool.ranks):
                pool.close()
            if job is not None and not (pool and pool.alive):
                os.environ.clear()
                os.environ.update(environment)
                os.chdir(directory)
                pool = Pool(job.ranks, caller, scratch)
            caller.send(("done", pool.run(job) if pool and job else None))
    finally:
        if pool and pool.alive:
            pool.close()
        shutil.rmtree(scratch, ignore_errors=True)


if __name__ == "__main__":
    with contextlib.suppress(EOFError, ConnectionError):
        serve(Connection(int(sys.argv[1])), Path(sys.argv[2]))
    os._exit(0)  # tearing torch down takes a second, for nothing
