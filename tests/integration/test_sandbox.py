"""Each guard keeps a command from the user's files, as root and as an ordinary user."""

import contextlib
import fcntl
import json
import os
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest
from hub_server import Hub, Repo
from sandbox_support import NOBODY, is_running, limited, require
from support import ROOT, wait_until

SCRIPTS = ROOT / "tests" / "scripts"
# `train` does what the watcher does when training starts. `meet` waits for the test, which no file could tell.
PREAMBLE = """
import fcntl, glob, os, shutil, socket, subprocess, sys, tempfile, time
from pathlib import Path
def train():
    if "GRADSNAP_CAPTURE" in os.environ:
        from gradsnap.sources.command.channel import send
        from gradsnap.sources.command.sandbox.inside import mark_run_changed
        mark_run_changed()
        send(Path(os.environ["GRADSNAP_CAPTURE"]), 0, 0, 1, None)
def write(name, text="new"):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text)
def meet(text=""):
    with socket.socket(socket.AF_UNIX) as test:
        test.connect(os.environ["TEST_SOCKET"])
        test.sendall(f"{text}.".encode())
        test.recv(1)
"""


def python(code):
    return [sys.executable, "-c", PREAMBLE + code]


def state(folder):
    """Of each file and link, all but the time of its last reading."""
    found = {}
    for path in Path(folder).rglob("*"):
        status = path.lstat()
        content = os.readlink(path) if path.is_symlink() else path.is_file() and path.read_bytes()
        times = () if path.is_dir() else (status.st_mtime_ns, status.st_ctime_ns)
        found[str(path.relative_to(folder))] = (status.st_ino, status.st_mode, content, *times)
    return found


class Machine:
    """A home, a working folder and a temporary one. The Landlock guard is in force because `unshare` is refused."""

    def __init__(self, root, guard, user):
        self.root, self.guard, self.user = root, guard, user
        self.work, self.home, self.tmp = (root / name for name in ("my work,1:a", "home", "tmp"))
        for folder in (self.work, self.home, self.tmp):
            folder.mkdir()
        self.limits = {"user": user, "refuse": ["unshare"] if guard == "landlock" else []}
        inherited = {
            k: v for k, v in os.environ.items() if not k.startswith(("XDG_", "HF_", "TORCH", "GRADSNAP_"))
        }
        self.variables = inherited | {"HOME": str(self.home), "TMPDIR": str(self.tmp), "OMP_NUM_THREADS": "1"}
        self.variables |= {"TEST_SOCKET": str(root / "socket"), "PYTHONDONTWRITEBYTECODE": "1"}
        self.listener = socket.create_server(str(root / "socket"), family=socket.AF_UNIX)
        self.listener.settimeout(30)

    def write(self, *names):
        for name in names:
            (self.work / name).parent.mkdir(parents=True, exist_ok=True)
            (self.work / name).write_text(f"old {name}")

    def start(self, words, **limits):
        if self.user:
            for path in (self.root, *self.root.rglob("*")):
                if path.lstat().st_uid != self.user:
                    os.lchown(path, self.user, self.user)
        self.before = state(self.work)
        command = limited(words, **self.limits | limits)
        return subprocess.Popen(command, cwd=self.work, env=self.variables, stdout=subprocess.PIPE, text=True)

    def start_watching(self, *commands, **limits):
        return self.start([sys.executable, SCRIPTS / "watch.py", json.dumps(commands)], **limits)

    def finish(self, process, crashes=False):
        result = SimpleNamespace(**json.loads(process.communicate()[0]))
        assert crashes or (
            result.guard == self.guard and "never stepped an optimizer on" in result.problem
        ), f"{result.problem}\n{result.output}"
        assert not self.scratch()
        return result

    def watch(self, *commands, crashes=False, **limits):
        return self.finish(self.start_watching(*commands, **limits), crashes)

    def scratch(self):
        """Not the links to other tests' folders, which a shadow of /tmp holds."""
        return [path for path in self.root.rglob("gradsnap-run-*") if not path.is_symlink()]

    def new_names(self):
        """Asserts that all that was there is as it was."""
        after = state(self.work)
        assert {name: after.get(name) for name in self.before} == self.before
        return sorted(after.keys() - self.before.keys())

    @contextlib.contextmanager
    def meeting(self):
        with self.listener.accept()[0] as script:
            yield script.recv(1000).decode()[:-1]


