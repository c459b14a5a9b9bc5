"""How a tune spends its budget, on a made-up clock and made-up timings."""

import contextlib
import math
import random
from types import SimpleNamespace

import pytest

from convscope import Environment, Picks, Problem, Status
from convscope.bench.protocol import Failed, OutOfTime
from convscope.native import driver, neighbours
from convscope.picks.file import is_finished, merge
from convscope.results.problem_files import Job
from convscope.search import tuner
from convscope.search.efforts import MAX, NORMAL, Options
from convscope.tuning import attempt, scheduler
from convscope.tuning import output as tune_output
from convscope.tuning.account import Fate, account_of
from convscope.tuning.plan import tasks_of
from convscope.values.floor import ceilings_of, floor
from fake_bench import FakeBench

GPU = Environment("NVIDIA H200", 91900)
DENSE = Problem((64, 256, 56, 56), (256, 256, 3, 3), padding=1, dtype="float16")
DEPTHWISE = Problem((64, 96, 56, 56), (96, 1, 7, 7), padding=3, groups=96, dtype="float16")
RESTART_SECONDS = 5


def layer(channels, height=8):
    return Problem((1, channels, height, 8), (4, channels, 1, 1))


def engines(*times, seconds=0.5):
    """Each takes `seconds` to time at first, as if it were compiled."""
    specs = (time if isinstance(time, dict) else {"time": time} for time in times)
    return {f"eng{i}": {"seconds": seconds} | spec for i, spec in enumerate(specs, 1)}


@pytest.fixture
def tune(monkeypatch):
    def sleep(seconds):
        clock.now += seconds

    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now, sleep=sleep)
    for module in (tuner, attempt, scheduler, tune_output, neighbours):
        monkeypatch.setattr(module, "time", clock)

    def run(
        algorithms, budget, known=None, calls=None, effort=NORMAL, wait=0, busy=None, output=None
    ):
        """Each turn comes after `wait`. `busy` gives NVML's percentage at a time."""
        timed = []

        @contextlib.contextmanager
        def turn_on(device):
            yield sleep(wait)

        monkeypatch.setattr(attempt, "turn_on", turn_on)
        monkeypatch.setattr(tune_output, "watch_on", neighbours.Watch)
        monkeypatch.setenv(neighbours.IGNORING_VARIABLE, "0" if busy else "1")
        monkeypatch.setattr(driver, "busy_percent", lambda device: busy(clock.now))

        class ClockedBench(FakeBench):
            def __init__(self, worker, job):
                super().__init__({k: dict(v) for k, v in algorithms[job.problem].items()})
                self.problem = job.problem

            def _spec(self, operation, name):
                spec = super()._spec(operation, name)
                seconds = spec.pop("seconds", 0.001) if operation == "time" else 0.001
                if clock.now + min(seconds, self.patience) >= self.deadline:
                    clock.now = self.deadline
                    raise OutOfTime
                if seconds > self.patience:
                    clock.now += self.patience + RESTART_SECONDS
                    raise Failed(Status.HUNG, "made up")
                clock.now += seconds
                if operation == "time":
                    timed.append((self.problem, name))
                return spec

        monkeypatch.setattr(attempt, "RemoteBench", ClockedBench)
        clock.now = 0.0
        worker = SimpleNamespace(
            environment=GPU, prepare=lambda _: None, uuid="fake", is_ready=lambda: False
        )
        device = attempt.SharedDevice(worker, budget)
        store = tune_output.Output(device, Options(effort), known or Picks(), output)
        store.tune(
            tasks_of([Job(p, (calls or {}).get(p, 1)) for p in algorithms], store.options_for)
        )
        picks = Picks()
        merge(picks, *store.known.environments, store.section())
        return SimpleNamespace(
            picks=picks,
            of={pick.problem: pick for pick in picks},
            chosen={pick.problem: pick.algorithm for pick in picks},
            notes=" ".join(store.notes),
            account=account_of(store.fates.values()),
            fates=store.fates,
            timed=timed,
            seconds=clock.now,
        )

    return run


