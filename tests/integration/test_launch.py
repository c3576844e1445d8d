"""Ranks that crash, hang or are interrupted, and jobs that somebody else started."""

import contextlib
import os
import signal
import socket
import subprocess
import sys

import psutil
import pytest
from support import LLAMA, read_runs, snap, snap_process, wait_until

TROUBLE = """
import os, pathlib, signal, time
import torch.distributed as dist

def on_rank_1(trouble):
    def strategy(model, context):
        if context.dp_rank == 1:
            trouble()
        dist.barrier()
    return strategy

def sleep_forever():
    pathlib.Path(__file__).with_name("asleep").touch()
    time.sleep(600)

raises = on_rank_1(lambda: 1 / 0)
crashes = on_rank_1(lambda: os.kill(os.getpid(), signal.SIGSEGV))
exits = on_rank_1(lambda: os._exit(0))
hangs = on_rank_1(sleep_forever)
"""
# As on a busy node, gloo's threads get a core only when nothing else wants it. A mesh keeps them alive.
LATE_THREADS = """
import os, pathlib, sys, time
from torch.distributed.device_mesh import init_device_mesh
from gradsnap.launch.joined import JoinedRanks

JoinedRanks(int(os.environ["RANK"]), 3, 0)
mesh = init_device_mesh("cpu", (3,))
while not any("gloo_runloop" in name.read_text() for name in pathlib.Path("/proc/self/task").glob("*/comm")):
    time.sleep(0.01)  # each thread names itself once it runs
core = min(os.sched_getaffinity(0))
for thread in pathlib.Path("/proc/self/task").iterdir():
    os.sched_setaffinity(int(thread.name), {core})
    if "gloo_runloop" in (thread / "comm").read_text():
        os.sched_setscheduler(int(thread.name), os.SCHED_IDLE, os.sched_param(0))
        print("late")
"""
VERIFY = ["-m", "gradsnap", "verify", str(LLAMA), "--device", "cpu"]


@pytest.fixture
def trouble(tmp_path):
    (tmp_path / "trouble.py").write_text(TROUBLE)
    return tmp_path / "trouble.py"


@pytest.mark.parametrize(
    ("name", "phrases"),
    [
        ("raises", ["Rank 1 failed: ZeroDivisionError", "trouble.py"]),
        ("crashes", ["Rank 1 failed: it was killed by SIGSEGV", "trouble.py"]),
        ("exits", ["Rank 1 failed: it exited with code 0"]),
        ("hangs", ["Timed out", "Rank 1 is at", "in sleep_forever"]),
    ],
)
def test_a_broken_rank_ends_its_run_and_no_other(trouble, name, phrases):
    # A short limit saves time. On a busy machine it may end the wrong thing, and then a longer one is tried.
    for limit in (4, 20, 120):
        result = snap(
            "verify", LLAMA, "--strategy", f"{trouble}:{name},ddp", "--nproc", 2, "--timeout", limit
        )
        if "1 passed" in result.output and phrases[-1] in result.output:
            break
    assert result.code == 3 and "1 passed, 1 could not run" in result.output, result.output
    assert all(phrase in result.output for phrase in phrases), result.output


def is_running(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupt_leaves_no_process(trouble, number):
    command = [sys.executable, *VERIFY, "--strategy", f"{trouble}:hangs", "--nproc", "2"]
    restore_interrupts = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # noqa: E731
    with subprocess.Popen(command, preexec_fn=restore_interrupts) as process:
        wait_until(trouble.with_name("asleep").exists, seconds=120)
        children = psutil.Process(process.pid).children(recursive=True)
        addresses = {connection.laddr.ip for child in children for connection in child.net_connections()}
        process.send_signal(number)
    assert len(children) == 3 and addresses == {"127.0.0.1"}
    assert process.returncode == (130 if number == signal.SIGINT else -number)
    wait_until(lambda: not any(map(is_running, children)), seconds=120)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


def run_together(commands):
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    shared = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    processes = [
        subprocess.Popen([sys.executable, *words], env=shared | own, **options) for words, own in commands
    ]
    return [(process.communicate(timeout=240)[0], process.returncode) for process in processes]


def test_it_joins_two_torchrun_agents_and_one_rank_reports(tmp_path):
    agent = [
        "-m",
        "torch.distributed.run",
        "--nnodes=2",
        "--master-addr=127.0.0.1",
        f"--master-port={free_port()}",
    ]
    matrix = ["--strategy", "ddp,fsdp2,tp", "--json", tmp_path / "report.json"]
    first, second = run_together([([*agent, f"--node-rank={node}", *VERIFY, *matrix], {}) for node in (0, 1)])
    assert (first[1], second[1]) == (0, 0), (first, second)
    assert "3 runs: 3 passed" in first[0] and "PASS" not in second[0]
    assert [run["nproc"] for run in read_runs(tmp_path / "report.json")] == [2, 2, 2]


def test_it_joins_by_slurms_variables_and_every_rank_gets_the_exit_code():
    job = {"SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_TASKS_PER_NODE": "2", "MASTER_ADDR": "127.0.0.1"}
    job["MASTER_PORT"] = free_port()
    command = [*VERIFY, "--strategy", "ep,ddp"]
    first, second = run_together([(command, job | {"SLURM_PROCID": r, "SLURM_LOCALID": r}) for r in "01"])
    assert (first[1], second[1]) == (3, 3) and "1 passed, 1 could not run" in first[0], (first, second)


def test_a_rank_ends_cleanly_when_gloos_threads_run_late():
    job = {"WORLD_SIZE": "3", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    ends = run_together([(["-c", LATE_THREADS], job | {"RANK": rank}) for rank in "012"])
    assert all(code == 0 and "late" in output for output, code in ends), ends


def test_a_half_installed_transformer_engine_breaks_only_itself(tmp_path, monkeypatch):
    (tmp_path / "transformer_engine.py").write_text("raise FileNotFoundError('libtransformer_engine.so')")
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])
    }
    result = snap_process("doctor", env=environment)
    assert result.code == 0 and "yes  eager, sdpa" in result.output
    assert "libtransformer_engine.so" in result.output and "pip install" in result.output
    monkeypatch.syspath_prepend(tmp_path)
    assert snap("verify", LLAMA, "--strategy", "fsdp2", "--device", "cpu").code == 0
