"""Runs that share the machine, as real processes with real ports."""

import functools
import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from support import wait_until

from gradsnap.errors import CouldNotRun
from gradsnap.hunt import pool as pools

# Each marks that it is there. The first time, it then waits for the other, so that the two overlap for certain.
PROGRAM = """
import os, socket, sys, time
kind, me, other, port = sys.argv[1:]
is_first_try = not os.path.exists(me)
while me == "b" and not os.path.exists("a"):
    time.sleep(0.01)
try:
    held = socket.create_server(("127.0.0.1", 0 if kind == "free" else int(port)))
except OSError:
    held = socket.create_connection(("127.0.0.1", int(port))) if kind == "joins" else None
open(me, "w").close()
while is_first_try and (kind == "joins" or not os.path.exists(other)):
    time.sleep(0.01)
print("lost" if held is None else "first try" if is_first_try else "second try")
"""


@pytest.fixture
def pool(tmp_path, monkeypatch):
    """On a machine with room, once its first run has been made."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(pools, "usable_cores", lambda: 4)
    monkeypatch.setattr(pools, "free_memory", lambda: 2**40)
    notes = []
    with pools.Pool(lambda result: {"lost"} if result == "lost" else set(), notes.append) as made:
        made.notes = notes
        made.start("first", os.getcwd)
        assert not made.has_room() and made.wait() == ("first", str(tmp_path))
        yield made


def start_two(pool, kind):
    Path("program.py").write_text(PROGRAM)
    port = 20000 + os.getpid() % 5000  # below those that the system hands out
    while any(each.laddr.port == port for each in psutil.net_connections("tcp")):
        port += 1
    for me, other in ("ab", "ba"):
        assert pool.has_room()
        command = f"{sys.executable} -S program.py {kind} {me} {other} {port}"
        pool.start(me, functools.partial(subprocess.getoutput, f"exec {command}"))


def results(pool):
    return sorted(pool.wait()[1] for _ in pool.unfinished)


def test_runs_overlap(pool):
    start_two(pool, "free")
    assert results(pool) == ["first try", "first try"] and pool.notes == []


def test_a_run_that_lost_its_port_is_made_again_alone(pool):
    start_two(pool, "crashes")
    assert results(pool) == ["first try", "second try"] and "1 at a time" in pool.notes[0]
    pool.start("next", os.getcwd)
    assert not pool.has_room()


def test_runs_that_reach_each_other_are_both_made_again(pool):
    start_two(pool, "joins")
    wait_until(lambda: Path("a").exists() and Path("b").exists())
    assert results(pool) == ["second try", "second try"] and "Two runs used one port" in pool.notes[0]


def test_no_run_starts_without_memory_for_it(pool, monkeypatch):
    pool.start("next", os.getcwd)
    monkeypatch.setattr(pools, "free_memory", lambda: 2**20)
    assert not pool.has_room()


def test_a_killed_worker_is_no_result_and_the_next_run_is_made(pool):
    pool.start("killed", functools.partial(os._exit, 1))
    assert isinstance(pool.wait()[1], CouldNotRun)
    pool.start("next", os.getpid)
    worker = psutil.Process(pool.wait()[1])
    pool.__exit__()
    assert not worker.is_running()
