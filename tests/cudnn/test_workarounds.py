"""What is printed for a wrong result, held to real cuDNN's lists and to the command line."""

import shlex

import pytest

import convscope
from convscope import Check, Convolution, Problem, Recording
from convscope.cli.rule_options import RuleOptions
from convscope.launch.request import Request
from convscope.rows.workarounds import errata

PROBLEM = Problem((32, 64, 56, 56), (64, 64, 3, 3), padding=1, dtype="float16")
VOLUMES = [
    Problem((2, 32, 16, 16, 16), (32, 32, 3, 3, 3), dtype="bfloat16", pass_="dgrad"),
    Problem(
        (2, 64, 16, 32, 32),
        (64, 64, 3, 3, 3),
        padding=1,
        dtype="bfloat16",
        layout="nhwc",
        pass_="dgrad",
    ),
]


def wrong(algorithm, problem=PROBLEM, layer="conv", **fields):
    return Convolution(layer, problem, "cudnn", algorithm, 1, check=Check("wrong"), **fields)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("pass_", ["forward", "backward_data", "backward_filter"])
def test_the_errata_ban_the_engine_and_keep_pytorchs_own_bans(
    tmp_path, monkeypatch, pass_, transposed
):
    problem = PROBLEM.replace(pass_=pass_, transposed=transposed)
    faulty = convscope.candidates(problem, gpu="h200").predicted
    (tmp_path / "errata.json").write_text(errata([wrong(faulty, problem)]))
    monkeypatch.setenv("CUDNN_ERRATA_JSON_FILE", str(tmp_path / "errata.json"))
    assert convscope.candidates(problem, gpu="h200").predicted.engine != faulty.engine
    listed = [c for volume in VOLUMES for c in convscope.candidates(volume, gpu="h200")]
    assert {c.allowed for c in listed if c.id.engine == 23} == {False}


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        (wrong("eng1_k2=7", PROBLEM.replace(pass_="wgrad")), ("eng1", None, "backward_filter")),
        (wrong("route:crop/eng3"), ("route:crop", None, "forward")),
        (wrong("native", layer="a[0] $(b)@c"), ("native", ("a[[]0] $(b)?c",), "forward")),
    ],
)
def test_the_printed_ban_is_one_that_run_takes(row, expected):
    [line] = [line for line in Recording(convolutions=[row]).summary() if "--ban" in line]
    _, text = shlex.split(line)
    [ban] = RuleOptions(ban=[text]).added_to(Request(output="", output_label="")).bans
    assert (ban.algorithm, ban.layers, ban.passes) == expected
