"""Open a golden for reading, first fetching the weights that it only links to."""

import uuid
from pathlib import Path

import torch

from gradsnap.environment import cache_folder
from gradsnap.errors import InputError
from gradsnap.golden.keys import parse_key
from gradsnap.golden.manifest import MANIFEST_NAME, Manifest
from gradsnap.golden.pinned import bytes_of
from gradsnap.golden.reader import Reader
from gradsnap.golden.shards import checksum
from gradsnap.sources.builtin.tasks.huggingface.config import refuse_code
from gradsnap.sources.builtin.tasks.huggingface.source import has_weights, load_model


def open_reader(folder: Path, manifest: Manifest, trust_remote_code: bool) -> Reader:
    linked = [name for name, entry in manifest.files.items() if entry.linked]
    cache = cache_folder() / "linked-weights"
    if not all((cache / name).is_file() for name in linked):
        refuse_code(manifest.task.config or {}, str(folder / MANIFEST_NAME), trust_remote_code)
        _fetch_weights(manifest, cache, linked, trust_remote_code)
    reader = Reader(folder, manifest, cache)
    # Ranks read only the large tensors that they need. The small ones are checked now, so that
    # damage shows whichever dtype is run.
    small = ("batch", "buffer", "noise", "routing", "routing_scores", "activation", "activation_grad")
    for key in manifest.keys(*small, "grad_norm", "new_buffer"):
        reader.tensor(key)
    return reader


def _fetch_weights(manifest: Manifest, cache: Path, files: list[str], trusted: bool) -> None:
    """Lay the model's weights out in the cache, at the offsets that the manifest gives."""
    task = manifest.task
    if not (task.model and has_weights(task)):
        raise InputError(
            f"The golden links to the weights in {task.model}, and there are none. Put them back there."
        )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(manifest.reference.get("seed", 0))
        weights = dict(load_model(task, trusted, []).named_parameters(remove_duplicate=False))
    for name in files:
        partial = cache / f"{name}.{uuid.uuid4().hex}"
        try:
            cache.mkdir(parents=True, exist_ok=True)
            with partial.open("wb") as file:
                for key, entry in ((k, e) for k, e in manifest.tensors.items() if e.file == name):
                    values = weights.get(parse_key(key).name, torch.empty(0)).detach().contiguous()
                    data, step = bytes_of(values), entry.chunk_rows * entry.row_bytes
                    checksums = [checksum(data[at : at + step]) for at in range(0, len(data), step)]
                    if checksums != entry.checksums:
                        raise InputError(
                            f"'{key}' of {task.model}@{task.revision} does not match the golden's checksum. "
                            "Clear the model from the Hugging Face cache, or record the golden again."
                        )
                    file.seek(entry.offset)
                    file.write(data)
            partial.replace(cache / name)
        except OSError as error:
            raise InputError(
                f"Cannot cache weights in {cache}: {error.strerror}. Set XDG_CACHE_HOME."
            ) from None
        finally:
            partial.unlink(missing_ok=True)
