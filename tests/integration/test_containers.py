"""What a container brings: packages that start CUDA, a launcher's variables, and a Python that refuses pip."""

import os
import re
import shutil
import subprocess
import sysconfig
from pathlib import Path

import pytest
from architectures import write_config
from support import LLAMA, ROOT, read_runs, snap, snap_process

# The two calls of the driver that matter here. As with the real one, a child cannot use what its parent started.
DRIVER = """
#include <unistd.h>
static int owner;
int cuInit(int flags) { if (!owner) owner = getpid(); return owner == getpid() ? 0 : 3; }
int cuDeviceGetCount(int *count) { *count = 0; return owner == getpid() ? 0 : 3; }
"""
# Starts the driver behind torch's back, when a module is first imported.
STARTER = """
import ctypes, sys
driver = ctypes.CDLL({library!r})
class Finder:
    def find_spec(self, name, *rest):
        if name == {trigger!r}:
            driver.cuInit(0)
sys.meta_path.insert(0, Finder())
"""
NEEDS_THE_DRIVER = """
import ctypes, sys
def strategy(model, context):
    assert ctypes.CDLL("libcuda.so.1").cuInit(0) == 0, "Cannot re-initialize CUDA in forked subprocess"
    print("forked" if "gradsnap.launch.server" in sys.orig_argv else "spawned")
    return model
"""


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
@pytest.mark.parametrize(
    ("trigger", "blamed", "start"),
    [
        ("transformers.quantizers.quantizer_torchao", "transformers.modeling_utils", "forked"),
        ("torch", "gradsnap.launch.pool", "spawned"),
    ],
)
def test_an_import_that_starts_cuda_does_not_take_it_from_the_ranks(tmp_path, trigger, blamed, start):
    library = str(tmp_path / "libcuda.so.1")
    compile_driver = ["cc", "-xc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", library, "-"]
    subprocess.run(compile_driver, input=DRIVER, text=True, check=True)
    (tmp_path / "sitecustomize.py").write_text(STARTER.format(library=library, trigger=trigger))
    (tmp_path / "plug.py").write_text(NEEDS_THE_DRIVER)
    path = os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])
    flags = ["--strategy", f"{tmp_path}/plug.py:strategy", "--device", "cpu"]
    result = snap_process("--verbose", "verify", LLAMA, *flags, env=os.environ | {"PYTHONPATH": path})
    assert result.code == 0 and f"importing {blamed} starts CUDA" in result.output, result.output
    assert start in result.output.split()


@pytest.fixture
def one_task(monkeypatch):
    """What `srun -n1` gives a container."""
    job = {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": "29500",
        "RANK": "0",
        "LOCAL_RANK": "0",
        "WORLD_SIZE": "1",
    }
    for name, value in (
        job | {"SLURM_STEP_NUM_TASKS": "1", "SLURM_PROCID": "0", "SLURM_LOCALID": "0"}
    ).items():
        monkeypatch.setenv(name, value)


def test_a_job_of_one_task_starts_its_own_ranks(one_task, tmp_path):
    model = write_config(tmp_path / "model", "llama", num_hidden_layers=1)
    flags = ["--strategy", "fsdp2", "--device", "cpu", "--nproc"]
    recorded = snap(
        "record", "--model", model, "--out", tmp_path / "golden", "--calibrate", "fp32", *flags, 2
    )
    assert recorded.code == 0, recorded.output
    assert snap("verify", tmp_path / "golden", *flags, "1,2", "--json", tmp_path / "runs.json").code == 0
    assert [run["nproc"] for run in read_runs(tmp_path / "runs.json")] == [1, 2]


def test_a_launchers_variable_that_is_no_number_is_named(one_task, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "")
    snap("verify", LLAMA).refused("WORLD_SIZE is ''")


def test_the_dockerfile_installs_into_an_externally_managed_python(tmp_path):
    """Debian's Python refuses pip as that of PyTorch's images does. Only gradsnap is installed, in `tmp_path`."""
    version = f"python{sysconfig.get_python_version()}"
    if not Path(f"/usr/lib/{version}/EXTERNALLY-MANAGED").exists():
        pytest.skip(f"needs the system's own {version}")
    (tmp_path / "python3").symlink_to(f"/usr/bin/{version}")
    site = tmp_path / "user" / "lib" / version / "site-packages"
    for name, release in {"torch": "2.11.0", "megatron_core": "0.21.0"}.items():  # the image's own
        (info := site / f"{name}-{release}.dist-info").mkdir(parents=True)
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {release}\n")
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))  # pip and the dependencies
    environment = os.environ | {
        "PATH": f"{tmp_path}:{os.environ['PATH']}",
        "PYTHONPATH": "",
        "PYTHONUSERBASE": str(tmp_path / "user"),
        "PIP_USER": "1",
        "PIP_BREAK_SYSTEM_PACKAGES": "0",
    }

    def run(command):
        return subprocess.run(command, shell=True, cwd=ROOT, env=environment, capture_output=True, text=True)

    assert "externally-managed-environment" in run("python3 -m pip install .").stderr
    done = run(re.search(r"^RUN --mount\S+ (.*)", (ROOT / "Dockerfile").read_text(), re.MULTILINE)[1])
    assert done.returncode == 0, done.stderr
    assert (site / "gradsnap" / "cli" / "main.py").exists() and not (site / "megatron_fsdp").exists()
    assert (site / "gradsnap_capture.pth").read_text() == (ROOT / "src" / "gradsnap_capture.pth").read_text()
