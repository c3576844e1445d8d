"""The norms of a reference's gradients, which its ranks must agree on, though each may hold only a part."""

import math
import pickle
import time
import uuid
from pathlib import Path

from gradsnap.errors import CouldNotRun

_PATIENCE_SECONDS = 120
Parts = dict[str, list[tuple[int, float]]]  # by key, each part's number of elements and its sum of squares


class SharedNorms:
    """Each part is told by one rank, through a file. That adds no collective to the script's own."""

    def __init__(self, folder: Path, is_alone: bool) -> None:
        self._folder, self._is_alone = folder / "norms", is_alone
        self._parts: Parts = {}
        self._read: set[Path] = set()
        self._folder.mkdir(exist_ok=True)

    def tell(self, parts: Parts) -> None:
        if self._is_alone:
            self._parts |= parts
        elif parts:
            partial = self._folder.with_name(uuid.uuid4().hex)
            partial.write_bytes(pickle.dumps(parts))
            partial.rename(self._folder / partial.name)

    def norm(self, key: str, elements: int) -> float:
        """Waits until all the tensor's elements have been told."""
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while not self._is_alone and sum(count for count, _ in self._parts.get(key, [])) < elements:
            if time.monotonic() > deadline:
                raise CouldNotRun(f"The reference's ranks hold only a part of {key}. Record on one rank.")
            new = set(self._folder.iterdir()) - self._read
            self._read |= new
            for parts in (pickle.loads(path.read_bytes()) for path in new):
                for name, told in parts.items():
                    self._parts.setdefault(name, []).extend(told)
            if not new:
                time.sleep(0.002)
        return float(f"{math.sqrt(math.fsum(squares for _, squares in self._parts[key])):.7g}")
