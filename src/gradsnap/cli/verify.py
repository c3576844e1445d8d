"""snap verify"""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from gradsnap.api.settings import Observer, Settings
from gradsnap.cli.options import (
    PATH,
    SECONDS,
    TakesCommand,
    device_option,
    report_options,
    rule_options,
    take_report_files,
    take_rule,
    trust_option,
    variant_options,
)
from gradsnap.reports.matrix import Reports
from gradsnap.sources.builtin.registry import BACKENDS, STRATEGIES

if TYPE_CHECKING:
    from gradsnap.api.reference_goldens import ReferenceGoldens


def _parse_vary(context: click.Context, parameter: click.Parameter, given: tuple[str, ...]) -> Any:
    from gradsnap.hunt.variations import parse_vary

    return parse_vary(given) or None


@click.command(cls=TakesCommand)
@click.argument("goldens", nargs=-1, metavar="[GOLDEN]...")
@click.option("--strategy", metavar="S,..", help=f"{' '.join(STRATEGIES)}, as in fsdp2+tp:2.")
@click.option("--nproc", metavar="N,..", help="Ranks. Default: 1, or what the strategy's sizes multiply to.")
@click.option("--backend", metavar="B,..", help=f"{' '.join(BACKENDS)}, with a kernel as in te:fused.")
@click.option(
    "--dtype",
    metavar="D,..",
    help="fp32 (default) tf32 bf16 fp16 bf16-mixed fp16-mixed fp8. A command's is observed; fp32 turns its "
    "autocast and TF32 off.",
)
@click.option("--layout", metavar="L,..", help="padded (default) or packed.")
@click.option("--accumulate", metavar="N,..", help="Micro-batches on each rank.")
@variant_options
@click.option("--pack-tokens", type=int, help="The token budget of a pack. Default: one pack.")
@click.option("--pack-multiple", type=int, help="Pad each packed sequence to a multiple of this.")
@click.option("--compile", is_flag=True, help="Run each block under torch.compile.")
@click.option(
    "--block-by-block",
    is_flag=True,
    help="Hold one block's weights at a time. Default: if the model does not fit.",
)
@click.option("--checkpointing", is_flag=True, help="Recompute each block during the backward pass.")
@click.option(
    "--dropout", is_flag=True, help="Add a run with dropout on, to check recomputation and replicas."
)
@click.option("--resume-after", metavar="STEP,..", help="Save after this step, and go on in new ranks.")
@click.option("--resume-strategy", metavar="S,..", help="The strategy that loads. Default: the same.")
@click.option("--resume-nproc", metavar="N,..", help="The ranks that load. Default: as many.")
@click.option("--async-save", is_flag=True, help="Save with torch.distributed.checkpoint.async_save.")
@click.option("--optimizer", metavar="FILE.py:NAME", help="Your own, if the golden was recorded with it.")
@click.option("--case", metavar="FILE.py:NAME", help="The case that the golden was recorded from.")
@click.option(
    "--resume", metavar="'COMMAND'", help="A second command, which goes on from the first's checkpoint."
)
@click.option(
    "--feed/--no-feed",
    default=None,
    help="Give a command the golden's samples. Default: when another layout gives it others.",
)
@click.option(
    "--mapping", metavar="FILE.py:NAME", help="How a command's parameters differ from the golden's."
)
@click.option(
    "--vary",
    multiple=True,
    callback=_parse_vary,
    metavar="NAME=VALUE",
    help="A value for {NAME} in the command. Repeatable. Every pair of values is run, and each failure narrowed.",
)
@click.option("--every", is_flag=True, help="With --vary, run every combination.")
@trust_option
@device_option
@click.option(
    "--require-gpus", default=0, type=click.IntRange(0), metavar="N", help="Exit 3 with fewer real GPUs."
)
@click.option("--allow-skip", is_flag=True, help="Skip what this machine cannot run.")
@click.option(
    "--timeout",
    type=SECONDS,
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
    """Compare a command, or a matrix of layouts, with goldens. Comma lists multiply.

    GOLDEN is a folder or hf://[datasets/]ORG/REPO[@REVISION]/PATH. With none, snap.toml says what
    to run. --strategy, --backend and --layout also take FILE.py:NAME and package.module:NAME.
    """
    from gradsnap.reports.output import Output

    with Output(take_report_files(options)) as output:
        observer = Observer(output.note, output.progress, output.report, output.combination, output.finish)
        return output.finish(verify_options(goldens, config, options, observer))


def verify_options(
    goldens: tuple[str, ...],
    config: Path | None,
    options: dict[str, Any],
    observer: Observer,
    references: "ReferenceGoldens | None" = None,
) -> Reports:
    from gradsnap.api.config import read_config
    from gradsnap.api.verifying import verify_matrices

    rule = take_rule(options)
    settings = Settings(*(options.pop(name) for name in ("timeout", "allow_skip", "require_gpus", "save")))
    given = {name: value for name, value in options.items() if value is not None and value is not False}
    if options["feed"] is False:
        given["feed"] = False
    return verify_matrices(read_config(config).matrices(goldens, given, rule), settings, observer, references)
