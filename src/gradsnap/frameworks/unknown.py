"""Kinds of sharded parameter that no other file here locates. Read as plain ones, they would fail falsely."""

from typing import Any

from gradsnap.frameworks.adapter import Framework

SAVE_AND_DIFF = "save the full gradients to a safetensors file and run `snap diff`."


def _unreadable(parameter: Any) -> str | None:
    kinds = {kind.__name__ for kind in type(parameter).__mro__} & {"ShardedTensor", "FlatParameter"}
    return f"it is a {kinds.pop()}. Use DTensors, or {SAVE_AND_DIFF}" if kinds else None


FRAMEWORK = Framework(unreadable=_unreadable)
