"""The daily work: recording goldens again, and seeing what moved between two reports."""

import json
import re
import shutil
import sys

import pytest
from support import ROOT, read_runs, snap

import gradsnap
from gradsnap.api.config import read_config
from gradsnap.api.updating import plan_updates
from gradsnap.golden.manifest import CommandEntry, dump_manifest
from gradsnap.golden.parsing import read_manifest
from gradsnap.golden.pinned import bytes_of
from gradsnap.golden.reader import Reader
from gradsnap.golden.writer import checksums_of

FROZEN = ROOT / "tests/compat/frozen"
CASE = f"{FROZEN / 'case.py'}:case"
NO_FLAGS = dict.fromkeys(["case", "optimizer", "device", "timeout", "trust_remote_code"])


@pytest.fixture(scope="module")
def golden(tmp_path_factory):
    folder = tmp_path_factory.mktemp("updated") / "golden"
    gradsnap.record(folder, case=CASE, calibrate="bf16", dtype="fp32", seed=3, steps=1)
    return folder


@pytest.fixture
def project(golden, tmp_path, monkeypatch):
    shutil.copytree(golden, tmp_path / "goldens" / "mlp")
    shutil.copy(FROZEN / "case.py", tmp_path)
    (tmp_path / "snap.toml").write_text(
        '[goldens]\nmlp = "goldens/mlp"\nfar = "hf://acme/goldens/far"\n'
        '[[matrix]]\ngoldens = "mlp"\ncase = "case.py:case"\n'
    )
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_update_keeps_a_goldens_settings_and_shows_what_moved(project, golden):
    result = snap("update")
    assert result.code == 0 and "nothing moved" in result.output, result.output
    assert "hf://acme/goldens/far is on the Hub" in result.output
    old, new = read_manifest(golden), read_manifest(project / "goldens" / "mlp")
    assert new.reference | {"date": 0} == old.reference | {"date": 0} and new.optimizer == old.optimizer
    assert list(new.noise) == list(old.noise) == ["fp32", "bf16", "bf16@cpu"]
    (project / "other.py").write_text((project / "case.py").read_text().replace("GELU", "SiLU"))
    assert "4 of 4 gradients moved" in snap("update", "mlp", "--case", "other.py:case").output


@pytest.mark.parametrize("factor", [1, 2])
def test_results_in_other_chunks_have_moved_only_if_their_values_have(project, factor):
    folder = project / "goldens" / "mlp"
    manifest = read_manifest(folder)
    keys = manifest.keys("grad")
    for key in keys:
        values, entry = Reader(folder, manifest).tensor(key), manifest.tensors[key]
        entry.chunk_rows = 1
        if key == keys[0]:
            values *= factor
            with (folder / entry.file).open("r+b") as file:
                file.seek(entry.offset)
                file.write(bytes_of(values))
        entry.checksums = checksums_of(entry, values)
    (folder / "manifest.json").write_text(dump_manifest(manifest))
    result = snap("update")
    assert result.code == 0, result.output
    assert (f"1 of {len(keys)} gradients moved" if factor == 2 else "nothing moved") in result.output


def test_update_refuses_before_it_replaces_anything(project, golden):
    before = (project / "goldens" / "mlp" / "manifest.json").stat().st_ino
    snap("update", "mlp", golden).refused(golden, "--case")
    snap("update", "far").refused("snap pull")
    assert (project / "goldens" / "mlp" / "manifest.json").stat().st_ino == before
    (project / "snap.toml").unlink()
    snap("update").refused("No golden was named")


def test_an_optimizer_of_your_own_comes_from_the_config(project):
    (project / "sgd.py").write_text(
        "import torch\nsgd = lambda model: torch.optim.SGD(model.parameters(), 0.1)\n"
    )
    options = {"case": CASE, "steps": 1, "calibrate": "fp32", "optimizer": {"name": f"{project}/sgd.py:sgd"}}
    gradsnap.record("goldens/mlp", force=True, **options)
    snap("update").refused("--optimizer")
    with (project / "snap.toml").open("a") as file:
        file.write(f'optimizer = "{project}/sgd.py:sgd"\n')
    assert "nothing moved" in snap("update").output


def test_a_command_comes_from_the_config_and_is_never_the_one_under_test(project):
    folder = project / "goldens" / "mlp"
    manifest = read_manifest(folder)
    manifest.command = CommandEntry("python train.py")
    (folder / "manifest.json").write_text(dump_manifest(manifest))

    def planned(lines):
        (project / "snap.toml").write_text(f'[[matrix]]\ngoldens = "goldens/mlp"\n{lines}')
        (request,) = plan_updates(read_config(None), (), NO_FLAGS)[0].values()
        return request.command.text

    assert planned('command = "python train.py"') == "python train.py"
    assert planned('command = "torchrun train.py"\nreference = ["python", "new.py"]') == "python new.py"
    with pytest.raises(gradsnap.InputError, match="`reference`"):
        planned('command = "torchrun train.py"')
    planned(f"reference = {json.dumps([sys.executable, '-c', 'exit(7)'])}")
    result = snap("update")
    assert result.code == 3 and "7" in result.output and read_manifest(folder) == manifest


def test_drift_shows_verdicts_tensors_and_environments(project):
    passed = snap("verify", "mlp", "--case", CASE, "--dtype", "fp32,bf16-mixed", "--json", "old.json")
    runs = read_runs("old.json")
    checks = [*runs[0]["checks"], *(check for tensor in runs[0]["tensors"] for check in tensor["checks"])]
    used = float(re.search(r"used ([\d.]+)% of its tightest tolerance", passed.output)[1])
    assert used == pytest.approx(100 * max(check["value"] / check["limit"] for check in checks), rel=0.05)
    assert (
        snap("drift", "old.json", "old.json").output
        == "2 runs in both: 0 changed verdict, 0 moved towards a tolerance\n"
    )

    (project / "other.py").write_text((project / "case.py").read_text().replace("GELU()", "GELU('tanh')"))
    snap("verify", "mlp", "--case", "other.py:case", "--dtype", "fp32", "--json", "new.json")
    report = json.loads((project / "new.json").read_text())
    (run,) = report["runs"]
    run["environment"]["torch"] = "9.0"
    run |= {"id": runs[0]["id"].replace(" cpu", " cuda"), "device": "cuda"}
    (project / "new.json").write_text(json.dumps(report), "utf-16")
    result = snap("drift", "old.json", "new.json")
    assert result.code == 1 and f"{run['id']}: pass -> fail" in result.output, result.output
    assert re.search(r"grad/\d.weight: [\d.]+% -> [\d.e+]+ times", result.output)
    assert " -> 9.0" in result.output and f"Only in the old report\n  {runs[1]['id']}: pass" in result.output


@pytest.mark.parametrize(
    "text", ["", "[]", '{"schema_version": 1, "runs": [{}]}', '{"schema_version": 1, "runs": 3}']
)
def test_drift_refuses_what_is_no_report(tmp_path, text):
    (tmp_path / "r.json").write_text(text)
    snap("drift", tmp_path / "r.json", tmp_path / "r.json").refused("is not a report", "--json")