@contextlib.contextmanager
def open_machine(guard, who):
    if who == "root" and os.getuid():
        pytest.skip("needs root")
    user = NOBODY if who == "user" and not os.getuid() else None
    require(guard, user)
    with tempfile.TemporaryDirectory() as root:  # pytest's own folders are closed to other users
        machine = Machine(Path(root).resolve(), guard, user)
        with machine.listener:
            yield machine


@pytest.fixture(params=["namespace-root", "namespace-user", "landlock-root", "landlock-user"])
def machine(request):
    with open_machine(*request.param.split("-")) as machine:
        yield machine


@pytest.fixture(params=["namespace", "landlock"])
def users_machine(request):
    """For the tests that import torch."""
    with open_machine(request.param, "user") as machine:
        yield machine


CHANGES = (
    "write('out/last.pt')",
    "f = open('out/last.pt', 'r+b'); f.write(b'X'); f.close(); print(f.name)",
    "os.write(os.open('out/last.pt', os.O_WRONLY | os.O_TRUNC), b'new')",
    "write('latest/weights')",
    "write('out/tmp'); os.replace('out/tmp', 'out/last.pt')",
    "os.rename('out/last.pt', 'out/last.bak'); write('out/last.pt')",
    "os.link('out/last.pt', 'out/twin'); write('out/twin')",
    "shutil.rmtree('out'); write('out/step-1/other')",
    "os.mkdir('out/step-3')\nfor old in sorted(glob.glob('out/step-*'))[:-1]: shutil.rmtree(old)",
    "os.rename('out', 'before'); os.mkdir('out'); shutil.move('before/step-2', 'out')",
    "write('t/weights'); shutil.rmtree('out/step-2'); os.rename('t', 'out/step-2')",
    "os.remove('latest'); os.symlink('out/step-1', 'latest'); print(os.readlink('latest'))",
    "tempfile.TemporaryFile(dir='out').write(b'new'); tempfile.NamedTemporaryFile(dir='out').close()",
    "subprocess.run([sys.executable, '-c', 'import shutil; shutil.rmtree(\"step-1\")'], cwd='out')",
    "write('out/made.py', 'print(7)'); sys.path.insert(0, os.path.abspath('out')); import made",
    "write('out/a.log'); os.remove('out/last.pt'); print([path.name for path in Path.cwd().glob('out/*.*')])",
    "import bz2; bz2.open('out/step-1/weights', 'wb').close(); os.truncate('out/step-1/weights', 2)",
    "import sqlite3; sqlite3.connect(os.path.abspath('runs.db')).execute('create table t(a)')",
    "os.system('mkdir -p out/logs; echo 1 > out/logs/a; echo 2 >> out/last.pt; mv out/step-1 out/logs')",
    "for call in os.rmdir, os.remove, os.mkdir:\n try: call('out/step-1')\n except OSError as error: print(error)",
)
EACH_CHANGE = f"""
train()
for number, change in enumerate({CHANGES!r}):
    os.chdir(str(number))
    exec(change)
    for folder, folders, files in sorted(os.walk("out")):
        print(number, folder, sorted(folders), [(name, Path(folder, name).read_text()) for name in sorted(files)])
    print(os.getcwd(), os.path.realpath("latest"), flush=True)
    os.chdir("..")
"""


@pytest.mark.parametrize("imported_first", ["", "bz2, glob, shutil, tarfile, tempfile"])
def test_the_script_sees_its_changes_and_the_user_does_not(machine, imported_first):
    """Another package's .pth file may import modules before gradsnap's does."""
    command = python(EACH_CHANGE)
    if imported_first:
        command[1:] = ["-S", "-c", f"import site, {imported_first}; site.main(){command[-1]}"]
    for number in range(len(CHANGES)):
        machine.write(*(f"{number}/out/{name}" for name in ("last.pt", "step-1/weights", "step-2/weights")))
        (machine.work / f"{number}/latest").symlink_to("out/step-2")
    seen = machine.watch(command).output
    assert machine.new_names() == []
    assert seen == machine.start(command).communicate()[0]


