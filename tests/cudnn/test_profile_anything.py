"""`profile` for algorithms that need torch, and the reproducers that it exports."""

import csv
import json
import subprocess

import pytest
import torch

from convscope import Problem
from convscope.native import recipe, toolchain
from convscope.rows.commands import problem_flags
from helpers import SAMPLES, step

# Prints the shape, strides and values of x, w and y, each value having been through its type.
DUMP = """
#include <cstdio>
#include "reference.h"
int main() {
  for (Role role : {kX, kW, kY}) {
    for (Index sizes : {kShapes[role], strides(role)}) for (long n : sizes) std::printf("%ld ", n);
    for (long i = 0; i < elements(role); ++i) {
      char item[8];
      encode(value(Data::Noise, role, i), item);
      std::printf("%.17g ", role == kResult ? expected(Data::Noise, i) : decode(item));
    }
    std::puts("");
  }
}
"""


def includes():
    folders = [recipe.source_folder() / "shim", *toolchain.nvidia_includes(toolchain.toolchain())]
    return [f"-isystem{folder}" for folder in folders]


def test_a_route_is_profiled_with_its_bias(cli):
    problem = Problem((2, 3, 9, 9), (4, 3, 1, 1), bias=True, pass_="backward_filter")
    arguments = *problem_flags(problem), "--device", "cpu", "--algorithm", "route:matmul"
    status, table, error = cli("profile", *arguments, "--csv")
    assert status == 0, error
    (row,) = csv.DictReader(table.splitlines())
    assert (row["id"], row["status"], row["bias"].lower()) == ("route:matmul", "ok", "true")
    assert float(row["median_us"]) > 0 and float(row["error"]) < 1e-5


@pytest.mark.parametrize(
    "problem",
    [
        Problem((2, 4, 11), (6, 2, 3), 2, 1, 2, 2, dtype="float16", pass_="backward_filter"),
        Problem(
            (2, 4, 3, 4), (4, 3, 3, 2), (2, 3), (1, 0), 1, 2, True, (1, 2), "bf16", "channels_last"
        ),
        Problem((1, 4, 4, 5, 6), (6, 2, 2, 3, 1), (1, 2, 1), (0, 1, 2), (2, 1, 1), 2),
    ],
    ids=str,
)
def test_a_reproducers_reference_is_torchs_convolution(cli, tmp_path, problem):
    arguments = *problem_flags(problem), "--algorithm", "eng1", "--device", "cpu"
    assert cli("profile", *arguments, "--export", "out")[0] == 0
    (tmp_path / "out/dump.cpp").write_text(DUMP)
    subprocess.run([*toolchain.compiler(), *includes(), "out/dump.cpp", "-o", "dump"], check=True)
    shapes = [problem.input, problem.weight, problem.output][:: -1 if problem.transposed else 1]
    tensors = []
    for line, shape in zip(subprocess.check_output("./dump").splitlines(), shapes, strict=True):
        numbers = torch.tensor(list(map(float, line.split())), dtype=torch.float64)
        sizes, strides = numbers[:10].long().view(2, 5).tolist()
        tensors.append(numbers[10:].as_strided(sizes, strides).reshape(shape))
    x, w, y = tensors[:: -1 if problem.transposed else 1]
    output, _, of_weight, _ = step(problem, x, w, torch.zeros(y.shape[1]).double(), y)
    ours, torchs = (y, output) if problem.pass_ == "forward" else (w, of_weight)
    assert torchs.abs().max() > 0.1 and torch.allclose(ours, torchs, rtol=0, atol=1e-12)


@pytest.mark.parametrize("algorithm", [None, "legacy:GEMM+TENSOR_OP_ALLOW_CONVERSION"])
def test_a_reproducer_builds_with_cudnn_alone(cli, tmp_path, algorithm):
    chosen = ["--algorithm", algorithm, "--device", "cpu"] if algorithm else []
    recording = SAMPLES / "recording-1.json"
    status, said, _ = cli("profile", recording, "--pass", "forward", *chosen, "--export", "a b")
    ran = {row["algorithm"] for row in json.loads(recording.read_text())["convolutions"]}
    assert status == 0 and said.split()[1] in ({algorithm} if algorithm else ran)
    libraries = toolchain.toolchain().libraries
    linked = [f"{libraries[n]} -Wl,-rpath,{libraries[n].parent}" for n in ("cudnn", "cudart")]
    settings = f"INCLUDES={' '.join(includes())}", f"LIBRARIES={' '.join(linked)}"
    subprocess.run(["make", "-C", "a b", "CXXFLAGS=-Wall -Wextra -Werror", *settings], check=True)
    done = subprocess.run("a b/reproducer", env={"CUDA_VISIBLE_DEVICES": ""}, capture_output=True)
    assert done.returncode == 2 and b"cudaGetDeviceProperties(&gpu, 0) failed" in done.stdout


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ("--algorithm route:matmul --export new", "not one of cuDNN's"),
        ("--algorithm legacy:ALGO_3 --export new", "This pass has no"),
        ("--algorithm winograd --export new", "needs an id"),
        ("--algorithm eng1 --export new --ncu", "Choose one"),
        ("--algorithm eng1 --export .", "in the way"),
        ("--algorithm eng1 --export mine/new", "Cannot write"),
    ],
)
def test_a_refused_export_writes_nothing(cli, tmp_path, arguments, reason):
    (tmp_path / "mine").write_text("mine")
    problem = ["--input", "1,1,4,4", "--weight", "1,1,3,3", "--device", "cpu"]
    status, _, error = cli("profile", *problem, *arguments.split())
    assert status == 2 and reason in error
    assert [path.name for path in tmp_path.iterdir()] == ["mine"]
