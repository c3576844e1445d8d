"""Ways to run the real command, shared by all tests."""

import contextlib
import io
import json
import math
import signal
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

from gradsnap.cli.main import main

ROOT = Path(__file__).resolve().parent.parent
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
LLAMA = ROOT / "goldens" / "tiny-llama"
ESM = ROOT / "goldens" / "tiny-esm"
# Of a Llama whose matrices are large enough to be sketched.
SIZES = {"hidden_size": 96, "intermediate_size": 200, "vocab_size": 331, "num_hidden_layers": 2}


@dataclass
class Result:
    code: int
    output: str

    def refused(self, *phrases):
        """Asserts exit 2, with these phrases and no traceback."""
        assert self.code == 2 and "Traceback" not in self.output, self.output
        for phrase in phrases:
            assert str(phrase) in self.output, self.output


def snap(*arguments):
    """The command's real entry point, in this process, so that all tests share one fork server."""
    output = io.StringIO()
    handlers = {number: signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGHUP)}
    with (
        mock.patch.object(sys, "argv", ["snap", *map(str, arguments)]),
        mock.patch("gradsnap.reports.terminal._LOG_SECONDS", math.inf),  # or a slow run would print more
        contextlib.redirect_stdout(output),
        contextlib.redirect_stderr(output),
    ):
        try:
            main()
        except SystemExit as stop:
            return Result(stop.code, output.getvalue())
        finally:
            for number, handler in handlers.items():
                signal.signal(number, handler)


def snap_process(*arguments, **options):
    """In a process of its own, which costs an import of torch."""
    command = [sys.executable, "-m", "gradsnap", *map(str, arguments)]
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options)
    return Result(done.returncode, done.stdout)


def read_runs(path):
    return json.loads(Path(path).read_text())["runs"]


def handmade_golden(folder, results, noise):
    """A reader of these tensors alone, each with this relative fp32 noise, and no noise in its scale."""
    import torch

    from gradsnap.golden.manifest import Manifest, NoiseEntry, TaskEntry
    from gradsnap.golden.reader import Reader
    from gradsnap.golden.writer import Writer
    from gradsnap.judge.tolerances import noise_length

    manifest, vector = Manifest(TaskEntry("case", [1]), noise={"fp32": NoiseEntry(1, noise, [0.0])}), []
    writer = Writer(folder, manifest)
    for key, values in results.items():
        entry = writer.add("results", key, values)
        entry.norm, entry.largest, entry.noise_at = (
            float(values.norm()),
            float(values.abs().max()),
            len(vector),
        )
        vector += [noise * entry.norm] + [0.0] * (noise_length(entry) - 1)
    writer.add("noise", "noise/fp32", torch.tensor(vector))
    writer.flush()
    return Reader(folder, manifest)


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)
