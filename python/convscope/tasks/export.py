"""Writes a cuDNN reproducer: csrc/reproducer, and a header that names one problem and algorithm."""

from __future__ import annotations

import json
import secrets
import shutil
from collections.abc import Iterable
from pathlib import Path

from convscope.bench import client
from convscope.bench.protocol import Failed
from convscope.bench.remote import timing_bench
from convscope.blocks.fault_folder import ERROR_LIMITS
from convscope.errors import Error, InputError, as_input_error
from convscope.native import recipe
from convscope.progress import say
from convscope.results.problem_files import Job
from convscope.rows.fault import OPERANDS
from convscope.values.device import CPU
from convscope.values.environment import Environment
from convscope.values.ids import FAMILIES, HEURISTIC, AlgorithmId, Selector
from convscope.values.problem import FULL_ALIGNMENT, Problem, runnable

TYPES = {"float32": "FLOAT", "float16": "HALF", "bfloat16": "BFLOAT16", "float64": "DOUBLE"}
# For each of cuDNN's operations: its name in problem.h, in the graph API's attributes with those of
# x, w and y, and in the legacy API, with the algorithms that it has there.
SHARED_LEGACY = "FFT FFT_TILING WINOGRAD WINOGRAD_NONFUSED"
OPERATIONS = {
    "forward": ("FORWARD", "X W Y", "FWD", "IMPLICIT_GEMM IMPLICIT_PRECOMP_GEMM GEMM DIRECT"),
    "backward_data": ("BWD_DATA", "DX W DY", "BWD_DATA", "ALGO_0 ALGO_1"),
    "backward_filter": ("BWD_FILTER", "X DW DY", "BWD_FILTER", "ALGO_0 ALGO_1 ALGO_3"),
}

README = """\
# A cuDNN reproducer

{title}

{seen}

It needs a C++17 compiler, the CUDA toolkit and cuDNN 9:

    make run CUDA_HOME=/usr/local/cuda CUDNN_HOME=/folder/with/cudnn

`problem.h` has the shapes and the algorithm, and `reproducer.cpp` makes the cuDNN calls. It runs on
made-up values, compares a sample of the results with double precision on the host, and then times
the algorithm. It exits with 0 if they are right, 1 if they are wrong, and 2 if it could not run.
It also says whether -Inf comes out as finite numbers, which does not change that status.
"""


def _operation(problem: Problem) -> str:
    """A transposed layer's forward is cuDNN's backward-data, and the other way round."""
    swapped = {"forward": "backward_data", "backward_data": "forward"}
    return swapped.get(problem.pass_, problem.pass_) if problem.transposed else problem.pass_


def _algorithm_lines(problem: Problem, algorithm: AlgorithmId) -> list[str]:
    operation = _operation(problem)
    in_graph, tensors, in_legacy, legacy_names = OPERATIONS[operation]
    if name := algorithm.legacy_name:
        known = f"{legacy_names} {SHARED_LEGACY}".split()
        if name not in known:
            raise InputError(f"This pass has no {algorithm}. It has {', '.join(known)}.")
        forbids_tf32 = problem.dtype == "float32" and not problem.allow_tf32
        math = algorithm.legacy_math or ("FMA" if forbids_tf32 else "DEFAULT")
        math = math.replace("_ALLOW", "_MATH_ALLOW") if "ALLOW" in math else f"{math}_MATH"
        constant = f"CUDNN_CONVOLUTION_{in_legacy}_ALGO_{name.removeprefix('ALGO_')}"
        return [
            f"#define LEGACY_ALGORITHM {constant}",
            f"constexpr cudnnMathType_t kMathType = CUDNN_{math};",
        ]
    knobs = ", ".join(f"{{{knob}, {value}}}" for knob, value in algorithm.knobs.items())
    parts = [*tensors.split(), "CONV_DESC", "ALPHA", "BETA"]
    return [
        f"constexpr int64_t kEngine = {algorithm.engine};",
        f"const std::map<int, int64_t> kKnobs = {{{knobs}}};  // by cudnnBackendKnobType_t",
        "constexpr auto kOperationType = "
        f"CUDNN_BACKEND_OPERATION_CONVOLUTION_{operation.upper()}_DESCRIPTOR;",
        "constexpr cudnnBackendAttributeName_t kAttributes[] = {",
        *(f"    CUDNN_ATTR_OPERATION_CONVOLUTION_{in_graph}_{part}," for part in parts),
        "};",
    ]


