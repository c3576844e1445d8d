"""Trains around frozen weights in int8, in FP8, and in a tensor subclass like torchao's: `quantized.py [WORD...]`."""

import sys

import torch
from torch import nn

words = set(sys.argv[1:])


class Scaled(torch.Tensor):
    """It looks like fp32, and has only the operators that this script needs."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, integers, scale):
        made = torch.Tensor._make_wrapper_subclass(cls, integers.shape, dtype=torch.float32)
        made.integers, made.scale = integers, scale
        return made

    def __tensor_flatten__(self):
        return ["integers", "scale"], None

    @staticmethod
    def __tensor_unflatten__(inside, *ignored):
        return Scaled(**inside)

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        if func is torch.ops.aten.detach.default:
            return Scaled(args[0].integers, args[0].scale)
        assert func is torch.ops.aten.mm.default, func
        return args[0] @ (args[1].integers * args[1].scale)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        integers = (torch.arange(64).view(8, 8) % 5 - 2).to(torch.int8)
        frozen = {
            "in_int8": integers.clone(),
            "in_fp8": integers.to(torch.float8_e4m3fn),
            "mask": torch.arange(8) != 3,
            "scaled": Scaled(integers.clone(), torch.full((8,), 0.11 if "other_scale" in words else 0.1)),
        }
        for name, values in frozen.items():
            self.register_parameter(name, nn.Parameter(values, requires_grad=False))
        self.gives_fp8, self.trained = nn.Identity(), nn.Linear(8, 8)

    def forward(self, x):
        weight = self.gives_fp8(self.in_fp8).float() + self.in_int8
        return self.trained(torch.mm(x, self.scaled) * self.mask) @ weight


torch.manual_seed(0)
model, parts = Model(), 2 if "halves" in words else 1
optimizer = torch.optim.AdamW(model.trained.parameters(), 1e-3)
for batch in torch.randn(10, 8, 8):
    for x in batch.chunk(parts):
        ((model(x) - x).square().mean() / parts).backward()
    optimizer.step()
    optimizer.zero_grad()
