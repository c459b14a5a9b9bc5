"""Compiled kernels in a file, and cuDNN's plans shared between threads."""

import contextlib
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
    offers,
    picks_for,
    python,
    tensors_for,
)

DENSE = Problem((4, 64, 28, 28), (64, 64, 3, 3), 1, 1, dtype="fp16", layout="nhwc", bias=True)
DEPTHWISE = Problem((4, 16, 28, 28), (16, 1, 5, 5), 1, 2, groups=16, dtype="fp16", bias=True)

# NVRTC leaves what it compiles in the one folder, and convscope in the other.
CONTAINER = """
import os, sys, convscope
from convscope.native import extension
from helpers import assert_close, reference, step, tensors_for
extension.load()
os.environ["CONVSCOPE_CACHE"] = "ours"
with convscope.apply("picks.json", kernels=sys.argv[1]):
    for problem in {pick.problem.replace(pass_="fwd") for pick in convscope.load("picks.json")}:
        tensors = tensors_for(problem, "cuda")
        assert_close(problem, step(problem, *tensors), reference(problem, tensors))
"""


def compiled_engine(problem):
    bench = native_bench(problem, "cuda")
    for offer in offers(problem, "cuda", 0):
        if offer["allowed"] and "runtime_compiled" in offer["notes"]:
            with contextlib.suppress(extension.module.Refused):
                bench.run(offer["id"], 1)
                return offer["id"]
    raise AssertionError("cuDNN compiles no engine for this problem")


def test_a_fresh_container_compiles_nothing_that_its_kernels_file_has(tmp_path):
    picks = [Pick(DENSE, compiled_engine(DENSE)), Pick(DEPTHWISE, "route:direct")]
    picks.append(Pick(DEPTHWISE.replace(pass_="backward_filter"), "route:direct"))
    picks_for("cuda", *picks).save(tmp_path / "picks.json")
    picks_for("cuda", *picks[1:]).save(tmp_path / "fewer.json")

    def serve(picks_file):
        name = f"{picks_file}.kernels"
        arguments = "build", "--picks", f"{picks_file}.json", "--kernels", name
        made = python("-m", "convscope", *arguments, cwd=tmp_path)
        assert made.returncode == 0, made.stderr
        done = python("-c", CONTAINER, name, cwd=tmp_path, env={"CUDA_CACHE_PATH": picks_file})
        assert done.returncode == 0, done.stderr
        return done.stderr

    with ThreadPoolExecutor() as side_by_side:
        whole, partial = side_by_side.map(serve, ["picks", "fewer"])
    assert "had to be compiled" not in whole and not (tmp_path / "ours").exists()
    assert f"{DENSE} had to be compiled, since it is not in fewer.kernels" in partial
    if int(torch.version.cuda.partition(".")[0]) >= 13:
        sizes = [
            sum(file.stat().st_size for file in (tmp_path / name).rglob("*") if file.is_file())
            for name in ("picks", "fewer")
        ]
        assert sizes[0] < sizes[1]


def test_threads_on_their_own_streams_share_each_kind_of_plan():
    x, w, bias, _ = tensors_for(DENSE, "cuda")
    inputs = [x + number for number in range(8)]
    start = threading.Barrier(len(inputs))

    def serve(own):
        start.wait()
        with torch.cuda.stream(torch.cuda.Stream()):
            results = [convolve(DENSE, own, w, bias) for _ in range(50)]
            torch.cuda.current_stream().synchronize()
        return results

    legacy = "legacy:IMPLICIT_PRECOMP_GEMM"
    for algorithm in [*eligible_engines(DENSE, 6), compiled_engine(DENSE), legacy]:
        with convscope.apply(picks_for("cuda", Pick(DENSE, algorithm))) as applied:
            assert applied.prepare() == 1
            alone = [convolve(DENSE, own, w, bias) for own in inputs]
            torch.cuda.synchronize()
            with ThreadPoolExecutor(len(inputs)) as workers:
                for truth, results in zip(alone, workers.map(serve, inputs), strict=True):
                    assert all(torch.equal(result, truth) for result in results), algorithm
            assert applied.share == 1
