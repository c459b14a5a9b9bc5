"""route:tiled against float64, over seeded shapes, configurations, types, offsets and strides.

On the CPU the plans and all index arithmetic are the GPU's. The barriers and the matrix
instructions are not, so what depends on those is tested on a GPU alone.
"""

import json
import math
import os
import random
import shutil
import subprocess
import sys

import pytest
import torch

import convscope
import tiled_cases
from convscope import Problem
from convscope.values.problem import PASSES
from helpers import flags, kernel_names, tensors_for
from tiled_cases import TILED, Case, configurations, one_pass

pytestmark = pytest.mark.filterwarnings("error:convscope")

LAYER = Problem((2, 16, 20, 30), (32, 16, 3, 3), padding=1, dtype="float16")
PLAIN = "channels=32:loaders=1:parcels=2:products=2:teams=2:wgmma=0:window=1"


def assert_exact(case, rng):
    """On small integers, with a NaN that must reach just as far as the filter."""
    p, tensors = case.problem, case.tensors
    # Only in the one that the filter moves over: PyTorch multiplies the other by the padding.
    from_output = p.pass_ == "backward_data" or (p.pass_ == "backward_filter" and p.transposed)
    moving = tensors[3 if from_output else 0]
    moving[(-1,) * moving.dim()] = moving[tuple(map(rng.randrange, moving.shape))] = torch.nan
    truths = one_pass(p, *(tensor.cpu().double().contiguous() for tensor in tensors))
    for result, truth in zip(case.run(), truths, strict=True):
        expected = truth.to(result.dtype)
        torch.testing.assert_close(
            result.cpu(), expected, rtol=0, atol=0, equal_nan=True, msg=lambda m: f"{case}\n{m}"
        )


def assert_reproducible(case):
    """The bits depend on neither the run nor the batch."""
    x, w, bias, grad = tensors = tensors_for(case.problem, "cuda")
    results = case.run(tensors)
    assert all(map(torch.equal, results, case.run(tensors))), case
    if case.problem.pass_ != "backward_filter":
        many = [torch.cat([tensor] * 7) for tensor in (x, grad)]
        in_many = case.run([many[0], w, bias, many[1]])[0]
        assert torch.equal(in_many[-len(x) :], results[0]), case


def test_it_keeps_a_routes_promises_in_any_configuration(device):
    rng, cases = random.Random(0), tiled_cases.cases(0, device, 48 if device == "cpu" else 24)
    for case, verdict in zip(cases, tiled_cases.verdicts(cases, device), strict=True):
        assert not verdict["fault"] and not verdict["notes"], (case, verdict)
        assert_exact(case, rng)
        if device == "cuda":
            assert_reproducible(case)


@pytest.mark.gpu
@pytest.mark.parametrize("pass_", PASSES)
def test_a_graph_captures_its_two_kernels_which_include_the_bias(pass_):
    problem = LAYER.replace(pass_=pass_, bias=pass_ != "backward_data")
    tensors, graph = tensors_for(problem, "cuda"), torch.cuda.CUDAGraph()
    with convscope.force(TILED, passes=pass_, check=False):
        with torch.cuda.graph(graph):
            captured = one_pass(problem, *tensors)
        for tensor in tensors:
            tensor.normal_()
        graph.replay()
        assert all(map(torch.equal, captured, one_pass(problem, *tensors)))
        names = kernel_names(lambda: one_pass(problem, *tensors))
    expected = ["_gradient", "_reduce"] if pass_ == "backward_filter" else ["_pack_filter", ""]
    assert names == [f"convscope_tiled{end}" for end in expected]