@pytest.mark.parametrize(("seed", "shell"), [(1, "shell"), (2, "shell"), (3, "python")])
def test_random_operations_beside_another_writer(machine, seed, shell):
    machine.write("old/a/a/a", "old/a/a/b", "old/a/b", "old/b/a", "old/b/b/c", "old/b/c/a", "old/c")
    code = f"""
sys.path.append({str(SCRIPTS)!r})
import random_file_operations
random_file_operations.run({seed}, 50, {shell == "shell"})
train()
random_file_operations.run({-seed - 100}, 150, {shell == "shell"})
"""
    code = code if shell == "shell" else "train()" + code.replace("train()", "")
    process, theirs = machine.start_watching(python(f"write('new/ours'); meet()\n{code}\nmeet()")), {}

    def write_beside():
        while len(theirs) < 12 or not done.wait(0.005):
            folder = ("new", "beside", "old/a", "old/b/b")[len(theirs) % (4 if shell == "shell" else 2)]
            path = machine.work / folder / f"theirs-{len(theirs)}"
            path.parent.mkdir(exist_ok=True)
            path.write_text(theirs.setdefault(path, path.name))

    with machine.meeting():
        done, writer = threading.Event(), threading.Thread(target=write_beside)
        writer.start()
    try:
        with machine.meeting():
            pass
        seen = machine.finish(process).output
    finally:
        done.set()
        writer.join()
    new = machine.new_names()
    assert {path: path.read_text() for path in theirs} == theirs
    assert sum(line[:1].isdigit() and "failed" not in line for line in seen.splitlines()) > 10
    if shell == "python":  # all of it came after training started, and went as it would have gone unwatched
        assert not [name for name in new if name.startswith("old")]
        assert seen == machine.start(python(code)).communicate()[0]


def test_what_escapes_python_changes_no_old_file(machine):
    machine.write("model.pt", "archived.pt", "deep/.hidden/rotated.pt", "big.bin")
    os.truncate(machine.work / "big.bin", 2**20)
    native = (
        "import ctypes, sys; c, f = ctypes.CDLL(None), sys.argv[1].encode(); c.truncate(f, 1); c.unlink(f)"
    )
    lines = ["mkdir backup", "mv archived.pt backup", "echo new > big.bin", "rm deep/.hidden/rotated.pt"]
    lines += [shlex.join([sys.executable, "-I", "-S", "-c", native, str(machine.work / "model.pt")])]
    lines += [f"rm -rf {shlex.quote(str(machine.work))}/*", shlex.join(python("train()"))]
    machine.watch("; ".join(lines))
    assert machine.new_names() == []


def test_a_launch_script_can_write_its_logs(machine):
    machine.write("logs/last.log")
    train = shlex.join(python("train(); print('trained')"))
    script = (
        f"set -e; mkdir -p out/1; {train} > out/1/log; cp out/1/log $TMPDIR/x; cat $TMPDIR/x >> logs/last.log"
    )
    assert machine.watch(f"{script}; cat logs/last.log").output == "old logs/last.logtrained\n"
    assert machine.new_names() == []


