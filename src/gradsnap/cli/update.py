"""snap update"""

from pathlib import Path
from typing import Any

import click

from gradsnap.cli.options import DEVICE, PATH, SECONDS, trust_option


@click.command()
@click.argument("goldens", nargs=-1, metavar="[GOLDEN]...")
@click.option("--config", type=PATH, metavar="FILE", help="Default: snap.toml, if it is there.")
@click.option("--case", metavar="FILE.py:NAME", help="For a case's golden. Default: that of its matrix.")
@click.option("--optimizer", metavar="FILE.py:NAME", help="If it was your own. Default: that of its matrix.")
@click.option("--device", type=DEVICE, help="Default: the kind that recorded each golden.")
@click.option(
    "--timeout", type=SECONDS, metavar="SECONDS", help="For each launch of a command. Default: 600."
)
@trust_option
def update(goldens: tuple[str, ...], config: Path | None, **options: Any) -> None:
    """Record goldens again, each with its own settings, and show what moved.

    With none named, all that snap.toml lists.
    """
    from gradsnap.api.config import read_config
    from gradsnap.api.recording import record_golden
    from gradsnap.api.updating import plan_updates
    from gradsnap.reports.terminal import Terminal

    requests, remote = plan_updates(read_config(config), goldens, options)
    with Terminal() as terminal:
        for source in remote:
            terminal.note(f"{source} is on the Hub, and is left as it is.")
        for folder, request in requests.items():
            manifest, moved = record_golden(request, folder, True, terminal.progress)
            terminal.say(f"Updated {folder}", "bold green")
            for line in [*moved, *(f"note: {warning}" for warning in manifest.warnings)]:
                terminal.say(f"  {line}")
