"""What `explain` says of the layers that it does not list, and of the rest of the step."""

import gzip
import json
import random
import re
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

import convscope
from convscope import Convolution, Environment, Problem, Recording, Step
from convscope.rows.other_work import time_by_work, work_of
from convscope.traces.live import ProfilerEvent, traced_steps

SAMPLES = Path(__file__).parents[1] / "samples"
RESNET = SAMPLES / "traces" / "resnet18-training.json.gz"
OPERATORS = {
    "normalisation": "native_batch_norm native_batch_norm_backward",
    "resampling": "max_pool2d_with_indices max_pool2d_with_indices_backward",
    "elementwise": "add_ threshold_backward clamp_min_ fill_ div",
    "copy": "copy_",
    "reduction": "mean sum",
    "matmul": "mm addmm",
}


def test_kernels_names_tell_the_same_as_the_operators_that_launched_them():
    events = json.loads(gzip.decompress(RESNET.read_bytes()))["traceEvents"]
    kind = {f"aten::{name}": work for work, names in OPERATORS.items() for name in names.split()}
    launcher = {e["args"]["External id"]: e["name"] for e in events if e.get("cat") == "cpu_op"}
    totals = Counter()
    for event in (e for e in events if e.get("cat") in ("kernel", "gpu_memcpy")):
        if "conv" not in (operator := launcher[event["args"]["External id"]]):
            assert work_of(event["name"]) == kind[operator], event["name"]
            totals[kind[operator]] += event["dur"]
    step = convscope.load(RESNET).step
    assert step.others == pytest.approx({k: us / 2 for k, us in totals.items()}, rel=0.05, abs=5)
    assert sum(step.others.values()) == pytest.approx(step.busy_us - step.convolution_us)


def test_a_live_trace_is_split_likewise():
    saved = json.loads(gzip.decompress((SAMPLES / "profiler-events.json.gz").read_bytes()))
    tuned, _, steady = traced_steps([ProfilerEvent(*fields) for fields in saved], 0)
    assert sum(steady.others.values()) == pytest.approx(steady.busy_us - steady.convolution_us)
    assert "elementwise" in steady.others and not {"other", "convolution"} & steady.others.keys()
    assert next(iter(tuned.others)) == "convolution"  # the autotuner's trials


@pytest.mark.parametrize(
    ("name", "work"),
    [
        ("sm90_xmma_gemm_bf16bf16_bf16f32_f32_tn_n_tilesize128x128x64", "matmul"),
        ("sm90_xmma_fprop_implicit_gemm_bf16bf16_bf16f32_f32_nhwckrsc_nhwc", "convolution"),
        ("cudnn_generated_fort_native_sdpa_sm90_flash_fprop_wgmma_f16", "attention"),
        ("void elemWiseRNNcell<float, float, float, 2, 1>(int, int)", "recurrent"),
        ("void at::native::RowwiseMomentsCUDAKernel<float>(long, float)", "normalisation"),
        ("triton_poi_fused_addmm_convolution_gelu_3", "elementwise"),
        ("triton_red_fused_convolution_native_group_norm_1", "normalisation"),
        ("void at::native::glu_backward_kernel<float, OffsetCalculator<3>>(int)", "elementwise"),
        ("triton_tem_fused_addmm_0", "matmul"),
        ("ncclDevKernel_AllReduce_Sum_f32_RING_LL(ncclDevKernelArgsStorage)", "communication"),
        ("Memcpy HtoD (Pageable -> Device)", "copy"),
        ("my_own_kernel(float*)", "other"),
    ],
)
def test_names_that_borrow_each_others_words(name, work):
    assert work_of(name) == work


@pytest.mark.parametrize("seed", range(20))
def test_overlapping_kernels_count_as_they_would_tick_by_tick(seed):
    draw = random.Random(seed)
    kinds = {"conv": None, "gemm": "matmul", "Memcpy": "copy", "nccl": "communication"}
    names = draw.choices([*kinds], k=seed)
    starts = np.array([draw.randrange(60) for _ in names], float)
    ends = starts + [draw.randrange(15) for _ in names]
    expected = Counter()
    for tick in range(75):
        running = [n for n, a, b in zip(names, starts, ends, strict=True) if a <= tick < b]
        if "conv" not in running:
            running = [name for name in running if name != "nccl"] or running
            for name in running:
                expected[kinds[name]] += 1 / len(running)
    found = time_by_work(names, starts, ends, np.array([n == "conv" for n in names], bool))
    assert found == pytest.approx(dict(expected), abs=1e-3)


def many_layers(others):
    """Each of 40 widths has a 3-tap layer of 60 us, a 1x1 of 30 and a transposed one of 10."""
    rows = []
    for width in range(8, 48):
        for name, time_us, problem in (
            ("taps", 60.0, Problem((1, width, 99), (width, width, 3))),
            ("mix", 30.0, Problem((1, width, 9, 9), (width, width, 1, 1))),
            ("up", 10.0, Problem((1, width, 9), (width, 4, 8), stride=4, transposed=True)),
        ):
            rows.append(
                Convolution(f"{name}.{width}", problem, "cudnn", None, 1, device_us=time_us)
            )
    step = Step(20_000.0, 18_000.0, 4000.0, others=others)
    return Recording(Environment("NVIDIA H200"), steps=1, convolutions=rows, step=step)


def test_the_rest_is_folded_by_kind_of_layer():
    text = convscope.explain(many_layers({})).to_text(top=5)
    assert re.findall(r"(\S+ [mu]s) +(\d+)%.* in (\d+) other layers: (.*)", text) == [
        ("2.10 ms", "10", "35", "Conv1d k3"),
        ("1.20 ms", "6", "40", "Conv2d k1"),
        ("400.0 us", "2", "40", "ConvTranspose1d k8 s4"),
    ]


@pytest.mark.parametrize(
    ("others", "said"),
    [
        (
            {"copy": 4000.0, "matmul": 8000.0, "fft": 20.0, "other": 980.0, "tomorrow's": 1000.0},
            "matrix products 40%, copies 20%, tomorrow's 5%, other kernels 5%, GPU idle 10%.",
        ),
        ({}, "other kernels 70%, GPU idle 10%."),
    ],
)
def test_one_line_has_the_rest_of_the_step(cli, others, said):
    many_layers(others).save("run.json")
    status, text, _ = cli("explain", "run.json")
    assert status == 0 and len(text.splitlines()) <= 40
    assert f"The other 80% of the step: {said}" in " ".join(text.split())
    assert json.loads(cli("explain", "--json", "run.json")[1])["step"]["others"] == others


@pytest.mark.parametrize(
    ("words", "groups"),
    [("--top 1 run.json", 1), ("run.json --top=30", 30), ("run.json --top all", 120)],
)
def test_top_lists_that_many_groups(cli, words, groups):
    many_layers({}).save("run.json")
    status, text, _ = cli("explain", *words.split())
    assert (status, text.count(" fwd: "), "other layers" in text) == (0, groups, groups < 120)
