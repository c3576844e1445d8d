"""What becomes of a watched rank's snapshots: the reference's are stored, and any other's are measured."""

import contextlib
import hashlib
import math
import pickle
import shutil
import uuid
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from gradsnap.errors import InputError
from gradsnap.frameworks.walking import named_storages
from gradsnap.golden.keys import DETAILED_STEPS, key_of, parse_key
from gradsnap.golden.manifest import BufferEntry, Manifest, ParameterEntry, TaskEntry, TensorEntry
from gradsnap.golden.reader import Reader
from gradsnap.observe.measure.full import FullMeasurer
from gradsnap.observe.measure.ranks import RankSums
from gradsnap.observe.measure.sketched import Cells
from gradsnap.observe.plan import Plan
from gradsnap.observe.snapshot.buffers import named_buffers
from gradsnap.observe.snapshot.loading import overwrite
from gradsnap.observe.snapshot.pieces import Piece, Problem, Snapshot
from gradsnap.sources.command.channel import MANIFEST, place, wait_for
from gradsnap.sources.command.shared_norms import SharedNorms
from gradsnap.sources.command.sketches import bands_of, cells_of, is_sketched, put_placeholders

_WRITING_THREADS = 4
_BYTES_OF_A_STEP = 2048  # for each parameter, while its coarse sketches are being recorded


class Stored(NamedTuple):
    """A piece of the reference, in a file."""

    path: Path
    offset: tuple[int, ...]
    shape: tuple[int, ...]
    dtype: str

    def take(self) -> Piece:
        # Not np.load: it parses its header with `ast`, which Python 3.11 cannot do on two threads at once.
        values = torch.from_numpy(np.fromfile(self.path, self.dtype).reshape(self.shape))
        self.path.unlink()
        return Piece(values, self.offset)


class StoredCells(NamedTuple):
    """A sketched piece of the reference."""

    cells: Cells
    rough_norm: float  # of a gradient's piece itself, summed in fp32


def _norms(pieces: dict[str, list[Piece]], dtype: torch.dtype) -> dict[str, list[float]]:
    """Each piece's, summed in `dtype`."""
    found = [piece.unscaled().to(dtype).norm() for held in pieces.values() for piece in held]
    norms = iter(torch.stack([norm.to(found[0].device) for norm in found]).tolist() if found else [])
    return {key: [next(norms) for _ in held] for key, held in pieces.items()}


def require_room(folder: Path, needed: float, what: str) -> None:
    if (free := shutil.disk_usage(folder).free) < needed:
        raise InputError(
            f"{what} needs {needed / 1e9:.3g} GB, and the disk of {folder} has {free / 1e9:.3g} GB free. Free some "
            "space, record with --sketch or fewer --steps, or give the command a smaller model."
        )


