"""cuDNN's own operators, which go around `_convolution`."""

import pytest
import torch
from torch import nn

import convscope
from convscope import Problem
from convscope.picks.file import Pick
from helpers import TOLERANCE, convolve, eligible_engines, kernel_names, picks_for, tensors_for

PLAIN = Problem((4, 16, 20, 20), (32, 16, 3, 3), 2, 1, dtype="float16", layout="channels_last")
TRANSPOSED = Problem((4, 16, 9, 9), (16, 8, 3, 3), 2, 1, transposed=True, output_padding=1)
VOLUME = Problem((1, 8, 6, 10, 10), (8, 8, 3, 3, 3), padding=(0, 1, 1), dtype="bfloat16")
DEPTHWISE = Problem((2, 8, 16, 16), (8, 1, 7, 7), padding=3, groups=8)
CASES = [
    *(("plain", problem) for problem in (PLAIN, TRANSPOSED, VOLUME, DEPTHWISE)),
    *((kind, p) for kind in ("relu", "add_relu") for p in (PLAIN, PLAIN.replace(layout="nchw"))),
]


def call(kind, p, x, w, bias, z):
    if kind == "relu":
        return torch.cudnn_convolution_relu(x, w, bias, p.stride, p.padding, p.dilation, p.groups)
    if kind == "add_relu":
        geometry = p.stride, p.padding, p.dilation, p.groups
        return torch.cudnn_convolution_add_relu(x, w, z, 0.5, bias, *geometry)
    rest = p.stride, p.dilation, p.groups, False, False, True
    if p.transposed:
        return torch.cudnn_convolution_transpose(x, w, p.padding, p.output_padding, *rest)
    return torch.cudnn_convolution(x, w, p.padding, *rest)


def assert_right(kind, problem, tensors, result):
    x, w, bias, z = (tensor.cpu().double() for tensor in tensors)
    truth = convolve(problem, x, w, None if kind == "plain" else bias)
    truth = truth if kind == "plain" else (truth + 0.5 * z * (kind == "add_relu")).relu()
    limit = TOLERANCE["tf32" if problem.dtype == "float32" else problem.dtype]
    assert (result.cpu().double() - truth).norm() < limit * truth.norm()


@pytest.mark.parametrize(("kind", "problem"), CASES, ids=str)
def test_a_direct_call_is_a_row_and_obeys_every_rule(kind, problem):
    tensors = tensors_for(problem, "cuda")
    stock = call(kind, problem, *tensors)
    with convscope.record() as recording:
        assert torch.equal(call(kind, problem, *tensors), stock)
    [row] = recording
    assert (row.problem, row.problem.bias, row.calls) == (problem, kind != "plain", 1)
    assert row.backend == ("cudnn" if kind == "plain" else "cudnn_fused")
    assert row.algorithm.engine is not None and not recording.notes

    engine = eligible_engines(problem, 2)[-1]
    rules = [
        (convscope.force(engine), "forced", lambda row: row.algorithm == engine),
        (convscope.force("native"), "forced", lambda row: row.algorithm == "native"),
        (convscope.ban(engine), "ban", lambda row: row.algorithm != engine),
        (convscope.ban(max_workspace=2**16), "ban", lambda row: row.workspace <= 2**16),
        (
            convscope.apply(picks_for("cuda", Pick(problem, engine)), strict=True),
            "pick",
            lambda row: row.algorithm == engine,
        ),
    ]
    for block, chosen, was_kept in rules:
        with block, convscope.record(check=True) as recording:
            result = call(kind, problem, *tensors)
        [row] = recording
        assert row.chosen == chosen and was_kept(row) and row.backend != "cudnn_fused"
        assert row.check and not row.unchecked and result.stride() == stock.stride()
        assert_right(kind, problem, tensors, result)


def test_a_direct_layers_backward_has_its_name_and_its_rules():
    class Direct(nn.Conv2d):
        def forward(self, x):
            return call("plain", PLAIN, x, self.weight, None, None)

    model = nn.Sequential(Direct(16, 32, 3, device="cuda", dtype=torch.float16))
    with convscope.record(model) as recording:
        with convscope.force("native", layers="0", model=model):
            output = model(tensors_for(PLAIN, "cuda")[0].requires_grad_())
        output.sum().backward()
    assert [(row.layer, row.algorithm) for row in recording] == [("0", "native")] * 3


def test_a_fused_call_is_given_up_only_for_a_pick_that_is_worth_it():
    tensors = tensors_for(PLAIN, "cuda")

    def run():
        return call("relu", PLAIN, *tensors)

    run()
    fused = kernel_names(run)
    for heuristic_us, stays in ((11.0, True), (100.0, False)):
        pick = Pick(PLAIN, "native", time_us=10.0, heuristic_us=heuristic_us)
        with convscope.apply(picks_for("cuda", pick), strict=True) as applied:
            run()
            assert (kernel_names(run) == fused) == stays
        assert ("staying fused" in str(applied)) == stays
    with convscope.apply(picks_for("cuda", Pick(VOLUME, "native"))) as applied:
        assert kernel_names(run) == fused
    assert applied.unseen == [PLAIN]


def test_a_small_lead_unfuses_only_what_cudnn_fuses_badly():
    large = Problem((16, 64, 56, 56), (256, 64, 1, 1), dtype="float16")

    def run(problem):
        tensors = tensors_for(problem, "cuda")
        picks = picks_for("cuda", Pick(problem, "native", time_us=10.0, heuristic_us=20.0))
        with convscope.apply(picks) as applied:
            assert_right("add_relu", problem, tensors, call("add_relu", problem, *tensors))
        return applied.share

    assert run(large) == 1
    assert run(large.replace(weight=(64, 1, 3, 3), groups=64, layout="channels_last")) == 1
    with pytest.warns(UserWarning, match=r"staying fused .* in 1 call\.$"):
        assert run(large.replace(layout="channels_last")) == 0


def test_a_fused_call_is_timed_but_neither_checked_nor_frozen():
    tensors = tensors_for(PLAIN, "cuda")
    with convscope.record(check=True) as recording:
        call("add_relu", PLAIN, *tensors)
        call("plain", VOLUME, *tensors_for(VOLUME, "cuda"))
    assert recording[0].check is None and "fused" in recording[0].unchecked
    with pytest.warns(UserWarning, match="Fused calls were left out"):
        assert [pick.problem for pick in convscope.Picks.from_recording(recording)] == [VOLUME]
    with convscope.record(timed=True) as recording:
        for _ in range(60):
            call("add_relu", PLAIN, *tensors)
    assert recording[0].device_us > 0 and "fused with a ReLU" in recording[0].description