def _header(problem: Problem, algorithm: AlgorithmId, title: str, cudnn: int | None) -> str:
    rank = len(problem.stride)

    def braced(numbers: Iterable[int]) -> str:
        return f"{{{', '.join(map(str, numbers))}}}"

    def axes(numbers: tuple[int, ...], filler: int) -> str:
        """cuDNN has no 1-D convolutions, so they get a height of 1."""
        lifted = (*numbers[:-1], filler, numbers[-1]) if rank == 1 else numbers
        return braced((*lifted, filler) if rank < 3 else lifted)

    x, y = problem.input, problem.output
    pair = problem.alignment if isinstance(problem.alignment, tuple) else (problem.alignment,) * 2
    read = dict(zip(OPERANDS[problem.pass_], pair, strict=True))
    alignments = [read.get(name, FULL_ALIGNMENT) for name in ("input", "weight", "grad_output")]
    if problem.transposed:
        x, y, alignments = y, x, alignments[::-1]
    lines = [
        "// One convolution in cuDNN's terms, y = conv(x, w), and the algorithm that runs it.",
        "#pragma once\n",
        "#include <cudnn.h>\n",
        "#include <array>\n#include <cstdint>\n#include <map>\n",
        f"constexpr const char* kTitle = {json.dumps(title)};",
        f"constexpr size_t kSeenWithCudnn = {cudnn or 0};\n",
        "enum class Operation { Forward, BackwardData, BackwardFilter };",
        f"constexpr auto kOperation = Operation::{_operation(problem).title().replace('_', '')};",
        f"constexpr cudnnDataType_t kType = CUDNN_DATA_{TYPES[problem.dtype]};",
        f"constexpr bool kChannelsLast = {json.dumps(problem.layout == 'channels_last')};",
        f"constexpr int64_t kSpatialDims = {max(rank, 2)};  // an axis past these is not used",
        f"constexpr std::array<int64_t, 5> kShapeX = {axes(x, 1)};",
        f"constexpr std::array<int64_t, 5> kShapeW = {axes(problem.weight, 1)};",
        f"constexpr std::array<int64_t, 5> kShapeY = {axes(y, 1)};",
        f"constexpr std::array<int64_t, 3> kStride = {axes(problem.stride, 1)};",
        f"constexpr std::array<int64_t, 3> kPadding = {axes(problem.padding, 0)};",
        f"constexpr std::array<int64_t, 3> kDilation = {axes(problem.dilation, 1)};",
        f"constexpr int64_t kAlignments[] = {braced(alignments)};  // of x, w and y, in bytes",
        f"constexpr double kErrorLimit = {ERROR_LIMITS[problem.dtype]};\n",
        *_algorithm_lines(problem, algorithm),
    ]
    return "\n".join(lines) + "\n"


def _resolved(
    problem: Problem, selector: Selector, device: object
) -> tuple[AlgorithmId, Environment | None]:
    """What the selector stands for on this GPU. It is built there, and not run."""
    import torch

    is_id = selector.pattern.is_cudnn
    if client.device_index(device) == CPU or not torch.cuda.is_available():
        if not is_id:
            raise InputError("With no GPU, --export needs an id: --algorithm eng46_k2=4_k5=2.")
        return selector.pattern, None
    with client.borrow(device) as worker, timing_bench(worker, Job(problem)) as bench:
        try:
            return bench.build(selector=selector).id, worker.environment
        except Failed as failure:
            if not is_id:
                raise Error(f"Nothing to export for {problem}: {failure.detail}") from None
            say(f"{selector} does not build here: {failure.detail}")  # which may be the bug
            return selector.pattern, worker.environment


def _check_free(folder: Path) -> None:
    if folder.exists() and not (folder.is_dir() and not any(folder.iterdir())):
        raise InputError(f"{folder} is in the way. Name a new folder, or an empty one.")


def _write_folder(folder: Path, texts: dict[str, str]) -> None:
    """It appears whole. A rename replaces no folder that has anything in it."""
    draft = folder.with_name(f".{folder.name[:100]}.{secrets.token_hex(4)}.tmp")
    try:
        draft.mkdir(parents=True)
        for name, text in texts.items():
            (draft / name).write_text(text, errors="backslashreplace")
        if folder.exists():  # which may be somebody's current folder, and so must stay itself
            for name in texts:
                (draft / name).rename(folder / name)
        else:
            draft.rename(folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def export(
    folder: Path,
    problem: Problem,
    algorithm: str | None,
    *,
    device: object = None,
    seen_on: Environment | None = None,
) -> AlgorithmId:
    """With `seen_on`, the algorithm is one that a recording saw there, and needs no GPU here."""
    selector = HEURISTIC if algorithm is None else Selector.parse(algorithm)
    if selector and not selector.pattern.is_cudnn and selector not in FAMILIES:
        raise InputError(
            f"{selector} is not one of cuDNN's, so it has no cuDNN reproducer. Give an engine or a "
            "legacy name with --algorithm. --ncu and --sanitizer take any id."
        )
    if problem.bias:
        say("the reproducer runs cuDNN's part alone, without the bias")
    problem = runnable(problem).replace(bias=None, name="", note="")
    with as_input_error(f"Cannot write {folder}", OSError):
        _check_free(folder)
        exact = selector.pattern
        if seen_on is None:
            exact, seen_on = _resolved(problem, selector, device)
        title = f"{exact} on {problem}"
        seen = f"It was seen on {seen_on}." if seen_on else "It was exported with no GPU at hand."
        sources = (recipe.source_folder() / "reproducer").iterdir()
        texts = {path.name: path.read_text() for path in sources} | {
            "problem.h": _header(problem, exact, title, seen_on.cudnn if seen_on else None),
            "README.md": README.format(title=title, seen=seen),
        }
        _write_folder(folder.resolve(), texts)
    return exact
