"""What containers and launchers do to a GPU run. This file is also the script that torchrun's ranks run."""

import os
import re
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist

import gradsnap
from gradsnap.errors import CouldNotRun

# A control, and then each known fault, all on the same ranks.
FAULTS = """
[[matrix]]
goldens = "{llama}"
strategy = "mfsdp"
nproc = 4
mfsdp_output = "list"
mfsdp_sharding = ["hybrid", "hybrid_optim"]

[[matrix]]
goldens = "{llama}"
strategy = "ddp:4+mfsdp:1"
mfsdp_output = "list"

[[matrix]]
goldens = "{esm}"
strategy = "mfsdp"
nproc = 4
"""


def with_path(folder):
    return os.environ | {"PYTHONPATH": os.pathsep.join([str(folder), os.environ.get("PYTHONPATH", "")])}


@pytest.mark.gpu("torchao")
def test_record_verify_and_doctor_beside_torchao(tmp_path):
    from architectures import write_config
    from support import read_runs, snap

    doctor = snap("doctor")
    assert doctor.code == 0 and "yes  the same on CUDA" in doctor.output, doctor.output
    model, golden = write_config(tmp_path / "model", "llama"), tmp_path / "golden"
    recorded = snap("record", "--model", model, "--out", golden, "--device", "cuda", "--calibrate", "fp32")
    assert recorded.code == 0, recorded.output
    verified = snap(
        "verify", golden, "--strategy", "ddp,fsdp2", "--nproc", 2, "--json", tmp_path / "runs.json"
    )
    assert verified.code == 0, verified.output
    assert [run["device"] for run in read_runs(tmp_path / "runs.json")] == ["cuda"] * 2


@pytest.mark.gpu
def test_ranks_get_the_gpu_where_even_importing_torch_starts_the_driver(tmp_path):
    from support import LLAMA, snap_process

    (tmp_path / "sitecustomize.py").write_text("import ctypes; ctypes.CDLL('libcuda.so.1').cuInit(0)")
    result = snap_process(
        "--verbose", "verify", LLAMA, "--device", "cuda", env=with_path(tmp_path), timeout=240
    )
    assert result.code == 0 and "importing gradsnap.launch.pool starts CUDA" in result.output, result.output


@pytest.mark.gpu("transformer_engine")
@pytest.mark.parametrize(
    ("strategy", "recipes"), [("pp:2", "delayed,current,block"), ("pp:2+tp:2", "delayed")]
)
def test_a_pipeline_in_fp8(strategy, recipes):
    from support import LLAMA

    options = {"backend": "te", "dtype": "fp8", "fp8_recipe": recipes, "timeout": 90}
    gradsnap.verify(LLAMA, strategy=strategy, **options).raise_for_failure()


@pytest.mark.gpu("transformer_engine")
def test_all_gather_takes_packed_input_if_this_release_does():
    from support import LLAMA

    from gradsnap.environment import package_version
    from gradsnap.sources.builtin.backends.te.runtime import gathers_packed_input

    version = package_version("transformer-engine")
    options = {"backend": "te", "dtype": "bf16", "layout": "packed", "cp_comm": "all_gather", "timeout": 90}
    (report,) = gradsnap.verify(LLAMA, strategy="cp:2", **options)
    if gathers_packed_input(version):
        assert report.passed, str(report)
    else:
        assert report.verdict == "error" and f"from 2.18 on, and this is {version}" in report.reason


@pytest.mark.parametrize(
    "home",
    [pytest.param(home, marks=pytest.mark.gpu(home)) for home in ("megatron_fsdp", "megatron")],
)
def test_megatron_fsdp_has_the_faults_that_its_notes_name(home, tmp_path):
    from support import ESM, LLAMA, read_runs, snap_process

    from gradsnap.sources.builtin.strategies.mfsdp import known_faults

    # Python's own way to hide a package, so that megatron-core's copy is taken.
    (tmp_path / "sitecustomize.py").write_text(
        "import sys; sys.modules['megatron_fsdp'] = None" * (home == "megatron")
    )
    (tmp_path / "snap.toml").write_text(FAULTS.format(llama=LLAMA, esm=ESM))
    flags = ["--json", "runs.json", "--timeout", 120]
    result = snap_process("verify", *flags, cwd=tmp_path, env=with_path(tmp_path))
    assert result.code in (0, 1), result.output
    control, *faulty = read_runs(tmp_path / "runs.json")
    assert control["verdict"] == "pass", result.output
    faults = known_faults(re.search(r"Megatron-FSDP (\S+) saw", " ".join(control["notes"]))[1])
    for name, run in zip(["hybrid_optim", "one_rank", "dict"], faulty, strict=True):
        if name in faults:
            assert run["verdict"] == "fail" and faults[name] in run["notes"], result.output
        elif f"maybe_{name}" not in faults:
            assert run["verdict"] == "pass", result.output


def verify_on_rank(golden):
    (on_cpu,) = gradsnap.verify(golden, strategy="fsdp2", device="cpu")
    (on_cuda,) = gradsnap.verify(golden, strategy="fsdp2", require_gpus=min(2, torch.cuda.device_count()))
    assert on_cpu.passed and on_cuda.passed and on_cuda.device == "cuda", f"{on_cpu}\n{on_cuda}"
    assert "cuda:nccl" in dist.get_backend_config()
    assert torch.cuda.current_device() == dist.get_rank() % torch.cuda.device_count()
    assert ("NCCL_HOSTID" in os.environ) == (torch.cuda.device_count() == 1)
    # The ranks see the same cards, which count once.
    with pytest.raises(CouldNotRun, match=f"sees {torch.cuda.device_count()} in the whole job"):
        gradsnap.verify(golden, strategy="fsdp2", require_gpus=torch.cuda.device_count() + 1)


@pytest.mark.gpu
def test_under_torchrun_a_cpu_run_leaves_the_gpus_to_the_next():
    from support import LLAMA

    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    loopback = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    options = {"env": loopback, "capture_output": True, "text": True, "timeout": 200}
    done = subprocess.run([*torchrun, "--nproc-per-node=2", __file__, LLAMA], **options)
    assert done.returncode == 0, done.stderr[-6000:]


if __name__ == "__main__":
    verify_on_rank(sys.argv[1])
