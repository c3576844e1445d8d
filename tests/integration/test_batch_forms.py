"""Whatever form a batch has, a correct layout never fails, and a bug does."""

import pytest
from support import ROOT
from warm_launcher import serve

import gradsnap

SCRIPT = ROOT / "tests" / "scripts" / "batch_forms.py"


@pytest.fixture(scope="module")
def on():
    with serve() as launcher:
        yield launcher


@pytest.fixture
def against(on, tmp_path):
    """Records a form on one rank. Gives a function from a candidate's layout to its report."""

    def record(form, *words):
        gradsnap.record(
            tmp_path, command=on(1, SCRIPT, form, 8, 1, *words), calibrate="fp32", steps=2, force=True
        )
        return lambda ranks, *layout: gradsnap.verify(
            tmp_path, command=on(ranks, SCRIPT, form, *layout, *words)
        )[0]

    return record


def has_only_its_scale_wrong(report):
    return (report.verdict, [found.cause for found in report.diagnosis]) == ("fail", ["scale"])


@pytest.mark.parametrize("form", ["prompt", "captions", "noise", "target"])
def test_a_run_is_fed_though_the_models_first_input_is_the_goldens(against, form):
    verify = against(form)
    assert (report := verify(2, 4, 1)).passed, str(report)
    assert has_only_its_scale_wrong(report := verify(1, 4, 2, "scaled")), str(report)


@pytest.mark.parametrize("form", ["teacher", "own_labels"])
def test_a_call_before_training_has_the_goldens_weights(against, form):
    verify = against(form)
    assert (report := verify(2, 4, 1, "blocks", "other_start")).passed, str(report)
    assert has_only_its_scale_wrong(report := verify(1, 8, 1, "scaled", "other_start")), str(report)


def test_noise_that_comes_again_is_not_fed_away(against):
    verify = against("prompt")
    for layout in ((1, 8, 1), (1, 4, 2)):
        report = verify(*layout, "reseeds")
        assert (report.verdict, report.diagnosis[0].cause) == ("fail", "draws"), str(report)
    assert (report := against("prompt", "reseeds")(1, 4, 2)).passed, str(report)


def test_noise_of_rarer_distributions_is_replayed(against):
    assert (report := against("target", "rare")(2, 4, 1)).passed, str(report)


@pytest.mark.parametrize("word", ["numpy", "twice", "permuted"])
def test_noise_that_cannot_be_replayed_could_not_run(against, word):
    verify = against("target", word)
    report = verify(2, 4, 1)
    assert report.verdict == "error" and "cannot replay" in report.reason, str(report)
    assert has_only_its_scale_wrong(report := verify(1, 8, 1, "scaled")), str(report)


@pytest.mark.parametrize(("form", "word"), [("target", "numpy"), ("list", "blocks")])
def test_a_wrong_setting_is_the_cause_where_other_differences_prove_nothing(against, form, word):
    report = against(form, word)(2, 4, 1, "faster")
    assert (report.verdict, [found.cause for found in report.diagnosis]) == ("fail", ["optimizer"]), str(
        report
    )
    assert report.location.phase == "update" and "prove nothing" in str(report), str(report)


def test_an_argument_may_be_sparse(against):
    assert (report := against("sparse")(2, 4, 1, "blocks")).passed, str(report)


def test_other_labels_for_the_goldens_inputs_are_not_fed_away(against):
    report = against("captions", "plain")(2, 4, 1, "mislabelled")
    assert report.verdict == "fail", str(report)


@pytest.mark.parametrize("form", ["boxes", "list", "object", "time_first", "texts", "texts_alone"])
def test_other_samples_that_have_no_rows_could_not_run(against, form):
    verify = against(form)
    report = verify(2, 4, 1, "blocks")
    assert report.verdict == "error" and "other samples" in report.reason, str(report)
    assert has_only_its_scale_wrong(report := verify(1, 4, 2, "scaled")), str(report)
    report = verify(1, 8, 2)
    assert (report.verdict, report.diagnosis[0].cause) == ("fail", "batch_size"), str(report)


@pytest.mark.parametrize("form", ["boxes", "list", "object"])
def test_batch_norm_is_found_in_them(against, form):
    report = against(form, "batch_norm")(1, 4, 2)
    assert report.verdict == "error" and "1 (BatchNorm2d)" in report.reason, str(report)