def test_only_downloads_and_data_that_was_finished_before_training_are_kept(machine):
    machine.write("old.bin", "moved.bin", "results/a")
    code = """
write("tokens.bin"); write("data/train/0.bin"); os.utime("data/train/0.bin", (7, 7)); os.symlink("train", "data/all")
write("old.bin"); os.mkdir("empty"); write("backup/x.tmp"); os.rename("moved.bin", "backup/moved.bin")
shutil.rmtree("results"); write("results/b")
write("runs/1/config.yaml"); write("start.log")
write("grows.csv"); write("out/config.json"); os.symlink("out/model.pt", "best")
log = open("half.bin", "w"); log.write("half"); log.flush()
write(tempfile.mkdtemp() + "/x"); write(tempfile.gettempdir() + "/corpus.txt"); write("taken.bin")
train()
open("grows.csv", "a").write("+"); write("out/model.pt"); write("late.pt")
cache = Path.home() / ".cache"
write(cache / "chat/model.pt"); write(cache / "torch/hub/checkpoints/resnet.pt")
write(cache / "huggingface/hub/models--a--b/blobs/1"); write(cache / "huggingface/hub/models--a--b/blobs/2.incomplete")
meet()
if os.fork():
    os._exit(1)
time.sleep(600)
"""
    process = machine.start_watching(python(code))
    with machine.meeting():
        machine.write("taken.bin")
    assert "exited with code 1" in machine.finish(process, crashes=True).problem
    assert machine.new_names() == [
        "data",
        "data/all",
        "data/train",
        "data/train/0.bin",
        "taken.bin",
        "tokens.bin",
    ]
    assert (machine.work / "data/all/0.bin").stat().st_mtime == 7
    assert (machine.work / "taken.bin").read_text() == "old taken.bin"
    assert sorted(path.name for path in machine.home.rglob("*") if path.is_file()) == ["1", "resnet.pt"]
    assert os.listdir(machine.tmp) == ["corpus.txt"]


def test_the_users_repositories_gain_nothing_and_a_new_clone_is_kept(machine):
    git = "git -c user.name=a -c user.email=a@example.org -c safe.directory=*"
    before = (
        f"{git} init -q code; cd code; echo 1 > a; {git} add a; {git} commit -qm 1; {git} pack-refs --all"
    )
    subprocess.run(f"{before}; {git} clone -q --bare . ../bare", shell=True, cwd=machine.work, check=True)
    during = f"{git} clone -q --no-hardlinks bare clone; cd code; {git} commit -qm 2 --allow-empty; {git} tag run-1; "
    during += f"{git} push -q ../bare run-1; {git} worktree add -q ../tree"
    # Landlock refuses git these writes.
    machine.watch(
        python(f"subprocess.run({during!r}, shell=True, check={machine.guard == 'namespace'}); train()")
    )
    assert {name.split("/")[0] for name in machine.new_names()} <= {"clone"}
    assert machine.guard == "landlock" or (machine.work / "clone/.git/HEAD").exists()


def test_a_download_during_training_serves_the_next_run(users_machine):
    code = "train(); import huggingface_hub as hub; print(open(hub.hf_hub_download('owner/model', 'a.txt')).read())"
    with Hub() as hub:
        hub.repos["owner/model"] = Repo()
        hub.repos["owner/model"].commit({"a.txt": b"weights"})
        users_machine.variables["HF_ENDPOINT"] = hub.url
        assert users_machine.watch(python(code)).output.endswith("weights\n")
        users_machine.variables["HF_HUB_OFFLINE"] = "1"
        assert users_machine.start(python(code)).communicate()[0] == "weights\n"


def test_nothing_is_kept_of_a_script_whose_training_is_not_seen(machine):
    machine.watch(python("write('checkpoints/last.pt')"))
    assert machine.new_names() == []


def test_a_launch_that_resumes_sees_the_checkpoint_and_none_stays(machine):
    machine.write("out/last.pt", "out/first.pt")
    first = "write('data/0'); train(); write('out/last.pt'); write('ckpt/2'); os.remove('out/first.pt')"
    second = "print(sorted(glob.glob('*/*')), open('out/last.pt').read()); write('converted.pt'); train()"
    assert machine.watch(python(first), python(second)).output == "['ckpt/2', 'data/0', 'out/last.pt'] new\n"
    assert machine.new_names() == ["data", "data/0"]


def is_free(path, lock):
    with open(path, "a") as file:
        try:
            lock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
    return True