def assert_reaches_the_far_corner(pass_, layout, batch, side):
    """All is zero but the far corner of the last sample, which is then a small problem."""
    small = Problem((1, 16, 9, 9), (8, 16, 3, 3), dtype="float16", layout=layout, pass_=pass_)
    large = small.replace(input=(batch, 16, side, side))
    assert math.prod(large.input) > 2**31
    x, w, bias, grad = (tensor.round() for tensor in tensors_for(small, "cuda"))
    x[..., :2, :], x[..., :2] = 0, 0

    def corner(tensor, like):
        return tensor[-1:, :, -like.shape[2] :, -like.shape[3] :]

    def spread(tensor, shape, is_read):
        form = torch.channels_last if layout == "channels_last" else torch.contiguous_format
        if not is_read:
            return tensor.new_zeros(1).expand(shape)
        whole = torch.empty(shape, dtype=x.dtype, device="cuda", memory_format=form).zero_()
        corner(whole, tensor).copy_(tensor)
        return whole

    tensors = [spread(x, large.input, pass_ != "backward_data"), w, bias]
    tensors.append(spread(grad, large.output, pass_ != "forward"))
    (result,) = Case(large, TILED, tensors).run()
    (truth,) = one_pass(small, *(tensor.cpu().double() for tensor in (x, w, bias, grad)))
    part = result if pass_ == "backward_filter" else corner(result, truth)
    assert torch.equal(part.cpu().double(), truth)
    part.zero_()
    assert all(extreme == 0 for extreme in (result.amin(), result.amax()))


@pytest.mark.gpu
def test_it_reaches_past_32_bit_offsets():
    for pass_ in PASSES:  # in turn, since each takes 7 GB
        assert_reaches_the_far_corner(pass_, "contiguous", 1, 11601)
        assert_reaches_the_far_corner(pass_, "channels_last", 33, 2050)
    torch.cuda.empty_cache()


@pytest.mark.gpu
@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="it comes with the CUDA toolkit")
def test_compute_sanitizer_finds_no_bad_access_and_no_race(tmp_path):
    cases = tiled_cases.cases(1, "cuda", 6, sized_for="cpu")
    tiled_cases.verdicts(cases, "cuda")  # so that both tools find the kernels compiled
    chosen = [(case.problem.to_dict(), case.algorithm) for case in cases]
    (tmp_path / "cases.json").write_text(json.dumps(chosen))
    options = ["--error-exitcode=1", "--report-api-errors=no", "--kernel-name=kns=convscope_tiled"]
    program = [sys.executable, tiled_cases.__file__, tmp_path / "cases.json"]
    runs = [
        subprocess.Popen(
            ["compute-sanitizer", f"--tool={tool}", *options, *program],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            env=os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"},  # each tensor has its bounds
        )
        for tool in ("memcheck", "racecheck")
    ]
    for run in runs:
        output, _ = run.communicate()
        assert run.returncode == 0 and "all ran" in output and "SUMMARY: 0 " in output, output


@pytest.mark.parametrize(
    "changes",
    [
        {"dtype": "float64"},
        {"dtype": "float32", "allow_tf32": False},
        {"stride": 3},
        {"layout": "channels_last", "weight": (30, 16, 3, 3), "pass_": "backward_data"},
        {"input": (1, 16, 2**15, 2**15)},
        {"input": (2**30, 16, 1, 8)},
    ],
    ids=str,
)
def test_it_is_not_listed_for_what_it_cannot_do(changes):
    assert configurations(LAYER, "cpu", 1) and not configurations(LAYER.replace(**changes), "cpu")


@pytest.mark.parametrize(
    ("typed", "reason"),
    [
        ("channels=32", "parameters are wgmma, channels"),
        (PLAIN.replace("teams=2", "teams=0"), "no kernel with these parameters"),
        (PLAIN.replace("channels=32", "channels=999999"), "no kernel with these parameters"),
        (PLAIN.replace("products=2", "products=16"), "do not suit"),
        (PLAIN.replace("wgmma=0:window=1", "wgmma=1:window=2"), "do not suit"),
    ],
)
def test_parameters_that_cannot_run_are_refused(typed, reason):
    with pytest.raises(RuntimeError, match=reason):
        Case(LAYER, f"{TILED}:{typed}", tensors_for(LAYER, "cpu")).run()


def test_it_takes_float32_only_where_tf32_is_allowed(monkeypatch):
    problem = LAYER.replace(dtype="float32")
    case = Case(problem, f"{TILED}:{PLAIN}", tensors_for(problem, "cpu"))
    with flags(tf32=False), pytest.raises(RuntimeError, match="TF32"):
        case.run()
    with flags(tf32=True):
        case.run()
        monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")
        with pytest.raises(RuntimeError, match="TF32"):
            case.run()
