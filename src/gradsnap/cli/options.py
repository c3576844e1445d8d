"""Options that several commands share."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

from gradsnap.compare.rules import Override, Rule
from gradsnap.run.registry import OPTIONS

F = TypeVar("F", bound=Callable[..., Any])
REPORT_FORMATS = {
    "json": "JSON",
    "junit": "JUnit XML",
    "markdown": "Markdown",
    "html": "one self-contained HTML page",
}

trust_option = click.option(
    "--trust-remote-code", is_flag=True, help="Run the code that the model's config names."
)
device_option = click.option(
    "--device", type=click.Choice(["cpu", "cuda"]), help="Default: cuda, if there is one."
)


def _all(*options: Callable[[F], F]) -> Callable[[F], F]:
    def apply(function: F) -> F:
        for option in reversed(options):
            function = option(function)
        return function

    return apply


def rule_options(function: F) -> F:
    return _all(
        click.option(
            "--rtol", type=float, help="Judge element by element, in place of the measured budgets."
        ),
        click.option("--atol", type=float, help="Likewise. Both suit a golden made with `record --dtype`."),
        click.option("--exact", is_flag=True, help="Ask for bit equality."),
        click.option("--strict", is_flag=True, help="Fail on tensors that are weak or not given."),
    )(function)


def variant_options(function: F) -> F:
    options = [
        click.option(
            f"--{name.replace('_', '-')}",
            metavar="V,..",
            help=f"{o.help}: {o.choices[0]} (default) {' '.join(o.choices[1:])}.",
        )
        for name, o in OPTIONS.items()
    ]
    return _all(*options)(function)


def report_options(function: F) -> F:
    kind = click.Path(dir_okay=False, path_type=Path)
    options = [
        click.option(f"--{name}", type=kind, help=f"Write {what}.") for name, what in REPORT_FORMATS.items()
    ]
    return _all(*options)(function)


def take_rule(options: dict[str, Any], overrides: tuple[Override, ...] = ()) -> Rule:
    return Rule(
        options.pop("rtol"), options.pop("atol"), options.pop("exact"), options.pop("strict"), overrides
    )


def take_report_files(options: dict[str, Any]) -> dict[str, Path]:
    return {name: path for name in REPORT_FORMATS if (path := options.pop(name)) is not None}
