"""Judge the batches that a command took by itself. Feeding would hide what is wrong with them."""

import math
import statistics

from gradsnap.diagnosis.cause import Cause
from gradsnap.golden.reader import Reader
from gradsnap.observe.calls import stored_fingerprints
from gradsnap.observe.contents import MOST_SIZE_RATIO
from gradsnap.sources.command.feeding.batches import CannotFeed, Form, image_digests
from gradsnap.sources.command.feeding.dealing import Replicas, in_turn, unsharded
from gradsnap.sources.command.feeding.stream import Stream

_FEWEST_TO_COUNT = 16
_LEAST_DISTINCT = 0.6  # of the share of the golden's samples that are distinct


def fault_in(replicas: Replicas, stream: Stream) -> Cause | None:
    """Another dtype or shape than the reference's samples have, or samples that come again."""
    own = [replicas[group][number] for group, number in in_turn(replicas)]
    if not own or not stream.forms or unsharded(own[0], stream):
        return None
    for path in (path for path in own[0].forms if path in stream.forms[0]):
        mine, theirs = (
            [f[path] for f in side if path in f] for side in ([b.forms for b in own], stream.forms)
        )
        if mine[0].kind != theirs[0].kind:
            return Cause(
                "other_rows",
                f"its samples have '{path}' in {mine[0].kind}, and the golden's in {theirs[0].kind}",
            )
        shapes = _sample_shape(mine), _sample_shape(theirs)
        if not stream.is_packed and None not in shapes and shapes[0] != shapes[1]:
            _require_whole(path, math.prod(shapes[0] or ()), math.prod(shapes[1] or ()), len(replicas))
            return Cause(
                "other_rows",
                f"its samples have '{path}' in the shape {shapes[0]}, and the golden's in {shapes[1]}",
            )
    digests = [digest for batch in own for digest in batch.digests]
    count = min(len(digests), len(stream.digests))
    distinct, expected = len(set(digests[:count])), len(set(stream.digests[:count]))
    if count >= _FEWEST_TO_COUNT and distinct <= _LEAST_DISTINCT * expected:
        text = f"samples come again: of the first {count}, only {distinct} differ, and of the golden's, {expected}"
        return Cause("shared_rows", f"{text}. Give each rank and each loader's worker its own share")
    return _other_shuffles(replicas)


def _other_shuffles(replicas: Replicas) -> Cause | None:
    """A few steps of a large data set would show no sample twice, so the samplers themselves are compared."""
    shuffles = [batches[0].shuffle for batches in replicas.values()]
    alike = [shuffle for shuffle in shuffles if shuffle and shuffle.replicas == len(replicas)]
    if len(alike) < len(replicas) or len({shuffle.samples for shuffle in alike}) > 1:
        return None  # they do not share out one data set
    if len({shuffle.seed for shuffle in alike}) == 1:
        return None
    return Cause(
        "shared_rows",
        "the ranks' DistributedSamplers shuffle differently, so an epoch has some samples twice and others never. "
        "Give them all the same seed and epoch",
    )


def _sample_shape(forms: list[Form]) -> list[int] | None:
    """None where it varies, as with padding to each batch's longest, or where too few batches show that."""
    shapes = {form.shape[1:] for form in forms}
    return list(shapes.pop()) if len(shapes) == 1 and len(forms) > 2 else None


def _require_whole(path: str, own: int, golden: int, replicas: int) -> None:
    if own and golden > own and not golden % own and not replicas % (golden // own):
        raise CannotFeed(
            f"each rank takes only a part of each sample's '{path}', as under context parallelism"
        )


def has_the_same_samples(replicas: Replicas, stream: Stream) -> bool:
    """But for those that either side fetched ahead."""
    own = {digest for batches in replicas.values() for batch in batches for digest in batch.digests}
    golden = set(stream.digests)
    return own <= golden or golden <= own


def has_other_images(replicas: Replicas, stream: Stream) -> bool:
    own = {digest for batches in replicas.values() for batch in batches for digest in batch.images}
    golden = {digest for number in range(len(stream.forms)) for digest in image_digests(stream.batch(number))}
    return not (own <= golden or golden <= own)


def hides_its_samples(reader: Reader, stream: Stream) -> bool:
    """Whether the model's first input is much the same for different samples, as when all have one prompt."""
    steps = range(1, min(2, reader.manifest.steps) + 1)
    given = [row for step in steps for row in stored_fingerprints(reader, step)]
    return 0 < 2 * len(set(given)) <= len(set(stream.digests[: len(given)]))


def fault_in_tokens(own_tokens: list[int], golden_tokens: list[int]) -> Cause | None:
    """Each has an item for each step. Where batches hold what fits, only that can be held to the golden's."""
    own, golden = statistics.mean(own_tokens), statistics.mean(golden_tokens)
    if max(own, golden) <= MOST_SIZE_RATIO * min(own, golden):
        return None
    text = f"another global batch size: a step has {own:.0f} tokens on average, and the golden's has {golden:.0f}"
    return Cause("batch_size", f"{text}. Keep tokens × ranks × accumulation the same")
