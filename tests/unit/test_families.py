"""Many sizes of one layer: which are timed, what a job still tasks, and the cache."""

import json
import random
import re
from dataclasses import replace

import pytest

from convscope import Convolution, InputError, Pick, Picks, Problem, Recording, Section
from convscope.picks.cache import BASELINE_ONLY, PickCache
from convscope.picks.file import merge
from convscope.picks.provenance import KERNELS_VERSION
from convscope.results.problem_files import Job
from convscope.rows.check import Check
from convscope.search.efforts import Options
from convscope.search.family import shared_picks, standing_for
from convscope.search.tuner import Tuner
from convscope.tuning.auto.sample import combined
from convscope.tuning.auto.untuned import KnownTimes, untuned_tasks
from convscope.values.families import FEW_SIZES, REACH, distance, spanning
from fake_bench import FakeBench


def at(length, channels=4):
    return Problem((1, channels, length), (4, channels, 3), padding=1)


def tuned(problem, algorithm="eng2", lead=2.0, us=10.0, **fields):
    fields = {"source": "tune effort=normal", "kernels": KERNELS_VERSION} | fields
    return Pick(problem, algorithm, None, us, "eng1", lead * us, **fields)


def picks_of(*picks):
    return Picks([Section("GPU", 91900, list(picks))])


@pytest.mark.parametrize("seed", range(5))
def test_a_few_sizes_span_any_number(seed):
    rng = random.Random(seed)
    sizes = list({(1, 3, rng.randint(200, 800), rng.randint(200, 800)) for _ in range(2000)})
    chosen = spanning(sizes)
    assert 2 <= len(chosen) <= 5 and set(chosen) <= set(sizes)
    assert all(min(distance(size, timed) for timed in chosen) <= REACH for size in sizes)
    assert len(spanning([(1, 3, 5**power) for power in range(15)])) == FEW_SIZES


def shared(*tables):
    tuners = [Tuner.on(bench, Job(bench.problem), Options()) for bench in map(FakeBench, tables)]
    own = [tuner.run() for tuner in tuners]
    return [(pick.algorithm, pick.time_us) for pick in shared_picks(tuners) or own]


def test_one_algorithm_takes_every_size_if_it_is_near_the_best_at_each():
    small, large = {"eng1": 100, "eng2": 50, "eng3": 53}, {"eng1": 900, "eng2": 700, "eng3": 400}
    assert shared(small, large) == [("eng3", 53), ("eng3", 400)]
    assert shared(small | {"eng3": 56}, large) == [("eng2", 50), ("eng3", 400)]
    assert shared(small | {"eng3": {"time": 53, "fate": "wrong"}}, large)[0] == ("eng2", 50)
    # Never at the price of being slower than PyTorch's own pick.
    assert shared({"eng1": 50, "eng3": 53}, large)[0] == ("eng1", 50)


@pytest.mark.parametrize(("compiled_us", "winner"), [(45, "eng2"), (20, "eng3")])
def test_what_is_compiled_for_each_size_must_be_far_ahead(compiled_us, winner):
    table = {"eng1": 100, "eng2": 50, "eng3": {"time": compiled_us, "notes": ["runtime_compiled"]}}
    assert [algorithm for algorithm, _ in shared(table, table)] == [winner] * 2


def test_untimed_sizes_go_to_the_nearest_pick_and_survive_a_file(tmp_path):
    sizes = [at(n).input for n in (10, 12, 70, 100, 5000)]
    picks = standing_for([tuned(at(10)), tuned(at(100))], sizes, at_any_distance=False)
    assert [pick.sizes for pick in picks] == [((1, 4, 12),), ((1, 4, 70),)]
    picks_of(*picks).save(tmp_path / "picks.json")
    opened = Picks.load(tmp_path / "picks.json")
    assert sorted(opened, key=lambda pick: pick.problem.input) == picks
    assert "1x4x(10-100) >4 k3 p1 fp32, 4 sizes, 2 timed" in str(opened)


@pytest.mark.parametrize("size", [[1, 4], [1, 5, 9], [0, 4, 9], [1, 4, 2]])
def test_a_size_that_is_no_input_of_the_layer_is_refused(tmp_path, size):
    data = picks_of(tuned(at(10).replace(padding=0))).to_dict()
    data["environments"][0]["picks"][0]["sizes"] = [size]
    (tmp_path / "picks.json").write_text(json.dumps(data))
    with pytest.raises(InputError, match=r"picks\.json"):
        Picks.load(tmp_path / "picks.json")


def test_a_new_family_replaces_older_tuned_picks_but_not_ones_written_by_hand():
    by_hand, untouched = Pick(at(13), "winograd"), tuned(at(50), sizes=((1, 4, 14), (1, 4, 60)))
    picks = picks_of(tuned(at(10), sizes=((1, 4, 9),)), tuned(at(12)), by_hand, untouched)
    sizes = tuple(at(n).input for n in (12, 13, 14))
    merge(picks, *picks_of(tuned(at(10), "eng3", sizes=sizes)).environments)
    assert {p.problem.input[2]: (p.algorithm, [s[2] for s in p.sizes or ()]) for p in picks} == {
        10: ("eng3", [9, 12, 13, 14]),
        13: ("winograd", []),
        50: ("eng2", [60]),
    }


