import pytest
from support import read_runs, snap


@pytest.mark.gpu("transformer_engine")
def test_every_layer_case_passes_in_silence(tmp_path):
    result = snap("te-layers", "--nproc", "2,4", "--goldens", tmp_path, "--json", tmp_path / "report.json")
    assert result.output.strip() == "264 runs: 264 passed"
    names = {tensor["name"] for run in read_runs(tmp_path / "report.json") for tensor in run["tensors"]}
    assert {"logits", "input_grad/x", "grad/weight", "grad/layernorm_mlp.fc2_bias"} <= names
