"""In manifest.json, the entries of a command's later steps are columns, which would otherwise outweigh their tensors.

`later_steps` has a table for each step. Its `key` column lacks the step's prefix, `file` has places in `files`, and
`offset` and `noise_at` count from their values in `base`. Whatever is the same as in the table before is left out.
"""

from typing import Any

from gradsnap.golden.keys import DETAILED_STEPS, parse_key
from gradsnap.golden.schema import SchemaError

_FROM_A_BASE = ("offset", "noise_at")


def pack_later_steps(fields: dict[str, Any]) -> None:
    steps: dict[int, list[dict[str, Any]]] = {}
    for key in [key for key in fields["tensors"] if parse_key(key).step > DETAILED_STEPS]:
        parts = parse_key(key)
        steps.setdefault(parts.step, []).append(
            {"key": str(parts._replace(step=1))} | fields["tensors"].pop(key)
        )
    names = dict.fromkeys(name for rows in steps.values() for row in rows for name in row)
    before: dict[str, Any] = {}
    for step, rows in sorted(steps.items()):
        table: dict[str, Any] = {name: [row.get(name) for row in rows] for name in names}
        table["files"] = list(dict.fromkeys(table["file"]))
        table["file"] = list(map(table["files"].index, table["file"]))
        table["base"] = {}
        for name in filter(table.__contains__, _FROM_A_BASE):
            base = table["base"][name] = min((value for value in table[name] if value is not None), default=0)
            table[name] = [value if value is None else value - base for value in table[name]]
        fields.setdefault("later_steps", {})[str(step)] = {
            n: c for n, c in table.items() if c != before.get(n)
        }
        before = table


def unpacked(fields: dict[str, Any], most_tensors: int) -> dict[str, Any]:
    """`fields` with every entry in `tensors`."""
    if "later_steps" not in fields:
        return fields
    try:
        tensors, table = dict(fields["tensors"]), dict[str, Any]()
        for step, changed in fields["later_steps"].items():
            table |= changed
            columns = {name: column for name, column in table.items() if name not in ("base", "files")}
            for values in zip(*columns.values(), strict=True):
                entry = {
                    name: value for name, value in zip(columns, values, strict=True) if value is not None
                }
                entry |= {name: entry[name] + base for name, base in table["base"].items() if name in entry}
                key, entry["file"] = entry.pop("key"), table["files"][entry["file"]]
                tensors[f"step{int(step)}/{key}"] = entry
            if len(tensors) > most_tensors:
                break
    except (AttributeError, LookupError, TypeError, ValueError):
        raise SchemaError("'later_steps' is not a table of columns for each step.") from None
    return {name: value for name, value in fields.items() if name != "later_steps"} | {"tensors": tensors}
