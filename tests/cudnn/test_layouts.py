"""Our layout, bias and any-size kernels, and the direct route's staged stores, against float64.

On the CPU the same source runs one thread after another. A 1x1 filter of ones and zeros keeps the
convolution between the kernels exact, so any misplaced element shows.
"""

import contextlib
import math
import random

import pytest
import torch

import convscope
from convscope import Problem
from helpers import assert_close, flags, reference, step, tensors_for, verdict_on

DTYPES = ["float32", "float16", "bfloat16"]


def small_integers(shape, problem, device, generator, offset):
    """In the problem's layout, `offset` elements past an aligned address."""
    values = torch.randint(-3, 4, shape, generator=generator)
    last = 1 if problem.layout == "channels_last" and len(shape) > 1 else -1
    memory = torch.empty(
        offset + values.numel(), dtype=getattr(torch, problem.dtype), device=device
    )
    return memory[offset:].view(values.movedim(last, -1).shape).movedim(-1, last).copy_(values)


def pointwise_problem(rng):
    rank = rng.choice([1, 2, 3])
    sides = [1, 2, 7, 8, 13, 32, 57, 200, 1031, 4096][: (10, 7, 5)[rank - 1]]
    inputs, outputs = (rng.choice([2, 3, 8, 17, 24, 64, 97, 130, 264]) for _ in range(2))
    return Problem(
        (rng.choice([1, 2, 3]), inputs, *rng.choices(sides, k=rank)),
        (outputs, inputs, *[1] * rank),
        dtype=rng.choice(DTYPES),
        layout=rng.choice(["contiguous", "channels_last"]) if rank > 1 else "contiguous",
    )


@pytest.mark.filterwarnings("error:convscope")
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("route", ["relayout", "pad_channels", "bias"])
def test_every_element_lands_in_its_place_with_its_bias(device, route, seed):
    rng, generator = random.Random(f"{route}{seed}"), torch.Generator().manual_seed(seed)
    passes = ["forward", "backward_filter"] + ["backward_data"] * (route != "bias")
    done = 0
    while done < 12:
        problem = pointwise_problem(rng)
        lanes = 4 if problem.dtype == "float32" else 8
        is_padded = any(channels % lanes for channels in problem.weight[:2])
        if route == "pad_channels" and (problem.layout != "contiguous" or not is_padded):
            continue
        done += 1
        shapes = (problem.input, problem.weight, problem.output[1:2], problem.output)
        tensors = [
            small_integers(shape, problem, device, generator, rng.choice([0, 0, 1, 3, 4]))
            for shape in shapes
        ]
        outputs, inputs = problem.weight[:2]
        chosen = torch.arange(outputs)[:, None] % inputs == torch.arange(inputs)
        tensors[1].copy_(chosen.view(problem.weight))
        with convscope.force(f"route:{route}/route:matmul", passes=passes, check=False):
            results = step(problem, *tensors)
        truths = reference(problem, tensors)
        for i in (0, 1, 3):  # sums of small integers are exact until they are rounded, once
            assert torch.equal(results[i].cpu(), truths[i].to(results[i].dtype)), (i, str(problem))
        assert_close(problem, results, truths)


@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
@pytest.mark.parametrize(
    "shape", [(515, 261, 1, 3), (67, 136, 7, 7), (2, 259, 5, 9), (9, 3, 97, 99)]
)
def test_a_bias_gradient_counts_every_element_once(device, layout, shape):
    problem = Problem((shape[0], 1, *shape[2:]), (shape[1], 1, 1, 1), layout=layout)
    generator = torch.Generator().manual_seed(0)
    shapes = (problem.input, problem.weight, shape[1:2], shape)
    tensors = [small_integers(each, problem, device, generator, 0) for each in shapes]
    with convscope.force("route:bias/route:matmul", passes=["backward_filter"], check=False):
        total = step(problem, *tensors)[3]
    assert torch.equal(total.double(), tensors[3].double().sum((0, 2, 3)))


@pytest.mark.parametrize("route", ["relayout", "bias"])
def test_a_gradient_may_have_any_strides(device, route):
    problem = Problem((3, 6, 5, 9), (10, 6, 3, 3), padding=1, allow_tf32=False)
    x, w, bias, grad = tensors_for(problem, device)
    for other in (
        grad.contiguous(memory_format=torch.channels_last),
        grad.transpose(2, 3).contiguous().transpose(2, 3),
        grad[:1, :, :1, :1].expand_as(grad),
        grad.repeat(1, 2, 1, 1)[:, ::2],
    ):
        passes = ["backward_filter"] + ["backward_data"] * (route != "bias")
        with flags(tf32=False), convscope.force(f"route:{route}", passes=passes, check=False):
            results = step(problem, x, w, bias, other)
        assert_close(problem, results, reference(problem, (x, w, bias, other)))


