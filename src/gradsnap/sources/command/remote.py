"""Keep a watched command from writing to the Hub or to an experiment tracker. Imports none of them.

Where training can go on without a write, it is left out: a push is skipped, and a tracker's run is offline.
Any other write stops the command. Reads go through.
"""

import functools
import inspect
import os
import re
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn
from urllib.parse import urlsplit

from gradsnap.sources.command.channel import send, wait_to_be_stopped
from gradsnap.sources.command.patching import after_import, wrap

Around = Callable[..., Any]  # is given the library's function, and then its arguments

_OFFLINE = {
    "WANDB_MODE": "offline", "SWANLAB_MODE": "offline", "NEPTUNE_MODE": "offline", "COMET_MODE": "offline",
    "COMET_START_ONLINE": "0", "CLEARML_OFFLINE_MODE": "1", "DISABLE_MLFLOW_INTEGRATION": "TRUE",
    "MLFLOW_ALLOW_FILE_STORE": "true",
}  # fmt: skip
_TRACKER_FOLDERS = ("WANDB_DIR", "COMET_OFFLINE_DIRECTORY", "SWANLAB_LOG_DIR", "TRACKIO_DIR")
# Of a request's method and path. The Hub's client also posts to inference servers, which store nothing.
_HUB_WRITE = (
    r"(PUT|PATCH|DELETE) |GET .*/xet-write-token"
    r"|POST (?!.*/(paths-info(/[^/]+)?|validate-yaml)$).*(/api/(?!v\d)|\.git/|/endpoint/|/uploads$)"
)
_COMET_WRITE = r"\w+ .*/(write|logger|optimizer)/"
_SWANLAB_WRITE = r"(PUT|PATCH|DELETE) |POST (?!.*/(login/|house/metrics/|runs/shows|presigned/get))"
_WANDB_READS = ("api_", "auth_", "features_", "read_", "download_", "graphql_", "open_telemetry_")


def offline_variables(folder: Path) -> dict[str, str]:
    """The environment that keeps trackers offline, with their files in the launch's `folder`."""
    trackers = folder / "trackers"
    trackers.mkdir()
    variables = _OFFLINE | dict.fromkeys(_TRACKER_FOLDERS, str(trackers))
    return variables | {"MLFLOW_TRACKING_URI": _mlflow_uri(folder)}


def stay_offline(folder: Path) -> None:
    """Called in each of the command's Python processes as it starts, since arguments beat the environment."""
    for module, guards in _guards(folder).items():
        after_import(module, functools.partial(_install, guards))


