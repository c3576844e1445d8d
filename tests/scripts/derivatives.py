"""Steps that differentiate their model more than once, or through torch.func: `derivatives.py KIND [bug]`."""

import os
import sys

import torch
import torch.distributed as dist
from torch import func, nn
from torch.nn import functional

kind, weight = sys.argv[1], 1.1 if "bug" in sys.argv else 1.0
rank, world = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
if world > 1:
    dist.init_process_group("gloo")
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(16, 64), nn.SiLU(), nn.Linear(64, 64), nn.SiLU(), nn.Linear(64, 16))
weights = dict(model.named_parameters())


def loss_with(weights, x, y):
    return functional.cross_entropy(func.functional_call(model, weights, (x,)), y.argmax(-1))


def jvp(x, y):
    """As MeanFlow and continuous consistency models do."""
    output, derivative = func.jvp(model, (x,), (y,))
    functional.mse_loss(output, (y - weight * derivative).detach()).backward()


def per_sample(x, y):
    gradients = func.vmap(func.grad(loss_with), (None, 0, 0))(
        {n: w.detach() for n, w in weights.items()}, x, y
    )
    for name, gradient in gradients.items():
        weights[name].grad = weight * gradient.mean(0)


def second_order(x, y):
    """As MAML does, with weights that are scaled before the model is first called."""
    scaled = {name: 0.5 * values for name, values in weights.items()}
    inner = torch.autograd.grad(loss_with(scaled, x, y), list(scaled.values()), create_graph=True)
    stepped = {name: scaled[name] - weight * step for name, step in zip(scaled, inner, strict=True)}
    loss_with(stepped, x.flip(1), y).backward()


def penalty(x, y):
    output = model(x.requires_grad_())
    (slope,) = torch.autograd.grad(output.sum(), x, create_graph=True)
    (functional.mse_loss(output, y) + weight * (slope.norm(dim=1) - 1).square().mean()).backward()


optimizer = torch.optim.AdamW(weights.values())
samples = torch.randn(64, 16)
# Each rank shuffles in its own way, so two ranks must be fed.
loader = torch.utils.data.DataLoader(
    torch.utils.data.TensorDataset(samples[rank::world], samples[rank::world].roll(1, 1).tanh()),
    16 // world,
    shuffle=True,
    generator=torch.Generator(torch.get_default_device()).manual_seed(rank),
)
for batch in loader:
    globals()[kind](*batch)
    if world > 1:
        for values in weights.values():
            dist.all_reduce(values.grad.div_(world))
    optimizer.step()
    optimizer.zero_grad()
