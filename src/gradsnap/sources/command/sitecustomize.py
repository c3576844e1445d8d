"""Copied to the front of a watched command's PYTHONPATH. Any Python may run it, with or without gradsnap."""

import importlib
import os
import sys

_FOLDER = os.path.dirname(os.path.abspath(__file__))


class _StopAtTorch:
    """Unwatched, the script would train to its end, and save over its checkpoints."""

    def find_spec(self, name: str, *ignored: object) -> None:
        if name == "torch":
            os._exit(3)


def _start() -> None:
    os.environ.setdefault("GRADSNAP_CAPTURE", os.path.dirname(_FOLDER))
    try:
        importlib.import_module("gradsnap.sources.command.boot")
    except (ImportError, SyntaxError):
        with open(os.path.join(os.path.dirname(_FOLDER), "foreign-python"), "w") as note:
            note.write(sys.executable)
        sys.meta_path.insert(0, _StopAtTorch())
    # The user's own sitecustomize, which this one hides, runs in its place.
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _FOLDER]
    ours = sys.modules.pop("sitecustomize")
    try:
        importlib.import_module("sitecustomize")
    except ImportError as error:
        sys.modules["sitecustomize"] = ours
        if error.name != "sitecustomize":
            raise


if __name__ == "sitecustomize":
    _start()
