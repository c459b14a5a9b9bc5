"""Search and tuning rules, on made-up timings."""

import math

import pytest

from convscope import Problem
from convscope.bench.protocol import Failed
from convscope.search.order import measure_listed
from convscope.search.search import Search
from convscope.search.tuner import Options, Tuner
from convscope.values.candidates import Candidate, Candidates
from convscope.values.environment import Environment


class FakeBench:
    """Algorithms in cuDNN's order: each a time, or a dict with time, host, notes, fate..."""

    def __init__(self, algorithms):
        self.algorithms = {
            k: v if isinstance(v, dict) else {"time": v} for k, v in algorithms.items()
        }
        self.log = []

    def listed(self, groups=1, backend="cudnn"):
        candidates = [
            Candidate(
                name,
                tuple(spec.get("notes", ())),
                {"A": place} if name.startswith("eng") else {},
                allowed=spec.get("allowed", True),
            )
            for place, (name, spec) in enumerate(self.algorithms.items(), 1)
            if spec.get("listed", True)
        ]
        return Candidates(
            Environment(),
            Problem((1, groups, 1), (groups, 1, 1), groups=groups),
            "listed",
            backend,
            candidates=candidates,
        )

    def call(self, operation, selector=None, algorithm=None, **options):
        if operation == "release":
            for spec in self.algorithms.values():
                spec["time"] = spec.get("afresh", spec["time"])
            return None
        if operation == "engines":
            knob = {"type": 2, "minimum": 0, "maximum": 3, "stride": 1}
            return [{"id": "eng1", "refusal": None, "exclusion": None, "knobs": [knob]}]
        name = algorithm or selector or next(iter(self.algorithms))
        self.log.append((operation, name))
        if name not in self.algorithms:
            raise Failed("refused", "not supported")
        spec = self.algorithms[name]
        if operation == "build":
            return {
                "id": name,
                "notes": spec.get("notes", ()),
                "workspace": spec.get("workspace", 0),
            }
        if operation == "check":
            return {"error": 0.0, "fault": "off" if spec.get("fate") == "wrong" else None}
        if spec.get("fate") in ("hung", "crashed"):
            raise Failed(spec["fate"], "made up")
        if wait := spec.pop("first_wait", None):
            return {"samples_us": [wait], "host_us": 0}
        time = spec.pop("lucky_first", spec["time"])
        return {"samples_us": [time] * options["samples"], "host_us": spec.get("host", 1)}

    def built(self):
        return {name for operation, name in self.log if operation == "build"}


def tuned(algorithms, **options):
    bench, options = FakeBench(algorithms), Options(**options)
    pick = Tuner(Search(bench, options.max_workspace), bench.listed(), options, math.inf).run()
    return getattr(pick, "algorithm", pick), bench


@pytest.mark.parametrize(
    ("rival", "winner"),
    [
        (90, "eng2"),
        (99.5, "eng1"),
        ({"time": 104, "lucky_first": 80}, "eng1"),
        ({"time": 10, "fate": "wrong"}, "eng1"),
        ({"time": 10, "fate": "crashed"}, "eng1"),
        ({"time": 10, "allowed": False}, "eng1"),
        ({"time": 10, "workspace": 2000}, "eng1"),
    ],
)
def test_the_heuristic_pick_stays_unless_another_is_really_better(rival, winner):
    assert tuned({"eng1": 100, "eng2": rival}, max_workspace=1000)[0] == winner


def test_a_wrong_heuristic_pick_is_replaced_and_no_pick_has_a_reason():
    assert tuned({"eng1": {"time": 1, "fate": "wrong"}, "eng2": 500})[0] == "eng2"
    assert tuned({"eng1": {"time": 1, "fate": "hung"}})[0] == "eng1 hung: made up"


def test_a_lucky_or_wrong_leader_does_not_hide_the_true_winner():
    assert tuned({"eng1": 100, "eng2": {"time": 10, "fate": "wrong"}, "eng3": 80})[0] == "eng3"


