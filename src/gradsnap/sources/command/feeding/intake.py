"""What one rank takes in: its loaders' batches and its model's arguments. Each is outlined, and then may be fed."""

import contextlib
import copy
import functools
import itertools
import pickle
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils.data import DistributedSampler

from gradsnap.errors import CouldNotRun
from gradsnap.golden.reader import Reader
from gradsnap.observe.calls import Call
from gradsnap.observe.plan import Dealt, Plan
from gradsnap.sources.command.channel import MANIFEST, place, wait_for
from gradsnap.sources.command.feeding.batches import (
    Leaves,
    Outline,
    Shuffle,
    image_digests,
    leaves_of,
    outline_of,
    with_leaves,
)
from gradsnap.sources.command.feeding.stream import Stream
from gradsnap.sources.command.patching import after_import, wrap
from gradsnap.sources.command.seeds import python_generators

# A pass that gives this much with no training in between is for something else, such as the data's statistics.
_MOST_IDLE_BATCHES, _MOST_IDLE_BYTES = 4096, 2**31


@dataclass
class Taken:
    """In one step."""

    loaded: list[Outline] = field(default_factory=list)
    called: list[Outline] = field(default_factory=list)
    # Those that fed training, with their loaders' numbers.
    passes: dict[int, int] = field(default_factory=dict)
    epoch_ended: bool = False
    batches: dict[tuple[int, int], Leaves] = field(default_factory=dict)  # a reference's, by their places


@dataclass
class _Pass:
    """One iterator over a loader."""

    number: int
    loader: int
    collate: Any
    shuffle: Shuffle | None
    given: int = 0
    has_fed_training: bool = False
    idle_batches: int = 0
    idle_bytes: int = 0


