"""What the listener reports, against torch.profiler and cuDNN's own plan JSON."""

import json
from pathlib import Path

import pytest
import torch

import convscope
from convscope import Problem
from convscope.blocks.recorder import Recorder
from helpers import (
    convolve,
    flags,
    kernel_names,
    native_bench,
    net_and_input,
    on_fresh_thread,
    python,
    ran,
    run_code,
    step,
    tensors_for,
)

PROBLEM = Problem((8, 32, 28, 28), (32, 32, 3, 3), padding=1, dtype="float16")


@pytest.mark.parametrize(
    ("autotune", "setting"),
    [
        (False, "half,channels_last"),
        (True, "half,channels_last"),
        (False, "float"),
        (True, "float"),
    ],
)
@pytest.mark.parametrize("model", ["resnet50", "mobilenet_v2", "convnext_tiny", "unet3d"])
def test_reported_algorithms_launch_the_kernels_that_pytorch_launched(model, autotune, setting):
    done = python(Path(__file__).with_name("against_profiler.py"), model, autotune, setting)
    assert done.returncode == 0, done.stderr[-2000:]
    compared = json.loads(done.stdout)
    assert len(compared["seen"]) >= 8 and compared["seen"] == compared["expected"]
    assert set(compared["chosen"]) - {"cached"} == {"autotuned" if autotune else "heuristic"}
    for ours, theirs in zip(compared["our_plans"], compared["their_plans"], strict=True):
        assert ours == theirs


def odd_calls():
    def tensor(*shape, dtype=torch.float16):
        return torch.randn(shape, device="cuda", dtype=dtype)

    last = {"memory_format": torch.channels_last}
    yield torch.conv1d, tensor(4, 30, 8).transpose(1, 2), tensor(16, 8, 3)
    yield torch.conv1d, tensor(4, 8, 30), tensor(16, 3, 8).transpose(1, 2)
    yield torch.conv2d, tensor(2049)[1:].view(4, 8, 8, 8), tensor(1154)[2:].view(16, 8, 3, 3)
    yield torch.conv2d, tensor(4, 8, 8, 8), tensor(16, 8, 3, 3).to(**last)
    yield torch.conv2d, tensor(4, 16, 8, 8).to(**last)[:, 1:9], tensor(16, 8, 3, 3)
    yield torch.conv2d, tensor(4, 1, 8, 8).to(**last), tensor(16, 1, 3, 3)
    yield torch.conv2d, tensor(1, 8, 1, 1), tensor(16, 8, 1, 1).to(**last)
    yield (
        torch.conv2d,
        tensor(4, 8, 8, 8, dtype=torch.float64).to(**last),
        tensor(16, 8, 3, 3, dtype=torch.float64),
    )
    yield torch.conv_transpose2d, tensor(4, 8, 8, 8).to(**last), tensor(8, 16, 3, 3)
    yield (
        torch.conv_transpose3d,
        tensor(2, 8, 4, 4, 4, dtype=torch.float32),
        tensor(8, 8, 2, 2, 2, dtype=torch.float32),
    )


def test_our_descriptors_equal_pytorchs_for_odd_views():
    for operator, x, w in odd_calls():
        for leaves in ([x], [w], [x, w]):
            (
                x.requires_grad_(any(leaf is x for leaf in leaves)),
                w.requires_grad_(any(leaf is w for leaf in leaves)),
            )
            recorder = Recorder(keep_cudnn_json=True)
            recorder.native.open()
            torch.autograd.grad(operator(x, w).sum(), leaves)
            recorder.native.close()
            rows = json.loads(recorder.native.snapshot_json())["convolutions"]
            assert len(rows) == 1 + len(leaves)
            for row in rows:
                ours = native_bench(Problem.from_dict(row["problem"]), "cuda").cudnn_json(
                    row["algorithm"]
                )
                assert json.loads(ours) == json.loads(row["cudnn_json"]), row["problem"]


def test_trials_carry_pytorchs_own_times_and_the_fastest_is_the_pick():
    tensors = tensors_for(PROBLEM, "cuda")
    with flags(benchmark=True), convscope.record() as recording:
        on_fresh_thread(lambda: [step(PROBLEM, *tensors) for _ in range(2)])
    assert len(recording) == 3
    for row in recording:
        timed = [trial for trial in row.trials if not trial.failed]
        assert (row.chosen, row.calls, len(timed)) == ("autotuned", 2, 10)
        assert min(t.pytorch_us for t in timed) == min(
            t.pytorch_us for t in timed if t.algorithm == row.algorithm
        )
        assert 1e6 * row.tuning_seconds > sum(trial.pytorch_us for trial in timed)


