"""`Mapping.infer`: agree on each parameter's layout across ranks, and say it in as few rules as possible."""

import re
from dataclasses import dataclass, replace
from typing import Self

from torch import Tensor, nn

from gradsnap.errors import InputError
from gradsnap.frameworks.walking import named_storages
from gradsnap.golden.reader import Reader
from gradsnap.launch import collective
from gradsnap.observe.snapshot.mapping import Mapping, matches
from gradsnap.observe.snapshot.matching import Fit, Layout, Matcher, is_constant

_NUMBER = re.compile(r"(?<=\.)\d+(?=\.)")


class Shard(int):
    """This rank's shard. It prints as the code that gives any rank its own."""

    code: str

    def written_as(self, code: str) -> Self:
        self.code = code
        return self

    def __repr__(self) -> str:
        return self.code


@dataclass(frozen=True)
class _Rules:
    layout: Layout
    ndim: int
    shard: int
    fill: float


@dataclass
class _Own:
    names: list[str]
    values: Tensor
    trains: bool


def infer(model: nn.Module, reader: Reader) -> Mapping:
    """Collective."""
    manifest, mapping = reader.manifest, Mapping()
    canonical = {alias: name for name, p in manifest.parameters.items() for alias in (name, *p.aliases)}
    own = collective.fail_together(lambda: _whole_parameters(model))
    namesakes = {name: [canonical[n] for n in p.names if n in canonical] for name, p in own.items()}
    everyone = collective.gather(_fit_all(own, namesakes, reader))
    chosen: dict[str, _Rules] = {}
    for name, parameter in own.items():
        found = [fits.get(name, {}) for fits in everyone]
        layouts = _best(found, namesakes[name])
        choices = sorted({" + ".join(layout.sources) for layout in layouts})
        if len(choices) == 1:
            chosen[name] = _rules(layouts[0], found, parameter.values.ndim)
        elif choices:
            more = f" and {len(choices) - 3} more" if len(choices) > 3 else ""
            mapping.unresolved.append(f"'{name}' is ambiguous: it could be {', '.join(choices[:3])}{more}")
        elif is_constant(parameter.values):
            mapping.unresolved.append(
                f"'{name}' holds only {float(parameter.values.max())}, which says nothing"
            )
        else:
            mapping.unresolved.append(f"'{name}' matches nothing in the golden")
    trained = {source for name in chosen if own[name].trains for source in chosen[name].layout.sources}
    # A frozen copy of what trains, such as DPO's reference adapter.
    extras = [name for name in chosen if not own[name].trains and trained & set(chosen[name].layout.sources)]
    chosen = {name: rules for name, rules in chosen.items() if name not in extras}
    for pattern in _patterns(dict.fromkeys(extras), own):
        mapping.ignore(pattern)
    held = [(s, r.layout.shards, int(r.shard)) for r in chosen.values() for s in r.layout.sources]
    mapping.unresolved += _uncovered(list(manifest.parameters), collective.gather(held))
    for name, rules in chosen.items():
        if name in canonical and rules.layout.sources == (canonical[name],):
            chosen[name] = replace(rules, layout=replace(rules.layout, sources=(name,)))
    for pattern, rule in _patterns(chosen, own).items():
        assert rule is not None
        rule.layout.add_to(mapping, pattern, rule.ndim, rule.shard, rule.fill)
    return mapping


def _whole_parameters(model: nn.Module) -> dict[str, _Own]:
    found = {}
    for names, storage in named_storages(model):
        held = storage.weight()
        if held.values.is_meta or tuple(held.values.shape) != held.shape:
            raise InputError(
                f"'{names[0]}' has no values here, or a library has sharded it. Infer the mapping once your "
                "converter has loaded the weights, and before wrapping: it serves the wrapped model too."
            )
        if held.values.numel():
            found[names[0]] = _Own(names, held.values, storage.parameter.requires_grad)
    return found


