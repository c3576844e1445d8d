"""A watched command changes nothing on the Hub or in a tracker, though the same command does unwatched.

Every library talks to a server on loopback, which is also its proxy for any other address.
"""

import base64
import contextlib
import importlib.util
import json
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from hub_server import WRITE_TOKEN, Hub, Reply, Repo
from support import ROOT

from gradsnap.observe.plan import Plan
from gradsnap.sources.command.command import Command
from gradsnap.sources.command.supervisor import launch

RUN = "a" * 32
MLFLOW_RUN = {"run": {"info": {
    "run_id": RUN, "run_uuid": RUN, "experiment_id": "7", "lifecycle_stage": "active", "status": "RUNNING",
    "artifact_uri": f"mlflow-artifacts:/7/{RUN}/artifacts",
}}}  # fmt: skip
USER = {"id": "1", "entity": "me", "username": "me", "name": "me", "flags": "{}", "teams": {"edges": []}}
# As much of each tracker's protocol as its client needs to reach its first write.
REPLIES = {
    "/graphql": {"data": {"viewer": USER}},
    "mlflow/experiments/get": {
        "experiment": {"experiment_id": "7", "name": "e", "lifecycle_stage": "active"}
    },
    "mlflow/runs/(get|create)": MLFLOW_RUN,
    "/login/api_key": {"sid": "s", "expiredAt": "2999-01-01T00:00:00.000Z", "userInfo": USER},
    "/version": {"api_version": 1, "version": "9.0.0"},
}


class Services(Hub):
    def answer(self, method, path, headers, body):
        if path == "/graphql" and re.search(rb'"query": ?"(\\n|\s)*mutation', body):
            path += "/mutation"
        return super().answer(method, path, headers, body)


@pytest.fixture
def server(tmp_path, monkeypatch):
    with Services() as server:
        url = server.url
        server.repos["me/model"] = Repo()
        server.repos["me/model"].commit({"old.txt": b"old"})
        for pattern, body in REPLIES.items():
            server.inject(pattern, lambda honest, body=body: Reply(body=body))
        server.inject("paths-info", lambda honest: Reply(body=[]))
        neptune_token = base64.b64encode(
            json.dumps({"api_address": url, "api_url": url, "api_key": "k"}).encode()
        )
        addresses = (
            "SERVER", "HF_ENDPOINT", "WANDB_BASE_URL", "COMET_URL_OVERRIDE", "CLEARML_API_HOST", "CLEARML_WEB_HOST",
            "CLEARML_FILES_HOST", "SWANLAB_API_HOST", "SWANLAB_WEB_HOST", "http_proxy", "https_proxy", "HTTP_PROXY",
            "HTTPS_PROXY",
        )  # fmt: skip
        keys = (
            "WANDB_API_KEY",
            "COMET_API_KEY",
            "CLEARML_API_ACCESS_KEY",
            "CLEARML_API_SECRET_KEY",
            "SWANLAB_API_KEY",
        )
        variables = dict.fromkeys(addresses, url) | dict.fromkeys(keys, "k" * 40)
        variables |= dict.fromkeys(
            ("HF_HUB_DISABLE_TELEMETRY", "MLFLOW_DISABLE_TELEMETRY", "DO_NOT_TRACK"), "1"
        )
        variables |= dict.fromkeys(("no_proxy", "NO_PROXY"), "127.0.0.1")
        variables |= {
            "HOME": str(tmp_path), "HF_HOME": str(tmp_path / "hf"), "HF_TOKEN": WRITE_TOKEN, "HF_HUB_OFFLINE": "0",
            "WANDB_ERROR_REPORTING": "false", "COMET_ERROR_TRACKING_ENABLE": "false",
            "NEPTUNE_API_TOKEN": neptune_token.decode(), "NEPTUNE_PROJECT": "me/project",
        }  # fmt: skip
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        (tmp_path / "work" / "out").mkdir(parents=True)
        (tmp_path / "work" / "out" / "old.txt").write_text("new")
        monkeypatch.chdir(tmp_path / "work")
        yield server