def test_a_cached_pick_is_called_cached_whatever_the_flag_says():
    x, w, *_ = tensors_for(PROBLEM, "cuda")

    def twice():
        convolve(PROBLEM, x, w)
        with flags(benchmark=True), convscope.record() as recording:
            convolve(PROBLEM, x, w)
        return recording[0]

    row = on_fresh_thread(twice)
    assert (row.chosen, row.benchmark_calls, row.trials) == ("cached", 1, ())
    assert row.algorithm == convscope.candidates(PROBLEM).predicted


def test_a_pick_that_changes_shows_as_two():
    x, w, *_ = tensors_for(PROBLEM, "cuda")
    with convscope.record() as recording:
        convolve(PROBLEM, x, w)
        with convscope.ban(recording[0].algorithm):
            convolve(PROBLEM, x, w)
    assert len({row.algorithm for row in recording}) == 2


def test_what_bypasses_cudnn_is_listed_with_its_backend():
    x = torch.randn(2, 8, 16, 16, device="cuda")
    with convscope.record() as recording:
        torch.conv2d(x, torch.randn(8, 1, 7, 7, device="cuda"), groups=8)
        with flags(enabled=False):
            torch.conv2d(x, torch.randn(8, 8, 3, 3, device="cuda"))
        w, out = torch.randn(8, 8, 5, 5, device="cuda"), x.new_empty(2, 8, 12, 12)
        torch.cudnn_convolution(x, w, (0, 0), (1, 1), (1, 1), 1, False, False, True, out=out)
    assert [(row.backend, row.algorithm) for row in recording] == [
        ("cuda_depthwise2d", "native"),
        ("slow2d", "native"),
    ]
    assert "past PyTorch's usual operators" in recording.notes[0]


def test_inductor_is_recorded_and_forced():
    model, x = net_and_input("cuda")
    compiled = torch.compile(model.stem)
    with convscope.record(model) as recording, convscope.force("eng0"):
        output = compiled(x)
    assert ran(recording)["stem", "forward"] == "eng0" and all(row.compiled for row in recording)
    torch.testing.assert_close(output, model.stem(x), atol=1e-2, rtol=1e-2)


def test_legacy_mode():
    code = """
        import json, torch, convscope
        from helpers import *
        results = []
        for benchmark in (False, True):
            problem = Problem((8 + benchmark, 32, 28, 28), (32, 32, 3, 3), padding=1)
            tensors = tensors_for(problem, "cuda")
            with flags(benchmark), convscope.record() as recording:
                step(problem, *tensors)
            bench = native_bench(problem, "cuda")
            bench.run(recording[0].algorithm, 1)
            theirs = kernel_names(lambda: convolve(problem, *tensors[:2]))
            same = theirs == kernel_names(lambda: bench.run(recording[0].algorithm, 1))
            for r in recording:
                results.append([r.backend, r.algorithm[:7], r.chosen, bool(r.trials), same])
        print(json.dumps(results))
    """
    results = json.loads(run_code(code, env={"TORCH_CUDNN_V8_API_DISABLED": "1"}))
    assert results == [
        ["cudnn_legacy", "legacy:", how, how == "autotuned", True]
        for how in ["heuristic"] * 3 + ["autotuned"] * 3
    ]


def test_compare_leaves_the_plan_cache_alone():
    problem = PROBLEM.replace(input=(5, 32, 28, 28))
    (result,) = convscope.compare(problem, repeat=3)
    assert sum(result.benchmark_picks.values()) == 3
    assert all(
        result.time_us(chooser)
        for chooser in (
            "heuristic",
            "benchmark",
            "benchmark_all",
            "legacy_get",
            "legacy_find",
            "best_cudnn",
            "best_route",
        )
    )
    x, w, *_ = tensors_for(problem, "cuda")
    with convscope.record() as recording:
        seen = kernel_names(lambda: convolve(problem, x, w))
    assert seen and (recording[0].chosen, recording[0].algorithm) == (
        "heuristic",
        result.choices["heuristic"].algorithm,
    )
