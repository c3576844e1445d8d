"""Judge a script's own random draws, which the golden's have replaced."""

import itertools

from gradsnap.golden.keys import key_of, parse_key
from gradsnap.golden.manifest import Manifest
from gradsnap.judge.results import Check, TensorResult
from gradsnap.observe.records import DrawsRecord, StepRecord

_NO_ACCIDENT = 40  # bits


def judge_draws(manifest: Manifest, records: dict[int, list[StepRecord]]) -> list[TensorResult]:
    """A failure, named after its cause, if different samples get the same draws."""
    steps = [[rank.draws or DrawsRecord() for rank in ranks] for ranks in records.values()]
    found = _equal_draws(steps) or _repeated_draws(manifest, steps)
    return [TensorResult(key_of("setting", "draws"), "fail", [Check("draws", 1, 0, found)])] if found else []


def _equal_draws(steps: list[list[DrawsRecord]]) -> str | None:
    ranks = list(zip(*steps, strict=True))
    for (first, one), (second, other) in itertools.combinations(enumerate(ranks), 2):
        if one[0].samples == other[0].samples:
            continue
        for signature in one[0].own:
            mine, theirs = (
                [d for step in side for d in step.own.get(signature, [])] for side in (one, other)
            )
            are_equal = [draw.digest for draw in mine] == [draw.digest for draw in theirs]
            if are_equal and sum(draw.bits for draw in mine) >= _NO_ACCIDENT:
                return (
                    f"ranks {first} and {second} have different samples, and their draws are equal: "
                    f"{_described(signature)}. Add the data-parallel rank to the seed"
                )
    return None


def _repeated_draws(manifest: Manifest, steps: list[list[DrawsRecord]]) -> str | None:
    """On one rank. A draw that is made again for the same samples is a recomputation."""
    for rank in zip(*steps, strict=True):
        for signature in rank[0].own:
            drawn = {(step, draw) for step, own in enumerate(rank) for draw in own.own.get(signature, [])}
            digests = [draw.digest for _, draw in drawn if draw.bits >= _NO_ACCIDENT]
            if len(set(digests)) < len(digests) and not _is_fixed(manifest, signature):
                return (
                    f"different samples get the same draws, time after time: {_described(signature)}. Do not seed or "
                    "restore the generator inside the loop"
                )
    return None


def _is_fixed(manifest: Manifest, signature: str) -> bool:
    """Whether the reference too draws the same in each step."""
    keys = [key for key in manifest.keys("draw") if parse_key(key).name == f"0/{signature}"]
    return len(keys) > 1 and len({tuple(manifest.tensors[key].checksums) for key in keys}) == 1


def other_parameters(manifest: Manifest, step: int, records: list[StepRecord]) -> str | None:
    """A draw that is one of the golden's but for its rate or bounds. It is not replaced, so results show it."""
    ranks = [rank.draws for rank in records if rank.draws]
    golden = {s.rpartition("/")[0]: s for s in _undealt(manifest, step, ranks)}
    for signature in sorted(signature for rank in ranks for signature in rank.unmatched):
        if golden.get(signature.rpartition("/")[0], signature) != signature:
            theirs = golden[signature.rpartition("/")[0]].rpartition("/")[2] or "the default parameters"
            return f"it draws {_described(signature)}, and the reference with {theirs}"
    return None


def undealt_draws(manifest: Manifest, step: int, ranks: list[StepRecord]) -> list[str]:
    """The golden's that no rank took, where some rank kept draws of its own from such a distribution."""
    draws = [rank.draws for rank in ranks if rank.draws]
    kept = {_distribution(signature) for rank in draws for signature in rank.unmatched}
    return [_described(s) for s in _undealt(manifest, step, draws) if _distribution(s) in kept]


def _undealt(manifest: Manifest, step: int, ranks: list[DrawsRecord]) -> list[str]:
    keys = (key for key in manifest.keys("draw", step=step) if not any(key in rank.dealt for rank in ranks))
    # Before the model's call, a draw with no row for each sample makes the data themselves.
    in_model, total = (
        manifest.command and manifest.command.draws_in_model,
        manifest.task.num_targets[step - 1] or 1,
    )
    return [
        parse_key(key).name.partition("/")[2]
        for key in keys
        if in_model or not manifest.tensors[key].rows % total
    ]


def _distribution(signature: str) -> str:
    return signature.split("/")[-2].partition("[")[0]


def _described(signature: str) -> str:
    module, _, parameters = signature.rsplit("/", 2)
    return (
        f"{_distribution(signature)} values{module and ' in '}{module}{parameters and ' with '}{parameters}"
    )
