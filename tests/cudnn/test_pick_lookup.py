"""What the extension answers when Python asks about picks."""

from dataclasses import replace

import pytest

from convscope import Convolution, Pick, Problem
from convscope.native.picks import Lookup, predicted_saving
from convscope.results.problem_files import Job
from convscope.values.families import REACH


def at(length, channels=4):
    return Problem((1, channels, length), (4, channels, 3), padding=1)


def tuned(problem, algorithm="eng2", lead=2.0, us=10.0, layer=None, **fields):
    fields = {"source": "tune effort=normal"} | fields
    return Pick(problem, algorithm, layer, us, "eng1", lead * us, **fields)


def test_a_pick_serves_nearby_sizes_with_a_clear_lead_or_one_that_held_at_the_next_size():
    def serving(*picks):
        others = [
            p.problem.with_input((*p.problem.input[:2], p.problem.input[2] + 1)) for p in picks
        ]
        return [Lookup(picks).settled(other) is p for p, other in zip(picks, others, strict=True)]

    assert serving(tuned(at(10), lead=1.3)) == [True]
    assert serving(tuned(at(10), lead=1.29)) == [False]
    slim = [tuned(at(n), name, 1.05) for n, name in [(10, "eng2"), (40, "eng3"), (20, "eng2")]]
    assert serving(*slim, tuned(at(80), "eng2", 1.05)) == [True, False, True, False]
    assert serving(tuned(at(10), lead=1.05), tuned(at(20, channels=2), lead=1.05)) == [False] * 2
    capped = "tune effort=normal max-workspace=5"
    assert serving(tuned(at(10), source=capped)) == [True]
    assert serving(tuned(at(10), "route:matmul", source=capped)) == [False]
    assert serving(replace(tuned(at(10), "native"), heuristic="native")) == [False]
    assert (
        serving(Pick(at(10), "eng2", source="frozen"), tuned(at(20), batches=(1, 64)))
        == [False] * 2
    )


def test_a_pick_reaches_as_far_as_tuning_expects():
    lookup = Lookup([tuned(at(100))])
    assert lookup.nearest(at(int(100 * REACH))) and not lookup.nearest(at(int(100 * REACH) + 1))


@pytest.mark.parametrize("layer", ["stem", "層\udc80"])
def test_a_layers_pick_serves_that_layer_alone(layer):
    own, general = tuned(at(10), layer=layer, sizes=((1, 4, 900),)), tuned(at(50), "eng3")
    lookup = Lookup([own, general])
    assert [lookup.settled(at(n), layer) for n in (10, 14, 900)] == [own] * 3
    assert [lookup.settled(at(n), "head") for n in (10, 14, 900)] == [None, general, None]
    assert [lookup.nearest(at(n)) for n in (10, 14)] == [None, general]


def test_the_saving_counts_calls_and_scales_nearby_picks():
    picks = [tuned(at(10), us=100), tuned(at(10, channels=2), lead=1.1, us=1000)]
    jobs = [Job(at(10), 4), Job(at(20), 2), Job(at(999), 2), Job(at(10, 2), 2), Job(at(11, 2), 2)]
    # 4 * 100, 2 * 200, out of reach, 2 * 100, and too slim a lead for another size; in two steps.
    assert "predicted to save 500.0 us a step" in predicted_saving(jobs, 2, picks)


def test_the_saving_leaves_out_the_layers_that_a_pick_is_not_for():
    rows = [Convolution(layer, at(10), "cudnn", "eng1", n) for layer, n in [("a", 1), ("b", 3)]]
    picks = [tuned(at(10), us=100, layer="a")]
    assert "save 100.0 us" in predicted_saving([Job(at(10), 4, rows)], 1, picks)