@pytest.mark.parametrize("kind", ["flock", "lockf"])
def test_a_lock_excludes_other_processes_both_ways(machine, kind):
    machine.write("theirs.lock")
    code = f"""
try:
    fcntl.{kind}(open("theirs.lock", "w"), fcntl.LOCK_EX | fcntl.LOCK_NB)
except BlockingIOError:
    print("excluded")
os.mkdir("cache")
for release in "file.close()", "fcntl.{kind}(file, fcntl.LOCK_UN)":
    fcntl.{kind}(file := open("cache/ours.lock", "w"), fcntl.LOCK_EX)
    meet(); exec(release); meet()
write("cache/data"); fcntl.{kind}(open("table.csv", "w"), fcntl.LOCK_EX); os.remove("table.csv"); train()
"""
    lock, ours = getattr(fcntl, kind), machine.work / "cache/ours.lock"
    process = machine.start_watching(python("meet()" + code))
    with contextlib.ExitStack() as held:
        with machine.meeting():
            lock(held.enter_context(open(machine.work / "theirs.lock", "a")), fcntl.LOCK_EX)
        for _ in range(2):
            with machine.meeting():
                assert not is_free(ours, lock)
            with machine.meeting():
                wait_until(lambda: is_free(ours, lock))
    assert machine.finish(process).output == "excluded\n"
    assert machine.new_names() == ["cache", "cache/data", "cache/ours.lock"]


def test_shared_memory_works_and_the_users_files_there_stay(machine):
    code = """
from multiprocessing import get_context, shared_memory
write(sys.argv[1]); write(sys.argv[1] + "-checkpoint")
memory, fork = shared_memory.SharedMemory(create=True, size=1), get_context("fork")
def child():
    again = shared_memory.SharedMemory(memory.name)
    again.buf[0] = 7
    queue.put(1)
queue = fork.Queue(); fork.Process(target=child).start(); queue.get(timeout=20)
print(memory.buf[0]); memory.unlink(); train()
"""
    with tempfile.NamedTemporaryFile(dir="/dev/shm") as theirs:
        os.chown(theirs.name, machine.user or -1, machine.user or -1)
        assert machine.watch([*python(code), theirs.name]).output == "7\n"
        assert theirs.read() == b"" and not os.path.exists(f"{theirs.name}-checkpoint")


def test_a_working_folder_with_a_mount_in_it(machine):
    require("namespace")
    machine.write("log.txt", "big.bin", "out/last.pt")
    os.truncate(machine.work / "big.bin", 2**23)
    (machine.work / "data").mkdir()
    code = """
write("tokens.bin"); train()
for name in "log.txt", "out/last.pt", "data/new", "new.pt":
    write(name); print(open(name).read())
os.rename("new.pt", "out/new.pt"); os.system("echo 2> /dev/null > big.bin")
"""
    output = machine.watch(python(code), disks={str(machine.work / "data"): "1m"}).output
    assert output.startswith("new\n" * 4) and machine.new_names() == ["tokens.bin"]


def test_a_full_scratch_disk_is_named(machine):
    require("namespace")
    code = "train(); open('model.pt', 'wb').write(bytes(2**23))"
    problem = machine.watch(python(code), crashes=True, disks={str(machine.home): "2m"}).problem
    assert f"{machine.home}/.cache/gradsnap/launches, is full" in problem and "XDG_CACHE_HOME" in problem
    assert "crashed" not in problem
    machine.variables["XDG_CACHE_HOME"] = str(machine.root / "larger")
    machine.watch(python(code), disks={str(machine.home): "2m"})


SNAP = [sys.executable, "-m", "gradsnap"]
HANGS = """
train(); write("checkpoint.pt")
daemon = subprocess.check_output("env -i setsid sleep 600 > /dev/null & echo $!", shell=True, text=True)
meet(f"{os.getpid()} {daemon}"); time.sleep(600)
"""


