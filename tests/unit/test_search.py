"""Search and tuning rules, on made-up timings."""

import dataclasses
import math

import pytest

from convscope import AlgorithmId, Problem
from convscope.picks.provenance import Provenance
from convscope.search.efforts import EFFORTS, NORMAL, Options
from convscope.search.invariant import InvariantTuner, batches_to_try
from convscope.search.listing import list_on
from convscope.search.order import measure_listed
from convscope.search.search import Search
from convscope.search.tuner import NoPick, Tuner
from fake_bench import FakeBench


def pick_on(bench, options, running=None):
    search = Search(bench, options.max_workspace)
    return Tuner(search, list_on(bench), options, running=running and AlgorithmId(running)).run()


def tuned(algorithms, effort="normal", running=None, **options):
    bench = FakeBench(algorithms)
    return pick_on(bench, Options(EFFORTS[effort], **options), running).algorithm, bench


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
    with pytest.raises(NoPick, match="eng1 hung: made up"):
        tuned({"eng1": {"time": 1, "fate": "hung"}})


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
    bench = FakeBench(
        engines | {"native": 100, "route:direct": direct},
        settings.get("groups", 8),
        settings.get("backend", "cudnn"),
    )
    pick = pick_on(bench, Options(dataclasses.replace(NORMAL, every_kind="every_kind" in settings)))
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
    measure_listed(search, list_on(bench), math.inf)
    assert [(c.id, c.status, c.tied) for c in search.results()] == [
        ("eng2", "ok", True),
        ("eng1", "ok", True),
        ("eng3", "ok", False),
        ("eng4_k0=1", "hung", False),
        ("eng4_k0=2", "skipped", False),
    ]


def test_a_slow_first_run_is_not_taken_for_the_time():
    search = Search(FakeBench({"eng1": {"time": 145, "first_wait": 930_000}}))
    assert search.measure(AlgorithmId("eng1")).time_us == 145


def test_find_gives_routes_their_turn_before_the_slow_native_kernel():
    bench = FakeBench({"eng1": 9, "eng2": 9, "native": 9, "route:matmul": 9})
    measure_listed(Search(bench), list_on(bench), math.inf)
    order = [name for operation, name in bench.log if operation == "time"]
    assert order == ["eng1", "route:matmul", "eng2", "native"]


@pytest.mark.parametrize(
    ("first", "running", "winner"),
    [
        (100, None, "eng2"),
        ({"time": 100, "fate": "loses"}, None, "eng47"),
        ({"time": 100, "fate": "loses"}, "eng2", "eng2"),  # the autotuner had taken the job off it
        (100, "eng47", "eng47"),
    ],
)
def test_a_job_is_never_moved_onto_an_engine_that_loses_inf(first, running, winner):
    algorithms = {"eng1": first, "eng2": 90, "eng47": {"time": 10, "fate": "loses"}}
    assert tuned(algorithms, running=running, allow_nan_spread=True)[0] == winner


def test_a_pick_is_finished_only_if_nothing_got_in_its_way():
    calm, late, troubled = (
        FakeBench({"eng1": 100, "eng2": rival}) for rival in (50, {"fate": "late"}, 50)
    )
    troubled.troubles.append("GPU memory was short")
    sources = [pick_on(bench, Options()).source for bench in (calm, late, troubled)]
    assert [Options().are_met_by(source) for source in sources] == [True, False, False]


@pytest.mark.parametrize(
    ("source", "met"),
    [
        ("tune effort=high cudnn-only max-workspace=1024", True),
        ("tune effort=max max-workspace=1024 cudnn-only", True),
        ("tune effort=normal cudnn-only max-workspace=1024", False),
        ("tune effort=high cudnn-only", False),
        ("tune effort=high cudnn-only cudnn-off max-workspace=1024", False),
        ("tune effort=high cudnn-only max-workspace=1024 unfinished", False),
        ("tune effort=high cudnn-only max-workspace=1024 from-the-future", False),
        ("frozen", False),
    ],
)
def test_what_a_tune_need_not_repeat(source, met):
    assert Options(EFFORTS["high"], max_workspace=1024, routes=False).are_met_by(source) == met
    assert sorted(str(Provenance.parse(source)).split()) == sorted(source.split())


def invariant_pick(algorithms):
    bench = FakeBench(algorithms)
    return InvariantTuner(Search(bench), list_on(bench), Options(batch_invariant=True)).run(), bench


def test_the_fastest_invariant_algorithm_wins_however_far_down_the_list():
    varying = {f"eng1_k2={knob}": {"time": 10 + knob, "varies": True} for knob in range(30)}
    compiled = {"time": 5, "notes": ["runtime_compiled"]}
    pick, bench = invariant_pick(
        varying | {"eng2": compiled, "eng1_k2=99": 50, "eng3": 90, "native": 70}
    )
    assert (pick.algorithm, pick.time_us, pick.fastest_us) == ("eng1_k2=99", 50, 10)
    assert (pick.batches, pick.source) == ((1, 64), "tune effort=normal batch-invariant")
    assert ("batches", "eng3") not in bench.log


def test_a_route_or_nothing_is_picked_where_every_engine_varies():
    varies = {"time": 10, "varies": True}
    assert invariant_pick({"eng1": varies, "native": 500})[0].algorithm == "native"
    with pytest.raises(NoPick, match=r"none of the 2 algorithms.*it varies"):
        invariant_pick({"eng1": varies, "native": varies})


def test_the_range_of_batches_covers_the_jobs_own_and_fits_in_memory():
    def tried(batch, side, asked=None):
        return set(batches_to_try(Problem((batch, 64, side, side), (64, 64, 1, 1)), asked))

    assert tried(8, 56) == set(range(1, 65))
    assert tried(200, 56) == {*range(1, 66), 127, 128, 129, 200}
    assert tried(1, 1024) == {1, 2, 3, 4}
    assert tried(1, 1024, asked=9) == set(range(1, 10))
