"""snap verify"""

from pathlib import Path
from typing import Any

import click

from gradsnap.cli.options import (
    PATH,
    device_option,
    report_options,
    rule_options,
    take_report_files,
    take_rule,
    trust_option,
    variant_options,
)
from gradsnap.run.registry import BACKENDS, STRATEGIES


@click.command()
@click.argument("goldens", nargs=-1, metavar="[GOLDEN]...")
@click.option("--strategy", metavar="S,..", help=f"{' '.join(STRATEGIES)}, as in fsdp2+tp:2.")
@click.option("--nproc", metavar="N,..", help="Ranks. Default: 1, or what the strategy's sizes multiply to.")
@click.option("--backend", metavar="B,..", help=f"{' '.join(BACKENDS)}, with a kernel as in te:fused.")
@click.option("--dtype", metavar="D,..", help="fp32 (default) tf32 bf16 fp16 bf16-mixed fp16-mixed fp8.")
@click.option("--layout", metavar="L,..", help="padded (default) or packed.")
@click.option("--accumulate", metavar="N,..", help="Micro-batches on each rank.")
@variant_options
@click.option("--pack-tokens", type=int, help="The token budget of a pack. Default: one pack.")
@click.option("--pack-multiple", type=int, help="Pad each packed sequence to a multiple of this.")
@click.option("--compile", is_flag=True, help="Run each block under torch.compile.")
@click.option("--checkpointing", is_flag=True, help="Recompute each block during the backward pass.")
@click.option("--case", metavar="FILE.py:NAME", help="The case that the golden was recorded from.")
@trust_option
@device_option
@click.option(
    "--require-gpus", default=0, type=click.IntRange(0), metavar="N", help="Exit 3 with fewer real GPUs."
)
@click.option("--allow-skip", is_flag=True, help="Skip what this machine cannot run.")
@click.option(
    "--timeout",
    type=click.FloatRange(0, 1e6, min_open=True),
    default=600.0,
    metavar="SECONDS",
    help="For each run. Default: 600.",
)
@rule_options
@click.option("--config", type=PATH, metavar="FILE", help="Default: snap.toml, if it is there.")
@click.option(
    "--save",
    type=click.Path(file_okay=False, path_type=Path),
    metavar="DIR",
    help="Keep each candidate, for `snap diff`.",
)
@report_options
def verify(goldens: tuple[str, ...], config: Path | None, **options: Any) -> int:
    """Replay goldens and compare. Comma lists multiply into a matrix.

    GOLDEN is a folder or hf://[datasets/]ORG/REPO[@REVISION]/PATH. With none, snap.toml says what
    to run. --strategy, --backend and --layout also take FILE.py:NAME and package.module:NAME.
    """
    from gradsnap.api.asking import Observer, Settings
    from gradsnap.api.config import read_config
    from gradsnap.api.verifying import verify_matrices
    from gradsnap.reports.output import Output

    files, rule = take_report_files(options), take_rule(options)
    settings = Settings(*(options.pop(name) for name in ("timeout", "allow_skip", "require_gpus", "save")))
    given = {name: value for name, value in options.items() if value is not None and value is not False}
    with Output(files) as output:
        matrices = read_config(config).matrices(goldens, given, rule)
        observer = Observer(output.note, output.progress, output.report)
        return output.finish(verify_matrices(matrices, settings, observer))
