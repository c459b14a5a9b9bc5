"""Traces that the installed torch writes, held to what the model is known to do."""

import itertools

import pytest
import torch
from torch import nn
from torch.profiler import profile
from torch.utils.checkpoint import checkpoint

from convscope.results.recording import Recording
from convscope.traces.arguments import suggests_channels_last
from convscope.values.problem import PASSES, Problem


@pytest.fixture
def traced(tmp_path):
    def run(step, steps=3, **options):
        with profile(record_shapes=True, **options) as profiler:
            for _ in range(steps):
                step()
        profiler.export_chrome_trace(str(tmp_path / "trace.json.gz"))
        return Recording.load(tmp_path / "trace.json.gz")

    return run


@pytest.mark.parametrize(
    ("layer", "problem"),
    [
        (nn.Conv1d(4, 6, 3, 2, dilation=2), Problem((2, 4, 9), (6, 4, 3), 2, dilation=2)),
        (
            nn.Conv2d(4, 4, 3, padding="same", groups=2),
            Problem((2, 4, 5, 6), (4, 2, 3, 3), 1, 1, 1, 2),
        ),
        (nn.Conv3d(2, 3, 2, (1, 2, 1)), Problem((1, 2, 4, 4, 4), (3, 2, 2, 2, 2), (1, 2, 1))),
        (
            nn.ConvTranspose2d(4, 2, 3, 2, 1, output_padding=1),
            Problem((2, 4, 5, 5), (4, 2, 3, 3), 2, 1, transposed=True, output_padding=1),
        ),
    ],
    ids=["1d", "grouped", "3d", "transposed"],
)
def test_every_pass_of_a_layer(traced, device, layer, problem):
    layer, x = layer.to(device), torch.randn(problem.input, device=device, requires_grad=True)
    recording = traced(lambda: layer(x).sum().backward())
    assert recording.problems() == {problem.replace(pass_=pass_): 3 for pass_ in PASSES}
    assert recording.steps == 3
    assert {row.device_us is None for row in recording} == {device == "cpu"}
    assert "unknown" not in {row.backend for row in recording}


def test_autocast_layout_and_flags_reach_the_backward_pass(traced):
    layer = nn.Conv2d(4, 4, 3).to(memory_format=torch.channels_last)

    def step():
        with torch.autocast("cpu", torch.bfloat16):
            layer(torch.randn(2, 4, 6, 6)).sum().backward()

    with torch.backends.cudnn.flags(enabled=True, deterministic=True):
        recording = traced(step)
    problem = Problem(
        (2, 4, 6, 6), (4, 4, 3, 3), dtype="bfloat16", layout="channels_last", deterministic=True
    )
    assert recording.problems() == {problem: 3, problem.replace(pass_="backward_filter"): 3}


def test_layers_of_one_shape_keep_their_names_in_backward(traced):
    model = nn.Sequential(nn.Conv2d(2, 2, 1), nn.Sequential(nn.Conv2d(2, 2, 1)))
    recording = traced(lambda: model(torch.randn(1, 2, 3, 3)).sum().backward(), with_stack=True)
    assert [(row.model, row.layer, row.pass_, row.calls) for row in recording] == [
        ("Sequential", "Conv2d_0", "forward", 3),
        ("Sequential", "Sequential_1.Conv2d_1", "forward", 3),
        ("Sequential", "Sequential_1.Conv2d_1", "backward_data", 3),
        ("Sequential", "Sequential_1.Conv2d_1", "backward_filter", 3),
        ("Sequential", "Conv2d_0", "backward_filter", 3),
    ]


def test_steps_under_checkpointing_and_changing_sizes(traced):
    model, sizes = nn.Sequential(nn.Conv1d(1, 2, 3), nn.Conv1d(2, 2, 3)), itertools.count(9)

    def train():
        x = torch.randn(1, 1, 9)
        for layer in model:
            x = checkpoint(layer, x, use_reentrant=False)
        x.sum().backward()

    assert traced(train).steps == 3
    with torch.inference_mode():
        assert traced(lambda: model(torch.randn(1, 1, next(sizes))), steps=4).steps == 4


def test_compiled_code_is_marked_and_compiling_left_out(traced):
    model = torch.compile(nn.Sequential(nn.Conv2d(2, 2, 3), nn.ReLU()), backend="aot_eager")
    recording = traced(lambda: model(torch.randn(1, 2, 5, 5)).sum().backward())
    assert [(row.pass_, row.calls, row.compiled) for row in recording] == [
        ("forward", 3, True),
        ("backward_filter", 3, True),
    ]


def test_layouts_are_read_from_strides_as_torch_does():
    for rank in (4, 5):
        for sizes in itertools.product((1, 2), repeat=rank):
            for order in itertools.permutations(range(rank)):
                tensor = torch.empty_permuted(sizes, order)
                like = torch.ops.aten.is_strides_like_format(
                    tensor, torch.channels_last if rank == 4 else torch.channels_last_3d
                )
                assert suggests_channels_last(sizes, tensor.stride()) == like
