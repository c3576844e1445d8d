"""Put a golden's weights into a model, sharded or not. Each rank reads only the rows that it holds."""

import torch
from torch import nn

from gradsnap.errors import InputError
from gradsnap.frameworks.dtensor import to_local
from gradsnap.frameworks.registry import FRAMEWORKS
from gradsnap.golden.keys import key_of
from gradsnap.golden.reader import Reader
from gradsnap.snapshot.buffers import named_buffers
from gradsnap.snapshot.mapping import Mapping, ShapeMismatch
from gradsnap.snapshot.parameters import Parameters
from gradsnap.snapshot.pieces import Piece, Snapshot


def allocate(model: nn.Module, device: torch.device) -> None:
    """Give meta parameters memory, and move the rest to `device`. Buffers keep their values."""
    moved: dict[int, nn.Parameter] = {}
    ties = [(m, name, p) for m in model.modules() for name, p in m._parameters.items() if p is not None]
    attributes = {id(parameter): dict(vars(parameter)) for _, _, parameter in ties}
    # FSDP2 re-reads its shards only through `_apply`.
    model._apply(lambda t: torch.empty_like(t, device=device) if t.is_meta else t.to(device))
    # `_apply` makes a new parameter for each name, which unties tied ones and drops their attributes.
    for module, name, old in ties:
        new = module._parameters[name]
        assert new is not None
        module._parameters[name] = moved.setdefault(id(old), new)
        vars(new).update(attributes[id(old)] | vars(new))


@torch.no_grad()
def load_weights(model: nn.Module, reader: Reader, mapping: Mapping | None = None) -> None:
    for module in model.modules():
        for framework in FRAMEWORKS:
            framework.before_loading(module)
    parameters = Parameters(model, reader.manifest, mapping)
    targets, found = Snapshot(), []
    for bound in parameters.bound:
        if bound.storage.parameter.is_meta:
            raise InputError(
                f"'{bound.names[0]}' is on the meta device. Call model.to_empty(device=...) first."
            )
        try:
            found += parameters.place(bound, bound.storage.weight())
        except ShapeMismatch as mismatch:
            raise InputError(
                f"{mismatch}. If it is padded, transposed, fused or a shard, say so with a gradsnap.Mapping."
            ) from None
    # Only now is anything written, so a bad mapping leaves the model untouched.
    for placed in found:
        for name, piece in placed.pieces:
            targets.add(key_of("weight", name), piece)
        if placed.padding is not None:
            placed.padding.fill_(placed.fill)
    overwrite(targets.pieces, reader)
    _load_buffers(model, reader)
    for module in model.modules():
        for framework in FRAMEWORKS:
            framework.after_loading(module)


def overwrite(targets: dict[str, list[Piece]], reader: Reader) -> None:
    """Fill each piece with the golden's values for its key."""
    windows = [w for key, pieces in targets.items() for w in reader.windows(key, (p.rows for p in pieces))]
    devices = (piece.values.device for pieces in targets.values() for piece in pieces)
    for window, values in reader.stream(windows, next(devices, torch.device("cpu"))):
        for piece in targets[window.key]:
            if found := piece.overlap(window.start, values):
                found[1].copy_(found[2])


def _load_buffers(model: nn.Module, reader: Reader) -> None:
    """Load the buffers that a checkpoint would hold. The model's own code computes the rest."""
    recorded = reader.manifest.buffers
    own = named_buffers(model)
    for name in (name for name, entry in recorded.items() if entry.persistent):
        values = reader.tensor(key_of("buffer", name))
        matches = [name]
        if name not in own:
            # transformers renames modules between releases (rotary_embeddings, rotary_emb).
            last = name.rpartition(".")[2]
            matches = [n for n in own if n not in recorded and n.rpartition(".")[2] == last]
        if len(matches) == 1 and to_local(own[matches[0]]).shape == values.shape:
            to_local(own[matches[0]]).copy_(values)
