"""Replay a mixture of experts' near-ties, which rounding would otherwise break either way.

The golden keeps each token's choice beside a sketch of the router's input. A candidate's token is
recognised by that sketch, so this works under any layout, and in the user's own loop.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from gradsnap.frameworks.walking import named_modules, unwrap
from gradsnap.golden.keys import key_of, parse_key
from gradsnap.golden.reader import Reader
from gradsnap.replay.activations import project

_SKETCH_WIDTH = 16
_MATCH_ROWS = 2048
# How far behind the golden's choice may score, as a share of the token's range of scores.
_NEAR_TIE = {torch.bfloat16: 0.5, torch.float16: 0.1, torch.float32: 1e-4, torch.float64: 1e-4}
_TOP_K = (torch.topk, Tensor.topk)


class _TopK(TorchFunctionMode):
    """Lets `choose(call number, scores, indices)` see, and replace, each top-k over the last dimension."""

    def __init__(self, tokens: Tensor, choose: Callable[[int, Tensor, Tensor], Tensor]) -> None:
        super().__init__()
        self._count, self._choose, self._calls = tokens.shape[:-1].numel(), choose, 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func not in _TOP_K or not args or result[1].shape[:-1] != args[0].shape[:-1]:
            return result
        scores, indices = args[0], result[1]
        if indices.shape[:-1].numel() != self._count:
            return result
        self._calls += 1
        flat = scores.detach().reshape(self._count, -1)
        chosen = self._choose(self._calls, flat, indices.reshape(self._count, -1)).view_as(indices)
        return torch.return_types.topk((scores.gather(-1, chosen), chosen))


def _intercept(module: nn.Module, choose: Callable[[Tensor, int, Tensor, Tensor], Tensor]) -> None:
    active: list[_TopK] = []

    @torch.compiler.disable
    def enter(module: nn.Module, args: Any) -> None:
        if args and isinstance(args[0], Tensor) and args[0].is_floating_point():
            active.append(_TopK(args[0], functools.partial(choose, args[0])).__enter__())

    @torch.compiler.disable
    def leave(module: nn.Module, args: Any, output: Any) -> None:
        if active:
            active.pop().__exit__(None, None, None)

    module.register_forward_pre_hook(enter)
    module.register_forward_hook(leave, always_call=True)


def _sketch(tokens: Tensor) -> Tensor:
    return project(tokens.reshape(-1, tokens.shape[-1]), _SKETCH_WIDTH).float()


class RoutingRecorder:
    def __init__(self, model: nn.Module) -> None:
        self._seen: dict[str, list[Tensor]] = {}
        for name, module in named_modules(model):
            is_router = any(word in type(module).__name__.lower() for word in ("router", "gat", "moe"))
            if is_router and unwrap(module) is module and name:
                _intercept(module, functools.partial(self._keep, name))
        self._claimed: Tensor | None = None

    def _keep(self, name: str, tokens: Tensor, call: int, scores: Tensor, indices: Tensor) -> Tensor:
        # Nested modules all see one top-k, the innermost first.
        if self._claimed is None or self._claimed.data_ptr() != indices.data_ptr():
            self._seen.setdefault(f"{name}/{call}", []).append(torch.cat([_sketch(tokens), indices], 1).cpu())
        self._claimed = indices
        return indices

    def drain(self) -> dict[str, Tensor]:
        """For each router and call, a row for each token: its sketch, then its experts."""
        seen, self._seen = self._seen, {}
        return {name: torch.cat(rows) for name, rows in seen.items()}


class RoutingReplay:
    """A choice is replayed only where the candidate's own scores nearly tie, so a wrong router still fails."""

    def __init__(self, model: nn.Module, reader: Reader) -> None:
        self._reader = reader
        self.step = 1
        self.replayed = 0
        routers = {parse_key(key).name.rpartition("/")[0] for key in reader.manifest.keys("routing")}
        for name, module in named_modules(model) if routers else ():
            if name in routers and unwrap(module) is module:
                _intercept(module, functools.partial(self._choose, name))

    def _choose(self, name: str, tokens: Tensor, call: int, scores: Tensor, indices: Tensor) -> Tensor:
        key = key_of("routing", f"{name}/{call}", self.step)
        entry = self._reader.manifest.tensors.get(key)
        if entry is None or entry.shape[1] != _SKETCH_WIDTH + indices.shape[1]:
            return indices
        sketches, choices = self._reader.tensor(key).to(scores.device).tensor_split([_SKETCH_WIDTH], 1)
        tolerance = _near_tie(tokens)
        with torch.autocast(scores.device.type, enabled=False):
            distances = (
                torch.cdist(part, sketches, compute_mode="donot_use_mm_for_euclid_dist")
                for part in _sketch(tokens).split(_MATCH_ROWS)
            )
            golden = choices[torch.cat([part.argmin(1) for part in distances])].long()
        finite = scores.float().nan_to_num(neginf=0.0)
        behind = finite.gather(1, indices).amin(1) - finite.gather(1, golden).amin(1)
        differs = (golden.sort(1).values != indices.sort(1).values).any(1)
        replay = differs & (behind <= tolerance * (finite.amax(1) - finite.amin(1)))
        self.replayed += int(replay.sum())
        return torch.where(replay[:, None], golden, indices)


def _near_tie(tokens: Tensor) -> float:
    device = tokens.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else tokens.dtype
    if dtype == torch.float32 and tokens.is_cuda and torch.backends.cuda.matmul.fp32_precision == "tf32":
        dtype = torch.float16  # the same significand
    return _NEAR_TIE[dtype]
