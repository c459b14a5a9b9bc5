"""`convscope diff`, on saved files."""

import csv
import dataclasses
import json
from pathlib import Path

import pytest

from convscope.results.comparison import Choice, Compared, Comparison
from convscope.results.recording import Recording
from convscope.rows.row import Convolution
from convscope.values.environment import Environment
from convscope.values.problem import Problem

H200 = Environment("NVIDIA H200", 91900, "2.11.0")
NEWER_TORCH = Environment("NVIDIA H200", 91900, "2.14.1")
NEWER_CUDNN = Environment("NVIDIA H200", 92000, "2.11.0")
OTHER_GPU = Environment("NVIDIA H100", 91900, "2.11.0")
PROBLEM = Problem((8, 64, 56, 56), (64, 64, 3, 3), padding=1)


def row(algorithm="eng1", backend="cudnn", layer="conv", problem=PROBLEM, calls=1):
    return Convolution(layer, problem, backend, algorithm, calls)


def recorded(*rows, on=H200):
    return Recording(on, convolutions=list(rows))


def timed(time_us, algorithm="eng1", spread_us=None, on=H200, **others):
    choices = {"heuristic": Choice(algorithm, time_us, spread_us), **others}
    return Comparison(on, results=[Compared(PROBLEM, 1, ["conv"], choices)])


@pytest.fixture
def diff(cli):
    def run(before, after, *options):
        for name in ("before.json", "after.json"):
            Path(name).unlink(missing_ok=True)
        before.save("before.json")
        after.save("after.json")
        return cli("diff", "before.json", "after.json", *options)

    return run


@pytest.fixture
def changes(diff):
    """What changed, by layer."""

    def run(before, after):
        status, output, error = diff(before, after, "--json")
        assert (status, error) == (0, "")
        return {change["layer"]: change["changes"] for change in json.loads(output)["changes"]}

    return run


def test_order_calls_and_torch_version_are_no_change(diff):
    before = recorded(row(layer="a"), row("eng2", layer="b"))
    after = recorded(row("eng2", layer="b", calls=9), row(layer="a"), on=NEWER_TORCH)
    status, output, _ = diff(before, after, "--fail-on-change")
    assert status == 0
    assert "0 differ, 2 do not" in " ".join(output.split())


@pytest.mark.parametrize(
    ("after", "expected"),
    [
        ([row("eng2")], {"conv": ["pick"]}),
        ([row("eng1_k2=3")], {"conv": ["pick"]}),
        ([row(), row("eng2")], {"conv": ["pick"]}),
        ([row("native", "depthwise")], {"conv": ["backend"]}),
        ([row(problem=PROBLEM.replace(dtype="float16"))], {"conv": ["setting"]}),
        ([row(layer="other")], {"conv": ["removed"], "other": ["added"]}),
    ],
)
def test_changes_between_recordings(diff, changes, after, expected):
    assert changes(recorded(row()), recorded(*after)) == expected
    assert diff(recorded(row()), recorded(*after), "--fail-on-change")[0] == 1


def test_text_and_csv_show_both_sides(diff):
    before, after = timed(100.0, "eng1"), timed(150.0, "eng2")
    [line] = [line for line in diff(before, after)[1].splitlines() if line.startswith("conv")]
    assert " ".join(line.split()).endswith("eng1 (100.0 us) eng2 (150.0 us) pick, +50%")
    [cells] = csv.DictReader(diff(before, after, "--csv")[1].splitlines())
    assert (cells["before_algorithms"], cells["after_algorithms"]) == ("eng1", "eng2")
    assert float(cells["percent"]) == 50


@pytest.mark.parametrize("elsewhere", [NEWER_CUDNN, OTHER_GPU])
@pytest.mark.parametrize("algorithm", ["eng1", "eng1_k2=3", "route:layout/eng1"])
def test_equal_engine_numbers_elsewhere_are_not_the_same(diff, changes, elsewhere, algorithm):
    for before, after in [
        (recorded(row(algorithm)), recorded(row(algorithm), on=elsewhere)),
        (timed(10.0, algorithm), timed(10.0, algorithm, on=elsewhere)),
    ]:
        assert changes(before, after) == {"conv": ["incomparable"]}
        status, output, _ = diff(before, after, "--fail-on-change")
        assert status == 1
        assert "1 differ, 0 do not" in " ".join(output.split())
        assert "engine numbers belong to one GPU" in output


@pytest.mark.parametrize("named", [row("legacy:GEMM", "cudnn_legacy"), row("native", "depthwise")])
def test_named_algorithms_are_the_same_under_another_cudnn(changes, named):
    assert changes(recorded(named), recorded(named, on=NEWER_CUDNN)) == {}


