"""A short pass through every dependency. `make test-floors` runs it on their oldest versions."""

import importlib.metadata
import random

import pyarrow
import pytest
from architectures import write_config
from floors import floors
from hub_support import PULLED, URI, content, hub, ok, refusing  # noqa: F401
from packaging.version import Version
from pyarrow import parquet
from support import ESM, LLAMA, snap

import gradsnap


@pytest.mark.parametrize(("name", "floor"), floors().items())
def test_the_floor_is_what_is_installed(name, floor):
    assert Version(importlib.metadata.version(name)) == Version(floor)


@pytest.mark.parametrize("golden", [LLAMA, ESM], ids=["llama", "esm"])
def test_goldens_from_the_newest_versions_verify(golden):
    matrix = {"strategy": "fsdp2,tp,cp,pp", "nproc": 2, "layout": "packed", "device": "cpu"}
    gradsnap.verify(golden, strict=True, **matrix).raise_for_failure()


def test_recording_from_parquet_and_every_report(tmp_path):
    generator, golden = random.Random(0), tmp_path / "golden"
    rows = [generator.choices(range(5, 100), k=length) for length in (5, 9, 12, 7)]
    parquet.write_table(pyarrow.table({"input_ids": rows}), tmp_path / "rows.parquet")
    model = write_config(tmp_path / "model", "mixtral", num_hidden_layers=1)
    ok(
        "record",
        "--model",
        model,
        "--data",
        tmp_path / "rows.parquet",
        "--calibrate",
        "fp32",
        "--out",
        golden,
    )
    reports = [word for kind in ("html", "junit", "json") for word in (f"--{kind}", tmp_path / kind)]
    assert "1 passed" in ok("verify", golden, "--save", tmp_path / "saved", *reports)
    ok("diff", golden, *(tmp_path / "saved").iterdir())


def test_the_hub(hub):  # noqa: F811
    ok("push", LLAMA, URI)
    snap("pull", f"{URI}-absent").refused("no golden is there")
    ok("pull", URI, "--lock")
    assert content(PULLED) == content(LLAMA)
    hub.inject("HEAD", refusing(429, "Too many", headers={"RateLimit": '"resolvers";r=0;t=42'}))
    snap("pull", f"{URI}-other").refused("rate limit", "in 42 s")
