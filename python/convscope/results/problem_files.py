"""Problems from wherever users keep them: JSON, CSV, a recording, or a Python list."""

from __future__ import annotations

import csv
import io
import itertools
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from convscope.errors import InputError, as_input_error
from convscope.results.recording import Recording, recording_from_document
from convscope.rows.row import Convolution
from convscope.traces.stream import is_trace
from convscope.values import files, schema
from convscope.values.environment import Environment
from convscope.values.floor import Ceilings, floor
from convscope.values.ids import AlgorithmId
from convscope.values.problem import FIELDS, Problem, canonical, field_name, whole_numbers
from convscope.values.words import FUSED, Basis

MOST_PROBLEMS = 100_000
DEEPBENCH_COLUMNS = {"n", "c", "h", "w", "k", "r", "s"}
DEEPBENCH_PAIRS = {"padding": ("pad_h", "pad_w"), "stride": ("stride_h", "stride_w")}
DEEPBENCH_OPTIONAL = {column for pair in DEEPBENCH_PAIRS.values() for column in pair}
PROBLEM_COLUMNS = {*FIELDS, "alignments"}
SHAPES = ("input", "weight")
TEXT_COLUMNS = {"name", "note"}
IGNORED_COLUMNS = {"id", "algorithm", "comment", "comments", "description", "notes", "remarks"}
LINES_BEFORE_HEADER = 20
MOST_COLUMNS = 16_384  # as in a spreadsheet
SUMMARY_LABEL = re.compile(
    r"(.* )?(sub-?)?totals?([ :(].*)?|(sum|average|avg|(geo)?mean|median)s?[.:]?( ?\(.*| of .*)?",
    re.I,
)
# Only their ratio matters here, and it is much the same on every recent GPU.
TYPICAL_CEILINGS = Ceilings(tflops=400, gbps=3000)

Source = Problem | Recording | files.PathLike | Iterable[Problem]


@dataclass
class Job:
    """A problem, with what its source knows about it."""

    problem: Problem
    calls: int = 1
    rows: list[Convolution] = field(default_factory=list)
    # For a form that compiled code will ask for: the eager problem, whose rows these are.
    eager: Job | None = None

    def weight_us(self) -> float:
        """All its calls' time where the source has it, and otherwise a guess that can rank jobs."""
        if timed := [row.calls * row.device_us for row in self.rows if row.device_us]:
            return sum(timed)
        return self.calls * floor(self.problem, TYPICAL_CEILINGS).time_us

    def layers(self) -> list[str]:
        return list(dict.fromkeys(row.layer for row in self.rows if row.layer))

    def algorithms(self) -> Counter[AlgorithmId]:
        """The calls of each algorithm that is known to have run it."""
        calls: Counter[AlgorithmId] = Counter()
        for row in () if self.eager else self.rows:
            if row.algorithm and row.backend != FUSED:
                calls[row.algorithm] += row.calls
        return calls


@dataclass
class Workload:
    jobs: list[Job]
    observed_on: Environment | None = None
    notes: list[str] = field(default_factory=list)
    steps: int = 0  # that the calls were counted over, if known


def _find_header(text: str, path: files.PathLike) -> tuple[str, int, list[str]]:
    """The separator, the number of rows up to and including the header, and its columns."""
    for separator in ",;\t|":
        rows = csv.reader(
            io.StringIO(text, newline=None), delimiter=separator, skipinitialspace=True
        )
        for count, row in zip(range(1, LINES_BEFORE_HEADER), rows, strict=False):
            if len(row) > MOST_COLUMNS:
                raise InputError(f"{path} has more than the limit of {MOST_COLUMNS:,} columns.")
            columns = [field_name(cell) for cell in row]
            if {"input", "weight"} <= set(columns) or set(columns) >= DEEPBENCH_COLUMNS:
                return separator, count, columns
    raise InputError(
        f"{path} is not JSON, which starts with [ or {{, and has no CSV header with input and "
        "weight, or with n,c,h,w,k,r,s."
    )


def _rows(text: str, separator: str, path: files.PathLike) -> Iterator[tuple[int, list[str]]]:
    """Each row's first line and its cells."""
    # The csv module's strict mode would also refuse a space after a closing quote. Instead the
    # text gets a blank last line, which only an open quote can swallow.
    lines = io.StringIO(text + "\n\n", newline=None).readlines()
    rows = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    line = 1
    for row in rows:
        if row and rows.line_num == len(lines):
            raise InputError(f"{path}, line {line}: a quote is never closed.")
        yield line, [cell.strip() for cell in row]
        line = rows.line_num + 1


def _from_deepbench(cells: dict[str, str]) -> dict[str, Any]:
    if missing := sorted(DEEPBENCH_COLUMNS - set(cells)):
        raise InputError(f"{', '.join(missing)} must be filled in.")

    def numbers(columns: Iterable[str]) -> list[int]:
        return [whole_numbers(column, [cells[column]], 0)[0] for column in columns]

    given: dict[str, Any] = {k: v for k, v in cells.items() if k in PROBLEM_COLUMNS}
    given |= {"input": numbers("nchw"), "weight": numbers("kcrs")}
    for name, (height, width) in DEEPBENCH_PAIRS.items():
        if (height in cells) != (width in cells):
            raise InputError(f"{height} and {width} must both be filled in, or neither.")
        if height in cells:
            if name in cells:
                raise InputError(f"give {name}, or {height} and {width}, but not both.")
            given[name] = numbers((height, width))
    return given