def script(code):
    return [sys.executable, "-c", f"import os\nURL = os.environ['SERVER']\n{code}\nprint('went', 'on')"]


def watched(words, steps=1):
    """Its problem, and what it printed."""
    with launch(Command(words), Plan(steps), Path.home(), 300) as running:
        running.wait()
        return running.problem, (running.folder / "output").read_text()


def reaches_unwatched(words, server, pattern):
    """It is stopped at that request, since the server may not know what to answer."""
    with subprocess.Popen(words, start_new_session=True) as process:
        deadline = time.monotonic() + 120
        while process.poll() is None and not server.requests(pattern) and time.monotonic() < deadline:
            time.sleep(0.05)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    return bool(server.requests(pattern))


def hub_writes(server):
    return server.requests(r"^(?!GET|HEAD)(?!.*(paths-info|validate-yaml))|xet-write")


def test_pushes_are_skipped_and_reads_go_through(server):
    words = script("""
import huggingface_hub as hub
assert open(hub.hf_hub_download("me/model", "old.txt")).read() == "old"
hub.get_paths_info("me/model", ["old.txt"])
assert hub.create_repo("me/new").repo_id == "me/new"
hub.create_commit("me/model", [hub.CommitOperationDelete("old.txt")], commit_message="m")
hub.upload_file(path_or_fileobj=b"x", path_in_repo="x.txt", repo_id="me/model")
hub.HfApi().upload_folder(repo_id="me/model", folder_path="out", run_as_future=True).result().oid
hub.upload_folder(repo_id="me/model", folder_path="out", delete_patterns="*")
hub.HfFileSystem().pipe_file("me/model/y.txt", b"y")
hub.create_tag("me/model", tag="v1")
""")
    _, printed = watched(words)
    assert "went on" in printed and not hub_writes(server) and server.requests("POST .*paths-info"), printed
    assert reaches_unwatched(words, server, "POST .*/commit/")


def test_the_hubs_own_command_pushes_nothing(server):
    words = [sys.executable, "-m", "huggingface_hub.cli.hf", "upload", "me/model", "out/old.txt"]
    assert "skipped" in watched(words)[1] and not hub_writes(server)
    assert reaches_unwatched(words, server, "POST .*/commit/")


def test_a_trainer_that_pushes_makes_its_steps(server):
    flags = ["--output_dir", "out", "--save_steps", "1", "--push_to_hub", "--hub_model_id", "me/new"]
    problem, printed = watched([sys.executable, ROOT / "tests/scripts/with_trainer.py", *flags], steps=3)
    assert problem is None and "skipped HfApi.upload_folder" in printed and not hub_writes(server), printed


