"""The real command and the real huggingface_hub client, against the server in hub_server.py."""

# ruff: noqa: F811
import dataclasses
import errno
import itertools
import json
import os
import resource
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
from architectures import write_config
from hub_server import READ_TOKEN, STRANGER_TOKEN
from hub_support import PULLED, URI, content, hub, ok, refusing, repo  # noqa: F401
from huggingface_hub import constants
from support import ESM, LLAMA, ROOT, read_runs, snap, snap_process

from gradsnap.golden.manifest import dump_manifest
from gradsnap.golden.parsing import read_manifest
from gradsnap.golden.shards import check_content
from gradsnap.hub.locate import locate
from gradsnap.hub.lock import LOCK_PATH, read_lock
from gradsnap.hub.uri import Uri, parse_uri

# Raised inside huggingface_hub, once for each part that it uploads.
pytestmark = pytest.mark.filterwarnings("ignore:Use 'content=:DeprecationWarning")

SHARD_DOWNLOAD = r"GET .*/resolve/.*\.safetensors"


def shards(folder):
    """Largest first."""
    files = read_manifest(folder).files
    return sorted(files, key=lambda name: -files[name].size)


def digest(folder):
    """Of a golden that must be whole."""
    manifest = read_manifest(Path(folder))
    check_content(Path(folder), manifest)
    return manifest.digest


def flipped(data):
    return data[:-1] + bytes([data[-1] ^ 1])


def push(*arguments):
    return ok("push", *arguments).splitlines()[-1]


def clear_cache():
    shutil.rmtree(constants.HF_HUB_CACHE, ignore_errors=True)


def edit_lock(**changes):
    fields = json.loads(LOCK_PATH.read_text())
    fields["goldens"][0] |= changes
    LOCK_PATH.write_text(json.dumps(fields))


def cutting(honest):
    return dataclasses.replace(honest(), cut_at=1000)


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    """Made before `hub` sets HF_ENDPOINT, which the shared fork server would read once and keep."""
    folder = tmp_path_factory.mktemp("recorded")
    model = write_config(folder / "model", "llama", num_hidden_layers=1)
    ok("record", "--model", model, "--out", folder / "golden", "--calibrate", "fp32", "--device", "cpu")
    return folder / "golden"


def test_record_push_clear_the_cache_and_verify_online_then_offline(recorded, hub):
    pinned = push(recorded, URI, "--private")
    assert pinned == f"hf://acme/goldens@{hub.repos['acme/goldens'].refs['main']}/tiny"
    shutil.rmtree(recorded)
    clear_cache()

    ok("verify", URI, "--device", "cpu", "--json", "online.json")
    assert hub.requests(SHARD_DOWNLOAD)
    hub.log.clear()
    offline = snap_process(
        *("verify", URI, pinned, "--device", "cpu", "--json", "offline.json"),
        env=os.environ | {"HF_HUB_OFFLINE": "1"},
    )
    assert offline.code == 0 and hub.log == [], offline.output
    runs = read_runs("online.json") + read_runs("offline.json")
    assert [(run["golden"], run["verdict"]) for run in runs] == [
        (URI, "pass"),
        (URI, "pass"),
        (pinned, "pass"),
    ]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("hf://a/b", Uri("model", "a/b", "main", "")),
        ("hf://a/b@v1/", Uri("model", "a/b", "v1", "")),
        ("hf:/datasets/a/b/c/d@e", Uri("dataset", "a/b", "main", "c/d@e")),
        ("hf://a/b@refs%2Fpr%2F1/c", Uri("model", "a/b", "refs/pr/1", "c")),
        ("hf://a/b@refs/pr/12/c", Uri("model", "a/b", "refs/pr/12", "c")),
    ],
)
def test_uris_parse_and_print(text, expected):
    assert parse_uri(text) == expected == parse_uri(str(expected))


