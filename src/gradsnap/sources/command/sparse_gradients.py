"""Give a sparse gradient every row, so that the golden's can take its place."""

from collections.abc import Iterable

import torch
from torch import Tensor

# These step a row of zeros as they do a missing one. SparseAdam does not, so its gradients stay the script's own.
_INDIFFERENT = (torch.optim.SGD, torch.optim.Adagrad)


def fill_sparse_gradients(parameters: Iterable[Tensor], optimizers: Iterable[torch.optim.Optimizer]) -> None:
    """They stay sparse, since DDP and the script may count on that."""
    if not (sparse := [(p, p.grad) for p in parameters if p.grad is not None and p.grad.is_sparse]):
        return
    groups = (group for each in optimizers if type(each) in _INDIFFERENT for group in each.param_groups)
    stepped = {id(parameter) for group in groups for parameter in group["params"]}
    for parameter, gradient in sparse:
        if id(parameter) in stepped and gradient.sparse_dim() == 1:
            rows = torch.arange(len(gradient), device=gradient.device)[None]
            parameter.grad = torch.sparse_coo_tensor(
                rows, gradient.to_dense(), gradient.shape, is_coalesced=True, check_invariants=False
            )
