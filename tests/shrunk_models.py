"""Goldens of shrunk architectures, and what a refusal to run one looks like."""

import transformers

import gradsnap


def shrunk(folder, model_type, layers=2, **changes):
    transformers.AutoConfig.for_model(model_type, **changes).save_pretrained(folder / "config")
    options = {"shrink": True, "device": "cpu", "calibrate": "fp32", "rows": 4, "max_length": 24}
    overrides = {"num_hidden_layers": layers} if layers else {}
    return gradsnap.record(folder / "golden", model=folder / "config", overrides=overrides, **options)


def refused(report, phrase):
    assert report.verdict == "error" and phrase in report.reason and "Traceback" not in report.reason, str(
        report
    )
