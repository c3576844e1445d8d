"""Work out which of the golden's samples each rank gets, from the batches that the ranks took by themselves."""

import dataclasses
import itertools
import math
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np

from gradsnap.diagnosis.other_samples import numbers_in
from gradsnap.golden.keys import parse_key
from gradsnap.golden.manifest import Manifest
from gradsnap.golden.reader import Reader
from gradsnap.observe.calls import stored_fingerprints
from gradsnap.observe.plan import Dealt, Feed, Plan
from gradsnap.sources.command.feeding.batches import CannotFeed, Outline
from gradsnap.sources.command.feeding.counting import Counting, Turn
from gradsnap.sources.command.feeding.stream import Stream
from gradsnap.sources.command.messages import Step

Steps = dict[int, list[Step]]  # each rank's, by step
Replicas = dict[tuple[int, ...], list[Outline]]  # the batches of each set of ranks that take the same ones
Shares = dict[Turn, list[int]]  # the golden's samples for each batch
ORDERS = 3  # in which a script with no loader may deal a step's samples


def replicas_of(ranks: list[list[Outline]]) -> Replicas:
    """One rank may have fetched further ahead than another."""
    common = min((len(batches) for batches in ranks if batches), default=0)
    alike: dict[tuple[int, ...], list[int]] = {}
    for rank, batches in enumerate(ranks):
        if batches:
            alike.setdefault(tuple(d for batch in batches[:common] for d in batch.digests), []).append(rank)
    return {tuple(group): max((ranks[rank] for rank in group), key=len) for group in alike.values()}


def in_turn(replicas: Replicas) -> Iterator[Turn]:
    """Batch after batch, and within that, replica after replica."""
    for number in range(max(map(len, replicas.values()), default=0)):
        yield from ((ranks, number) for ranks, batches in replicas.items() if number < len(batches))


def training_batches(steps: Steps) -> list[list[list[Outline]]]:
    """For each loader that feeds training, each rank's batches. Such a loader is used in the most steps."""
    found = []
    for own in zip(*steps.values(), strict=True):
        passes = {number: loader for step in own for number, loader in step.taken.passes.items()}
        uses = Counter(loader for step in own for loader in set(step.taken.passes.values()))
        batches = [batch for step in own for batch in step.taken.loaded]
        loaders = sorted(loader for loader, count in uses.items() if count == max(uses.values()))
        found.append([[b for b in batches if passes.get(b.place[0]) == loader] for loader in loaders])
    loaders_ranks = map(list, itertools.zip_longest(*found, fillvalue=[]))
    return [ranks for ranks in loaders_ranks if any(ranks)]


def holds_what_fits(replicas: Replicas, stream: Stream) -> bool:
    """Whether a batch has as many samples as fit a number of tokens, packed or padded.

    Padded ones then differ in width, and their size falls too, or rises as they narrow: a warm-up's only rises, and an
    epoch's last batch does not count.
    """
    if stream.is_packed:
        return True
    shapes = []
    for group, number in in_turn(replicas):
        batch, *following = replicas[group][number : number + 2]
        if following and following[0].place[0] == batch.place[0]:
            shapes.append(next(iter(batch.forms.values())).shape)
    sizes, widths = [shape[0] for shape in shapes], [math.prod(shape[1:]) for shape in shapes]
    if len(set(sizes)) < 2 or len(set(widths)) < 2:
        return False
    return sizes != sorted(sizes) or widths == sorted(widths, reverse=True)


def unsharded(batch: Outline, stream: Stream) -> Outline | None:
    """Its first shard, if a collator has made a list of shards of what the reference's gives."""
    known = stream.forms[0]
    if batch.forms.keys() & known.keys() or f"0.{next(iter(known))}" not in batch.forms:
        return None

    def first(table: dict[str, Any]) -> dict[str, Any]:
        return {path.removeprefix("0."): value for path, value in table.items() if path.startswith("0.")}

    counts = {name: count for name, count in first(batch.counts).items() if name.endswith("longest")}
    forms = {path: form for path, form in first(batch.forms).items() if path in known}
    return batch._replace(forms=forms, numbers=first(batch.numbers), counts=counts)


def deal_at_loader(reader: Reader, steps: Steps, backwards: bool = False) -> Feed:
    """`backwards` turns each batch round, so that whatever stays behind no longer fits its sample."""
    feed, loaders = _empty_feed("loader", steps), training_batches(steps)
    if len(loaders) != len({parse_key(key).name.partition("/")[0] for key in reader.manifest.keys("loaded")}):
        raise CannotFeed("the two commands train from different numbers of loaders")
    for source, ranks in enumerate(loaders):
        stream, replicas = Stream(reader, "loader", source), replicas_of(ranks)
        if holds_what_fits(replicas, stream):
            shares = _even_shares(reader, stream, replicas, steps)
        else:
            shares = _shares(replicas)
        dealt = {
            at: share[::-1] if backwards else share
            for at, share in shares.items()
            if share[-1] < stream.starts[-1]
        }
        is_sharded = unsharded(next(iter(replicas.values()))[0], stream) is not None
        replicas = {
            group: [unsharded(b, stream) or b for b in batches] for group, batches in replicas.items()
        }
        counting = Counting([_by_turn(replicas, stream)], over_steps=False)
        feed.left_behind += counting.unknown
        numbers = counting.numbers((at, stream.batch_of(samples)) for at, samples in dealt.items())
        for (group, number), samples in dealt.items():
            for rank in (rank for rank in group if number < len(ranks[rank])):
                batch = Dealt(source, samples, numbers[group, number], is_sharded)
                feed.batches[rank][ranks[rank][number].place] = batch
        if not source:
            _note_samples_of_stream(feed, reader, dealt, steps)
    return feed


