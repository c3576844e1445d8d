"""Stream tensors into safetensors shards, and note each in the manifest."""

import dataclasses
import itertools
import json
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from gradsnap.errors import InputError
from gradsnap.golden.keys import RESULT_KINDS, parse_key
from gradsnap.golden.manifest import ELEMENT_BYTES, FileEntry, Manifest, TensorEntry
from gradsnap.golden.pinned import bytes_of
from gradsnap.golden.shards import checksum

CHUNK_BYTES = 2**20
MOST_CHUNK_BYTES = 4 * 2**20
SHARD_BYTES = 512 * 2**20
# The group whose many small tensors lie end to end in one, since a file's header would be as large as they are.
PACKED = "later"


def entry_for(key: str, tensor: Tensor) -> TensorEntry:
    """As yet with no place and no checksums."""
    dtype = str(tensor.dtype).removeprefix("torch.")
    if dtype not in ELEMENT_BYTES:
        raise InputError(f"'{key}' has dtype {dtype}. A golden stores only {', '.join(ELEMENT_BYTES)}.")
    entry = TensorEntry("", 0, dtype, list(tensor.shape), 1, [])
    entry.chunk_rows = max(1, min(entry.rows, _chunk_bytes(key, tensor) // max(1, entry.row_bytes)))
    return entry


def _chunk_bytes(key: str, tensor: Tensor) -> int:
    """Each checksum costs a reading thread the GIL, so a large result has few, yet enough for a node's 8 ranks.

    Inputs keep one size, since their checksums tell whether two goldens start alike.
    """
    if parse_key(key).kind not in RESULT_KINDS:
        return CHUNK_BYTES
    return max(CHUNK_BYTES, min(tensor.nbytes // 8, MOST_CHUNK_BYTES))


def checksums_of(entry: TensorEntry, values: Tensor) -> list[str]:
    """Of some whole chunks of the entry's tensor, contiguous and on the CPU."""
    data = bytes_of(values) if values.numel() else memoryview(b"")
    return [
        checksum(data[row * entry.row_bytes : (row + entry.chunk_rows) * entry.row_bytes])
        for row in range(0, len(values) if values.ndim else 1, entry.chunk_rows)
    ]


class Writer:
    """Holds at most one shard in memory. A file is named after its content."""

    def __init__(self, folder: Path, manifest: Manifest) -> None:
        self.folder = folder
        self.manifest = manifest
        self._group = ""
        self._pending: dict[str, tuple[Tensor, TensorEntry]] = {}
        self._pending_bytes = 0
        self._entries: dict[str, TensorEntry] = {}
        self._compact: dict[tuple[object, ...], TensorEntry] = {}  # by content
        self._twins: dict[str, tuple[TensorEntry, str | None]] = {}  # whose bytes each has, and its own dtype

    def add(self, group: str, key: str, tensor: Tensor) -> TensorEntry:
        """Tensors of one `group` share files. The entry reaches the manifest at the next `flush`."""
        entry = entry_for(key, tensor)
        if group != self._group or self._pending_bytes + tensor.nbytes > SHARD_BYTES:
            self.flush()
        values = tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        entry.checksums = checksums_of(entry, values)
        self._group = group
        self._pending[key] = (values, entry)
        self._entries[key] = entry
        self._pending_bytes += values.nbytes
        return entry

    def add_compactly(self, group: str, key: str, tensor: Tensor) -> None:
        """Integers are stored in the narrowest dtype that holds them, and equal tensors once."""
        narrow = tensor
        if tensor.dtype in (torch.int64, torch.int32) and tensor.numel():
            kinds = (torch.int8, torch.int16, torch.int32, torch.int64)
            narrow = next(values for values in map(tensor.to, kinds) if torch.equal(values, tensor))
        entry = entry_for(key, narrow)
        content = (entry.dtype, tuple(entry.shape), *checksums_of(entry, narrow.contiguous()))
        if content not in self._compact:
            self._compact[content] = self.add(group, key, narrow)
        self._twins[key] = (
            self._compact[content],
            None if narrow is tensor else entry_for(key, tensor).dtype,
        )

    def note(self, key: str, entry: TensorEntry) -> None:
        """List a tensor that is not stored, in its turn."""
        self._entries[key] = entry

    def flush(self) -> None:
        if self._pending:
            self._write_shard()
        self.manifest.tensors.update(self._entries)
        for key, (entry, given_as) in self._twins.items():
            self.manifest.tensors[key] = dataclasses.replace(entry, given_as=given_as)
        self._entries, self._twins = {}, {}

    def _write_shard(self) -> None:
        content = [(key, e.dtype, e.shape, e.checksums) for key, (_, e) in self._pending.items()]
        path = self.folder / f"{self._group}-{checksum(json.dumps(content).encode())}.safetensors"
        tensors = {key: values for key, (values, _) in self._pending.items()}
        starts = dict(
            zip(tensors, itertools.accumulate((v.nbytes for v in tensors.values()), initial=0), strict=False)
        )
        if self._group == PACKED:
            tensors = {PACKED: torch.cat([values.flatten().view(torch.uint8) for values in tensors.values()])}
        try:
            # One metadata key only: safetensors writes several in a random order.
            save_file(tensors, path, {"format": "pt"})
        except SafetensorError as error:
            raise OSError(str(error)) from None
        path.chmod(self.folder.stat().st_mode & 0o666)  # safetensors ignores the umask
        with path.open("rb") as file:
            prefix = file.read(8)
            header = file.read(int.from_bytes(prefix, "little"))
        header_bytes, layout = len(prefix + header), json.loads(header)
        self.manifest.files[path.name] = FileEntry(
            path.stat().st_size, header_bytes, checksum(prefix + header)
        )
        for key, (_, entry) in self._pending.items():
            start = starts[key] if self._group == PACKED else layout[key]["data_offsets"][0]
            entry.file, entry.offset = path.name, header_bytes + start
        self._pending, self._pending_bytes = {}, 0
