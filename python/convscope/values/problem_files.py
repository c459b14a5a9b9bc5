"""Problems from wherever users keep them: JSON, CSV, a recording, or a Python list."""

from __future__ import annotations

import csv
import io
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from convscope.errors import InputError
from convscope.values import files, schema
from convscope.values.environment import Environment
from convscope.values.problem import FIELDS, Problem, canonical, field_name
from convscope.values.recording import Convolution, Recording

MOST_PROBLEMS = 100_000
DEEPBENCH_COLUMNS = {"n", "c", "h", "w", "k", "r", "s"}
DEEPBENCH_OPTIONAL = {"pad_h", "pad_w", "stride_h", "stride_w"}
PROBLEM_COLUMNS = {*FIELDS, "alignments"}
LINES_BEFORE_HEADER = 20

Source = Problem | Recording | files.PathLike | Iterable[Problem]


@dataclass
class Job:
    """A problem, with what its source knows about it."""

    problem: Problem
    calls: int = 1
    rows: list[Convolution] = field(default_factory=list)


@dataclass
class Workload:
    jobs: list[Job]
    observed_on: Environment | None = None
    notes: list[str] = field(default_factory=list)


def _find_header(text: str, path: files.PathLike) -> tuple[str, int, list[str]]:
    """The separator, the number of rows up to and including the header, and its columns."""
    for separator in ",;\t|":
        rows = csv.reader(
            io.StringIO(text, newline=None), delimiter=separator, skipinitialspace=True
        )
        for count, row in zip(range(1, LINES_BEFORE_HEADER), rows, strict=False):
            columns = [field_name(cell) for cell in row]
            if {"input", "weight"} <= set(columns) or set(columns) >= DEEPBENCH_COLUMNS:
                return separator, count, columns
    raise InputError(
        f"{path} is not JSON, and has no CSV header with input and weight, or with n,c,h,w,k,r,s."
    )


def _from_deepbench(cells: dict[str, str]) -> dict[str, Any]:
    if missing := sorted(DEEPBENCH_COLUMNS - set(cells)):
        raise InputError(f"{', '.join(missing)} must be filled in.")
    rest = {k: v for k, v in cells.items() if k not in DEEPBENCH_COLUMNS | DEEPBENCH_OPTIONAL}
    shapes = {
        "input": [cells[key] for key in "nchw"],
        "weight": [cells[key] for key in "kcrs"],
        "padding": [cells.get("pad_h", 0), cells.get("pad_w", 0)],
        "stride": [cells.get("stride_h", 1), cells.get("stride_w", 1)],
    }
    return shapes | rest


def _csv_problems(text: str, path: files.PathLike) -> list[Problem]:
    separator, skipped, columns = _find_header(text, path)
    deepbench = "input" not in columns
    known = PROBLEM_COLUMNS | (DEEPBENCH_COLUMNS | DEEPBENCH_OPTIONAL if deepbench else set())
    named = [column for column in columns if column]
    if len(set(named)) < len(named):
        raise InputError(f"{path} has two columns of the same name.")
    # Our own CSV output has more columns. Elsewhere an unknown one is likely a misspelling.
    if not {"algorithm", "id"} & set(named) and (unknown := sorted(set(named) - known)):
        listed = ", ".join(name.rstrip("_") for name in FIELDS)
        raise InputError(f"{path} has an unknown column {unknown[0]!r}. Problems have: {listed}.")
    problems = []
    rows = csv.reader(io.StringIO(text, newline=None), delimiter=separator, skipinitialspace=True)
    for number, row in enumerate(rows, 1):
        cells = [cell.strip() for cell in row]
        if number <= skipped or not any(cells) or list(map(field_name, cells)) == columns:
            continue
        if cells[0].startswith("#") and not any(cells[1:]):
            continue
        try:
            if any(cells[len(columns) :]):
                raise InputError(
                    "it has more cells than the header. Quote shapes that hold commas."
                )
            if len(cells) < len(named):
                raise InputError("it has fewer cells than the header; the file may be cut short.")
            given = {k: v for k, v in zip(columns, cells, strict=False) if v and k in known}
            problems.append(Problem.from_dict(_from_deepbench(given) if deepbench else given))
        except InputError as error:
            raise InputError(f"{path}, line {rows.line_num}: {error}") from None
    return problems


def _check_count(count: int, path: files.PathLike) -> None:
    if count > MOST_PROBLEMS:
        raise InputError(f"{path} holds more than the limit of {MOST_PROBLEMS:,} problems.")


def read_problem_file(path: files.PathLike) -> list[Problem] | Recording:
    text = files.read_text(path)
    if not text.lstrip().startswith(("[", "{")):
        _check_count(text.count("\n") - LINES_BEFORE_HEADER, path)
        try:
            return _csv_problems(text, path)
        except csv.Error as error:
            raise InputError(f"{path} is not valid CSV: {error}.") from None
    data = files.parse_json(text, path)
    if schema.kind_of(data):
        return schema.from_document(Recording, "recording", data, path)
    items = data if isinstance(data, list) else [data]
    _check_count(len(items), path)
    return [
        schema.from_data(Problem, item, f"{path}, problem {i}") for i, item in enumerate(items, 1)
    ]


def _recorded_workload(recording: Recording, cpu_rows: bool) -> Workload:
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
    observed_on = recording.environment if recording.basis == "observed" else None
    return Workload(list(jobs.values()), observed_on, notes)


def workload(source: Source | Workload, cpu_rows: bool = False) -> Workload:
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
    if not work.jobs:
        where = source if isinstance(source, str | os.PathLike) else "The source"
        raise InputError(f"{where} holds no problems.")
    return work
