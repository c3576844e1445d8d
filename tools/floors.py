"""Print the oldest version that gradsnap claims to work with of each dependency, as pip takes it.

torch is left out: its oldest comes only as a CUDA build of several GB.
"""

import tomllib
from pathlib import Path

from packaging.requirements import Requirement

from gradsnap.environment import OLDEST

_NUMPY = "1.23.2"  # any will do, and this is the first for Python 3.11


def floors():
    project = tomllib.loads((Path(__file__).parent.parent / "pyproject.toml").read_text())["project"]
    needs = [need for need in map(Requirement, project["dependencies"]) if need.name != "torch"]
    declared = {need.name: s.version for need in needs for s in need.specifier if s.operator == ">="}
    return declared | OLDEST | {"numpy": _NUMPY}


if __name__ == "__main__":
    print(*(f"{name}=={version}" for name, version in floors().items()))
