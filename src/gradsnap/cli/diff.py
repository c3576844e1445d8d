"""snap diff"""

from typing import Any

import click

from gradsnap.cli.options import DEVICE, report_options, rule_options, take_report_files, take_rule


@click.command()
@click.argument("golden")
@click.argument("other")
@click.option("--dtype", help="The precision that made OTHER. Default: what it notes itself, or fp32.")
@click.option("--device", type=DEVICE, help="The kind of device that made OTHER, if you know.")
@rule_options
@report_options
def diff(golden: str, other: str, dtype: str | None, device: str | None, **options: Any) -> int:
    """Compare a golden with another, or with a safetensors file. Runs no model.

    The file's keys are loss, logits and grad/<parameter name>.
    """
    from gradsnap.api.diffing import diff_against
    from gradsnap.reports.output import Output

    with Output(take_report_files(options)) as output:
        report = diff_against(golden, other, dtype, device, take_rule(options))
        output.report(report)
        return output.finish([report])
