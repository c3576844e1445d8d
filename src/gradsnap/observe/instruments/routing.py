"""Replay a mixture of experts' near-ties, which rounding would otherwise break either way.

The golden keeps each token's choice and scores beside a sketch of the router's input. A candidate's token
is recognised by that sketch, so this works under any layout, and in the user's own loop.
"""

import functools
import re
import weakref
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _disable_current_modes

from gradsnap.frameworks.walking import named_modules, unwrap
from gradsnap.golden.keys import key_of, parse_key
from gradsnap.golden.reader import Reader
from gradsnap.judge.replayed_ties import Routing
from gradsnap.observe.instruments.activations import project
from gradsnap.observe.instruments.precision import has_fp8_modules
from gradsnap.precision import ROUNDOFF
from gradsnap.sources.builtin.blockwise import BlockByBlock
from gradsnap.sources.builtin.context import Context
from gradsnap.sources.builtin.registry import backend_named

SKETCH_WIDTH = 16
_MATCH_ROWS = 2048
_SAME_SKETCH = 1e-4
# For a golden with no measured windows: the share of a token's range of scores that counts as a near-tie.
_FIXED_WINDOWS = {"fp8": 0.5, "bf16": 0.5, "fp16": 0.1, "tf32": 0.1, "fp32": 1e-4}
_NOISE_OF = {torch.bfloat16: "bf16", torch.float16: "fp16"}
_TOP_K = (torch.topk, Tensor.topk)
_MAXIMA = (torch.argmax, Tensor.argmax, torch.max, Tensor.max)


class _TopK(TorchFunctionMode):
    """Lets `choose(call, scores, indices)` see, and replace, each top-k over the last dimension."""

    def __init__(self, tokens: Tensor, choose: Callable[[str, Tensor, Tensor], Tensor], maxima: bool) -> None:
        super().__init__()
        self._count, self._choose, self._maxima = tokens.shape[:-1].numel(), choose, maxima
        self._calls = Counter[str]()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call = functools.partial(func, *args, **(kwargs or {}))
        if func in _TOP_K and args:
            if (chosen := self._route("", lambda: call()[1], args[0])) is not None:
                return torch.return_types.topk((args[0].gather(-1, chosen), chosen))
        elif self._maxima and func in _MAXIMA and args and (found := self._maximum(call)) is not None:
            return found
        return call()

    def _maximum(self, call: "functools.partial[Any]") -> Any:
        """A top-k of one, as Switch Transformers chooses by."""
        scores, *rest = call.args
        options = dict(zip(("dim", "keepdim"), rest, strict=False)) | call.keywords
        if type(dim := options.get("dim")) is not int or dim not in (-1, scores.ndim - 1):
            return None
        if not scores.is_floating_point():
            return None
        chosen = self._route(kind := call.func.__name__, lambda: scores.argmax(-1, keepdim=True), scores)
        if chosen is None:
            return None
        pair = scores.gather(-1, chosen), chosen
        pair = pair if options.get("keepdim") else (pair[0][..., 0], pair[1][..., 0])
        return pair[1] if kind == "argmax" else torch.return_types.max(pair)

    @torch.compiler.disable
    def _route(self, kind: str, choices: Callable[[], Tensor], scores: Tensor) -> Tensor | None:
        """Out of the noise probes' sight: a replayed choice is no kink, and nor are our own comparisons."""
        with _disable_current_modes():
            indices = choices()
            if indices.shape[:-1] != scores.shape[:-1] or indices.shape[:-1].numel() != self._count:
                return None
            self._calls[kind] += 1
            flat, call = scores.detach().reshape(self._count, -1), f"{kind}{self._calls[kind]}"
            return self._choose(call, flat, indices.reshape(self._count, -1)).view_as(indices)


def _intercept(
    module: nn.Module, owner: object, choose: Callable[[Tensor, str, Tensor, Tensor], Tensor]
) -> None:
    active: list[_TopK] = []
    # Other gates take maxima that choose no expert.
    maxima = bool(re.search(r"router|top[\dk]", type(module).__name__.lower()))

    @torch.compiler.disable
    def enter(module: nn.Module, args: Any) -> None:
        if args and isinstance(args[0], Tensor) and args[0].is_floating_point():
            active.append(_TopK(args[0], functools.partial(choose, args[0]), maxima).__enter__())

    @torch.compiler.disable
    def leave(module: nn.Module, args: Any, output: Any) -> None:
        if active:
            active.pop().__exit__(None, None, None)

    # On the hook, which a copy of the model shares.
    vars(enter)["routing_owner"] = owner
    module.register_forward_pre_hook(enter)
    module.register_forward_hook(leave, always_call=True)


