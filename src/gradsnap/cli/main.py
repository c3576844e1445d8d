"""The command group, and the one place where errors become exit codes."""

import atexit
import gc
import importlib
import io
import os
import sys
import traceback

import click

from gradsnap.cli.signals import exit_on_signals
from gradsnap.errors import CouldNotRun, InputError

# Each command is the function of its name, in a module of that name or in hub. Only the one in use is imported.
_HUB_COMMANDS = ("push", "pull")
_COMMANDS = (
    "record",
    "verify",
    "check",
    "update",
    "diff",
    "drift",
    "show",
    "selftest",
    "doctor",
    "te-layers",
    *_HUB_COMMANDS,
)


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, name: str) -> click.Command | None:
        if name not in _COMMANDS:
            return None
        function = name.replace("-", "_")
        module = "hub" if name in _HUB_COMMANDS else function
        return getattr(importlib.import_module(f"gradsnap.cli.{module}"), function)


@click.group(
    cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110}
)
@click.version_option(package_name="gradsnap", prog_name="gradsnap")
@click.option("--verbose", is_flag=True, help="Show what the ranks print.")
def snap(verbose: bool) -> None:
    """Record one training step, then verify any parallel layout, kernel or container against it.

    Exit codes: 0 all match; 1 something differs; 2 bad usage or input; 3 something could not run.
    """
    from gradsnap.sources.command.sandbox.scratch import remove_abandoned

    remove_abandoned()
    if verbose:
        os.environ["GRADSNAP_VERBOSE"] = "1"


@exit_on_signals()
def main() -> None:
    atexit.register(gc.freeze)  # or Python spends a second on collecting torch's objects as it exits
    if isinstance(sys.stdout, io.TextIOWrapper):  # reports hold ×, which an ASCII locale lacks
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        code = snap.main(prog_name="snap", standalone_mode=False)
    except click.ClickException as error:
        error.show()
        code = 2
    except click.Abort:
        click.echo("Interrupted.", err=True)
        code = 130
    except (InputError, CouldNotRun) as error:
        click.echo(f"Error: {error}", err=True)
        if isinstance(error, CouldNotRun) and error.output:
            click.echo(error.output, err=True)
        code = 2 if isinstance(error, InputError) else 3
    except OSError as error:
        click.echo(f"Error: {error}. Check the path and its permissions.", err=True)
        code = 2
    except Exception:
        # Python's own exit code would be 1, which says that something differs.
        traceback.print_exc()
        code = 3
    sys.exit(code or 0)