def test_a_hangup_cleans_up_unless_it_is_ignored(machine):
    for handler, code in ("default", 128 + signal.SIGHUP), ("ignore", 128 + signal.SIGTERM):
        process = machine.start(
            ["env", f"--{handler}-signal=HUP", *SNAP, "record", "--out", "G", "--", *python(HANGS)]
        )
        with machine.meeting() as processes:
            process.send_signal(signal.SIGHUP)
            if handler == "ignore":
                process.terminate()
        process.communicate()
        assert process.returncode == code and not any(is_running(int(pid)) for pid in processes.split())
        assert machine.new_names() == [] and not machine.scratch()


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_a_signal_that_arrives_in_a_finalizer_still_stops_snap(number):
    code = f"""
import signal, time, weakref
from gradsnap.cli.signals import exit_on_signals
signal.signal(signal.SIGHUP, signal.SIG_DFL)
with exit_on_signals():
    weakref.finalize(set(), signal.raise_signal, {int(number)})
    time.sleep(60)
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 128 + number and "Exception ignored" in done.stderr


def test_after_a_kill_the_command_ends_and_the_next_snap_removes_only_what_is_abandoned(machine):
    process = machine.start([*SNAP, "record", "--out", "G", "--", *python(HANGS)])
    with machine.meeting() as processes:
        abandoned = machine.scratch()
        live = machine.start_watching(python("write('x'); meet(); print(open('x').read())"))
        with machine.meeting():
            process.kill()
            process.communicate()
            wait_until(lambda: not any(is_running(int(pid)) for pid in processes.split()))
            assert abandoned and [path for path in abandoned if not path.exists()] == []
            machine.start([*SNAP, "show", "--help"]).communicate()
            assert not any(path.exists() for path in abandoned) and not os.listdir(machine.work)
    assert machine.finish(live).output == "new\n"


def test_a_rank_that_a_server_starts_guards_itself():
    with open_machine("namespace", "user") as machine:
        require("landlock", machine.user)
        machine.write("model.pt")
        process = machine.start_watching(python("meet(os.environ['GRADSNAP_CAPTURE'])"))
        with machine.meeting() as folder:
            code = f"train(); write('model.pt'); print(os.system('rm \"{machine.work}/model.pt\" 2> /dev/null') > 0)"
            words = limited(["env", f"GRADSNAP_CAPTURE={folder}", *python(code)], user=machine.user)
            assert subprocess.check_output(words, cwd=machine.work, env=machine.variables) == b"True\n"
        assert machine.finish(process, crashes=True).guard == "landlock" and machine.new_names() == []


def test_root_without_the_right_to_mount_can_use_other_users_files():
    """As in a container that allows user namespaces."""
    if not shutil.which("setpriv"):
        pytest.skip("needs setpriv")
    with open_machine("namespace", "root") as machine:
        machine.write("out/model.pt")
        os.chown(machine.work / "out", NOBODY, NOBODY)
        command = json.dumps([python("write('out/model.pt'); print(os.readlink('/proc/self/ns/user'))")])
        process = machine.start(
            ["setpriv", "--bounding-set=-sys_admin", sys.executable, SCRIPTS / "watch.py", command]
        )
        assert machine.finish(process).output.strip() != os.readlink("/proc/self/ns/user")
        assert machine.new_names() == []


@pytest.mark.parametrize(("memory", "guard"), [("2g", "namespace"), ("64m", "landlock")])
def test_a_container_whose_disks_are_all_overlays(memory, guard):
    """None can hold another overlay's changes."""
    with open_machine("namespace", "root") as machine, tempfile.TemporaryDirectory(dir="/var/tmp") as layers:
        require("landlock")
        machine.write("model.pt")
        script = f"set -e; mount -t tmpfs -o size={memory} none /dev/shm; mount -t tmpfs none {layers}; cd {layers}"
        for number, folder in enumerate((machine.home, machine.tmp, "/var/tmp")):
            options = f"lowerdir={folder},upperdir={number}/upper,workdir={number}/work"
            script += f"; mkdir -p {number}/upper {number}/work; mount -t overlay -o {options} none {folder}"
        command = json.dumps([python("write('tokens.bin'); train(); write('model.pt')")])
        watch = shlex.join([sys.executable, str(SCRIPTS / "watch.py"), command])
        process = machine.start(
            ["unshare", "--mount", "sh", "-c", f'{script}; cd "$0"; {watch}', machine.work]
        )
        machine.guard = guard
        machine.finish(process)
        assert machine.new_names() == ["tokens.bin"]


