"""Advice and sweep marks, on made-up timings."""

import pytest

from convscope import AlgorithmId, InputError, Problem, Recording, Step
from convscope.results.advice import Advice
from convscope.results.analysis import remedies
from convscope.results.analysis.commands import Commands
from convscope.results.analysis.explainer import explanation_of
from convscope.results.analysis.measurements import Measured, Measurements
from convscope.results.problem_files import Job
from convscope.results.sweep import Point
from convscope.rows.kernel_names import short_name
from convscope.rows.kernels import kernel_kind
from convscope.rows.row import Convolution
from convscope.tasks.sweep import _variation, mark_changes, vary
from convscope.values.environment import Environment

PROBLEM = Problem((8, 3, 32, 32), (64, 3, 4, 4), stride=4)
STEPS = 10


def measured(calls=STEPS, row=None, **times):
    rows = [
        Convolution(
            "stem", PROBLEM, "cudnn", "eng1", calls, **{"chosen": "heuristic"} | (row or {})
        )
    ]
    defaults = {
        "current": 100,
        "heuristic": 100,
        "benchmark": 100,
        "tuning_us": 50_000,
        "best_engine": 100,
    }
    return Measured(Job(PROBLEM, calls, rows), **defaults | times)


def findings(*results):
    sample = Measurements([m.job for m in results], list(results), STEPS)
    return {f.topic: f for f in remedies.findings_of(sample, Commands())}


def test_fixed_shapes_break_even():
    verdict = findings(measured(benchmark=80))["benchmark"]
    assert verdict.change.endswith("= True")
    assert (verdict.saving_us, verdict.figures["break_even_steps"]) == (20, 2500)


def test_new_shapes_at_every_step_never_do():
    rows = [
        {"first_step": step, "chosen": "cached", "benchmark_calls": 1}
        for step in range(1, STEPS + 1)
    ]
    verdict = findings(*(measured(1, row, benchmark=80) for row in rows))["benchmark"]
    assert verdict.change.endswith("= False") and verdict.figures["new_problems_per_step"] == 1
    assert verdict.saving_us == pytest.approx(50_000 - 20)


def test_a_last_short_batch_is_paid_for_once():
    some = [measured(row={"first_step": step}, benchmark=80) for step in (1, STEPS)]
    assert findings(*some)["benchmark"].figures["new_problems_per_step"] == 0


def test_a_flag_that_is_on_is_not_advised_and_one_set_too_late_is_noticed():
    assert (
        findings(measured(row={"chosen": "cached", "benchmark_calls": STEPS}, benchmark=80))[
            "benchmark"
        ].change
        is None
    )
    assert "changed nothing" in findings(measured(row={"benchmark_calls": 4}))["stale_flag"].summary


def test_changes_are_ranked_and_engines_kept_apart_from_routes():
    result = measured(
        best_engine=90,
        best_route=30,
        route=AlgorithmId("route:matmul"),
        copies={"output": 5},
        variants={"channels_last": 85, "half_precision": 120},
    )
    found = findings(result)
    assert [(topic, f.saving_us) for topic, f in found.items() if f.change] == [
        ("linear", 70),
        ("routes", 60),
        ("engines", 10),
    ]
    layout = found["channels_last"]
    assert (layout.saving_us, layout.change) == (20, None) and "--channels-last" in layout.test
    assert (
        "nn.Linear(48, 64)" in found["linear"].change
        and "would cost" in found["half_precision"].summary
    )


def test_one_entry_of_the_table_is_both_bounded_and_measured(monkeypatch):
    wider = PROBLEM.replace(input=(8, 8, 32, 32), weight=(64, 8, 4, 4))
    remedy = remedies.Remedy(
        topic="widen",
        words="Pad the channels",
        applies=lambda problem: problem.input[1] % 8 > 0,
        test=("--widen",),
        row_bound=lambda cost: cost.time_us / 2,
        variant=lambda problem: wider,
    )
    monkeypatch.setattr(remedies, "REMEDIES", [remedy])
    assert (remedies.variants_of(PROBLEM), remedies.variants_of(wider)) == ({"widen": wider}, {})
    finding = findings(measured(variants={"widen": 70}))["widen"]
    rows = [Convolution("a", p, "cudnn", "eng1", 1, device_us=100) for p in (PROBLEM, wider)]
    recording = Recording(steps=1, convolutions=rows, step=Step(200, 200, 200))
    [bound] = explanation_of(recording, Commands()).suggestions
    assert (bound.saving_us, finding.saving_us) == (50, 30)
    assert (bound.summary[:-1], bound.commands) == (finding.summary[:-1], (finding.test,))


def test_determinism_is_priced_when_off_and_may_be_given_up_when_on():
    off = findings(measured(variants={"deterministic": 130}))["determinism"]
    assert (off.saving_us, off.change) == (-30, None) and "cost" in off.summary
    on = measured(variants={"determinism": 60})
    on.job.problem = PROBLEM.replace(deterministic=True)
    assert findings(on)["determinism"].saving_us == 40 and findings(on)["determinism"].change


def test_nothing_to_gain_is_said():
    assert "nothing to gain" in str(Advice(Environment(), 100, list(findings(measured()).values())))


def test_a_sample_stands_for_the_rest():
    one = measured()
    assert Measurements([one.job] * 4, [one], STEPS).step_us == 400


def test_sweep_marks_switches_and_time_out_of_step_with_work():
    runs = [(8, "eng1", 10), (16, "eng1", 20), (32, "eng2", 21), (33, "eng2", 40), (64, "eng2", 25)]
    points = [
        Point({"batch": str(n)}, vary(PROBLEM, {"batch": str(n)}), pick, time)
        for n, pick, time in runs
    ]
    mark_changes(points)
    assert [point.marks() for point in points] == ["", "", "switch", "JUMP", "JUMP"]


def test_sweep_fields():
    assert _variation("Out-Channels", "4, 8:16:4") == ("out_channels", ["4", "8", "12", "16"])
    depthwise = Problem((1, 8, 9, 9), (8, 1, 3, 3), groups=8)
    assert vary(depthwise, {"channels": "4", "kernel": "1x5", "dtype": "bf16"}) == Problem(
        (1, 4, 9, 9), (4, 1, 1, 5), groups=4, dtype="bf16"
    )
    for bad in ("colour=1", "batch=", "batch=1:9:0"):
        with pytest.raises(InputError):
            _variation(*bad.partition("=")[::2])


@pytest.mark.parametrize(
    ("name", "short", "kind"),
    [
        (
            "void cudnn::engines_precompiled::nchwToNhwcKernel<__half, float>(int)",
            "nchwToNhwcKernel",
            "layout",
        ),
        (
            "void cutlass::Kernel2<cutlass_80_tensorop_s1688gemm>(Params)",
            "cutlass_80_tensorop_s1688gemm",
            "convolution",
        ),
        (
            "sm80_xmma_fprop_nhwckrsc_nchw_execute_kernel",
            "sm80_xmma_fprop_nhwckrsc_nchw_execute_kernel",
            "convolution",
        ),
        ("Memset (Device)", "Memset", "helper"),
        (
            "void cutlass::Kernel<cutlass::reduction::ReduceSplitK<4>>(int)",
            "ReduceSplitK",
            "helper",
        ),
        (
            "_ZN17cutlass__5x_cudnn6KernelINS_4conv6kernel23ImplicitGemmConvolutionINS1_",
            "ImplicitGemmConvolution",
            "convolution",
        ),
    ],
)
def test_kernel_names(name, short, kind):
    assert (short_name(name), kernel_kind(name)) == (short, kind)
