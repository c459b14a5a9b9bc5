"""CUDA graph replays, against the same calls without a graph."""

import json

import pytest
import torch
from torch import nn

import convscope
from helpers import python
from workloads import captured

SCRIPT = """
import torch
from workloads import captured
model, x = torch.nn.Conv2d(64, 64, 3).cuda().half(), torch.randn(16, 64, 64, 64).cuda().half()
graph = captured(torch.no_grad()(lambda: model(x)), warmup=11)
while True:
    graph.replay()
"""


def autocast():
    return torch.autocast("cuda", torch.bfloat16, cache_enabled=False)


def network(*, training=True):
    """Two layers are alike, one has no cuDNN, and cuDNN spreads one over many streams."""
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Conv2d(3, 64, 3, padding=1),
        nn.GELU(),
        nn.Conv2d(64, 64, 3, padding=1),
        nn.Conv2d(64, 64, 3, padding=1),
        nn.Conv2d(64, 64, 5, padding=2, groups=64),
        nn.Conv2d(64, 768, 4, stride=4),
        nn.Flatten(2),
        nn.Conv1d(768, 768, 128, padding=64, groups=16),
    ).cuda()
    x = torch.randn(16, 3, 64, 64, device="cuda")

    def step(call=model):
        model.zero_grad()
        with autocast(), torch.set_grad_enabled(training):
            output = call(x)
        if training:
            output.float().square().mean().backward()
        return output.detach()

    return model, x, step


def timed(step, count=4, **options):
    with convscope.record(timed=True, **options) as recording:
        for _ in range(count):
            step()
    return recording


def kernels_of(recording):
    """Memory is set and copied under other names in a graph."""
    return {
        (row.layer, row.pass_, row.algorithm): {
            (k.name, k.kind, k.launches) for k in row.kernels if k.name[:3].lower() != "mem"
        }
        for row in recording
    }


def assert_alike(replayed, plain):
    assert kernels_of(replayed) == kernels_of(plain), replayed.notes
    assert replayed.step.convolution_us < replayed.step.busy_us <= replayed.step.wall_us


@pytest.mark.parametrize("training", [True, False])
def test_replays_have_the_rows_and_kernels_of_the_calls_they_captured(training):
    _, _, step = network(training=training)
    step()
    plain, graph = timed(step), captured(step)  # with no block open
    replayed = timed(graph.replay, 9)
    assert_alike(replayed, plain)
    assert replayed.steps == 9 and {(r.calls, r.replayed_calls) for r in replayed} == {(9, 9)}


def test_forced_calls_and_routes_are_replayed_as_such():
    _, _, step = network()
    with convscope.force("native", layers="2"), convscope.force("route:matmul", layers="5"):
        step()
        plain, graph = timed(step), captured(step)
    replayed = timed(graph.replay)
    assert_alike(replayed, plain)
    assert {row.layer for row in replayed if row.chosen == "forced"} == {"2", "5"}


def test_a_capture_is_no_call_once_it_is_replayed_and_changes_no_bit():
    model, _, step = network(training=False)
    expected, outputs = step(), []
    with convscope.record(model, timed=True) as recording:
        graph = captured(lambda: outputs.append(step()), warmup=2)
        assert "no replay" in str(recording)
        for _ in range(5):
            graph.replay()
    assert {(r.calls, r.captured_calls, r.replayed_calls) for r in recording} == {(7, 1, 5)}
    assert recording.steps == 7 and recording.step and all(row.device_us for row in recording)
    assert torch.equal(outputs[-1], expected) and "replay" not in " ".join(recording.remarks())


def test_graphed_callables():
    model, x, step = network()
    with autocast():  # which then reaches the backward too
        step()
        plain = timed(step)
        torch.cuda.make_graphed_callables(model, (x,))
    replayed = timed(step, 5)
    assert_alike(replayed, plain)
    assert replayed.steps == 5 and {row.replayed_calls for row in replayed} == {5}


@pytest.mark.parametrize(("sizes", "is_certain"), [((32, 64), True), ((64, 64), False)])
def test_parallel_branches_are_timed_only_where_their_kernels_differ(sizes, is_certain):
    layers = [nn.Conv2d(32, 32, 5, groups=32).cuda() for _ in range(3)]
    inputs, side = [torch.randn(8, 32, n, n, device="cuda") for n in sizes], torch.cuda.Stream()

    @torch.no_grad()
    def step():
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            layers[0](inputs[0])
        output = layers[1](inputs[1])
        torch.cuda.current_stream().wait_stream(side)
        layers[2](output)

    model = nn.ModuleList(layers)
    with convscope.record():
        graph = captured(step)
    recording = timed(graph.replay, model=model)
    assert [bool(row.device_us) for row in recording] == [is_certain, is_certain, True]
    assert bool(recording.step) == is_certain != ("parallel branches" in " ".join(recording.notes))


def test_reduce_overhead():
    """Inductor has no kernel of its own to compile for this model."""
    model = nn.Sequential(*(nn.Conv2d(16, 16, 3, bias=False) for _ in range(2)))
    model.to("cuda", memory_format=torch.channels_last)
    x = torch.randn(4, 32, 32, 16, device="cuda").permute(0, 3, 1, 2)
    compiled = torch.compile(model, mode="reduce-overhead")

    def step():
        model.zero_grad()
        compiled(x).sum().backward()

    recording = timed(step, 8)
    assert recording.steps == 8 and {(r.calls, r.replayed_calls) for r in recording} == {(8, 7)}
    assert recording.step and all(row.device_us for row in recording), recording.notes
    assert sorted(row.layer for row in recording) == [*"00111"]


def test_explain_times_the_replays_after_a_long_warm_up(tmp_path):
    (tmp_path / "job.py").write_text(SCRIPT)
    done = python("-m", "convscope", "explain", "--json", "-o", "run.json", "job.py", cwd=tmp_path)
    answer, [row] = json.loads(done.stdout), convscope.load(tmp_path / "run.json")
    assert done.returncode == 0 and answer["step"] and answer["layers"][0]["time_us"], done.stderr
    assert row.replayed_calls == row.calls - 11 > 0
