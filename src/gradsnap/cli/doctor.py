"""snap doctor"""

import click


@click.command()
def doctor() -> None:
    """List what this machine can run, and how to get the rest."""
    from gradsnap.launch.launcher import launcher
    from gradsnap.launch.protocol import Job, Ranks
    from gradsnap.reports.terminal import Terminal
    from gradsnap.sources.command.sandbox.supervising import describe_guard

    with Terminal() as terminal, launcher() as ranks:
        terminal.progress("Trying each feature")
        device = "cuda" if ranks.gpu_count() else "cpu"
        job = Job(
            Ranks(1, device), "gradsnap.sources.builtin.capabilities:capabilities", (device,), timeout=300
        )
        environment, features = ranks.run(job, print)
        terminal.say(", ".join(f"{name} {value}" for name, value in environment.items()))
        works, guard = describe_guard()
        features[f"watching commands, under the {guard}" if works else "watching commands"] = (
            None if works else guard
        )
        for feature, problem in features.items():
            terminal.say(
                f"no   {feature}: {problem}" if problem else f"yes  {feature}", "yellow" if problem else ""
            )
