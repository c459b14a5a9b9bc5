"""`report` over several ranks' recordings."""

import json

import pytest

from convscope import Convolution, Picks, Problem, Recording, Step

PROBLEM = Problem((2, 4, 9, 9), (4, 4, 3, 3))


def save(rank, algorithm="eng1", convolution_us=None, layer="head", problem=PROBLEM):
    time_us = convolution_us and convolution_us / 2
    rows = [
        Convolution("stem", PROBLEM, "cudnn", "eng7", 3),
        Convolution(layer, problem, "cudnn", algorithm, 3, device_us=time_us),
    ]
    step = convolution_us and Step(9000 - rank, 8000, convolution_us)
    Recording(convolutions=rows, steps=3, step=step).save(name := f"run.rank{rank}.json")
    return name


def test_it_shows_who_picked_what_and_who_is_slowest(cli):
    files = [save(10, "eng2", 3000), *(save(rank, "eng1", 1000) for rank in (0, 1, 2, 4))]
    status, out, _ = cli("report", *files)
    text = " ".join(out.split())
    assert status == 0 and "differently for 1 of the 2" in text and "stem" not in text
    assert "eng1 0-2, 4 500" in text and "Rank 10 is slowest" in text and "3.00x" in text
    data = json.loads(cli("report", "--json", *files)[1])
    assert data["slowest"] == "10"
    assert [(g["algorithms"], g["ranks"]) for g in data["differences"][0]["groups"]] == [
        (["eng1"], ["0", "1", "2", "4"]),
        (["eng2"], ["10"]),
    ]
    assert len(cli("report", "--csv", *files)[1].splitlines()) == 3


@pytest.mark.parametrize(
    ("times", "words"),
    [
        ((None, None), "No rank has GPU times"),
        ((None, 1000), "Only rank 1 has GPU times"),
        ((1000, 1020), "No rank's convolutions are slower"),
        ((1000, 2000, 2010), "Ranks 1, 2 are slowest"),
    ],
)
def test_no_single_rank_is_called_slowest_without_cause(cli, times, words):
    files = [save(rank, convolution_us=time) for rank, time in enumerate(times)]
    data = json.loads(cli("report", "--json", *files)[1])
    assert data["slowest"] is None and words in data["notes"][0]


def test_wrappers_and_alignment_do_not_hide_a_difference(cli):
    other = save(1, "eng2", layer="_fsdp_wrapped_module.head", problem=PROBLEM.replace(alignment=4))
    assert "differently for 1 of the 2" in cli("report", save(0), other)[1]


def test_what_cannot_be_compared_is_counted(cli):
    unseen, elsewhere = save(1, algorithm=None), save(2, layer="tail\x1b[2J")
    text = " ".join(cli("report", save(0), unseen, elsewhere)[1].split())
    assert "differently for 0 of the 1" in text and "1 problem ran on only some" in text
    assert "1 problem were not all observed" in text


def test_bad_input_is_named(cli):
    Picks().save("picks.json")
    for words, cause in (
        (["picks.json"], "picks.json is no recording"),
        ([save(0)], "given twice"),
        ([save(1), "-o", "page.html"], "take one file"),
    ):
        status, _, err = cli("report", save(0), *words)
        assert status == 2 and cause in err