@pytest.mark.parametrize(
    "text",
    ["hf://", "hf://a", "hf://datasets/a", "hf://spaces/a/b", "hf://a/b c", "hf://a/b@/c", "hf://a/b/../c",
     "hf://a/b@..%2Fx/c", "hf://a/b//c", "acme/goldens"],
)  # fmt: skip
def test_a_bad_uri_is_refused_before_any_request(hub, text):
    snap("pull", text).refused(text, "hf://[datasets/]ORG/REPO[@REVISION]/PATH")
    assert hub.log == []


def test_imports_stay_light(hub):
    script = f"""
import sys
from gradsnap.cli.main import snap
from gradsnap.hub.locate import locate
snap.main(["--help"], standalone_mode=False)
locate({str(LLAMA)!r})
assert not {{"torch", "huggingface_hub"}} & set(sys.modules)
snap.main(["push", {str(LLAMA)!r}, {URI!r}], standalone_mode=False)
snap.main(["pull", {URI!r}], standalone_mode=False)
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)
    assert content(PULLED) == content(LLAMA)


@pytest.mark.parametrize("uri", [URI, "hf://acme/goldens", "hf://datasets/acme/goldens/a b/tiny"])
def test_push_makes_one_commit_that_pulls_back_the_same(hub, uri):
    pinned = push(LLAMA, uri)
    ((name, repo),) = hub.repos.items()
    assert uri.startswith(f"hf://{name}") and not repo.private and len(repo.commits) == 2
    assert hub.requests(r"PUT /lfs/\w+$") and hub.requests("/complete$")
    card = repo.files()[parse_uri(uri).file("README.md")].decode()
    assert digest(LLAMA) in card and uri in card and b"- gradsnap" in repo.files()["README.md"]
    assert push(LLAMA, uri) == pinned and len(repo.commits) == 2
    ok("pull", pinned, "--out", "copy")
    clear_cache()
    assert content("copy") == content(LLAMA)


def test_push_replaces_the_old_golden_and_nothing_else(hub):
    first = push(LLAMA, URI)
    repo = hub.repos["acme/goldens"]
    theirs = {"tiny/model.safetensors": b"1", f"tiny/old/{shards(LLAMA)[0]}": b"2", "README.md": b"Mine"}
    repo.commit(theirs)
    push(ESM, URI)
    files = dict(repo.files())
    assert digest(ESM).encode() in files.pop("tiny/README.md") and files.pop(".gitattributes")
    assert files == theirs | {f"tiny/{name}": data for name, data in content(ESM).items()}
    assert locate(first)[1].digest == digest(LLAMA)


def test_push_keeps_an_edited_card(hub):
    push(LLAMA, URI)
    repo = hub.repos["acme/goldens"]
    edited = repo.files()["tiny/README.md"].replace(b"# tiny", b"# Ours")
    repo.commit({"tiny/README.md": edited})
    push(ESM, URI)
    assert repo.files()["tiny/README.md"] == edited


def test_push_to_a_pull_request(repo):
    repo.refs["refs/pr/1"] = repo.refs["main"]
    push(ESM, "hf://acme/goldens@refs%2Fpr%2F1/tiny")
    assert locate("hf://acme/goldens@refs%2Fpr%2F1/tiny")[1].digest == digest(ESM)
    assert locate(Path(URI))[1].digest == digest(LLAMA)


def test_private_never_publishes(hub, repo):
    snap("push", ESM, URI, "--private").refused("is public", "nothing was uploaded")
    assert not hub.requests("POST|PUT")
    push(ESM, "hf://acme/secret", "--private")
    assert hub.repos["acme/secret"].private


def test_a_damaged_golden_is_not_pushed(hub):
    shard = Path(shutil.copytree(LLAMA, "g")) / shards(LLAMA)[0]
    shard.write_bytes(flipped(shard.read_bytes()))
    snap("push", "g", URI).refused(shard, "fails its checksum")
    assert hub.log == []


def test_push_refusals(hub, repo, monkeypatch):
    head = repo.commit({"app/manifest.json": b"{}"})
    snap("push", ESM, "hf://acme/goldens/app").refused("holds a manifest.json and no golden")
    snap("push", ESM, f"hf://acme/goldens@{head}/x").refused("a commit cannot change")
    snap("push", ESM, "hf://acme/goldens@dev/x").refused("no revision 'dev'", "Create the branch")
    monkeypatch.setenv("HF_TOKEN", READ_TOKEN)
    snap("push", ESM, URI).refused("write access to acme/goldens")
    monkeypatch.setenv("HF_TOKEN", "hf_expired")
    snap("push", ESM, URI).refused("rejected the token")
    monkeypatch.delenv("HF_TOKEN")
    snap("push", ESM, URI).refused("takes a token", "hf auth login")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    snap("push", ESM, URI).refused("Unset HF_HUB_OFFLINE")
    assert repo.refs["main"] == head


def test_a_failed_upload_commits_nothing_and_a_passing_failure_is_retried(hub, repo):
    head = repo.refs["main"]
    hub.inject("PUT /lfs", refusing(503, "Slow down"))
    snap("push", ESM, URI, "--lock").refused("the Hub is failing", "503")
    assert repo.refs["main"] == head and not LOCK_PATH.exists()
    hub.faults[0].times = 2
    assert locate(push(ESM, URI))[1].digest == digest(ESM)


def test_push_starts_over_when_another_commit_lands_first(hub, repo):
    stray = f"tiny/results-{'0' * 16}.safetensors"
    hub.inject("POST .*/commit/", lambda honest: repo.commit({stray: b"x"}) and honest(), times=1)
    assert locate(push(ESM, URI))[1].digest == digest(ESM)
    assert stray not in repo.files()


def test_push_notices_files_that_the_hub_ignored(repo):
    repo.commit({".gitignore": b"*.safetensors"})
    snap("push", ESM, "hf://acme/goldens/esm").refused("incomplete", ".gitignore", shards(ESM)[0])


def test_only_stored_files_travel(hub):
    folder = Path(shutil.copytree(LLAMA, "g"))
    manifest = read_manifest(folder)
    linked = manifest.tensors[manifest.keys("weight")[0]].file
    manifest.files[linked].linked = True
    (folder / "manifest.json").write_text(dump_manifest(manifest))
    (folder / "notes.txt").write_text("private")
    push(folder, URI)
    repo, wanted = hub.repos["acme/goldens"], set(content(LLAMA)) - {linked}
    assert {Path(path).name for path in repo.files()} == wanted | {"README.md", ".gitattributes"}
    repo.commit({"tiny/other.safetensors": b"x"})
    ok("pull", URI)
    assert {Path(line).name for line in hub.requests("/resolve/")} == wanted == set(content(PULLED))


def test_all_files_come_from_one_commit(hub, repo):
    def move_on(honest):
        repo.commit({f"tiny/{name}": None for name in shards(LLAMA)})
        return honest()

    hub.inject(r"HEAD .*\.safetensors", move_on, times=1)
    assert digest(locate(URI)[0]) == digest(LLAMA)


def test_ranks_share_one_download(hub, repo):
    hub.inject(SHARD_DOWNLOAD, lambda honest: time.sleep(0.5) or honest(), times=2)
    ranks = [subprocess.Popen([sys.executable, "-m", "gradsnap", "show", URI]) for _ in range(3)]
    assert [rank.wait() for rank in ranks] == [0, 0, 0]
    assert sorted(Path(line).name for line in hub.requests(SHARD_DOWNLOAD)) == sorted(shards(LLAMA))


def test_not_found_says_what_was_not(repo):
    snap("show", "hf://acme/nothing/x").refused("acme/nothing was not found", "hf://datasets/")
    snap("show", "hf://acme/goldens@v9/tiny").refused("no revision 'v9'")
    snap("show", "hf://acme/goldens/huge").refused("no huge/manifest.json", "Check the path")
    repo.commit({f"tiny/{shards(LLAMA)[0]}": None})
    snap("show", URI).refused(shards(LLAMA)[0], "is not on the Hub", "snap push")


@pytest.mark.parametrize(
    ("setting", "token", "phrases"),
    [
        ("private", "", ["needs a token", "hf auth login"]),
        ("private", STRANGER_TOKEN, ["your token cannot read it"]),
        ("private", "hf_expired", ["rejected the token", "hf auth login"]),
        ("gated", "", ["is gated", "No token is set"]),
        ("gated", STRANGER_TOKEN, ["is gated", "Ask for access", "no access yet"]),
    ],
)
def test_no_access(repo, monkeypatch, setting, token, phrases):
    setattr(repo, setting, True)
    monkeypatch.setenv("HF_TOKEN", token)
    snap("pull", URI).refused(URI, *phrases)
    monkeypatch.setenv("HF_TOKEN", READ_TOKEN)
    ok("pull", URI)


@pytest.mark.parametrize("method", ["HEAD", "GET"])
def test_a_rate_limit_is_retried_then_named(hub, repo, method):
    hub.inject(method, refusing(429, "Too many", headers={"RateLimit": '"resolvers";r=0;t=42'}))
    snap("pull", URI).refused("rate limit", "in 42 s")
    hub.faults[0].times = 3
    ok("pull", URI)


def test_an_interrupted_download_is_retried_then_named(hub, repo):
    hub.inject(f"GET .*{shards(LLAMA)[0]}", cutting)
    snap("pull", URI).refused(f"download of {shards(LLAMA)[0]} was interrupted", "Run the command again")
    assert not PULLED.exists()
    hub.faults[0].times = 2
    ok("pull", URI)
    assert content(PULLED) == content(LLAMA)


def test_offline_with_an_empty_cache(hub, repo, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    snap("show", URI).refused("offline mode is on", f"snap pull {URI}")
    assert hub.log == []


def test_an_unreachable_hub_leaves_the_cache_and_a_warning(hub, repo, monkeypatch, caplog):
    def refuse(*arguments, **options):
        raise ConnectionRefusedError(errno.ECONNREFUSED, "Connection refused")

    ok("show", URI)
    ok("show", URI)
    assert "may be old" not in caplog.text
    monkeypatch.setattr(socket, "create_connection", refuse)
    ok("show", URI)
    assert "may be old" in caplog.text
    clear_cache()
    snap("show", URI).refused(f"{hub.url} cannot be reached", "HF_ENDPOINT")
    snap("push", ESM, URI).refused(f"{hub.url} cannot be reached")


@pytest.mark.parametrize("damage", [flipped, lambda data: data[:100]], ids=["flipped", "truncated"])
@pytest.mark.parametrize("victim", ["manifest", "shard"])
def test_a_damaged_cache_is_repaired_by_the_command_that_the_message_gives(repo, victim, damage):
    ok("pull", URI)
    path = locate(URI)[0] / ("manifest.json" if victim == "manifest" else shards(LLAMA)[0])
    path.write_bytes(damage(path.read_bytes()))
    result = snap("show", URI)
    result.refused(path, "cached copy", "`snap pull hf://")
    ok(*result.output.split("`")[1].split()[1:])
    assert digest(locate(URI)[0]) == digest(LLAMA)


def test_damage_on_the_hub_is_told_from_damage_in_the_cache(repo):
    name = f"tiny/{shards(LLAMA)[0]}"
    repo.commit({name: flipped(repo.files()[name])})
    snap("pull", URI, "--lock").refused("damaged on the Hub")
    assert not PULLED.exists() and not LOCK_PATH.exists()


def test_a_bare_pull_fetches_what_the_lock_file_lists(hub, monkeypatch):
    commit = parse_uri(push(LLAMA, URI, "--lock")).revision
    entry = {"name": "tiny", "uri": URI, "commit": commit, "digest": digest(LLAMA)}
    assert json.loads(LOCK_PATH.read_text()) == {"lock_version": 1, "goldens": [entry]}
    snap("push", ESM, "hf://datasets/acme/more/tiny", "--lock").refused("'tiny' is already", "--name")
    push(ESM, "hf://datasets/acme/more/tiny", "--lock", "--name", "esm")
    assert "still pins" in ok("push", ESM, URI)
    ok("pull")
    assert content(PULLED) == content(LLAMA) and content("goldens/esm") == content(ESM)
    ok("pull", "--out", "elsewhere")
    assert sorted(os.listdir("elsewhere")) == ["esm", "tiny"]
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert locate(URI)[1].digest == digest(LLAMA)
    clear_cache()
    assert ok("pull").count("is already") == 2


def test_a_pin_moves_only_with_lock(repo):
    ok("pull", URI, "--lock")
    push(ESM, URI)
    assert "is already" in ok("pull", URI)
    snap("pull", URI, "--lock").refused("different golden", "--force")
    assert [pin.digest for pin in read_lock()] == [digest(LLAMA)] == [digest(PULLED)]
    ok("pull", URI, "--lock", "--force")
    assert [pin.digest for pin in read_lock()] == [digest(ESM)] and content(PULLED) == content(ESM)


def test_locking_a_commit_keeps_the_branch_pinned(hub):
    first = push(LLAMA, URI)
    push(ESM, URI, "--lock")
    ok("pull", first, "--lock")
    assert locate(URI)[1].digest == digest(LLAMA)


def test_content_that_does_not_match_its_digest_is_refused(hub):
    pinned = push(LLAMA, URI, "--lock")
    edit_lock(digest=digest(ESM))
    for command in (
        ["pull"],
        ["pull", "--force"],
        ["pull", pinned, "--lock"],
        ["show", URI],
        ["show", pinned],
    ):
        snap(*command).refused(LOCK_PATH, digest(ESM), digest(LLAMA))
    assert not PULLED.exists() and not hub.requests(SHARD_DOWNLOAD)
    push(ESM, "hf://acme/goldens/valid", "--lock")
    snap("pull").refused("1 of 2 goldens were not pulled")
    assert digest("goldens/valid") == digest(ESM)


@pytest.mark.parametrize(
    ("change", "phrase"),
    [
        ("", "not JSON"),
        ("<<<<<<< HEAD\n", "merge conflict"),
        ("[]", "no valid lock_version"),
        ('{"lock_version": 2}', "Upgrade gradsnap"),
        ({"name": "../tiny"}, "not a plain folder name"),
        ({"commit": "main"}, "40 hex digits"),
        ({"digest": "sha256:"}, "64 hex digits"),
        ({"uri": "acme/goldens"}, "does not start with hf://"),
        ({"uri": f"hf://acme/goldens@{'1' * 40}/tiny"}, "disagree"),
        ({"comit": ""}, "Did you mean 'commit'"),
    ],
)
def test_a_bad_lock_file_is_refused_and_kept(hub, change, phrase):
    entry = {"name": "tiny", "uri": URI, "commit": "0" * 40, "digest": "sha256:" + "0" * 64}
    text = change if isinstance(change, str) else json.dumps({"lock_version": 1, "goldens": [entry | change]})
    LOCK_PATH.parent.mkdir()
    LOCK_PATH.write_text(text)
    for command in (["pull"], ["show", URI], ["push", LLAMA, URI, "--lock"]):
        snap(*command).refused(LOCK_PATH, phrase)
    assert hub.log == [] and LOCK_PATH.read_text() == text
    ok("show", LLAMA)


def test_a_bare_pull_needs_a_lock_file(hub):
    snap("pull").refused("There is no goldens/gradsnap.lock")
    snap("pull", "--lock").refused("need a URI")


def test_the_committed_lock_file_is_valid(monkeypatch):
    monkeypatch.chdir(ROOT)
    assert len(read_lock()) == len(json.loads(LOCK_PATH.read_text())["goldens"])


def test_pull_mends_its_own_copy_and_spares_other_files(repo):
    ok("pull", URI)
    (PULLED / shards(LLAMA)[0]).unlink()
    ok("pull", URI)
    assert content(PULLED) == content(LLAMA)
    Path("notes").mkdir()
    Path("notes/todo.txt").write_text("mine")
    snap("pull", URI, "--out", "notes", "--force").refused("holds other files")
    assert content("notes") == {"todo.txt": b"mine"}


def test_kill_during_a_download(hub, repo):
    shutil.copytree(ESM, PULLED)

    def kill(honest):
        process.kill()
        return cutting(honest)

    hub.inject(f"GET .*{shards(LLAMA)[0]}", kill, times=1)
    process = subprocess.Popen([sys.executable, "-m", "gradsnap", "pull", URI, "--force"])
    assert process.wait() == -signal.SIGKILL and content(PULLED) == content(ESM)
    ok("pull", URI, "--force")
    assert content(PULLED) == content(LLAMA)


# For each n in turn: put the old golden back, and kill a pull before its nth change to a file.
KILLER = """
import itertools, os, shutil, signal, sys
import gradsnap.hub.pull
from gradsnap.cli.main import snap

