"""The package as a whole: what it imports, and that it installs."""

import ast
import graphlib
import os
import subprocess
import sys

import pytest
from architectures import write_config
from support import LLAMA, ROOT

SOURCE = ROOT / "src"


@pytest.mark.parametrize("arguments", [["--help"], ["show", LLAMA]])
def test_light_commands_import_no_torch(arguments):
    command = [sys.executable, "-X", "importtime", "-m", "gradsnap", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert "click" in imported and not imported & {"torch", "numpy", "transformers", "huggingface_hub"}
    assert ("38 gradients" if "show" in arguments else "verify") in done.stdout


def imports():
    """For each module, the project's modules that it imports, at the top or inside a function."""
    paths = {".".join(path.relative_to(SOURCE).with_suffix("").parts): path for path in SOURCE.rglob("*.py")}
    found = {}
    for module, path in paths.items():
        nodes = [node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.ImportFrom)]
        names = {
            name for node in nodes for name in (node.module, *(f"{node.module}.{a.name}" for a in node.names))
        }
        found[module] = names & paths.keys()
    return found


def test_no_modules_import_each_other_in_a_cycle():
    """import-linter orders the packages, and does not look inside them."""
    assert len(list(graphlib.TopologicalSorter(imports()).static_order())) > 50


def test_a_built_wheel_records_and_verifies_outside_the_checkout(tmp_path):
    site = tmp_path / "site"
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", site, ROOT], check=True
    )
    write_config(tmp_path / "model", "llama", num_hidden_layers=1)
    script = (
        "import gradsnap; assert gradsnap.__file__.startswith(r'%s')\n"
        "from gradsnap.cli.main import snap\n"
        "snap.main('record --model model --out golden --calibrate fp32'.split(), standalone_mode=False)\n"
        "snap.main('verify golden --strategy ddp:2'.split(), standalone_mode=False)\n"
    )
    options = {
        "cwd": tmp_path,
        "env": os.environ | {"PYTHONPATH": str(site)},
        "capture_output": True,
        "text": True,
    }
    done = subprocess.run([sys.executable, "-c", script.replace("%s", str(site))], **options)
    assert "1 run: 1 passed" in done.stdout, done.stdout + done.stderr
    assert "0.2.0" in subprocess.run([site / "bin" / "snap", "--version"], **options).stdout
