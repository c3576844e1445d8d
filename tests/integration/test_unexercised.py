"""The built-in batch reaches what it cheaply can, and every report lists what was not reached or not run."""

import json
import os
from pathlib import Path

import pytest
import torch
from architectures import write_config
from support import LLAMA, snap

import gradsnap
from gradsnap.golden.parsing import read_manifest
from gradsnap.reports import github
from gradsnap.sources.builtin.tasks import config_lengths as reach

QUICK = {"device": "cpu", "calibrate": "fp32"}
FORMATS = ("json", "junit", "markdown", "html")


def record(folder, architecture, config=None, **options):
    model = write_config(folder / "config", architecture, **{"num_hidden_layers": 2} | (config or {}))
    return gradsnap.record(folder / "golden", model=model, **QUICK | options)


def listed(golden):
    return " ".join(read_manifest(Path(golden)).unexercised)


def checked(golden, model, batch):
    output = model(**batch)
    output.loss.backward()
    return golden.check(model, loss=output.loss, logits=output.logits)


@pytest.fixture(scope="module")
def windowed(tmp_path_factory):
    config = {"sliding_window": 100, "attention_dropout": 0.1}
    return record(tmp_path_factory.mktemp("windowed"), "mistral", config)


def test_a_dropped_window_fails_by_default(windowed):
    model = windowed.build_model()
    assert checked(windowed, model, windowed.batch()).passed and "sliding_window" not in listed(windowed)
    model = windowed.build_model()
    model.config.sliding_window = None
    assert checked(windowed, model, windowed.batch()).verdict == "fail"


def test_the_batch_has_rows_without_targets_and_a_very_short_one(windowed, tmp_path):
    for golden in (windowed, record(tmp_path, "esm")):
        batch = golden.batch()
        lengths, targets = batch["attention_mask"].sum(1), (batch["labels"] != -100).sum(1)
        assert list(batch) == ["input_ids", "attention_mask", "labels"]
        assert lengths.min() == 2 and (targets == 0).sum() == 2 and targets[lengths.argmax()] > 0
        assert len(set(lengths.tolist())) == 19 and lengths.sort().values[-2] < 63


def test_a_window_that_is_dear_to_cross_is_listed(tmp_path):
    golden = record(tmp_path, "mistral", {"sliding_window": 4096, "max_position_embeddings": 8192}, rows=4)
    assert golden.batch()["labels"].shape[1] == 63
    assert "No row crosses sliding_window=4096" in listed(golden) and "--max-length 5121" in listed(golden)
    assert "Positions reach 62 of the model's 8192" in listed(golden) and "Dropout" not in listed(golden)


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"sliding_window": 99, "use_sliding_window": False}, {}),
        ({"sliding_window": 99, "layer_types": ["full_attention"]}, {}),
        ({"sliding_window": 512, "max_position_embeddings": 512}, {}),
        ({"attention_chunk_size": 99, "layer_types": ["chunked_attention"]}, {"attention_chunk_size": 99}),
        ({"local_attention": 128, "chunk_size": 256}, {"local_attention": 65, "chunk_size": 256}),
    ],
)
def test_only_windows_in_use_count(config, expected):
    assert reach.windows(config) == expected


def test_every_format_lists_what_was_unexercised_and_what_was_left_out(windowed, tmp_path):
    flags = [word for name in FORMATS for word in (f"--{name}", tmp_path / name)]
    result = snap("verify", os.fspath(windowed), "--dtype", "fp32,fp8", "--device", "cpu", *flags)
    assert result.code == 0 and "2 unexercised" in result.output and "1 passed; 1 left out" in result.output
    reports = gradsnap.verify(windowed, dtype="fp32,fp8", device="cpu")
    for text in (result.output, str(reports), *((tmp_path / name).read_text() for name in FORMATS)):
        assert "attention_dropout=0.1" in text and "--position-offset" in text and "fp8 needs" in text
    assert json.loads((tmp_path / "json").read_text())["left_out"] == reports.left_out
    assert "fp8 needs" in repr(reports) and "fp8 needs" in github.annotations(reports)[0]
    assert "left out" not in str(gradsnap.verify(LLAMA, device="cpu")).lower()


def test_an_offset_reaches_a_bug_that_only_long_positions_show(tmp_path):
    def with_rounded_positions(golden):
        model = golden.build_model()
        model.model.rotary_emb.register_forward_pre_hook(
            lambda module, args, kwargs: (args, {"position_ids": kwargs["position_ids"].bfloat16().long()}),
            with_kwargs=True,
        )
        return checked(golden, model, golden.batch())

    config = {"max_position_embeddings": 4096}
    assert with_rounded_positions(record(tmp_path / "near", "llama", config, rows=5)).passed
    far = record(tmp_path / "far", "llama", config, rows=5, position_offset=4031)
    assert with_rounded_positions(far).verdict == "fail" and "Positions" not in listed(far)
    assert checked(far, far.build_model(), far.batch()).passed
    for sample in far.samples():
        assert torch.equal(sample["position_ids"], 4031 + torch.arange(len(sample["input_ids"])))


@pytest.mark.parametrize(
    ("architecture", "strategies"), [("opt", "ddp,cp"), ("roberta", "cp,pp"), ("llama", "sp,pp")]
)
def test_an_offset_holds_under_layouts_and_strategies(tmp_path, architecture, strategies):
    golden = record(tmp_path, architecture, rows=5, max_length=15, position_offset=239)
    matrix = {"strategy": strategies, "layout": "padded,packed", "nproc": 2, "pack_multiple": 8}
    gradsnap.verify(golden, device="cpu", **matrix).raise_for_failure()


def test_rows_past_a_table_of_positions_are_refused(tmp_path):
    def attempt(architecture, *flags):
        model = write_config(
            tmp_path / architecture, architecture, num_hidden_layers=1, max_position_embeddings=32
        )
        return snap(
            "record", "--model", model, "--out", tmp_path / "out", "--calibrate", "fp32", "--rows", 2, *flags
        )

    attempt("bert", "--max-length", 40).refused("32 positions", "--max-length 30")
    attempt("roberta", "--max-length", 32).refused("32 positions")
    attempt("llama", "--max-length", 10, "--position-offset", 25).refused("--position-offset 20")
    assert attempt("llama", "--max-length", 40).code == 0  # rotary positions have no table
