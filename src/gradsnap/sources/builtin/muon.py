"""torch's Muon for matrices and its AdamW for the rest, as one optimizer that a schedule or checkpoint can take."""

from typing import Any

import torch

from gradsnap.golden.manifest import OptimizerSettings


class MuonWithAdamW(torch.optim.Optimizer):
    def __init__(
        self, matrices: list[Any], others: list[dict[str, Any]], settings: OptimizerSettings
    ) -> None:
        groups = []
        if matrices:
            muon = torch.optim.Muon(matrices, settings.lr, settings.weight_decay)
            groups += [group | {"use_muon": True} for group in muon.param_groups]
        if others:
            betas = (settings.beta1, settings.beta2)
            adamw = torch.optim.AdamW(others, settings.lr, betas, settings.eps, foreach=False)
            groups += [group | {"use_muon": False} for group in adamw.param_groups]
        super().__init__(groups, {})

    def step(self, closure: Any = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            # The group has every setting, and the state is ours, so there is nothing else to keep.
            part = (torch.optim.Muon if group["use_muon"] else torch.optim.AdamW)([dict(group)])
            part.state = self.state
            part.step()
        return loss
