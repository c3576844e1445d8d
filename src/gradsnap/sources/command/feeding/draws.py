"""Record a step's random tensors, such as noise, timesteps and masks, or put the golden's in their place.

A draw is known by its signature and by how many of that signature came before it in its micro-batch. The golden
holds each one's rows for all the step's samples, so any split, on any device, can be given its own samples' rows.
"""

import math
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
import xxhash
from torch import Tensor, nn

from gradsnap.frameworks.walking import named_modules
from gradsnap.golden.keys import parse_key
from gradsnap.observe.instruments.dropout import generator_states
from gradsnap.observe.plan import Plan
from gradsnap.observe.records import DrawsRecord, OwnDraw
from gradsnap.sources.command.channel import place
from gradsnap.sources.command.feeding.intake import Intake
from gradsnap.sources.command.operator_mode import OperatorMode

_DISTRIBUTIONS = {
    "rand": "uniform", "uniform": "uniform", "randn": "normal", "normal": "normal", "randint": "integers",
    "bernoulli": "bernoulli", "exponential": "exponential", "multinomial": "multinomial", "poisson": "poisson",
    "_sample_dirichlet": "dirichlet", "_standard_gamma": "gamma", "log_normal": "log_normal",
    "random": "integers", "cauchy": "cauchy", "geometric": "geometric", "binomial": "binomial",
}  # fmt: skip
_DEFAULTS = {"from": 0, "to": 1, "low": 0, "high": None, "mean": 0, "std": 1, "p": None, "lambd": 1}


class Draws(OperatorMode):
    def __init__(self, plan: Plan, intake: Intake, is_watching: Callable[[], bool]) -> None:
        super().__init__()
        self._plan, self._intake, self._is_watching = plan, intake, is_watching
        self._running: list[nn.Module] = []  # the calls under way
        self.after_call = False  # whether the model has been called since the last backward pass
        self._names: dict[int, str] = {}
        self.begin_step(1)

    def name_modules(self, model: nn.Module) -> None:
        self._names = {id(module): name for name, module in named_modules(model)}

    def call(self, call: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        self._running.append(module)
        try:
            return call(module, *args, **kwargs)
        finally:
            self._running.pop()

    def begin_step(self, step: int) -> None:
        self._step, self.record, self.drawn = step, DrawsRecord(), list[tuple[str, Tensor]]()
        self._seen, self._taken = Counter[str](), Counter[str]()
        self._given: dict[tuple[str, int], Tensor] = {}  # by signature and the generators' state
        self._keys: dict[str, list[str]] | None = None

    def run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if torch.Tag.nondeterministic_seeded not in getattr(func, "tags", ()):
            return func(*args, **kwargs)
        operator = func.overloadpacket.__name__.removesuffix("_like").rstrip("_")
        if operator == "randperm":  # its values belong to no one sample, so it cannot be replayed
            self._intake.note_permutation()
        is_a_seed = operator == "random" and not args[0].ndim  # as a loader takes for each epoch
        distribution = _DISTRIBUTIONS.get(operator)
        if distribution is None or is_a_seed or not self._is_watching() or self._intake.is_loading():
            return func(*args, **kwargs)
        with torch._C.DisableTorchFunction():
            state = _digest(*generator_states())
            drawn = func(*args, **kwargs)
            if type(drawn) is Tensor and drawn.numel() and not drawn.is_meta and not drawn.is_complex():
                name = next(filter(None, (self._names.get(id(m)) for m in reversed(self._running))), "")
                signature = f"{name}/{distribution}{list(drawn.shape[1:])}/{_parameters(func, args, kwargs)}"
                self._on_draw(signature, state, drawn if drawn.ndim else drawn[None])
        return drawn

    def _on_draw(self, signature: str, state: int, drawn: Tensor) -> None:
        if torch._C._current_graph_task_id() != -1:
            # A recomputation gets what its forward pass got, if it would have drawn the same by itself.
            if (given := self._given.get((signature, state))) is not None:
                drawn.copy_(given)
        elif self._plan.feed is None:
            self.drawn.append((signature, drawn.to("cpu", copy=True)))
            self.record.in_model |= self.after_call
        elif (given := self._goldens(signature, drawn)) is not None:
            self._given[signature, state] = given
            drawn.copy_(given)
        else:
            self.record.unmatched.add(signature)

    def _goldens(self, signature: str, drawn: Tensor) -> Tensor | None:
        """The golden's values for this draw, if it has them."""
        assert self._plan.feed is not None
        manifest = self._intake.reader.manifest
        if self._keys is None:
            self._keys = {}
            for key in sorted(manifest.keys("draw", step=self._step), key=_number):
                self._keys.setdefault(parse_key(key).name.partition("/")[2], []).append(key)
        if not (keys := self._keys.get(signature)):
            return None
        key = keys[self._seen[signature] % len(keys)]
        self._seen[signature] += 1
        whole, total = self._intake.reader.tensor(key), int(manifest.task.num_targets[self._step - 1])
        samples = self.record.samples = self._plan.feed.samples[place()[0]].get(self._step, [])
        rows, left = divmod(len(whole), total or 1)  # of each sample
        if len(drawn) == len(whole) and (left or len(samples) != total):
            self.record.dealt.add(key)
            return whole  # it is not for samples, or is for the whole batch on every rank
        if left or not samples or len(drawn) % rows:
            return None
        first = self._taken[key] % len(samples)
        own = samples[first : first + len(drawn) // rows]
        if len(own) * rows != len(drawn):
            return None
        self._taken[key] += len(own)
        self.record.dealt.add(key)
        if bits := _bits(drawn, signature):
            self.record.own.setdefault(signature, []).append(OwnDraw(_digest(drawn), bits, own[0]))
        return whole.unflatten(0, (total, rows))[own].flatten(0, 1)


def _number(key: str) -> int:
    return int(parse_key(key).name.partition("/")[0])


def _parameters(func: Any, args: Any, kwargs: Any) -> str:
    """Of the distribution, where they are numbers and not the defaults."""
    given = {argument.name: argument.default_value for argument in func._schema.arguments}
    given |= dict(zip(given, args, strict=False)) | kwargs
    numbers = {name: given[name] for name in _DEFAULTS if isinstance(given.get(name), int | float)}
    return ", ".join(f"{name}={value:.6g}" for name, value in numbers.items() if value != _DEFAULTS[name])


def _digest(*tensors: Tensor) -> int:
    flat = (values.cpu().contiguous().flatten().view(torch.uint8) for values in tensors)
    return xxhash.xxh3_64_intdigest(b"".join(values.numpy().tobytes() for values in flat))


def _bits(drawn: Tensor, signature: str) -> float:
    """At least how unlikely it is to be drawn again. Masks count for nothing, since most of each may be ones."""
    if "/integers[" in signature:
        return drawn.numel() * math.log2(len(drawn.unique()))
    return 6.0 * drawn.numel() if "/uniform[" in signature or "/normal[" in signature else 0.0
