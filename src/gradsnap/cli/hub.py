"""snap push and snap pull"""

from pathlib import Path

import click

from gradsnap.cli.options import PATH
from gradsnap.errors import InputError
from gradsnap.golden.redaction import HIDDEN, mask
from gradsnap.hub.locate import locate
from gradsnap.hub.lock import LOCK_PATH, Pin, choose_name, find_pin, read_lock, write_pin
from gradsnap.hub.uri import parse_uri

_lock_option = click.option(
    "--lock", is_flag=True, help="Pin the commit and digest in goldens/gradsnap.lock."
)
_name_option = click.option(
    "--name", help="The golden's name in the lock file and in goldens/. Default: the end of the URI."
)


@click.command()
@click.argument("golden")
@click.argument("uri")
@click.option("--private", is_flag=True, help="Create the repository as private, and refuse a public one.")
@_lock_option
@_name_option
def push(golden: str, uri: str, private: bool, lock: bool, name: str | None) -> None:
    """Upload a golden to the Hub in one commit, and print its pinned URI.

    URI is hf://[datasets/]ORG/REPO[@BRANCH]/PATH. The repository is created if it does not exist.
    """
    if name and not lock:
        raise click.UsageError("--name names an entry of the lock file. Add --lock.")
    target = parse_uri(uri)  # which checks for huggingface_hub
    from gradsnap.hub.push import push_golden

    read_lock()  # a bad lock file is refused before the upload
    name = choose_name(target, name, locking=True) if lock else None
    old = None if lock else find_pin(target)
    folder, manifest = locate(golden)
    if manifest.command and mask(manifest.command.text).count(HIDDEN) > manifest.command.text.count(HIDDEN):
        raise InputError(
            f"{golden} holds its command as it was typed, and that seems to have a secret in it. "
            "Record it again, which leaves secrets out, and push that."
        )
    pinned = push_golden(folder, manifest, target, private)
    if old and old.digest != manifest.digest:
        click.echo(f"{LOCK_PATH} still pins {target} to the golden before. --lock moves the pin.", err=True)
    click.echo(pinned)
    if name:
        write_pin(Pin(name, str(target), pinned.revision, manifest.digest))


@click.command()
@click.argument("uri", required=False)
@_lock_option
@_name_option
@click.option(
    "--out",
    type=PATH,
    metavar="DIR",
    help="The golden's folder; with no URI, the folder that holds them all. Default: goldens/NAME.",
)
@click.option("--force", is_flag=True, help="Replace a different golden that is there.")
def pull(uri: str | None, lock: bool, name: str | None, out: Path | None, force: bool) -> None:
    """Download a golden from the Hub, or all that goldens/gradsnap.lock lists.

    URI is hf://[datasets/]ORG/REPO[@REVISION]/PATH. A damaged file in the cache is downloaded again.
    """
    if uri is not None:
        _pull_one(uri, lock, name, out, force)
    elif lock or name:
        raise click.UsageError("--lock and --name need a URI.")
    else:
        _pull_locked(out, force)


def _pull_one(uri: str, lock: bool, name: str | None, out: Path | None, force: bool) -> None:
    source = parse_uri(uri)  # which checks for huggingface_hub
    from gradsnap.hub.pull import pull_golden

    read_lock()  # a bad lock file is refused before the download
    # --lock moves a branch's pin to its head. What a commit holds has no reason to move.
    pin = None if lock and not source.is_pinned else find_pin(source)
    name = choose_name(source, name, lock) if lock or out is None else ""
    destination = out or LOCK_PATH.parent / name
    pinned, digest, written = pull_golden(source, pin, destination, force)
    if lock:
        write_pin(Pin(name, str(source), pinned.revision, digest))
    _say(destination, str(pinned), written)


def _pull_locked(out: Path | None, force: bool) -> None:
    if not LOCK_PATH.exists():
        raise InputError(f"There is no {LOCK_PATH} here. Name a URI, and add --lock to start the file.")
    pins, problems = read_lock(), []
    if not pins:
        click.echo(f"{LOCK_PATH} lists no goldens. `snap pull URI --lock` adds one.")
    from gradsnap.hub.pull import pull_golden  # reading the pins has checked for huggingface_hub

    for pin in pins:
        destination = (out or LOCK_PATH.parent) / pin.name
        try:
            pinned, _, written = pull_golden(pin.pinned_uri, pin, destination, force)
        except InputError as error:
            problems.append(f"  {pin.name}: {error}")
        else:
            _say(destination, str(pinned), written)
    if problems:
        raise InputError("\n".join([f"{len(problems)} of {len(pins)} goldens were not pulled.", *problems]))


def _say(destination: Path, uri: str, written: bool) -> None:
    click.echo(f"Pulled {uri} to {destination}" if written else f"{destination} is already {uri}")
