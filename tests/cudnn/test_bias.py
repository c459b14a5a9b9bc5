"""The bias as part of a problem: recorded, timed, checked, picked for and fused."""

import json
import random

import pytest
import torch

import convscope
from convscope import Pick, Picks, Problem
from convscope.native import extension
from helpers import (
    assert_close,
    flags,
    offers,
    picks_for,
    ran,
    random_problem,
    reference,
    step,
    tensors_for,
    verdict_on,
)

SMALL = Problem((2, 4, 9, 9), (6, 4, 3, 3), allow_tf32=False)
WITH_BIAS = ["forward", "backward_filter"]


def test_a_recording_says_which_passes_had_a_bias(device):
    x, w, bias, grad = tensors_for(SMALL, device)
    with convscope.record() as recording:
        step(SMALL, x, w, bias, grad)
    assert [row.problem.bias for row in recording] == [True, None, True]
    assert "k3 +b" in str(recording)
    with convscope.record() as recording:  # a frozen bias has no gradient
        torch.conv2d(x, w.requires_grad_(), bias).backward(grad)
        torch.conv2d(x, w)
    assert [(r.problem.pass_, r.problem.bias) for r in recording] == [
        ("forward", True),
        ("backward_filter", False),
        ("forward", False),
    ]


def test_an_unsaid_bias_equals_both_and_stays_unsaid():
    having, lacking = SMALL.replace(bias=True), SMALL.replace(bias="no")
    assert having != lacking and having == SMALL and lacking == SMALL and SMALL in {having}
    assert "bias" not in SMALL.to_dict()
    assert [Problem.from_dict(p.to_dict()).bias for p in (having, lacking)] == [True, False]
    assert having.replace(pass_="backward_data").bias is None
    assert extension.native_problem(having).describe() == str(having)


def test_a_pick_that_states_no_bias_serves_until_there_is_one_that_does(device, tmp_path):
    x, w, bias, _ = tensors_for(SMALL, device)
    unsaid, stated = Pick(SMALL, "route:direct"), Pick(SMALL.replace(bias=True), "route:bias")
    for entries, with_bias in (([unsaid], "route:direct"), ([stated, unsaid], "route:bias")):
        picks_for(device, *entries).save(path := tmp_path / f"{len(entries)}.json")
        assert len(Picks.load(path)) == len(entries)
        with flags(tf32=False), convscope.record() as recording, convscope.apply(path):
            torch.conv2d(x, w, bias)
            torch.conv2d(x, w)
        assert [row.algorithm.without_inner for row in recording] == [with_bias, "route:direct"]


@pytest.mark.filterwarnings("error:convscope", "ignore:convscope.*turns some NaN")
def test_our_kernels_add_it_and_sum_its_gradient(device):
    rng = random.Random(0)
    for _ in range(30):
        dtypes = ["float32", "float64"] + ["float16", "bfloat16"] * (device == "cuda")
        problem = random_problem(rng, dtype=rng.choice(dtypes), allow_tf32=False)
        tensors = tensors_for(problem, device)
        with (
            flags(tf32=False),
            convscope.record() as recording,
            convscope.force("route:bias", passes=WITH_BIAS),
        ):
            results = step(problem, *tensors)
        assert all(ran(recording)[None, name].route == "bias" for name in WITH_BIAS)
        assert_close(problem, results, reference(problem, tensors))


def test_the_bias_routes_are_offered_only_where_there_is_one():
    def routes(problem):
        names = {entry["id"].partition("/")[0] for entry in offers(problem, "cpu")}
        return sorted(name for name in names if "bias" in name)

    biased = SMALL.replace(bias=True)
    assert routes(SMALL) == routes(biased.replace(pass_="dgrad")) == []
    assert routes(biased) == routes(biased.replace(pass_="wgrad", layout="nhwc")) == ["route:bias"]
    assert routes(biased.replace(layout="nhwc")) == ["route:bias", "route:fused_bias"]


@pytest.mark.parametrize("pass_", WITH_BIAS)
def test_our_reference_counts_the_bias_as_pytorch_does(device, pass_):
    rng = random.Random(2)
    for _ in range(20):
        problem = random_problem(rng, dtype="float64", pass_=pass_, bias=True)
        for algorithm in ("native", "route:bias/native"):
            verdict = verdict_on(algorithm, problem, device)
            assert verdict["fault"] is None and verdict["error"] < 1e-13, str(problem)


@pytest.mark.parametrize(("pass_", "words"), [("forward", "error"), ("wgrad", "bias's gradient")])
def test_the_check_catches_a_wrong_bias(pass_, words):
    """The fault is put into the PyTorch kernels that `native` calls for it."""
    from torch.utils._python_dispatch import TorchDispatchMode

    class Faulty(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
            if operator == torch.ops.aten.sum.IntList_out:
                return operator(*arguments, **keywords).mul_(0.5)
            if "mkldnn_convolution" in str(operator) or "slow_conv" in str(operator):
                arguments = [a.flip(0) if getattr(a, "ndim", 0) == 1 else a for a in arguments]
            return operator(*arguments, **keywords or {})

    problem = SMALL.replace(bias=True, pass_=pass_)
    assert verdict_on("native", problem, "cpu")["fault"] is None
    with Faulty():
        assert words in verdict_on("native", problem, "cpu")["fault"]


@pytest.mark.gpu
@pytest.mark.filterwarnings("error:convscope", "ignore:convscope.*turns some NaN")
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_cudnn_fuses_it(dtype):
    problem = Problem((4, 32, 20, 20), (64, 32, 3, 3), dtype=dtype, layout="nhwc", bias=True)
    tensors = tensors_for(problem, "cuda")
    with convscope.record() as recording, convscope.force("route:fused_bias", passes="forward"):
        results = step(problem, *tensors)
    assert_close(problem, results, reference(problem, tensors))
    assert ran(recording)[None, "forward"].inner.engine is not None


def test_find_takes_the_flag(cli):
    shape = ["--input", "2,3,8,8", "--weight", "4,3,3,3", "--device", "cpu", "--json"]
    status, out, _ = cli("find", *shape, "--bias")
    [result] = json.loads(out)["results"]
    assert status == 0 and result["problem"]["bias"] is True
    assert {c["id"]: c["status"] for c in result["candidates"]}["route:bias/native"] == "ok"
