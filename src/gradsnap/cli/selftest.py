"""snap selftest"""

import click

from gradsnap.cli.options import device_option, trust_option


@click.command()
@click.argument("golden")
@click.option("--dtype", metavar="D,..", help="Default: every dtype that the golden has noise for.")
@device_option
@trust_option
def selftest(golden: str, dtype: str | None, device: str | None, trust_remote_code: bool) -> int:
    """Plant faults in a golden's own gradients, and print the smallest caught for each dtype.

    Runs no model. --device says whose tolerances to test, and defaults to cuda's.
    """
    from gradsnap.hub.locate import locate
    from gradsnap.judge.selftest import plant_faults
    from gradsnap.reports.selftest_table import selftest_table
    from gradsnap.sources.builtin.matrix import split_list
    from gradsnap.sources.builtin.tasks.opening import open_reader

    folder, manifest = locate(golden)
    dtypes = split_list("dtype", dtype) if dtype else [name for name in manifest.noise if "@" not in name]
    results = plant_faults(open_reader(folder, manifest, trust_remote_code), dtypes, device or "cuda")
    click.echo("\n".join(selftest_table(results)))
    return 1 if any(result.unremarked for result in results) else 0
