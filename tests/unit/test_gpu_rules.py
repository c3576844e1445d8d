"""The decisions about GPUs and NVIDIA's libraries that need no GPU to check."""

import importlib
import sys
from unittest import mock

import pytest

from gradsnap.errors import Unavailable
from gradsnap.launch.gpus import Seat, count_gpus, nccl_settings
from gradsnap.sources.builtin.backends.te.runtime import gathers_packed_input
from gradsnap.sources.builtin.matrix import RunSpec
from gradsnap.sources.builtin.strategies.mfsdp import failure_notes, import_megatron_fsdp


def settings(seats, **environment):
    return [nccl_settings(seats, rank, environment) for rank in range(len(seats))]


@pytest.mark.parametrize(
    ("seats", "indices", "count"),
    [
        ([Seat("a", rank, (f"GPU-{rank}",)) for rank in range(4)], [0, 0, 0, 0], 4),  # --gpus-per-task=1
        ([Seat(host, rank, (f"{host}0", f"{host}1")) for host in "ab" for rank in (0, 1)], [0, 1, 0, 1], 4),
        ([Seat("a", 0, ("A", "B")), Seat("a", 1, ("C", "D"))], [0, 1], 4),
    ],
)
def test_ranks_with_gpus_of_their_own_leave_nccl_alone(seats, indices, count):
    assert settings(seats) == [{}] * len(seats)
    assert ([seat.number for seat in seats], count_gpus(seats)) == (indices, count)


def test_only_ranks_on_one_card_are_told_apart():
    seats = [Seat("a", rank, ("A", "B")) for rank in range(3)]
    assert [own.get("NCCL_HOSTID") for own in settings(seats)] == ["gradsnap-0", None, "gradsnap-2"]
    assert [own["NCCL_IB_DISABLE"] for own in settings(seats)] == ["1"] * 3
    containers = [Seat(host, 0, ("A",)) for host in "ab"]
    assert count_gpus(containers) == 1 and all("NCCL_HOSTID" in own for own in settings(containers))


def test_the_users_nccl_settings_are_kept():
    assert settings([Seat("a", rank, ("A",), f"mine{rank}") for rank in (0, 1)]) == [{}, {}]
    assert settings([Seat("a", rank, ("A",), "mine") for rank in (0, 1)], NCCL_IB_DISABLE="0") == [
        {"NCCL_HOSTID": f"mine-{rank}", "NCCL_IB_DISABLE": "0"} for rank in (0, 1)
    ]


def test_all_gather_takes_packed_input_from_2_18():
    versions = ["2.12.0", "2.17.1", "2.18.0+1a2b3c4", "2.21.0"]
    assert [gathers_packed_input(version) for version in versions] == [False, False, True, True]


@pytest.mark.parametrize(
    ("version", "phrases"),
    [
        ("0.6.1", ["under hybrid_optim", "replicas of one rank each", "0.6.1 can spoil"]),
        ("0.7.0rc1", ["0.7.0rc1 can spoil"]),
        ("0.8.0", ["0.8.0 can spoil"]),
        ("0.10.0", ["0.10.0 may too"]),
    ],
)
def test_notes_on_megatron_fsdp_go_by_its_version(version, phrases):
    run = RunSpec("golden", "mfsdp", 2, variants=(("mfsdp_sharding", "hybrid_optim"),))
    for note, phrase in zip(failure_notes(version, run, replicas=2), phrases, strict=True):
        assert phrase in note and version in note
    assert not failure_notes(version, RunSpec("golden", "mfsdp", 2, variants=(("mfsdp_output", "list"),)), 1)


def test_megatron_cores_copy_serves_where_the_package_is_missing(tmp_path):
    def install(name, text):
        for loaded in [loaded for loaded in sys.modules if loaded.startswith("megatron")]:
            del sys.modules[loaded]
        (tmp_path / name).mkdir(parents=True, exist_ok=True)
        (tmp_path / name / "__init__.py").write_text(text)
        importlib.invalidate_caches()

    with mock.patch.dict(sys.modules), mock.patch.object(sys, "path", [str(tmp_path)]):
        install("megatron/core/distributed/fsdp/src/megatron_fsdp", "")
        with pytest.raises(Unavailable, match="too old"):
            import_megatron_fsdp()
        install("megatron/core/distributed/fsdp/src/megatron_fsdp", "MixedPrecisionPolicy = 'core'")
        assert import_megatron_fsdp().MixedPrecisionPolicy == "core"
        install("megatron_fsdp", "MixedPrecisionPolicy = 'package'")
        assert import_megatron_fsdp().MixedPrecisionPolicy == "package"
