"""Jobs of two nodes. Each is a network namespace with its own host name, goldens and caches."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import uuid
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest
from rank_scenarios import stale_copy
from support import LLAMA, Result

FIRST, PORT = "10.200.0.1", "29500"  # inside the namespaces, which have no route out
# Several commands in one job, to import torch once. Then one that ends it as `snap` does.
COMMANDS = """
import json, sys
from gradsnap.cli.main import main
from support import snap
*early, last = json.loads(sys.argv[1])
with open("results.json", "w") as file:
    json.dump([vars(snap(*words.split())) for words in early], file)
sys.argv[1:] = last.split()
main()
"""


@dataclass
class Node:
    namespace: str
    host: str
    folder: Path

    def start(self, words, variables):
        inherited = {name: value for name, value in os.environ.items() if not name.endswith("_SOCKET_IFNAME")}
        own = {"XDG_CACHE_HOME": str(self.folder / "cache"), "HF_HOME": str(self.folder / "hf")}
        own |= {"PYTHONPATH": os.pathsep.join(filter(None, sys.path)), "CUDA_VISIBLE_DEVICES": ""}
        inside = ["ip", "netns", "exec", self.namespace, "unshare", "--uts", "sh", "-c"]
        command = [*inside, f'hostname {self.host} && exec "$@"', "-", sys.executable, *words]
        output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        return subprocess.Popen(command, cwd=self.folder, env=inherited | own | variables, **output)

    def results(self):
        return [Result(**fields) for fields in json.loads((self.folder / "results.json").read_text())]


def ip(words):
    subprocess.run(["ip", *words.split()], check=True, capture_output=True, text=True)


@pytest.fixture
def nodes(tmp_path):
    if not shutil.which("ip"):
        pytest.skip("needs ip, from iproute2")
    both = [Node(f"gradsnap-{uuid.uuid4().hex[:8]}", host, tmp_path / host) for host in ("node-a", "node-b")]
    with contextlib.ExitStack() as made:
        try:
            for node in both:
                ip(f"netns add {node.namespace}")
                made.callback(ip, f"netns delete {node.namespace}")
            ip(f"-n {both[0].namespace} link add wire type veth peer name wire netns {both[1].namespace}")
        except subprocess.CalledProcessError as error:
            pytest.skip(f"needs the privilege to make network namespaces: {error.stderr.strip()}")
        for number, node in enumerate(both, 1):
            for words in (f"address add 10.200.0.{number}/24 dev wire", "link set wire up", "link set lo up"):
                ip(f"-n {node.namespace} {words}")
            shutil.copytree(LLAMA, node.folder / "golden")
        for name in ("stale", "first-only"):
            shutil.copytree(LLAMA, both[0].folder / name)
        stale_copy(LLAMA, both[1].folder / "stale")
        yield both


def finish(processes):
    """One that hangs is killed, and all are heard: torchrun waits on the first node for a rank lost on another."""
    with contextlib.suppress(subprocess.TimeoutExpired):
        for process in processes:
            process.communicate(timeout=200)
    for process in (process for process in processes if process.poll() is None):
        for member in [*psutil.Process(process.pid).children(recursive=True), process]:
            member.kill()
    outputs = [process.communicate()[0] for process in processes]
    return [Result(process.returncode, output) for process, output in zip(processes, outputs, strict=True)]


def slurm(rank):
    step = {"SLURM_STEP_NUM_TASKS": "2", "SLURM_PROCID": str(rank), "SLURM_LOCALID": "0", "SLURM_JOB_ID": "7"}
    return step | {"MASTER_ADDR": FIRST}


def container(rank):
    """A container's hook turns Slurm's variables into torch's, without LOCAL_WORLD_SIZE."""
    return slurm(rank) | {"RANK": str(rank), "LOCAL_RANK": "0", "WORLD_SIZE": "2", "MASTER_PORT": PORT}


def torchrun(rank):
    agent = ["-m", "torch.distributed.run", "--nnodes=2", f"--node-rank={rank}", f"--master-addr={FIRST}"]
    return [*agent, f"--master-port={PORT}", "--no-python", sys.executable]


@pytest.mark.parametrize("launch", ["torchrun", "slurm"])
def test_two_nodes_pass_and_name_a_stale_copy(nodes, launch):
    early = ["verify stale", "verify first-only", "verify golden --strategy ddp --require-gpus 2"]
    script = ["-c", COMMANDS, json.dumps([*early, "verify golden --strategy fsdp2,pp"])]
    wire = {"GLOO_SOCKET_IFNAME": "wire"}
    first, second = finish(
        [
            node.start([*torchrun(rank), *script], wire)
            if launch == "torchrun"
            else node.start(script, wire | slurm(rank))
            for rank, node in enumerate(nodes)
        ]
    )
    assert (first.code, second.code) == (0, 0), (first, second)
    assert "2 runs: 2 passed" in first.output and "PASS" not in second.output
    for stale, missing, gpus in (node.results() for node in nodes):
        stale.refused("is stale", "that of rank 1 on node-b (stale, ", "is not that of rank 0 on node-a")
        missing.refused("Rank 1 on node-b: There is no golden folder at first-only")
        assert gpus.code == 3 and "torch sees 0 in the whole job" in gpus.output


def test_a_network_that_gloo_cannot_find_is_named(nodes):
    """Neither host name resolves, so gloo offers each node's loopback to the other."""
    words, impatient = ["-m", "gradsnap", "verify", "golden"], {"GRADSNAP_WAIT": "15"}
    for result in finish([node.start(words, container(rank) | impatient) for rank, node in enumerate(nodes)]):
        assert result.code == 3 and "Set GLOO_SOCKET_IFNAME on each node" in result.output, result.output
        assert "Traceback" not in result.output
