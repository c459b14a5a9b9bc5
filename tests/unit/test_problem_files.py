"""Files as people type and save them: problem CSV and JSON, recordings and picks."""

import json

import pytest

from convscope.errors import InputError
from convscope.picks.file import Picks
from convscope.report import saved
from convscope.results.problem_files import workload
from convscope.results.recording import Recording
from convscope.rows.row import Convolution
from convscope.values.environment import Environment
from convscope.values.problem import Problem

PROBLEMS = [
    Problem((8, 3, 32, 48), (16, 3, 5, 7), stride=(2, 1), padding=(2, 3), dtype="float16"),
    Problem((4, 16, 9, 9), (24, 16, 1, 1)),
]
COLUMNS = (
    "input,weight,stride,padding,dtype\n"
    "8x3x32x48,16x3x5x7,2x1,2x3,float16\n"
    "4x16x9x9,24x16x1x1,1,0,float32\n"
)
DEEPBENCH = (
    "n,c,h,w,k,r,s,pad_h,pad_w,stride_h,stride_w,dtype\n"
    "8,3,32,48,16,5,7,2,3,2,1,float16\n"
    "4,16,9,9,24,1,1,0,0,1,1,float32\n"
)
RECORDING = Recording(
    Environment("NVIDIA H200", 91900),
    convolutions=[
        Convolution(f"café{i}", problem, "cudnn", "eng4", 3) for i, problem in enumerate(PROBLEMS)
    ],
)
PICKS = Picks.from_recording(RECORDING)


def each_line(change):
    return lambda text: "".join(change(line) + "\n" for line in text.splitlines())


ENCODINGS = {
    "clean": lambda text: text,
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "cp1252": lambda text: text.encode("cp1252"),
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "blank lines": lambda text: "\n" + text.replace("\n", "\n\n"),
    "no last newline": str.rstrip,
}
TABLES = {
    "semicolons": lambda text: text.replace(",", ";"),
    "tabs": lambda text: text.replace(",", "\t"),
    "separator line": lambda text: "sep=;\n" + text.replace(",", ";"),
    "upper case": str.upper,
    "title": lambda text: "Shapes, März\n\n" + text,
    "empty rows": lambda text: text.replace("\n", "\n,,,,\n"),
    "comment": lambda text: text + "# the end\n",
    "padded quotes": each_line(lambda line: '"' + line.replace(",", '" , "') + '"'),
    "margins": each_line(lambda line: f",{line},"),
    "pandas index": each_line(lambda line: f"{'7' * line[0].isdigit()},{line}"),
    "remarks": each_line(lambda line: line + ",Remarks"),
}


@pytest.fixture
def file(tmp_path):
    def write(content):
        path = tmp_path / "given"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write


def problems(path):
    return [job.problem for job in workload(path).jobs]


def as_json(data):
    return json.dumps(data, indent=1, ensure_ascii=False)


def refusal(load, path):
    with pytest.raises(InputError) as caught:
        load(path)
    assert str(caught.value).startswith(str(path))
    assert "\n" not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize("text", [COLUMNS, DEEPBENCH], ids=["columns", "deepbench"])
@pytest.mark.parametrize("variant", ENCODINGS | TABLES)
def test_ordinary_csv_reads_like_the_clean_file(file, text, variant):
    assert problems(file((ENCODINGS | TABLES)[variant](text))) == PROBLEMS


@pytest.mark.parametrize("variant", ENCODINGS)
def test_ordinary_json_reads_like_the_clean_file(file, variant):
    def varied(data):
        return file(ENCODINGS[variant](as_json(data)))

    assert problems(varied([problem.to_dict() for problem in PROBLEMS])) == PROBLEMS
    assert problems(varied(RECORDING.to_dict())) == PROBLEMS
    assert Recording.load(varied(RECORDING.to_dict())) == RECORDING
    assert set(Picks.load(varied(PICKS.to_dict()))) == set(PICKS)


@pytest.mark.parametrize("result", [RECORDING, PICKS], ids=["recording", "picks"])
def test_our_own_csv_reads_back(file, result):
    assert problems(file(result.to_csv())) == PROBLEMS


