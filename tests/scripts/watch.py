"""Launch each command, which need not train, and print how it went as JSON. A second one resumes from the first."""

import contextlib
import json
import sys

from gradsnap.errors import CouldNotRun
from gradsnap.observe.plan import Plan
from gradsnap.sources.command.command import Command
from gradsnap.sources.command.sandbox.scratch import scratch_parent
from gradsnap.sources.command.supervisor import launch

commands, running = json.loads(sys.argv[1]), None
try:
    with contextlib.ExitStack() as stack:
        for number, command in enumerate(commands, 1):
            plan = Plan(1, saves=number < len(commands))
            running = stack.enter_context(
                launch(Command(command), plan, scratch_parent(), 120, after=running)
            )
            running.wait()
        output = (running.folder / "output").read_text()
        print(json.dumps({"guard": running.guard, "problem": running.problem, "output": output}))
except CouldNotRun as error:
    print(json.dumps({"guard": None, "problem": str(error), "output": error.output}))
