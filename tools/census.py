"""Take every causal and masked model type in transformers through --shrink, a recording and each layout.

    python tools/census.py OUT.jsonl [--workers N] [--seconds S] [--only TYPE,...] [--runs RUN,...]

Each result is one line of OUT.jsonl, and a second call goes on where the first stopped. The types come in a
fixed shuffled order, so that a census cut short is a fair sample. It needs no network.
Exits 1 if a run ended in a traceback, which includes a rank that hung or died.
"""

import argparse
import contextlib
import functools
import json
import multiprocessing
import os
import tempfile
import time
import traceback
import warnings
import zlib
from collections import Counter
from pathlib import Path

import gradsnap
from gradsnap.errors import CouldNotRun, InputError

RUNS = {
    "packed": {"layout": "packed"},
    **{name: {"strategy": name, "nproc": 2} for name in ("fsdp2", "tp", "sp", "cp", "pp", "ep")},
}
GOALS = {"record": 90, "fsdp2": 97, "pp": 90, "tp, with a plan": 90}
VERDICTS = ("pass", "fail", "refused", "traceback")


def model_types():
    """Each type's task and class. A type that has both heads is masked, unless that makes it an encoder-decoder."""
    from transformers.models.auto import modeling_auto as auto

    found = {name: ("causal_lm", cls) for name, cls in auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.items()}
    for name, cls in auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES.items():
        if name not in found or not cls.endswith("ConditionalGeneration"):
            found[name] = ("masked_lm", cls)
    return dict(sorted(found.items(), key=lambda item: zlib.crc32(item[0].encode())))


def write_default_config(model_type, folder):
    """The full-size config that transformers gives this type. Returns whether a plan splits its layers."""
    import transformers

    task, _ = model_types()[model_type]
    try:
        config = transformers.CONFIG_MAPPING[model_type]()
    except Exception as error:
        raise InputError(f"transformers has no default config for it: {error}") from None
    config.architectures = ["ForCausalLM" if task == "causal_lm" else "ForMaskedLM"]
    config.is_encoder_decoder = False  # as the decoder's own class saves it
    config.save_pretrained(folder)
    return any("*" in name for name in config.get_text_config(decoder=True).base_model_tp_plan or ())


def outcome(verdict, reason):
    if verdict not in ("pass", "fail"):
        crashed = any(sign in reason for sign in ("Traceback", "Timed out", "was killed", "exited with code"))
        verdict = "traceback" if crashed else "refused"
    return {
        "verdict": verdict,
        "reason": reason if len(reason) < 2000 else f"{reason[:300]} ... {reason[-1700:]}",
    }


def record(model_type, folder, rows):
    plan = None
    try:
        plan = write_default_config(model_type, folder / "config")
        if not (folder / "golden").exists():
            options = {"shrink": True, "device": "cpu", "calibrate": "fp32", "rows": rows}
            gradsnap.record(folder / "golden", model=folder / "config", **options)
    except (InputError, CouldNotRun) as error:
        return outcome("error", str(error)) | {"plan": plan}
    except Exception:
        return outcome("error", traceback.format_exc()) | {"plan": plan}
    return outcome("pass", "") | {"plan": plan}


def verify(folder, run):
    try:
        (report,) = gradsnap.verify(folder / "golden", device="cpu", timeout=120, **RUNS[run])
    except Exception:
        return outcome("error", traceback.format_exc())
    if report.verdict != "fail":
        return outcome(report.verdict, report.reason or "")
    failed = [tensor.name for tensor in report.tensors if tensor.status == "fail"]
    causes = [cause.cause for cause in report.diagnosis]
    return outcome(
        "fail", f"{causes} from {report.first_module}: {len(failed)} tensors, such as {failed[:3]}"
    )


def examine(args, item):
    import torch
    import transformers

    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    model_type, runs = item
    facts = {"model": model_type, "task": model_types()[model_type][0]}
    facts |= {"transformers": transformers.__version__, "torch": torch.__version__}
    for run in ("record", *runs):
        folder, started = args.keep / model_type, time.monotonic()
        result = record(model_type, folder, args.rows) if run == "record" else verify(folder, run)
        with args.out.open("a") as file:
            line = facts | {"run": run, **result, "seconds": round(time.monotonic() - started, 1)}
            file.write(json.dumps(line) + "\n")
        if run == "record" and result["verdict"] != "pass":
            break


def read_results(path):
    """The latest result of each model and run."""
    results = {}
    for line in path.read_text().splitlines() if path.exists() else ():
        with contextlib.suppress(json.JSONDecodeError):  # a line that a deadline cut short
            result = json.loads(line)
            results[result["model"], result["run"]] = result
    return results


def summary(results, total):
    rows = {run: [r for r in results.values() if r["run"] == run] for run in ("record", *RUNS)}
    rows["tp, with a plan"] = [r for r in rows["tp"] if results[r["model"], "record"]["plan"]]
    lines = [f"{len(rows['record'])} of {total} model types", ""]
    lines += [f"| run | {' | '.join(VERDICTS)} | passed | goal |", "| --- " * 7 + "|"]
    for run, found in rows.items():
        if counts := Counter(result["verdict"] for result in found):
            share, goal = (
                f"{100 * counts['pass'] / len(found):.1f}%",
                f"{GOALS[run]}%" if run in GOALS else "",
            )
            lines.append(f"| {run} | {' | '.join(str(counts[v]) for v in VERDICTS)} | {share} | {goal} |")
    lines.append("")
    for verdict in ("fail", "traceback"):
        for run in ("record", *RUNS):
            if names := sorted(result["model"] for result in rows[run] if result["verdict"] == verdict):
                lines.append(f"{verdict}, {run}: {' '.join(names)}")
    return "\n".join(lines)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    names = functools.partial(str.split, sep=",")
    parser.add_argument("out", type=Path)
    parser.add_argument("--workers", type=int, default=1, help="each starts two ranks")
    parser.add_argument("--seconds", type=float, help="stop after this long, and summarize what there is")
    parser.add_argument("--only", type=names, help="these model types")
    parser.add_argument("--runs", type=names, default=list(RUNS), help=f"of {','.join(RUNS)}")
    parser.add_argument("--rows", type=int, default=5, help="of the built-in batch")
    parser.add_argument("--keep", type=Path, help="keep the goldens here, and reuse those that are there")
    args, started = parser.parse_args(arguments), time.monotonic()
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    known, results = model_types(), read_results(args.out)
    if unknown := {*(args.only or ())} - known.keys() | {*args.runs} - RUNS.keys():
        parser.error(f"unknown model type or run: {', '.join(sorted(unknown))}")
    types, todo = args.only or list(known), []
    for name in types:
        recorded = results.get((name, "record"), {"verdict": "pass"})["verdict"] == "pass"
        if recorded and (runs := [run for run in args.runs if (name, run) not in results]):
            todo.append((name, runs))
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        args.keep, work = args.keep or Path(scratch), functools.partial(examine, args)
        if args.workers == 1 and args.seconds is None:
            for item in todo:
                work(item)
        else:
            with multiprocessing.get_context("spawn").Pool(args.workers) as pool:
                pending = pool.map_async(work, todo, chunksize=1)
                with contextlib.suppress(multiprocessing.TimeoutError):
                    pending.get(
                        None if args.seconds is None else max(0, started + args.seconds - time.monotonic())
                    )
    results = {key: result for key, result in read_results(args.out).items() if key[0] in types}
    print(summary(results, len(types)))
    return int(any(result["verdict"] == "traceback" for result in results.values()))


if __name__ == "__main__":
    raise SystemExit(main())
