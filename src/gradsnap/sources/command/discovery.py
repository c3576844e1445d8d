"""Find the model that a script trains. Its optimizers' parameters say which, of all the modules that it holds."""

import gc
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


def find_trained(optimized: list[Tensor], called: nn.Module) -> Trained:
    if any(map(nn.parameter.is_lazy, optimized)):
        raise CouldNotRun(
            "The model has lazy parameters, so it has no starting weights to compare. Call it once before making "
            "the optimizer."
        )
    try:
        return _find(list({id(tensor): tensor for tensor in optimized}.values()), called)
    except InputError as error:  # a wrapper that cannot be read is a limit of ours
        raise CouldNotRun(str(error)) from None


def _find(optimized: list[Tensor], called: nn.Module) -> Trained:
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
    roots: list[nn.Module] = []
    covered: set[int] = set()
    for key in wanted:
        if key not in covered and (holders := [top for top in tops if key in owned[id(top)]]):
            top = max(holders, key=lambda top: len(owned[id(top)]))
            roots.append(_root(top))
            covered |= owned[id(top)].keys()
    if not roots:
        raise CouldNotRun(
            "The optimizer trains tensors that are no module's parameters, nor plain copies of them, so gradsnap "
            "cannot name their gradients. If it was made before the model was sharded, it trains nothing: make it "
            "afterwards. Otherwise check this stack in its own loop, with a gradsnap.Mapping."
        )
    loose = [tensor for tensor in loose if id(tensor) not in copied]
    if len(roots) == 1 and not loose:
        return _trained(roots[0], masters, wanted)
    whole = nn.ModuleDict({f"model{number}": root for number, root in enumerate(roots)})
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


def _root(top: nn.Module) -> nn.Module:
    """Past every shell that adds no parameter, so that names are the same under any harness."""
    names, module, prefix = [names for names, _ in named_storages(top)], unwrap(top), ""
    while True:
        children = ((f"{prefix}{name}.", child) for name, child in module.named_children())
        holds_all = (
            pair for pair in children if all(any(n.startswith(pair[0]) for n in tied) for tied in names)
        )
        if (inner := next(holds_all, None)) is None:
            return Enclosed(module, top) if needs_wrappers(top) else module
        prefix, module = inner[0], unwrap(inner[1])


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
