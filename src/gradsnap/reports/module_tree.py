"""A traced run's modules as a tree, for the HTML report."""

from dataclasses import dataclass, field

from gradsnap.diagnosis.location import is_within
from gradsnap.reports.report import Report


@dataclass
class Branch:
    name: str  # within its parent
    is_first: bool  # to depart
    is_open: bool
    class_name: str = ""
    usages: tuple[float | None, float | None] = (None, None)  # forward and backward
    parts: list["Branch"] = field(default_factory=list)


def module_tree(report: Report) -> list[Branch]:
    """Open along the way to the first module. A list of layers is never called, so it has no errors of its own."""
    first, branches = report.first_module, {"": Branch("", False, True)}

    def branch(name: str) -> Branch:
        if name not in branches:
            parent, _, last = name.rpartition(".")
            branches[name] = Branch(last, name == first, is_within(first, name) if first else not parent)
            branch(parent).parts.append(branches[name])
        return branches[name]

    for module in report.modules:
        found = branch(module.name)
        found.class_name, found.usages = module.class_name, (module.forward, module.backward)
    return branches[""].parts
