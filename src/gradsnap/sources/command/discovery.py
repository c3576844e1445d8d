"""Find the model that a script trains. Its optimizers' parameters say which, of all the modules that it holds."""

import gc
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from gradsnap.errors import CouldNotRun, InputError
from gradsnap.frameworks.dtensor import to_local
from gradsnap.frameworks.walking import named_storages, needs_wrappers, shown_parameters, unwrap


@dataclass
class Trained:
    model: nn.Module
    masters: dict[int, Tensor]  # by the id of the parameter that each is the optimizer's copy of
    optimized: set[int]  # the ids of the parameters that an optimizer holds, or holds a copy of


def find_trained(
    optimized: list[Tensor], called: nn.Module, is_golden: Callable[[str], bool] | None
) -> Trained:
    """`is_golden` tells whether a name stands for one of the golden's parameters, if there is a golden yet."""
    if any(map(nn.parameter.is_lazy, optimized)):
        raise CouldNotRun(
            "The model has lazy parameters, so it has no starting weights to compare. Call it once before making "
            "the optimizer."
        )
    try:
        return _find(list({id(tensor): tensor for tensor in optimized}.values()), called, is_golden)
    except InputError as error:  # a wrapper that cannot be read is a limit of ours
        raise CouldNotRun(str(error)) from None


def _find(optimized: list[Tensor], called: nn.Module, is_golden: Callable[[str], bool] | None) -> Trained:
    # A script may never call its root module, as Lightning does not, so every living one is considered.
    modules = [
        found
        for found in gc.get_objects()
        if issubclass(type(found), nn.Module) and "_modules" in vars(found)
    ]
    children = {id(child) for module in modules for child in module._modules.values()}
    tops = [called, *(module for module in modules if id(module) not in children)]
    owned = {id(top): _parameters(top) for top in tops}
    loose = [tensor for tensor in optimized if not any(id(tensor) in held for held in owned.values())]
    around_call = max((top for top in tops if called in top.modules()), key=lambda top: len(owned[id(top)]))
    masters = _match_masters(loose, list(owned[id(around_call)].values()))
    copied = {id(master): parameter for parameter, master in masters.items()}
    wanted = [copied.get(id(tensor), id(tensor)) for tensor in optimized]
    holding: list[nn.Module] = []
    covered: set[int] = set()
    for key in wanted:
        if key not in covered and (holders := [top for top in tops if key in owned[id(top)]]):
            top = max(holders, key=lambda top: len(owned[id(top)]))
            holding.append(top)
            covered |= owned[id(top)].keys()
    if not holding:
        raise CouldNotRun(
            "The optimizer trains tensors that are no module's parameters, nor plain copies of them, so gradsnap "
            "cannot name their gradients. If it was made before the model was sharded, it trains nothing: make it "
            "afterwards. Otherwise check this stack in its own loop, with a gradsnap.Mapping."
        )
    loose = [tensor for tensor in loose if id(tensor) not in copied]
    if is_golden is not None and not is_golden("parameter0"):
        loose = []  # if one ever gets a gradient, the run is refused then
    if len(holding) == 1 and not loose:
        return _trained(_root(holding[0], "", is_golden), masters, wanted)
    whole = nn.ModuleDict({f"model{n}": _root(top, f"model{n}.", is_golden) for n, top in enumerate(holding)})
    whole._parameters.update({f"parameter{number}": tensor for number, tensor in enumerate(loose)})  # type: ignore[misc]
    return _trained(whole, masters, wanted)


def _trained(model: nn.Module, masters: dict[int, Tensor], wanted: list[int]) -> Trained:
    parameters = (storage.parameter for _, storage in named_storages(model))
    return Trained(model, masters, set(map(id, parameters)).intersection(wanted))


def _parameters(module: nn.Module) -> dict[int, nn.Parameter]:
    """Those that an optimizer could hold. Under ZeRO-3 and FSDP1, they may be empty on this rank."""
    return {id(parameter): parameter for _, parameter in shown_parameters(module)}


class Enclosed(nn.Module):
    """Has the names of `module`, and leads to the wrappers around it, which know where its shards lie."""

    def __init__(self, module: nn.Module, outermost: nn.Module) -> None:
        super().__init__()
        self.module, self.outermost = module, outermost


def _root(top: nn.Module, name: str, is_golden: Callable[[str], bool] | None) -> nn.Module:
    """The module within `top` that names start from, so that they are the same under any harness.

    It lies past every shell that adds no parameter, unless another depth gives more of the golden's names.
    """
    tied_names = [names for names, _ in named_storages(top)]
    shells, prefix = {"": unwrap(top)}, ""  # each holds every parameter, under one of its names at least
    while inner := [
        (f"{prefix}{part}.", child)
        for part, child in shells[prefix].named_children()
        if all(any(n.startswith(f"{prefix}{part}.") for n in names) for names in tied_names)
    ]:
        prefix = inner[0][0]
        shells[prefix] = unwrap(inner[0][1])

    def fit(prefix: str) -> tuple[int, bool, int]:
        inside = [n.removeprefix(prefix) for names in tied_names for n in names if n.startswith(prefix)]
        known = sum(is_golden(name + n) for n in inside) if is_golden else 0
        return known, len(inside) == sum(map(len, tied_names)), len(prefix)

    module = shells[max(shells, key=fit)]
    return Enclosed(module, top) if needs_wrappers(top) else module


def _match_masters(loose: list[Tensor], parameters: list[nn.Parameter]) -> dict[int, Tensor]:
    """A master copy starts with its parameter's values. Among equal ones, such as biases, the order decides."""
    masters: dict[int, Tensor] = {}
    for tensor in loose:
        for parameter in parameters:
            free = (
                parameter.requires_grad and id(parameter) not in masters and parameter.shape == tensor.shape
            )
            if free and torch.equal(to_local(tensor).to(to_local(parameter)), to_local(parameter)):
                masters[id(parameter)] = tensor
                break
    return masters
