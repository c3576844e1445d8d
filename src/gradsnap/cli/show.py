"""snap show"""

import click

from gradsnap.golden.shards import check_content
from gradsnap.golden.summary import describe_golden, describe_tensors, printable
from gradsnap.hub.locate import locate


@click.command()
@click.argument("golden")
@click.option("--tensors", is_flag=True, help="List every tensor too.")
@click.option("--check", is_flag=True, help="Check every stored byte, and not only sizes and headers.")
def show(golden: str, tensors: bool, check: bool) -> None:
    """Say what a golden holds and where it came from."""
    folder, manifest = locate(golden)
    if check:
        check_content(folder, manifest)
    facts = [f"  {line}" for line in describe_golden(folder, manifest)]
    for line in [golden, *facts, *(describe_tensors(manifest) if tensors else ())]:
        click.echo(printable(line))
