"""Timing real steps on the CPU, with torch's real profiler. The clock and the kernels are faked."""

import functools
import gc
import itertools
import os
import random
import statistics
import threading
import time

import pytest
import torch
from torch import nn

import convscope
import pretended_gpu
from convscope.blocks.recorder import Recorder
from convscope.launch.experiment import Experiment
from convscope.native import driver, extension, neighbours
from convscope.results.step_test import judge
from convscope.steps import trace_window
from convscope.steps.timer import Schedule

pytestmark = pytest.mark.filterwarnings("ignore:.*(CUDA is not available|Profiler clears|fork)")
EIGHT = range(8, 16)


class Job:
    """A step takes `cost(size)` ms, of which the GPU is busy for half, and 200 more at first."""

    def __init__(self, monkeypatch):
        self.now, self.steps, self.changed, self.busy_us = 0.0, 0, False, []
        self.model = nn.Sequential(nn.Conv1d(2, 2, 1), nn.Conv1d(2, 3, 1))
        self.traced_at = None
        put = functools.partial(monkeypatch.setattr, raising=False)
        pretended_gpu.install(put, lambda: self.now, self.busy_us)

    def run(self, sizes, cost, *, warmup=4, training=True, seconds=None, **options):
        """As under `explain`: until timing is over. Rules that are open are the change to test."""
        recorder, over, met = Recorder(), [], set()
        test = bool(extension.module.open_rules())

        def report(turns):
            self.turns, self.changed = turns, turns.change_is_on

        experiment = Experiment(recorder, channels_last=False, seconds=seconds, report=report)
        experiment = experiment.run if test else None
        options |= {"warmup": warmup, "experiment": experiment, "then": lambda: over.append(1)}
        recorder.open(Schedule(**options))
        try:
            for size in sizes:
                with torch.set_grad_enabled(training):
                    output = self.model(torch.ones(1, 2, size))
                if training:
                    output.sum().backward()
                if over:
                    break
                if self.traced_at is None and torch.autograd._profiler_enabled():
                    self.traced_at = self.steps
                ms = cost(size)
                self.busy_us.append(500 * ms)
                self.now += (ms + 200 * ((size, self.changed) not in met)) / 1e3
                met.add((size, self.changed))
                self.steps += 1
        finally:
            recorder.native.close()
            recorder.stop_timing()
        return recorder.recording()


@pytest.fixture
def job(monkeypatch):
    return Job(monkeypatch)


def cost(size):
    return 10.0 * size - 45


def drawn(sizes, seed):
    draws = random.Random(seed)
    return (draws.choice(sizes) for _ in itertools.count())


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("order", ["cycle", "short script", "runs", 0, 1, 2])
def test_start_up_is_told_from_the_steady_step(job, order, training):
    sizes = {
        "cycle": itertools.cycle(EIGHT),
        "short script": [*EIGHT] * 3,
        "runs": itertools.cycle(sorted([*EIGHT] * 2)),
    }.get(order) or drawn(EIGHT, order)
    step = job.run(sizes, cost, training=training).step
    assert step.wall_us == pytest.approx(70_000, rel=0.08)
    assert step.busy_us == pytest.approx(step.wall_us / 2)
    assert (step.startup.steps, step.startup.new_share) == (8, 0)
    assert step.startup.total_us == pytest.approx(8 * 270_000)


@pytest.mark.parametrize(("percent", "limit"), [(0, "host"), (97, "unknown")])
def test_the_host_is_not_blamed_for_other_work_on_the_gpu(
    job, monkeypatch, tmp_path, percent, limit
):
    monkeypatch.delenv(neighbours.IGNORING_VARIABLE)
    monkeypatch.setattr(neighbours, "LONGEST_LOOK_SECONDS", 0)
    monkeypatch.setattr(driver, "busy_percent", lambda device: percent)
    job.run(itertools.repeat(8), cost).save(tmp_path / "run.json")
    explanation = convscope.explain(tmp_path / "run.json")
    assert explanation.limit == limit
    assert ("host" in str(explanation), neighbours.BUSY in str(explanation)) == (
        not percent,
        percent > 0,
    )


@pytest.mark.parametrize("may_wait", [False, True])
def test_one_size_at_an_even_pace_takes_seven_steps_and_has_no_start_up(job, may_wait):
    step = job.run(itertools.repeat(8), cost, may_wait=may_wait).step
    assert (job.steps, step.wall_us, step.startup) == (7, 35_000, None)


