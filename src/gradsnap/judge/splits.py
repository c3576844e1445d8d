"""Whether a run split its samples in a way that the golden is good for. If not, a difference proves nothing.

Results still decide: a run that matches under another split, as with synchronised batch norm, passes.
"""

import shlex

from gradsnap.golden.manifest import Manifest
from gradsnap.golden.reader import Reader
from gradsnap.golden.task_kinds import TASKS
from gradsnap.observe.calls import stored_calls
from gradsnap.observe.contents import StepContents
from gradsnap.observe.records import IN_THE_LOSS, StepRecord
from gradsnap.observe.samples import KnownSamples

RANDOM = "The command draws random numbers that gradsnap cannot replay, such as numpy's or a permutation."
_PADDING = (
    "This model's results depend on its padding, and this run pads its rows otherwise than the golden.\n"
    "Keep the width that batch() gives, in the padded layout."
)
_FILLER = (
    "This model's loss counts every token that no mask hides, and this run adds filler to its packs.\n"
    "Drop --pack-multiple, or use the padded layout."
)
Split = set[tuple[int, ...]]  # the samples of each micro-batch


def own_sums_objection(steps: list[list[StepRecord]]) -> str | None:
    """In the first step, such passes are taken for a dry run."""
    if len(steps) < 2 or not all(any(rank.zeroed_unused for rank in ranks) for ranks in steps[1:]):
        return None
    return (
        "The command has no torch optimizer, and accumulates its gradients in tensors of its own, which gradsnap "
        "cannot read. Let them accumulate in .grad, or turn accumulation off."
    )


def split_objection(reader: Reader, golden: str, step: int, ranks: list[StepRecord]) -> str | None:
    """Why this step's micro-batches cannot give the golden's results, if they cannot."""
    entry, seen = reader.manifest.task, {batch for rank in ranks for batch in rank.micro_batches}
    if not (entry.rows_interact or entry.sees_padding) or not seen:
        return None
    recorded = _recorded_split(reader, step)
    everything = {sample for samples in recorded for sample in samples}
    own = {batch.samples for batch in seen if batch.samples}
    filler = _FILLER if any(batch.has_filler for batch in seen) else None
    recognised = {sample for samples in own for sample in samples} == everything
    all_known = all(batch.samples for batch in seen)
    if not all_known and (parts := _other_number_of_parts(reader, step, ranks)):
        count, differs, recognised = parts, True, False
    elif recognised:
        count, differs = len(own), own != recorded
    elif all_known:
        return filler  # samples were lost, which no split explains
    elif packs := {batch.pack for batch in seen} - {None}:
        count, differs = len(packs), len(packs) != len(recorded)
    else:
        sizes = {batch.size for batch in seen}
        count = -(-len(everything) // max(sizes))
        differs = count != entry.split and not sizes <= set(map(len, recorded))
    other_width = entry.sees_padding and any(batch.other_width for batch in seen)
    trimmed = other_width and any(batch.trimmed for batch in seen) and count > 1 == entry.split
    if not (entry.rows_interact and differs) and not trimmed:
        return _PADDING if other_width else filler
    cause = (
        "how its rows are split" if entry.rows_interact else "its padding, and so on how its rows are split"
    )
    if reader.manifest.command and reader.manifest.command.interacting_module:
        cause += f", since they interact in {reader.manifest.command.interacting_module}"
    other = " of other rows" if count == entry.split else ""
    as_dealt = not recognised or own == _dealt(len(everything), count)
    return (
        f"This model's loss depends on {cause}. The golden is good for {_parts(entry.split)}, and this run has "
        f"{_parts(count)}{other}.\n{_remedy(reader.manifest, golden, count, as_dealt)}"
    )


def _other_number_of_parts(reader: Reader, step: int, ranks: list[StepRecord]) -> int | None:
    """Of a command that has a batch of the golden's size, whether or not its rows are samples.

    Only with batch norm or a contrastive loss. Any other rows that interact may be the steps of time.
    """
    recorded, buffers = reader.manifest.command, reader.manifest.buffers
    has_batch_norm = any(name.endswith("running_mean") for name in buffers)
    if recorded is None or not (has_batch_norm or recorded.interacting_module == IN_THE_LOSS):
        return None
    contents = StepContents(reader, step, ranks)
    return contents.calls if contents.are_as_large and contents.calls != contents.golden_calls else None


def _recorded_split(reader: Reader, step: int) -> Split:
    manifest = reader.manifest
    if manifest.command is not None:
        return {samples for samples in KnownSamples(stored_calls(reader, step)).micro_batches if samples}
    return _dealt(manifest.tensors[manifest.keys("batch", step=step)[0]].rows, manifest.task.split)


def _dealt(total: int, count: int) -> Split:
    return {tuple(range(part, total, count)) for part in range(min(count, total))}


def _remedy(manifest: Manifest, golden: str, count: int, as_dealt: bool) -> str:
    name = golden.rstrip("/").rpartition("/")[2] if "://" in golden else golden.rstrip("/")
    out = ["--out", f"{name}-split{count}"]
    if manifest.command is not None:
        record = shlex.join(["snap", "record", *out])
        return f"Record one from a reference with this run's micro-batches: {record} -- COMMAND"
    record = shlex.join(["snap", "record", "--from", golden, "--split", str(count), *out])
    remedy = f"Record one for this run: {record}"
    if TASKS[manifest.task.kind].from_case:
        remedy += " --case FILE.py:NAME"
    if as_dealt:
        return remedy
    advice = f"Deal the rows as batch() does, with rows[part::{count}] in each part."
    return advice if count == manifest.task.split else f"{advice} {remedy}"


def _parts(count: int) -> str:
    return "1 part" if count == 1 else f"{count} parts"


def randomness_objection(reader: Reader, device: str | None, ranks: list[StepRecord]) -> str | None:
    """Why a model that draws random numbers cannot give the golden's first gradients here, if it cannot."""
    manifest = reader.manifest
    if not (manifest.command and manifest.command.random):
        return None
    own = (len(ranks), device, sum(len(rank.micro_batches) for rank in ranks))
    if own == (manifest.reference["nproc"], manifest.reference["device"], len(stored_calls(reader, 1))):
        return None
    return (
        f"{RANDOM} This run has other ranks, micro-batches or devices than the reference, so it draws others, and "
        "its results differ.\nTurn that randomness off in both commands, and record again."
    )
