"""Replay a mixture of experts' near-ties, which rounding would otherwise break either way.

The golden keeps each token's choice and scores beside a sketch of the router's input. A candidate's token
is recognised by that sketch, so this works under any layout, and in the user's own loop.
"""

import functools
import weakref
from typing import NamedTuple

import torch
from torch import Tensor, nn

from gradsnap.frameworks.walking import named_modules, unwrap
from gradsnap.golden.keys import key_of, parse_key
from gradsnap.golden.reader import Reader
from gradsnap.observe.instruments.instrument import Instrument, Watch
from gradsnap.observe.instruments.precision import has_fp8_modules
from gradsnap.observe.instruments.projection import project
from gradsnap.observe.instruments.top_k import intercept
from gradsnap.observe.plan import Probe
from gradsnap.observe.records import StepRecord
from gradsnap.observe.snapshot.pieces import Snapshot
from gradsnap.precision import ROUNDOFF

ROUTER_SKETCH_WIDTH = 16
_MATCH_ROWS = 2048
_SAME_SKETCH = 1e-4
_NOISE_OF = {torch.bfloat16: "bf16", torch.float16: "fp16"}


def _sketch(tokens: Tensor) -> Tensor:
    return project(tokens.reshape(-1, tokens.shape[-1]), ROUTER_SKETCH_WIDTH).float()


def scores_key(routing_key: str) -> str:
    return str(parse_key(routing_key)._replace(kind="routing_scores"))


def chosen(scores: Tensor, indices: Tensor) -> Tensor:
    return torch.zeros_like(scores, dtype=torch.bool).scatter_(1, indices, True)


