"""A Hub of our own for the real huggingface_hub client, and what its tests share."""

import os
import socket
import time
import types
from pathlib import Path

import pytest
from hub_server import WRITE_TOKEN, Hub, Refusal, Repo
from huggingface_hub import constants, file_download
from huggingface_hub.utils import _http
from support import LLAMA, snap

URI = "hf://acme/goldens/tiny"
PULLED = Path("goldens/tiny")


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """An empty Hub, cache and working folder, for this process and those it starts."""
    home = tmp_path / "hf"
    with Hub() as server:
        for name in list(os.environ):
            if name.startswith(("HF_", "HUGGING", "TRANSFORMERS_OFFLINE")) or name.lower().endswith("_proxy"):
                monkeypatch.delenv(name)
        switches = ["HF_HUB_DISABLE_XET", "HF_HUB_DISABLE_TELEMETRY"]
        variables = {"HF_ENDPOINT": server.url, "HF_HOME": str(home), "HF_TOKEN": WRITE_TOKEN}
        for name, value in (variables | dict.fromkeys(switches, "1")).items():
            monkeypatch.setenv(name, value)
        # The client read the variables when it was imported.
        for name, value in {
            "ENDPOINT": server.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": server.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(home / "hub"),
            "HF_TOKEN_PATH": str(home / "token"),
            "HF_HUB_OFFLINE": False,
            **dict.fromkeys(switches, True),
        }.items():
            monkeypatch.setattr(constants, name, value)
        connect = socket.create_connection

        def connect_here(address, *arguments, **options):
            assert address == ("127.0.0.1", server.port)
            return connect(address, *arguments, **options)

        monkeypatch.setattr(socket, "create_connection", connect_here)
        # The client's retries run, without their half minute of waiting.
        impatient = types.SimpleNamespace(**vars(time) | {"sleep": lambda seconds: None})
        for module in (_http, file_download):
            monkeypatch.setattr(module, "time", impatient)
        monkeypatch.chdir(tmp_path)
        _http.close_session()
        yield server
        _http.close_session()


@pytest.fixture
def repo(hub):
    """A public repository with a golden at URI."""
    repo = hub.repos["acme/goldens"] = Repo()
    repo.commit({f"tiny/{name}": data for name, data in content(LLAMA).items()})
    return repo


def content(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir() if path.is_file()}


def ok(*arguments):
    result = snap(*arguments)
    assert result.code == 0, result.output
    return result.output


def refusing(*arguments, **options):
    return lambda honest: Refusal(*arguments, **options).reply
