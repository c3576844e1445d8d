"""Read a row that is already tokenized."""

from typing import Any

from gradsnap.errors import InputError
from gradsnap.sources.builtin.data.columns import TARGET_MASKS
from gradsnap.sources.builtin.data.examples import Row
from gradsnap.sources.builtin.data.values import as_list, shorten

_NO_LABEL = -100


def row_of_ids(values: list[Any], beside: dict[str, Any], where: str) -> Row | None:
    def numbers(name: str, items: list[Any], allowed: range) -> list[int]:
        if len(items) != len(values):
            raise InputError(
                f'{where} has {len(values)} token ids and {len(items)} of "{name}". Give one for each.'
            )
        for item in items:
            if not (isinstance(item, int | float) and item % 1 == 0 and int(item) in allowed):
                raise InputError(f'{where} has {shorten(repr(item))} in "{name}". Correct it.')
        return [int(item) for item in items]

    def companion(name: str, default: list[int], allowed: range = range(2)) -> list[int]:
        items = as_list(beside.get(name, default), where, name)
        if not isinstance(items, list):
            raise InputError(
                f'{where} has one "{name}" for the row, not one for each token. Remove the column.'
            )
        return default if items is default else numbers(name, items, allowed)

    ids, ones = numbers("input_ids", values, range(2**31)), [1] * len(values)
    labels = companion("labels", ids, range(_NO_LABEL, 2**31))
    masks = [companion(name, ones) for name in TARGET_MASKS]
    real = [place for place, kept in enumerate(companion("attention_mask", ones)) if kept]
    if wrong := [place for place in real if labels[place] not in (ids[place], _NO_LABEL)]:
        raise InputError(
            f"{where} has the label {labels[wrong[0]]} for the token {ids[wrong[0]]}. Here a label is its own token, "
            "unshifted, or -100. For other labels, give a .safetensors file."
        )
    scored = [labels[place] != _NO_LABEL and all(mask[place] for mask in masks) for place in real]
    return Row([ids[place] for place in real], scored) if real else None
