"""What a step really ran in, whatever its labels say: its precision and its attention kernel."""

import gc
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.overrides import TorchFunctionMode

from gradsnap.frameworks.dtensor import to_local
from gradsnap.frameworks.walking import named_parameters
from gradsnap.observe.instruments.autograd_graph import graph_nodes
from gradsnap.precision import ROUNDOFF, Precision

_NAMES = {torch.float64: "fp64", torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16"}
_COARSENESS = ROUNDOFF | {"fp64": 2.0**-53, "fp8": 2.0**-4}
_LOW = ("fp8", "bf16", "fp16")
_PRODUCTS = ("MmBackward", "AddmmBackward", "BmmBackward", "BaddbmmBackward", "ConvolutionBackward")
# Where Megatron and Transformer Engine hang a master weight, or the gradient that is meant for one.
_MASTER_ATTRIBUTES = ("main_param", "main_grad", "decoupled_grad")
_DEEPSPEED_ATTRIBUTES = ("_hp_mapping", "_z3_optimizer")
# Parts of the names of autograd nodes. Only SDPA's math kernel uses the safe softmax.
_KERNEL_NODES = {
    "sdpa:math": "safesoftmax",
    "sdpa:flash": "scaleddotproductflash",
    "sdpa:cudnn": "scaleddotproductcudnn",
    "sdpa:efficient": "scaleddotproductefficient",
    "flex": "flexattention",
    "flash": "flashattn",
}


@dataclass(frozen=True)
class Observed:
    """Names of dtypes, such as bf16. An empty set says that nothing showed."""

    weights: frozenset[str] = frozenset()  # that the optimizer updates
    compute: frozenset[str] = frozenset()  # of the matrix products

    def __or__(self, other: "Observed") -> "Observed":
        return Observed(self.weights | other.weights, self.compute | other.compute)

    def name(self, claimed: Precision) -> str | None:
        """The lowest precision that showed, as `--dtype` would name it."""
        if not self.compute:
            return None
        lowest = max(self.compute, key=_COARSENESS.__getitem__)
        if lowest in ("bf16", "fp16") and not self.weights.intersection(_LOW):
            return f"{lowest}-mixed"
        return "tf32" if (lowest, claimed.name) == ("fp32", "tf32") else lowest  # its tensors are fp32

    def refusal(self, claimed: Precision) -> str | None:
        """Why the run is less precise than it claims, if it is."""
        low = max(self.weights.intersection(_LOW), key=_COARSENESS.__getitem__, default=None)
        # fp8 names the products alone.
        if low and claimed.has_master_weights and claimed.name != "fp8":
            return (
                f"The dtype is given as {claimed.name}, but weights are trained in {low}, and no fp32 master "
                f"weights were found. Give the dtype as {low}, or keep the weights in fp32."
            )
        # The finest, since the golden's own model may cast a part down.
        finest = min(self.compute, key=_COARSENESS.__getitem__, default=None)
        if finest and _COARSENESS[finest] > _COARSENESS[claimed.noise]:
            return (
                f"The dtype is given as {claimed.name}, but the matrix products ran in {finest}. "
                f"Give the dtype as {self.name(claimed)}, or turn off what casts them down."
            )
        return None

    def unexercised(self, claimed: Precision) -> list[str]:
        if claimed.name != "fp8" or "fp8" in self.compute:
            return []
        return [
            "FP8: no FP8 tensor or module was seen. Turn FP8 on in the model, or check it as bf16, which is sharper."
        ]


def observe_precision(
    model: nn.Module,
    outputs: Iterable[Any] = (),
    optimizers: Iterable[torch.optim.Optimizer] = (),
    autocast: torch.dtype | None = None,
) -> Observed:
    """From whatever there is to go by. Not collective: join the ranks' with `|`.

    `outputs`, such as the loss, show their autograd graph, even after the backward pass. `optimizers` may
    hold master weights. `autocast` is the dtype that autocast had in the forward pass, if it was on.
    """
    trained = [parameter for _, parameter in named_parameters(model) if parameter.requires_grad]
    masters = any(type(m).__name__ == "DeepSpeedEngine" for m in model.modules()) or any(
        _holds_masters(optimizer, model) for optimizer in optimizers
    )
    weights = {
        torch.float32 if _is_low(p.dtype) and (masters or _has_master(p)) else p.dtype for p in trained
    }
    tensors = [output for output in outputs if isinstance(output, Tensor)]
    nodes = set().union(*map(graph_nodes, tensors))
    compute = {node._input_metadata[0].dtype for node in nodes if node.name().startswith(_PRODUCTS)}
    if not compute:  # a wide tensor proves nothing, since autocast and policies cast it down
        hints = {autocast, *map(_policy_dtype, model.modules()), *(t.dtype for t in (*trained, *tensors))}
        compute = set(filter(_is_low, hints))
    return Observed(_named(weights), _named(compute) | ({"fp8"} if has_fp8_modules(model) else set()))


def _named(dtypes: set[Any]) -> frozenset[str]:
    return frozenset(_NAMES[dtype] for dtype in dtypes if dtype in _NAMES)


def _is_low(dtype: torch.dtype | None) -> bool:
    return dtype in (torch.bfloat16, torch.float16)


def _has_master(parameter: nn.Parameter) -> bool:
    attached = (getattr(parameter, name, None) for name in _MASTER_ATTRIBUTES)
    return any(isinstance(tensor, Tensor) and tensor.dtype == torch.float32 for tensor in attached) or any(
        hasattr(parameter, name) for name in _DEEPSPEED_ATTRIBUTES
    )


def _holds_masters(optimizer: torch.optim.Optimizer, model: nn.Module) -> bool:
    """Whether it steps fp32 tensors that are not the model's, or keeps such copies in its state."""
    own = {id(parameter) for _, parameter in named_parameters(model)}
    stepped = (parameter for group in optimizer.param_groups for parameter in group["params"])
    return bool(getattr(optimizer, "master_weights", False)) or any(
        parameter.dtype == torch.float32 and id(parameter) not in own for parameter in stepped
    )


def optimizers_of(model: nn.Module) -> list[torch.optim.Optimizer]:
    """The live ones that step its low-precision weights, or copies of them. A user's loop shows us none."""
    low = (p for _, p in named_parameters(model) if p.requires_grad and _is_low(p.dtype))
    if (sample := max(low, key=Tensor.numel, default=None)) is None:
        return []
    values = to_local(sample).detach()

    def stands_for_it(tensor: Tensor) -> bool:
        held = to_local(tensor).detach()
        return held.shape == values.shape and torch.equal(held.to(values), values)

    return [
        found
        for found in gc.get_objects()
        if issubclass(type(found), torch.optim.Optimizer)
        and any(stands_for_it(p) for group in vars(found).get("param_groups", []) for p in group["params"])
    ]


def _policy_dtype(module: Any) -> torch.dtype | None:
    if isinstance(module, FSDPModule):
        return module._get_fsdp_state()._mp_policy.param_dtype
    return getattr(vars(module).get("mixed_precision"), "param_dtype", None)  # FSDP1's


def has_fp8_modules(model: nn.Module) -> bool:
    """Transformer Engine's modules note whether their last forward pass used FP8. torchao's are named for it."""
    return any(
        vars(module).get("fp8") is True or type(module).__name__.startswith("Float8")
        for module in model.modules()
    )


class Fp8Watch(TorchFunctionMode):
    """Notices an FP8 tensor being made, by code that is not known here."""

    seen = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if isinstance(result, Tensor) and result.is_floating_point() and result.dtype.itemsize == 1:
            self.seen = True
        return result


def attention_kernel(loss: Any, compiled: str | None = None) -> str | None:
    """Read off the autograd graph. `compiled` is the answer where a compiled region hides it."""
    nodes = graph_nodes(loss) if isinstance(loss, Tensor) else set()
    names = " ".join({node.name().lower() for node in nodes})
    if found := [kernel for kernel, part in _KERNEL_NODES.items() if part in names]:
        return "+".join(found)
    if "compiledfunction" in names:
        return compiled
    # A router's softmax has a row for each token, and attention's a matrix for each head.
    softmaxes = (node for node in nodes if node.name().startswith("SoftmaxBackward"))
    return "eager" if any(len(node._input_metadata[0].shape) > 2 for node in softmaxes) else None