def _guards(folder: Path) -> dict[str, dict[str, Around]]:
    """By module and function. Some are in only some versions of their library."""
    hub, wandb, comet, neptune, swanlab, trackio = (
        _Refusal(folder, service)
        for service in ("the Hub", "Weights & Biases", "Comet", "Neptune", "SwanLab", "Trackio")
    )
    skipped = ("create_branch", "create_tag", "preupload_lfs_files", "upload_large_folder")
    pushes: dict[str, Around] = dict.fromkeys(skipped, _skip)
    pushes |= {"create_repo": _skip_repo, "create_commit": _skip_commit, "upload_folder": _skip_commit}
    mlflow = functools.partial(_MlflowStore, _mlflow_uri(folder))
    return {
        "huggingface_hub.hf_api": {f"HfApi.{name}": around for name, around in pushes.items()},
        "huggingface_hub.utils._http": {"get_session": hub.in_session(_HUB_WRITE)},
        # hf_xet makes its own requests, with a token from this address.
        "huggingface_hub.utils._xet": {
            "xet_connection_info_refresh_url": hub.when(lambda token_type, **_: token_type == "write")
        },
        "huggingface_hub.repository": {
            f"Repository.{name}": hub for name in ("git_push", "add_tag", "delete_tag")
        },
        "wandb.sdk.wandb_init": {"init": _forcing(mode="offline")},
        "wandb.sdk.lib.gql_request": {"GraphQLSession.execute": wandb.when(_is_wandb_mutation)},
        "wandb.sdk.lib.service.service_connection": {
            "ServiceConnection.api_request": wandb.when(_is_wandb_write),
            "ServiceConnection.api_request_async": wandb.when(_is_wandb_write),
            "ServiceConnection.api_publish": wandb.when(_is_wandb_write),
            "ServiceConnection.init_sync": wandb,
        },
        "mlflow.tracking._tracking_service.registry": {"TrackingStoreRegistry.get_store": mlflow},
        "mlflow.tracking._model_registry.registry": {"ModelRegistryStoreRegistry.get_store": mlflow},
        "mlflow.store.artifact.artifact_repository_registry": {
            "ArtifactRepositoryRegistry.get_artifact_repository": _read_only_artifacts
        },
        "comet_ml": {"start": _forcing(online=False), "Experiment.__init__": _forcing(disabled=True)},
        "comet_ml.connection.http_session": {"get_http_session": comet.in_session(_COMET_WRITE)},
        "neptune": {
            "Run.__init__": _forcing(mode="offline", with_id=None),
            "Project.__init__": _forcing(mode="read-only"),
            "Model.__init__": _forcing(mode="debug"),
            "ModelVersion.__init__": _forcing(mode="debug"),
        },
        "neptune.management": dict.fromkeys(
            ("create_project", "delete_project", "trash_objects", "delete_objects_from_trash", "clear_trash"),
            neptune,
        ),
        "neptune_scale.api.run": {"Run.__init__": _forcing(mode="disabled")},
        "neptune_scale.projects": {"create_project": neptune},
        "clearml": {"Task.set_offline": _skip, "Task.init": _offline_task, "Task.create": _offline_task},
        "swanlab": {"init": _forcing(mode="offline")},
        "swanlab.sdk.internal.pkg.client.session": {
            "SessionWithRetry.send": swanlab.when(
                lambda _, request, **options: _matches(_SWANLAB_WRITE, request)
            )
        },
        "trackio": {"init": _local_trackio},
        "trackio.remote_client": {
            "RemoteClient.predict": trackio.when(
                lambda *_, api_name, **options: not api_name.startswith("/get")
            )
        },
    }


def _install(guards: dict[str, Around], module: Any) -> None:
    for path, around in guards.items():
        kind, _, name = path.rpartition(".")
        owner = getattr(module, kind, None) if kind else module
        if hasattr(owner, name):
            wrap(owner, name, around)
            # huggingface_hub's functions are methods of one HfApi, bound as it was imported.
            if inspect.ismethod(alias := vars(module).get(name)) and kind:
                setattr(module, name, getattr(alias.__self__, name))


class _Refusal:
    """Stops the command, by way of the supervisor, since the script could catch an exception."""

    def __init__(self, folder: Path, service: str) -> None:
        self._folder, self._service = folder, service

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        problem = (
            f"The command tried to change something on {self._service}, and gradsnap stopped it first. "
            "Turn that call off for the check."
        )
        stack = "".join(traceback.format_stack()[:-1][-20:])
        send(self._folder, -1, 0, 1, (problem, stack))
        wait_to_be_stopped(self._folder)

    def when(self, writes: Callable[..., bool]) -> Around:
        def around(call: Any, /, *args: Any, **kwargs: Any) -> Any:
            return self() if writes(*args, **kwargs) else call(*args, **kwargs)

        return around

    def in_session(self, pattern: str) -> Around:
        """For a function that returns a session of requests or httpx."""

        def around(get_session: Any, /, *args: Any, **kwargs: Any) -> Any:
            session = get_session(*args, **kwargs)
            if "send" not in vars(session):
                wrap(session, "send", self.when(lambda request, **_: _matches(pattern, request)))
            return session

        return around


def _matches(pattern: str, request: Any) -> bool:
    return re.match(pattern, f"{request.method} {urlsplit(str(request.url)).path}") is not None


