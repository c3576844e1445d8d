"""Upload a golden in one commit."""

from pathlib import Path

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, constants, errors, get_token

from gradsnap.errors import InputError
from gradsnap.golden.atomic import OWN_SHARD
from gradsnap.golden.manifest import MANIFEST_NAME, Manifest
from gradsnap.golden.shards import check_content
from gradsnap.hub.card import CARD_NAME, golden_card, is_generated, repository_card
from gradsnap.hub.errors import LOG_IN, explained
from gradsnap.hub.uri import DEFAULT_REVISION, Uri

COMMIT_ATTEMPTS = 3


def push_golden(folder: Path, manifest: Manifest, uri: Uri, private: bool) -> Uri:
    """Returns `uri` at the new commit, or at the current one if the golden is already there."""
    if uri.is_pinned:
        raise InputError(f"Cannot push to {uri}: a commit cannot change. Name a branch, or leave out the @.")
    check_content(folder, manifest)
    api = HfApi(library_name="gradsnap")
    with explained(uri):
        if not constants.is_offline_mode() and not get_token():
            raise InputError(f"Cannot push to {uri}: it takes a token, and none is set. {LOG_IN}")
        for attempts_left in reversed(range(COMMIT_ATTEMPTS)):
            try:
                pinned = _commit(api, folder, manifest, uri, _head(api, uri, private))
                break
            except errors.HfHubHTTPError as error:
                # 412: another commit landed first, so what to delete must be worked out again.
                if error.response.status_code != 412 or not attempts_left:
                    raise
        missing = {MANIFEST_NAME, *manifest.stored_files} - _names(api, pinned)
    if missing:
        raise InputError(
            f"The Hub left {', '.join(sorted(missing))} out of {pinned}, so the golden there is incomplete. "
            "Remove the rule for it from the repository's .gitignore, and push again."
        )
    return pinned


def _head(api: HfApi, uri: Uri, private: bool) -> Uri:
    """The branch's current commit, in a repository that is made if need be."""
    try:
        info = api.repo_info(**uri.repo)
    except errors.RepositoryNotFoundError:
        if uri.revision != DEFAULT_REVISION:
            raise  # a new repository would not have the branch either
        api.create_repo(uri.repo_id, repo_type=uri.repo_type, private=private or None, exist_ok=True)
        info = api.repo_info(**uri.repo)
    if private and not info.private:
        raise InputError(
            f"{uri.repo_id} exists and is public, so nothing was uploaded. Make it private in its settings, "
            "name a new repository, or leave out --private."
        )
    return uri.at(str(info.sha))


def _commit(api: HfApi, folder: Path, manifest: Manifest, uri: Uri, head: Uri) -> Uri:
    present, files = _names(api, head), [*manifest.stored_files, MANIFEST_NAME]
    shards = set(filter(OWN_SHARD.fullmatch, present))
    if MANIFEST_NAME in present and not shards:
        raise InputError(f"{uri} holds a {MANIFEST_NAME} and no golden. Name another path for this one.")
    operations: list[CommitOperationAdd | CommitOperationDelete] = [
        *(CommitOperationAdd(uri.file(name), folder / name) for name in files),
        *(CommitOperationDelete(uri.file(name)) for name in sorted(shards.difference(files))),
    ]
    if CARD_NAME not in present or is_generated(_read_card(api, head)):
        operations.append(
            CommitOperationAdd(uri.file(CARD_NAME), golden_card(uri, folder, manifest).encode())
        )
    if uri.path and CARD_NAME not in _names(api, Uri(head.repo_type, head.repo_id, head.revision, "")):
        operations.append(CommitOperationAdd(CARD_NAME, repository_card(uri).encode()))
    commit = api.create_commit(
        **uri.repo,
        operations=operations,
        parent_commit=head.revision,
        commit_message=f"Push the golden {uri.name}",
        commit_description=f"Digest {manifest.digest}",
    )
    return uri.at(commit.oid)


def _names(api: HfApi, uri: Uri) -> set[str]:
    entries = api.list_repo_tree(path_in_repo=uri.path or None, **uri.repo)
    try:
        return {entry.path.rpartition("/")[2] for entry in entries}
    except errors.RemoteEntryNotFoundError:
        return set()


def _read_card(api: HfApi, uri: Uri) -> str:
    path = api.hf_hub_download(filename=uri.file(CARD_NAME), **uri.repo)
    return Path(path).read_text(encoding="utf-8", errors="replace")
