"""The quick part of the verdict benchmark: every bug in fp32, and some honest runs of other architectures."""

import pytest
from bench_verdict import fault_golden, golden_for
from fault_catalog import CATALOG, with_distinct_twins

import gradsnap


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    return tmp_path_factory.mktemp("work")


@pytest.mark.parametrize("fault", [f for f in CATALOG if "fp32" in f.dtypes], ids=lambda fault: fault.name)
def test_a_real_bug_fails_with_its_cause_and_no_other(fault, work):
    golden = fault_golden(work, fault.golden, tuning=True, calibrate="fp32")
    *without_dropout, report = gradsnap.verify(golden, device="cpu", **fault.arguments())
    assert all(without_dropout), without_dropout
    assert (report.verdict, report.first_step) == ("fail", fault.step), report
    causes = [cause.cause for cause in report.diagnosis]
    assert fault.causes & set(causes) and not fault.wrong_causes(causes), report
    assert report.first_module == fault.module, report


@pytest.mark.parametrize("fault", with_distinct_twins(), ids=lambda fault: fault.name)
def test_its_honest_twin_passes(fault, work):
    golden = fault_golden(work, fault.golden, tuning=True, calibrate="fp32")
    reports = gradsnap.verify(golden, device="cpu", **fault.arguments(honest=True))
    assert {report.verdict for report in reports} == {"pass"}, reports


@pytest.mark.parametrize("architecture", ["gemma2", "roberta", "opt"])
def test_other_architectures_raise_no_false_alarm(architecture, work):
    golden = golden_for(work, architecture, 3, calibrate="bf16")
    matrix = {"strategy": "fsdp2:2", "dtype": "fp32,bf16", "layout": "padded,packed"}
    gradsnap.verify(golden, device="cpu", **matrix).raise_for_failure()