def test_deep_in_the_list_only_new_and_leading_engines_get_plans():
    algorithms = {"eng1": 100} | {f"eng2_k0={i}": 300 for i in range(15)}
    algorithms |= {"eng1_k0=1": 95, "eng3": 50, "eng4": {"time": 1, "notes": ["runtime_compiled"]}}
    winner, bench = tuned(algorithms)
    assert winner == "eng3" and "eng1_k0=1" in bench.built()
    assert not {"eng2_k0=14", "eng4"} & bench.built()
    assert bench.log.count(("time", "eng2_k0=0")) == 1 and ("check", "eng2_k0=0") not in bench.log
    assert tuned(algorithms, effort="high")[0] == "eng4"


def test_the_knob_search_finds_what_no_list_has_and_skips_wrong_values():
    hidden = {"listed": False}
    algorithms = {
        "eng1_k2=0": 100,
        "eng1_k2=1": hidden | {"time": 5, "fate": "wrong"},
        "eng1_k2=3": hidden | {"time": 70},
    }
    assert [tuned(algorithms, effort=effort)[0] for effort in ("high", "max")] == [
        "eng1_k2=0",
        "eng1_k2=3",
    ]


def test_a_route_must_win_with_its_host_time_counted():
    algorithms = {"eng1": 30, "route:matmul": {"time": 10, "host": 35}}
    assert tuned(algorithms)[0] == "eng1"
    assert tuned(algorithms, cuda_graphs=True)[0] == "route:matmul"
    assert tuned(algorithms, cuda_graphs=True, routes=False)[0] == "eng1"


@pytest.mark.parametrize(
    ("direct", "settings", "winner", "engines_built"),
    [
        (50, {}, "route:direct", 4),
        (50, {"backend": "cuda_depthwise2d"}, "route:direct", 0),
        (50, {"groups": 1}, "eng6", 6),
        (50, {"every_kind": True}, "eng6", 6),
        (90, {}, "eng6", 6),
        ({"time": 50, "host": 95}, {}, "eng6", 6),
        ({"time": 50, "fate": "wrong"}, {}, "eng6", 6),
    ],
)
def test_a_clear_lead_on_a_depthwise_problem_spares_the_slow_engines(
    direct, settings, winner, engines_built
):
    engines = {f"eng{i}": 100 for i in range(1, 6)} | {"eng6": 40}
    bench = FakeBench(engines | {"native": 100, "route:direct": direct})
    listed = bench.listed(settings.get("groups", 8), settings.get("backend", "cudnn"))
    pick = Tuner(Search(bench), listed, Options(), math.inf, "every_kind" in settings).run()
    assert (pick.algorithm, len(bench.built() & set(engines))) == (winner, engines_built)


@pytest.mark.parametrize("rival", ["eng2", "route:matmul"])
def test_a_slim_lead_unseats_the_heuristic_pick_only_if_it_shows_again(rival):
    for afresh, winner in ((104, "eng1"), (96, rival)):
        assert tuned({"eng1": 100, rival: {"time": 96, "afresh": afresh}})[0] == winner


def test_routes_that_spread_nan_need_permission():
    algorithms = {"eng1": 3000, "route:fft": {"time": 100, "notes": ["spreads_nan_and_inf"]}}
    assert [tuned(algorithms, allow_nan_spread=on)[0] for on in (False, True)] == [
        "eng1",
        "route:fft",
    ]


def test_find_calls_ties_ties_and_tries_a_hanging_engine_once():
    bench = FakeBench(
        {"eng1": 100.5, "eng2": 100, "eng3": 103, "eng4_k0=1": {"fate": "hung"}, "eng4_k0=2": 1}
    )
    search = Search(bench)
    measure_listed(search, bench.listed(), math.inf)
    assert [(c.id, c.status, c.tied) for c in search.results()] == [
        ("eng2", "ok", True),
        ("eng1", "ok", True),
        ("eng3", "ok", False),
        ("eng4_k0=1", "hung", False),
        ("eng4_k0=2", "skipped", False),
    ]


def test_a_slow_first_run_is_not_taken_for_the_time():
    search = Search(FakeBench({"eng1": {"time": 145, "first_wait": 930_000}}))
    assert search.measure("eng1").time_us == 145


def test_find_gives_routes_their_turn_before_the_slow_native_kernel():
    bench = FakeBench({"eng1": 9, "eng2": 9, "native": 9, "route:matmul": 9})
    measure_listed(Search(bench), bench.listed(), math.inf)
    order = [name for operation, name in bench.log if operation == "time"]
    assert order == ["eng1", "route:matmul", "eng2", "native"]