@pytest.mark.parametrize("route", ["direct", "direct_any_size"])
@pytest.mark.parametrize("seed", range(3))
def test_long_rows_of_odd_length(device, route, seed):
    rng = random.Random(seed)
    for groups, inputs, outputs in [(3, 1, 1), (1, 1, 16), (1, 5, 2)]:
        problem = Problem(
            (2, groups * inputs, rng.randint(5200, 6000)),
            (groups * outputs, inputs, rng.choice([3, 4, 10])),
            stride=rng.choice([1, 1, 2, 5]),
            groups=groups,
            dtype=rng.choice(DTYPES),
            allow_tf32=False,
        )
        tensors = tensors_for(problem, device)
        with flags(tf32=False), convscope.force(f"route:{route}", check=False):
            assert_close(problem, step(problem, *tensors), reference(problem, tensors))
        assert verdict_on(f"route:{route}", problem.replace(bias=True), device)["fault"] is None


def launches(work, name):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        work()
        torch.cuda.synchronize()
    return sum(name in event.name for event in profiler.events())


@pytest.fixture
def gpu(device):
    if device != "cuda":
        pytest.skip("this is about what runs on a GPU")
    return device


def test_a_backward_converts_the_gradient_once_and_a_graph_captures_it(gpu):
    problem = Problem((4, 16, 20, 20), (32, 16, 3, 3), padding=1, dtype="float16")
    tensors = tensors_for(problem, gpu)
    with flags(deterministic=True), convscope.force("route:relayout"):
        eager = step(problem, *tensors)
        # Forward: x, w, y. Data: w, dy, dx. Filter: x, dw.
        assert launches(lambda: step(problem, *tensors), "convscope_transpose") == 8
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            captured = step(problem, *tensors)
    graph.replay()
    assert all(map(torch.equal, captured, eager))


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_tensors_past_two_to_the_31_elements(gpu, layout):
    if torch.cuda.mem_get_info()[0] < 40 * 2**30:
        pytest.skip("it needs 40 GiB")
    shape = (3, 24, 5501, 5503)
    assert math.prod(shape) > 2**31
    x = torch.empty(shape, device=gpu, dtype=torch.float16, memory_format=layout).random_(-1, 2)
    w = torch.eye(24, device=gpu, dtype=torch.float16).view(24, 24, 1, 1).requires_grad_()
    bias = torch.arange(24, device=gpu, dtype=torch.float16).requires_grad_()
    for route in ("relayout", "bias"):
        with convscope.force(f"route:{route}/route:matmul", check=False):
            y = torch.conv2d(x, w, bias)
            (gradient,) = torch.autograd.grad(y, [w, bias], x)[1:]
        assert all(torch.equal(a, b + bias.view(-1, 1, 1)) for a, b in zip(y, x, strict=True))
        truth = torch.stack([part.sum(dtype=torch.float64) for part in x.unbind(1)])
        assert torch.equal(gradient, truth.half())
        del y


def wide_problem(rng, large):
    """Reaches every tile of the implicit GEMM, with groups, phases and ragged edges."""
    while True:
        rank, groups = rng.choice([1, 2, 2, 3]), rng.choice([1, 1, 1, 3])
        counts = [8, 24, 40] if groups > 1 else [3, 8, 33, 72, 128]
        inputs, outputs = rng.choices(counts, k=2)
        kernel = rng.choices([1, 2, 3, 5][: 6 - rank], k=rank)
        longest = ((90, 11, 5), (9000, 90, 20))[large][rank - 1]
        with contextlib.suppress(ValueError):
            return Problem(
                (3, groups * inputs, *(rng.randint(longest // 2, longest) for _ in kernel)),
                (groups * outputs, inputs, *kernel),
                stride=rng.choices([1, 1, 1, 2, 4], k=rank),
                padding=rng.choices([0, 1, 2], k=rank),
                dilation=rng.choices([1, 1, 2, 3], k=rank),
                groups=groups,
                layout=rng.choice(["contiguous", "channels_last"]) if rank > 1 else "contiguous",
                dtype=rng.choice(DTYPES),
            )


@pytest.mark.filterwarnings("error:convscope")
@pytest.mark.parametrize("seed", range(3))
def test_the_implicit_gemm_is_exact_on_small_integers(device, seed):
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    problems = [wide_problem(rng, device == "cuda" and i % 2) for i in range(10)]
    if seed == 0:  # enough pixels for the largest tiles
        problems += [Problem((2, 8, 12801), (k, 8, 2), dtype="float16") for k in (40, 100)]
    for problem in problems:
        shapes = (problem.input, problem.weight, problem.output[1:2], problem.output)
        tensors = [
            small_integers(s, problem, device, generator, rng.choice([0, 1])) for s in shapes
        ]
        passes = ["forward", "backward_data"]
        with flags(), convscope.force("route:implicit_gemm", passes=passes, check=False):
            results = step(problem, *tensors)[:2]
        for result, truth in zip(results, reference(problem, tensors), strict=False):
            assert torch.equal(result.cpu(), truth.to(result.dtype)), str(problem)
