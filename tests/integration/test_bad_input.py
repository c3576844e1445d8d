"""Damaged goldens, the stated limits, and recording that is cut short."""

import errno
import itertools
import json
import multiprocessing
import os
import resource
import shutil
import signal
import subprocess
import sys
import time

import pytest
from architectures import write_config
from support import ESM, LLAMA, snap, snap_process

from gradsnap.errors import InputError
from gradsnap.golden.atomic import publish, staging
from gradsnap.golden.manifest import FORMAT_VERSION, MANIFEST_NAME, digest_of
from gradsnap.golden.parsing import (
    MAX_CONTAINERS,
    MAX_MANIFEST_BYTES,
    MAX_NESTING,
    MAX_TENSORS,
    read_manifest,
)
from gradsnap.golden.shards import check_content

NEXT_STEP = "record it again"
FORK = multiprocessing.get_context("fork")


@pytest.fixture
def golden(tmp_path):
    return shutil.copytree(LLAMA, tmp_path / "golden")


def shard_of(golden, kind):
    """The file of the last tensor of a kind, and that tensor's entry."""
    manifest = read_manifest(golden)
    entry = manifest.tensors[manifest.keys(kind)[-1]]
    return golden / entry.file, entry


def flip_bit(path, offset):
    data = bytearray(path.read_bytes())
    data[offset] ^= 1
    path.write_bytes(data)


def edit(golden, change, sign=True):
    """With `sign` the digest is made to match, as by another tool that writes the format."""
    fields = json.loads((golden / MANIFEST_NAME).read_text())
    change(fields)
    if sign:
        fields["digest"] = digest_of(fields)
    (golden / MANIFEST_NAME).write_text(json.dumps(fields))


def whole(folder):
    """The digest of a golden, once every byte of it has been checked."""
    manifest = read_manifest(folder)
    check_content(folder, manifest)
    return manifest.digest


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def refused_everywhere(golden, *phrases):
    for command in (["verify", golden], ["show", golden], ["selftest", golden], ["diff", LLAMA, golden]):
        snap(*command).refused(*phrases)


@pytest.mark.parametrize(
    ("damage", "cause", "step"),
    [
        (lambda path: os.truncate(path, path.stat().st_size - 1), "truncated", NEXT_STEP),
        (lambda path: os.truncate(path, 0), "truncated", NEXT_STEP),
        (lambda path: os.truncate(path, path.stat().st_size + 1), "too long", NEXT_STEP),
        (lambda path: flip_bit(path, 20), "header fails its checksum", NEXT_STEP),
        (os.unlink, "is missing", NEXT_STEP),
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n"), "LFS", "git lfs pull"),
    ],
)
def test_a_damaged_shard_is_refused(golden, damage, cause, step):
    path, _ = shard_of(golden, "grad")
    damage(path)
    refused_everywhere(golden, path, cause, step)


@pytest.mark.parametrize("kind", ["weight", "batch", "loss", "logits", "grad", "activation", "noise"])
def test_a_flipped_bit_is_never_a_numerical_difference_or_a_pass(golden, kind):
    path, entry = shard_of(golden, kind)
    flip_bit(path, entry.offset)
    for command in (["verify", golden], ["show", golden, "--check"], ["diff", golden, LLAMA]):
        snap(*command).refused(path, "fails its checksum", NEXT_STEP)


def test_damage_found_on_several_ranks_is_still_bad_input(golden):
    path, entry = shard_of(golden, "grad")
    flip_bit(path, entry.offset + entry.rows * entry.row_bytes - 1)
    snap("verify", golden, "--strategy", "fsdp2", "--nproc", 2, "--device", "cpu").refused(path, "checksum")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (os.unlink, "is missing"),
        (lambda path: os.truncate(path, 500), "not JSON"),
        (lambda path: path.write_bytes(b"\xff" * 64), "not JSON"),
        (lambda path: path.write_text("<<<<<<< HEAD\n" + path.read_text()), "not JSON"),
        (lambda path: path.write_text("[]"), "no valid format_version"),
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n"), "git lfs pull"),
        (lambda path: os.truncate(path, MAX_MANIFEST_BYTES + 1), "limit of 128 MiB"),
        (lambda path: path.write_text("[" * 33 + "]" * 33), f"limit of {MAX_NESTING} levels"),
        (lambda path: path.write_text("[" * 200_000), f"limit of {MAX_NESTING} levels"),
        (lambda path: path.write_text("[" + "[]," * MAX_CONTAINERS + "0]"), "limit of 5,000,000 lists"),
        (lambda path: path.write_text("[" + "0," * 11_000_000 + "0]"), "limit of 10,000,000 values"),
    ],
)  # fmt: skip
def test_an_unreadable_manifest_is_refused(golden, damage, message):
    damage(golden / MANIFEST_NAME)
    refused_everywhere(golden, golden / MANIFEST_NAME, message)