@pytest.mark.parametrize(
    ("order", "leave"),
    [
        ("one size", {"last_step": 150}),
        *itertools.product(["cycle", 0, 1, 2], [{"may_wait": True}, {"last_step": 150}]),
    ],
)
def test_a_noisy_host_is_timed_over_many_steps_before_the_profiler_slows_it(job, order, leave):
    sizes = {"one size": itertools.repeat(8), "cycle": itertools.cycle(EIGHT)}.get(order)
    noise = random.Random(0)

    def host_bound(size):
        slowed = job.steps < 12 or job.traced_at is not None
        return 20 * noise.uniform(0.75, 1.25) * (1.4 if slowed else 1)

    step = job.run(sizes or drawn(EIGHT, order), host_bound, **leave).step
    assert step.wall_us == pytest.approx(20_000, rel=0.05)
    assert job.traced_at > 100 and job.steps <= job.traced_at + 16 and job.now < 7


@pytest.mark.parametrize(("ms", "leave"), [(2000, {"last_step": 150}), (20, {"may_wait": True})])
def test_one_size_is_not_waited_for_if_slow_or_if_the_job_might_end(job, ms, leave):
    job.run(itertools.repeat(8), lambda _: ms * (1 + job.steps / 10), **leave)
    assert job.traced_at == 4


@pytest.mark.parametrize(("steps", "may_wait"), [(24, False), (10**6, False), (10**6, True)])
def test_sizes_that_keep_coming_count_in_the_step(job, steps, may_wait):
    step = job.run(range(8, 8 + steps), lambda _: 70, may_wait=may_wait).step
    assert (step.wall_us, step.startup.new_share) == (pytest.approx(270_000), 1)
    assert job.steps < 100 and "keep coming" in str(step)


def test_a_script_that_ends_before_the_trace_still_gets_its_wall_time(job):
    [note] = job.run([8, 9] * 3, lambda _: 70).notes
    assert "a step took 70" in note and "2 steps met a new size" in note


@pytest.mark.parametrize("slow_steps", [20, 55, 60])
def test_a_warm_up_is_never_cut(job, slow_steps):
    step = job.run(
        itertools.repeat(8), lambda _: 250 if job.steps < slow_steps else 10, warmup=60
    ).step
    assert step.wall_us == pytest.approx(10_000) and job.steps >= 63


@pytest.mark.parametrize("may_wait", [False, True])
def test_a_loaders_store_is_used_up(job, may_wait):
    workers = {"num_workers": 1, "prefetch_factor": 8, "multiprocessing_context": "fork"}
    batches = iter(torch.utils.data.DataLoader([8] * 1000, None, **workers))
    recording = job.run(
        batches, lambda _: 80 if job.steps > 14 and job.steps % 2 else 10, may_wait=may_wait
    )
    assert recording.step.wall_us == pytest.approx(45_000, rel=0.1)
    assert may_wait or "batches in store" in recording.notes[0]


@pytest.mark.parametrize("count", [1, 8, 12])
def test_a_change_is_tested_size_by_size(job, count):
    sizes = range(8, 8 + count)
    with convscope.force("route:matmul", check=False):
        recording = job.run(
            itertools.cycle(sizes), lambda size: cost(size) / (1.1 if job.changed else 1)
        )
    assert job.turns.took_effect
    test = judge("it", job.turns.pairs)
    assert (test.verdict, test.speedup) == ("faster", pytest.approx(1.1))
    expected = 1e3 * statistics.fmean(map(cost, sizes))
    assert recording.step.wall_us == pytest.approx(expected, rel=0.05)


@pytest.mark.filterwarnings("ignore:convscope")
@pytest.mark.parametrize("options", [{"passes": "backward"}, {"fallback": True}])
def test_a_rule_that_never_runs_is_not_tested(job, options):
    with convscope.force("route:crop", **options):
        job.run(itertools.repeat(8), cost, training=False)
    assert (job.turns.took_effect, job.turns.pairs) == (False, ())


@pytest.mark.parametrize("seconds", [None, 20])
def test_a_noisy_test_goes_on_for_as_long_as_it_is_given(job, seconds):
    noise = random.Random(0)
    with convscope.force("native"):
        job.run(itertools.repeat(8), lambda _: noise.uniform(30, 60), seconds=seconds)
    assert 0 < job.now - (seconds or 6) < 3 and not job.turns.wants_more


def by_operators(conv, x):
    for _ in range(10**6):
        if not torch.autograd._profiler_enabled():
            return
        x.add_(1)


def by_other_layers(conv, x):
    for _ in range(10**4):
        if not torch.autograd._profiler_enabled():
            return
        torch.conv1d(x, torch.ones(1, 2, 2))


