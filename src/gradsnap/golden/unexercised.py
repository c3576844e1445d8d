"""The parameters that a golden cannot check, from its manifest alone. Imports no torch."""

from gradsnap.golden.keys import parse_key
from gradsnap.golden.manifest import Manifest

_NAMED = 3
_ZERO_REMEDY = (
    "Where another factor starts at zero, as LoRA's B does, record with --steps 2 or more, or start that "
    "factor away from zero."
)


def unexercised_parameters(manifest: Manifest) -> list[str]:
    """A sentence on trainable parameters with no gradient in any step, and one on those with only zeros."""
    absent, zero = _idle(manifest)
    found = []
    if absent:
        how = "" if manifest.command else ", with --data or --case"
        found.append(f"No gradient reaches {_counted(absent)}. Record a batch and a loss that use them{how}.")
    if zero:
        found.append(f"The gradient is exactly zero for {_counted(zero)}. {_ZERO_REMEDY}")
    return found


def zero_gradient_warnings(manifest: Manifest) -> list[str]:
    if zero := _idle(manifest)[1]:
        return [f"A lost gradient would match a zero one, so {_counted(zero)} will be weak. {_ZERO_REMEDY}"]
    return []


def _idle(manifest: Manifest) -> tuple[list[str], list[str]]:
    largest: dict[str, float] = {}
    for key in manifest.keys("grad"):
        name = parse_key(key).name
        largest[name] = max(largest.get(name, 0.0), manifest.tensors[key].norm or 0.0)
    trainable = [name for name, entry in manifest.parameters.items() if entry.gradient != "frozen"]
    return [n for n in trainable if n not in largest], [n for n in trainable if largest.get(n) == 0]


def _counted(names: list[str]) -> str:
    return f"{len(names)} {'parameter' if len(names) == 1 else 'parameters'} ({first_few(names)})"


def first_few(names: list[str]) -> str:
    return ", ".join(names[:_NAMED]) + (f" and {len(names) - _NAMED} more" if names[_NAMED:] else "")