def _fit_all(
    own: dict[str, _Own], namesakes: dict[str, list[str]], reader: Reader
) -> dict[str, dict[Layout, Fit]]:
    dtypes = {parameter.values.dtype for parameter in own.values()}
    matcher = collective.fail_together(lambda: Matcher(reader, dtypes, collective.world_size()))
    suggested = collective.gather({name: matcher.suggestions(p.values) for name, p in own.items()})

    def fit(name: str) -> dict[Layout, Fit]:
        values, mine = own[name].values.cpu(), suggested[collective.rank()][name]
        constant, named = is_constant(values), [Layout((source,)) for source in namesakes[name]]
        # A shard may be all padding, and then only the other ranks know of what.
        others = (
            [layout for rank in suggested for layout in rank.get(name, [])] if constant or not mine else []
        )
        fits = matcher.fits(values, list(dict.fromkeys(mine + named + others)))
        # Padding would explain any constant. It counts only if another rank has more to show.
        shown = {s.sources for rank in suggested if rank.get(name) != mine for s in rank.get(name, [])}
        return {
            layout: fit
            for layout, fit in fits.items()
            if layout.pad_dim is None or (mine and not constant) or layout.sources in shown
        }

    return collective.fail_together(lambda: {name: fit(name) for name in own})


def _best(found: list[dict[Layout, Fit]], namesakes: list[str]) -> list[Layout]:
    """Of this rank's layouts, those that the most ranks share, simplest first. Among equals, the name decides."""
    votes = {layout: sum(layout in fits for fits in found) for layout in found[collective.rank()]}
    best = sorted((layout for layout in votes if votes[layout] == max(votes.values())), key=Layout.complexity)
    return [layout for layout in best if set(layout.sources) <= set(namesakes)] or best


def _rules(layout: Layout, found: list[dict[Layout, Fit]], ndim: int) -> _Rules:
    fits = {rank: fits[layout] for rank, fits in enumerate(found) if layout in fits}
    fill = next((fit.fill for fit in fits.values() if fit.fill is not None), 0.0)
    count, shard = layout.shards, fits[collective.rank()].shards[0]
    for stride in range(1, len(found) // count + 1):
        if count > 1 and all(rank // stride % count in fit.shards for rank, fit in fits.items()):
            divided = f" // {stride}" if stride > 1 else ""
            code = f"torch.distributed.get_rank(){divided} % {count}"
            return _Rules(layout, ndim, Shard(collective.rank() // stride % count).written_as(code), fill)
    return _Rules(layout, ndim, shard, fill)


def _patterns(rules: "dict[str, _Rules] | dict[str, None]", own: dict[str, _Own]) -> dict[str, _Rules | None]:
    """Put a star for each layer's number, wherever the starred rule says the same of all that it matches."""

    def starred(name: str) -> tuple[str, _Rules | None] | None:
        if (rule := rules[name]) is None:
            return _NUMBER.sub("*", name), None
        numbers = _NUMBER.findall(name)
        if any(_NUMBER.findall(source) != numbers for source in rule.layout.sources):
            return None
        sources = tuple(_NUMBER.sub("*", source) for source in rule.layout.sources)
        return _NUMBER.sub("*", name), replace(rule, layout=replace(rule.layout, sources=sources))

    general, found = {name: starred(name) for name in rules}, dict[str, _Rules | None]()
    for name, rule in general.items():
        if rule and rule[0] in found:
            continue
        reached = (other for other, p in own.items() if rule and any(matches(rule[0], n) for n in p.names))
        fits = rule and all(general.get(other) == rule for other in reached)
        found.update([rule] if rule and fits else [(name, rules[name])])
    return found


def _uncovered(golden_names: list[str], everyone: list[list[tuple[str, int, int]]]) -> list[str]:
    shards: dict[str, dict[int, set[int]]] = {name: {} for name in golden_names}
    for name, count, shard in (entry for held in everyone for entry in held):
        shards[name].setdefault(count, set()).add(shard)
    return [
        f"{'only part' if held else 'none'} of the golden's '{name}' was found"
        for name, held in shards.items()
        if not any(len(found) == count for count, found in held.items())
    ]
