"""A census's results as the tables of benchmarks/README.md."""

import runpy
from collections import Counter
from pathlib import Path

LANGUAGE = ("causal_lm", "masked_lm")
_COLUMNS = ("record", "fsdp2", "tp", "sp", "cp", "pp", "ep", "packed", "ddp", "eager")
_VERDICTS = ("pass", "fail", "refused", "traceback")
# Whether it is of language models, the run, whether only of those with a plan, and the share that must pass.
_GOALS = {
    "language models that record": (True, "record", False, 90),
    "other tasks' that record": (False, "record", False, 80),
    "language models under `fsdp2`": (True, "fsdp2", False, 97),
    "other tasks' under `fsdp2`": (False, "fsdp2", False, 97),
    "language models under `pp`": (True, "pp", False, 90),
    "language models with a plan, under `tp`": (True, "tp", True, 90),
}


def runs_of(task):
    """Only language models can be split inside, or packed."""
    return (
        ("fsdp2", "tp", "sp", "cp", "pp", "ep", "packed") if task in LANGUAGE else ("fsdp2", "ddp", "eager")
    )


def _table(header, rows):
    return [f"| {' | '.join(map(str, row))} |" for row in (header, ["---"] * len(header), *rows)] + [""]


def _goals(results):
    planned = {(r["task"], r["model"]) for r in results if r.get("plan")}
    for name, (language, run, needs_plan, goal) in _GOALS.items():
        counts = Counter(
            r["verdict"]
            for r in results
            if r["run"] == run and (r["task"] in LANGUAGE) == language
            if not needs_plan or (r["task"], r["model"]) in planned
        )
        if total := counts.total():
            yield name, *(counts[v] for v in _VERDICTS), f"{100 * counts['pass'] / total:.1f}%", f"{goal}%"


def _cell(results):
    counts = Counter(r["verdict"] for r in results)
    return f"{counts['pass']}" * bool(counts) + f" ({counts['fail']})" * bool(counts["fail"])


def _by_task(results, columns):
    for task in sorted({r["task"] for r in results}, key=lambda task: (task not in LANGUAGE, task)):
        by_run = {run: [r for r in results if (r["task"], r["run"]) == (task, run)] for run in columns}
        yield f"`{task}`", len(by_run["record"]), *map(_cell, by_run.values())


def _lists(results):
    """A FAIL is explained if transformers_faults.py has a case of that model type, for that kind of run."""
    shown = runpy.run_path(str(Path(__file__).parent.parent / "tools/transformers_faults.py"))["shown"]

    groups = {}
    for r in results:
        if r["verdict"] in ("fail", "traceback"):
            kind = "FAIL, unexplained" if r["verdict"] == "fail" else "traceback"
            kind = (
                "FAIL, transformers' own" if r["verdict"] == "fail" and shown(r["model"], r["run"]) else kind
            )
            name = r["model"] if r["task"] in LANGUAGE else f"{r['model']}:{r['task']}"
            groups.setdefault((kind, r["run"]), []).append(name)
    return [f"{kind}, {run}: {' '.join(sorted(names))}" for (kind, run), names in sorted(groups.items())]


def figures(results, total):
    done = sum(r["run"] == "record" for r in results)
    versions = sorted({f"transformers {r['transformers']} and torch {r['torch']}" for r in results})
    lines = [f"{done} of {total} architectures, with {'; '.join(versions)}.", ""]
    lines += _table(("", *_VERDICTS, "passed", "goal"), _goals(results))
    columns = [run for run in _COLUMNS if any(r["run"] == run for r in results)]
    lines += _table(("task", "types", *columns), _by_task(results, columns))
    return "\n".join([*lines, "Each cell has the passes and, in brackets, the FAILs.", "", *_lists(results)])
