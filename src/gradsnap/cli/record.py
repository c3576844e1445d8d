"""snap record"""

import json
from pathlib import Path
from typing import Any

import click

from gradsnap.cli.options import PATH, SECONDS, TakesCommand, device_option, trust_option
from gradsnap.errors import InputError
from gradsnap.sources.builtin.recording.request import Request


@click.command(cls=TakesCommand)
@click.option(
    "--model",
    metavar="ID_OR_FOLDER",
    help="A model of transformers, for text, images or speech. A lone config gets random weights.",
)
@click.option("--case", metavar="FILE.py:NAME", help="Your own model, batch and loss: a gradsnap.Case.")
@click.option("--from", "from_golden", metavar="GOLDEN", help="Record again from a golden's stored inputs.")
@click.option("--out", required=True, type=PATH, metavar="DIR", help="The golden's folder.")
@click.option("--force", is_flag=True, help="Replace the golden there, and print what moved.")
@click.option("--shrink", is_flag=True, help="Make a small model with random weights from the config alone.")
@click.option(
    "--lora", type=int, metavar="RANK", help="Train only a LoRA adapter, on every linear layer but the head."
)
@click.option("--revision", help="The Hub model's branch, tag or commit.")
@click.option(
    "--set", "overrides", multiple=True, metavar="KEY=VALUE", help="Override a config value. Repeatable."
)
@click.option(
    "--data", metavar="FILE", help="Text, chat, JSON, a table, FASTA or tensors. Default: a built-in batch."
)
@click.option(
    "--column", metavar="NAME", help="The column or key of --data that holds the rows, or two: PROMPT,ANSWER."
)
@click.option(
    "--rows", type=int, help="Rows in each batch. Default: 19 built in, or up to 32 of a text file."
)
@click.option("--max-length", type=int, help="Tokens in the longest row.")
@click.option(
    "--position-offset", type=int, metavar="N", help="Number each row's positions from N, to reach long ones."
)
@click.option(
    "--split", type=int, metavar="N", help="Record the step in N parts, for a loss that depends on the split."
)
@click.option(
    "--seed",
    default=0,
    type=click.IntRange(0, 2**32),
    help="For random weights, masking and the built-in batch.",
)
@click.option(
    "--steps",
    type=int,
    help="Record this many optimizer steps, each on its own batch. A command's default: 10, or as many as it makes.",
)
@click.option("--optimizer", metavar="NAME", help="With --steps: adamw (default), sgd, muon or FILE.py:NAME.")
@click.option("--schedule", metavar="NAME", help="Over the steps: constant (default), linear or cosine.")
@click.option("--warmup", type=int, metavar="N", help="Raise the learning rate from 0 over N steps.")
@click.option("--lr", type=float, help="Default: 0.001.")
@click.option("--weight-decay", type=float, help="On matrices only. Default: 0.1.")
@click.option("--clip", type=float, help="The global gradient norm, or 0 for none. Default: 1.")
@click.option("--adam-eps", "eps", type=float, help="Default: 0.0001.")
@click.option("--backend", help="The trusted backend. Default: sdpa, or eager without it.")
@click.option(
    "--dtype", help="Record in this dtype, for --exact and --rtol. Default: fp64 where it fits, else fp32."
)
@device_option
@click.option("--strategy", default="single", help="single, or fsdp2 for a model too large for one device.")
@click.option("--nproc", default=1, help="Ranks, with --strategy fsdp2.")
@click.option(
    "--calibrate",
    metavar="D,..",
    help="Measure noise for only these dtypes, and fp32. Default: all, or those of --from; for a command, "
    "bf16 and its own.",
)
@click.option(
    "--sketch/--no-sketch", default=None, help="Store a sketch of each large result: megabytes for any model."
)
@click.option(
    "--block-by-block",
    is_flag=True,
    help="Hold one block's weights at a time. Default: if the model does not fit.",
)
@click.option(
    "--link-weights", is_flag=True, help="Store the Hub revision and checksums in place of the weights."
)
@click.option(
    "--timeout", type=SECONDS, metavar="SECONDS", help="For each launch of a command. Default: 600."
)
@trust_option
def record(out: Path, force: bool, **options: Any) -> None:
    """Record a golden from a configuration that you trust: a training command, a model or a case."""
    from gradsnap.api.recording import record_golden
    from gradsnap.golden.summary import describe_golden
    from gradsnap.reports.terminal import Terminal

    request = make_request(options)
    with Terminal() as terminal:
        manifest, moved = record_golden(request, out, force, terminal.progress)
        terminal.say(f"Recorded {out}", "bold green")
        for line in [*describe_golden(out, manifest), *(f"replaced     {change}" for change in moved)]:
            terminal.say(f"  {line}")


def make_request(options: dict[str, Any]) -> Request:
    settings = {
        name: options.pop(name) for name in ("lr", "weight_decay", "clip", "eps", "schedule", "warmup")
    }
    settings["name"] = options.pop("optimizer")
    optimizer = {name: value for name, value in settings.items() if value is not None}
    return Request(
        overrides=dict(map(_parse_override, options.pop("overrides"))), optimizer=optimizer, **options
    )


def _parse_override(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not name or not equals:
        raise InputError(f"--set {text} is not KEY=VALUE. Write it as in --set num_hidden_layers=2.")
    try:
        return name, json.loads({"True": "true", "False": "false", "None": "null"}.get(value, value))
    except ValueError:
        return name, value