def _columns_to_read(columns: list[str], deepbench: bool, path: files.PathLike) -> set[str]:
    named = [column for column in columns if column]
    if len(set(named)) < len(named):
        repeated = Counter(named).most_common(1)[0][0].rstrip("_")
        raise InputError(f"{path} has two columns named {repeated!r}.")
    known = PROBLEM_COLUMNS
    if deepbench:
        known = known - {"input", "weight"} | DEEPBENCH_COLUMNS | DEEPBENCH_OPTIONAL
    # An unknown column may be a misspelling, unless every field has one, as in our own CSV output.
    unknown = sorted(set(named) - known - IGNORED_COLUMNS)
    if unknown and not set(FIELDS) - TEXT_COLUMNS - {"bias"} <= set(named):
        listed = ", ".join(sorted(name.rstrip("_") for name in known - {"alignments"}))
        raise InputError(f"{path} has an unknown column {unknown[0]!r}. Known are: {listed}.")
    return known


def _is_summary(cells: list[str], row: dict[str, str]) -> bool:
    """Such as a spreadsheet's Total. Shapes cannot be summed, so a row that has one is none."""
    labels = (next(filter(None, cells)), *(row.get(column, "") for column in ("name", "id")))
    has_shape = any(len(re.findall(r"\d+", row.get(name, ""))) > 2 for name in SHAPES)
    return not has_shape and any(map(SUMMARY_LABEL.fullmatch, labels))


def _csv_problems(text: str, path: files.PathLike) -> list[Problem]:
    separator, skipped, columns = _find_header(text, path)
    deepbench = not {"input", "weight"} <= set(columns)
    known = _columns_to_read(columns, deepbench, path)
    # Unnamed columns before the first named one are a margin, or the index that pandas writes.
    named = [place for place, column in enumerate(columns) if column]
    problems = []
    for line, cells in itertools.islice(_rows(text, separator, path), skipped, None):
        if not any(cells) or list(map(field_name, cells)) == columns:
            continue
        if cells[0].startswith("#") and not any(cells[1:]):
            continue
        row = dict(zip(columns, cells, strict=False))
        if _is_summary(cells, row):
            continue
        with as_input_error(f"{path}, line {line}", InputError):
            headed = itertools.zip_longest(columns[named[0] :], cells[named[0] :])
            if any(cell and not column for column, cell in headed):
                raise InputError("it has a cell under no heading. Quote shapes that hold commas.")
            if len(cells) <= named[-1]:
                raise InputError("it has fewer cells than the header; the file may be cut short.")
            given = {k: v for k, v in row.items() if v and k in known}
            problems.append(Problem.from_dict(_from_deepbench(given) if deepbench else given))
    return problems


def _check_count(count: int, path: files.PathLike) -> None:
    if count > MOST_PROBLEMS:
        raise InputError(f"{path} holds more than the limit of {MOST_PROBLEMS:,} problems.")


def read_problem_file(path: files.PathLike) -> list[Problem] | Recording:
    if is_trace(path):
        return Recording.load(path)
    text = files.read_text(path)
    if not text.lstrip().startswith(("[", "{")):
        _check_count(text.count("\n") - LINES_BEFORE_HEADER, path)
        with as_input_error(f"{path} is not valid CSV", csv.Error):
            return _csv_problems(text, path)
    data = files.parse_json(text, path)
    if schema.kind_of(data):
        return recording_from_document(data, path)
    items = data if isinstance(data, list) else [data]
    _check_count(len(items), path)
    problems = []
    for number, item in enumerate(items, 1):
        with as_input_error(f"{path}, problem {number}", InputError):
            problems.append(Problem.from_dict(item))
    return problems


def _recorded_workload(recording: Recording, cpu_rows: bool) -> Workload:
    if recording.unshaped and not recording.convolutions:
        raise InputError(" ".join(["This trace gives no problems.", *recording.notes[:1]]))
    rows = [row for row in recording if row.problem.input[0]]
    # Convolutions that ran on the CPU beside a GPU job, in a data loader say, are not its problems.
    on_gpu = [row for row in rows if row.device != "cpu"]
    kept = rows if cpu_rows or not on_gpu else on_gpu
    jobs: dict[Problem, Job] = {}
    for row in kept:
        problem = canonical(row.problem)
        job = jobs.setdefault(problem, Job(problem, 0))
        job.calls += row.calls
        job.rows.append(row)
    left_out = len(recording) - len(kept)
    notes = [f"Left out {left_out} rows with empty batches or on the CPU."] if left_out else []
    observed_on = recording.environment if recording.basis == Basis.OBSERVED else None
    return Workload(list(jobs.values()), observed_on, notes, recording.steps)


def workload(
    source: Source | Workload, cpu_rows: bool = False, may_be_empty: bool = False
) -> Workload:
    """Problems stay in the order given. A recording gives each distinct problem once."""
    if isinstance(source, Workload):
        return source
    found: Any = read_problem_file(source) if isinstance(source, str | os.PathLike) else source
    if isinstance(found, Recording):
        work = _recorded_workload(found, cpu_rows)
    else:
        single = isinstance(found, Problem) or (isinstance(found, Mapping) and "input" in found)
        if not single and not isinstance(found, Iterable):
            raise InputError(
                f"Expected a Problem, a Recording or a file, not {type(found).__name__}."
            )
        items = [found] if single else found
        work = Workload([Job(p if isinstance(p, Problem) else Problem.from_dict(p)) for p in items])
    if not work.jobs and not may_be_empty:
        where = source if isinstance(source, str | os.PathLike) else "The source"
        raise InputError(f"{where} holds no problems.")
    return work
