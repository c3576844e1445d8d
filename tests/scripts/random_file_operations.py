"""Change the working folder at random, from Python and from a shell, and print what came of each change."""

import os
import random
import shutil
import subprocess
import sys
from pathlib import Path

PYTHON = (
    lambda a, b: Path(a).write_text(b),
    lambda a, b: Path(a).open("a").write(b),  # noqa: SIM115
    lambda a, b: open(a, "r+").write("X"),  # noqa: SIM115
    lambda a, b: open(a, "x").close(),
    lambda a, b: os.truncate(a, 2),
    lambda a, b: os.remove(a),
    lambda a, b: os.mkdir(a),
    lambda a, b: os.makedirs(a),
    lambda a, b: os.rmdir(a),
    lambda a, b: shutil.rmtree(a),
    lambda a, b: os.replace(a, b),
    lambda a, b: os.rename(os.path.abspath(a), b),
    lambda a, b: shutil.copy2(a, b),
    lambda a, b: os.symlink(os.path.abspath(a), b),
    lambda a, b: os.chmod(a, 0o750),
    lambda a, b: os.utime(a, (5, 5)),
)
SHELL = ("echo {1} > {0}", "echo {1} >> {0}", "rm -rf {0}", "mv -T {0} {1}", "cp {0} {1}", "mkdir -p {0}")
SHELL += ("truncate -s 1 {0}", "sed -i s/old/new/ {0}", "ln -sfn $PWD/{0} {1}")


def run(seed, count, shell):
    chance = random.Random(seed)
    for _ in range(count):
        a, b = ("/".join(["old", *chance.choices("abc", k=chance.randint(1, 3))]) for _ in range(2))
        if b.startswith(a):
            continue
        if shell and chance.random() < 0.3:
            if chance.random() < 0.3:
                a = os.path.abspath(a)
            text = chance.choice(SHELL).format(a, b)
            subprocess.run(text, shell=True, stderr=subprocess.DEVNULL)
            continue
        try:
            (operation := chance.choice(PYTHON))(a, b)
            print(PYTHON.index(operation), a, b)
        except OSError:
            print(PYTHON.index(operation), a, b, "failed")
    for folder, folders, files in sorted(os.walk("old")):
        for path in sorted(Path(folder, name) for name in folders + files):
            print(path, path.is_symlink(), path.read_text() if path.is_file() else path.is_dir())


if __name__ == "__main__":
    run(int(sys.argv[1]), int(sys.argv[2]), "shell" in sys.argv)