def test_quoted_cells_hold_commas_and_lines(file):
    [problem] = problems(file('input,weight,note\n"4, 16, 9, 9","(24,16,1,1)","a\nb"'))
    assert (problem, problem.note) == (PROBLEMS[1], "a\nb")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        (b"PK\3\4\0\0", "not a text file"),
        ("input,weight\n", "holds no problems"),
        ("a,b\n1,2\n", "no CSV header"),
        (COLUMNS[:-12], "line 3: it has fewer cells"),
        (",input,weight,stride\n,1x1x9,1x1x3\n", "line 2: it has fewer cells"),
        ("input,weight\n1,1,9,1,1,3\n", "line 2: it has a cell under no heading"),
        ("input,weight,padding,\n1x1x9x9,1x1x3x3,1,2\n", "line 2: it has a cell under no heading"),
        ('input,weight,note\n1x1x9,1x1x3,"a\n1x1x8,1x1x3,b\n', "line 2: a quote is never closed"),
        (COLUMNS.replace("stride", "strides"), "unknown column 'strides'"),
        ("id,input,weight,strides\n1,1x1x9,1x1x3,2\n", "unknown column 'strides'"),
        (COLUMNS.replace("stride", "Padding"), "two columns named 'padding'"),
        (COLUMNS.replace("2x1", "n/a"), "line 2: stride must be whole numbers, not 'n/a'"),
        (DEEPBENCH.replace("48", "#REF!"), "line 2: w must be whole numbers"),
        (DEEPBENCH.replace("48", "1.2E+03"), "line 2: w must be whole numbers"),
        (DEEPBENCH.replace("48", ""), "line 2: w must be filled in"),
        (DEEPBENCH.replace("2,1,f", "2,,f"), "line 2: stride_h and stride_w must both"),
        ("n,c,h,w,k,r,s,pad_h\n1,1,9,9,1,3,3,1\n", "line 2: pad_h and pad_w must both"),
        ("n,c,h,w,k,r,s,pad_h,pad_w,padding\n1,1,9,9,1,3,3,1,1,2\n", "but not both"),
        ("n,c,h,w,k,r,s,weight\n1,1,9,9,1,3,3,1x1x5x5\n", "unknown column 'weight'"),
        ('[{"input": [1, 1, 9], "weight": [1, 1', "not valid JSON"),
        ('{"input": "1x1x9", "weight": "1x1x3", "stride": 1, "stride": 2}', "'stride' twice"),
        ('[{"input": "1x1x9", "weight": "1x1x3"}, {"input": "1x1x9"}]', "problem 2: A problem"),
        ('[{"input": [1, 1, NaN], "weight": [1, 1, 3]}]', "problem 1: input must be whole"),
        (as_json(PICKS.to_dict()), "is a picks file"),
    ],
    ids=lambda value: repr(value)[:40],
)
def test_damaged_problem_file_names_the_cause(file, content, message):
    assert message in refusal(workload, file(content))


@pytest.mark.parametrize(
    ("result", "old", "new", "message"),
    [
        (RECORDING, '"calls": 3', '"calls": "x"', "got `str` - at `$.convolutions[0].calls`"),
        (RECORDING, '"calls": 3', '"calls": 3.5', "got `float` - at `$.convolutions[0].calls`"),
        (RECORDING, '"calls": 3,', "", "field `calls` - at `$.convolutions[0]`"),
        (RECORDING, "0.0", "NaN", "`$.convolutions[0].tuning_seconds` is out of range"),
        (RECORDING, "float16", "int8", "not 'int8'. - at `$.convolutions[0].problem`"),
        (RECORDING, '"convolutions"', '"Convolutions"', "should probably be 'convolutions'"),
        (RECORDING, '"format": 1', '"format": 2', "newer than this convscope"),
        (RECORDING, '"format": 1', '"format": NaN', "no valid format number"),
        (PICKS, '"environments"', '"environment"', "should probably be 'environments'"),
        (PICKS, '"source"', '"layers": "stem", "source"', "should probably be 'layer'"),
        (PICKS, '"source"', '"algorithm": "eng5", "source"', "'algorithm' twice"),
        (PICKS, "eng4", "engine four", "is not an algorithm"),
    ],
    ids=lambda value: value if isinstance(value, str) else type(value).__name__,
)
def test_damaged_saved_file_names_the_cause(file, result, old, new, message):
    path = file(as_json(result.to_dict()).replace(old, new))
    assert message in refusal(type(result).load, path)
    assert message in refusal(saved.load, path)


@pytest.mark.parametrize("result", [RECORDING, PICKS], ids=["recording", "picks"])
def test_saved_file_cut_short_anywhere_is_refused(file, result):
    content = json.dumps(result.to_dict(), ensure_ascii=False).encode()
    for length in range(0, len(content), 7):
        refusal(type(result).load, file(content[:length]))


def test_whole_numbers_with_a_point_and_added_keys_are_accepted(file):
    data = json.loads(as_json(RECORDING.to_dict()), parse_int=float) | {"host": "node7"}
    loaded = Recording.load(file(as_json(data)))
    assert as_json(loaded.to_dict()) == as_json(RECORDING.to_dict())


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_name_of_symbols_is_read_as_it_was_written(tmp_path, encoding):
    name = "µs ± ü" if encoding == "cp1252" else "b→±层µs"
    (tmp_path / "p.csv").write_text(f"name,input,weight\n{name},1x2x3x3,1x2x1x1\n", encoding)
    assert [job.problem.name for job in workload(tmp_path / "p.csv").jobs] == [name]


@pytest.mark.parametrize("label", ["Total", "GRAND TOTAL:", "Sum", "Average", "Mean (2 rows)"])
@pytest.mark.parametrize(
    "table",
    [
        DEEPBENCH + "{},19,41,57,40,6,8,2,3,3,2,\n",
        DEEPBENCH + "{}\n",
        "name," + DEEPBENCH.replace("\n", "\na,") + "12,19,41,57,40,6,8,2,3,3,2,\n",
        COLUMNS + "{},,1,0,\n",
    ],
)
def test_a_summary_row_is_no_problem(file, label, table):
    text = table.replace("a,12,", "{},12,").format(label)
    assert [job.problem for job in workload(file(text)).jobs] == PROBLEMS


def test_a_problem_with_shapes_may_have_any_name(file):
    [job] = workload(file("name,input,weight\nmean,1x8x9,8x8x3\n")).jobs
    assert job.problem.name == "mean"


def test_a_header_wider_than_a_spreadsheet_is_refused(file):
    with pytest.raises(InputError, match="16,384 columns"):
        workload(file("input,weight," + ",".join(map(str, range(60_000))) + ",7\n"))
