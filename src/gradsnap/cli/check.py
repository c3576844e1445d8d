"""snap check"""

import dataclasses
import functools
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from gradsnap.api.settings import Observer
from gradsnap.cli.options import PATH, TakesCommand, take_report_files
from gradsnap.cli.record import make_request, record
from gradsnap.cli.verify import verify, verify_options
from gradsnap.errors import InputError
from gradsnap.reports.matrix import LeftOut, Reports
from gradsnap.reports.report import Report
from gradsnap.sources.builtin.matrix import check_options
from gradsnap.sources.builtin.recording.request import Request

if TYPE_CHECKING:
    from gradsnap.hunt.variations import Variations

# A flag that both commands have is the candidate's. Those of `_BOTH` serve the recording too.
_VERIFYING = [parameter for parameter in verify.params if parameter.name != "goldens"]
_TAKEN = {"out", "from_golden", *(parameter.name for parameter in _VERIFYING)}
_RECORDING = [parameter for parameter in record.params if parameter.name not in _TAKEN]
_NOT_LAYOUT = ("timeout", "allow_skip", "require_gpus", "save", "rtol", "atol", "exact", "strict")
_BOTH = ("case", "optimizer", "device", "trust_remote_code")


@click.command(cls=TakesCommand, params=[*_RECORDING, *_VERIFYING])
@click.option("--reference", metavar="'COMMAND'", help="The training command that you trust.")
@click.option("--keep", type=PATH, metavar="DIR", help="Keep the golden here.")
@click.pass_context
def check(context: click.Context, keep: Path | None, force: bool, config: Path | None, **options: Any) -> int:
    """Record a golden in a scratch folder, and verify it.

    \b
    snap check --reference 'python train.py --batch 16' -- torchrun --nproc-per-node 8 train.py --batch 2
    snap check --model MODEL --strategy fsdp2,tp --nproc 2
    """
    from gradsnap.api.recording import record_golden
    from gradsnap.api.reference_goldens import ReferenceGoldens
    from gradsnap.api.split_goldens import goldens_for_splits
    from gradsnap.api.verifying import check_verify_options
    from gradsnap.reports.output import Output
    from gradsnap.sources.command.command import Command
    from gradsnap.sources.command.sandbox.scratch import scratch_folder, scratch_parent

    request, files = _take_request(options), take_report_files(options)
    layout = {name: options[name] for name in options if name not in _NOT_LAYOUT}
    check_options(layout)  # now, and not after the recording
    check_verify_options(layout)
    with Output(files) as output, scratch_folder(scratch_parent()) as scratch:
        golden = str(keep or Path(scratch, "golden"))
        if options["vary"]:
            rerun = None if keep else functools.partial(_rerun, context.meta["arguments"])
            references = ReferenceGoldens(request, Path(golden), force, rerun)
            observer = Observer(
                output.note, output.progress, output.report, output.combination, output.finish
            )
            return output.finish(verify_options((golden,), config, options, observer, references))
        manifest, _ = record_golden(request, Path(golden), force, output.progress)
        for warning in manifest.warnings:
            output.note(warning)
        again = Command(["snap", "check", *context.meta["arguments"]]).shown

        def renamed(report: Report) -> Report:
            """The scratch folder will be gone."""
            name = request.model or request.case or "reference"
            name += report.golden.removeprefix(golden).replace("-split", " split=")
            changes: dict[str, Any] = {
                "id": report.id.replace(report.golden, name),
                "golden": name,
                "rerun": again,
            }
            return report if keep else dataclasses.replace(report, **changes)

        left_out: list[str] = []

        def note(text: str) -> None:
            if isinstance(text, LeftOut):
                left_out.append(text)
            output.note(text)

        observer = Observer(note, output.progress, lambda report: output.report(renamed(report)))
        matrices = [(Path(golden), options)]
        if request.split is None:
            matrices = goldens_for_splits(Path(golden), options, observer, replace=force)
        reports = [
            r for path, own in matrices for r in verify_options((str(path),), config, dict(own), observer)
        ]
        return output.finish(Reports(map(renamed, reports), list(dict.fromkeys(left_out))))


def _rerun(arguments: list[str], variations: "Variations", combination: tuple[int, ...]) -> str:
    """The `snap check` that repeats one combination: these arguments, with the values filled in."""
    from gradsnap.sources.command.command import Command

    end = arguments.index("--")
    words, ours = ["snap", "check"], iter(arguments[:end])
    for word in ours:
        name, equals, value = word.partition("=")
        if name in ("--vary", "--reference", "--resume"):
            value = value if equals else next(ours)
            if name != "--vary":
                words += [name, variations.fill(Command(value), combination).typed]
        elif name != "--every":
            words.append(word)
    command = variations.fill(Command(arguments[end + 1 :]), combination)
    return Command([*words, "--", *([command.typed] if command.is_shell else map(str, command.given))]).shown


def _take_request(options: dict[str, Any]) -> Request:
    reference = options.pop("reference")
    if (reference is None) != (options["command"] is None) or not (
        reference or options["model"] or options["case"]
    ):
        raise InputError(
            "Give --reference 'COMMAND' and another command after --; or --model or --case, and none."
        )
    recording = {
        parameter.name: options.pop(parameter.name) for parameter in _RECORDING if parameter.name in options
    }
    recording |= {name: options[name] for name in _BOTH}
    # Only the noise that the runs need. A command's dtype is not known until it has run.
    recording["calibrate"] = recording["calibrate"] or options["dtype"] or (None if reference else "fp32")
    return make_request(
        recording | ({"command": reference, "timeout": options["timeout"]} if reference else {})
    )
