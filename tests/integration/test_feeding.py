"""A command whose layout gives it other samples or draws is judged on its own data, and then fed the golden's."""

import functools
import socket

import pytest
from support import ROOT
from warm_launcher import serve

import gradsnap
from gradsnap.api.settings import Matrix, Observer, Settings
from gradsnap.api.verifying import verify_matrices
from gradsnap.sources.command import footprint

SCRIPT = ROOT / "tests" / "scripts" / "loaders.py"


@pytest.fixture(scope="module")
def check(tmp_path_factory):
    """From the reference's words and the candidate's, which begin with its number of ranks, to the report."""
    with serve() as on:

        @functools.cache
        def golden(words):
            folder = tmp_path_factory.mktemp("golden")
            return gradsnap.record(folder, command=on(1, SCRIPT, *words.split()), calibrate="fp32", steps=3)

        def verify(reference, candidate, **options):
            ranks, *words = candidate.split()
            command = on(ranks, SCRIPT, reference.split()[0], *words)
            (report,) = gradsnap.verify(golden(reference), command=command, timeout=200, **options)
            return report

        yield verify


@pytest.mark.parametrize(
    ("reference", "candidate"),
    [
        ("stream 8 1 peek", "2 2 2 peek prefetch validate"),
        ("masked 2 4", "2 4 1"),
        ("masked 2 4", "2 8 1 context_parallel"),
        ("masked 4 2 packed positions", "2 2 2 packed positions"),
        ("masked 8 1 by_tokens", "2 2 2 by_tokens"),
        ("masked 24 1 by_tokens longest_first", "1 12 2 by_tokens longest_first"),
        ("diffusion 8 1", "2 2 2 recompute"),
        ("diffusion 8 1", "2 4 1 sampler"),
    ],
)
def test_another_layout_is_fed_at_its_loader_and_passes(check, reference, candidate):
    report = check(reference, candidate)
    assert report.passed and "the loader" in " ".join(report.unexercised), str(report)
    assert report.detectable_scale_error < 1e-5


def test_a_fed_runs_two_precisions_go_side_by_side_unless_they_meet(tmp_path, monkeypatch):
    monkeypatch.setattr(footprint, "usable_cores", lambda: 4)
    with serve() as on, socket.create_server(("127.0.0.1", 0)) as free:
        gradsnap.record(tmp_path, command=on(1, SCRIPT, "stream", 8, 1), calibrate="bf16", steps=2)
        matrix, port = (
            Matrix(str(tmp_path), {"command": on(2, SCRIPT, "stream", 4, 1, "bf16")}),
            free.getsockname()[1],
        )
        free.close()
        for fixed_port in ("", str(port)):
            monkeypatch.setenv("FIXED_PORT", fixed_port)
            progress = []
            reports = verify_matrices([matrix], Settings(), Observer(on_start=progress.append))
            assert [(report.verdict, report.dtype) for report in reports] == [
                ("pass", "bf16-mixed"),
                ("pass", "fp32"),
            ]
            assert any("one at a time" in line for line in progress) == bool(fixed_port)


def test_with_no_loader_only_the_draws_are_fed(check):
    report = check("diffusion 4 2 no_loader clean_target", "2 4 1 no_loader clean_target")
    assert report.passed and "random draws were put in" in str(report) and "the loader" not in str(report), (
        str(report)
    )


def test_the_references_own_layout_is_not_fed(check):
    for reference in ("masked 2 4", "diffusion 8 1"):
        report = check(reference, reference.replace(reference.split()[0], "1"))
        assert report.passed and "the loader" not in str(report) and not report.notes, str(report)


@pytest.mark.parametrize(
    ("reference", "candidate", "cause", "phrase"),
    [
        ("stream 8 1 peek", "2 4 1 unsharded", "shared_rows", "ranks had the same rows"),
        ("stream 8 1 peek", "2 8 1", "batch_size", "the step has 16 rows"),
        ("stream 8 1 peek", "2 4 1 longer", "other_rows", "in the shape [16], and the golden's in [12]"),
        ("stream 8 1 peek", "2 4 1 int32", "other_rows", "in int32, and the golden's in int64"),
        ("stream 8 1 peek", "1 4 2 workers", "shared_rows", "samples come again"),
        ("masked 2 4", "2 4 1 mean_of_means", "normalisation", "a mean of means"),
        ("masked 2 4", "2 4 1 no_broadcast", "replicas", "before the first step"),
        ("masked 4 2 packed positions", "2 4 2 packed positions", "batch_size", "tokens on average"),
        ("masked 8 1 by_tokens", "2 4 2 by_tokens", "batch_size", "tokens on average"),
        ("masked 8 1 by_tokens", "2 2 2 by_tokens mean_of_means", "normalisation", "a mean of means"),
        ("diffusion 8 1", "2 4 1 sampler seed_by_rank", "shared_rows", "shuffle differently"),
        ("diffusion 8 1", "2 4 1 sampler epoch_by_rank", "shared_rows", "shuffle differently"),
        ("diffusion 8 1", "2 4 1 one_seed", "draws", "their draws are equal"),
        ("diffusion 8 1", "2 4 1 other_rate", "draws", "with p=0.5, and the reference with p=0.75"),
    ],
)
def test_feeding_hides_no_bug(check, reference, candidate, cause, phrase):
    report = check(reference, candidate)
    assert (report.verdict, report.diagnosis[0].cause) == ("fail", cause), str(report)
    assert phrase in report.diagnosis[0].evidence, str(report)


@pytest.mark.parametrize(
    ("reference", "candidate"),
    [
        ("stream 8 1 peek", "2 4 1 unshifted"),
        ("diffusion 8 1", "2 4 1 clean_target"),
        ("diffusion 8 1", "2 4 1 recompute new_masks"),
    ],
)
def test_a_bug_after_the_loader_fails_though_it_is_fed(check, reference, candidate):
    report = check(reference, candidate)
    assert report.verdict == "fail" and "other_rows" not in [cause.cause for cause in report.diagnosis], (
        report
    )


def test_samples_that_cannot_be_fed_could_not_run(check):
    forbidden, packed = check("masked 2 4", "2 4 1", feed=False), check("masked 2 4", "2 4 1 packed")
    assert forbidden.verdict == packed.verdict == "error", (forbidden, packed)
    assert "--no-feed forbids it" in forbidden.reason and "cu_seqlens" in packed.reason