def _sketch(tokens: Tensor) -> Tensor:
    return project(tokens.reshape(-1, tokens.shape[-1]), SKETCH_WIDTH).float()


def real_tokens(context: Context, scores: Tensor) -> Tensor:
    """Which of a router's tokens are not padding. All of them, where their order is not known to be the batch's."""
    known = context.task.tokens and backend_named(context.run.backend).attention
    rows = context.batch["positions"][..., 0].flatten() if known and context.batch else None
    if rows is None or len(rows) != len(scores):
        return torch.ones(len(scores), dtype=torch.bool, device=scores.device)
    return rows >= 0


def scores_key(routing_key: str) -> str:
    return str(parse_key(routing_key)._replace(kind="routing_scores"))


def chosen(scores: Tensor, indices: Tensor) -> Tensor:
    return torch.zeros_like(scores, dtype=torch.bool).scatter_(1, indices, True)


def _spread(scores: Tensor, among: Tensor) -> Tensor:
    return scores.masked_fill(~among, -torch.inf).amax(1) - scores.masked_fill(~among, torch.inf).amin(1)


def _distances(one: Tensor, other: Tensor) -> Tensor:
    return torch.cdist(one, other, compute_mode="donot_use_mm_for_euclid_dist")


def _nearest(own: Tensor, scores: Tensor, sketches: Tensor, golden_scores: Tensor | None) -> Tensor:
    """The golden's row for each token. Where a router is fed more than it is passed, scores tell twins apart."""
    distances = _distances(own, sketches)
    if golden_scores is None:
        return distances.argmin(1)
    twins = distances <= distances.amin(1, keepdim=True) + _SAME_SKETCH * own.norm(dim=1, keepdim=True)
    apart = _distances(scores.float().nan_to_num(0, 0, 0), golden_scores.nan_to_num(0, 0, 0))
    return apart.masked_fill_(~twins, torch.inf).argmin(1)


class _Seen(NamedTuple):
    name: str
    sketch: Tensor
    indices: Tensor
    scores: Tensor


class RoutingRecorder:
    def __init__(self, model: nn.Module, context: Context) -> None:
        self._context = context
        self._seen: list[_Seen] = []
        for name, module in named_modules(model):
            is_router = any(word in type(module).__name__.lower() for word in ("router", "gat", "moe"))
            if is_router and unwrap(module) is module and name:
                _intercept(module, self, functools.partial(self._keep, name))

    def _keep(self, name: str, tokens: Tensor, call: str, scores: Tensor, indices: Tensor) -> Tensor:
        if self._context.shared(BlockByBlock).recomputing:
            return indices
        # Nested modules all see one top-k, the innermost last. Its input is the nearest to the scores.
        if self._seen and self._seen[-1].indices.data_ptr() == indices.data_ptr():
            self._seen.pop()
        kept = scores.float().where(real_tokens(self._context, scores)[:, None], torch.nan)
        self._seen.append(_Seen(f"{name}/{call}", _sketch(tokens), indices, kept))
        return indices

    def drain(self) -> dict[tuple[str, str], Tensor]:
        """By kind and name, a row for each token: its sketch and then its experts, or its scores."""
        found: dict[tuple[str, str], list[Tensor]] = {}
        # A router that takes several maxima masks and samples by their values, as PhiMoE's does. None is replayed.
        sampling = tuple(seen.name.removesuffix("2") for seen in self._seen if seen.name.endswith("/max2"))
        for name, sketch, indices, scores in (s for s in self._seen if not s.name.startswith(sampling)):
            found.setdefault(("routing", name), []).append(torch.cat([sketch, indices], 1).cpu())
            found.setdefault(("routing_scores", name), []).append(scores.cpu())
        self._seen = []
        return {name: torch.cat(rows) for name, rows in found.items()}


class Match(NamedTuple):
    """One top-k of a candidate, and for each of its tokens the golden's nearest."""

    key: str
    noise: str  # the dtype whose rounding has reached it
    scores: Tensor
    indices: Tensor
    rows: Tensor  # in the golden
    distance: Tensor  # between the sketches, relative to the golden's
    golden_indices: Tensor
    golden_scores: Tensor | None  # NaN for padding; format version 1 has none


