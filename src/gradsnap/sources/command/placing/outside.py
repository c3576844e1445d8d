"""Modules that no optimizer holds, and that are no part of the model: teachers, target networks and encoders.

Nothing says beforehand which of them a step will call. So the reference takes them all as frozen parts of its model,
and the golden keeps those that were called.
"""

import itertools
from collections.abc import Iterator

from torch import nn

from gradsnap.errors import CouldNotRun, InputError
from gradsnap.frameworks.quantized import is_quantized
from gradsnap.frameworks.walking import named_storages
from gradsnap.golden.keys import OUTSIDE, key_of
from gradsnap.golden.manifest import Manifest
from gradsnap.observe.records import StartRecord, StepRecord
from gradsnap.sources.command.living import was_called
from gradsnap.sources.command.placing.prefixes import GoldenNames, Part, Shell, innermost_whole, shells


class Outside:
    def __init__(
        self, siblings: list[Part], others: list[nn.Module], model: nn.Module, golden: GoldenNames | None
    ) -> None:
        """`siblings` share a parent with the model, and go by their names there. `others` are numbered."""
        self.parts: list[Part] = []
        self.named: list[nn.Module] = []  # the modules that `parts` lie in
        # By the prefix that a reference would give.
        self._waiting: dict[str, tuple[nn.Module, list[Shell]]] = {}
        numbers = itertools.count()
        for name, module in [*siblings, *(("", other) for other in others)]:
            if found := _readable_shells(module):
                is_free = name[:1].isalpha() and OUTSIDE + name not in self._waiting
                self._waiting[OUTSIDE + (name if is_free else f"{next(numbers)}.")] = module, found
        if golden is None:
            for prefix, (_, found) in list(self._waiting.items()):
                self._add(prefix, prefix, innermost_whole(found))
            return
        taken = {g for names, _ in named_storages(model) for name in names for g in golden.of(name)}
        offers = [offer for own in self._waiting for offer in self._offers(own, golden)]
        for _, own, prefix, shell in sorted(offers, key=lambda offer: offer[0], reverse=True):
            names = {name for p in shell.parameters for name in golden.of(prefix + p.names[0])}
            if own in self._waiting and taken.isdisjoint(names):
                taken |= names
                self._add(own, prefix, shell)

    def _offers(self, own: str, golden: GoldenNames) -> Iterator[tuple[tuple[bool, ...], str, str, Shell]]:
        """The golden's prefixes that one could have. Of several that look alike, one named as it is comes first."""
        for shell in reversed([shell for shell in self._waiting[own][1] if shell.is_whole]):
            for prefix in golden.prefixes(shell.parameters):
                fits = golden.same_shapes(prefix, shell.parameters) == len(shell.parameters)
                if fits or prefix == own:  # it may be a shard
                    yield (fits, prefix == own, prefix[-2].isdigit() == own[-2].isdigit()), own, prefix, shell

    def _add(self, own: str, prefix: str, shell: Shell) -> None:
        self.parts.append((prefix, shell.module))
        self.named.append(self._waiting.pop(own)[0])

    def note_calls(self, record: StepRecord) -> None:
        pairs = zip(self.parts, self.named, strict=True)
        record.outside_modules = {prefix: was_called(module) for (prefix, _), module in pairs}
        record.unplaced_modules = {type(m).__name__ for m, _ in self._waiting.values() if was_called(m)}


def drop_uncalled(model: Manifest, start: StartRecord, last_step: StepRecord) -> None:
    """From what one of the reference's ranks has described."""
    idle = tuple(prefix for prefix, called in last_step.outside_modules.items() if not called)
    for name in [name for name in model.parameters if name.startswith(idle)]:
        del model.parameters[name], model.tensors[key_of("weight", name)]
        start.moments.pop(name, None)
    model.buffers = {name: entry for name, entry in model.buffers.items() if not name.startswith(idle)}


def _readable_shells(module: nn.Module) -> list[Shell]:
    """None for a module that has no parameters, or some that are lazy, quantized or sharded in an unknown way."""
    for parameter in module.parameters():
        if nn.parameter.is_lazy(parameter) or is_quantized(parameter):
            return []
    try:
        found = list(shells(module, set()))
    except (CouldNotRun, InputError):
        return []
    return found if found[0].parameters else []
