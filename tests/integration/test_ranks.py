"""What ranks exchange, on real process groups."""

import itertools
import socket

import pytest
import torch
from rank_scenarios import stale_copy
from support import LLAMA, handmade_golden

from gradsnap.errors import InputError
from gradsnap.launch.launcher import launcher
from gradsnap.launch.meeting import wait_seconds
from gradsnap.launch.protocol import Job, Ranks


def on_ranks(count, name, *arguments):
    with launcher() as ranks:
        return ranks.run(Job(Ranks(count, "cpu"), f"rank_scenarios:{name}", arguments, timeout=120), print)


def test_adding_sums_on_the_way_gives_what_gathering_them_gives(tmp_path):
    layouts = ["replicas", "rows", "columns, twice", "one rank", "a hole"]
    cases = itertools.product(layouts, ["same", "different", "nan"])
    generator = torch.Generator().manual_seed(0)
    tensors = {f"grad/{layout}/{fault}": torch.randn(7, 10, generator=generator) for layout, fault in cases}
    gaps = on_ranks(
        4, "measure_agrees_with_combine", tmp_path, handmade_golden(tmp_path, tensors, 1e-3).manifest
    )
    apart = {key for key, gap in gaps.items() if gap}
    assert len(gaps) == 15 and apart == {"grad/replicas/different", "grad/columns, twice/different"}


def test_a_ranks_memory_does_not_grow_with_the_rank_count(tmp_path):
    tensors = {"grad/sharded": torch.ones(4, 50_000), "grad/replicated": torch.ones(50_000, 2)}
    manifest = handmade_golden(tmp_path, tensors, 1e-3).manifest
    two, four = (on_ranks(count, "peak_of_measuring", tmp_path, manifest) for count in (2, 4))
    with launcher() as ranks:
        ranks.release()  # they still trace
    assert 2_000_000 < four < 1.05 * two


def test_the_gradient_norm_counts_each_element_once():
    assert on_ranks(4, "norm_of_shards_and_replicas") == [4.0] * 4


def test_amax_is_reduced_within_a_pipeline_stage():
    assert on_ranks(4, "stages") == [(0, [0, 1]), (0, [0, 1]), (1, [2, 3]), (1, [2, 3])]


def test_check_says_whom_it_waits_for_and_whose_copy_is_stale(tmp_path):
    alone, together, mixed = zip(
        *on_ranks(3, "checks", LLAMA, stale_copy(LLAMA, tmp_path / "old")), strict=True
    )
    assert "gradsnap: rank 0 is waiting for ranks 1-2 to call check. Call it on every rank" in alone[0]
    assert "CouldNotRun: Rank 0 gave up after" in alone[0] and "GRADSNAP_WAIT" in alone[0]
    assert together == ("pass",) * 3
    assert len(set(mixed)) == 1 and mixed[0].startswith("InputError: A copy of the golden is stale")
    assert f"that of rank 0 on {socket.gethostname()} ({tmp_path / 'old'}, " in mixed[0]
    assert "recorded 2020-01-01) is not that of ranks 1-2" in mixed[0]


@pytest.mark.parametrize("text", ["soon", "0", "nan"])
def test_a_wait_that_is_no_time_is_refused(monkeypatch, text):
    monkeypatch.setenv("GRADSNAP_WAIT", text)
    with pytest.raises(InputError, match=f"GRADSNAP_WAIT is '{text}'"):
        wait_seconds()