class RoutingReplay:
    """A choice is replayed only where the experts in question nearly tie, so a wrong router still fails."""

    def __init__(self, model: nn.Module, reader: Reader, noise: str | None = None) -> None:
        """Without `noise`, the precision is read off each forward pass."""
        self._reader, self._noise, self._model = reader, noise, weakref.ref(unwrap(model))
        self.step = 1
        self.decide: Callable[[Match], Tensor] = self._follow_near_ties  # the noise probes put their own here
        self._replayed: Routing = {}
        self._noises: set[str] = set()
        self._counted = False
        routers = {parse_key(key).name.rpartition("/")[0] for key in reader.manifest.keys("routing")}
        for name, module in named_modules(model) if routers else ():
            if name in routers and unwrap(module) is module:
                _intercept(module, self, functools.partial(self._choose, name))

    @staticmethod
    def of(model: nn.Module) -> "RoutingReplay | None":
        hooks = (hook for module in model.modules() for hook in module._forward_pre_hooks.values())
        owners = (getattr(hook, "routing_owner", None) for hook in hooks)
        return next((owner for owner in owners if isinstance(owner, RoutingReplay)), None)

    def follow(self, reader: Reader, step: int) -> None:
        """Start afresh, perhaps with another golden."""
        self._reader, self.step, self._replayed, self._noises = reader, step, {}, set()

    def tally(self, step: int, noise: str) -> Routing | None:
        """This rank's replays since the last tally that a forward pass followed.

        None if the run used FP8 in a way that did not show, so that its windows were too narrow to serve.
        """
        self._counted = True
        if noise == "fp8" and self._noises - {"fp8"}:
            return None
        return {key: rows for key, rows in self._replayed.items() if parse_key(key).step == step}

    def _choose(self, name: str, tokens: Tensor, call: str, scores: Tensor, indices: Tensor) -> Tensor:
        key, entries = key_of("routing", f"{name}/{call}", self.step), self._reader.manifest.tensors
        if key not in entries or entries[key].shape[1] != SKETCH_WIDTH + indices.shape[1] or not len(scores):
            return indices
        all_scores = self._reader.tensor(scores_key(key)) if scores_key(key) in entries else None
        if all_scores is not None and all_scores.shape[1:] != scores.shape[1:]:
            return indices
        sketches, choices = self._reader.tensor(key).to(scores.device).tensor_split([SKETCH_WIDTH], 1)
        noise = self._noise or self._noise_in(tokens)
        with torch.autocast(scores.device.type, enabled=False):
            own, all_scores = _sketch(tokens), None if all_scores is None else all_scores.to(scores.device)
            parts = zip(own.split(_MATCH_ROWS), scores.split(_MATCH_ROWS), strict=True)
            rows = torch.cat([_nearest(*part, sketches, all_scores) for part in parts])
            distance = (own - sketches[rows]).norm(dim=1) / sketches[rows].norm(dim=1).clamp(min=1e-30)
            golden_scores = None if all_scores is None else all_scores[rows]
            return self.decide(
                Match(
                    key, noise, scores.float(), indices, rows, distance, choices[rows].long(), golden_scores
                )
            )

    def _follow_near_ties(self, match: Match) -> Tensor:
        """Never by a running count: a recomputed forward pass must choose as the first did."""
        disputed = chosen(match.scores, match.indices) != chosen(match.scores, match.golden_indices)
        measured = self._reader.manifest.noise.get(match.noise)
        ties = measured.near_ties.get(match.key) if measured else None
        if ties is not None and match.golden_scores is not None:
            # By the golden's scores: a wrong router's own may tie anywhere, and an honest one's may be logits.
            near = (_spread(match.golden_scores, disputed) <= ties.window) & (match.distance <= ties.reach)
        else:
            finite = match.scores.nan_to_num(neginf=0.0)
            near = _spread(finite, disputed) <= _FIXED_WINDOWS[match.noise] * (
                finite.amax(1) - finite.amin(1)
            )
        replay = disputed.any(1) & near
        if self._counted:
            self._replayed, self._noises, self._counted = {}, set(), False
        self._noises.add(match.noise)
        self._replayed.setdefault(match.key, set()).update(match.rows[replay].tolist())
        return torch.where(replay[:, None], match.golden_indices, match.indices)

    def _noise_in(self, tokens: Tensor) -> str:
        model, device = self._model(), tokens.device.type
        if model is not None and "fp8" in self._reader.manifest.noise and has_fp8_modules(model):
            return "fp8"
        # A router's input is often cast up, in a model that is not.
        dtypes = [tokens.dtype, *([next(model.parameters(), tokens).dtype] if model is not None else [])]
        dtypes += [torch.get_autocast_dtype(device)] if torch.is_autocast_enabled(device) else []
        wide = "tf32" if tokens.is_cuda and torch.backends.cuda.matmul.fp32_precision == "tf32" else "fp32"
        return max((_NOISE_OF.get(dtype, wide) for dtype in dtypes), key=ROUNDOFF.__getitem__)
