"""Shrunk architectures under each layout: the census's fixed sample, and the limits that are refusals."""

import json

import census
import pytest
import torch
import transformers
from shrunk_models import refused, shrunk
from support import LLAMA

import gradsnap
from gradsnap.errors import CouldNotRun
from gradsnap.observe.perturb.discontinuities import FlippedTies
from gradsnap.sources.builtin.strategies.dry_run import dry_run


def verify(golden, strategy, **options):
    return gradsnap.verify(golden, strategy=strategy, device="cpu", **{"nproc": 2} | options)


def test_the_census_of_a_fixed_sample_and_its_resumption(tmp_path, capsys):
    out = tmp_path / "census.jsonl"
    sample = ["--only", "qwen3_moe,musicgen,resnet", "--tasks", "causal_lm,image_classification"]
    arguments = [str(out), *sample, "--rows", "4", "--keep", str(tmp_path), "--runs"]
    assert census.main([*arguments, "fsdp2"]) == census.main([*arguments, "fsdp2,tp,ep"]) == 0
    lines = [json.loads(line) for line in out.read_text().splitlines()]
    assert [line["run"] for line in lines if line["run"] != "record"] == ["fsdp2", "fsdp2", "tp", "ep"]
    assert (tmp_path / "image_classification" / "resnet" / "golden-split2").exists()  # for its batch norm
    table = capsys.readouterr().out
    assert "| language models that record | 1 | 0 | 1 | 0 | 50.0% | 90% |" in table
    for name in ("language models under `fsdp2`", "other tasks' under `fsdp2`", "with a plan, under `tp`"):
        assert f"{name} | 1 | 0 | 0 | 0 | 100.0% |" in table, out.read_text()
    assert "| `causal_lm` | 2 | 1 | 1 | 1 | 1 |" in table


def test_tp_splits_fused_projections(tmp_path):
    tp, sp = verify(shrunk(tmp_path, "phi3", layers=1), "tp,sp", accumulate=2)
    tp.raise_for_failure()
    refused(sp, "Use --strategy tp")


def test_tp_splits_latent_attention(tmp_path):
    verify(shrunk(tmp_path, "deepseek_v3"), "tp").raise_for_failure()


def test_tp_splits_experts_whose_gate_and_up_are_one_tensor(tmp_path):
    golden = shrunk(tmp_path, "llama4_text", layers=1)
    tp, cp, ep = verify(golden, "tp,cp,ep")
    tp.raise_for_failure()
    refused(cp, "a mask or bias of its own")
    refused(ep, "Llama4TextExperts")


def test_tp_leaves_an_embedding_whole_if_it_holds_a_norm(tmp_path):
    (tp,) = verify(shrunk(tmp_path, "inkling_text", layers=1, dense_mlp_idx=99), "tp")
    tp.raise_for_failure()
    assert any("stay whole" in note for note in tp.notes)


def test_pp_takes_tuples_and_a_bias_that_every_stage_reads(tmp_path):
    verify(shrunk(tmp_path, "mpnet"), "pp").raise_for_failure()


def test_blocks_that_share_their_weights_are_sharded_together_and_summed_over_stages(tmp_path):
    kinds = {"num_hidden_layers": 2, "layers_block_type": ["hybrid", "hybrid"]}
    verify(shrunk(tmp_path, "zamba2", layers=None, **kinds), "fsdp2,pp").raise_for_failure()


def test_fsdp2_takes_blocks_that_are_never_called_as_modules(tmp_path):
    verify(shrunk(tmp_path, "squeezebert", layers=1), "fsdp2").raise_for_failure()


def test_fsdp2_takes_a_parameter_with_no_elements(tmp_path):
    transformers.MobileBertConfig().save_pretrained(tmp_path / "config")
    sizes = {
        "num_hidden_layers": 1,
        "hidden_size": 128,
        "embedding_size": 128,
    }  # its head has their difference
    options = {"shrink": True, "device": "cpu", "calibrate": "fp32", "rows": 4, "max_length": 24}
    golden = gradsnap.record(tmp_path / "golden", model=tmp_path / "config", overrides=sizes, **options)
    assert any(not weight.numel() for weight in golden.build_model().parameters())
    verify(golden, "fsdp2").raise_for_failure()


def test_pp_refuses_layers_that_are_not_one_list_of_blocks(tmp_path):
    (pp,) = verify(shrunk(tmp_path, "xlm", layers=None, n_layers=2), "pp")
    refused(pp, "between its blocks")


@pytest.mark.parametrize(
    ("model_type", "changes"),
    [("lfm2", {"full_attn_idxs": [1]}), ("minimax", {"num_local_experts": 2})],
    ids=["convolutional", "recurrent"],
)
def test_cp_refuses_layers_that_carry_state_along_the_sequence(tmp_path, model_type, changes):
    (cp,) = verify(shrunk(tmp_path, model_type, **changes), "cp")
    refused(cp, "recurrent or convolutional")


def test_a_model_that_raises_in_a_dry_run_is_refused_with_the_line():
    model = gradsnap.load(LLAMA).build_model()
    with pytest.raises(CouldNotRun, match=r"modeling_llama.py:\d+ with IndexError"), dry_run("pp"):
        model(input_ids=torch.tensor([[-1]]))
    with pytest.raises(ZeroDivisionError), dry_run("pp"):  # not the model's, so a bug of ours
        _ = 1 / 0


def test_replayed_routing_is_no_kink(tmp_path):
    golden = gradsnap.load(shrunk(tmp_path, "mixtral", layers=1))
    model = golden.build_model()
    with FlippedTies() as kinks:
        model(**golden.batch()).loss.backward()
    assert not kinks.met_one
    with FlippedTies() as kinks:
        model.model.layers[0].mlp.gate.forward(
            torch.randn(3, model.config.hidden_size)
        )  # past the replay's hooks
    assert kinks.met_one
