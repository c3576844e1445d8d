"""Run a script on N ranks that fork from a process with the heavy imports done, for tests and campaigns.

    python -S warm_launcher.py SOCKET N SCRIPT [ARGUMENTS]

This is a launcher like torchrun: the ranks are real processes with a real process group, and they end with it.
It saves the seconds that each would spend importing torch. `serve` starts the process that they fork from.
"""

import contextlib
import gc
import importlib
import json
import os
import runpy
import select
import signal
import socket
import subprocess
import sys
import tempfile
import time
import traceback
import warnings
from pathlib import Path

TORCH = ("torch._dynamo", "gradsnap.sources.command.watcher")


@contextlib.contextmanager
def serve(modules=TORCH):
    """Yields a function from a rank count and a script's words to the command that runs it."""
    with tempfile.TemporaryDirectory() as folder:
        address = f"{folder}/socket"
        command = [sys.executable, __file__, "--serve", address, *modules]
        with subprocess.Popen(command, env=os.environ | {"OMP_NUM_THREADS": "1"}) as server:
            try:
                while not os.path.exists(address) and server.poll() is None:
                    time.sleep(0.05)
                yield lambda ranks, *words: [
                    sys.executable,
                    "-S",
                    __file__,
                    address,
                    *map(str, (ranks, *words)),
                ]
            finally:
                server.kill()


def _serve(address, modules):
    warnings.simplefilter("ignore")
    for name in modules:
        importlib.import_module(name)
    gc.freeze()  # so that no rank scans, and so copies, what was imported
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    listener = socket.create_server(address + ".new", family=socket.AF_UNIX)
    os.rename(address + ".new", address)
    while True:
        with listener.accept()[0] as client:
            if not os.fork():
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                _supervise(client)


def _supervise(client):
    _, descriptors, _, _ = socket.recv_fds(client, 1, 1)
    environment, folder, count, words = json.loads(client.makefile().readline())
    # A socket that is bound and does not listen keeps its port from other launches, and lets rank 0 listen there.
    reserved = socket.socket()
    reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    reserved.bind(("127.0.0.1", 0))
    environment |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(reserved.getsockname()[1])}
    os.setsid()
    for rank in range(count):
        if not os.fork():
            place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count}
            place = {name: str(value) for name, value in place.items() if count > 1}
            _run(environment | place | {"GLOO_SOCKET_IFNAME": "lo"}, folder, words, descriptors[0])
    code = 0
    while count and not code and not select.select([client], [], [], 0.02)[0]:
        process, status = os.waitpid(-1, os.WNOHANG)
        count, code = count - bool(process), os.waitstatus_to_exitcode(status)
    with contextlib.suppress(OSError):
        client.sendall(bytes([code % 256]))
    os.killpg(0, signal.SIGKILL)


def _run(environment, folder, words, output):
    code = 0
    try:
        os.dup2(output, 1)
        os.dup2(output, 2)
        os.environ.clear()
        os.environ.update(environment)
        os.chdir(folder)
        sys.argv, sys.path[0] = words, str(Path(words[0]).parent)
        sys.modules["torch"].seed()  # as a new process would be
        importlib.import_module("gradsnap.sources.command.boot")  # as Python's own start-up would
        runpy.run_path(words[0], run_name="__main__")
    except BaseException:
        traceback.print_exc()
        code = 1
    sys.stdout.flush()
    os._exit(code)


def _ask(address, count, words):
    with socket.socket(socket.AF_UNIX) as server:
        server.connect(address)
        socket.send_fds(server, [b"."], [1])
        server.sendall(json.dumps([dict(os.environ), os.getcwd(), count, words]).encode() + b"\n")
        sys.exit((server.recv(1) or b"\x01")[0])


if __name__ == "__main__":
    _serve(sys.argv[2], sys.argv[3:]) if sys.argv[1] == "--serve" else _ask(
        sys.argv[1], int(sys.argv[2]), sys.argv[3:]
    )