def test_a_recordings_table_folds_many_sizes_and_keeps_findings_apart():
    rows = [Convolution("conv", at(n), "cudnn", f"eng{n // 28}", 2) for n in range(10, 30)]
    bad = Check("wrong", step=1, count=1, order=0, sampled=1)
    rows.append(Convolution("conv", at(99), "cudnn", "eng7", 1, check=bad))
    recording = Recording(convolutions=rows)
    [folded, wrong] = recording._tables()[0].rows
    assert folded[1] == "1x4x(10-29) >4 k3 p1, 20 sizes" and "40" in folded
    assert re.match(r"eng0 .* and 1 other", folded[3]) and "1x4x99" in wrong[1]
    assert (
        len(recording.to_dict()["convolutions"]) == len(recording.to_csv().splitlines()) - 1 == 21
    )
    assert len(Recording(convolutions=rows[:FEW_SIZES])._tables()[0].rows) == FEW_SIZES


def lengths(tasks):
    return sorted([job.problem.input[2] for job in task.jobs] for task in tasks)


def untuned(earlier, later, known):
    return untuned_tasks(*combined(earlier, later), known)


def test_a_steady_size_needs_its_own_pick_and_a_passing_one_only_one_within_reach():
    known = [tuned(at(10))]
    earlier, later = [Job(at(n)) for n in (10, 12, 13)], [Job(at(n)) for n in (10, 12, 14, 90)]
    assert lengths(untuned(earlier, later, known)) == [[12], [90]]
    many = [Job(at(n)) for n in range(11, 11 + FEW_SIZES + 1)]
    assert untuned(many, many, known) == []
    for stale in (
        tuned(at(10), kernels=None),
        tuned(at(10), source="tune effort=normal unfinished"),
    ):
        assert lengths(untuned(earlier[:1], later[:1], [stale])) == [[10]]


@pytest.mark.parametrize("passing", [set(), {at(10), at(12)}])
def test_auto_does_not_count_on_a_pick_that_is_for_one_layer(passing):
    jobs, general = [Job(at(12 if passing else 10))], tuned(at(10))
    one_layers = replace(general, layer="elsewhere")
    assert untuned_tasks(jobs, passing, [general]) == []
    assert [task.jobs for task in untuned_tasks(jobs, passing, [one_layers])] == [jobs]
    assert KnownTimes([one_layers]).call_us(at(12)) is None


def test_light_problems_are_left_alone_and_stay_so():
    def heavy(*times):
        jobs = [Job(at(10, channels)) for channels in range(1, len(times) + 1)]
        known = [tuned(jobs[0].problem, us=times[0])]
        known += [
            Pick(j.problem, "eng1", time_us=us, source=BASELINE_ONLY)
            for j, us in zip(jobs[1:], times[1:], strict=True)
        ]
        chosen = KnownTimes(known).worth_tuning(untuned_tasks(jobs, set(), known), jobs)
        return [times[task.jobs[0].problem.input[1] - 1] for task in chosen]

    assert heavy(900, 4, 60, 30, 5) == [60, 30]
    assert heavy(900, 4, 5, 8) == []


def test_jobs_share_a_cache_and_a_tuned_pick_outranks_a_later_guess(tmp_path):
    first, second, other_cudnn = (PickCache(tmp_path, v) for v in (91900, 91900, 92400))
    first.add("GPU", [tuned(at(10))])
    second.add("GPU", [Pick(at(n), "eng1", time_us=1, source=BASELINE_ONLY) for n in (10, 20)])
    second.add("Other GPU", [tuned(at(10), "eng9")])
    for cache in (first, second, other_cudnn):
        cache.refresh()
    for cache in (first, second):
        assert [p.algorithm for p in cache.entries("GPU") if p.problem == at(10)] == ["eng2"]
        assert len(cache.entries("GPU")) == 2 and len(cache.picks()) == 2
    assert not len(other_cudnn.picks())


@pytest.mark.parametrize(
    "damage", [b"", b"\xff\x00", b'{"format": 1, "kind": "pic', b"[" * 10**5], ids=len
)
def test_the_cache_command_shows_exports_and_clears_past_a_damaged_file(
    cli, tmp_path, monkeypatch, damage
):
    monkeypatch.setenv("CONVSCOPE_CACHE", str(tmp_path))
    (tmp_path / "a build").mkdir()
    assert cli("cache", "--export", "out.json")[0] == 1
    cache = PickCache(tmp_path, 91900)
    cache.add("GPU", [tuned(at(10)), Pick(at(20), "eng1", time_us=1, source=BASELINE_ONLY)])
    (cache.folder / "cudnn91900-0123456789abcdef.json").write_bytes(damage)
    status, table, errors = cli("cache")
    assert status == 0 and "eng2" in table and "eng1" not in table and "is damaged" in errors
    status, _, errors = cli("cache", "--export", "out.json", "--clear")
    assert status == 0 and "damaged" not in errors
    assert list(Picks.load("out.json")) == [tuned(at(10))]
    assert "holds 0 picks" in cli("cache")[2] and (tmp_path / "a build").exists()
