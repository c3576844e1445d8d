"""Say how the rows that a command trained on differ from the golden's."""

import math
import statistics
from collections import Counter

from gradsnap.diagnosis.cause import Cause
from gradsnap.golden.reader import Reader
from gradsnap.observe.calls import stored_calls, stored_fingerprints
from gradsnap.observe.contents import MOST_SIZE_RATIO, StepContents
from gradsnap.observe.records import Fingerprint, StepRecord


def _same(one: Fingerprint, other: Fingerprint) -> bool:
    if isinstance(one[0], float):  # it may have been cast, or computed
        return len(one) == len(other) and math.dist(one, other) <= 0.02 * math.hypot(*one)
    # One may keep a padding token that the other lacks, and a loop may cut a token from its longest row.
    shorter, longer = sorted((one, other), key=len)
    return len(longer) - len(shorter) <= 2 and longer[: len(shorter)] == shorter


def _without(rows: list[Fingerprint], others: list[Fingerprint]) -> list[Fingerprint]:
    """`rows`, less one for each of `others`."""
    left = list((Counter(rows) - Counter(others)).elements())
    for row in (Counter(others) - Counter(rows)).elements():
        if (found := next((index for index, kept in enumerate(left) if _same(row, kept)), None)) is not None:
            del left[found]
    return left


def numbers_in(golden: list[Fingerprint], own: list[Fingerprint]) -> list[int]:
    """The golden's number for each of `own` that it has. Each is given once."""
    free, found = dict(enumerate(golden)), []
    for row in own:
        alike = [n for n, other in free.items() if other == row] or [n for n in free if _same(row, free[n])]
        if alike:
            found.append(alike[0])
            del free[alike[0]]
    return found


def _distinct(ranks: list[list[Fingerprint]]) -> list[Fingerprint]:
    """Tensor-parallel ranks rightly have the same rows."""
    return [row for rows in dict.fromkeys(tuple(sorted(rows)) for rows in ranks) for row in rows]


def are_the_same(golden: list[Fingerprint], ranks: list[list[Fingerprint]]) -> bool:
    every, distinct = [row for rows in ranks for row in rows], _distinct(ranks)
    # A pipeline runs its first micro-batch once more, to learn the shapes.
    counts = (len(every), len(distinct), len(set(distinct)))
    return bool(golden) and len(golden) in counts and not _without(golden, every)


def has_the_same_argument(reader: Reader, step: int, ranks: list[StepRecord]) -> bool:
    """Under a wrapper, as in Lightning's DDP, the first module to be called may be given something else."""
    return ranks[0].argument in {next(iter(call)) for call in stored_calls(reader, step)}


def explain_step(
    reader: Reader, step: int, ranks: list[StepRecord], later: list[Fingerprint]
) -> Cause | None:
    """As `explain_samples`, but where rows are no samples, another number of them is no other batch size."""
    golden, own = stored_fingerprints(reader, step), [rank.fingerprints for rank in ranks]
    cause = explain_samples(golden, own, later, has_the_same_argument(reader, step, ranks))
    if cause is None or cause.cause != "batch_size" or not StepContents(reader, step, ranks).are_as_large:
        return cause
    rows, golden_rows = len(_distinct(own)), len(golden)
    are_many = max(rows, golden_rows) > MOST_SIZE_RATIO * min(rows, golden_rows)
    if are_many and isinstance(golden[0][0], float):  # tokens may be as many only with their padding
        return None
    # A step has a fixed number of samples, but for an epoch's last.
    usual = Counter(reader.manifest.task.num_targets).most_common(1)[0][1]
    return None if 2 * usual < len(reader.manifest.task.num_targets) else cause


def explain_samples(
    golden: list[Fingerprint],
    ranks: list[list[Fingerprint]],
    later: list[Fingerprint],
    same_argument: bool = True,
    same_layout: bool = False,
) -> Cause | None:
    """None if they are the same, or cannot be compared. `later` holds the candidate's rows of the steps after."""
    every = [row for rows in ranks for row in rows]
    if not golden or not every or type(golden[0][0]) is not type(every[0][0]):
        return None
    if are_the_same(golden, ranks):
        return None
    distinct, missing = _distinct(ranks), _without(golden, every)
    lengths = [statistics.mean(map(len, rows)) for rows in (golden, every)]
    may_be_cut = not same_layout and max(lengths) > 1.5 * min(lengths)
    if len(missing) == len(golden) and (not same_argument or may_be_cut):
        return None  # other things altogether, or cut or joined in some way, as context parallelism cuts them
    tokens = [sum(map(len, rows)) for rows in (golden, distinct)]
    if (
        isinstance(golden[0][0], int)
        and len(distinct) > len(golden)
        and abs(tokens[1] - tokens[0]) <= len(golden)
    ):
        return None  # the same tokens in more pieces
    if len(every) == len(golden) > len(distinct):
        text = (
            f"ranks had the same rows: {len(ranks)} ranks trained on only {len(distinct)} different rows, "
            f"where the golden has {len(golden)}. Give each rank its own share, as DistributedSampler does"
        )
        return Cause("shared_rows", text)
    if len(golden) in (len(every), len(distinct)):
        text = (
            f"the command trained on other rows: {len(missing)} of the golden's {len(golden)} are not among "
            "its own. Give both commands one seed and one data set"
        )
        return Cause("other_rows", text)
    if (
        len(distinct) < len(golden)
        and not _without(distinct, golden)
        and later
        and _without(missing, later) == missing
    ):
        return Cause(
            "lost_rows",
            f"rows were lost: {len(missing)} of the golden's {len(golden)} never reached the model",
        )
    lost = ", or rows were lost" if len(distinct) < len(golden) and not later else ""
    text = f"another global batch size{lost}: the step has {len(distinct)} rows, and the golden's has {len(golden)}"
    return Cause("batch_size", f"{text}. Keep rows × ranks × accumulation the same")
