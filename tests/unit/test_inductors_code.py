"""Inductor's texts for an H200, from torch 2.11 with autocast, CUDA graphs and 1x1s as products.

The model is a 3x3, a 1x1, a dilated 3x3, a 1x1 and a Linear. Comments and kernels were cut out.
"""

from pathlib import Path

from convscope.compiled.graph_text import AtenGraph, GeneratedCode, Launch
from convscope.traces.live import GPU, HOST, ProfilerEvent, traced_steps

SAMPLES = Path(__file__).parents[1] / "samples" / "inductor"
GRAPH, CODE = ((SAMPLES / name).read_text() for name in ("graph.txt", "code.txt"))


def read(code):
    """Each named line's dilation with its node, and the replaced nodes with their launches."""
    found, lines = GeneratedCode(code, AtenGraph(GRAPH)), code.split("\n")
    named = {
        lines[number - 1].partition("dilation=(")[2][0]: call.name
        for number, call in found.at_line.items()
    }
    return named, [(call and call.name, launch) for call, launch in found.replaced]


def test_lines_and_products_are_matched_by_their_weights():
    assert read(CODE) == (
        {"1": "convolution", "2": "convolution_2"},
        [
            ("convolution_1", Launch("aten::addmm", 0, 3)),
            ("convolution_3", Launch("aten::addmm", 1, 3)),
        ],
    )


def test_what_could_be_either_of_two_layers_is_neither():
    hidden = CODE.replace("run(primals_6, buf10,", "run(primals_6, primals_4, buf10,")
    assert read(hidden) == ({"1": "convolution"}, [(None, None), (None, None)])


def test_lines_that_contradict_the_graph_name_nothing():
    swapped = CODE.replace("run(primals_6, buf10,", "run(primals_1, buf10,")
    assert read(swapped.replace("run(primals_1, buf0,", "run(primals_6, buf0,")) == ({}, [])


def test_a_runs_products_and_templates_get_their_own_kernels():
    def operator(name, start, end, id_):
        return ProfilerEvent(name, HOST, 1000 * start, 1000 * end, id_, 0, 1, 77)

    def launch(name, at, time_us, operator_id):
        start, id_ = 1000 * at, 100 + at
        yield ProfilerEvent("cudaLaunchKernel", HOST, start, start + 100, id_, operator_id, 1, 77)
        start += 500_000
        yield ProfilerEvent(name, GPU, start, start + 1000 * time_us, id_, operator_id, 0, 0)

    events = [
        operator("convscope::step", 0, 1, 1),
        operator("convscope::compiled 0", 10, 100, 2),
        operator("aten::mm", 20, 30, 3),
        *launch("gemm", 21, 2, 3),
        *launch("split_k_sum", 25, 1, 3),
        operator("aten::convolution", 40, 60, 4),
        operator("aten::mm", 45, 55, 5),  # a route's
        *launch("gemm", 50, 9, 5),
        operator("triton_tem_fused_0", 69, 72, 6),
        *launch("triton_tem_fused_0", 70, 5, 6),
        operator("aten::mm", 110, 120, 7),  # after the graph
        *launch("gemm", 111, 7, 7),
    ]
    (run,) = traced_steps(events, 0)[0].compiled_runs
    assert run == ("convscope::compiled 0", {"aten::mm": [3], "triton_tem_fused_0": [5]})
