"""Forcing real engines, against torch.profiler and float64."""

import contextlib
import itertools
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import convscope
from convscope import Pick, Picks, Problem
from convscope.native import extension, versions
from convscope.picks.file import Section
from convscope.values.problem import PASSES
from helpers import (
    assert_close,
    convolve,
    eligible_engines,
    flags,
    kernel_names,
    native_bench,
    net_and_input,
    on_fresh_thread,
    python,
    reference,
    step,
    tensors_for,
    verdict_on,
)
from zoo import Job

PROBLEM = Problem((8, 32, 28, 28), (32, 32, 3, 3), padding=1)
WRONG = Problem(
    (64, 64, 56, 56),
    (64, 64, 3, 3),
    padding=1,
    dtype="bfloat16",
    layout="channels_last",
    pass_="backward_filter",
)


@pytest.mark.filterwarnings("error:convscope", "ignore:convscope.*turns some NaN")
@pytest.mark.parametrize("dtype", ["float32", "no_tf32", "float16", "bfloat16", "float64"])
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_the_whole_matrix(rank, dtype):
    layouts = ["contiguous"] + ["channels_last"] * (rank > 1)
    for layout, groups, transposed in itertools.product(layouts, (1, 2, 16), (False, True)):
        problem = Problem(
            (3, 16, *(11, 9, 8)[:rank]),
            (16, 16 // groups, *(3, 2, 3)[:rank]),
            stride=(2, 1, 1)[:rank],
            padding=1,
            dilation=(1, 2, 1)[:rank],
            groups=groups,
            transposed=transposed,
            output_padding=(int(transposed), 0, 0)[:rank],
            dtype=dtype.replace("no_tf32", "float32"),
            allow_tf32=dtype != "no_tf32",
            layout=layout,
        )
        tensors = tensors_for(problem, "cuda")
        # The second choice where there is one, so that PyTorch's own pick would not pass.
        engines = {name: eligible_engines(problem.replace(pass_=name), 2)[-1] for name in PASSES}
        benches = {name: native_bench(problem.replace(pass_=name), "cuda") for name in PASSES}

        def directly(benches=benches, engines=engines):
            for name, bench in benches.items():
                bench.run(engines[name], 1)

        with flags(tf32=problem.allow_tf32), contextlib.ExitStack() as stack:
            stock = step(problem, *tensors)
            for name, engine in engines.items():
                stack.enter_context(convscope.force(engine, passes=name))
            results = step(problem, *tensors)
            seen = kernel_names(lambda problem=problem, tensors=tensors: step(problem, *tensors))
        directly()
        # Grouped convolutions use several streams, so the order varies.
        ours = sorted(name for name in seen if "at::native" not in name)
        assert ours == sorted(kernel_names(directly)) != [], str(problem)
        assert_close(problem, results, reference(problem, tensors))
        assert [r.stride() for r in results[:2]] == [r.stride() for r in stock[:2]], str(problem)


@pytest.mark.parametrize(
    ("selector", "check"),
    [
        ("legacy:WINOGRAD_NONFUSED", lambda row: row.algorithm == "legacy:WINOGRAD_NONFUSED"),
        ("fft", lambda row: "fft" in row.notes),
        ("winograd", lambda row: "winograd" in row.notes),
        ("eng1", lambda row: row.algorithm.partition("_")[0] == "eng1"),
    ],
)
def test_each_kind_of_selector(selector, check):
    tensors = tensors_for(PROBLEM, "cuda")
    with convscope.record() as recording, convscope.force(selector, passes="all"):
        results = step(PROBLEM, *tensors)
    assert len(recording) == 3 and all(map(check, recording))
    assert_close(PROBLEM, results, reference(PROBLEM, tensors))


def test_native_launches_what_pytorch_does_without_cudnn():
    for problem in (
        PROBLEM,
        PROBLEM.replace(dilation=2),
        PROBLEM.replace(transposed=True),
        Problem((2, 4, 6, 6, 6), (4, 2, 3, 3, 3), groups=2),
    ):
        tensors = tensors_for(problem, "cuda")

        def own_kernels(problem=problem, tensors=tensors):
            leaves = [tensor.requires_grad_() for tensor in tensors[:2]]
            names = kernel_names(
                lambda: torch.autograd.grad(convolve(problem, *leaves), leaves, tensors[3])
            )
            return {name for name in names if "2col" in name or "col2" in name or "gemm" in name}

        with flags(enabled=False):
            expected = own_kernels()
        with convscope.force("native"):
            assert own_kernels() == expected != set()


def test_a_bare_engine_takes_its_best_ranked_knobs():
    x, w, *_ = tensors_for(PROBLEM, "cuda")
    (best,) = eligible_engines(PROBLEM, 1)
    with convscope.record() as recording, convscope.force(best.partition("_")[0]):
        convolve(PROBLEM, x, w)
    assert recording[0].algorithm == best


def test_settings_are_not_broken():
    tensors = tensors_for(PROBLEM, "cuda")
    with flags(deterministic=True), pytest.raises(RuntimeError, match="determinism is on"):  # noqa: SIM117
        with convscope.force("legacy:ALGO_0", passes="backward_filter"):
            step(PROBLEM, *tensors)
    tensor_core = next(c.id for c in convscope.candidates(PROBLEM) if "tensor_core" in c.notes)
    with (
        flags(tf32=False),
        pytest.raises(RuntimeError, match="TF32 is off"),
        convscope.force(tensor_core),
    ):
        step(PROBLEM, *tensors)
    with (
        pytest.raises(RuntimeError, match=r"engines 0 to.*would work: eng"),
        convscope.force("eng999"),
    ):
        step(PROBLEM, *tensors)


def test_matmul_follows_the_convolutions_tf32_flag_and_not_its_own():
    problem = Problem((8, 256, 16, 16), (256, 256, 1, 1))
    x, w, *_ = tensors_for(problem, "cuda")
    truth = convolve(problem, x.double(), w.double())
    errors = {}
    for tf32 in (True, False):
        versions.set_matmul_precision("ieee" if tf32 else "tf32")
        with flags(tf32=tf32), convscope.force("route:matmul"):
            errors[tf32] = (convolve(problem, x, w) - truth).norm() / truth.norm()
    versions.set_matmul_precision("none")
    assert errors[False] < 1e-5 < errors[True] < 1e-2


def test_bans_and_the_workspace_cap_take_the_best_ranked_that_is_left():
    problem = PROBLEM.replace(dtype="float16")
    x, w, *_ = tensors_for(problem, "cuda")
    listed = [c for c in convscope.candidates(problem) if c.eligible]
    engine = listed[0].id.partition("_")[0]
    with flags(benchmark=True), convscope.record() as recording:
        with convscope.ban(engine):
            convolve(problem, x, w)
        with convscope.ban(max_workspace=0):
            convolve(problem, x, w)
    expected = [
        next(c.id for c in listed if c.id.partition("_")[0] != engine),
        next(c.id for c in listed if c.workspace == 0),
    ]
    assert [row.algorithm for row in recording] == list(dict.fromkeys(expected))


@pytest.mark.parametrize("engine", ["eng1_k2=7_k3=1", "eng20_k2=7_k3=1"])
def test_a_known_wrong_engine_is_called_wrong(engine):
    result = convscope.find(WRONG, algorithms=[engine, "native"])
    assert [(c.id, c.status) for c in result] == [("native", "ok"), (engine, "wrong")], str(result)
    with (
        pytest.warns(UserWarning, match="wrong results"),
        convscope.force(engine, passes="backward_filter"),
    ):
        step(WRONG, *tensors_for(WRONG, "cuda"))


@pytest.mark.filterwarnings("ignore:convscope")
@pytest.mark.parametrize("operator", [torch.conv2d, torch.conv_transpose2d])
def test_gradcheck_with_an_engine(operator):
    shapes = (2, 2, 5, 4), (2, 2, 3, 2), (2,)
    inputs = [
        torch.randn(s, device="cuda", dtype=torch.float64, requires_grad=True) for s in shapes
    ]
    with (
        flags(deterministic=True),
        convscope.record() as recording,
        convscope.force("eng1", passes="all"),
    ):
        assert torch.autograd.gradcheck(operator, inputs)
        assert torch.autograd.gradgradcheck(operator, inputs)
    assert {row.chosen for row in recording} == {"forced"}


def test_a_direct_kernel_compiles_during_capture_and_runs_on_a_new_thread():
    problem = Problem((4, 24, 17, 19), (24, 1, 5, 3), groups=24, layout="channels_last")
    x, w, *_ = tensors_for(problem, "cuda")
    graph = torch.cuda.CUDAGraph()
    with convscope.force("route:direct"):
        with torch.cuda.graph(graph):
            captured = convolve(problem, x, w)
        x.mul_(2)
        graph.replay()
        threaded = on_fresh_thread(lambda: convolve(problem, x, w))
        names = kernel_names(lambda: convolve(problem, x, w))
    assert names == ["convscope_direct_pack_filter", "convscope_direct_convolve"]
    truth = convolve(problem, x.double(), w.double()).float()
    torch.testing.assert_close([captured, threaded], [truth] * 2, atol=1e-4, rtol=1e-5)


def test_on_a_new_machine_picks_compile_each_others_kernels(tmp_path, monkeypatch):
    problems = [Problem((2, 12, 23, 29), (12, 1, 3, taps), groups=12) for taps in (2, 4)]
    picks = [Pick(problem, "route:direct") for problem in problems]
    here = Section(torch.cuda.get_device_name(), torch.backends.cudnn.version(), picks)
    extension.load()
    monkeypatch.setenv("CONVSCOPE_CACHE", str(tmp_path))
    compiled = []
    with convscope.apply(Picks([here]), strict=True):
        for problem in problems:
            x, w, *_ = tensors_for(problem, "cuda")
            truth = convolve(problem, x.cpu().double(), w.cpu().double()).float()
            torch.testing.assert_close(convolve(problem, x, w).cpu(), truth, atol=1e-4, rtol=1e-5)
            compiled.append(len(list((tmp_path / "kernels").iterdir())))
    assert compiled == [min(len(os.sched_getaffinity(0)), 2), 2]


@pytest.mark.parametrize(("taps", "stride", "layout"), [(3, 2, "nchw"), (7, 1, "channels_last")])
def test_the_direct_route_reaches_past_32_bit_offsets(taps, stride, layout):
    problem = Problem((5, 8, 8192, 8192), (8, 1, taps, taps), stride, groups=8, dtype="bfloat16")
    problem = problem.replace(layout=layout)
    for name in PASSES:
        assert verdict_on("route:direct", problem.replace(pass_=name), "cuda")["fault"] is None


@pytest.mark.parametrize("selector", ["tensor_core", "route:relayout"])
def test_side_streams_and_graph_capture(selector):
    x, w, *_ = tensors_for(PROBLEM, "cuda")
    expected, graph, stream = convolve(PROBLEM, x, w), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with convscope.force(selector, check=False):
        with torch.cuda.stream(stream):
            torch.cuda._sleep(50_000_000)
            x.mul_(2)
            doubled = convolve(PROBLEM, x, w)
        torch.cuda.synchronize()
        with torch.cuda.graph(graph):
            captured = convolve(PROBLEM, x, w)
    x.mul_(2)
    graph.replay()
    torch.testing.assert_close([doubled / 2, captured / 4], [expected] * 2, atol=0.1, rtol=0.01)


def test_frozen_picks_replay_what_the_autotuner_chose():
    model, x = net_and_input("cuda")

    def train():
        with convscope.record(model) as recording:
            model(x).sum().backward()
        return recording

    with flags(benchmark=True):
        first = on_fresh_thread(train)
        with convscope.apply(Picks.from_recording(first), strict=True):
            second = on_fresh_thread(train)
    assert [(row.algorithm, "pick") for row in first] == [
        (row.algorithm, row.chosen) for row in second
    ]


def test_unseen_shapes_run_what_pytorchs_heuristic_mode_runs():
    job = Job("resnet50", 3)
    picks = convscope.tune(PROBLEM, routes=False)

    def ran():
        with convscope.record(job.model) as recording:
            job.step()
        return recording

    with flags(benchmark=True), convscope.apply(picks):
        ours = ran()
    with flags(benchmark=False):
        theirs = ran()
    assert {row.chosen for row in ours} == {"unseen"}
    assert [row.algorithm for row in ours] == [row.algorithm for row in theirs]


def test_the_widest_tune_keeps_to_the_settings():
    problem = Problem(
        (4, 16, 14, 14),
        (16, 16, 3, 3),
        deterministic=True,
        allow_tf32=False,
        pass_="backward_filter",
    )
    (pick,) = convscope.tune(problem, effort="max", max_workspace="1MiB", routes=False)
    (found,) = convscope.find(problem, algorithms=pick.algorithm)
    assert found.status == "ok" and found.workspace <= 2**20
    assert not {"tensor_core", "nondeterministic"} & set(found.notes)


DETERMINISTIC_STEP = """
import hashlib, sys, torch, convscope
from zoo import Job
torch.backends.cudnn.deterministic = torch.backends.cudnn.benchmark = True
job, digest = Job("resnet50", 8), hashlib.sha256()
if sys.argv[1] == "tune":
    with torch.autocast("cuda", torch.bfloat16):
        convscope.tune(job.model, inputs=job.batch, output="picks.json")
    sys.exit()
def note(tensor):
    digest.update(tensor.detach().float().cpu().numpy().tobytes())
layers = [m for m in job.model.modules() if isinstance(m, torch.nn.Conv2d)]
def watch(module, inputs, output):
    note(output)
    output.register_hook(note)
for layer in layers:
    layer.register_forward_hook(watch)
with convscope.apply("picks.json", strict=True):
    job.step()
for layer in layers:
    note(layer.weight.grad)
print(digest.hexdigest())
"""


def test_five_fresh_processes_agree_to_the_bit(tmp_path):
    tuned = python("-c", DETERMINISTIC_STEP, "tune", cwd=tmp_path)
    assert tuned.returncode == 0, tuned.stderr
    with ThreadPoolExecutor(5) as pool:
        runs = list(
            pool.map(lambda _: python("-c", DETERMINISTIC_STEP, "run", cwd=tmp_path), range(5))
        )
    assert all(run.returncode == 0 for run in runs), runs[0].stderr
    assert len({run.stdout for run in runs}) == 1
