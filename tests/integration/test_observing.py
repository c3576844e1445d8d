"""A report says what ran, and a dtype that claims more precision than ran is refused."""

import pytest
import torch
from support import LLAMA, snap
from torch import nn

import gradsnap
from gradsnap.judge.dtypes import untrue_dtype
from gradsnap.observe.instruments.precision import observe_precision
from gradsnap.precision import PRECISIONS


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Linear(16, 16)

    def forward(self, x):
        heads = self.project(x)[:, None]
        return nn.functional.scaled_dot_product_attention(heads, heads, heads)


def attending():
    x = torch.randn(4, 8, 16, generator=torch.Generator().manual_seed(0))
    return gradsnap.Case(Attention, {"x": x}, lambda model, batch: model(batch["x"]).square().mean())


def unchanged(model, context):
    return model


def cast_down(model, context):
    for parameter in model.parameters():
        parameter.data = parameter.data.bfloat16()
    return model


def through_fp8(model, context):
    def quantize(module, args):
        return args[0] + (args[0].to(torch.float8_e4m3fn).to(args[0].dtype) - args[0]).detach()

    model.model.layers[0].mlp.up_proj.register_forward_pre_hook(quantize)
    return model


def forgets_to_return(rows, context):
    pass


def whole(rows, context):
    return rows


def verify(name, **options):
    return gradsnap.verify(LLAMA, backend=f"{__file__}:{name}", device="cpu", **options)


def stepped(dtype, autocast=False):
    golden = gradsnap.load(LLAMA)
    model = golden.build_model(dtype=dtype)
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        loss = model(**golden.batch()).loss
    loss.backward()
    return golden, model, loss


def test_a_case_reports_the_kernel_that_it_ran(tmp_path):
    golden = gradsnap.record(tmp_path, case=attending(), device="cpu", calibrate="fp32")
    (report,) = gradsnap.verify(golden, case=f"{__file__}:attending", backend="eager", device="cpu")
    assert report.passed and report.kernel == "sdpa:flash" and "not eager" in report.notes[0]


def test_pure_weights_are_not_mixed_unless_they_have_masters():
    golden, model, loss = stepped(torch.bfloat16)
    assert golden.check(model, loss=loss, dtype="bf16").passed
    report = golden.check(model, loss=loss, dtype="bf16-mixed")
    assert (report.verdict, report.observed_dtype) == ("error", "bf16") and "master" in report.reason
    for parameter in model.parameters():
        parameter.main_param = parameter.detach().float()
    assert golden.check(model, loss=loss, dtype="bf16-mixed").passed


def test_check_finds_masters_that_only_an_optimizer_holds():
    golden, model, loss = stepped(torch.bfloat16)
    optimizers = [torch.optim.SGD(model.parameters()), torch.optim.SGD(nn.Linear(4, 4).parameters())]
    assert golden.check(model, loss=loss, dtype="bf16-mixed").verdict == "error"
    optimizers.append(torch.optim.SGD([parameter.detach().float() for parameter in model.parameters()]))
    assert golden.check(model, loss=loss, dtype="bf16-mixed").passed


def test_a_run_may_be_more_precise_than_it_claims():
    golden, model, loss = stepped(torch.float32)
    report = golden.check(model, loss=loss, dtype="bf16")
    assert report.passed and "ran in fp32" in str(report)


def test_autocast_is_seen_after_the_fact():
    golden, model, loss = stepped(torch.float32, autocast=True)
    report = golden.check(model, loss=loss, dtype="bf16-mixed")
    assert report.passed and (report.observed_dtype, report.kernel) == ("bf16-mixed", "sdpa:flash")
    assert golden.check(model, loss=loss, atol=0.01).verdict == "error"
    assert golden.check(model, loss=loss, atol=0.01, dtype="bf16-mixed").passed


def test_an_optimizer_may_hold_the_masters():
    model, claimed = nn.Linear(4, 4).bfloat16(), PRECISIONS["bf16-mixed"]
    masters = torch.optim.SGD([parameter.detach().float() for parameter in model.parameters()])
    assert untrue_dtype(observe_precision(model, optimizers=[masters]), claimed) is None
    plain = torch.optim.SGD(model.parameters())
    assert "master" in untrue_dtype(observe_precision(model, optimizers=[plain]), claimed)


def test_a_backend_is_held_to_its_dtype_and_fp8_must_show():
    (cast,) = verify("cast_down", dtype="bf16-mixed")
    assert cast.verdict == "error" and "trained in bf16" in cast.reason
    (without,), (real,) = verify("unchanged", dtype="fp8"), verify("through_fp8", dtype="fp8")
    assert without.passed and "ran in bf16-mixed" in str(without) and "FP8" in without.unexercised[-1]
    assert real.passed and (real.observed_dtype, real.kernel) == ("fp8", "sdpa:flash")
    assert real.unexercised == without.unexercised[:-1]


def test_a_torch_dtype_is_refused_with_the_names():
    with pytest.raises(gradsnap.InputError, match=r"torch\.bfloat16.*bf16-mixed"):
        gradsnap.load(LLAMA).check(nn.Identity(), dtype=torch.bfloat16)


def test_a_layout_that_returns_nothing_is_one_run_that_could_not_run():
    layouts = f"{__file__}:forgets_to_return,{__file__}:whole"
    result = snap("verify", LLAMA, "--layout", layouts, "--device", "cpu")
    assert (
        result.code == 3 and "1 passed, 1 could not run" in result.output and "must return" in result.output
    )
