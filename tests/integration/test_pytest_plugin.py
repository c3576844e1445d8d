"""The plugin in real pytest sessions. They are subprocesses, because torch cannot be imported twice."""

import shutil

from support import LLAMA

CASE_TESTS = """
import pytest

import gradsnap


def loss(model, batch):
    return model(batch["x"]).sin().mean()


def case():
    import torch

    torch.manual_seed(0)
    return gradsnap.Case(torch.nn.Linear(16, 16), {"x": torch.randn(4, 16)}, loss)


@pytest.mark.parametrize("factor", [1, 1.0, 2, 3], ids=["right", "also-right", "wrong", "also-wrong"])
def test_step(snap, factor):
    golden = snap.golden("linear", case=case, device="cpu", calibrate="fp32")
    model = golden.build_model()
    (loss(model, golden.batch()) * factor).backward()
    snap.check("linear", model)
"""


def files(folder):
    return {
        path: (path.stat().st_mtime_ns, path.read_bytes()) for path in folder.rglob("*") if path.is_file()
    }


def test_only_snap_record_writes(pytester, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # threads only slow a tiny model
    pytester.makepyfile(test_case=CASE_TESTS)
    pytester.makeini("[pytest]\nsnap_goldens = kept/here")
    result = pytester.runpytest_subprocess()
    result.assert_outcomes(failed=4)
    result.stdout.fnmatch_lines(["There is no golden at *kept/here/linear. *--snap-record."])
    assert not (pytester.path / "kept").exists()

    shutil.copytree(LLAMA, pytester.path / "kept" / "here" / "linear")  # a stale one, to be replaced
    result = pytester.runpytest_subprocess("--snap-record", "-n", "2", "--junit-xml", "results.xml")
    result.assert_outcomes(passed=2, failed=2)
    result.stdout.fnmatch_lines(["gradsnap recorded *kept/here/linear"])
    assert (pytester.path / "results.xml").read_text().count('name="snap_recorded"') == 1

    recorded = files(pytester.path / "kept")
    result = pytester.runpytest_subprocess()
    result.assert_outcomes(passed=2, failed=2)
    result.stdout.fnmatch_lines(["E *Mismatch: FAIL *", "*all gradients are 2.0* the golden*"])
    assert files(pytester.path / "kept") == recorded


def test_matrix_verifies_each_point_without_importing_torch(pytester):
    pytester.makeini(f"[pytest]\nsnap_goldens = {LLAMA.parent}")
    pytester.makepyfile(
        """
        import sys

        import pytest

        pytestmark = pytest.mark.snap_matrix(strategy="fsdp2", device="cpu")


        @pytest.mark.snap_matrix(strategy="single,ddp", nproc=[1, 2])
        def test_layouts(snap, request):
            (report,) = snap.verify("tiny-llama")
            assert f"{report.strategy}-{report.device}-nproc={report.nproc}" in request.node.name
            assert "torch" not in sys.modules


        def test_differs(snap):
            snap.verify("tiny-llama", exact=True)


        def test_missing(snap):
            snap.verify("tiny-lama")


        def test_ignores_the_matrix(snap):
            pass


        def test_overrides_the_matrix(snap):
            snap.verify("tiny-llama", strategy="single")
        """
    )
    result = pytester.runpytest_subprocess("--strict-markers", "--snap-record", "-rs")
    result.assert_outcomes(passed=3, failed=4, skipped=1)
    result.stdout.fnmatch_lines(
        [
            "E *Mismatch: FAIL *tiny-llama fsdp2 *",
            "There is no golden at *tiny-lama.*",
            "*never called snap.verify*",
            "E *'strategy' is given both*",
            "SKIPPED *Left out single on 2 ranks*",
        ]
    )


def test_a_bad_matrix_is_a_collection_error(pytester):
    bad = {
        "strategy='fsdp3'": ("snap", "Unknown strategy 'fsdp3'"),
        "stratgy='ddp'": ("snap", "Did you mean 'strategy'"),
        "strategy='single', nproc=2": ("snap", "No run is left"),
        "strategy='ddp'": ("", "the snap fixture"),
    }
    for index, (axes, (fixture, _)) in enumerate(bad.items()):
        text = f"import pytest\n@pytest.mark.snap_matrix({axes})\ndef test_it({fixture}): ..."
        pytester.makepyfile(**{f"test_{index}": text})
    result = pytester.runpytest_subprocess()
    result.assert_outcomes(errors=len(bad))
    result.stdout.fnmatch_lines([f"snap_matrix on test_it: *{message}*" for _, message in bad.values()])


def test_too_few_gpus_skip_with_the_reason(pytester, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    pytester.makepyfile(
        """
        import pytest


        @pytest.mark.snap_gpus(8)
        def test_eight():
            raise AssertionError


        @pytest.mark.snap_gpus
        @pytest.mark.snap_matrix(strategy="fsdp2:2+tp:2")
        def test_as_many_as_ranks(snap):
            raise AssertionError


        @pytest.mark.snap_gpus(0)
        def test_enough():
            pass
        """
    )
    result = pytester.runpytest_subprocess("--strict-markers", "-rs")
    result.assert_outcomes(passed=1, skipped=2)
    result.stdout.fnmatch_lines_random(
        [f"SKIPPED *test_*needs {n} real GPUs, and torch sees 0" for n in (8, 4)]
    )


def test_leaves_other_names_free_and_imports_nothing_heavy(pytester):
    pytester.makeconftest(
        """
        def pytest_addoption(parser):
            parser.addoption("--snapshot-update", action="store_true")
        """
    )
    pytester.makepyfile(
        """
        import sys

        import pytest


        def test_it(snap, request):
            assert not {"torch", "transformers", "numpy"} & sys.modules.keys()
            assert not any(line.startswith(("gpu", "snapshot")) for line in request.config.getini("markers"))
            with pytest.raises(pytest.FixtureLookupError):
                request.getfixturevalue("snapshot")
        """
    )
    pytester.runpytest_subprocess("--snapshot-update").assert_outcomes(passed=1)
