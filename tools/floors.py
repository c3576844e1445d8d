"""Print the oldest version that pyproject.toml allows of each dependency, as pip takes it.

torch is left out: its oldest comes only as a CUDA build of several GB.
"""

import tomllib
from pathlib import Path

from packaging.requirements import Requirement


def floors():
    project = tomllib.loads((Path(__file__).parent.parent / "pyproject.toml").read_text())["project"]
    needs = [need for need in map(Requirement, project["dependencies"]) if need.name != "torch"]
    return {need.name: next(s.version for s in need.specifier if s.operator == ">=") for need in needs}


if __name__ == "__main__":
    print(*(f"{name}=={version}" for name, version in floors().items()))
