"""What can be said of an optimizer: that only its learning rate is off, and how tight its check is."""

import math
import statistics
from collections.abc import Iterable

from gradsnap.diagnosis import patterns
from gradsnap.diagnosis.cause import Cause
from gradsnap.diagnosis.evidence import Evidence
from gradsnap.golden.keys import parse_key
from gradsnap.golden.manifest import Manifest
from gradsnap.golden.optimizers import CUSTOM, has_schedule, is_elementwise, rate_factor
from gradsnap.judge.results import TensorResult


def learning_rate(evidence: Evidence) -> list[Cause]:
    """From the rate that the optimizer was seen to step with, if the updates are off in proportion."""
    manifest, step = evidence.reader.manifest, evidence.step
    settings, seen = manifest.optimizer, evidence.facts.learning_rates
    if settings is None or settings.name == CUSTOM or len(seen) != 1:
        return []
    rates = [settings.lr * rate_factor(settings, manifest.steps, done) for done in range(manifest.steps + 1)]
    (own,), golden = seen, rates[step - 1]
    if math.isclose(own, golden, rel_tol=1e-6) or evidence.differs("grad_norm"):
        return []
    both = f"it is {own:.6g}, and the golden's is {golden:.6g}"
    if not golden:
        return [Cause("schedule", f"the learning rate differs: {both}, for its warm-up starts from 0")]
    factor = patterns.common_factor(evidence)
    if factor is None or not math.isclose(factor, own / golden, rel_tol=0.05, abs_tol=1e-6):
        return []
    text = f"only the learning rate differs: {both}. {patterns.scale(evidence)[0].evidence.capitalize()}"
    if not has_schedule(settings):
        return [Cause("optimizer", f"{text}. If a schedule is meant, record it with --schedule and --warmup")]
    places = [done for done, rate in enumerate(rates) if math.isclose(own, rate, rel_tol=1e-6, abs_tol=1e-15)]
    if places:
        done = min(places, key=lambda done: (abs(done - step + 1), -done))
        text += f". The golden's schedule gives that rate after {done} steps, and {step - 1} have been made"
        if done > step - 1 > 0:
            text += ": it may advance for each micro-batch or rank"
    return [Cause("schedule", text)]


def only_muon_is_off(evidence: Evidence, wrong: list[str]) -> bool:
    settings = evidence.reader.manifest.optimizer
    uses_muon = settings is not None and settings.name == "muon"
    return uses_muon and all(len(evidence.measured[key].shape) == 2 for key in wrong)


def optimizer_notes(manifest: Manifest, tensors: Iterable[TensorResult]) -> list[str]:
    """A note for an optimizer that may round more than the rest of the step does."""
    settings = manifest.optimizer
    if settings is None or is_elementwise(settings):
        return []
    limits: dict[str, list[float]] = {"update": [], "grad": []}
    for tensor in tensors:
        kind, _, step = parse_key(tensor.name)
        if kind in limits and (kind == "update" or step > 1) and tensor.name in manifest.tensors:
            entry = manifest.tensors[tensor.name]
            wanted = entry.norm and len(entry.shape) == 2
            limits[kind] += [check.limit for check in tensor.checks if check.name == "norm" and wanted]
    if not limits["update"]:
        return []
    who = "Muon iterates in bf16, and its" if settings.name == "muon" else "Your optimizer's"
    update, later = (f"{100 * statistics.median(found or [0]):.2g}%" for found in limits.values())
    text = f"{who} rounding is in the tolerance: a typical matrix's update may be off by {update}"
    if limits["grad"]:
        text += f", and its gradients after the first step by {later}"
    return [f"{text}."]
