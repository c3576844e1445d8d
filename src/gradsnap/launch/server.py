"""The fork server. It imports the heavy libraries once and then only forks.

It must never run a torch operation or touch CUDA: a child of such a process hangs or cannot use the GPU.
Other people's packages do start CUDA when they are imported, so it checks after each import.
"""

import contextlib
import ctypes
import gc
import importlib
import os
import shutil
import sys
import warnings
from multiprocessing.connection import Connection
from pathlib import Path

from gradsnap.environment import package_problem

# From the least likely to start CUDA to the most. Ranks import for themselves what the server cannot.
_PRELOAD = (
    "gradsnap.launch.pool",
    "torch._dynamo",
    "torch.distributed.fsdp",
    "torch.distributed.pipelining",
    "transformers.generation.utils",
    "transformers.modeling_utils",  # imports torchao, which starts CUDA
    "gradsnap.sources.builtin.recording.recorder",
    "gradsnap.sources.builtin.capabilities",
    "transformers.models.llama.modeling_llama",
    "transformers.models.esm.modeling_esm",
)
_CUDA_ERROR_NOT_INITIALIZED = 3


def cuda_has_started() -> bool:
    """Without starting it. The driver is asked too, since code can reach it without torch's knowledge."""
    import torch

    if torch.cuda.is_initialized():
        return True
    try:
        driver = ctypes.CDLL("libcuda.so.1", mode=os.RTLD_NOLOAD)
    except OSError:
        return False
    return driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) != _CUDA_ERROR_NOT_INITIALIZED


def _preload(stop_at: str | None) -> str:
    """Returns multiprocessing's start method. After an import that starts CUDA, begins again without it."""
    for name in _PRELOAD[: _PRELOAD.index(stop_at) if stop_at else None]:
        if name.startswith("transformers.") and package_problem("transformers"):
            continue
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            importlib.import_module(name)
        if cuda_has_started():
            if os.environ.get("GRADSNAP_VERBOSE"):
                print(f"gradsnap: importing {name} starts CUDA, so each rank imports it.", file=sys.stderr)
            if name == _PRELOAD[0]:  # the server cannot do without it
                return "spawn"
            os.execv(sys.executable, [sys.executable, "-P", "-m", __spec__.name, *sys.argv[1:3], name])
    return "fork"


def _count_gpus_in_a_child() -> int:
    """Counting starts CUDA where NVML cannot answer, as for a MIG device."""
    import torch

    # Python 3.12 warns of the idle threads that libraries start on import, and shows that to users here, in __main__.
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        child = os.fork()
    if child:
        return max(0, os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    try:
        os._exit(torch.cuda.device_count())
    finally:
        os._exit(0)


def serve(caller: Connection, scratch: Path, stop_at: str | None = None) -> None:
    # Makes torch ask NVML whether there is a GPU, which leaves CUDA untouched.
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    gc.disable()
    start_method = _preload(stop_at)
    # Otherwise each rank's first collection would walk, and so copy, everything imported.
    gc.freeze()
    gc.enable()
    import torch

    from gradsnap.launch.pool import Pool

    pool: Pool | None = None
    try:
        gpus = _count_gpus_in_a_child() if start_method == "fork" else torch.cuda.device_count()
        caller.send(("done", gpus))
        while True:
            job, (environment, directory, sys.path[:]) = caller.recv()
            if pool and pool.alive and (job is None or job.ranks != pool.ranks):
                pool.close()
            if job is not None and not (pool and pool.alive):
                os.environ.clear()
                os.environ.update(environment)
                os.chdir(directory)
                pool = Pool(job.ranks, caller, scratch, start_method)
            caller.send(("done", pool.run(job) if pool and job else None))
    finally:
        if pool and pool.alive:
            pool.close()
        shutil.rmtree(scratch, ignore_errors=True)


if __name__ == "__main__":
    with contextlib.suppress(EOFError, ConnectionError):
        serve(Connection(int(sys.argv[1])), Path(sys.argv[2]), *sys.argv[3:])
    os._exit(0)  # tearing torch down takes a second, for nothing
