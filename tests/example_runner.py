"""Runs scripts on 2 ranks through torchrun's own launcher, forked so that all share one import.

The argument is a JSON file of `{name: [script, golden]}`. Each rank's outcome is written beside it.
"""

import contextlib
import io
import json
import os
import sys
import traceback
from pathlib import Path

os.environ.setdefault("OMP_NUM_THREADS", "1")  # as torchrun does

import lightning  # noqa: F401
from torch.distributed.launcher.api import LaunchConfig, elastic_launch
from transformers import LlamaForCausalLM, Trainer  # noqa: F401

from gradsnap import Golden, Mismatch  # noqa: F401

# A script's variables live until its rank exits. Freeing a DDP model after destroy_process_group can
# deadlock in torch 2.11: it holds the GIL and waits for a gloo thread that needs the GIL.
VARIABLES = {"__name__": "__main__"}


def run(script, golden):
    sys.argv = [script, golden]
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        try:
            exec(compile(Path(script).read_text(), script, "exec"), VARIABLES)
        except Mismatch as mismatch:
            return "mismatch", str(mismatch)
        except Exception:
            return "crash", traceback.format_exc()
    return "pass", printed.getvalue()


if __name__ == "__main__":
    jobs = Path(sys.argv[1])
    for name, arguments in json.loads(jobs.read_text()).items():
        config = LaunchConfig(
            min_nodes=1, max_nodes=1, nproc_per_node=2, run_id=name, rdzv_backend="c10d", max_restarts=0,
            rdzv_endpoint="127.0.0.1:0", local_addr="127.0.0.1", start_method="fork",
        )  # fmt: skip
        outcomes = elastic_launch(config, run)(*arguments)
        jobs.with_name(f"{name}.json").write_text(json.dumps([outcomes[rank] for rank in range(2)]))