def test_time_goes_to_the_call_that_is_far_from_its_floor_and_not_to_the_longest(tune):
    dense_us, depthwise_us = (floor(p, ceilings_of(GPU, p)).time_us for p in (DENSE, DEPTHWISE))
    slow = 10 * depthwise_us
    assert slow < dense_us
    algorithms = {
        DENSE: engines(*[1.05 * dense_us] * 9, seconds=0.4),
        DEPTHWISE: engines(*[slow] * 5, slow / 5, seconds=0.4),
    }
    result = tune(algorithms, budget=5)
    assert result.chosen[DEPTHWISE] == "eng6" and is_finished(result.of[DEPTHWISE])
    assert not is_finished(result.of[DENSE])
    assert next(problem for problem, name in result.timed if name == "eng2") == DEPTHWISE


def test_a_layer_that_runs_often_counts_that_often(tune):
    algorithms = {layer(1): engines(300, 100), layer(2): engines(100, 50)}
    for calls, first in ((2, layer(1)), (4, layer(2))):
        timed = tune(algorithms, budget=60, calls={layer(2): calls}).timed
        assert next(problem for problem, name in timed if name == "eng2") == first


def test_what_quick_searches_leave_goes_back_to_one_that_was_cut_short(tune):
    algorithms = {layer(i): engines(90, 80, seconds=0.01) for i in range(2, 12)}
    algorithms[layer(1)] = engines(*[100] * 11, 10, seconds=1)
    result = tune(algorithms, budget=20)
    assert result.chosen[layer(1)] == "eng12"
    assert all(map(is_finished, result.picks)) and not result.notes


def test_a_familys_search_goes_on_too(tune):
    sizes = [layer(1, height) for height in range(8, 20)]
    algorithms = dict.fromkeys(sizes, engines(*[100] * 9, 10, seconds=1))
    algorithms |= {layer(i): engines(9000, 8000, seconds=0.01) for i in range(2, 4)}
    algorithms |= {layer(i): engines(9, 8, seconds=0.01) for i in range(4, 24)}
    result = tune(algorithms, budget=40)
    assert [result.chosen[size] for size in (sizes[0], sizes[-1])] == ["eng10", "eng10"]
    assert sum(len(pick.sizes or ()) for pick in result.picks) == 10 and not result.notes
    assert result.account == "Of 34 problems: 24 tuned, 10 covered by a tuned size."


@pytest.mark.parametrize(
    ("rival", "kept", "time_us"),
    [
        (40, "eng2", 40),
        (98, "eng1", 100),  # one sample cannot show so slim a lead
        ({"time": 40, "fate": "wrong"}, "eng1", 100),
        ({"time": 40, "fate": "loses"}, "eng1", 100),
    ],
)
def test_a_candidate_that_outlasts_the_budget_leaves_the_best_so_far(tune, rival, kept, time_us):
    result = tune({layer(1): engines(100, rival, {"time": 1, "seconds": 99})}, budget=3)
    [pick] = result.picks
    assert (pick.algorithm, pick.time_us, pick.heuristic_us) == (kept, time_us, 100)
    assert not is_finished(pick) and "Of 1 problem: 1 cut short. Tune into" in result.account


def test_an_unlisted_engine_that_leads_is_kept_too(tune):
    unlisted = {"eng1": {"time": 40}, "eng1_k2=0": {"time": 1, "seconds": 99}}
    offered = {"eng2": {"time": 100}} | {k: v | {"listed": False} for k, v in unlisted.items()}
    assert tune({layer(1): offered}, budget=3, effort=MAX).chosen == {layer(1): "eng1"}


def test_a_problem_whose_candidates_hang_does_not_starve_the_others(tune):
    hangs = {"time": 1, "seconds": 99}
    compiled = {"time": 50, "seconds": 1.5}
    algorithms = {layer(i): engines(100, compiled, seconds=0.1) for i in range(2, 12)}
    algorithms[layer(1)] = engines(*[hangs] * 2, 9000, *[hangs] * 9)
    result = tune(algorithms, budget=60)
    assert result.chosen == dict.fromkeys(algorithms, "eng2") | {layer(1): "eng3"}


