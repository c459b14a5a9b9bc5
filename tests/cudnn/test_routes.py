"""Every route and pass against float64, on seeded random shapes."""

import contextlib
import random

import pytest
import torch

import convscope
from convscope import Problem
from convscope.values.problem import PASSES
from convscope.values.routes import ROUTES, Trait, has_trait
from helpers import (
    assert_close,
    convolve,
    flags,
    random_problem,
    reference,
    step,
    tensors_for,
    verdict_on,
)
from route_properties import (
    assert_a_nan_reaches_as_far_as_admitted,
    assert_returns_what_pytorch_would,
    cases,
)

EVERY_ID = [convscope.AlgorithmId("native"), *(route.id for route in ROUTES.values())]
# These compile a kernel for each problem, which is slow in one process.
COMPILES = Trait.FIRST | Trait.SLOWER_TWIN
SHARES = {route: 4 if has_trait(route, COMPILES) else 1 for route in EVERY_ID}


def problems_for(route, usual):
    """With tiles, each brings several configurations to compile. test_tiled.py has many more."""
    return 2 if has_trait(route, Trait.TILES) else usual


@pytest.mark.filterwarnings("error:convscope", "ignore:convscope.*turns some NaN")
@pytest.mark.parametrize(
    ("route", "share"), [(route, share) for route in EVERY_ID for share in range(SHARES[route])]
)
def test_route_returns_what_pytorch_would(device, route, share):
    found = list(
        cases(route, device, problems_for(route, 12 if has_trait(route, Trait.SPLITS) else 40))
    )
    for case in found[share :: SHARES[route]]:
        assert_returns_what_pytorch_would(device, *case)


@pytest.mark.parametrize("route", EVERY_ID)
def test_a_nan_reaches_as_far_as_the_filter_or_the_route_admits_more(device, route):
    count = 6 if has_trait(route, COMPILES | Trait.SPLITS) else 25
    assert_a_nan_reaches_as_far_as_admitted(
        device, cases(route, device, problems_for(route, count))
    )


def test_a_one_dimensional_result_has_pytorchs_strides(device):
    x, w = torch.ones(4, 5, 32, device=device), torch.ones(4, 3, 5, device=device).transpose(1, 2)
    with convscope.force("route:direct"):
        ours = torch.conv1d(x, w, padding=1)
    assert ours.stride() == torch.conv1d(x, w, padding=1).stride()


@pytest.mark.filterwarnings("ignore:convscope")  # that the other calls fall back
def test_a_gradient_penalty_meets_a_forward_that_is_a_filters_gradient(device):
    problem = Problem((3, 4, 17, 17), (5, 4, 3, 3), stride=2, padding=1, dtype="float64")
    x, w, *_ = (tensor.requires_grad_() for tensor in tensors_for(problem, device))

    def penalty_gradient():
        (slope,) = torch.autograd.grad(convolve(problem, x, w).sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), w)

    stock = penalty_gradient()
    with convscope.record() as recording, convscope.force("route:as_gradient", fallback=True):
        torch.testing.assert_close(penalty_gradient(), stock)
    assert [row.problem.weight for row in recording if row.chosen == "forced"] == [(5, 3, 9, 9)]


def test_the_check_catches_a_sum_that_stalls_on_data_with_a_mean():
    """PyTorch's slow CPU kernel adds each sample's share in bfloat16, which noise hides."""
    problem = Problem((2048, 4, 8, 8), (4, 4, 3, 3), padding=1, dtype="bfloat16", pass_="wgrad")
    x, w, bias, grad = tensors_for(problem, "cpu")
    tensors = x.relu(), w, bias, grad + 0.3
    with (
        torch.backends.mkldnn.flags(enabled=False, allow_tf32=None),
        pytest.warns(UserWarning, match="native gives wrong results.*with a mean"),
        convscope.force("native", passes="backward_filter"),
    ):
        result, truth = step(problem, *tensors)[2], reference(problem, tensors)[2]
    assert (result - truth).norm() > 0.3 * truth.norm()


