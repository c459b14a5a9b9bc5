"""--top, --sort and --filter, and what a terminal gets."""

import json
import re
import sys

import pytest

from convscope.cli.printing import Printing
from convscope.errors import InputError
from convscope.results.comparison import Choice, Compared, Comparison
from convscope.results.recording import Recording
from convscope.rows.row import Convolution
from convscope.values.environment import Environment
from convscope.values.problem import Problem

PROBLEM = Problem((8, 64, 56, 56), (64, 64, 3, 3), padding=1)
# Time rises with the number, and scratch memory falls.
LONG = Recording(
    convolutions=[
        Convolution(
            f"conv{i}", PROBLEM, "cudnn", "eng1", 2, workspace=2 ** (40 - i), device_us=40.0 * i
        )
        for i in range(1, 41)
    ]
)


def layers(text):
    return [int(number) for number in re.findall(r"^conv(\d+)", text, re.MULTILINE)]


@pytest.fixture
def report(cli, monkeypatch):
    def run(*options, terminal=False, result=LONG):
        result.save("saved.json")
        monkeypatch.setattr(sys.stdout, "isatty", lambda: terminal)
        return cli("report", "saved.json", *options)

    return run


def test_a_terminal_gets_a_summary_and_the_heaviest_rows(report):
    _, out, _ = report(terminal=True)
    assert layers(out) == [*range(40, 25, -1)]
    assert "80 calls of 1 problem in 40 layers" in out.splitlines()[1] and "--top all" in out
    assert (
        layers(report("--top", "all", terminal=True)[1]) == layers(report()[1]) == [*range(1, 41)]
    )


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("--top 2", [40, 39]),
        ("--sort scratch --top 12", [*range(1, 13)]),
        ("--sort US", [*range(40, 0, -1)]),
        ("--sort layer --top 3", [1, 2, 3]),
        ("--filter CONV3 --sort time --top 2", [39, 38]),
        ("--filter conv4", [4, 40]),
        ("--filter nothing", []),
    ],
)
def test_rows_are_chosen_and_ordered(report, options, expected):
    assert layers(report(*options.split())[1]) == expected


def test_json_and_csv_stay_whole(report):
    assert len(json.loads(report("--json", "--top", 1, terminal=True)[1])["convolutions"]) == 40
    assert len(report("--csv", "--filter", "conv1", terminal=True)[1].splitlines()) == 41


@pytest.mark.parametrize(
    "options",
    ["--top 0", "--top -1", "--top few", "--sort size", "--filter=", "--top 1 -o page.html"],
)
def test_bad_values_are_one_line(report, options):
    status, out, err = report(*options.split())
    assert (status, out, len(err.splitlines())) == (2, "", 1) and options[:5] in err


def test_a_bad_column_does_not_lose_a_fresh_result(capsys):
    with pytest.raises(InputError, match="scratch"):
        Printing(sort="size").show(LONG)
    assert len(layers(capsys.readouterr().out)) == 40


def test_a_cut_comparison_opens_with_its_totals(report):
    choices = {"heuristic": Choice("eng1", 2.0), "fastest": Choice("eng2", 1.0)}
    results = [Compared(PROBLEM, 1, [f"conv{i}"], choices) for i in range(40)]
    _, out, _ = report(terminal=True, result=Comparison(Environment(), results=results))
    assert out.startswith("Totals") and len(layers(out)) == 15


def test_a_filtered_row_keeps_its_layer():
    rows = [
        Convolution("conv7", PROBLEM.replace(pass_=pass_), "cudnn", algorithm, 1)
        for pass_, algorithm in (("forward", "eng1"), ("backward_data", "eng2"))
    ]
    assert layers(Recording(convolutions=rows).to_text(filter="eng2")) == [7]


def test_wide_and_combining_characters_line_up():
    names = {"abcd": 4, "卷积": 4, "cafe\u0301": 4}
    text = str(Recording(convolutions=[Convolution(n, PROBLEM, "cudnn", "eng1", 1) for n in names]))
    assert all(f"{name}   8x64" in text for name in names)
