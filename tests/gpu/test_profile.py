"""The standalone program, NVIDIA's tools, and kernel listings."""

import csv
import json
import random
import shlex
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch

import convscope
from convscope import Problem
from convscope.rows.commands import problem_flags, reproducing_command
from convscope.tasks.kernels import kernels
from helpers import convolve, kernel_names, native_bench, python, random_problem, tensors_for
from zoo import Job

PROBLEM = Problem((8, 32, 28, 28), (32, 32, 3, 3), padding=1, dtype="float16")
NAMES_ONLY = "--csv --metrics launch__grid_size --print-kernel-base mangled"
EXPORTED = [("forward", "bf16"), ("backward_data", "fp64"), ("backward_filter", "fp32")]


def profile(*arguments):
    done = python("-m", "convscope", "profile", *problem_flags(PROBLEM), *arguments)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def assert_ncu_saw(output, expected):
    table = csv.DictReader(line for line in output.splitlines() if line.startswith('"'))
    # torch.profiler leaves the longest names mangled.
    names = [entry["Kernel Name"] for entry in table]
    seen = [name if name in expected else torch._C._demangle(name) for name in names]
    assert sorted(seen) == sorted(expected) != []


def needs(tool):
    return pytest.mark.skipif(
        not shutil.which(tool) and not shutil.which(tool, path="/usr/local/cuda/bin"),
        reason=f"no {tool}",
    )


def test_the_program_runs_everything_and_checks_it():
    data = json.loads(profile("--algorithm", "all", "--json"))
    sound = {
        c["id"] for c in data["candidates"] if c["status"] == "ok" and c["timing"]["median_us"] > 0
    }
    assert Problem.from_dict(data["problem"]) == PROBLEM
    assert sound >= {c.id for c in convscope.candidates(PROBLEM) if c.eligible} != set()


@needs("ncu")
def test_reproducing_commands_launch_the_recorded_kernels_and_ncu_sees_no_others():
    job = Job("resnet50", 8)
    with convscope.record(job.model) as recording:
        job.step()
    for row in [row for row in recording if row.layer in ("conv1", "layer2.0.conv2")][:3]:
        arguments = shlex.split(reproducing_command(row))[1:]
        done = python("-m", "convscope", *arguments, "--ncu", "--tool-args", NAMES_ONLY)
        assert done.returncode == 0, done.stdout + done.stderr
        bench = native_bench(row.problem, "cuda")
        bench.run(row.algorithm, 1)
        assert_ncu_saw(done.stdout, kernel_names(partial(bench.run, row.algorithm, 1)))
    # Here, since only one ncu at a time can have the GPU.
    shown = profile("--algorithm", "route:relayout", "--ncu", "--tool-args", NAMES_ONLY)
    bench = native_bench(PROBLEM, "cuda")
    bench.run("route:relayout", 1)
    assert_ncu_saw(shown, kernel_names(lambda: bench.run("route:relayout", 1)))


@needs("compute-sanitizer")
@pytest.mark.parametrize("chosen", [(), ("--algorithm", "native")])
def test_the_sanitizer_finds_no_fault(chosen):
    assert "ERROR SUMMARY: 0 errors" in profile("--sanitizer", *chosen)


@needs("nvcc")
def test_reproducers_find_right_results_right_and_a_spoilt_one_wrong(cli, tmp_path):
    rng = random.Random(0)
    problems = [random_problem(rng, pass_=name, dtype=kind) for name, kind in EXPORTED]
    cases = [(problem, ()) for problem in problems] + [(PROBLEM, ())]
    cases.insert(0, (PROBLEM.replace(pass_="backward_data"), ("--algorithm", "legacy:ALGO_1")))
    for number, (problem, chosen) in enumerate(cases):
        assert cli("profile", *problem_flags(problem), *chosen, "--export", number)[0] == 0
    spoilt = tmp_path / str(len(cases) - 1) / "reproducer.cpp"
    spoilt.write_text(spoilt.read_text().replace("CUDNN_CROSS_CORRELATION", "CUDNN_CONVOLUTION"))

    def run(number):
        return subprocess.run(
            ["make", "-sC", str(number), "run", "CXXFLAGS=-O1"], capture_output=True, text=True
        )

    with ThreadPoolExecutor() as side_by_side:
        done = list(side_by_side.map(run, range(len(cases))))
    verdicts = [each.stdout.split()[-1:] for each in done]
    assert verdicts == [["RIGHT"]] * (len(cases) - 1) + [["WRONG"]], "".join(
        each.stdout + each.stderr for each in done
    )


def test_kernels_tell_transposes_from_the_convolution():
    result = kernels(PROBLEM)
    x, w, *_ = tensors_for(PROBLEM, "cuda")
    assert (
        {k.name for k in result.kernels}
        >= set(kernel_names(lambda: convolve(PROBLEM, x, w)))
        != set()
    )
    kinds = [k.kind for k in result.kernels]
    assert kinds.count("convolution") == 1 and "layout" in kinds, str(result)
    assert 0 < result.tflops < result.ceiling_tflops


def test_saved_gpu_properties_predict_this_gpu(cli):
    assert cli("doctor", "--save-gpu", "gpu.json")[0] == 0
    assert (
        convscope.candidates(PROBLEM, gpu="gpu.json").predicted
        == convscope.candidates(PROBLEM).predicted
    )
