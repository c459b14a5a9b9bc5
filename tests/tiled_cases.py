"""Seeded cases for route:tiled: one pass of one layer, each with a random configuration.

As a program it runs some on the GPU, for compute-sanitizer.
"""

import contextlib
import json
import math
import os
import random
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import torch

import convscope
from convscope import Problem
from convscope.native import extension
from convscope.values.problem import PASSES, flops
from convscope.values.routes import ROUTES
from helpers import convolve, native_bench, verdict_on

TILED = "route:tiled"
# On a GPU, enough for several tiles in each of its blocks. The CPU acts out a GPU with three.
MOST_FLOPS = {"cpu": 3e6, "cuda": 6e8}
MOST_ELEMENTS = {"cpu": 5e4, "cuda": 4e6}
LONGEST_SIDES = {"cpu": (1500, 45, 13), "cuda": (60_000, 300, 50)}


class Case(NamedTuple):
    problem: Problem
    algorithm: str
    tensors: list  # input, weight, bias and the output's gradient

    def __repr__(self):
        return f"{self.problem} by {self.algorithm}"

    def run(self, tensors=None):
        with convscope.force(self.algorithm, passes=self.problem.pass_, check=False):
            return one_pass(self.problem, *(tensors or self.tensors))


def one_pass(p, x, w, bias, grad):
    """Its result, and then the bias's gradient if it makes that too."""
    if p.pass_ == "forward":
        return [convolve(p, x, w, bias if p.bias else None)]
    mask = [p.pass_ == "backward_data", p.pass_ == "backward_filter", bool(p.bias)]
    rest = (p.stride, p.padding, p.dilation, p.transposed, p.output_padding, p.groups)
    results = torch.ops.aten.convolution_backward(grad, x, w, p.output[1:2], *rest, mask)
    return [result for result, wanted in zip(results, mask, strict=True) if wanted]


def configurations(problem, device, most=10_000):
    others = [name for name in ROUTES if name != "tiled"]
    found = native_bench(problem, device).candidates(
        legacy=False, route_engines=most, without=others
    )
    return [c["id"] for c in json.loads(found)["candidates"] if c["id"].startswith(TILED)]


def random_layer(rng, pass_, device):
    while True:
        rank, groups = rng.choice([1, 2, 2, 3]), rng.choice([1, 1, 1, 2, 3])
        layout = (
            rng.choice(["contiguous", "channels_last", "channels_last"])
            if rank > 1
            else "contiguous"
        )
        counts = [8, 8, 16, 16, 24, 40, 72, 136, 3, 5, 17, 33]
        inputs, outputs = rng.choice([1, 2, 3, *counts]), rng.choice(counts)
        kernel = rng.choices([1, 2, 3, 3, 3, 4, 7, 11, 40][: (9, 7, 5)[rank - 1]], k=rank)
        plain = rng.random() < 0.3  # only there can taps share a window
        stride = rng.choices([1] if plain else [1, 1, 1, 2, 2, 3, 4], k=rank)
        longest, transposed = LONGEST_SIDES[device][rank - 1], rng.random() < 0.25
        if transposed:
            inputs, outputs = outputs, inputs
        first, second = (inputs, outputs) if transposed else (outputs, inputs)
        with contextlib.suppress(ValueError):
            problem = Problem(
                (rng.randint(1, 3), groups * inputs, *(rng.randint(1, longest) for _ in kernel)),
                (groups * first, second, *kernel),
                stride=stride,
                padding=rng.choices([0, 1, 1, 2, 5], k=rank),
                dilation=rng.choices([1] if plain else [1, 1, 2, 3], k=rank),
                groups=groups,
                transposed=transposed,
                output_padding=[rng.randrange(s) * transposed for s in stride],
                layout=layout,
                dtype=rng.choice(["float16", "bfloat16", "float32"]),
                pass_=pass_,
                bias=pass_ != "backward_data" and rng.random() < 0.7,
            )
            fits = math.prod(problem.input) + math.prod(problem.output) < MOST_ELEMENTS[device]
            if fits and MOST_FLOPS[device] / 100 < flops(problem) < MOST_FLOPS[device]:
                return problem


def among_nan(shape, problem, device, rng):
    """Small integers, whose sums are exact. They start anywhere, and may be a strided view."""
    last = 1 if problem.layout == "channels_last" and len(shape) > 1 else -1
    offset, wider = rng.choice([0, 0, 1, 2, 3, 8]), (*shape[:-1], shape[-1] + (rng.random() < 0.2))
    memory = torch.full(
        [offset + math.prod(wider) + 8], torch.nan, dtype=getattr(torch, problem.dtype)
    )
    order = torch.empty(wider, device="meta").movedim(last, -1).shape
    view = memory.to(device)[offset:-8].view(order).movedim(-1, last)[..., : shape[-1]]
    generator = torch.Generator().manual_seed(rng.getrandbits(32))
    return view.copy_(torch.randint(-3, 4, shape, generator=generator))


def varied(algorithm, rng, portable):
    """The list has only the best way of loading, and where there is wgmma, nothing without it."""
    parameters = dict(word.split("=") for word in algorithm.split(":")[2:])
    parameters |= {"loaders": rng.randint(1, 2), "parcels": rng.randint(1, 3)}
    parameters |= {"wgmma": 0, "window": 1} if portable else {}
    return ":".join([TILED, *(f"{name}={value}" for name, value in parameters.items())])


def random_case(rng, pass_, device, portable, sized_for=None):
    while True:
        problem = random_layer(rng, pass_, sized_for or device)
        if not (listed := configurations(problem, device)):
            continue
        shapes = (problem.input, problem.weight, problem.output[1:2], problem.output)
        tensors = [among_nan(shape, problem, device, rng) for shape in shapes]
        # Not by cuDNN, some of whose engines fault on views like these.
        with convscope.record() as recording, convscope.force("native", check=False):
            one_pass(problem, *tensors)
        problem = problem.replace(layout=recording[0].problem.layout)  # which is PyTorch's choice
        windows = [algorithm for algorithm in listed if not algorithm.endswith("window=1")]
        algorithm = varied(
            rng.choice(rng.choice([listed, *[windows or listed] * 2])), rng, portable
        )
        with contextlib.suppress(extension.module.Refused):
            native_bench(problem, device).build(algorithm)
            return Case(problem, algorithm, tensors)


def cases(seed, device, count, sized_for=None):
    """The passes take turns, as do the two matrix instructions."""
    rng = random.Random(seed)
    extension.attach()
    return [random_case(rng, PASSES[i % 3], device, i % 2, sized_for) for i in range(count)]


def verdicts(some_cases, device):
    """By convscope's own check, between guard bytes. This compiles the kernels side by side."""
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as threads:
        return list(threads.map(lambda c: verdict_on(c.algorithm, c.problem, device), some_cases))


if __name__ == "__main__":
    with open(sys.argv[1]) as file:
        for fields, algorithm in json.load(file):
            native_bench(Problem.from_dict(fields), "cuda").run(algorithm, 1)
    print("all ran")
