"""NVIDIA_TF32_OVERRIDE=0 binds our own kernels, as it binds NVIDIA's."""

import pytest
import torch

import convscope
from convscope import Pick, Problem
from helpers import picks_for, run_code

PROBLEM = Problem((4, 8, 12, 12), (8, 8, 3, 3), padding=1)
TF32_ROUTE = "route:implicit_gemm"


@pytest.mark.filterwarnings("ignore:convscope")  # that a pick matched nothing
def test_it_binds_rules_earlier_picks_and_the_tuner(monkeypatch):
    device = "cpu"  # NVIDIA's libraries may remember the variable
    x, w = torch.randn(PROBLEM.input, device=device), torch.randn(PROBLEM.weight, device=device)
    earlier = picks_for(device, Pick(PROBLEM, TF32_ROUTE))

    def row_under(block):
        with block, convscope.record() as recording:
            torch.conv2d(x, w, padding=1)
        return recording[0]

    assert row_under(convscope.apply(earlier)).algorithm == TF32_ROUTE
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")
    row = row_under(convscope.apply(earlier))
    assert row.algorithm != TF32_ROUTE and not row.problem.allow_tf32
    with pytest.raises(RuntimeError, match="TF32 is off"):
        row_under(convscope.force(TF32_ROUTE))
    picks = convscope.tune(PROBLEM, device=device, routes=False)
    assert row_under(convscope.apply(picks, strict=True)).chosen == "pick"


@pytest.mark.gpu
def test_results_keep_float32s_accuracy():
    code = """
        import torch, convscope
        x, w = torch.randn(8, 64, 28, 28, device="cuda"), torch.randn(64, 64, 3, 3, device="cuda")
        truth = torch.conv2d(x.double(), w.double())
        for route in ("implicit_gemm", "relayout"):
            with convscope.force(f"route:{route}", fallback=True):
                print(float((torch.conv2d(x, w) - truth).norm() / truth.norm()))
    """
    errors = run_code(code, env={"NVIDIA_TF32_OVERRIDE": "0"}).split()
    assert len(errors) == 2 and max(map(float, errors)) < 3e-5
