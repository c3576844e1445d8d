"""snap drift"""

from pathlib import Path

import click

from gradsnap.cli.options import PATH


@click.command()
@click.argument("old", type=PATH, metavar="OLD.json")
@click.argument("new", type=PATH, metavar="NEW.json")
def drift(old: Path, new: Path) -> int:
    """Show what changed between two JSON reports: verdicts, errors that near their tolerances, and environments.

    Exits with 1 if a verdict changed.
    """
    from gradsnap.golden.summary import printable
    from gradsnap.reports.drift import describe_drift, read_runs

    lines, changed = describe_drift(read_runs(old), read_runs(new))
    click.echo("\n".join(map(printable, lines)))
    return int(changed)