# The package, the script, and a request that only a run which writes makes.
GO_ON = {
    "wandb": ("wandb", """
import wandb
wandb.init(mode="online", id="old", resume="must").log({"loss": 1})
wandb.finish()
wandb.init(settings=wandb.Settings(mode="online")).finish()
""", "/graphql"),
    "mlflow": ("mlflow", f"""
import mlflow
mlflow.set_tracking_uri(URL)
mlflow.set_experiment("e")
for run_id in (None, "{RUN}"):
    with mlflow.start_run(run_id):
        mlflow.log_metric("loss", 1)
        mlflow.log_artifact("out/old.txt")
client = mlflow.MlflowClient(tracking_uri=URL, registry_uri=URL)
client.log_param(client.create_run("7").info.run_id, "a", 1)
client.delete_run("{RUN}")
client.create_registered_model("m")
""", "(POST|PUT|PATCH|DELETE) "),
    "mlflow under Lightning": ("mlflow", f"""
from lightning.pytorch.loggers import MLFlowLogger
for run_id in (None, "{RUN}"):
    logger = MLFlowLogger("e", tracking_uri=URL, run_id=run_id)
    logger.log_metrics(dict(loss=1), 0)
    logger.finalize()
""", "(POST|PUT|PATCH|DELETE) "),
    "comet": ("comet_ml", f"""
import comet_ml
comet_ml.Experiment().log_metric("loss", 1)
comet_ml.ExistingExperiment(previous_experiment="{RUN}").log_metric("loss", 1)
""", "/logger/"),
    "comet's start": ("comet_ml", "import comet_ml; comet_ml.start(online=True).log_metric('loss', 1)", "/logger/"),
    "neptune": ("neptune", """
import neptune
neptune.init_run(with_id="A-1", mode="sync")["loss"].append(1)
neptune.init_model(key="M", mode="sync")["size"] = 1
""", "/api/"),
    "neptune-scale": ("neptune_scale", """
from neptune_scale import Run
with Run(run_id="a", mode="async") as run:
    run.log_metrics({"loss": 1}, step=1)
""", "/api/"),
    "clearml": ("clearml", """
os.environ["CLEARML_OFFLINE_MODE"] = "0"
from clearml import Task
Task.set_offline(False)
Task.init("project", "task", auto_connect_frameworks=False).get_logger().report_scalar("a", "b", 1, 0)
""", "auth.login"),
    "swanlab": ("swanlab", "import swanlab; swanlab.init(project='p', mode='online').log({'loss': 1})", "POST /api/"),
    "trackio's Space": ("trackio", "import trackio; trackio.init('p', space_id='me/s').log({'loss': 1})", "/spaces/"),
    "trackio's server": ("trackio", """
import trackio
trackio.init("p", server_url=URL + "?write_token=t").log({"loss": 1})
trackio.finish()
assert str(trackio.utils.TRACKIO_DIR).endswith("trackers")
""", "POST "),
}  # fmt: skip
STOPPED = {
    "a repository": ("huggingface_hub", "huggingface_hub.delete_repo('me/model')", "DELETE "),
    "its history": ("huggingface_hub", "huggingface_hub.super_squash_history('me/model')", "POST "),
    "a bucket": ("hf_xet", "import huggingface_hub as h; h.batch_bucket_files('me/b', add=[(b'x', 'x')])", "xet-write"),
    "a sweep": ("wandb", "wandb.sweep({'method': 'grid', 'parameters': {'a': {'value': 1}}}, 'me', 'p')", "mutation"),
    "wandb's Api": ("wandb", "wandb.Api().create_project('p', 'me')", "mutation"),
    "comet's API": ("comet_ml", "comet_ml.API().create_project('me', 'p')", "/write/"),
    "neptune's projects": ("neptune", "import neptune.management as m; m.delete_project('me/p')", "/api/"),
    "swanlab's Api": ("swanlab", "swanlab.Api().create_project(name='p', username='me')", "POST /api/project"),
}  # fmt: skip


def require(package):
    if importlib.util.find_spec(package) is None:
        pytest.skip(f"needs {package}")


@pytest.mark.parametrize(("package", "code", "write"), GO_ON.values(), ids=GO_ON)
def test_a_run_goes_on_offline(server, package, code, write):
    require(package)
    _, printed = watched(script(code))
    assert "went on" in printed and not server.requests(write), (printed, server.log)
    assert reaches_unwatched(script(code), server, write), server.log


@pytest.mark.parametrize(("package", "code", "write"), STOPPED.values(), ids=STOPPED)
def test_any_other_write_stops_even_a_script_that_catches_errors(server, package, code, write):
    require(package)
    words = script(
        f"import {package}, traceback\ntry:\n    {code}\nexcept BaseException:\n    traceback.print_exc()"
    )
    problem, printed = watched(words)
    assert "tried to change something on" in problem and not server.requests(write), (printed, server.log)
    assert reaches_unwatched(words, server, write), server.log
