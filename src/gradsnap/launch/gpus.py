"""Which GPU each rank takes, and what NCCL must be told when ranks share one. Imports no torch."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple


class Seat(NamedTuple):
    """What one rank sees. A GPU's number differs from rank to rank, so only its identity is compared."""

    host: str
    local_rank: int
    gpus: tuple[str, ...]
    nccl_host: str | None = None  # the user's NCCL_HOSTID

    @property
    def number(self) -> int:
        return self.local_rank % len(self.gpus)

    @property
    def gpu(self) -> str:
        return self.gpus[self.number]


def count_gpus(seats: Sequence[Seat]) -> int:
    return len({gpu for seat in seats for gpu in seat.gpus})


def backend_for(device: str) -> str:
    return "cpu:gloo,cuda:nccl" if device == "cuda" else "gloo"


def nccl_settings(seats: Sequence[Seat], rank: int, environment: Mapping[str, str]) -> dict[str, str]:
    """NCCL refuses two ranks on one card, unless it takes them for separate hosts."""
    places = [(seat.gpu, seat.nccl_host) for seat in seats]
    if len(set(places)) == len(places):
        return {}
    # On every rank, since they must all choose the same network.
    settings = {"NCCL_IB_DISABLE": environment.get("NCCL_IB_DISABLE", "1")}
    if places.count(places[rank]) > 1:
        settings["NCCL_HOSTID"] = f"{seats[rank].nccl_host or 'gradsnap'}-{rank}"
    return settings
