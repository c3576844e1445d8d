"""What to record. Imports no torch."""

from dataclasses import dataclass, field
from typing import Any

from gradsnap.errors import InputError, require_choice
from gradsnap.golden.optimizers import check_settings
from gradsnap.sources.builtin.matrix import flag, split_list


@dataclass(frozen=True)
class Request:
    model: str | None = None
    case: Any = None
    from_golden: str | None = None
    revision: str | None = None
    overrides: dict[str, Any] = field(default_factory=dict)
    data: str | None = None
    rows: int | None = None
    max_length: int | None = None
    seed: int = 0
    steps: int | None = None
    optimizer: dict[str, Any] = field(default_factory=dict)  # fields of OptimizerSettings
    backend: str | None = None
    dtype: str | None = None
    device: str | None = None
    strategy: str = "single"
    nproc: int = 1
    calibrate: Any = None
    link_weights: bool = False
    trust_remote_code: bool = False
    column: str | None = None
    position_offset: int | None = None
    shrink: bool = False
    lora: int | None = field(default=None, kw_only=True)  # an adapter's rank
    command: Any = None  # text, or a list of words
    timeout: float | None = None  # for each launch of a command
    split: int | None = None
    sketch: bool | None = None  # by default, only if the golden that it is recorded from is sketched
    block_by_block: bool = field(default=False, kw_only=True)  # even if the model fits the device

    def __post_init__(self) -> None:
        if self.command is not None:
            self._check_command()
        elif self.timeout is not None:
            raise InputError("--timeout is for recording a command. Drop it.")
        elif (self.model is None) == (self.case is None and self.from_golden is None):
            raise InputError(
                "Give one of --model, --case, --from and a command after --. A golden made from a case needs "
                "--case with --from."
            )
        data_options = (self.data, self.rows, self.max_length, self.column, self.position_offset)
        if self.case is not None and (self.overrides or any(value is not None for value in data_options)):
            raise InputError(
                "A case brings its own model and batch. Drop --set, --data, --rows and --max-length."
            )
        if self.from_golden is not None and any(value is not None for value in data_options):
            raise InputError("--from uses the golden's stored batch. For other data, record with --model.")
        if self.column is not None and self.data is None:
            raise InputError("--column names a column of --data. Add the file, or drop it.")
        if self.model is None and (self.revision or self.shrink):
            raise InputError(f"{'--shrink' if self.shrink else '--revision'} goes with --model. Drop it.")
        if self.lora is not None and (self.model is None or self.lora < 1):
            raise InputError(
                "--lora takes a rank of 1 or more, and goes with --model. Correct it, or drop it."
            )
        if self.shrink and self.link_weights:
            raise InputError(
                "--shrink makes weights of its own, so there are none to link. Drop --link-weights."
            )
        for name in ("rows", "max_length", "position_offset", "steps", "nproc", "split"):
            if (value := getattr(self, name)) is not None and value < 1:
                raise InputError(f"--{name.replace('_', '-')} is {value}. Give 1 or more.")
        if self.optimizer and self.steps is None and self.from_golden is None:
            raise InputError("Optimizer settings need --steps. Add it, or drop them.")
        require_choice("recording strategy", self.strategy, ("single", "fsdp2"))
        if self.strategy == "single" and self.nproc != 1:
            raise InputError("To record on several ranks, add --strategy fsdp2.")
        for name in ("backend", "dtype"):
            if getattr(self, name) is not None and len(split_list(name, getattr(self, name))) > 1:
                raise InputError(f"A golden has one {name}. Give --{name} one value.")
        if self.calibrate is not None:
            split_list("dtype", self.calibrate)
        check_settings(self.optimizer)

    def _check_command(self) -> None:
        plain = Request(case="")
        for name, value in vars(self).items():
            if name not in ("command", "timeout", "steps", "calibrate", "sketch") and value not in (
                None,
                getattr(plain, name),
            ):
                given = {"overrides": "set", "from_golden": "from"}.get(name, name)
                raise InputError(
                    f"A command brings its own model, data and optimizer, so {flag(given)} does not apply. Drop it."
                )
