"""Decide, from a launch whose results differ, whether its samples or draws are why, and what to feed it."""

import math

from gradsnap.diagnosis.cause import Cause
from gradsnap.diagnosis.other_samples import are_the_same, explain_step, has_the_same_argument
from gradsnap.golden.unexercised import first_few
from gradsnap.judge.draws import judge_draws, other_parameters, undealt_draws
from gradsnap.judge.judge import Judgement
from gradsnap.observe.calls import stored_calls, stored_fingerprints
from gradsnap.observe.contents import StepContents
from gradsnap.observe.plan import Feed
from gradsnap.sources.command.feeding.batches import CannotFeed, Form
from gradsnap.sources.command.feeding.dealing import (
    ORDERS,
    Replicas,
    Steps,
    deal_at_loader,
    deal_at_model,
    deal_draws,
    holds_what_fits,
    replicas_of,
    training_batches,
)
from gradsnap.sources.command.feeding.own_data import (
    fault_in,
    fault_in_tokens,
    has_other_images,
    has_the_same_samples,
    hides_its_samples,
)
from gradsnap.sources.command.feeding.stream import Stream

_STAYS_BEHIND = (
    "the reference takes them from no loader that can be fed, and uses them outside its model's arguments too, as "
    "for labels"
)


class FeedChoice:
    """Each method returns what to feed, a fault in the command's own data, or None if feeding would not help."""

    def __init__(self, judgement: Judgement, steps: Steps, step: int, wish: bool | None) -> None:
        """`step` is the first that differs."""
        self._judgement, self._steps, self._step, self._wish = judgement, steps, step, wish
        self._reader = reader = judgement.comparison.reader
        assert reader.manifest.command is not None
        self._recorded, ranks = reader.manifest.command, judgement.records[step]
        calls, golden = stored_calls(reader, step), stored_fingerprints(reader, step)
        self._cause, contents = explain_step(reader, step, ranks, []), StepContents(reader, step, ranks)
        # With no cause, the model's inputs may be the golden's, or others, or not comparable.
        self._same_samples = are_the_same(golden, [rank.fingerprints for rank in ranks]) or (
            self._cause is None and contents.are_the_same
        )
        self._other_samples = (
            not self._same_samples and contents.are_as_large and has_the_same_argument(reader, step, ranks)
        )
        replicas = replicas_of([rank.taken.called for rank in steps[step]])
        split = (len(ranks), sum(map(len, replicas.values())))
        self._same_split = split == (reader.manifest.reference["nproc"], len(calls))
        self._same_device = judgement.comparison.device == reader.manifest.reference["device"]
        self._has_draws = bool(reader.manifest.keys("draw"))

    def first(self) -> Feed | Cause | None:
        """A run that was not fed has differed."""
        loaders = [replicas_of(ranks) for ranks in training_batches(self._steps)]
        streams = [Stream(self._reader, "loader", source) for source in range(len(loaders))]
        from_loaders = bool(streams) and all(stream.forms for stream in streams)
        same_loaded = from_loaders and all(map(has_the_same_samples, loaders, streams))
        if from_loaders and self._only_the_loader_can_tell(loaders, streams, same_loaded):
            self._other_samples = True
        elif self._has_the_goldens_samples(from_loaders, same_loaded):
            return self._draws_alone()
        # The golden's layout must find the golden's samples by itself, unless only random draws set them apart.
        may_be_draws = self._has_draws and (same_loaded or not self._same_device)
        if self._same_split and not (self._wish or may_be_draws):
            return None
        if not (from_loaders and self._recorded.loader_feedable):
            return self._at_the_model()
        faults = list(map(fault_in, loaders, streams))
        if holds_what_fits(loaders[0], streams[0]):
            faults.append(self._fault_in_tokens())
        return next(filter(None, faults), None) or self._allowed(deal_at_loader(self._reader, self._steps))

    def _only_the_loader_can_tell(
        self, loaders: list[Replicas], streams: list[Stream], same_loaded: bool
    ) -> bool:
        """Whether a sample is the golden's, or which one it is, and so whose draws it must have."""
        if any(map(has_other_images, loaders, streams)):
            return True
        needs_draws = self._has_draws and self._recorded.loader_feedable
        return (needs_draws or not same_loaded) and hides_its_samples(self._reader, streams[0])

    def _has_the_goldens_samples(self, from_loaders: bool, same_loaded: bool) -> bool:
        """Or nothing says that it has others."""
        if self._same_samples:
            return True
        if self._cause is not None:
            return False
        return same_loaded if from_loaders else not self._other_samples

    def _draws_alone(self) -> Feed | None:
        """The samples are the golden's. In its layout, so is whatever was drawn with them before the model's call."""
        is_other_layout = not (self._same_split and self._same_device)
        if self._recorded.draws_in_model or (self._has_draws and is_other_layout):
            return self._allowed(deal_draws(self._reader, self._steps))
        return None

    def _at_the_model(self) -> Feed | Cause | None:
        """No loader can be fed. That leaves the model's arguments, or else the draws that they are made from."""
        if self._cause is None and self._other_samples:
            raise CannotFeed("its batches cannot be cut into samples")
        if self._cause is None or self._cause.cause != "other_rows":
            return None  # ranks share their samples, or have too many or too few
        if self._recorded.feedable:
            replicas = replicas_of([rank.taken.called for rank in self._steps[self._step]])
            fault = fault_in(replicas, Stream(self._reader, "model", self._step))
            return fault or self._allowed(deal_at_model(self._reader, self._steps))
        if self._has_draws:
            return self._allowed(deal_draws(self._reader, self._steps, order=0))
        raise CannotFeed(_STAYS_BEHIND)

    def _allowed(self, feed: Feed) -> Feed | None:
        if self._wish is not False:
            return feed
        if self._same_split:
            return None
        raise CannotFeed("--no-feed forbids it")

    def _fault_in_tokens(self) -> Cause | None:
        own, golden = list[int](), list[int]()
        for step, ranks in self._steps.items():
            replicas = replicas_of([rank.taken.called for rank in ranks])
            own.append(sum(_tokens(batch.forms) for batches in replicas.values() for batch in batches))
            golden.append(sum(map(_tokens, Stream(self._reader, "model", step).forms)))
        return fault_in_tokens(own, golden)

    def after(self, feed: Feed) -> Feed | Cause | None:
        """A run that was fed has differed all the same."""
        manifest, records = self._reader.manifest, self._judgement.records
        if wrong := judge_draws(manifest, records):
            return Cause("draws", wrong[0].checks[0].where)
        if text := other_parameters(manifest, self._step, records[self._step]):
            return Cause("draws", text)
        if self._cause is not None and self._cause.cause == "other_rows":
            if feed.order is not None and feed.order + 1 < ORDERS and len(feed.samples) > 1:
                return deal_draws(self._reader, self._steps, feed.order + 1)
            raise CannotFeed(
                _STAYS_BEHIND if feed.at == "draws" else "its model still got others when it was fed"
            )
        if undealt := undealt_draws(manifest, self._step, records[self._step]):
            raise CannotFeed(f"its draws are split otherwise than by sample: {first_few(undealt)}")
        if unknown := [path for path in feed.left_behind if path not in self._recorded.idle_numbers]:
            raise CannotFeed(f"it is not known what {first_few(unknown)} counts")
        return None


def _tokens(forms: dict[str, Form]) -> int:
    return math.prod(next(iter(forms.values())).shape)
