"""Find the model that a script trains. Its optimizers' parameters say which, of all the modules that it holds."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from gradsnap.errors import CouldNotRun, InputError
from gradsnap.frameworks.dtensor import to_local
from gradsnap.frameworks.walking import Assembly, named_storages, needs_wrappers, shown_parameters
from gradsnap.golden.manifest import Manifest
from gradsnap.observe.snapshot.mapping import Mapping, under_golden_names
from gradsnap.sources.command.engines.megatron_layout import mapping_to_one_rank
from gradsnap.sources.command.living import outermost_modules, pipeline_stages
from gradsnap.sources.command.placing.inventory import Inventory, hide_extras, take_inventory
from gradsnap.sources.command.placing.outside import Outside
from gradsnap.sources.command.placing.prefixes import GoldenNames, name_parts


@dataclass
class Trained:
    own: Assembly  # under the names that `mapping` starts from
    masters: dict[int, Tensor]  # by the id of the parameter that each is the optimizer's copy of
    optimized: set[int]  # the ids of the parameters that an optimizer holds, or holds a copy of
    outside: Outside
    mapping: Mapping | None
    inventory: Inventory | None = None

    @property
    def model(self) -> nn.Module:
        """With the golden's names for its modules and buffers."""
        return under_golden_names(self.own, self.mapping)


def find_trained(
    optimized: list[Tensor],
    called: nn.Module,
    golden: Manifest | None,
    mapping: Mapping | None = None,
    surveys: bool = False,
) -> Trained:
    """Without a `golden`, this is the reference. If it `surveys`, what does not fit is listed and left out."""
    if any(map(nn.parameter.is_lazy, optimized)):
        raise CouldNotRun(
            "The model has lazy parameters, so it has no starting weights to compare. Call it once before making "
            "the optimizer."
        )
    distinct = list({id(tensor): tensor for tensor in optimized if not tensor.is_meta}.values())
    try:
        names = GoldenNames(golden, mapping) if golden else None
        trained, stages = _find(distinct, called, names, mapping)
        if golden is None:
            return trained
        if mapping is None and (described := mapping_to_one_rank(trained.own, golden)):
            trained.mapping, masked = described
            trained.inventory = Inventory(unexercised=masked)
        elif surveys:
            trained.inventory = take_inventory(trained.own, trained.optimized, stages, golden)
        hide_extras(trained.own, trained.optimized, golden, trained.mapping)
        return trained
    except InputError as error:  # a wrapper that cannot be read is a limit of ours
        raise CouldNotRun(str(error)) from None


def _find(
    optimized: list[Tensor], called: nn.Module, golden: GoldenNames | None, mapping: Mapping | None
) -> tuple[Trained, list[int | None]]:
    """Also returns each part's number among a pipeline's stages, where torch knows it."""
    # A script may never call its root module, as Lightning does not, so every living one is considered.
    outermost = outermost_modules()
    tops = [called, *outermost]
    owned = {id(top): _parameters(top) for top in tops}
    loose = [tensor for tensor in optimized if not any(id(tensor) in held for held in owned.values())]
    around_call = max((top for top in tops if called in top.modules()), key=lambda top: len(owned[id(top)]))
    masters = _match_masters(loose, list(owned[id(around_call)].values()))
    copied = {id(master): parameter for parameter, master in masters.items()}
    wanted = dict.fromkeys(copied.get(id(tensor), id(tensor)) for tensor in optimized)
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
    if golden is not None and not golden.has("parameter0"):
        loose = []  # if one ever gets a gradient, the run is refused then
    staged = pipeline_stages()
    stages = [next((n for stage, n in staged if stage in top.modules()), None) for top in holding]
    parts, siblings = name_parts(holding, set(wanted), golden, None not in stages, bool(loose))
    if loose:
        parts.append(("", nn.Module()))
        parts[-1][1]._parameters.update({f"parameter{n}": tensor for n, tensor in enumerate(loose)})  # type: ignore[misc]
    unrelated = [top for top in outermost if covered.isdisjoint(owned[id(top)]) and top not in holding]
    outside = Outside(siblings, unrelated, Assembly(parts), golden)
    own = Assembly(parts + outside.parts, filter(needs_wrappers, [*holding, *outside.named]))
    found = {id(storage.parameter) for _, storage in named_storages(own)}
    return Trained(own, masters, found.intersection(wanted), outside, mapping), stages


def _parameters(module: nn.Module) -> dict[int, nn.Parameter]:
    """Those that an optimizer could hold. Under ZeRO-3 and FSDP1, they may be empty on this rank."""
    return {id(parameter): parameter for _, parameter in shown_parameters(module) if not parameter.is_meta}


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
