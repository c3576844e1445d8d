"""Make a golden's traces from its probes' launches, which run without torch.compile and already disturb it."""

import contextlib
import dataclasses
from collections.abc import Iterator

from gradsnap.calibrate.probes import UNDISTURBED
from gradsnap.diagnosis.stored_traces import store, write_traces
from gradsnap.diagnosis.tracing import first_unrepeated
from gradsnap.errors import InputError
from gradsnap.golden.keys import DETAILED_STEPS
from gradsnap.golden.reader import Reader
from gradsnap.golden.writer import Writer
from gradsnap.observe.plan import Plan
from gradsnap.observe.trace import Trace, join_ranks
from gradsnap.sources.command.supervisor import Launch


def traces_of(running: Launch) -> list[Trace]:
    """Of each step from the first, as far as every rank has one."""
    traces = []
    for step in range(1, min(DETAILED_STEPS, running.steps_made()) + 1):
        ranks = [message.record.trace for message in running.records(step)]
        if None in ranks:
            break
        traces.append(join_ranks(ranks))
    return traces


def shortened(plan: Plan, step: int) -> Plan:
    """The plan of a launch that repeats another up to this step, and traces it."""
    return dataclasses.replace(plan, steps=step, traces=True, saves=False, tries_interaction=False)


class ProbeTraces:
    """The first probe's summaries are the golden's, and the others' distances from them are their noise."""

    def __init__(self) -> None:
        self._traces: dict[tuple[str, int], list[Trace]] = {}  # by the probe's noise and seed

    @contextlib.contextmanager
    def taking(self, plan: Plan, running: Launch) -> Iterator[None]:
        """Around the judging of a probe's launch. Where that finds the reference not repeatable, it says where."""
        probe = plan.probe
        assert probe is not None
        if probe != UNDISTURBED and not (plan.redraws or probe.tie_roundoff) and probe.routing == "follow":
            # A probe that runs again, since feeding it failed, replaces its earlier traces.
            self._traces[probe.noise, probe.seed] = traces_of(running)
        try:
            yield
        except InputError as error:
            earlier = self._traces.get(("fp32", 0), []) if probe == UNDISTURBED else []
            if found := next(filter(None, map(first_unrepeated, earlier, traces_of(running))), None):
                raise InputError(f"{error} The first operator to differ is {found}.") from None
            raise

    def write(self, reader: Reader) -> None:
        ((finest, _), first), *others = self._traces.items()
        steps = list(map(store, first))
        for (noise, _), traces in others:
            for stored, trace in zip(steps, traces, strict=False):
                if noise in (finest, "bf16"):
                    stored.add_noise(trace, is_low=noise != "fp32")
        write_traces(Writer(reader.folder, reader.manifest), steps)