class ReferenceSink:
    fills_sparse = True

    def __init__(self, plan: Plan, folder: Path, model: nn.Module, optimized: set[int]) -> None:
        self.manifest, self._folder = Manifest(TaskEntry("command", []), sketched=plan.sketch), folder
        self._shared, self.norms = SharedNorms(folder, is_alone=place()[1] == 1), dict[str, float]()
        for (name, *aliases), storage in named_storages(model):
            if 0 in (shape := list(storage.shape())):
                continue
            trains = id(storage.parameter) in optimized and storage.parameter.requires_grad
            self.manifest.parameters[name] = ParameterEntry("recorded" if trains else "frozen", aliases)
            self.manifest.tensors[key_of("weight", name)] = TensorEntry("", 0, "float32", shape, 1, [])
        self.manifest.buffers = {
            name: BufferEntry(True, False) for name in named_buffers(model, persistent_only=True)
        }
        trained = (name for name, entry in self.manifest.parameters.items() if entry.gradient == "recorded")
        results = (
            2
            * min(plan.steps, DETAILED_STEPS)
            * sum(math.prod(self.manifest.parameter_shape(name)) for name in trained)
        )
        whole = 0 if plan.sketch else 4 * (self.manifest.parameter_count() + results)
        require_room(
            folder, whole + _BYTES_OF_A_STEP * plan.steps * len(self.manifest.parameters), "This golden"
        )
        (folder / "pieces").mkdir(exist_ok=True)
        self._claimed: dict[str, bool] = {}
        self._pool, self._writes = ThreadPoolExecutor(_WRITING_THREADS), list[Future[None]]()

    def take(self, snapshot: Snapshot) -> RankSums:
        self.finish()  # so that the host holds one snapshot at a time
        own = {key: [p for p in pieces if self._claim(key, p)] for key, pieces in snapshot.pieces.items()}
        bands = {key: found for key in own if (found := bands_of(key, self.manifest))}
        parts: dict[str, list[Any]] = {
            key: list(map(self._store, own[key])) for key in own if key not in bands
        }
        gradients = self.replaceable(Snapshot(own))
        rough, exact = _norms(gradients, torch.float32), _norms(gradients, torch.float64)
        coarse = {key for key in bands if parse_key(key).step > DETAILED_STEPS}
        for key, cells in cells_of(own, bands, coarse).items():
            parts[key] = list(map(StoredCells, cells, rough.get(key, [0.0] * len(cells))))
        self._shared.tell(
            {
                key: [(p.values.numel(), norm**2) for p, norm in zip(own[key], exact[key], strict=True)]
                for key in exact
            }
        )
        return RankSums(parts, snapshot.problems, snapshot.not_given)

    def _claim(self, key: str, piece: Piece) -> bool:
        """Of replicas, only the first to ask writes, and it does so in every step."""
        name = hashlib.sha256(repr((parse_key(key)[:2], piece.box)).encode()).hexdigest()
        if name not in self._claimed:
            self._claimed[name] = False
            with contextlib.suppress(FileExistsError):
                (self._folder / "pieces" / name).touch(exist_ok=False)
                self._claimed[name] = True
        return self._claimed[name]

    def replaceable(self, gradients: Snapshot) -> dict[str, list[Piece]]:
        keys = (key for key in gradients.pieces if parse_key(key).kind == "grad")
        return {key: gradients.pieces[key] for key in keys if is_sketched(parse_key(key).step, self.manifest)}

    def replace(self, gradients: dict[str, list[Piece]]) -> None:
        for key in gradients:
            self.norms[key] = self._shared.norm(
                key, math.prod(self.manifest.parameter_shape(parse_key(key).name))
            )
        put_placeholders(gradients, self.norms, self.manifest)

    def _store(self, piece: Piece) -> Stored:
        values: Tensor = piece.unscaled().float() if piece.values.is_floating_point() else piece.values
        array = values.to("cpu", copy=True, memory_format=torch.contiguous_format).numpy()
        stored = Stored(
            self._folder / "pieces" / uuid.uuid4().hex, piece.offset, array.shape, array.dtype.str
        )
        self._writes.append(self._pool.submit(array.tofile, stored.path))
        return stored

    def finish(self) -> None:
        while self._writes:
            self._writes.pop().result()


class MeasuringSink:
    def __init__(self, plan: Plan, folder: Path) -> None:
        assert plan.golden is not None
        self.manifest = pickle.loads(wait_for(folder, MANIFEST).read_bytes())
        self.reader, self._elementwise = Reader(Path(plan.golden), self.manifest), plan.elementwise
        # A reference whose placeholders had no exact norms put none in a sparse gradient.
        self.fills_sparse = self.manifest.command.exact_norms or not self.manifest.sketched

    def take(self, snapshot: Snapshot) -> RankSums:
        """A command's steps need not all reach the same parameters, so each step's own results say which it does."""
        tensors, problems, not_given = self.manifest.tensors, dict(snapshot.problems), set(snapshot.not_given)
        for key, problem in snapshot.problems.items():
            if problem.check == "missing" and not (key in tensors and tensors[key].norm):
                del problems[key]
                not_given.add(key)
        for key, pieces in snapshot.pieces.items():
            if key not in tensors and parse_key(key).kind == "grad" and any(p.values.any() for p in pieces):
                problems[key] = Problem("extra", "not zero, though in the golden this step does not reach it")
        bands = {key: found for key in snapshot.pieces if key in tensors and (found := tensors[key].bands)}
        whole = Snapshot({key: pieces for key, pieces in snapshot.pieces.items() if key not in bands})
        parts: dict[str, list[Any]] = FullMeasurer(self.reader).parts(whole, self._elementwise)
        parts |= cells_of(snapshot.pieces, bands, {key for key in bands if tensors[key].coarse})
        return RankSums(parts, problems, not_given)

    def replaceable(self, gradients: Snapshot) -> dict[str, list[Piece]]:
        return {key: pieces for key, pieces in gradients.pieces.items() if key in self.manifest.tensors}

    def replace(self, gradients: dict[str, list[Piece]]) -> None:
        if gradients.keys() <= (norms := self.manifest.command.gradient_norms).keys():
            put_placeholders(gradients, norms, self.manifest, self.manifest.command.exact_norms)
        else:
            overwrite(gradients, self.reader)

    def finish(self) -> None:
        pass
