"""What a golden holds, in a few lines. Imports no torch."""

import math
from pathlib import Path
from typing import Any

from gradsnap.golden.manifest import MANIFEST_NAME, Manifest, OptimizerSettings
from gradsnap.golden.redaction import redact


def plural(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def printable(text: str) -> str:
    """A golden's names are data, and must not steer the terminal."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def describe_golden(folder: Path, manifest: Manifest) -> list[str]:
    task, reference, tensors = manifest.task, manifest.reference, manifest.tensors
    states = [entry.gradient for entry in manifest.parameters.values()]
    tied = sum(len(entry.aliases) for entry in manifest.parameters.values())
    extras = {"get no gradient": states.count("none"), "frozen": states.count("frozen"), "tied": tied}
    batch = ", ".join(
        f"{key.removeprefix('batch/')} {tensors[key].shape}" for key in manifest.keys("batch", step=1)[:1]
    )
    optimizer = manifest.optimizer
    size = (folder / MANIFEST_NAME).stat().st_size + sum(file.size for file in manifest.stored_files.values())
    linked = ", with the weights linked" if manifest.links_weights else ""
    if seeded := sum(entry.seeded is not None for entry in tensors.values()):
        linked += f", with {seeded} tensors drawn from seeds"
    revision = f"@{task.revision}" if task.revision else ""
    others = "".join(f", {count} {label}" for label, count in extras.items() if count)
    gradients = f"{states.count('recorded')} gradients{others}"
    sketched = [entry for entry in tensors.values() if entry.bands]
    elements = sum(math.prod(entry.shape) for entry in sketched)
    parts = f", in {task.split} parts" if task.split > 1 else ""
    losses = [f"{loss:.7g}" for loss in manifest.losses]
    rows = {
        "model": f"{task.model or 'a case'}{revision} ({task.kind})",
        "adapter": task.adapter and f"LoRA: {_listed(task.adapter)}",
        "parameters": f"{manifest.parameter_count():,} in {len(states)} tensors: {gradients}",
        "batch": f"{batch}, {task.num_targets[0]:g} targets{parts}",
        "loss": ", ".join(losses if len(losses) <= 4 else [*losses[:3], "…", losses[-1]]),
        "steps": optimizer and f"{manifest.steps}; {_listed(_shown_settings(optimizer))}",
        "reference": _listed({name: value for name, value in reference.items() if value or name == "seed"}),
        "environment": _listed(manifest.environment),
        "noise": _listed({name: f"{e.typical:.2g}" for name, e in manifest.noise.items() if "@" not in name}),
        "sketches": manifest.sketched and f"{len(sketched)} large results, of {elements:,} numbers in all",
        "size": f"{size / 1e6:,.1f} MB{linked}",
        "digest": manifest.digest,
    }
    if manifest.command is not None:
        rows = {"command": redact(manifest.command.text)} | rows
        rows |= {"model": None, "steps": str(manifest.steps)}
        rows["batch"] = f"{task.num_targets[0]:g} of the command's own training rows, which the golden holds"
    notes = [("note", warning) for warning in manifest.warnings]
    notes += [("unexercised", entry) for entry in manifest.unexercised]
    return [f"{label:<12} {text}" for label, text in (*rows.items(), *notes) if text]


def _shown_settings(optimizer: OptimizerSettings) -> dict[str, Any]:
    """The user's own optimizer has its own rate and decay."""
    kept = ("name", "clip", "schedule", "warmup") if optimizer.name == "custom" else vars(optimizer)
    return {name: getattr(optimizer, name) for name in kept}


def _listed(values: dict[str, Any]) -> str:
    return ", ".join(f"{name} {value}" for name, value in values.items())


def describe_tensors(manifest: Manifest) -> list[str]:
    width = max(map(len, manifest.tensors))
    lines = [
        f"{key:<{width}}  {entry.dtype} {entry.shape}"
        + (f"  sketched to {entry.stored_shape}" if entry.bands else "")
        + ("" if entry.norm is None else f"  norm {entry.norm:.6g}")
        for key, entry in manifest.tensors.items()
    ]
    for name, entry in manifest.parameters.items():
        lines += [f"{alias} is tied to {name}" for alias in entry.aliases]
        if entry.gradient != "recorded":
            lines.append(f"{name} {'is frozen' if entry.gradient == 'frozen' else 'gets no gradient'}")
    return lines
