"""The direct route's sliding kernels, for large depthwise filters in channels-last."""

import contextlib
import random

import pytest
import torch

import convscope
from convscope import Problem
from convscope.values.problem import PASSES
from helpers import assert_close, flags, reference, step, tensors_for
from route_properties import assert_a_nan_reaches_as_far_as_admitted

pytestmark = pytest.mark.filterwarnings("error:convscope", "ignore:convscope.*turns some NaN")


def sliding_problems(device, seed, count):
    """Images from smaller than the filter to several tiles wide, with any padding that slides."""
    rng, problems = random.Random(seed), []
    while len(problems) < count:
        channels = rng.choice([2, 3, 12] + [32, 80] * (device == "cuda"))
        kernel = rng.choice([(7, 7), (7, 7), (5, 5), (9, 9), (6, 8), (11, 5), (1, 7, 7)])
        with contextlib.suppress(ValueError):
            problem = Problem(
                (
                    rng.choice([1, 2, 3]),
                    channels,
                    *(rng.choice([2, 4, 7, 14, 17, 29]) if k > 1 else 2 for k in kernel),
                ),
                (channels, 1, *kernel),
                padding=[rng.choice([k // 2, rng.randrange(k)]) for k in kernel],
                groups=channels,
                transposed=rng.random() < 0.15,
                layout="channels_last",
                dtype=rng.choice(["float16", "bfloat16", "float32"]),
                allow_tf32=False,
            )
            problems.append(problem)
    return problems


@pytest.mark.parametrize("route", ["route:direct", "route:direct_any_size"])
@pytest.mark.parametrize("seed", range(2))
def test_all_passes_and_the_bias_match_float64_and_repeat(device, route, seed):
    for problem in sliding_problems(device, f"{route} {seed}", 5):
        tensors = tensors_for(problem, device)
        with flags(tf32=False), convscope.force(route, check=False):
            results, again = step(problem, *tensors), step(problem, *tensors)
        assert_close(problem, results, reference(problem, tensors))
        assert all(map(torch.equal, results, again)), str(problem)


def test_a_nan_stays_within_the_filter(device):
    cases = [(problem, "route:direct", PASSES) for problem in sliding_problems(device, "nan", 4)]
    assert_a_nan_reaches_as_far_as_admitted(device, cases)


def test_a_samples_bits_do_not_depend_on_the_batch_that_sets_the_strips(device):
    batch = 1024 if device == "cuda" else 20
    problem = Problem(
        (batch, 32, 14, 7), (32, 1, 7, 7), padding=3, groups=32, layout="channels_last"
    )
    x, w, bias, grad = tensors_for(problem, device)
    with convscope.force("route:direct", check=False):
        whole, alone = step(problem, x, w, bias, grad), step(problem, x[:1], w, bias, grad[:1])
    assert torch.equal(whole[0][:1], alone[0]) and torch.equal(whole[1][:1], alone[1])