def _forcing(**values: Any) -> Around:
    """Replaces these arguments, if the function has them, unless its `mode` already writes nothing."""

    def around(call: Any, /, *args: Any, **kwargs: Any) -> Any:
        signature = inspect.signature(call)
        bound = signature.bind(*args, **kwargs)
        if bound.arguments.get("mode") not in ("disabled", "read-only", "debug"):
            bound.arguments.update({name: values[name] for name in values if name in signature.parameters})
        return call(*bound.args, **bound.kwargs)

    return around


def _skip(call: Any, /, *args: Any, **kwargs: Any) -> None:
    print(f"gradsnap skipped {call.__qualname__}, so that the check changes nothing remote.", file=sys.stderr)


def _skip_repo(call: Any, api: Any, repo_id: str, **options: Any) -> Any:
    _skip(call)
    if "/" not in repo_id:
        repo_id = f"{api.whoami(options.get('token'))['name']}/{repo_id}"
    kind = "" if options.get("repo_type") in (None, "model") else f"{options['repo_type']}s/"
    return sys.modules["huggingface_hub.hf_api"].RepoUrl(f"https://huggingface.co/{kind}{repo_id}")


def _skip_commit(call: Any, api: Any, repo_id: str, *args: Any, **options: Any) -> Any:
    _skip(call)
    url, oid = "https://huggingface.co/nothing/pushed", "0" * 40
    commit = sys.modules["huggingface_hub.hf_api"].CommitInfo(
        commit_url=f"{url}/commit/{oid}", commit_message="", commit_description="", oid=oid
    )
    return api.run_as_future(lambda: commit) if options.get("run_as_future") else commit


def _is_wandb_mutation(session: Any, document: Any, *args: Any, **kwargs: Any) -> bool:
    return any(getattr(part, "operation", None) == "mutation" for part in document.definitions)


def _is_wandb_write(connection: Any, api_request: Any, *args: Any, **kwargs: Any) -> bool:
    if not api_request.WhichOneof("request").startswith(_WANDB_READS):
        return True
    query = api_request.graphql_request.query if hasattr(api_request, "graphql_request") else ""
    return re.search(r"(?m)(^|})\s*mutation\b", query) is not None


def _offline_task(call: Any, /, *args: Any, **kwargs: Any) -> Any:
    sys.modules["clearml"].Task.set_offline.__wrapped__(True)
    return call(*args, **kwargs)


def _local_trackio(call: Any, /, *args: Any, **kwargs: Any) -> Any:
    remote = ("space_id", "server_url", "dataset_id", "bucket_id", "webhook_url")
    for name in remote:
        os.environ.pop(f"TRACKIO_{name.upper()}", None)
    return _forcing(**dict.fromkeys(remote))(call, *args, **kwargs)


def _mlflow_uri(folder: Path) -> str:
    return (folder / "trackers" / "mlflow").as_uri()  # files, since mlflow-skinny has no database


class _MlflowStore:
    """Writes go to a store in the launch's folder. What that one lacks is read from the script's own."""

    def __init__(self, uri: str, get_store: Any, registry: Any, *args: Any, **kwargs: Any) -> None:
        self._ours = get_store(registry, uri)
        self._theirs = functools.partial(get_store, registry, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._ours, name)
        return functools.partial(self._call, name) if inspect.ismethod(found) else found

    def _call(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        result = None
        try:
            result = getattr(self._ours, name)(*args, **kwargs)
        except sys.modules["mlflow.exceptions"].MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            if name.startswith("create_") and "experiment_id" in kwargs:  # in the default one, then
                return getattr(self._ours, name)(*args, **kwargs | {"experiment_id": "0"})
        if not result and re.match(r"(get|search|list)_(?!or_)", name):
            return getattr(self._theirs(), name)(*args, **kwargs)
        return result


def _read_only_artifacts(call: Any, /, *args: Any, **kwargs: Any) -> Any:
    repository = call(*args, **kwargs)
    if type(repository).__name__ != "LocalArtifactRepository":  # files have a guard of their own
        for name in ("log_artifact", "log_artifacts", "delete_artifacts"):
            wrap(repository, name, _skip)
    return repository
