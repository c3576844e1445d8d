"""What a golden holds, in a few lines. Imports no torch."""

from gradsnap.golden.manifest import Manifest


def printable(text: str) -> str:
    """A golden's names are data, and must not steer the terminal."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def describe_golden(manifest: Manifest) -> list[str]:
    task, reference, tensors = manifest.task, manifest.reference, manifest.tensors
    states = [entry.gradient for entry in manifest.parameters.values()]
    tied = sum(len(entry.aliases) for entry in manifest.parameters.values())
    extras = {"get no gradient": states.count("none"), "frozen": states.count("frozen"), "tied": tied}
    batch = ", ".join(
        f"{key.removeprefix('batch/')} {tensors[key].shape}" for key in manifest.keys("batch", step=1)[:1]
    )
    linked = any(entry.linked for entry in manifest.files.values())
    stored = sum(entry.size for entry in manifest.files.values() if not entry.linked)
    rows = [
        (
            "model",
            (task.model or "a case") + (f"@{task.revision}" if task.revision else "") + f" ({task.kind})",
        ),
        (
            "parameters",
            f"{manifest.parameter_count():,} in {len(states)} tensors: {states.count('recorded')} gradients"
            + "".join(f", {count} {label}" for label, count in extras.items() if count),
        ),
        ("batch", f"{batch}, {task.num_targets[0]:g} targets"),
        ("loss", ", ".join(f"{loss:.7g}" for loss in manifest.losses)),
        (
            "steps",
            manifest.optimizer
            and f"{manifest.steps}; " + ", ".join(f"{k} {v}" for k, v in vars(manifest.optimizer).items()),
        ),
        (
            "reference",
            ", ".join(f"{name} {value}" for name, value in reference.items() if value or name == "seed"),
        ),
        ("environment", ", ".join(f"{name} {value}" for name, value in manifest.environment.items())),
        (
            "noise",
            ", ".join(
                f"{name} {entry.typical:.2g}" for name, entry in manifest.noise.items() if "@" not in name
            ),
        ),
        ("size", f"{stored / 1e6:,.1f} MB" + (", with the weights linked" if linked else "")),
        ("digest", manifest.digest),
        *(("note", warning) for warning in manifest.warnings),
    ]
    return [f"{label:<12} {text}" for label, text in rows if text]


def describe_tensors(manifest: Manifest) -> list[str]:
    width = max(map(len, manifest.tensors))
    lines = [
        f"{key:<{width}}  {entry.dtype} {entry.shape}"
        + ("" if entry.norm is None else f"  norm {entry.norm:.6g}")
        for key, entry in manifest.tensors.items()
    ]
    for name, entry in manifest.parameters.items():
        lines += [f"{alias} is tied to {name}" for alias in entry.aliases]
        if entry.gradient != "recorded":
            lines.append(f"{name} {'is frozen' if entry.gradient == 'frozen' else 'gets no gradient'}")
    return lines
