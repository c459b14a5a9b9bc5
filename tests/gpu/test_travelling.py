"""Compiled kernels in a file, and cuDNN's plans shared between threads."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import torch

import convscope
from convscope import Pick, Problem
from convscope.native import extension
from helpers import (
    convolve,
    eligible_engines,
    native_bench,
    picks_for,
    python,
    tensors_for,
)

DENSE = Problem((4, 64, 28, 28), (64, 64, 3, 3), 1, 1, dtype="fp16", layout="nhwc", bias=True)
DEPTHWISE = Problem((4, 16, 28, 28), (16, 1, 5, 5), 1, 2, groups=16, dtype="fp16", bias=True)

ABSENT = DEPTHWISE.replace(padding=1)

# convscope keeps whatever it compiles in CONVSCOPE_CACHE.
CONTAINER = """
import os, convscope, torch
from convscope.native import extension
from helpers import convolve, tensors_for
extension.load()
os.environ["CONVSCOPE_CACHE"] = "cache"
picks = convscope.load("more.json")
with convscope.apply(picks, kernels="picks.kernels", strict=True):
    for pick in sorted(picks, key=lambda pick: pick.source == "absent"):
        assert not os.path.exists("cache"), pick
        operands = tensors_for(pick.problem, "cuda")[:3]
        truth = convolve(pick.problem, *(tensor.cpu().double() for tensor in operands))
        assert (convolve(pick.problem, *operands).cpu() - truth).norm() < 5e-3 * truth.norm(), pick
assert os.path.exists("cache")
"""


def compiled_pick():
    """One that cuDNN compiles at run time."""
    refusals = []
    for problem in (DENSE, DENSE.replace(dilation=2), DEPTHWISE.replace(layout="nhwc")):
        try:
            built = native_bench(problem, "cuda").build("runtime_compiled")
            return Pick(problem, json.loads(built)["id"])
        except extension.module.Refused as refusal:
            refusals.append(refusal)
    raise AssertionError(refusals)


def test_a_fresh_container_compiles_only_what_its_kernels_file_lacks(tmp_path):
    picks = [compiled_pick(), Pick(DEPTHWISE, "route:direct")]
    picks_for("cuda", *picks).save(tmp_path / "picks.json")
    absent = Pick(ABSENT, "route:direct", source="absent")
    picks_for("cuda", *picks, absent).save(tmp_path / "more.json")
    arguments = "build", "--picks", "picks.json", "--kernels", "picks.kernels"
    made = python("-m", "convscope", *arguments, cwd=tmp_path)
    assert made.returncode == 0, made.stderr
    cudnn_errors = {"CUDNN_LOGLEVEL_DBG": "1", "CUDNN_LOGDEST_DBG": "stderr"}
    done = python("-c", CONTAINER, cwd=tmp_path, env=cudnn_errors)
    # Only the first pick that is compiled warns.
    warning = f"{ABSENT} had to be compiled, since it is not in picks.kernels"
    assert done.returncode == 0 and warning in done.stderr, done.stderr


def assert_threads_agree(pick):
    x, w, bias, _ = tensors_for(pick.problem, "cuda")
    inputs = [x + number for number in range(8)]
    start = threading.Barrier(len(inputs))

    def serve(own):
        start.wait()
        with torch.cuda.stream(torch.cuda.Stream()):
            results = torch.stack([convolve(pick.problem, own, w, bias) for _ in range(30)])
            torch.cuda.current_stream().synchronize()
        return results

    with convscope.apply(picks_for("cuda", pick), strict=True) as applied:
        assert applied.prepare() == 1
        alone = [convolve(pick.problem, own, w, bias) for own in inputs]
        torch.cuda.synchronize()
        with ThreadPoolExecutor(len(inputs)) as workers:
            for truth, results in zip(alone, workers.map(serve, inputs), strict=True):
                assert (results == truth).all(), pick


def test_threads_on_their_own_streams_share_each_kind_of_plan():
    for algorithm in [*eligible_engines(DENSE, 4), "legacy:IMPLICIT_PRECOMP_GEMM"]:
        assert_threads_agree(Pick(DENSE, algorithm))
    assert_threads_agree(compiled_pick())
