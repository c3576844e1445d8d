"""What a step really ran in, whatever its labels say: its precision and its attention kernel."""

import gc
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.overrides import TorchFunctionMode

from gradsnap.frameworks.dtensor import to_local
from gradsnap.frameworks.walking import named_parameters
from gradsnap.observe.instruments.autograd_graph import graph_nodes
from gradsnap.observe.instruments.instrument import Instrument
from gradsnap.observe.records import Observed, StepRecord
from gradsnap.observe.snapshot.pieces import Snapshot

_NAMES = {torch.float64: "fp64", torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16"}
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


class PrecisionAndKernels(Instrument):
    """Reads both off the autograd graph of each loss."""

    def __init__(
        self,
        model: nn.Module,
        kernel: Callable[[Any], str | None],
        optimizers: Sequence[torch.optim.Optimizer] = (),
    ) -> None:
        """`optimizers` may hold master weights."""
        self._model, self._kernel, self._optimizers = model, kernel, optimizers
        self._kernels: set[str] = set()
        self.outputs: list[Any] = []  # the first loss will do, unless the caller has more to show
        self.fp8 = Fp8Watch()  # for the caller to enter, where it may matter

    def before_backward(self, loss: Tensor | None) -> None:
        self.outputs = self.outputs or [loss]
        if kernel := self._kernel(loss):
            self._kernels.update(kernel.split("+"))

    def add_findings(self, record: StepRecord, snapshot: Snapshot, loss_scale: float) -> None:
        record.precision = observe_precision(self._model, self.outputs, self._optimizers)
        if self.fp8.seen:
            record.precision |= Observed(compute=frozenset(["fp8"]))
        record.kernels, self._kernels, self.outputs = self._kernels, set(), []


def observe_precision(
    model: nn.Module,
    outputs: Iterable[Any] = (),
    optimizers: Iterable[torch.optim.Optimizer] = (),
) -> Observed:
    """From whatever there is to go by. Not collective: join the ranks' with `|`.

    `outputs`, such as the loss, show their autograd graph, even after the backward pass. `optimizers` may
    hold master weights.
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
        in_use = (getattr(parameter, "orig_param", parameter) for parameter in trained)  # Megatron-FSDP's
        hints = {*map(_policy_dtype, model.modules()), *(t.dtype for t in (*in_use, *tensors))}
        compute = set(filter(_is_low, hints))
    return Observed(
        dtype_names(weights), dtype_names(compute) | ({"fp8"} if has_fp8_modules(model) else set())
    )


def dtype_names(dtypes: set[Any]) -> frozenset[str]:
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
