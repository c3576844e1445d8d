"""What a log gets while a long check runs."""

import time

from gradsnap.reports.terminal import Terminal


def test_a_log_gets_one_line_of_progress_a_minute(capsys, monkeypatch):
    clock = [0]
    monkeypatch.setattr(time, "monotonic", lambda: clock[0])
    with Terminal() as terminal, Terminal(quiet=True) as quiet:
        for clock[0] in range(0, 150, 10):
            terminal.progress(f"step {clock[0]}")
            quiet.progress("unseen")
    assert capsys.readouterr() == ("", "step 60\nstep 120\n")