def closest_pair(scores: Tensor, indices: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each token's smallest gap between a chosen expert and another, the first's slot, and the second."""
    gaps = (scores.gather(1, indices)[:, :, None] - scores[:, None]).abs()
    gaps = gaps.masked_fill(chosen(scores, indices)[:, None] | gaps.isnan(), torch.inf)
    gap, at = gaps.flatten(1).min(1)
    return gap, at[:, None] // scores.shape[1], at[:, None] % scores.shape[1]


def _spread(scores: Tensor, among: Tensor) -> Tensor:
    return scores.masked_fill(~among, -torch.inf).amax(1) - scores.masked_fill(~among, torch.inf).amin(1)


def _distances(one: Tensor, other: Tensor) -> Tensor:
    return torch.cdist(one, other, compute_mode="donot_use_mm_for_euclid_dist")


def _nearest(own: Tensor, scores: Tensor, sketches: Tensor, golden_scores: Tensor) -> Tensor:
    """The golden's row for each token. Where a router is fed more than it is passed, scores tell twins apart."""
    distances = _distances(own, sketches)
    twins = distances <= distances.amin(1, keepdim=True) + _SAME_SKETCH * own.norm(dim=1, keepdim=True)
    apart = _distances(scores.float().nan_to_num(0, 0, 0), golden_scores.nan_to_num(0, 0, 0))
    return apart.masked_fill_(~twins, torch.inf).argmin(1)


class _Seen(NamedTuple):
    name: str
    sketch: Tensor
    indices: Tensor
    scores: Tensor


class RoutingRecorder(Instrument):
    """Keeps the reference's choices."""

    def __init__(self, model: nn.Module, watch: Watch) -> None:
        self._seen: list[_Seen] = []
        for name, module in named_modules(model):
            is_router = any(word in type(module).__name__.lower() for word in ("router", "gat", "moe"))
            if is_router and unwrap(module) is module and name:
                intercept(module, self, functools.partial(self._keep, name), watch)

    def _keep(self, name: str, tokens: Tensor, call: str, scores: Tensor, indices: Tensor) -> Tensor:
        if self.samples is None or type(scores) is not Tensor:
            return indices
        # Nested modules all see one top-k, the innermost last. Its input is the nearest to the scores.
        if self._seen and self._seen[-1].indices.data_ptr() == indices.data_ptr():
            self._seen.pop()
        kept = scores.float().where(self.samples.real(len(scores), scores.device)[:, None], torch.nan)
        self._seen.append(_Seen(f"{name}/{call}", _sketch(tokens), indices, kept))
        return indices

    def add_findings(self, record: StepRecord, snapshot: Snapshot, loss_scale: float) -> None:
        """A row for each token: its sketch and then its experts, or its scores."""
        found = {name: [torch.from_numpy(rows)] for name, rows in record.routers.items()}
        # A router that takes several maxima masks and samples by their values, as PhiMoE's does. None is replayed.
        sampling = tuple(seen.name.removesuffix("2") for seen in self._seen if seen.name.endswith("/max2"))
        for name, sketch, indices, scores in (s for s in self._seen if not s.name.startswith(sampling)):
            found.setdefault(("routing", name), []).append(torch.cat([sketch, indices], 1).cpu())
            found.setdefault(("routing_scores", name), []).append(scores.cpu())
        record.routers, self._seen = {name: torch.cat(rows).numpy() for name, rows in found.items()}, []


class _Match(NamedTuple):
    """One top-k of a candidate, and for each of its tokens the golden's nearest."""

    key: str
    scores: Tensor
    indices: Tensor
    rows: Tensor  # in the golden
    distance: Tensor  # between the sketches, relative to the golden's
    golden_indices: Tensor
    golden_scores: Tensor  # NaN for padding


class RoutingReplay(Instrument):
    """A choice is replayed only where the experts in question nearly tie, so a wrong router still fails."""

    def __init__(
        self,
        model: nn.Module,
        reader: Reader,
        watch: Watch,
        noise: str | None = None,
        probe: Probe | None = None,
    ) -> None:
        """Without `noise`, the precision is read off each forward pass. A `probe` routes as it says."""
        self._noise, self._probe, self._model = noise, probe, weakref.ref(unwrap(model))
        self.follow(reader)
        routers = {parse_key(key).name.rpartition("/")[0] for key in reader.manifest.keys("routing_scores")}
        for name, module in named_modules(model):
            if name in routers and unwrap(module) is module:
                intercept(module, self, functools.partial(self._choose, name), watch)

    @staticmethod
    def of(model: nn.Module) -> "RoutingReplay | None":
        hooks = (hook for module in model.modules() for hook in module._forward_pre_hooks.values())
        owners = (getattr(hook, "routing_owner", None) for hook in hooks)
        return next((owner for owner in owners if isinstance(owner, RoutingReplay)), None)

    def follow(self, reader: Reader) -> None:
        """Start afresh, perhaps with another golden."""
        self._reader, self._found, self._handed_over = reader, StepRecord(), False

    def add_findings(self, record: StepRecord, snapshot: Snapshot, loss_scale: float) -> None:
        """They last until the next forward pass, since a user's loop may check one step twice."""
        self._handed_over = True
        record.replayed_in |= self._found.replayed_in
        for key, rows in self._found.replayed.items():
            if parse_key(key).step == self.step:
                record.replayed.setdefault(key, set()).update(rows)
        record.sways |= self._found.sways

    def _choose(self, name: str, tokens: Tensor, call: str, scores: Tensor, indices: Tensor) -> Tensor:
        key, entries = key_of("routing", f"{name}/{call}", self.step), self._reader.manifest.tensors
        if (
            scores_key(key) not in entries
            or key not in entries
            or type(scores) is not Tensor
            or not len(scores)
        ):
            return indices
        widths = entries[key].shape[1] - ROUTER_SKETCH_WIDTH, entries[scores_key(key)].shape[1]
        if widths != (indices.shape[1], scores.shape[1]):
            return indices
        if self._handed_over:
            self.follow(self._reader)
        all_scores = self._reader.tensor(scores_key(key)).to(scores.device)
        sketches, choices = self._reader.tensor(key).to(scores.device).tensor_split([ROUTER_SKETCH_WIDTH], 1)
        noise = self._noise or self._noise_in(tokens)
        with torch.autocast(scores.device.type, enabled=False):
            own = _sketch(tokens)
            parts = zip(own.split(_MATCH_ROWS), scores.split(_MATCH_ROWS), strict=True)
            rows = torch.cat([_nearest(*part, sketches, all_scores) for part in parts])
            distance = (own - sketches[rows]).norm(dim=1) / sketches[rows].norm(dim=1).clamp(min=1e-30)
            match = _Match(
                key, scores.float(), indices, rows, distance, choices[rows].long(), all_scores[rows]
            )
            return self._as_probe(match, self._probe) if self._probe else self._follow_near_ties(match, noise)

    def _follow_near_ties(self, match: _Match, noise: str) -> Tensor:
        """Never by a running count: a recomputed forward pass must choose as the first did."""
        measured = self._reader.manifest.noise.get(noise)
        if measured is None or (ties := measured.near_ties.get(match.key)) is None:
            return match.indices
        disputed = chosen(match.scores, match.indices) != chosen(match.scores, match.golden_indices)
        # By the golden's scores: a wrong router's own may tie anywhere, and a correct one's may be logits.
        near = (_spread(match.golden_scores, disputed) <= ties.window) & (match.distance <= ties.reach)
        replay = disputed.any(1) & near
        self._found.replayed_in.add(noise)
        self._found.replayed.setdefault(match.key, set()).update(match.rows[replay].tolist())
        return torch.where(replay[:, None], match.golden_indices, match.indices)

    def _as_probe(self, match: _Match, probe: Probe) -> Tensor:
        if probe.routing == "free":
            return match.indices
        gap, slot, rival = closest_pair(match.golden_scores, match.golden_indices)
        if probe.routing == "flip":
            near = gap <= probe.routing_windows[match.key]
            return torch.where(near[:, None], match.golden_indices.scatter(1, slot, rival), match.indices)
        # It follows the golden everywhere, so that it has only the noise of its arithmetic.
        if self.samples is not None:
            moved = match.scores - match.golden_scores
            error = (moved.gather(1, match.golden_indices.gather(1, slot)) - moved.gather(1, rival))[
                :, 0
            ].abs()
            counts = self.samples.real(len(gap), gap.device) & gap.isfinite() & error.isfinite()
            sways = torch.stack([error, match.distance, gap], 1)[counts]
            self._found.sways.setdefault(match.key, []).append(sways.cpu().numpy())
        return torch.where(gap.isfinite()[:, None], match.golden_indices, match.indices)

    def _noise_in(self, tokens: Tensor) -> str:
        model, device = self._model(), tokens.device.type
        if model is not None and "fp8" in self._reader.manifest.noise and has_fp8_modules(model):
            return "fp8"
        # A router's input is often cast up, in a model that is not.
        dtypes = [tokens.dtype, *([next(model.parameters(), tokens).dtype] if model is not None else [])]
        dtypes += [torch.get_autocast_dtype(device)] if torch.is_autocast_enabled(device) else []
        wide = "tf32" if tokens.is_cuda and torch.backends.cuda.matmul.fp32_precision == "tf32" else "fp32"
        return max((_NOISE_OF.get(dtype, wide) for dtype in dtypes), key=ROUNDOFF.__getitem__)
