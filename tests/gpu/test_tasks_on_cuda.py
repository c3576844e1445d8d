"""A CPU's golden of each task, on a GPU."""

import pytest
from task_models import MODELS, save

import gradsnap


@pytest.mark.gpu
@pytest.mark.parametrize("task", MODELS)
def test_a_task_passes_on_cuda(tmp_path, task):
    model = save(tmp_path / "model", *MODELS[task])
    golden = gradsnap.record(tmp_path / "golden", model=model, device="cpu", calibrate="bf16")
    options = {"device": "cuda", "dtype": "fp32,bf16-mixed"}
    reports = gradsnap.verify(golden, backend="eager,sdpa", **options)
    reports += gradsnap.verify(golden, strategy="fsdp2", nproc=2, **options)
    assert all(reports), reports
