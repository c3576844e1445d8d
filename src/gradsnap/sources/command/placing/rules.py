"""The mapping that was found for each rank: as data for a plan, and as code for the user."""

import textwrap
from typing import Any

from gradsnap.observe.snapshot.inferring import Shard
from gradsnap.observe.snapshot.mapping import Mapping, matches, renames
from gradsnap.sources.command.placing.inventory import Inventory, Own
from gradsnap.sources.command.placing.names import NUMBER
from gradsnap.sources.command.placing.slices import Cut
from gradsnap.sources.command.placing.survey import Names, axes

Rule = tuple[str, str, dict[str, Any]]  # a method of Mapping, the parameter's name, and the other arguments


def mapping_of(rules: list[Rule]) -> Mapping:
    mapping = Mapping()
    for method, name, arguments in rules:
        getattr(mapping, method)(name, **arguments)
    return mapping


def rules_of(rank: int, held: Inventory, names: Names, cuts: dict[Own, Cut | None]) -> list[Rule]:
    """`names` has only the parameters that were placed."""
    placed = {own.name: names[own] for own in held.parameters if own in names}
    placed |= {own.name: own.name for own in held.parameters if own.golden and names.get(own) == own.golden}
    rules: list[Rule] = [("rename", name, {"golden": golden}) for name, golden in renames(placed)]
    steps = {own.name: _steps(rank, cuts.get(own)) for own in held.parameters}
    for name, own_steps in steps.items():
        if own_steps:
            starred = NUMBER.sub("*", name)
            is_general = all(steps[other] == own_steps for other in steps if matches(starred, other))
            found = [(method, starred if is_general else name, arguments) for method, arguments in own_steps]
            rules += [rule for rule in found if rule not in rules]
    return rules


def _steps(rank: int, cut: Cut | None) -> list[tuple[str, dict[str, Any]]]:
    steps: list[tuple[str, dict[str, Any]]] = []
    if cut is None:
        return steps
    if cut.order is not None:
        steps.append(("permute", {"order": cut.order, "dim": cut.dim}))
    if cut.padded:
        steps.append(("pad", {"dim": cut.dim}))
    if cut.size > 1:
        steps.append(("shard", {"dim": cut.dim, "rank": cut.chunks[rank], "size": cut.size}))
    return steps


def draft(ranks: list[list[Rule]], unresolved: list[str]) -> str:
    """A file for `--mapping`. Ranks whose rules read the same share them."""
    sharing: dict[str, list[int]] = {}
    for rank, rules in enumerate(ranks):
        sharing.setdefault(str(mapping_of([_for_any_rank(rule, ranks) for rule in rules])), []).append(rank)
    lines = ["import gradsnap"]
    if len(ranks) > 1:
        lines += ["import torch", "rank = torch.distributed.get_rank()"]
    for code, members in sharing.items():
        if len(sharing) == 1:
            lines.append(f"mapping = {code}")
        else:
            lines += [f"if rank in {members}:", textwrap.indent(f"mapping = {code}", "    ")]
    return "\n".join([*lines, *(f"# {sentence}" for sentence in unresolved)])


def _for_any_rank(rule: Rule, ranks: list[list[Rule]]) -> Rule:
    """With a shard's number as a formula of the rank, where there is one."""
    method, name, arguments = rule
    if method != "shard":
        return rule
    chunks = [(rank, r[2]["rank"]) for rank, rules in enumerate(ranks) for r in rules if r[:2] == rule[:2]]
    for axis in axes(len(ranks)):
        if axis.size == arguments["size"] and all(axis.index(rank) == chunk for rank, chunk in chunks):
            code = f"rank // {axis.stride} % {axis.size}".replace(" // 1 ", " ")
            return method, name, arguments | {"rank": Shard(arguments["rank"]).written_as(code)}
    return rule
