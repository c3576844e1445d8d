"""The report of a command's launch."""

from typing import Any

from gradsnap.golden.reader import Reader
from gradsnap.judge.dtypes import dtype_name
from gradsnap.judge.judge import Judgement, judge
from gradsnap.judge.rules import Rule
from gradsnap.observe.run import Run
from gradsnap.reports.building import build_report
from gradsnap.reports.dropout_report import dropout_report
from gradsnap.reports.report import Report
from gradsnap.sources.command.supervisor import Launch


def report_of(
    launch: Launch, runs: list[Run], reader: Reader, rule: Rule, dtype: str | None, fields: dict[str, Any]
) -> tuple[Report, Judgement]:
    """`runs` are the launch's, and that of any which resumed from it. `dtype` is the one that the user gave."""
    starts, runs[-1].dtype = launch.records(0), dtype
    fields = fields | {"nproc": len(starts), "environment": starts[0].environment}
    judgement = judge(reader, runs, rule)
    return build_report(judgement, **fields), judgement


def report_with_dropout(launch: Launch, fields: dict[str, Any]) -> Report:
    ranks, start = [step.record for step in launch.records(1)], launch.records(0)[0]
    fields = fields | {"nproc": len(ranks), "device": start.device}
    fields |= dict.fromkeys(("dtype", "observed_dtype"), dtype_name(ranks[0].precision))
    return dropout_report(ranks, environment=start.environment, **fields)