def by_waiting(conv, x):
    for _ in range(1000):
        if not torch.autograd._profiler_enabled():
            return
        time.sleep(0.01)


def by_blocking(conv, x):
    """Runs no operator until the watchdog has given up on an answer."""
    [window] = [
        o for o in gc.get_objects() if type(o) is trace_window.TraceWindow and not o._closed
    ]
    while not (window.lost_kernels or window._closed):
        time.sleep(0.01)
    x.add_(1)


@pytest.mark.parametrize(
    ("go_on", "on_main"),
    [
        (by_operators, True),
        (by_operators, False),
        (by_other_layers, True),
        (by_waiting, True),
        (by_blocking, False),
    ],
)
def test_a_job_that_stops_stepping_loses_the_profiler(job, monkeypatch, go_on, on_main):
    monkeypatch.setattr(trace_window, "MOST_QUIET_OPERATORS", 500)
    monkeypatch.setattr(trace_window, "MOST_IN_A_STEP", 5000)
    if go_on in (by_waiting, by_blocking):
        monkeypatch.setattr(trace_window, "MOST_QUIET_SECONDS", 0.1)
    job.busy_us.append(1.0)
    found, x = [], torch.ones(1, 2, 8)

    def work():
        with torch.no_grad(), convscope.record(timed=True) as recording:
            job.model(x)
            go_on(job.model, x)
            found.append(torch.autograd._profiler_enabled())
        with torch.profiler.profile() as theirs:
            x.add_(1)
        found.extend([recording, [event.name for event in theirs.events()].count("aten::add_")])

    if on_main:
        work()
    else:
        (thread := threading.Thread(target=work)).start()
        thread.join()
    still_on, recording, seen_by_theirs = found
    assert not still_on and seen_by_theirs == 1
    assert recording.step is None and "ended in mid-step" in recording.notes[0]


def test_a_trace_that_a_long_first_step_cut_short_is_made_again(job, monkeypatch):
    monkeypatch.setattr(trace_window, "MOST_QUIET_SECONDS", 0.3)

    def compiles_at_first(size):
        if not job.steps:
            job.busy_us.append(1.0)
            by_waiting(None, None)
        return 10

    assert job.run(itertools.repeat(8), compiles_at_first, warmup=0).step.busy_us == 5000


def test_a_child_forked_during_the_trace_records_nothing(job):
    x = torch.ones(1, 2, 8)
    with convscope.record(timed=True):
        job.model(x)
        if not (child := os.fork()):
            before = extension.module.operators_begun()
            x.add_(1)
            os._exit(extension.module.operators_begun() - before)
    assert os.waitpid(child, 0)[1] == 0


def capturing(job, monkeypatch, steps, *, at):
    """Each capture takes a second, and halves the steps' time."""
    job.ms = 64.0
    monkeypatch.setattr(torch.cuda.CUDAGraph, "capture_begin", lambda: None)
    for step in range(steps):
        if step in at:
            torch.cuda.CUDAGraph.capture_begin()  # to which a trace gives way
            pretended_gpu.capture(monkeypatch.setattr)
            job.now, job.ms = job.now + 1, job.ms / 2
        yield 8


@pytest.mark.parametrize("at", [[2], [6], [3, 9]])
def test_timing_starts_over_at_a_capture(job, monkeypatch, at):
    step = job.run(capturing(job, monkeypatch, 99, at=at), lambda _: job.ms).step
    assert step.wall_us == pytest.approx(1e3 * job.ms) == 2 * step.busy_us
    assert job.steps == at[-1] + 7 and not torch.autograd._profiler_enabled()


@pytest.mark.parametrize(("at", "steps"), [([11], 18), ([], 48)])
def test_steps_on_a_side_stream_may_be_a_captures_warm_up(job, monkeypatch, at, steps):
    monkeypatch.setattr("convscope.steps.clock.Timestamp.is_on_side_stream", True)
    step = job.run(capturing(job, monkeypatch, 99, at=at), lambda _: job.ms).step
    assert job.steps == steps and step.wall_us == pytest.approx(1e3 * job.ms)


def test_a_job_that_ends_soon_after_a_capture_keeps_the_earlier_times(job, monkeypatch):
    recording = job.run(capturing(job, monkeypatch, 9, at=[7]), lambda _: job.ms)
    assert recording.step.wall_us == pytest.approx(64_000) and "before the" in recording.notes[0]


def test_a_job_that_keeps_capturing_is_given_up(job, monkeypatch):
    recording = job.run(capturing(job, monkeypatch, 999, at=range(1, 999, 2)), lambda _: 1)
    assert job.steps < 200 and "every few steps" in recording.notes[0]