def test_an_edited_manifest_is_refused(golden):
    edit(golden, lambda fields: fields["task"]["num_targets"].insert(0, 1), sign=False)
    refused_everywhere(golden, golden / MANIFEST_NAME, "edited after recording", NEXT_STEP)


def test_a_newer_format_asks_for_an_upgrade(golden):
    edit(golden, lambda fields: fields.update(format_version=FORMAT_VERSION + 1, novelty=True))
    refused_everywhere(golden, golden / MANIFEST_NAME, f"version {FORMAT_VERSION + 1}", "Upgrade gradsnap")


def test_too_many_tensors_are_refused(golden):
    edit(golden, lambda fields: fields.update(tensors=dict.fromkeys(range(MAX_TENSORS + 1), 0)), sign=False)
    snap("verify", golden).refused(golden / MANIFEST_NAME, "limit of 500,000 tensors")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors: tensors.pop("logits"), "'logits' is not listed"),
        (lambda tensors: tensors.pop(next(k for k in tensors if k.startswith("grad/"))), "is not listed"),
        (lambda tensors: tensors["logits"]["shape"].append(10**9), "does not fit its file"),
        (lambda tensors: tensors["logits"].update(offset=-8), "does not fit its file"),
        (lambda tensors: tensors["logits"].update(shape="large"), "must be a list"),
        (lambda tensors: tensors.update({f"step{'9' * 5000}/loss": tensors["loss"]}), "not a valid manifest"),
    ],
)
def test_a_manifest_that_contradicts_itself_is_refused(golden, change, message):
    edit(golden, lambda fields: change(fields["tensors"]))
    snap("verify", golden).refused(golden / MANIFEST_NAME, message)


@pytest.mark.parametrize("place", ["../{name}", "{parent}/{name}", "sub/../../{name}"])
def test_a_path_that_leaves_the_folder_is_refused(golden, place):
    path, _ = shard_of(golden, "grad")
    path.rename(golden.parent / path.name)
    outside = place.format(name=path.name, parent=golden.parent)
    edit(golden, lambda fields: fields.update(json.loads(json.dumps(fields).replace(path.name, outside))))
    refused_everywhere(golden, outside, "inside the golden's folder")


def test_a_path_that_is_no_golden_is_refused(golden):
    snap("verify", golden / "absent").refused("no golden folder", "snap record")
    snap("verify", golden / MANIFEST_NAME).refused("a golden is a folder")


@pytest.mark.parametrize(
    ("setting", "what"),
    [
        ({"auto_map": {"AutoModelForCausalLM": "planted.Model"}}, "remote code"),
        ({"text_config": {"auto_map": {"AutoConfig": "planted.Config"}}}, "remote code"),
        ({"_attn_implementation": "someone/some-kernel"}, "a kernel from the Hub"),
        ({"use_kernels": True}, "a kernel from the Hub"),
    ],
)
def test_a_config_that_names_code_needs_trust(golden, tmp_path, monkeypatch, setting, what):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    model = write_config(tmp_path / "model", "llama", **setting)
    (model / "planted.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    edit(golden, lambda f: f["task"].update(model=str(model), config=f["task"]["config"] | setting))
    snap("verify", golden).refused(golden / MANIFEST_NAME, what, "--trust-remote-code")
    for source in (["--from", golden], ["--model", model]):
        snap("record", *source, "--out", tmp_path / "new").refused(what, "--trust-remote-code")
    assert names(tmp_path) == ["golden", "model"]


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ({"vocab_size": 10**12}, "over 4 times the size"),
        ({"hidden_size": 2**24}, "over 4 times the size"),
        ({"num_hidden_layers": 999}, "over 4 times the size"),
        ({"num_hidden_layers": 10**9}, "past the limit"),
        ({"num_labels": 10**10}, "past the limit"),
        ({"hidden_act": "no such function"}, "builds no model"),
    ],
)
def test_a_config_that_does_not_fit_the_weights_is_refused(golden, setting, message):
    edit(golden, lambda fields: fields["task"]["config"].update(setting))
    snap("verify", golden).refused(golden / MANIFEST_NAME, message)


def test_a_read_only_golden_with_crlf_verifies_and_is_never_written(golden):
    def state():
        return {
            path: (path.stat().st_mtime_ns, path.stat().st_ctime_ns) for path in (golden, *golden.iterdir())
        }

    manifest = golden / MANIFEST_NAME
    manifest.write_bytes(b"\xef\xbb\xbf" + manifest.read_bytes().replace(b"\n", b"\r\n"))
    for path in state():
        path.chmod(0o555)
    before = state()  # permissions do not bind root, but a write would still show here
    try:
        assert snap("verify", golden).code == 0
        assert snap("verify", golden, "--exact").code == 1
        assert state() == before
    finally:
        golden.chmod(0o755)


