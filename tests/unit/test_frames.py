"""Results in Python: as frames, as CSV and page files, and explained."""

import csv
import io
import json
import subprocess
import sys
from pathlib import Path

import pandas
import pytest

import convscope
from convscope import Candidate, Convolution, Environment, Finding, InputError, Problem, Recording

SAMPLES = Path(__file__).parents[1] / "samples"
TRACE = SAMPLES / "traces" / "audio-training.json.gz"
H200 = Environment("NVIDIA H200", 91900)
PROBLEM = Problem((8, 64, 56, 56), (64, 64, 3, 3), padding=1, dtype="float16")


def saved(name):
    return convscope.load(SAMPLES / f"{name}.json")


def candidates(*some):
    return convscope.Candidates(H200, PROBLEM, "listed", candidates=list(some))


def varied():
    return convscope.Sweep(H200, PROBLEM, saved("sweep-1").fields)


# For each kind of result: one with rows, and one with none.
RESULTS = {
    "recording": lambda: (saved("recording-1d"), Recording()),
    "trace": lambda: (convscope.load(TRACE), Recording()),
    "unshaped": lambda: (convscope.load(SAMPLES / "traces/no-shapes.json.gz"), Recording()),
    "picks": lambda: (saved("picks-1c"), convscope.Picks()),
    "comparison": lambda: (saved("comparison-1"), convscope.Comparison(H200)),
    "sweep": lambda: (saved("sweep-1"), varied()),
    "candidates": lambda: (candidates(Candidate("eng1", ("fft",), {"A": 1}, 0)), candidates()),
    "advice": lambda: tuple(
        convscope.Advice(H200, 9.0, findings)
        for findings in ([Finding("engines", "Run it.", 3, "edit", {"steps": 2})], [])
    ),
    "diff": lambda: (
        convscope.diff(saved("recording-1"), saved("recording-1e")),
        convscope.diff(Recording(), Recording()),
    ),
    "explanation": lambda: (convscope.explain(TRACE), convscope.explain(Recording())),
}


@pytest.mark.parametrize("kind", RESULTS)
def test_a_frame_has_the_csvs_values_and_the_same_types_with_no_rows(kind):
    result, empty = RESULTS[kind]()
    frame, rows = result.to_pandas(), list(csv.DictReader(io.StringIO(result.to_csv())))
    assert len(frame) == len(rows) > 0 and list(frame) == list(rows[0])
    assert set(map(str, frame.dtypes)) <= {"boolean", "Int64", "float64", "string"}
    for name, column in frame.items():
        assert column.dtype == "float64" or not name.endswith(("_us", "share", "percent"))
        read = float if column.dtype == "float64" else str
        cells = ["" if pandas.isna(cell) else read(cell) for cell in column]
        assert cells == [row[name] and read(row[name].lstrip("'")) for row in rows], name
    assert empty.to_pandas().empty
    assert empty.to_pandas().dtypes.to_dict() == frame.dtypes.to_dict()


@pytest.mark.parametrize("kind", RESULTS)
def test_each_writes_its_files_again_and_spares_the_users(kind, tmp_path):
    for result in RESULTS[kind]():
        for name, write in (("rows.csv", result.to_csv), ("page.html", result.to_html)):
            assert write(tmp_path / name) is None
            assert (tmp_path / name).read_text(encoding="utf-8") == write()
            (own := tmp_path / f"my-{name}").write_text("a,b\n1,2\n")
            with pytest.raises(InputError, match="is not replaced"):
                write(own)
            assert own.read_text() == "a,b\n1,2\n"


def test_a_wrong_place_to_write_is_named(tmp_path):
    with pytest.raises(InputError, match=r"End it in \.csv"):
        Recording().to_csv(tmp_path / "rows.json")
    with pytest.raises(InputError, match="not int"):
        Recording().to_html(1)


def test_a_recordings_rows_have_their_work_floor_and_share_of_the_step():
    rows = [
        Convolution("=timed\udcff", PROBLEM, "cudnn", "eng1", 30, device_us=100.0),
        Convolution("", PROBLEM, "cudnn", "eng1", 10, device_us=100.0),
        Convolution(None, PROBLEM, "cudnn", "eng1", 10),
    ]
    step = convscope.Step(1000.0, 900.0, 400.0)
    frame = Recording(H200, steps=10, convolutions=rows, step=step).to_pandas()
    work = 2 * 8 * 56 * 56 * 64 * 64 * 9
    assert frame.flops.tolist() == [work] * 3
    assert frame.floor_us.tolist() == pytest.approx([work / 790e6] * 3)
    assert frame.step_share.fillna(-1).tolist() == pytest.approx([0.3, 0.1, -1])
    assert frame.layer.fillna("none").tolist() == ["=timed\udcff", "", "none"]
    elsewhere = Recording(Environment("Z80"), convolutions=rows).to_pandas()
    assert elsewhere.floor_us.isna().all() and elsewhere.step_share.isna().all()


def test_work_beyond_64_bits_is_kept():
    vast = Problem((1, 2**10, 2**29), (2**10, 2**10, 2**20))
    frame = Recording(convolutions=[Convolution("a", vast, "cudnn", None, 1)]).to_pandas()
    assert frame.flops[0] == pytest.approx(2.0**70, rel=0.01)


def test_without_pandas_the_remedy_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "pandas", None)
    with pytest.raises(convscope.Error, match="pip install pandas"):
        Recording().to_pandas()


@pytest.mark.parametrize("path", [TRACE, *(SAMPLES / f"recording-{n}.json" for n in ("1", "1e"))])
def test_explain_gives_what_the_command_prints(cli, path):
    explanation = convscope.explain(path)
    assert explanation.to_dict() == json.loads(cli("explain", "--json", path)[1])
    assert f"{explanation}\n" == cli("explain", path)[1]
    assert convscope.explain(convscope.load(path)) == explanation


def test_an_explanations_groups_sort_and_filter():
    explanation = convscope.explain(TRACE)
    assert "1 of 5 rows contain 'g16'" in explanation.to_text(filter="g16")
    step = explanation.step
    assert explanation.to_pandas().step_share.sum() == pytest.approx(
        step.convolution_us / step.wall_us
    )


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("train.py", "is a script"),
        (SAMPLES / "picks-1.json", "is a picks file"),
        (convscope.Picks(), "not Picks"),
        ("missing.json", "Cannot read"),
    ],
)
def test_explain_says_what_it_takes(given, message):
    with pytest.raises(InputError, match=message):
        convscope.explain(given)


def test_a_saved_file_is_explained_and_drawn_without_torch_or_pandas():
    program = (
        "import sys; sys.modules.update(torch=None, pandas=None); import convscope;"
        "print(convscope.explain(sys.argv[1])); convscope.load(sys.argv[1]).to_html();"
        "assert 'convscope.native' not in sys.modules"
    )
    text = subprocess.check_output([sys.executable, "-c", program, TRACE], text=True)
    assert text.startswith("Convolutions take 14.44 ms")
