"""Answer a script's requests for 16-bit tensors with fp32 ones, so that it can be checked as tightly as any."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_LOW = (torch.bfloat16, torch.float16)
_CASTS = (Tensor.bfloat16, Tensor.half)
# Their dtype says how to read bytes that exist already.
_REINTERPRETING = (Tensor.view, torch.frombuffer, torch.from_file, torch.asarray)
_DRAWING = (torch.rand, torch.randn, torch.randint, torch.normal, torch.rand_like, torch.randn_like)


class Lifting(TorchFunctionMode):
    """`on_lift` is told each dtype that was asked for."""

    def __init__(self, on_lift: Callable[[torch.dtype], None]) -> None:
        super().__init__()
        self._on_lift, self.paused = on_lift, False

    def lifted(self, value: Any) -> Any:
        if type(value) is not torch.dtype or value not in _LOW or self.paused:
            return value
        self._on_lift(value)
        return torch.float32

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _CASTS:
            return args[0].to(
                self.lifted(torch.bfloat16 if func is Tensor.bfloat16 else torch.float16), **kwargs
            )
        if not any(type(value) is torch.dtype and value in _LOW for value in (*args, *kwargs.values())):
            return func(*args, **kwargs)
        if func in _DRAWING:  # as asked, so that its data are those of a run that is not lifted
            drawn = func(*args, **kwargs)
            return drawn.detach().to(self.lifted(drawn.dtype)).requires_grad_(drawn.requires_grad)
        # Loading a tensor makes an empty one, and then gives it the stored bytes.
        first = args[0] if args and type(args[0]) in (tuple, list) else None
        is_shell = (func is torch.empty and first == (0,)) or (func is torch.tensor and first == [])
        if func in _REINTERPRETING or is_shell:
            return func(*args, **kwargs)
        return func(*map(self.lifted, args), **{name: self.lifted(value) for name, value in kwargs.items()})

    def run_backward(self, run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """torch leaves a mode while it serves `backward`, whose hooks and recomputations must be lifted too."""
        if self.paused:
            return run(*args, **kwargs)
        with self:
            return run(*args, **kwargs)

    def remove(self) -> None:
        """From this thread, whatever modes the script has entered since."""
        modes = [torch._C._pop_torch_function_stack() for _ in range(torch._C._len_torch_function_stack())]
        for mode in reversed(modes):
            if mode is not self:
                torch._C._push_on_torch_function_stack(mode)
