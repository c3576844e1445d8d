"""Run outside_trainers.py up to its first optimizer step under another tool that locates differences.

    python rival_locators.py msprobe|debugmode FOLDER TRAINER LAYOUT ...

msprobe has its default task, `statistics`, at the level that has both modules and operators.
"""

import contextlib
import os
import runpy
import sys
from pathlib import Path

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

tool, folder = sys.argv.pop(1), Path(sys.argv.pop(1))
running, call_module, started = contextlib.ExitStack(), torch.nn.Module.__call__, []
if tool == "msprobe":
    from msprobe.pytorch import PrecisionDebugger

    debugger = PrecisionDebugger(task="statistics", level="mix", dump_path=str(folder))


def start(model):
    if tool == "msprobe":
        debugger.start(model)
        running.callback(debugger.stop)
        return
    from torch.utils._debug_mode import DebugMode

    mode = DebugMode(record_nn_module=True)
    folder.mkdir(exist_ok=True)
    running.callback(lambda: (folder / os.environ.get("RANK", "0")).write_text(mode.debug_string()))
    running.enter_context(mode)
    running.enter_context(DebugMode.log_tensor_hashes())


def call(module, *args, **kwargs):
    if not started and torch.is_grad_enabled():
        started.append(module)
        start(module)
    return call_module(module, *args, **kwargs)


def stop(*ignored):
    running.close()
    if torch.distributed.is_initialized():
        torch.distributed.barrier()
    os._exit(0)


torch.nn.Module.__call__ = call
register_optimizer_step_pre_hook(stop)
runpy.run_path(str(Path(__file__).with_name("outside_trainers.py")), run_name="__main__")
