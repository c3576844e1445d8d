"""The golden's name for each module of a script's model."""

from torch import nn

from gradsnap.frameworks.walking import join, named_modules
from gradsnap.observe.snapshot.parameters import Parameters


def golden_modules(model: nn.Module, parameters: Parameters) -> list[tuple[str, nn.Module]]:
    """A module is renamed as its parameters are, as when a pipeline stage numbers its layers from zero."""
    renamed: dict[str, str] = {}
    for bound in parameters.bound:
        if len(bound.golden_names) == len(set(bound.names)) == 1:
            own, golden = bound.names[0].split(".")[:-1], bound.golden_names[0].split(".")[:-1]
            while own and golden:
                renamed.setdefault(".".join(own), ".".join(golden))
                if own.pop() != golden.pop():
                    break
    names = {"": ""}
    found = []
    for name, module in named_modules(model):
        parent, _, last = name.rpartition(".")
        if name not in names:
            names[name] = renamed.get(name) or join(names.get(parent, parent), last)
        found.append((names[name], module))
    return found
