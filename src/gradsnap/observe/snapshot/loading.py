"""Put a golden's weights into a model, sharded or not. Each rank reads only the rows that it holds."""

import torch
from torch import nn

from gradsnap.errors import CouldNotRun, InputError
from gradsnap.frameworks.dtensor import to_local
from gradsnap.frameworks.registry import FRAMEWORKS
from gradsnap.golden.keys import key_of
from gradsnap.golden.reader import Reader
from gradsnap.observe.snapshot.buffers import named_buffers
from gradsnap.observe.snapshot.mapping import A_MAPPING, Mapping, Placed, ShapeMismatch, under_golden_names
from gradsnap.observe.snapshot.parameters import Parameters
from gradsnap.observe.snapshot.pieces import Piece, Snapshot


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
    targets, found = Snapshot(), _weights_and_copies(model, reader, mapping)
    # Only now is anything written, so a bad mapping leaves the model untouched.
    for placed in (placed for _, boxes in found for placed in boxes):
        for name, piece in placed.pieces:
            if _is_given(name, reader):
                targets.add(key_of("weight", name), piece)
        if placed.padding is not None:
            placed.padding.fill_(placed.fill)
    overwrite(targets.pieces, reader)
    load_buffers(under_golden_names(model, mapping), reader)
    for module in model.modules():
        for framework in FRAMEWORKS:
            framework.after_loading(module)
    _read_back(model, reader, mapping)


def _is_given(name: str, reader: Reader) -> bool:
    """A command's sketched golden has only the sketches of large weights that its script loads."""
    return reader.manifest.tensors[key_of("weight", name)].has_values


def _weights_and_copies(
    model: nn.Module, reader: Reader, mapping: Mapping | None
) -> list[tuple[str, list[Placed]]]:
    """Each place where this rank holds a weight, with the parameter's name."""
    parameters, found = Parameters(model, reader.manifest, mapping), []
    for bound in parameters.bound:
        name, storage = bound.names[0], bound.storage
        if storage.parameter.is_meta:
            raise InputError(f"'{name}' is on the meta device. Call model.to_empty(device=...) first.")
        try:
            found += [(name, parameters.place(bound, held)) for held in (storage.weight(), *storage.copies())]
        except ShapeMismatch as mismatch:
            raise InputError(
                f"{mismatch}. If it is padded, transposed, fused or a shard, say so with {A_MAPPING}."
            ) from None
    return found


def _read_back(model: nn.Module, reader: Reader, mapping: Mapping | None) -> None:
    """Find each weight and copy anew, and compare one row: a library may have handed out a temporary."""
    firsts: dict[str, list[tuple[str, Piece]]] = {}
    for name, boxes in _weights_and_copies(model, reader, mapping):
        # A tensor subclass may quantize what it is given.
        pieces = (pair for placed in boxes for pair in placed.pieces if type(pair[1].values) is torch.Tensor)
        if first := next(
            (pair for pair in pieces if pair[1].values.numel() and _is_given(pair[0], reader)), None
        ):
            values, offset = first[1].values, first[1].offset
            row = Piece(values[:1] if offset else values, offset)
            firsts.setdefault(key_of("weight", first[0]), []).append((name, row))
    windows = [w for key, rows in firsts.items() for w in reader.windows(key, (row.rows for _, row in rows))]
    for window, values in reader.stream(windows, torch.device("cpu")):
        for name, row in firsts[window.key]:
            if found := row.overlap(window.start, values):
                own, golden = found[1].cpu(), found[2].to(found[1].dtype)
                if not ((own == golden) | golden.isnan()).all():
                    raise CouldNotRun(
                        f"'{name}' does not hold the golden's values after loading. It shares memory with "
                        "another parameter, or a library keeps it elsewhere. Load the weights before wrapping."
                    )


def overwrite(targets: dict[str, list[Piece]], reader: Reader) -> None:
    """Fill each piece, so that it stands for the golden's values for its key."""
    windows = [w for key, pieces in targets.items() for w in reader.windows(key, (p.rows for p in pieces))]
    devices = (piece.values.device for pieces in targets.values() for piece in pieces)
    for window, values in reader.stream(windows, next(devices, torch.device("cpu"))):
        for piece in targets[window.key]:
            if found := piece.overlap(window.start, values):
                found[1].copy_(found[2] if piece.divisor == 1 else found[2] * piece.divisor)


def load_buffers(model: nn.Module, reader: Reader) -> None:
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