def test_a_folder_of_another_group_can_be_written_in():
    """A cluster's project folders are so, and a user namespace cannot map the group."""
    if os.getuid():
        pytest.skip("needs root, to give files away")
    with open_machine("namespace", "user") as machine:
        machine.write("out/old.pt")
        for path in (machine.work, *machine.work.rglob("*")):
            os.chown(path, NOBODY, 1)
        machine.watch(python("train(); write('out/new.pt'); os.replace('out/new.pt', 'out/old.pt')"))
        problem = machine.watch(python("open('out/old.pt', 'a')"), crashes=True).problem
        assert "GRADSNAP_GUARD=landlock" in problem and machine.new_names() == []
        require("landlock", machine.user)
        machine.work.chmod(0o2775)  # which gives its group to all that is made in it
        machine.guard = "landlock"
        machine.watch(python("open('out/old.pt', 'a')"))


def test_a_write_that_landlock_refuses_is_explained():
    with open_machine("landlock", "user") as machine:
        problem = machine.watch(f"echo 1 > {machine.home}/log", crashes=True).problem
        assert "gradsnap may have refused a write" in problem and "relative path" in problem


def test_without_a_guard_nothing_runs_unless_the_user_asks():
    with open_machine("landlock", "user") as machine:
        machine.write("model.pt")
        command, refuse = python("write('model.pt'); print('ran')"), ["unshare", "landlock"]
        result = machine.watch(command, crashes=True, refuse=refuse)
        assert (result.guard, result.output) == (None, "") and "GRADSNAP_GUARD=python" in result.problem
        machine.variables["GRADSNAP_GUARD"] = machine.guard = "python"
        assert machine.watch(command, refuse=refuse).output == "ran\n" and machine.new_names() == []


def test_the_doctor_names_the_guard(machine):
    code = "from gradsnap.sources.command.sandbox.supervising import describe_guard; print(*describe_guard())"
    assert machine.start(python(code)).communicate()[0].startswith(f"True {machine.guard} guard")


LIBRARIES = """
import datasets, torch, torch.distributed.checkpoint as dcp
datasets.disable_progress_bars()
rows = datasets.load_dataset("json", data_files="rows.json", split="train")
rows = rows.map(lambda row: print("mapping") or {"y": 2 * row["x"]})
torch.nn.functional.dropout(torch.ones(1))
write("features.pt")
train()
rows.map(lambda row: {"z": 1}, cache_file_name=os.path.abspath("late.arrow"))
print(next(iter(torch.utils.data.DataLoader(rows, num_workers=1)))["y"])
saved, loaded = {"w": torch.ones(1)}, {"w": torch.zeros(1)}
dcp.save(saved, checkpoint_id=os.path.abspath("dcp")); dcp.load(loaded, checkpoint_id=os.path.abspath("dcp"))
torch.jit.script(torch.nn.Identity()).save(os.path.abspath("old.pt")); torch.jit.load(os.path.abspath("old.pt"))
print(loaded)
"""


def test_libraries_work_and_their_data_cache_is_kept(users_machine):
    pytest.importorskip("datasets")
    machine = users_machine
    machine.write("old.pt")
    (machine.work / "rows.json").write_text('{"x": 3}')
    machine.variables["HF_HUB_OFFLINE"] = "1"
    output = machine.watch(python(LIBRARIES)).output
    assert "mapping" in output and "tensor([6])" in output and "{'w': tensor([1.])}" in output
    assert machine.new_names() == []
    assert len(list(machine.home.rglob("*.arrow"))) == 2


COMPILES = """
os.environ["TORCHINDUCTOR_CACHE_DIR"] = os.path.abspath("cache")
import torch
from torch._dynamo.utils import counters
from torch._inductor import config
config.compile_threads, config.cpp.vec_isa_ok = 1, False  # so that no compiler is run
print(torch.compiler.config.cache_key_tag)
model = lambda x: torch.nn.functional.dropout(x @ x, 0.5)
torch.compile(model, fullgraph=True)(torch.ones(8, 8))
write("features.pt"); train()
print("hits", counters["aot_autograd"]["autograd_cache_hit"])
"""


def test_launches_share_a_compile_cache_that_is_not_the_users(users_machine):
    machine = users_machine
    output = machine.watch(python(COMPILES)).output
    assert "gradsnap-" in output and "hits 0" in output and machine.new_names() == []
    assert "hits 1" in machine.watch(python(COMPILES)).output
