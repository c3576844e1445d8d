"""Free one replay's model before the next is built."""

import gc

import torch

from gradsnap.golden.manifest import Manifest

# Below this many parameters, a collection costs more time than the memory is worth.
_LARGE_MODEL = 2**22


def release_model(manifest: Manifest, however_small: bool = False) -> None:
    """Hooks and wrappers hold cycles, and Python's collector counts objects, not their bytes."""
    if however_small or manifest.parameter_count() > _LARGE_MODEL:
        gc.collect()
        torch.cuda.empty_cache()  # ranks may share the card
