import random
import shlex

import pytest
import torch

from convscope import InputError, Problem
from convscope.cli.problem_flags import ProblemFlags
from convscope.rows.commands import problem_flags, reproducing_command
from convscope.rows.row import Convolution
from convscope.values import ids
from convscope.values.units import parse_bytes
from helpers import convolve, random_problem

PLAIN = {"input": (2, 4, 8, 8), "weight": (6, 4, 3, 3)}


def test_output_shapes_are_torchs_and_json_round_trips():
    rng = random.Random(0)
    for _ in range(100):
        problem = random_problem(rng)
        assert (
            convolve(problem, torch.zeros(problem.input), torch.zeros(problem.weight)).shape
            == problem.output
        )
        assert Problem.from_dict(problem.to_dict()) == problem


def test_spellings_of_one_problem_are_equal_and_hash_alike():
    spellings = [
        Problem(**PLAIN, padding=1, dtype=torch.float16, layout=torch.channels_last, name="a"),
        Problem("2x4x8x8", "(6, 4, 3, 3)", padding="same", dtype="HALF", layout="NHWC"),
        Problem.from_dict(
            {
                "Input": [2, 4, 8, 8],
                "weight": "6 4 3 3",
                "padding": [1, 1],
                "dtype": "fp16",
                "layout": "channels-last",
                "pass": "fwd",
            }
        ),
    ]
    assert len(set(spellings)) == 1
    with pytest.raises(AttributeError):
        spellings[0].groups = 2


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"weight": (6, 5, 3, 3)}, "4 channels"),
        ({"weight": (6, 4, 9, 9)}, "output would be empty"),
        ({"weight": (6, 4)}, "3, 4 or 5"),
        ({"groups": 4}, "must divide"),
        ({"stride": 0}, "stride must be from 1"),
        ({"stride": 1.5}, "whole numbers"),
        ({"stride": True}, "whole numbers"),
        ({"stride": (1, 1, 1)}, "one number or 2"),
        ({"stride": 2, "padding": "same"}, "stride 1"),
        ({"output_padding": 1}, "transposed"),
        ({"dtype": torch.int8}, "dtype must be one of"),
        ({"alignment": 2}, "at least 4"),
        ({"transposed": "maybe"}, "true or false"),
        ({"input": (2**30, 4, 2**10, 2**10)}, r"2\^40"),
        ({"strides": 2}, "no field 'strides'"),
        ({"Input": (1, 4, 8, 8)}, "twice"),
    ],
)
def test_impossible_problems_name_the_cause(change, cause):
    with pytest.raises(InputError, match=cause):
        Problem.from_dict(PLAIN | change)


def test_printed_flags_read_back_as_the_same_problem():
    rng = random.Random(1)
    for _ in range(100):
        problem = random_problem(
            rng, allow_tf32=rng.random() < 0.5, alignment=(8, rng.choice([8, 32])), pass_="data"
        )
        words, values = problem_flags(problem), {}
        while words:
            name = words.pop(0)[2:].replace("-", "_").replace("pass", "pass_")
            values[name] = words.pop(0) if words and not words[0].startswith("--") else True
        assert ProblemFlags(**values).problem() == problem


def test_text_from_a_file_stays_one_word_in_a_command():
    command = reproducing_command(Convolution("a", Problem(**PLAIN), "cudnn", "eng1; rm x", 1))
    assert shlex.split(command)[-1] == "eng1; rm x"


def test_ids_have_one_spelling():
    assert ids.Selector.parse(" ENG46_k14=3_k2=4 ") == "eng46_k2=4_k14=3"
    assert ids.Selector.parse("Route:Relayout/legacy:fft+fma") == "route:relayout/legacy:FFT+FMA"
    for bad in ("eng", "eng1_k2=1_k2=2", "legacy:FAST", "legacy:FFT+", "", None, 46):
        with pytest.raises(InputError):
            ids.Selector.parse(bad)


def test_sizes():
    assert list(map(parse_bytes, (0, "12", "1.5 KiB", "2MB", "1g"))) == [
        0,
        12,
        1536,
        2_000_000,
        2**30,
    ]
    for bad in (-1, "much", "1e9", True):
        with pytest.raises(InputError):
            parse_bytes(bad)
