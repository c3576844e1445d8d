"""Launches that are made at the same time."""

import contextlib

import pytest

from gradsnap.observe.plan import Plan
from gradsnap.sources.command.command import Command
from gradsnap.sources.command.side_by_side import SideBySide


@pytest.mark.parametrize(
    ("room", "own", "expected"), [(1, None, ""), (2, None, "PASSIVE"), (2, "ACTIVE", "ACTIVE")]
)
def test_idle_threads_sleep_where_launches_share_the_cores(room, own, expected, tmp_path, monkeypatch):
    monkeypatch.delenv("OMP_WAIT_POLICY", raising=False)
    if own:
        monkeypatch.setenv("OMP_WAIT_POLICY", own)
    launches = SideBySide(Command('echo "[$OMP_WAIT_POLICY]"'), tmp_path, 60, room, print)
    with contextlib.closing(launches), launches.finished(Plan(1)) as running:
        assert f"[{expected}]" in running.output
