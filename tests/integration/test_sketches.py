"""Sketched goldens, from recording to report."""

import shutil

import numpy as np
import pytest
import torch
from architectures import write_config
from fault_catalog import FAULTS_FILE
from hub_support import hub  # noqa: F401
from safetensors.torch import load_file, save_file
from support import read_runs, snap

import gradsnap
from gradsnap.golden.manifest import dump_manifest
from gradsnap.golden.parsing import read_manifest
from gradsnap.golden.reader import Reader
from gradsnap.observe.measure.sketching import Item, sketch_pieces
from gradsnap.observe.snapshot.pieces import Piece

SIZES = {"hidden_size": 96, "intermediate_size": 200, "vocab_size": 331, "num_hidden_layers": 3}
UP = "grad/model.layers.2.mlp.up_proj.weight"


@pytest.fixture(scope="module")
def golden(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sketches")
    options = ["--sketch", "--rows", 5, "--max-length", 13, "--steps", 1, "--calibrate", "bf16"]
    result = snap(
        "record",
        "--model",
        write_config(folder / "model", "llama", **SIZES),
        "--out",
        folder / "golden",
        *options,
    )
    assert result.code == 0 and "sketches     21 large results" in result.output, result.output
    return folder / "golden"


@pytest.fixture(scope="module")
def whole(golden):
    gradsnap.record(golden.with_name("whole"), from_golden=golden, sketch=False, calibrate="fp32")
    return golden.with_name("whole")


def test_honest_runs_pass_and_say_what_they_would_have_caught(golden, tmp_path):
    reports = gradsnap.verify(golden, strategy="fsdp2,tp,pp,fsdp1", nproc=2, save=tmp_path)
    reports += gradsnap.verify(golden, strategy="ddp", nproc=2, dtype="bf16-mixed")
    reports.raise_for_failure()
    assert [report.sketched for report in reports] == [21] * 5
    assert all("21 sketched" in str(report) and "% in one row" in str(report) for report in reports)
    assert reports[0].detectable_row_error < 1e-4 and 0.1 < reports[-1].detectable_row_error < 1
    saved = next(tmp_path.iterdir())
    assert snap("diff", golden, saved).code == 0
    tensors = load_file(saved)
    tensors[UP][[8, 9]] = tensors[UP][[9, 8]]
    save_file(tensors, tmp_path / "swapped.safetensors")
    result = snap("diff", golden, tmp_path / "swapped.safetensors")
    assert result.code == 1 and "1 differ" in result.output and "worst in rows 8 to 11" in result.output


def test_a_failure_names_the_tensor_the_band_the_rank_and_the_scale(golden, tmp_path):
    files = ["--json", tmp_path / "r.json", "--html", tmp_path / "r.html"]
    result = snap("verify", golden, "--strategy", f"{FAULTS_FILE}:row_lost", "--nproc", 2, *files)
    assert result.code == 1, result.output
    assert f"cause: in {UP}, rows 196 to 199 are wrong somewhere, held by rank 1" in result.output
    assert "(worst in rows 196 to 199, held by rank 1; fitted × 0.99" in result.output
    (tensor,) = (t for t in read_runs(tmp_path / "r.json")[0]["tensors"] if t["name"] == UP)
    assert min(tensor["heat_map"][-1]) > 100 * max(max(row) for row in tensor["heat_map"][:-1])
    assert "sketched" in (tmp_path / "r.html").read_text()


@pytest.mark.parametrize(("fault", "cause"), [("bypassed_ddp", "replicas"), ("divided_twice", "scale")])
def test_causes_are_still_told(golden, fault, cause):
    (report,) = gradsnap.verify(golden, strategy=f"{FAULTS_FILE}:{fault}", nproc=2)
    assert report.verdict == "fail" and [found.cause for found in report.diagnosis] == [cause]


def test_an_own_loop_is_held_to_a_single_element(golden):
    opened = gradsnap.load(golden)
    model = opened.build_model()
    output = model(**opened.batch())
    output.loss.backward()
    check = lambda: opened.check(model, loss=output.loss, logits=output.logits)  # noqa: E731
    report, gradient = check(), model.get_parameter(UP.removeprefix("grad/")).grad
    assert report.passed and report.sketched == 11
    kept = gradient.clone()
    for spoil in (
        lambda: gradient[7, 7].zero_(),
        lambda: gradient[50].mul_(1 + 5 * report.detectable_row_error),
    ):
        spoil()
        assert [tensor.name for tensor in check().tensors if tensor.status == "fail"] == [UP]
        gradient.copy_(kept)
    check()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    opened.build_optimizer(model.parameters()).step()
    assert opened.check_update(model).passed
    with pytest.raises(gradsnap.InputError, match="is sketched"):
        opened.check(model, rtol=1e-3)


def test_goldens_are_compared_with_each_other(golden, whole, tmp_path):
    assert snap("diff", golden, whole).code == 0
    snap("diff", whole, golden).refused(f"snap diff {golden} {whole}")
    other = ["record", "--from", whole, "--out", tmp_path, "--sketch", "--calibrate", "fp32"]
    assert snap(*other, "--dtype", "bf16-mixed").code == 0
    assert snap("diff", golden, tmp_path).code == 0
    result = snap("diff", golden, tmp_path, "--dtype", "fp32")
    assert result.code == 1 and "21 sketched" in result.output
    sketches, wholes = (read_manifest(folder).tensors for folder in (golden, whole))
    for key in (key for key, entry in sketches.items() if entry.bands):
        assert sketches[key].norm == pytest.approx(wholes[key].norm, rel=0.25)
        # Not against the whole tensor's figures: where a few rows dominate, the factors move them far.
        values, bands = Reader(whole, read_manifest(whole)).tensor(key), tuple(sketches[key].bands)
        forms = (values, values.roll(1, 0), values.roll(1, 1))
        cells, *rolled = sketch_pieces([Item(key, bands, Piece(form, (0, 0))) for form in forms])
        sums = np.array([[((moved - cells) ** 2).sum(), ((moved - cells) * cells).sum()] for moved in rolled])
        shares = sums / (cells**2).sum()
        assert np.allclose(
            sketches[key].rolled, [[np.sqrt(error), scale] for error, scale in shares], atol=0.01
        )


def test_random_weights_are_seeds_and_stay_so(golden, whole, tmp_path):
    def size(folder):
        return sum(path.stat().st_size for path in folder.glob("weights-*"))

    assert (
        size(golden) < size(whole) - 4 * 96 * (331 + 9 * 200) + 1
        and "10 tensors drawn from seeds" in snap("show", golden).output
    )
    gradsnap.record(tmp_path, from_golden=golden, calibrate="fp32")
    assert read_manifest(tmp_path).sketched and size(tmp_path) == size(golden)


def test_it_goes_to_the_hub_and_comes_back(golden, hub):  # noqa: F811
    uri = "hf://acme/goldens/sketched"
    assert snap("push", golden, uri).code == 0
    result = snap("diff", uri, golden)
    assert result.code == 0 and "21 sketched" in result.output, result.output


def test_show_and_selftest(golden):
    assert "[200, 96]  sketched to [50, 48]" in snap("show", golden, "--check", "--tensors").output
    result = snap("selftest", golden)
    head, fp32 = (line.split() for line in result.output.splitlines()[:2])
    assert result.code == 0 and head[-2] == "band" and "The golden is sketched" in result.output
    assert all(len(set(count.split("/"))) == 1 and count != "0/0" for count in fp32[3:-1])


def test_the_size_shown_is_the_whole_folders(golden, tmp_path):
    copy = shutil.copytree(golden, tmp_path / "golden")
    with (copy / "manifest.json").open("a") as manifest:
        manifest.write(" " * 400_000)  # as long as a real model's
    size = sum(file.stat().st_size for file in copy.iterdir())
    assert f" {size / 1e6:.1f} MB" in snap("show", copy).output


def test_what_a_sketch_cannot_serve_is_refused(golden, tmp_path):
    snap("verify", golden, "--exact").refused("is sketched", "--no-sketch")


@pytest.mark.parametrize("bands", [[0, 2], [4], [1, 1], [2**70, 2]])
def test_bands_that_do_not_fit_are_refused(golden, tmp_path, bands):
    copy = shutil.copytree(golden, tmp_path / "copy")
    manifest = read_manifest(copy)
    manifest.tensors[UP].bands = bands
    (copy / "manifest.json").write_text(dump_manifest(manifest))
    snap("verify", copy).refused()
