"""Options that several commands share."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

from gradsnap.golden.manifest import MANIFEST_NAME
from gradsnap.hub.uri import is_uri
from gradsnap.judge.rules import Rule
from gradsnap.sources.builtin.registry import OPTIONS, Option

F = TypeVar("F", bound=Callable[..., Any])
PATH, _FILE = click.Path(path_type=Path), click.Path(dir_okay=False, path_type=Path)
SECONDS = click.FloatRange(0, 1e6, min_open=True)
DEVICE = click.Choice(["cpu", "cuda"])
REPORT_FORMATS = {
    "json": "JSON",
    "junit": "JUnit XML",
    "markdown": "Markdown",
    "html": "one self-contained HTML page",
}

trust_option = click.option(
    "--trust-remote-code", is_flag=True, help="Run the code that the model's config names."
)
device_option = click.option("--device", type=DEVICE, help="Default: cuda, if there is one.")


class TakesCommand(click.Command):
    """Whatever follows `--` is the user's own command, and reaches the callback as `command`."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        at = args.index("--") if "--" in args else len(args)
        if args[at + 1 :] and (is_uri(args[at + 1]) or Path(args[at + 1], MANIFEST_NAME).is_file()):
            at = len(args)  # goldens may follow it too, as any argument may
        ctx.meta["arguments"] = list(args)
        left = super().parse_args(ctx, args[:at])
        ctx.params["command"] = args[at + 1 :] if at < len(args) else None
        return left

    def collect_usage_pieces(self, ctx: click.Context) -> list[str]:
        return [*super().collect_usage_pieces(ctx), "[-- COMMAND...]"]


def _all(*options: Callable[[F], F]) -> Callable[[F], F]:
    def apply(function: F) -> F:
        for option in reversed(options):
            function = option(function)
        return function

    return apply


def _variant_option(option: Option) -> Callable[[F], F]:
    text = f"{option.help}: {option.choices[0]} (default) {' '.join(option.choices[1:])}."
    return click.option(f"--{option.name.replace('_', '-')}", metavar="V,..", help=text)


rule_options = _all(
    click.option("--rtol", type=float, help="Judge element by element, in place of the measured tolerances."),
    click.option("--atol", type=float, help="Likewise. Both suit a golden made with `record --dtype`."),
    click.option("--exact", is_flag=True, help="Ask for bit equality."),
    click.option("--strict", is_flag=True, help="Fail on tensors that are weak or not given."),
)
variant_options = _all(*map(_variant_option, OPTIONS.values()))
report_options = _all(
    *(click.option(f"--{name}", type=_FILE, help=f"Write {what}.") for name, what in REPORT_FORMATS.items())
)


def take_rule(options: dict[str, Any]) -> Rule:
    return Rule(options.pop("rtol"), options.pop("atol"), options.pop("exact"), options.pop("strict"))


def take_report_files(options: dict[str, Any]) -> dict[str, Path]:
    return {name: path for name in REPORT_FORMATS if (path := options.pop(name)) is not None}