def test_record_replaces_only_a_golden_and_only_with_force(golden, tmp_path):
    snap("record", "--from", ESM, "--out", golden).refused(golden, "--force")
    app = tmp_path / "app"
    app.mkdir()
    (app / MANIFEST_NAME).write_text('{"name": "another tool"}')
    snap("record", "--from", ESM, "--out", app, "--force").refused(app, "holds other files")
    snap("record", "--from", ESM, "--out", app / MANIFEST_NAME, "--force").refused("is a file")
    assert whole(golden) == whole(LLAMA) and "another tool" in (app / MANIFEST_NAME).read_text()


def put(source, destination, force=True, before_publishing=lambda: None):
    """What `snap record` does around the computation."""
    with staging(destination) as folder:
        for path in source.iterdir():
            shutil.copyfile(path, folder / path.name)
        before_publishing()
        publish(folder, destination, force)


def put_and_exit(*arguments):
    try:
        put(*arguments)
    except InputError:
        sys.exit(2)


def put_with_fault(destination, fault, step, fired):
    """Die, or find the disk full, just before the `step`th thing that is done to a file."""
    count = itertools.count()

    def hook(event, arguments):
        touches_files = event in ("open", "os.mkdir", "os.rename", "os.remove", "os.rmdir")
        if touches_files and next(count) == step:
            fired.set()
            if fault == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    sys.addaudithook(hook)
    put_and_exit(ESM, destination)


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("replacing", [True, False])
@pytest.mark.parametrize(("fault", "codes"), [("kill", {-signal.SIGKILL}), ("full disk", {0, 2})])
def test_a_fault_at_any_step_leaves_the_old_golden_or_the_new(tmp_path, fault, codes, replacing):
    old, new, outcomes = whole(LLAMA) if replacing else None, whole(ESM), set()
    for step in itertools.count():
        destination, fired = tmp_path / "parent" / "golden", FORK.Event()
        shutil.rmtree(destination.parent, ignore_errors=True)
        if replacing:
            shutil.copytree(LLAMA, destination)
        child = FORK.Process(target=put_with_fault, args=(destination, fault, step, fired))
        child.start()
        child.join()
        if not fired.is_set():
            break
        outcome = whole(destination) if destination.exists() else None
        assert child.exitcode in codes and outcome in ((new,) if child.exitcode == 0 else (old, new))
        outcomes.add(outcome)
        put(ESM, destination)  # the next recording clears up
        assert names(destination) == names(ESM) and names(destination.parent) == ["golden"]
    assert outcomes == {old, new}


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize(("force", "codes"), [(True, [0, 0]), (False, [0, 2])])
def test_two_records_to_one_place_do_not_mix(tmp_path, force, codes):
    for attempt in range(10):
        destination = tmp_path / ("golden" if force else f"golden{attempt}")
        both_staged = FORK.Barrier(2, timeout=60)
        children = [
            FORK.Process(target=put_and_exit, args=(source, destination, force, both_staged.wait))
            for source in (LLAMA, ESM)
        ]
        for child in children:
            child.start()
        for child in children:
            child.join()
        winner = {whole(LLAMA): LLAMA, whole(ESM): ESM}[whole(destination)]
        assert sorted(child.exitcode for child in children) == codes
        assert names(destination) == names(winner) and children[winner == ESM].exitcode == 0


def test_a_real_recording_on_a_full_disk_keeps_the_old_golden(golden):
    result = snap_process(
        "record", "--from", ESM, "--out", golden, "--force", "--calibrate", "fp32",
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000)),
        env=os.environ | {"PYTHONDONTWRITEBYTECODE": "1"},  # the limit would cut Python's own caches short
    )  # fmt: skip
    result.refused(golden, "File too large", "Free some space")
    assert whole(golden) == whole(LLAMA) and names(golden) == names(LLAMA)


def test_a_real_recording_that_is_killed_keeps_the_old_golden(golden, tmp_path_factory):
    stuck = (
        tmp_path_factory.mktemp("stuck") / "stuck.py"
    )  # so that the recording cannot end before it is killed
    stuck.write_text("import time\ndef backend(model, context):\n    time.sleep(600)\n")
    arguments = ["record", "--from", str(ESM), "--out", str(golden), "--force", "--calibrate", "fp32"]
    with subprocess.Popen(
        [sys.executable, "-m", "gradsnap", *arguments, "--backend", f"{stuck}:backend"]
    ) as recorder:
        while not any(golden.glob(".*/*.safetensors")) and recorder.poll() is None:
            time.sleep(0.005)
        recorder.kill()
    assert recorder.returncode == -signal.SIGKILL and whole(golden) == whole(LLAMA)
    (golden / "README.md").write_text("The user's own notes")
    assert snap(*arguments).code == 0 and whole(golden) != whole(LLAMA)
    assert names(golden) == sorted([*read_manifest(golden).files, MANIFEST_NAME, "README.md"])
