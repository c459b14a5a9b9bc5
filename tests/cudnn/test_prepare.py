"""Picks are prepared once for all threads, and ahead of the first request if that is asked for."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import convscope
from convscope import InputError, Pick, Problem
from helpers import convolve, picks_for, tensors_for

# Preparing this one checks it on test data, which the profiler can see.
SHOWS_ITS_PREPARATION = "route:fold_batch/native"


def is_convolution(name):
    """A thread's first call also asks PyTorch for its backend, and makes its cuBLAS handle."""
    return name.startswith("aten::") and "conv" in name


def operators_of_two_calls(problem, device):
    x, w, bias, _ = tensors_for(problem, device)
    seen = []
    for _ in range(2):
        with torch.autograd.profiler.profile() as profile:
            convolve(problem, x, w, bias if problem.bias else None)
        seen.append([event.name for event in profile.function_events if is_convolution(event.name)])
    return seen


@pytest.mark.filterwarnings("ignore:convscope. route.fold_batch")
def test_a_new_thread_prepares_nothing_that_another_has(device):
    problem = Problem((2, 3, 9, 11), (4, 3, 3, 3), bias=False)
    with convscope.apply(picks_for(device, Pick(problem, SHOWS_ITS_PREPARATION)), strict=True):
        first, later = operators_of_two_calls(problem, device)
        assert first != later
        with ThreadPoolExecutor(1) as worker:
            assert worker.submit(operators_of_two_calls, problem, device).result() == [later] * 2


@pytest.mark.filterwarnings("ignore:convscope. route.fold_batch")
@pytest.mark.parametrize(
    "problem",
    [
        Problem((2, 3, 17), (4, 3, 3), bias=True),
        Problem((2, 4, 7, 9), (4, 3, 3, 3), transposed=True, layout="channels_last", bias=False),
    ],
    ids=str,
)
def test_a_prepared_pick_costs_the_first_request_nothing(device, problem):
    picks = picks_for(device, Pick(problem, SHOWS_ITS_PREPARATION))
    with convscope.apply(picks, strict=True) as applied, convscope.ban("fft"):
        assert applied.prepare(device) == 1
        first, later = operators_of_two_calls(problem, device)
    assert first == later


@pytest.mark.filterwarnings("ignore:convscope. only 0 of 1")
def test_preparing_leaves_no_trace_in_the_job(device):
    shapes = (2, 4, 8, 8), (4, 4, 1, 1)
    passes = "forward", "backward_data", "backward_filter"
    picks = [Pick(Problem(*shapes, pass_=name, bias=True), "route:matmul") for name in passes]
    picks.append(Pick(Problem(*shapes, padding=1), "native", layer="stem"))
    state = torch.get_rng_state()
    with convscope.apply(picks_for(device, *picks)) as applied, torch.autocast(device):
        with convscope.record() as recording:
            assert applied.prepare(device) == 4
            torch.conv1d(torch.ones(1, 1, 4), torch.ones(1, 1, 2))
        assert [row.problem.input for row in recording] == [(1, 1, 4)]
        assert not applied.share
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(
    ("named", "complaint"), [("meta", "not a device"), (-1, "not a device"), ("cuda:99", "no GPU")]
)
def test_a_device_that_is_not_there_is_refused(named, complaint):
    picks = picks_for("cpu", Pick(Problem((1, 1, 3, 3), (1, 1, 1, 1)), "native"))
    with convscope.apply(picks) as applied, pytest.raises(InputError, match=complaint):
        applied.prepare(named)


def test_a_pick_that_cannot_be_prepared_is_named(device):
    good, bad = (Problem((2, 4, 8, 8), (4, 4, 3, 3), stride=stride) for stride in (1, 2))
    picks = picks_for(device, Pick(good, "native"), Pick(bad, "eng9999"))
    with convscope.apply(picks) as applied, pytest.warns(match="k3 s2.* is not ready: eng9999"):
        assert applied.prepare(device) == 1
    with convscope.apply(picks, strict=True) as applied:
        with pytest.raises(convscope.Error, match="is not ready"):
            applied.prepare(device)
        for wrong in ("gpu", 99, "meta"):
            with pytest.raises(convscope.InputError):
                applied.prepare(wrong)


def test_threads_that_share_a_pick_get_their_own_results(device):
    problem = Problem((2, 16, 12, 12), (16, 16, 3, 3), padding=1, bias=True)
    x, w, bias, _ = tensors_for(problem, device)
    start = threading.Barrier(8)

    def serve(number):
        own = x + number
        stream = torch.cuda.Stream() if device == "cuda" else None
        if stream:
            torch.cuda.synchronize()
        start.wait()
        with torch.cuda.stream(stream):
            return [convolve(problem, own, w, bias).cpu() for _ in range(20)]

    with convscope.apply(picks_for(device, Pick(problem, "route:relayout")), strict=True):
        with ThreadPoolExecutor(8) as workers:
            served = list(workers.map(serve, range(8)))
        for number, results in enumerate(served):
            alone = convolve(problem, x + number, w, bias).cpu()
            assert all(torch.equal(result, alone) for result in results)


def test_what_is_no_kernels_file_is_refused_and_never_replaced(cli, tmp_path):
    picks = picks_for("cpu", Pick(Problem((1, 1, 4), (1, 1, 2)), "native"))
    picks.save("picks.json")
    (tmp_path / "notes").write_text("mine")
    (tmp_path / "cut").write_text("convscope kernels 1\n20\n123")
    os.mkfifo("pipe")
    reasons = {"picks.json": "not a kernels file", "cut": "cut short", "absent": "No such file"}
    for name, reason in (reasons | {".": "directory", "pipe": "pipe", 7: "path"}).items():
        with pytest.raises(convscope.InputError, match=reason):
            convscope.apply(picks, kernels=name)
    for name, reason in (("picks.json", "no name for"), ("notes", "not replaced")):
        status, _, error = cli("build", "--picks", "picks.json", "--kernels", name)
        assert status == 2 and reason in error
    assert (tmp_path / "notes").read_text() == "mine"
