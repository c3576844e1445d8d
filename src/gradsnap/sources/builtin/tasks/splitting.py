"""Which rows of a batch go to which rank and micro-batch."""

from gradsnap.errors import InputError

# A copy of row 0 that counts for nothing. A rank with no rows must still join every collective,
# and an empty or all-padding batch crashes models or gives NaN.
FILLER = -1


def rows_of_rank(total: int, dp_rank: int, dp_size: int) -> list[int]:
    if not 0 <= dp_rank < dp_size:
        raise InputError(f"dp_rank is {dp_rank} and dp_size is {dp_size}. Give 0 <= dp_rank < dp_size.")
    return list(range(dp_rank, total, dp_size)) or [FILLER]


def split_rows(rows: list[int], parts: int, equal: bool = False) -> list[list[int]]:
    """Cut `rows` into `parts` micro-batches, none empty. With `equal`, filler evens them out."""
    groups = [rows[part::parts] or [FILLER] for part in range(parts)]
    return [group + [FILLER] * (len(groups[0]) - len(group)) for group in groups] if equal else groups


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def pack(lengths: list[int], capacity: int) -> list[list[int]]:
    """Indices of `lengths`, in order, in packs whose totals stay within `capacity`."""
    packs: list[list[int]] = []
    used = capacity
    for index, length in enumerate(lengths):
        if used + length > capacity:
            packs.append([])
            used = 0
        packs[-1].append(index)
        used += length
    return packs


def balanced_chunks(length: int, rank: int, size: int) -> list[int]:
    """A context-parallel rank's positions: an early chunk and a late one, so causal work is even."""
    chunk = length // (2 * size)
    starts = (rank * chunk, (2 * size - 1 - rank) * chunk)
    return [start + place for start in starts for place in range(chunk)]
