import importlib.util

import pytest

pytest_plugins = ["pytester"]


@pytest.fixture(autouse=True)
def outside_ci(monkeypatch):
    """So that a failure which a test plants does not annotate the real job."""
    monkeypatch.delenv("GITHUB_ACTIONS", raising=False)
    monkeypatch.delenv("GITHUB_STEP_SUMMARY", raising=False)


def pytest_runtest_setup(item):
    for marker in item.iter_markers("gpu"):
        import torch

        if not torch.cuda.device_count():
            pytest.skip("needs a CUDA device")
        for package in marker.args:
            if importlib.util.find_spec(package) is None:
                pytest.skip(f"needs {package}")
