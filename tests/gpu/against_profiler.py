"""Trains a model, and sets what torch.profiler saw against each reported algorithm run directly.

It is a program because the plan cache of autograd's thread lasts as long as the process.
"""

import json
import sys

import torch

from convscope.blocks.recorder import Recorder
from helpers import kernel_names, native_bench
from zoo import Job

OPERATORS = (
    "aten::cudnn_convolution",
    "aten::cudnn_convolution_transpose",
    "aten::convolution_backward",
)


NOT_CUDNN = ("Memset", "Memcpy", "void at::native::")


def launched_by_pytorch(job):
    """Kernel names for each convolution operator of one step, without its child operators'."""
    with torch.profiler.profile() as profiler:
        job.step()
        torch.cuda.synchronize()
    events = sorted(
        (e for e in profiler.events() if e.name in OPERATORS), key=lambda e: e.time_range.start
    )
    names = ([k.name for k in e.kernels if not k.name.startswith(NOT_CUDNN)] for e in events)
    return [sorted(kernels) for kernels in names if kernels]


def launched_directly(pairs):
    benches = {pair: native_bench(pair[0], "cuda") for pair in pairs}

    def run_all():
        for (_, algorithm), bench in benches.items():
            torch.cuda._sleep(1)
            bench.run(algorithm, 1)

    run_all()
    groups = []
    for name in kernel_names(run_all):
        if "spin_kernel" in name:
            groups.append([])
        elif not name.startswith(NOT_CUDNN):  # such as the bias
            groups[-1].append(name)
    return benches, dict(zip(benches, groups, strict=True))


def compare(name, benchmark, setting):
    torch.backends.cudnn.benchmark = benchmark
    job = Job(name, 16, channels_last="channels_last" in setting, half="half" in setting)
    recorder = Recorder(job.model, keep_cudnn_json=True)
    recorder.native.open()
    job.step()
    recorder.native.close()
    plans = [
        row["cudnn_json"] for row in json.loads(recorder.native.snapshot_json())["convolutions"]
    ]
    rows = [
        (row, plan)
        for row, plan in zip(recorder.recording(), plans, strict=True)
        if row.backend == "cudnn"
    ]
    benches, direct = launched_directly((row.problem, row.algorithm) for row, _ in rows)

    expected = {}  # in the order of the calls; a backward call covers two passes
    for row, _ in rows:
        expected.setdefault((row.layer, row.problem.pass_ == "forward"), []).extend(
            direct[row.problem, row.algorithm]
        )
    return {
        "expected": [sorted(names) for names in expected.values()],
        "seen": launched_by_pytorch(job),
        "their_plans": [json.loads(plan) for _, plan in rows],
        "our_plans": [
            json.loads(benches[row.problem, row.algorithm].cudnn_json(row.algorithm))
            for row, _ in rows
        ],
        "chosen": sorted({row.chosen for row, _ in rows}),
    }


if __name__ == "__main__":
    print(json.dumps(compare(sys.argv[1], sys.argv[2] == "True", sys.argv[3])))
