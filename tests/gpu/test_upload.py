"""The path by which a large golden reaches a GPU, with its sizes shrunk to fit a small one."""

import pytest
import torch

from gradsnap.errors import InputError
from gradsnap.golden import reader, writer
from gradsnap.golden.manifest import Manifest, TaskEntry

pytestmark = pytest.mark.gpu


@pytest.fixture
def stored(tmp_path, monkeypatch):
    sizes = {"_CACHE_BYTES": 0, "_THREAD_THRESHOLD_BYTES": 0, "STAGE_BYTES": 2**12, "WINDOW_BYTES": 2**14}
    for name, size in sizes.items():
        monkeypatch.setattr(reader, name, size)
    for name in ("CHUNK_BYTES", "MOST_CHUNK_BYTES"):
        monkeypatch.setattr(writer, name, 2**10)
    tensors = {
        "loss": torch.tensor(2.5),
        "grad/tall": torch.randn(9001, 7),
        "grad/wider_than_a_stage": torch.randn(40, 3001),
        "batch/input_ids": torch.arange(5000),
    }
    manifest = Manifest(TaskEntry("case", [1]))
    out = writer.Writer(tmp_path, manifest)
    for key, values in tensors.items():
        out.add("results", key, values)
    out.flush()
    return reader.Reader(tmp_path, manifest), tensors


def upload(source):
    entries = source.manifest.tensors
    windows = [window for key in entries for window in source.windows(key, [(0, entries[key].rows)])]
    return list(source.stream(windows, torch.device("cuda", 0)))


def test_every_value_arrives(stored):
    source, tensors = stored
    found = upload(source)
    assert len(found) > 50 and all(values.is_cuda for _, values in found)
    for key, expected in tensors.items():
        arrived = torch.cat([values for window, values in found if window.key == key])
        assert torch.equal(arrived.cpu().view(expected.shape), expected)


def test_a_flipped_bit_is_refused(stored):
    source, _ = stored
    entry = source.manifest.tensors["grad/tall"]
    data = bytearray((source.folder / entry.file).read_bytes())
    data[entry.offset + 100_000] ^= 1
    (source.folder / entry.file).write_bytes(data)
    with pytest.raises(InputError, match="'grad/tall' fails its checksum"):
        upload(source)