def test_a_shorter_tune_does_not_undo_a_longer_one(tune):
    algorithms = {layer(1): engines(100, 90, 20, *[100] * 9)}
    longer = tune(algorithms, budget=3)
    assert longer.chosen == {layer(1): "eng3"} and not is_finished(longer.of[layer(1)])
    assert tune(algorithms, budget=0.7).chosen == {layer(1): "eng1"}
    assert tune(algorithms, budget=0.7, known=longer.picks).chosen == longer.chosen


@pytest.mark.parametrize("seed", range(40))
def test_any_budget_is_kept_and_accounts_for_every_problem(tune, seed):
    draw = random.Random(seed)

    def engine():
        fate = draw.choice([None] * 6 + ["wrong", "crashed"])
        seconds = draw.choice([0.01] * 8 + [0.5, 1])
        return {"time": 10 * 1.2 ** draw.randrange(20), "fate": fate, "seconds": seconds}

    algorithms = {
        layer(i): engines(1000, *(engine() for _ in range(draw.randrange(11))))
        for i in range(1, draw.randrange(2, 12))
    }
    unlimited, budget = tune(algorithms, math.inf), draw.uniform(0.1, 25)
    ample, limited = tune(algorithms, 2 * unlimited.seconds + 3), tune(algorithms, budget)
    assert limited.seconds <= budget and all(map(is_finished, ample.picks))
    for problem, offered in algorithms.items():
        best = min(spec["time"] for spec in offered.values() if not spec.get("fate"))
        assert unlimited.of[problem].time_us == ample.of[problem].time_us == round(best, 3)
        if pick := limited.of.get(problem):
            assert not offered[pick.algorithm].get("fate")
            assert pick.time_us == round(best, 3) or not is_finished(pick)
    assert len(limited.fates) == len(algorithms) and "No pick" not in limited.notes
    for problem in algorithms:
        pick = limited.of.get(problem)
        due = Fate.UNTUNED if not pick else Fate.TUNED if is_finished(pick) else Fate.CUT_SHORT
        assert limited.fates[problem.replace(bias=False)] == due


def test_a_problem_that_nothing_can_run_is_not_put_down_to_the_budget(tune):
    result = tune({layer(1): engines(9), layer(2): engines({"time": 9, "fate": "wrong"})}, 60)
    assert result.account == "Of 2 problems: 1 tuned, 1 with no algorithm that works."
    assert "eng1 wrong" in result.notes


def test_waiting_for_a_turn_is_not_charged_to_the_budget(tune):
    algorithms = {layer(1, height): engines(100, 90, 20) for height in range(8, 20)}
    algorithms |= {layer(i): engines(100, 90, 20) for i in range(2, 9)}
    for budget in (5, 30):
        alone, waiting = tune(algorithms, budget), tune(algorithms, budget, wait=64)
        assert waiting.seconds > 64 and alone.chosen
        assert (waiting.chosen, waiting.account) == (alone.chosen, alone.account)


LAYERS = {layer(i): engines(100, 20, seconds=1) for i in range(1, 9)}


@pytest.mark.parametrize(
    ("busy", "spoilt"),
    [
        (lambda now: 100, range(8, 9)),
        (lambda now: 100 * (now > 7), range(4, 7)),
        (lambda now: 4, range(1)),  # a display
        (lambda now: 90 * (now % 2 < 1), range(1)),  # our own kernels, still in NVML's period
    ],
)
def test_times_taken_beside_other_work_are_said_and_saved_as_unsound(
    tune, capsys, tmp_path, busy, spoilt
):
    result = tune(LAYERS, math.inf, busy=busy, output=tmp_path / "picks.json")
    saved = list(Picks.load(tmp_path / "picks.json"))
    marked = [pick for pick in saved if "busy-gpu" in pick.source]
    assert len(marked) in spoilt and len(saved) == 8
    assert all(is_finished(pick) != (pick in marked) for pick in saved)
    assert capsys.readouterr().err.count("other work is running") == bool(marked)
    assert (f"{len(marked)} timed on a busy GPU" in result.account) == bool(marked)


def test_a_tune_on_a_busy_gpu_replaces_no_finished_pick(tune):
    quiet = tune(LAYERS, math.inf)
    misleading = dict.fromkeys(LAYERS, engines(40, 200))
    assert tune(misleading, math.inf, quiet.picks, effort=MAX, busy=lambda now: 99).of == quiet.of