def deal_at_model(reader: Reader, steps: Steps, backwards: bool = False) -> Feed:
    feed, streams = _empty_feed("model", steps), [Stream(reader, "model", step) for step in steps]
    replicas = [replicas_of([rank.taken.called for rank in ranks]) for ranks in steps.values()]
    dealt = []
    for own, stream in zip(replicas, streams, strict=True):
        shares, total = _shares(own), stream.starts[-1]
        if (taken := sum(map(len, shares.values()))) != total:
            raise CannotFeed(
                f"the golden has {total} samples for a step, and the command's model takes {taken}"
            )
        dealt.append({at: [total - 1 - n if backwards else n for n in share] for at, share in shares.items()})
    counting = Counting(list(map(_by_turn, replicas, streams)), over_steps=True)
    feed.left_behind += counting.unknown
    for step, stream, shares in zip(steps, streams, dealt, strict=True):
        numbers = counting.numbers((at, stream.batch_of(samples)) for at, samples in shares.items())
        for (group, number), samples in shares.items():
            for rank in group:
                feed.batches[rank][step, number] = Dealt(step, samples, numbers[group, number])
                feed.samples[rank].setdefault(step, []).extend(samples)
    return feed


def deal_draws(reader: Reader, steps: Steps, order: int | None = None) -> Feed:
    """For the samples that each rank was seen to have. Where noise hides them, for those of an `order`."""
    feed = _empty_feed("draws", steps)
    feed.order = order
    for step, ranks in steps.items():
        golden, replicas = (
            stored_fingerprints(reader, step),
            replicas_of([rank.taken.called for rank in ranks]),
        )
        for at, group in enumerate(replicas):
            if order is None:
                samples = numbers_in(golden, ranks[group[0]].record.fingerprints)
            elif order == 0:
                samples = [n for (own, _), share in _shares(replicas).items() if own == group for n in share]
            elif order == 1:
                samples = list(range(at, len(golden), len(replicas)))
            else:
                samples = np.array_split(range(len(golden)), len(replicas))[at].tolist()
            # A later pipeline stage is given no samples, and with one replica it has the first's.
            for rank in group if len(replicas) > 1 else range(len(ranks)):
                feed.samples[rank][step] = [sample for sample in samples if sample < len(golden)]
    return feed


def with_feed(plan: Plan, feed: Feed, manifest: Manifest) -> Plan:
    return dataclasses.replace(plan, feed=feed, draws=bool(manifest.keys("draw")))


def _empty_feed(at: str, steps: Steps) -> Feed:
    ranks = next(iter(steps.values()))
    return Feed(at, [{} for _ in ranks], [{} for _ in ranks])


def _by_turn(replicas: Replicas, stream: Stream) -> dict[Turn, Outline]:
    batches = {(group, number): replicas[group][number] for group, number in in_turn(replicas)}
    known = set.intersection(*map(set, stream.forms))
    if extra := [path for batch in batches.values() for path in batch.forms if path not in known]:
        raise CannotFeed(f"the command's batches have '{extra[0]}', and the reference's have not")
    return batches


def _shares(replicas: Replicas) -> Shares:
    numbers = itertools.count()
    return {
        (group, number): list(itertools.islice(numbers, len(replicas[group][number].digests)))
        for group, number in in_turn(replicas)
    }


def _even_shares(reader: Reader, stream: Stream, replicas: Replicas, steps: Steps) -> Shares:
    """Share out each step's samples evenly, however many the command's own batches held."""
    places, done, shares = in_turn(replicas), 0, Shares()
    for step, ranks in steps.items():
        recorded = len(Stream(reader, "model", step).forms)
        wanted = max(len(rank.taken.called) for rank in ranks) * len(replicas)
        starts, done = stream.starts[done : done + recorded + 1], done + recorded
        if len(starts) <= recorded or not 0 < wanted <= starts[-1] - starts[0]:
            raise CannotFeed("the golden has fewer samples for a step than the command has batches")
        cuts = starts[1:-1] if wanted == recorded else np.linspace(starts[0], starts[-1], wanted + 1)[1:-1]
        for first, stop in itertools.pairwise([starts[0], *map(int, cuts), starts[-1]]):
            shares |= {at: list(range(first, stop)) for at in itertools.islice(places, 1)}
    return shares


def _note_samples_of_stream(feed: Feed, reader: Reader, dealt: Shares, steps: Steps) -> None:
    starts = list(itertools.accumulate(map(int, reader.manifest.task.num_targets), initial=0))
    groups = {group for group, _ in dealt}
    for (group, _), samples in dealt.items():
        for step in steps:
            own = [
                sample - starts[step - 1] for sample in samples if starts[step - 1] <= sample < starts[step]
            ]
            for rank in group if len(groups) > 1 else range(len(feed.samples)):
                feed.samples[rank].setdefault(step, []).extend(own)
