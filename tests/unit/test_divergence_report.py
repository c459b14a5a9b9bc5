"""What `diff` makes of fingerprints from other machines, compiled code and graphs."""

import json
from dataclasses import replace

import pytest

import convscope
from convscope import Check, Convolution, Environment, InputError, Problem, Recording, Step

H100 = Environment("NVIDIA H100", 91900, "2.11.0")
PROBLEM = Problem((8, 4, 9, 9), (4, 4, 3, 3))
FILTER = PROBLEM.replace(pass_="backward_filter")


def call(order, *tensors, step=1):
    return " ".join([str(order), str(step), *(f"{number:016x}" for number in tensors)])


def row(layer, *calls, problem=PROBLEM, algorithm="eng1", **others):
    usual = {"check": Check("ok"), "device": "cuda:0", "fingerprints": calls, "calls": len(calls)}
    return Convolution(layer, problem, "cudnn", algorithm, **usual | others)


def run(*rows, environment=H100, **others):
    return Recording(environment, steps=1, convolutions=list(rows), **others)


def words(result):
    return " ".join(str(result).split())


@pytest.mark.parametrize(
    ("environment", "changes", "differs", "options"),
    [
        (H100, {"algorithm": "eng2"}, ["algorithm"], "--force eng1@a@forward"),
        (replace(H100, gpu="NVIDIA A100"), {}, ["device"], "--force native@a@forward"),
        (replace(H100, cudnn=92400), {}, ["cudnn"], "--force native@a@forward"),
        (H100, {"problem": PROBLEM.replace(layout="channels_last")}, ["layout"], ""),
        (
            H100,
            {"problem": PROBLEM.replace(allow_tf32=False), "algorithm": "eng2"},
            ["algorithm", "precision"],
            "--ban tf32@a",
        ),
    ],
)
def test_what_differs_is_named_with_its_pin(environment, changes, differs, options):
    second = run(row("a", call(1, 1, 2, 4), **changes), environment=environment)
    result = convscope.diff(run(row("a", call(1, 1, 2, 3))), second)
    found = result.divergence
    assert (found.cause, sorted(found.differences)) == ("algorithm", differs)
    assert " ".join(found.options) == options and options in words(result)


def test_what_does_not_bear_on_the_bits_is_no_cause():
    first = run(row("a", call(1, 1, 2, 3)))
    second = row("a", call(1, 1, 2, 4), problem=PROBLEM.replace(allow_tf32=False), device="cuda:3")
    found = convscope.diff(first, run(second, environment=replace(H100, torch="2.12"))).divergence
    assert (found.cause, found.options) == ("nondeterministic", ["--ban", "eng1@a@forward"])
    elsewhere = run(row("a", call(1, 1, 2, 3), algorithm="eng9"), environment=Environment("B200"))
    assert convscope.diff(first, elsewhere).divergence is None


def test_an_unknown_pick_gives_no_cause():
    runs = [run(row("a", call(1, 1, 2, n), algorithm=None, reason="no listener")) for n in (3, 4)]
    result = convscope.diff(*runs)
    assert result.divergence.cause is None and "a pick is unknown: no listener" in words(result)


def test_the_ban_is_for_the_rows_that_vary_and_those_that_could_not_be_tested():
    def recording(n):
        noted = {"problem": FILTER, "notes": ("nondeterministic",), "device_us": 50.0}
        rows = [
            row("steady", call(1, 1, 2, 3), **noted),
            row("var[1]", call(2, 1, n, 3), **noted),
            row("later", call(3, n, n, 3), **noted),
            row("plain", call(4, n, n, 3), problem=FILTER),
        ]
        return run(*rows, step=Step(1000.0, 900.0, 200.0))

    result = convscope.diff(recording(7), recording(8))
    assert result.divergence.options[1::2] == [
        "nondeterministic@var[[]1]@backward_filter",
        "nondeterministic@later@backward_filter",
    ]
    assert "took 100.0 us a step, 10.0% of it" in words(result)


def test_a_call_without_fingerprints_keeps_its_place_and_is_not_vouched_for():
    first = run(row("a", call(1), call(2, 5, 2, 6)), row("b", call(3, 6, 2, 7)))
    second = run(row("a", call(1, 1, 2, 3), call(2, 5, 2, 6)), row("b", call(3, 9, 2, 9)))
    result = convscope.diff(first, second)
    found = result.divergence
    assert (found.layer, found.uncompared_before, result.agreement.uncompared) == ("b", 1, (1, 1))
    assert "1 earlier call that could not be compared" in words(result)


def test_nothing_after_a_capture_is_held_to_an_eager_run():
    steps = [call(n, n, 2, n + 10, step=n) for n in (1, 2, 3)]
    calls = steps[0], call(2, step=2), call(3, 9, 2, 19, step=3)
    result = convscope.diff(run(row("a", *steps)), run(row("a", *calls, captured_calls=1)))
    assert result.divergence is None and result.agreement.compared == 1
    assert "are in a CUDA graph" in words(result)


def test_compiled_calls_are_held_to_eager_ones_only_where_that_is_sound():
    eager = run(row("a", call(1, 1, 2, 3), call(2, 3, 4, 5)))

    def compared(*calls, layer="a", first=eager):
        result = convscope.diff(first, run(row(layer, *calls, compiled=True)))
        return result.divergence and result.divergence.cause, result.agreement.compared

    assert compared(call(1, 1, 2, 3), call(2, 3, 4, 5, step=2)) == (None, 2)
    assert compared(call(1, 1, 2, 3), call(2, 9, 4, 9)) == ("inputs", 2)
    assert compared(call(1, 3, 4, 5), call(2, 1, 2, 3)) == (None, 0)  # reordered
    assert compared(call(1, 3, 4, 5)) == (None, 0)  # the first was dropped
    assert compared(call(1, 1, 2, 3), layer=None) == (None, 0)
    assert compared(call(1, 1, 2, 3), first=run(row("a", call(1, 1, 2, 4, 8)))) == (None, 0)


@pytest.mark.parametrize("text", ["", "1", "1 1 abc", "1 1" + " 000000000000000g" * 3, 5])
def test_a_damaged_fingerprint_is_refused(tmp_path, text):
    data = run(row("a", call(1, 1, 2, 3))).to_dict()
    data["convolutions"][0]["fingerprints"] = [text]
    (tmp_path / "run.json").write_text(json.dumps(data))
    with pytest.raises(InputError, match="fingerprints"):
        convscope.load(tmp_path / "run.json")


def test_a_check_says_how_many_calls_were_replays_that_it_could_not_see():
    warm_up = row("a", call(1, 1, 2, 3))
    replayed = replace(warm_up, calls=1000, replayed_calls=997)
    assert "cannot be checked, and they made 997 of the 1,000 calls" in words(run(replayed))
    assert "cannot be checked" not in words(run(warm_up)) + words(
        run(replace(replayed, check=None))
    )