def thin_problem(rng):
    """Reaches what the direct route does for long rows, long filters and many groups."""
    while True:
        rank = rng.choice([1, 2, 2, 2, 3])
        groups, inputs, outputs = rng.choice(
            [(rng.choice([2, 12, 32, 128]), 1, 1), (1, 3, 16), (1, 1, 6), (4, 4, 4), (8, 1, 2)]
        )
        kernel = [rng.choice([1, 3, 3, 4, 7, 19][: 8 - 2 * rank + 2]) for _ in range(rank)]
        with contextlib.suppress(ValueError):
            return Problem(
                (2, groups * inputs, *(rng.choice([8, 14, 21, 32][: 5 - rank]) for _ in kernel)),
                (groups * outputs, inputs, *kernel),
                stride=rng.choice([1, 1, 2, 3, 4]),
                padding=rng.choice([0, [k // 2 for k in kernel], 6 * (rank < 3)]),
                dilation=rng.choice([1, 1, 1, 2, 6]),
                groups=groups,
                layout=rng.choice(["contiguous", "channels_last"]) if rank > 1 else "contiguous",
                dtype=rng.choice(["float16", "bfloat16", "float32", "float64"]),
                allow_tf32=False,
            )


@pytest.mark.filterwarnings("error:convscope", "ignore:convscope.*turns some NaN")
@pytest.mark.parametrize("seed", range(4))
def test_direct_route_in_every_tiling(device, seed):
    rng = random.Random(seed)
    for problem in (thin_problem(rng) for _ in range(10)):
        tensors = tensors_for(problem, device)
        with flags(tf32=False), convscope.force("route:direct", check=False):
            results, again = step(problem, *tensors), step(problem, *tensors)
        assert_close(problem, results, reference(problem, tensors))
        assert all(map(torch.equal, results, again)), str(problem)


def test_direct_route_takes_unaligned_views_and_keeps_a_nan_in_place(device):
    x = torch.ones(1 + 32 * 32, device=device)[1:].view(1, 1, 32, 32)
    x[0, 0, 20, 20] = torch.nan
    with convscope.force("route:direct"):
        y = torch.conv2d(x, torch.ones(1, 1, 19, 19, device=device), padding=9)
    assert y[0, 0, 11:30, 11:30].isnan().all() and y.isnan().sum() == 19 * 19


def test_our_reference_agrees_with_pytorch(device):
    rng = random.Random(1)
    for _ in range(60):
        problem = random_problem(rng, dtype="float64", pass_=rng.choice(PASSES))
        verdict = verdict_on("native", problem, device)
        assert verdict["fault"] is None and verdict["error"] < 1e-13, str(problem)


@pytest.mark.parametrize(
    ("dtype", "least", "most"), [("float16", 1e-5, 2e-3), ("bfloat16", 1e-4, 2e-2)]
)
def test_our_reference_sees_the_rounding_of_half_types(device, dtype, least, most):
    verdict = verdict_on("native", Problem((2, 8, 9, 9), (8, 8, 3, 3), dtype=dtype), device)
    assert least < verdict["error"] < most


def test_nothing_is_cached_from_the_weights(device):
    x, w = torch.ones(2, 3, 8, 8, device=device), torch.ones(4, 3, 2, 2, device=device)
    for route in ("route:matmul", "route:space_to_depth"):
        with convscope.force(route):
            first = torch.conv2d(x, w, stride=2)
            w.data.mul_(2)
            assert torch.equal(torch.conv2d(x, w, stride=2), 2 * first)


def test_a_backward_under_autocast_keeps_its_precision(device):
    problem = Problem((2, 16, 8, 8), (8, 16, 1, 1), allow_tf32=False)
    x, w, bias, grad = tensors = tensors_for(problem, device)
    leaves = [tensor.requires_grad_() for tensor in (x, w, bias)]
    with flags(tf32=False), convscope.force("route:matmul"):
        output = torch.conv2d(*leaves)
        with torch.autocast(device, torch.bfloat16):
            results = [output.detach(), *torch.autograd.grad(output, leaves, grad)]
    assert_close(problem, results, reference(problem, tensors))


def test_fft_admits_that_it_spreads_nan(device):
    x, w = torch.ones(1, 1, 32, 32, device=device), torch.ones(1, 1, 7, 7, device=device)
    x[0, 0, 0, 0] = torch.nan
    with convscope.record() as recording, convscope.force("route:fft"):
        assert torch.conv2d(x, w).isnan().all()
    assert "spreads_nan_and_inf" in recording[0].notes