class Intake:
    def __init__(
        self, plan: Plan, folder: Path, refusing: Callable[[], AbstractContextManager[None]]
    ) -> None:
        """`refusing` hands our own errors to the supervisor."""
        self._plan, self._folder, self._refusing = plan, folder, refusing
        self._passes: weakref.WeakKeyDictionary[Any, _Pass] = weakref.WeakKeyDictionary()
        self._numbers, self._loaders = itertools.count(), dict[int, int]()
        # By loader: its latest pass, if that has given since training last ran.
        self._waiting: dict[int, _Pass] = {}
        self._fetching = threading.local()
        self._stream = functools.lru_cache(8)(lambda at, source: Stream(self.reader, at, source))
        self._generators: int | None = None  # as a reference's last batch left them
        self._permuted = False  # since the last batch
        self.taken = Taken()

    @functools.cached_property
    def reader(self) -> Reader:
        assert self._plan.golden is not None
        return Reader(Path(self._plan.golden), pickle.loads(wait_for(self._folder, MANIFEST).read_bytes()))

    def install(self) -> None:
        """torchdata's StatefulDataLoader builds on torch's iterator, and its nodes do not."""
        after_import(
            "torch.utils.data.dataloader", lambda m: wrap(m._BaseDataLoaderIter, "__next__", self._fetch)
        )
        after_import("torchdata.nodes.loader", lambda m: wrap(m.LoaderIterator, "__next__", self._fetch))

    def is_loading(self) -> bool:
        return getattr(self._fetching, "now", False) or torch.utils.data.get_worker_info() is not None

    @contextlib.contextmanager
    def _ours(self) -> Iterator[None]:
        """On any thread."""
        with self._refusing(), torch._C.DisableTorchFunction(), _disable_current_modes():
            yield

    def _fetch(self, fetch: Callable[[Any], Any], iterator: Any) -> Any:
        if self.is_loading():  # one loader may be another's data set
            return fetch(iterator)
        if (current := self._passes.get(iterator)) is None:
            data = getattr(iterator, "_dataset", getattr(iterator, "loader", None))
            loader = self._loaders.setdefault(id(data), len(self._loaders))
            collate = getattr(iterator, "_collate_fn", None)
            current = _Pass(next(self._numbers), loader, collate, _shuffle_of(iterator))
            self._passes[iterator] = current
        self._fetching.now = True
        try:
            batch = fetch(iterator)
        except StopIteration:
            self._waiting.pop(current.loader, None)
            self.taken.epoch_ended |= current.has_fed_training
            raise
        finally:
            self._fetching.now = False
        self._waiting[current.loader] = current
        current.given += 1
        if current.idle_batches > _MOST_IDLE_BATCHES or current.idle_bytes > _MOST_IDLE_BYTES:
            return batch
        with self._ours():
            return self._from_loader(current, batch)

    def _from_loader(self, current: _Pass, batch: Any) -> Any:
        leaves, numbers = leaves_of(batch)
        if not leaves:
            return batch
        at = (current.number, current.given - 1)
        outline = outline_of(at, leaves, numbers)
        self.taken.loaded.append(outline._replace(shuffle=current.shuffle, images=image_digests(leaves)))
        current.idle_batches += 1
        current.idle_bytes += sum(values.nbytes for values in leaves.values())
        self._permuted = False
        if self._plan.golden is None:
            self._generators = python_generators()
            self.taken.batches[at] = {path: values.to("cpu", copy=True) for path, values in leaves.items()}
        if (dealt := self._dealt("loader", at)) is None:
            return batch
        leaves = self._stream("loader", dealt.source).batch_of(dealt.samples)
        if dealt.is_sharded:  # the collator may write to what it is given
            leaves = {path: values.clone() for path, values in leaves.items()}
            return _shard_again(
                current.collate, with_leaves(dict(batch[0]), {}, dealt.numbers) | leaves, len(batch)
            )
        return with_leaves(batch, leaves, dealt.numbers)

    def _dealt(self, at: str, where: tuple[int, int]) -> Dealt | None:
        feed = self._plan.feed
        return feed.batches[place()[0]].get(where) if feed and feed.at == at else None

    def note_permutation(self) -> None:
        self._permuted |= not self.is_loading()

    def has_drawn_since_loading(self) -> bool:
        """What cannot be replayed. The reference sees numpy's and `random`'s, and the first probe a permutation."""
        return self._permuted or (self._generators is not None and self._generators != python_generators())

    def note_training(self) -> None:
        """A pass that has ended by now was a validation, and one that another has followed was a peek."""
        waiting, self._waiting = self._waiting, {}
        for current in list(waiting.values()):
            self.taken.passes[current.number] = current.loader
            current.has_fed_training, current.idle_batches, current.idle_bytes = True, 0, 0

    def to_model(self, step: int, arguments: dict[Any, Any], call: Call) -> dict[Any, Any]:
        """`call` has those of the arguments with a row for each sample."""
        at = (step, len(self.taken.called))
        self.taken.called.append(outline_of(at, call, leaves_of(arguments)[1]))
        if (dealt := self._dealt("model", at)) is None:
            return arguments
        return with_leaves(arguments, self._stream("model", step).batch_of(dealt.samples), dealt.numbers)

    def take(self) -> Taken:
        taken, self.taken = self.taken, Taken()
        return taken


def _shuffle_of(iterator: Any) -> Shuffle | None:
    """None for a sampler that picks in a way of its own, which may well need a seed for each rank."""
    batches = getattr(iterator, "_index_sampler", None)
    sampler: Any = getattr(batches, "sampler", batches)
    if getattr(type(sampler), "__iter__", None) is not DistributedSampler.__iter__ or not sampler.shuffle:
        return None
    return Shuffle(sampler.num_replicas, sampler.total_size, sampler.seed + sampler.epoch)


def _shard_again(collate: Any, whole: Any, count: int) -> Any:
    """Have a collator that shards what an inner one gives, as for context parallelism, shard `whole`."""
    for name, inner in getattr(collate, "__dict__", {}).items():
        if callable(inner):
            outer = copy.copy(collate)
            setattr(outer, name, lambda *args, **kwargs: whole)
            with contextlib.suppress(Exception):  # the script's own code, and perhaps the wrong attribute
                if len(shards := outer([])) == count:
                    return shards
    raise CouldNotRun(
        "The command trains on other samples than the golden's, and its collator could not shard the golden's. "
        "Give both commands the same samples, padded alike."
    )
