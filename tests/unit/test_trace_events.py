"""The profiler's raw events for three training steps on an H100, the first of them autotuned.

The model is a 3x3, a GELU, a depthwise 5x5 and a 3x3. Expected times are sums of the durations of
the kernels, picked out by name and order.
"""

import gzip
import json
from pathlib import Path

import pytest

from convscope.rows.device_time import row_times
from convscope.rows.kernels import time_by_kind
from convscope.traces.live import GPU, HOST, LABEL, ProfilerEvent, traced_steps

SAMPLE = Path(__file__).parents[1] / "samples" / "profiler-events.json.gz"
FIRST_FORWARD, LAST_DATA, LAST_FILTER, DEPTHWISE_DATA, DEPTHWISE_FILTER = 0, 3, 4, 5, 6


@pytest.fixture(scope="module")
def events():
    return [ProfilerEvent(*fields) for fields in json.loads(gzip.decompress(SAMPLE.read_bytes()))]


def test_kernels_go_to_their_row_and_kind(events):
    steps = traced_steps(events, 0)
    times = row_times(steps[2].calls)
    assert [len(step.calls) for step in steps] == [6, 6, 6]
    last_mark = max(event.start_ns for event in events if event.name == "convscope::step")
    launched = {e.id for e in events if e.name.startswith("cu") and e.start_ns > last_mark}
    durations = [e.end_ns - e.start_ns for e in events if e.where == GPU and e.id in launched]
    assert len(durations) == 46 and steps[2].busy_us == pytest.approx(sum(durations) / 1e3)
    assert steps[2].convolution_us == pytest.approx(sum(t.device_us for t in times.values()))
    for row, kinds in {
        FIRST_FORWARD: {"layout": 7.295, "convolution": 10.72, "bias": 4.672},
        LAST_DATA: {"layout": 12.289, "convolution": 10.432},
        LAST_FILTER: {"layout": 11.552, "other": 1.505, "convolution": 17.92, "bias": 7.681},
        DEPTHWISE_DATA: {"convolution": 21.632},
        DEPTHWISE_FILTER: {"convolution": 40.864, "bias": 9.855},
    }.items():
        assert time_by_kind(times[row].kernels) == pytest.approx(kinds, abs=0.002)


def test_the_autotuners_trials_count_only_as_busy_time(events):
    tuned, _, steady = traced_steps(events, 0)
    assert tuned.busy_us > 5 * steady.busy_us
    assert [[k.name for k in call.launches] for call in tuned.calls] == [
        [k.name for k in call.launches] for call in steady.calls
    ]


def test_a_copy_that_another_thread_makes_during_a_call_is_not_the_calls(events):
    now = max(event.start_ns for event in events if event.name == "convscope::call") + 1
    host = ProfilerEvent("cudaMemcpyAsync", HOST, now, now + 1, 10**9, 0, thread=1, resource=12345)
    copy = host._replace(name="Memcpy HtoD", where=GPU, resource=0)
    before, after = traced_steps(events, 0)[2], traced_steps([*events, host, copy], 0)[2]
    assert after.busy_us == pytest.approx(before.busy_us + 0.001) and after.calls == before.calls


@pytest.mark.parametrize(
    ("algorithm", "kind"), [("eng1", "bias"), ("route:split_batch_2/eng1", "convolution")]
)
def test_a_sum_within_a_forced_run_is_the_bias_unless_a_route_makes_it(algorithm, kind):
    nested = [
        ("convscope::step", HOST, 0),
        ("convscope::call", HOST, 0),
        ("convscope::row 0 backward_filter", HOST, 0),
        (f"backward_filter {algorithm}", LABEL, 0),
        ("aten::add_", HOST, 1),
        ("cudaLaunchKernel", HOST, 2),
        ("elementwise_kernel", GPU, 2),
    ]
    events = [
        ProfilerEvent(name, where, depth, 99 - depth, id_, 1, 1, 0)
        for depth, (name, where, id_) in enumerate(nested)
    ]
    [step] = traced_steps(events, 0)
    assert set(time_by_kind(row_times(step.calls)[0].kernels)) == {kind}
