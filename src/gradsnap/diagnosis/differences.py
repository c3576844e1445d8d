"""Lines on what a command was seen to do otherwise than its reference. They explain, and decide nothing."""

from collections.abc import Iterator

from gradsnap.golden.manifest import CommandEntry
from gradsnap.golden.summary import plural
from gradsnap.judge.judge import Judgement
from gradsnap.judge.settings import describe_settings
from gradsnap.observe.records import Setup, StepRecord, even_tokens, rates_of

_MOST_LINES = 12
_MOST_CASTS = 2  # more are the whole model's, which the line on its dtype says


def differences(judgement: Judgement, step: int | None, dtype: str | None) -> list[str]:
    """`step` is the first that failed, and `dtype` is what the run computed in."""
    manifest, records = judgement.comparison.reader.manifest, judgement.records
    if manifest.command is None or not any(records.values()):
        return []
    first = records[min(records)]
    lines = list(_in_setup(manifest.command.setup, join_setups(first), len(first)))
    if len(casts := [line for line in lines if ".dtype " in line]) > _MOST_CASTS:
        lines = [line for line in lines if line not in casts]
    if len(lines) > _MOST_LINES:
        lines[_MOST_LINES:] = [f"and {len(lines) - _MOST_LINES} more settings"]
    if dtype not in (None, manifest.reference["dtype"]):
        lines.append(f"dtype {manifest.reference['dtype']} -> {dtype}")
    if step in records:
        lines += _in_step(manifest.command, records[step], step)
    if manifest.command.settings and max(records) == manifest.steps:
        own = describe_settings(list(records.values()))
        for name, values in manifest.command.settings.optimizer.items():
            if name in own.optimizer and _numbers(own.optimizer[name]) != _numbers(values):
                lines.append(f"optimizer.{name} {_numbers(values)} -> {_numbers(own.optimizer[name])}")
        limits = manifest.command.settings.clipping, own.clipping
        if None not in limits and limits[0] != limits[1]:
            lines.append(f"clipping {_numbers(limits[0] or [])} -> {_numbers(limits[1] or [])}")
    return lines


def join_setups(ranks: list[StepRecord]) -> Setup:
    joined: Setup = {}
    for rank in ranks:
        for setting, values in rank.setup.items():
            for value, modules in values.items():
                known = joined.setdefault(setting, {})
                known[value] = list(dict.fromkeys([*known.get(value, []), *modules]))
    return joined


def _in_setup(golden: Setup, own: Setup, ranks: int) -> Iterator[str]:
    """A setting that only one run has belongs to other code, and is left out."""
    for setting in sorted(
        golden.keys() & own.keys(), key=lambda name: (not name.startswith("config."), name)
    ):
        before, now = (
            {m: value for value, modules in s[setting].items() for m in modules} for s in (golden, own)
        )
        changes: dict[tuple[str, str], list[str]] = {}
        for module in (module for module in before if now.get(module, before[module]) != before[module]):
            if not _is_a_share(before[module], now[module], ranks):
                changes.setdefault((before[module], now[module]), []).append(module)
        for (old, new), (module, *others) in changes.items():
            more = f", and in {plural(len(others), 'more module')}" if others else ""
            yield f"{module}.{setting} {old} -> {new}{more}".removeprefix(".")


def _is_a_share(whole: str, part: str, ranks: int) -> bool:
    """As a rank's count of heads or of layers is."""
    shares = (share for share in range(2, ranks + 1) if ranks % share == 0)
    return whole.isdigit() and part.isdigit() and any(int(part) * share == int(whole) for share in shares)


def _in_step(golden: CommandEntry, ranks: list[StepRecord], step: int) -> Iterator[str]:
    rates = _numbers(golden.learning_rates[step - 1]), _numbers(rates_of(ranks))
    if "none" not in rates and rates[0] != rates[1]:
        yield f"learning rate in step {step} {rates[0]} -> {rates[1]}"
    own = [count for rank in ranks for count in rank.targets]
    if not own or step > len(golden.targets) or not (targets := golden.targets[step - 1]):
        return
    # Another split of the same targets is only the layout, unless it has changed their weights.
    if sum(own) % (sum(targets) or 1) or even_tokens(ranks) != golden.even_tokens[step - 1]:
        yield f"targets in each micro-batch of step {step} {_counts(targets)} -> {_counts(own)}"


def _numbers(values: list[float] | dict[str, list[str]]) -> str:
    return " and ".join(dict.fromkeys(f"{value:.6g}" for value in sorted(map(float, values)))) or "none"


def _counts(counts: list[int]) -> str:
    return " + ".join(map(str, counts[:8])) + (" + ..." if counts[8:] else "")
