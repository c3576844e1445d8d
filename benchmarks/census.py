"""Take every architecture in transformers, of every task, through --shrink, a recording and each layout.

    python benchmarks/census.py OUT.jsonl [--workers N] [--seconds S] [--only TYPE,...] [--tasks TASK,...]
        [--runs RUN,...]

Each result is one line of OUT.jsonl, and a second call goes on where the first stopped. The types come in a
fixed shuffled order, so that a census cut short is a fair sample. It needs no network. `--seconds 0` only
prints the figures. Exits 1 if a run ended in a traceback, which includes a rank that hung or died.
"""

import argparse
import contextlib
import functools
import json
import multiprocessing
import os
import re
import shutil
import signal
import tempfile
import time
import traceback
import warnings
from pathlib import Path

import model_types
from census_figures import figures, runs_of

import gradsnap
from gradsnap.api.settings import Observer
from gradsnap.api.split_goldens import goldens_for_splits
from gradsnap.errors import CouldNotRun, InputError

STRATEGIES = ("fsdp2", "ddp", "tp", "sp", "cp", "pp", "ep")  # on two ranks
ALONE = {"packed": {"layout": "packed"}, "eager": {"backend": "eager"}}
RUNS = (*STRATEGIES, *ALONE)
USUAL = [run for run in RUNS if run not in ("ddp", "eager")]
_RECORD_SECONDS, _RUN_SECONDS = 150, 60
_CRASHES = ("Traceback", "Timed out", "was killed", "exited with code", "starts ranks died")
# Frames that only pass a call on, and the marks under a line.
_CLUTTER = re.compile(r'  File "[^"]*(nn/modules/module|utils/_contextlib|contextlib)\.py".*\n.*\n| *[~^]+\n')


def outcome(verdict, reason=""):
    if verdict not in ("pass", "fail"):
        verdict = "traceback" if any(sign in reason for sign in _CRASHES) else "refused"
    reason = re.sub(r'File "[^"]*/(site-packages|dist-packages|src)/', 'File "', _CLUTTER.sub("", reason))
    return {
        "verdict": verdict,
        "reason": reason if len(reason) < 6000 else f"{reason[:2000]} ... {reason[-4000:]}",
    }


def outcome_of_error(error):
    expected = isinstance(error, InputError | CouldNotRun)
    return outcome("error", str(error) if expected else "".join(traceback.format_exception(error)))


def outcome_of_report(report, notes):
    if report.verdict != "fail":
        return outcome(report.verdict, "\n".join([report.reason or "", *notes]).strip())
    failed = [tensor.name for tensor in report.tensors if tensor.status == "fail"]
    causes = "\n".join(f"{cause.cause}: {cause.evidence}" for cause in report.diagnosis)
    return outcome(
        "fail", f"{causes}\nFrom {report.first_module}, {len(failed)} tensors: {' '.join(failed[:12])}"
    )


@contextlib.contextmanager
def time_limit(seconds):
    """Recording a model has no timeout of its own."""

    def stop(number, frame):
        raise CouldNotRun(f"Timed out after {seconds} s.")

    before = signal.signal(signal.SIGALRM, stop)
    signal.alarm(seconds)
    try:
        yield
    finally:
        signal.alarm(0)
        signal.signal(signal.SIGALRM, before)


def has_plan(golden):
    """Whether transformers has a tensor-parallel plan for the model's layers."""
    import transformers

    config = json.loads((golden / "manifest.json").read_text())["task"]["config"]
    config = transformers.PreTrainedConfig._decode_special_floats(config)
    text = transformers.CONFIG_MAPPING[config["model_type"]].from_dict(config).get_text_config(decoder=True)
    return any("*" in name for name in text.base_model_tp_plan or ())


def record(architecture, folder, rows):
    (folder / "config").mkdir(parents=True, exist_ok=True)
    (folder / "config" / "config.json").write_text(json.dumps(model_types.default_config(*architecture)))
    try:
        if not (folder / "golden").exists():
            options = {"shrink": True, "device": "cpu", "calibrate": "fp32", "rows": rows}
            with time_limit(_RECORD_SECONDS):
                gradsnap.record(folder / "golden", model=folder / "config", **options)
        return outcome("pass") | {"plan": has_plan(folder / "golden")}
    except Exception as error:
        return outcome_of_error(error)


