"""What a training run does later than a golden's last step, and so stays unchecked."""

from pathlib import PurePath

from gradsnap.observe.records import rates_of
from gradsnap.sources.command.messages import Step

_CHECKPOINTS = (".pt", ".pth", ".bin", ".ckpt", ".safetensors", ".distcp")


def unreached(steps: list[list[Step]], written: list[str], knows_schedule: bool) -> list[str]:
    """`written` are the files that the reference wrote in training."""
    ranks = [rank for step in steps for rank in step]
    rates = [max(rates_of([rank.record for rank in step]), default=0.0) for step in steps]
    is_scheduled = len(set(rates)) > 1 or any(rank.record.scheduler_steps for rank in ranks)
    is_warming_up = len(rates) > 1 and rates[-1] > rates[-2]
    reached = {
        "an epoch's end": any(rank.taken.epoch_ended for rank in ranks)
        or not any(rank.taken.passes for rank in ranks),
        "a validation pass": any(rank.record.validated for rank in ranks),
        "a save": any(PurePath(path).suffix in _CHECKPOINTS for path in written),
        "the end of warm-up": not is_warming_up,
        "the rest of the learning rate's schedule": is_warming_up or knows_schedule or not is_scheduled,
    }
    if not (missed := [name for name, was_reached in reached.items() if not was_reached]):
        return []
    return [f"what comes after step {len(steps)}: {', '.join(missed)}. Record more --steps"]
