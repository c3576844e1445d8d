"""Where a module's names start, so that they are the same under any harness or wrapper."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from torch import nn

from gradsnap.frameworks.walking import Assembly, named_storages, unwrap
from gradsnap.golden.manifest import Manifest
from gradsnap.observe.snapshot.buffers import named_buffers
from gradsnap.observe.snapshot.mapping import Mapping, source_names
from gradsnap.observe.snapshot.parameters import canonical_names

Part = tuple[str, nn.Module]  # a prefix, which is empty or ends in a dot, and the module under it


class Named(NamedTuple):
    names: list[str]  # several, if it is tied
    shape: tuple[int, ...]
    trains: bool


class GoldenNames:
    def __init__(self, manifest: Manifest, mapping: Mapping | None) -> None:
        self.manifest, self._mapping = manifest, mapping or Mapping()
        self._canonical = canonical_names(manifest, self._mapping)

    def of(self, name: str) -> list[str]:
        """The golden's parameters that a name stands for, if it has them all."""
        sources = source_names(self._mapping, name)
        return [self._canonical[s] for s in sources] if all(s in self._canonical for s in sources) else []

    def has(self, name: str) -> bool:
        return bool(self.of(name))

    def prefixes(self, parameters: list[Named]) -> list[str]:
        """Those under which the golden has all these parameters, frozen where they are."""
        last = f".{parameters[0].names[0]}"
        found = (name.removesuffix(last) + "." for name in self._canonical if name.endswith(last))
        return [prefix for prefix in found if all(self._agrees(prefix, p) for p in parameters)]

    def _agrees(self, prefix: str, parameter: Named) -> bool:
        entries = [self.manifest.parameters[name] for name in self.of(prefix + parameter.names[0])]
        return bool(entries) and all((entry.gradient != "frozen") == parameter.trains for entry in entries)

    def same_shapes(self, prefix: str, parameters: list[Named]) -> int:
        found = ((self.of(prefix + p.names[0]), p.shape) for p in parameters)
        return sum(bool(names) and self.manifest.parameter_shape(names[0]) == shape for names, shape in found)


@dataclass
class Shell:
    """A module that holds all that trains."""

    module: nn.Module
    parameters: list[Named]
    beside: list[Part]  # the frozen modules that the shells around it hold besides
    is_whole: bool  # whether the shells around it add no state, apart from frozen copies of it


def shells(top: nn.Module, trained: set[int]) -> Iterator[Shell]:
    """From the outermost inwards. `trained` has parameters' ids."""
    storages = named_storages(Assembly([("", top)]))
    found = [Named(names, held.shape(), id(held.parameter) in trained) for names, held in storages]
    shell: Shell | None = Shell(unwrap(top), [p for p in found if 0 not in p.shape], [], True)
    while shell is not None:
        yield shell
        shell = _inner(shell)


def _within(parameters: list[Named], child: str) -> list[Named]:
    prefix = f"{child}."
    inside = (
        p._replace(names=[name.removeprefix(prefix) for name in p.names if name.startswith(prefix)])
        for p in parameters
    )
    return [parameter for parameter in inside if parameter.names]


def _inner(shell: Shell) -> Shell | None:
    children = dict(shell.module.named_children())
    held = {name: _within(shell.parameters, name) for name in children}
    needed = [p for p in shell.parameters if p.trains] or shell.parameters
    name = next((name for name in children if needed and len(_within(needed, name)) == len(needed)), None)
    if name is None:
        return None
    shapes = [parameter.shape for parameter in held[name]]
    beside = [other for other in held if other != name and not any(p.trains for p in held[other])]
    # Two equal layers of a frozen model are no copies of each other, and nor are a list's members.
    copies = [
        o for o in beside if [p.shape for p in held[o]] == shapes and needed[0].trains and not o.isdigit()
    ]
    counted = sum(len(p.names) for child in (name, *copies) for p in held[child])
    is_whole = shell.is_whole and counted == sum(len(p.names) for p in shell.parameters)
    if needed[0].trains:
        buffers = named_buffers(shell.module, persistent_only=True)
        is_whole &= all(held.get(buffer.partition(".")[0]) for buffer in buffers)
    others = [(f"{other}.", children[other]) for other in beside if held[other]]
    return Shell(unwrap(children[name]), held[name], shell.beside + others, is_whole)


def innermost_whole(found: list[Shell]) -> Shell:
    return next(shell for shell in reversed(found) if shell.is_whole)


def name_parts(
    tops: list[nn.Module], trained: set[int], golden: GoldenNames | None, are_stages: bool, has_loose: bool
) -> tuple[list[Part], list[Part]]:
    """The modules that names start from, and the frozen ones that this leaves out.

    A reference's lie past every shell that adds no parameter or buffer. A candidate's lie where they give the
    most of the golden's names. Separate modules are numbered, unless they are parts of one model.
    """
    numbers = [f"model{n}." if len(tops) > 1 or has_loose else "" for n in range(len(tops))]
    chosen: list[tuple[str, Shell]] = []
    for top, number in zip(tops, numbers, strict=True):
        found = list(shells(top, trained))
        if golden is not None:
            chosen.append(_best(found, number, golden))
        elif are_stages:  # a middle stage holds only layers, which the others name from further out
            chosen.append(("", found[0]))
        else:
            chosen.append((number, innermost_whole(found)))
    names = [prefix + p.names[0] for prefix, shell in chosen for p in shell.parameters]
    if len(set(names)) < len(names):
        chosen = [(number, shell) for number, (_, shell) in zip(numbers, chosen, strict=True)]
    beside = [part for _, shell in chosen for part in shell.beside]
    return [(prefix, shell.module) for prefix, shell in chosen], beside


def _best(found: list[Shell], number: str, golden: GoldenNames) -> tuple[str, Shell]:
    scored = []
    for depth, shell in enumerate(found):
        for prefix in (number, "", *_wrapper_prefix(shell, golden)):
            known = sum(golden.has(prefix + name) for p in shell.parameters for name in p.names)
            scored.append(((known, prefix == number, not prefix, shell.is_whole, depth), prefix, shell))
    return max(scored, key=lambda entry: entry[0])[1:]


def _wrapper_prefix(shell: Shell, golden: GoldenNames) -> list[str]:
    """That the golden has before these names, if only one can be meant."""
    trained = [parameter for parameter in shell.parameters if parameter.trains]
    found = golden.prefixes(trained) if trained else []
    if len(found) > 1:
        found = [prefix for prefix in found if golden.same_shapes(prefix, trained) == len(trained)]
    return found if len(found) == 1 else []