def verify(folder, runs):
    """The outcome of each. Strategies go in one matrix, which shares its ranks, unless they need other splits."""
    options, reports = ALONE.get(runs[0], {"strategy": runs, "nproc": 2}) | {"device": "cpu"}, []
    notes = []  # such as why a split's golden could not be recorded
    try:
        with time_limit(_RECORD_SECONDS):
            matrices = goldens_for_splits(folder / "golden", options, Observer(on_note=notes.append))
        for golden, matrix in matrices:
            reports += gradsnap.verify(golden, timeout=_RUN_SECONDS, **matrix)
    except Exception as error:
        return dict.fromkeys(runs, outcome_of_error(error))
    return {
        runs[0] if runs[0] in ALONE else report.strategy: outcome_of_report(report, notes)
        for report in reports
    }


def examine(args, item):
    import torch
    import transformers

    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    (task, model_type, _), runs = item
    facts = {
        "model": model_type,
        "task": task,
        "transformers": transformers.__version__,
        "torch": torch.__version__,
    }
    folder, lines = args.folder / task / model_type, []

    def note(started, results):
        seconds = round((time.monotonic() - started) / len(results), 1)
        lines.extend(facts | {"run": run, **result, "seconds": seconds} for run, result in results.items())

    note(time.monotonic(), {"record": record(item[0], folder, args.rows)})
    groups = ([run for run in runs if run in STRATEGIES], *([run] for run in runs if run in ALONE))
    for group in filter(None, groups) if lines[0]["verdict"] == "pass" else ():
        note(time.monotonic(), verify(folder, group))
    # All at once, so that a census cut short has every run of the types that it has.
    with args.out.open("ab", buffering=0) as file:
        file.write("".join(f"{json.dumps(line)}\n" for line in lines).encode())
    if not args.keep:
        shutil.rmtree(folder)


def read_results(path):
    """The latest result of each task, model type and run."""
    results = {}
    for line in path.read_text().splitlines() if path.exists() else ():
        with contextlib.suppress(json.JSONDecodeError):  # a line that a deadline cut short
            result = json.loads(line)
            results[result["task"], result["model"], result["run"]] = result
    return results


def left_to_do(architectures, runs, results):
    for architecture in architectures:
        task, model_type, _ = architecture
        missing = [run for run in runs_of(task) if run in runs and (task, model_type, run) not in results]
        recorded = results.get((task, model_type, "record"))
        if recorded is None or (recorded["verdict"] == "pass" and missing):
            yield architecture, missing


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    names = functools.partial(str.split, sep=",")
    parser.add_argument("out", type=Path)
    parser.add_argument("--workers", type=int, default=1, help="one for each core")
    parser.add_argument("--seconds", type=float, help="stop after this long, and summarize what there is")
    parser.add_argument("--only", type=names, default=[], help="these model types")
    parser.add_argument(
        "--tasks", type=names, default=model_types.TASKS, help=f"of {','.join(model_types.TASKS)}"
    )
    parser.add_argument("--runs", type=names, default=USUAL, help=f"{','.join(USUAL)}; also ddp and eager")
    parser.add_argument("--rows", type=int, default=5, help="of the built-in batch")
    parser.add_argument("--keep", type=Path, help="keep the goldens here, and reuse those that are there")
    args, started = parser.parse_args(arguments), time.monotonic()
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    every = model_types.architectures()
    known = {*RUNS, *model_types.TASKS, *(model_type for _, model_type, _ in every)}
    if unknown := {*args.only, *args.tasks, *args.runs} - known:
        parser.error(f"unknown model type, task or run: {', '.join(sorted(unknown))}")
    chosen = [each for each in every if each[0] in args.tasks and (each[1] in args.only or not args.only)]
    todo = list(left_to_do(chosen, args.runs, read_results(args.out)))
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        args.folder = args.keep or Path(scratch)
        if args.workers == 1 and args.seconds is None:
            for item in todo:
                examine(args, item)
        elif todo and args.seconds != 0:
            with multiprocessing.get_context("spawn").Pool(args.workers) as pool:
                pending = pool.map_async(functools.partial(examine, args), todo, chunksize=1)
                with contextlib.suppress(multiprocessing.TimeoutError):
                    pending.get(args.seconds and max(0, started + args.seconds - time.monotonic()))
    wanted = {each[:2] for each in chosen}
    results = [result for key, result in read_results(args.out).items() if key[:2] in wanted]
    print(figures(results, len(wanted)))
    return int(any(result["verdict"] == "traceback" for result in results))


if __name__ == "__main__":
    raise SystemExit(main())
