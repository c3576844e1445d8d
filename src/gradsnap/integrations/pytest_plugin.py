"""The pytest plugin. Every session loads it, so it imports nothing but pytest until a test uses it."""

from collections.abc import Generator
from types import TracebackType
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from gradsnap.integrations.pytest_fixture import Snap


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("gradsnap").addoption(
        "--snap-record",
        action="store_true",
        help="Record the goldens that the selected tests have recipes for.",
    )
    parser.addini("snap_goldens", "The folder of goldens, from the root directory.", default="goldens")


def pytest_configure(config: pytest.Config) -> None:
    for line in (
        "snap_matrix(**axes): repeat the test for each combination, which snap.verify then runs",
        "snap_gpus(count): skip with fewer real GPUs than this; by default, the matrix's nproc",
    ):
        config.addinivalue_line("markers", line)


@pytest.fixture
def snap(request: pytest.FixtureRequest, tmp_path_factory: pytest.TempPathFactory) -> "Snap":
    """Checks against a named golden: `snap.golden`, `snap.check` and `snap.verify`."""
    from gradsnap.integrations.pytest_fixture import Snap

    config, locks = request.config, None
    if config.getoption("--snap-record"):
        locks = tmp_path_factory.getbasetemp()
        locks = locks.parent if hasattr(config, "workerinput") else locks
    folder = config.rootpath / config.getini("snap_goldens")
    return Snap(folder, locks, getattr(request, "param", {}), request.node.user_properties)


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    markers = list(metafunc.definition.iter_markers("snap_matrix"))
    if not markers:
        return
    from gradsnap.errors import InputError

    try:
        if "snap" not in metafunc.fixturenames or any(marker.args or not marker.kwargs for marker in markers):
            raise InputError(
                "Give it axes by name, as in strategy='ddp,fsdp2', and the test the snap fixture."
            )
        # The marker closest to the test wins.
        points = _points({name: v for marker in reversed(markers) for name, v in marker.kwargs.items()})
    except InputError as error:
        message = f"snap_matrix on {metafunc.definition.name}: {error}"
        raise pytest.fail.Exception(message, pytrace=False) from None
    metafunc.parametrize("snap", points, indirect=True)


def _points(options: dict[str, Any]) -> list[Any]:
    from gradsnap.errors import InputError, require_choice
    from gradsnap.sources.builtin.matrix import AXES, SETTINGS, expand

    for name in options:
        require_choice("axis", name, (*AXES, *SETTINGS))
    runs, notes = expand("the matrix", "sdpa", options)
    if not runs:
        raise InputError(f"No run is left to make. {' '.join(notes)}")
    points = []
    for run in runs:
        point = {name: getattr(run, name) if name in AXES else value for name, value in options.items()}
        point = {name: value for name, value in point.items() if value is not None}
        words = [value if isinstance(value, str) else f"{name}={value}" for name, value in point.items()]
        points.append(pytest.param(point, id="-".join(words)))
    return points + [pytest.param({}, id="left-out", marks=pytest.mark.skip(reason=note)) for note in notes]


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item: pytest.Item) -> None:
    marker = item.get_closest_marker("snap_gpus")
    if marker is None:
        return
    import torch

    from gradsnap.golden.summary import plural
    from gradsnap.sources.builtin.matrix import expand

    point = item.callspec.params.get("snap", {}) if hasattr(item, "callspec") else {}
    ranks = max((run.nproc for run in expand("", "sdpa", point)[0]), default=1)
    needed = marker.args[0] if marker.args else marker.kwargs.get("count", ranks)
    if (found := torch.cuda.device_count()) < needed:
        reason = f"needs {plural(needed, 'real GPU')}, and torch sees {found}"
        item.add_marker(pytest.mark.skip(reason=reason))  # so that the skip is reported at the test


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, object, object]:
    result = yield
    # Otherwise the test's name would vouch for a layout that never ran.
    if item.get_closest_marker("snap_matrix") and not getattr(item, "funcargs", {})["snap"]._verified:
        pytest.fail("The test has a snap_matrix, and never called snap.verify, which runs it.", pytrace=False)
    return result


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(
    call: pytest.CallInfo[None],
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    """Move what may hold a command's secrets from our errors to a section, which --junitxml leaves out."""
    private: list[str] = []
    seen = []
    error = call.excinfo.value if call.excinfo else None
    while error is not None and error not in seen:
        if type(error).__module__ == "gradsnap.errors":
            private += vars(error).pop("__notes__", None) or [getattr(error, "output", "")]
            _drop_our_frames(error.__traceback__)
        seen.append(error)
        error = error.__cause__ or error.__context__
    report = yield
    if any(private):
        report.sections.append(("gradsnap", "\n".join(private)))
    return report


def _drop_our_frames(entry: TracebackType | None) -> None:
    """pytest prints a frame's arguments, and ours hold the command."""
    while entry is not None and entry.tb_next is not None:
        if entry.tb_next.tb_frame.f_globals.get("__name__", "").startswith("gradsnap."):
            entry.tb_next = entry.tb_next.tb_next
        else:
            entry = entry.tb_next


def pytest_terminal_summary(terminalreporter: Any) -> None:
    # From the reports, which are all that xdist sends back.
    reports = [report for some in terminalreporter.stats.values() for report in some]
    properties = [pair for report in reports for pair in getattr(report, "user_properties", ())]
    for source in sorted({value for name, value in properties if name == "snap_recorded"}):
        terminalreporter.write_line(f"gradsnap recorded {source}")
    for entry in sorted({value for name, value in properties if name == "snap_left_out"}):
        terminalreporter.write_line(f"gradsnap: {entry}")
