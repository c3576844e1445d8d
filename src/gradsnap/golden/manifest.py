"""manifest.json: its fields and its digest."""

import dataclasses
import hashlib
import json
import math
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gradsnap.errors import InputError
from gradsnap.golden.keys import key_of, parse_key
from gradsnap.golden.later_steps import pack_later_steps

FORMAT_VERSION = 3
MANIFEST_NAME = "manifest.json"
ELEMENT_BYTES = {
    "float64": 8, "float32": 4, "float16": 2, "bfloat16": 2,
    "int64": 8, "int32": 4, "int16": 2, "int8": 1, "uint8": 1, "bool": 1,
}  # fmt: skip

SHARD_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]*\.safetensors")
_LFS_POINTER = b"version https://git-lfs"


@dataclass
class FileEntry:
    size: int
    header_bytes: int
    header_checksum: str
    linked: bool = False  # not stored: rebuilt by loading the model


@dataclass
class Seeded:
    """Each element is `spread` times a uniform number between -1 and 1, plus a mean."""

    seed: str
    spread: float
    means: list[float]  # one for each of as many equal runs of elements


@dataclass
class Link:
    """A tensor of the model's checkpoint that has the same shape, and in fp32 the same values."""

    file: str
    name: str


@dataclass
class TensorEntry:
    file: str  # empty if it is seeded or has a link
    offset: int  # of its first byte in the file
    dtype: str
    shape: list[int]
    chunk_rows: int
    checksums: list[str]
    norm: float | None = None
    largest: float | None = None  # in absolute value
    # Relative error and scale error of the tensor rolled by one along each axis.
    rolled: list[list[float]] | None = None
    noise_at: int | None = None  # where its values start in each `noise/` tensor
    # If a sketch is stored, the width of its bands on each axis. All but `shape` then describes the sketch.
    bands: list[int] | None = None
    coarse: bool | None = None  # the sketch has too few cells for blocks of them to be judged
    seeded: Seeded | None = None
    link: Link | None = None
    given_as: str | None = None  # the dtype of an input that is stored in a narrower one

    @property
    def is_derived(self) -> bool:
        return self.seeded is not None or self.link is not None

    @property
    def has_values(self) -> bool:
        """Not only their sketch."""
        return self.is_derived or (bool(self.file) and self.bands is None)

    @property
    def stored_shape(self) -> list[int]:
        if self.bands is None:
            return self.shape
        return [-(-size // width) for size, width in zip(self.shape, self.bands, strict=True)]

    @property
    def rows(self) -> int:
        return self.stored_shape[0] if self.shape else 1

    @property
    def row_bytes(self) -> int:
        return math.prod(self.stored_shape[1:]) * ELEMENT_BYTES[self.dtype]


@dataclass
class ParameterEntry:
    gradient: str  # recorded, none (the loss does not reach it) or frozen
    aliases: list[str] = field(default_factory=list)


@dataclass
class BufferEntry:
    persistent: bool
    changes: bool | None = None  # whether a step changes it; None where the recording did not look
    # Gradients do not depend on how rows are split, yet its new value may: each rank sees only its own rows.
    follows_split: bool = False


@dataclass
class TaskEntry:
    kind: str  # a name in the registry of tasks
    num_targets: list[float]  # for each step
    model: str | None = None
    revision: str | None = None
    config: dict[str, Any] | None = None
    default_backend: str = "eager"
    adapter: dict[str, Any] | None = field(default=None, kw_only=True)  # fields of PEFT's LoraConfig
    input_gradients: list[str] = field(default_factory=list)
    position_offset: int = 0
    dropout: dict[str, float] = field(default_factory=dict)  # the settings that recording turned off
    auxiliary_weight: float = 0.0  # of the model's `aux_loss`, in a language model's loss
    flattened: list[str] = field(default_factory=list)  # inputs whose rows the model takes end to end
    frames: list[list[int]] = field(default_factory=list)  # for each step and row, how many CTC scores
    split: int = 1  # the parts that the step was recorded in
    rows_interact: bool = False  # whether other parts give another result
    sees_padding: bool = False  # whether rows padded to another width do


@dataclass(frozen=True)
class OptimizerSettings:
    name: str = "adamw"
    lr: float = 1e-3
    weight_decay: float = 0.1  # on parameters of two or more dimensions
    clip: float = 1.0  # the global gradient norm; 0 for none
    beta1: float = 0.9  # SGD's momentum too
    beta2: float = 0.95
    # Far above the usual 1e-8, where the first update is ±lr whatever the gradient's size: that
    # hides every scale error and turns rounding noise into sign flips.
    eps: float = 1e-4
    schedule: str = "constant"
    warmup: int = 0  # steps, over which the learning rate rises from 0


@dataclass
class NearTies:
    """How far one dtype's rounding can sway one router's choices in one step."""

    window: float  # between the golden's scores of two experts that may change places
    reach: float  # how far a token's sketch may lie from the golden's, relative to its norm
    most: int  # tokens that may be replayed


@dataclass
class NoiseEntry:
    probes: int
    typical: float  # the median gradient's relative noise
    pooled_scale: list[float]  # for each step
    near_ties: dict[str, NearTies] = field(default_factory=dict)  # by `routing/` key


@dataclass
class Draw:
    """What a weight or buffer that depends on the seed looked like at the start."""

    mean: float
    variance: float
    kurtosis: float
    zeros: float  # their share
    twin: str  # the first weight with the same values, which is usually itself


@dataclass
class StartEntry:
    """Which starting values depend on the seed. All others must be the golden's."""

    # By a weight's name or a buffer's key. None for one whose draws look too unlike each other to be judged.
    draws: dict[str, Draw | None]
    drawn_buffers: list[str]


@dataclass
class SettingsEntry:
    """What a script was seen to set, by its last step."""

    # By setting, and then by its value: the parameters that have it. An engine's groups name none.
    optimizer: dict[str, dict[str, list[str]]]
    clipping: list[float] | None  # the largest norms allowed. None if the optimizer may clip by itself
    clipping_acted: bool
    dropout: list[dict[str, list[float]]]  # for each step, the rates in force by where they are set
    schedule: dict[str, float] = field(default_factory=dict)  # the largest learning rate of some later steps


@dataclass
class CommandEntry:
    """What a watched command did besides its results. `text` is never run."""

    text: str
    # Whether the reference gave its own results when it was fed, at its model's arguments and at its loaders.
    feedable: bool = False
    loader_feedable: bool = False
    idle_numbers: list[str] = field(default_factory=list)  # scalars that stayed behind then, to no effect
    draws_in_model: bool = False  # whether some of the stored draws come once the model has been called
    random: bool = False  # it draws numbers that matter and cannot be fed
    calls_model_early: bool = False  # without gradients, before a step trains it, as for pseudo-labels
    # The 16-bit dtypes that a model with fp32 weights casts to by itself. None if such casts were not lifted.
    casts_down: list[str] | None = None
    start: StartEntry | None = None
    settings: SettingsEntry | None = None
    interacting_module: str | None = None  # the first in which one sample reaches another
    setup: dict[str, dict[str, list[str]]] = field(default_factory=dict)  # modules, by setting and by value
    # For each step:
    targets: list[list[int]] = field(default_factory=list)  # in each micro-batch
    learning_rates: list[list[float]] = field(default_factory=list)
    scheduler_steps: list[int] = field(default_factory=list)  # since the step before
    even_tokens: list[bool] = field(default_factory=list)  # whether every target had one weight in the loss
    # By key, of the gradients that are sketched or in a sketched golden. The optimizer is given random ones of these.
    gradient_norms: dict[str, float] = field(default_factory=dict)
    exact_norms: bool = False  # whether they have just those, or as in version 2, those on average


@dataclass
class Manifest:
    task: TaskEntry
    reference: dict[str, Any] = field(default_factory=dict)
    environment: dict[str, str] = field(default_factory=dict)
    optimizer: OptimizerSettings | None = None
    losses: list[float] = field(default_factory=list)  # for people: the checks read the tensors
    warnings: list[str] = field(default_factory=list)
    unexercised: list[str] = field(default_factory=list)  # each says how to exercise it
    command: CommandEntry | None = None
    sketched: bool = False  # whether large results are stored as sketches
    noise: dict[str, NoiseEntry] = field(default_factory=dict)
    lacks_noise: bool = False  # of some dtype that was asked for, and that the step cannot run in
    boundaries: list[str] = field(default_factory=list)
    prologue: list[str] = field(default_factory=list)  # the modules that run before the first block
    parameters: dict[str, ParameterEntry] = field(default_factory=dict)
    buffers: dict[str, BufferEntry] = field(default_factory=dict)
    files: dict[str, FileEntry] = field(default_factory=dict)
    tensors: dict[str, TensorEntry] = field(default_factory=dict)
    digest: str = ""

    @property
    def steps(self) -> int:
        return len(self.task.num_targets)

    @property
    def stored_files(self) -> dict[str, FileEntry]:
        return {name: entry for name, entry in self.files.items() if not entry.linked}

    @property
    def links_weights(self) -> bool:
        return any(f.linked for f in self.files.values()) or any(e.link for e in self.tensors.values())

    def keys(self, *kinds: str, step: int | None = None) -> list[str]:
        listed = self.tensors if step is None else self._keys_by_step().get(step, [])
        return [key for key in listed if parse_key(key).kind in kinds]

    def _keys_by_step(self) -> dict[int, list[str]]:
        """Kept until tensors are added, so that a long run's time grows only as its steps do."""
        state = (id(self.tensors), len(self.tensors))
        if vars(self).get("_indexed") != state:
            index: dict[int, list[str]] = {}
            for key in self.tensors:
                index.setdefault(parse_key(key).step, []).append(key)
            self._index, self._indexed = index, state
        return self._index

    def parameter_shape(self, name: str) -> tuple[int, ...]:
        return tuple(self.tensors[key_of("weight", name)].shape)

    def parameter_count(self) -> int:
        return sum(math.prod(self.parameter_shape(name)) for name in self.parameters)


def digest_of(fields: dict[str, Any]) -> str:
    """Taken over the parsed fields, so that line endings and indentation do not matter."""
    content = {name: value for name, value in fields.items() if name != "digest"}
    canonical = json.dumps(content, sort_keys=True, separators=(",", ":"))
    return "sha256:" + hashlib.sha256(canonical.encode()).hexdigest()


def dump_manifest(manifest: Manifest) -> str:
    """Set the digest and return the file's text, with one line for each table entry."""
    fields = json.loads(json.dumps(dataclasses.asdict(manifest)))
    del fields["digest"]
    fields["tensors"] = {
        key: {name: value for name, value in entry.items() if value is not None}
        for key, entry in fields["tensors"].items()
    }
    if manifest.command is not None:
        pack_later_steps(fields)
    fields = {"format_version": FORMAT_VERSION, **fields}
    manifest.digest = fields["digest"] = digest_of(fields)
    sections = []
    for name, value in fields.items():
        text = json.dumps(value)
        if isinstance(value, dict) and value:
            entries = ",\n".join(f"  {json.dumps(key)}: {json.dumps(item)}" for key, item in value.items())
            text = f"{{\n{entries}\n }}"
        sections.append(f' "{name}": {text}')
    return "{\n" + ",\n".join(sections) + "\n}\n"


def refuse_lfs_pointer(path: Path, start: bytes) -> None:
    if start.startswith(_LFS_POINTER):
        raise InputError(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull`.")