for n in itertools.count():
    shutil.copytree("before", f"run-{n}/goldens")
    if not (child := os.fork()):
        os.chdir(f"run-{n}")
        changes = itertools.count()

        def hook(event, arguments):
            if event in ("os.rename", "os.remove", "shutil.copyfile") and next(changes) == n:
                os.kill(os.getpid(), signal.SIGKILL)

        sys.addaudithook(hook)
        snap.main(["pull", sys.argv[1], "--force", "--lock"])
    if (code := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])) != -signal.SIGKILL:
        sys.exit(code)
"""


def test_kill_at_every_step_of_a_pull_leaves_the_old_golden_or_the_new(hub, tmp_path, monkeypatch):
    ok("pull", push(ESM, URI), "--lock")
    os.rename("goldens", "before")
    pinned = push(LLAMA, URI)
    locate(pinned)
    subprocess.run([sys.executable, "-c", KILLER, pinned], check=True)
    states = []
    for run in sorted(tmp_path.glob("run-*"), key=lambda path: int(path.name[4:])):
        monkeypatch.chdir(run)
        states.append((digest(PULLED), read_lock()[0].digest))
        ok("pull", pinned, "--force", "--lock")
        assert digest(PULLED) == read_lock()[0].digest == digest(LLAMA)
    old, new = digest(ESM), digest(LLAMA)
    assert [state for state, _ in itertools.groupby(states)] == [(old, old), (new, old), (new, new)]


@pytest.mark.parametrize(("cached", "phrase"), [(False, "HF_HUB_CACHE"), (True, "Nothing there was lost")])
def test_a_full_disk_leaves_the_old_golden(repo, cached, phrase):
    shutil.copytree(ESM, PULLED)
    if cached:
        locate(URI)
    # Past this limit a write fails part way, as on a full disk.
    limit = read_manifest(LLAMA).files[shards(LLAMA)[0]].size - 1
    full = snap_process(
        "pull", URI, "--force", preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))
    )
    full.refused(phrase, "Free some space")
    assert content(PULLED) == content(ESM) and not list(Path("goldens").rglob("*partial*"))
    ok("pull", URI, "--force")
    assert content(PULLED) == content(LLAMA)


def test_a_full_disk_leaves_the_old_lock_file(hub, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    push(LLAMA, URI, "--lock")
    before = content("goldens")
    monkeypatch.setattr(os, "fsync", full)
    snap("push", ESM, URI, "--lock").refused(f"Cannot write {LOCK_PATH}", "No space left")
    assert content("goldens") == before