@pytest.mark.parametrize("before", [None, "eng1"])
def test_unobserved_picks_are_neither_the_same_nor_changed(changes, before):
    assert changes(recorded(row(before)), recorded(row(None))) == {"conv": ["unknown"]}


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        (timed(100.0), timed(120.0), ["slower"]),
        (timed(100.0), timed(80.0), ["faster"]),
        (timed(100.0), timed(102.0), None),
        (timed(2.0), timed(2.4), None),
        (timed(100.0, spread_us=30.0), timed(120.0, spread_us=30.0), None),
        (timed(100.0), timed(200.0, "native"), ["backend", "slower"]),
        (timed(100.0), timed(120.0, on=NEWER_CUDNN), ["incomparable", "slower"]),
        (timed(100.0), timed(None), ["failed"]),
    ],
)
def test_time_changes_beyond_noise(changes, before, after, expected):
    assert changes(before, after).get("conv") == expected


def test_recorded_picks_count_only_if_both_sides_have_them(changes):
    before = timed(10.0, recorded=Choice("eng5", 9.0))
    assert changes(before, timed(10.0, recorded=Choice("eng6", 9.0))) == {"conv": ["pick"]}
    assert changes(before, timed(10.0)) == {}


@pytest.mark.parametrize(
    ("after", "options", "expected"),
    [
        (timed(200.0, "eng2"), [], 0),
        (timed(111.0), ["--fail-if-slower", 10], 1),
        (timed(109.0), ["--fail-if-slower", 10], 0),
        (timed(50.0, "eng2"), ["--fail-if-slower", 10], 0),
        (timed(100.0, on=NEWER_CUDNN), ["--fail-if-slower", 10], 0),
        (timed(111.0, on=NEWER_CUDNN), ["--fail-if-slower", 10], 1),
        (timed(200.0), ["--fail-on-change"], 0),
        (timed(100.0, "eng2"), ["--fail-on-change"], 1),
        (timed(200.0), ["--fail-on-change", "--fail-if-slower", 10], 1),
        (timed(50.0, "eng2"), ["--fail-on-change", "--fail-if-slower", 10], 1),
    ],
)
def test_exit_status(diff, after, options, expected):
    status, output, error = diff(timed(100.0), after, "--json", *options)
    assert status == expected
    assert len(json.loads(output)["changes"]) == 1
    assert ("fail the check" in error) == bool(expected)


def test_a_problem_that_no_longer_runs_is_a_regression(diff):
    before, after = timed(100.0), timed(None)
    for side in (before, after):
        side.results.append(Compared(PROBLEM, 1, ["other"], {"heuristic": Choice("eng1", 5.0)}))
    assert diff(before, after, "--fail-if-slower", 10)[0] == 1


@pytest.mark.parametrize(
    ("before", "after", "options", "message"),
    [
        (recorded(row()), timed(1.0), [], "two recordings, or two comparisons"),
        (recorded(row()), recorded(row()), ["--fail-if-slower", 10], "needs times"),
        (timed(1.0), timed(1.0), ["--fail-if-slower", 1], "--fail-if-slower"),
        (timed(1.0), timed(1.0), ["--fail-if-slower", "nan"], "--fail-if-slower"),
    ],
)
def test_a_check_that_cannot_be_made_is_bad_input(diff, before, after, options, message):
    status, _, error = diff(before, after, *options)
    assert status == 2
    assert message in error


def test_layers_pair_up_across_batch_sizes(diff):
    def rows(batch, *algorithms):
        problem = PROBLEM.replace(input=(batch, *PROBLEM.input[1:]))
        return [
            dataclasses.replace(
                row(name, layer=f"conv{i}", problem=problem), device_us=10.0 * batch
            )
            for i, name in enumerate(algorithms)
        ]

    small, large = recorded(*rows(1, "eng1", "eng2")), recorded(*rows(32, "eng1", "eng3"))
    result = json.loads(diff(small, large, "--json")[1])
    [change] = result["changes"]
    assert (change["layer"], change["changes"], change["percent"]) == ("conv1", ["pick"], None)
    assert (change["before"]["batch"], change["after"]["batch"], result["unchanged"]) == (1, 32, 1)
    assert "batch 1: eng2" in diff(small, large)[1]

    both = recorded(*rows(32, "eng9"), *rows(1, "eng1", "eng2"))  # its own batch comes first
    changes = json.loads(diff(small, both, "--json")[1])["changes"]
    assert [(c["problem"]["input"][0], c["changes"]) for c in changes] == [(32, ["added"])]
