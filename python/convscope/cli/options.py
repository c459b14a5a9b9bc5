"""Options that several commands share."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, get_type_hints

from typer import Option

from convscope.errors import InputError

if TYPE_CHECKING:
    from convscope.values.problem import Problem
    from convscope.values.problem_files import Workload
    from convscope.values.table import Result

Device = Annotated[str | None, Option(help="A GPU's number, or cpu.")]
MaxWorkspace = Annotated[
    str | None, Option(metavar="SIZE", help="Workspace limit, such as 256MiB.")
]
Cold = Annotated[bool, Option("--cold", help="Evict L2 before each timed launch.")]
TimeLimit = Annotated[float, Option(help="Seconds for each problem; no candidate starts later.")]
HangTimeout = Annotated[float, Option(help="Seconds after which a candidate counts as hung.")]
Output = Annotated[Path | None, Option("--output", "-o", help="Save the result to this JSON file.")]
ProblemFile = Annotated[
    Path | None, Option("--problems", help="A JSON list, a CSV file or a recording.")
]
Benchmark = Annotated[bool, Option("--benchmark", help="Turn PyTorch's autotuner on.")]


@dataclass
class Printing:
    json: Annotated[bool, Option("--json", help="Print only JSON.")] = False
    csv: Annotated[bool, Option("--csv", help="Print only CSV.")] = False

    def __post_init__(self) -> None:
        if self.json and self.csv:
            raise InputError("Choose one of --json and --csv.")

    def show(self, result: Result) -> None:
        from convscope.values.files import dump_json

        if self.csv:
            sys.stdout.write(result.to_csv())
        else:
            print(dump_json(result.to_dict(), depth=4) if self.json else result)


@dataclass
class ProblemFlags:
    input: Annotated[str | None, Option(metavar="N,C,H,W", help="The input's shape.")] = None
    weight: Annotated[
        str | None, Option(metavar="K,C,R,S", help="The weight's shape, as torch has it.")
    ] = None
    stride: Annotated[str | None, Option(help="One number, or one for each axis.")] = None
    padding: Annotated[str | None, Option(help="Likewise, or 'same'.")] = None
    dilation: str | None = None
    groups: str | None = None
    transposed: Annotated[bool, Option("--transposed")] = False
    output_padding: str | None = None
    dtype: Annotated[
        str | None, Option(help="float32 (default), float16, bfloat16 or float64.")
    ] = None
    layout: Annotated[str | None, Option(help="contiguous (default) or channels_last.")] = None
    alignment: Annotated[str | None, Option(help="Of the tensors' addresses, in bytes (32).")] = (
        None
    )
    deterministic: Annotated[bool, Option("--deterministic")] = False
    no_tf32: Annotated[bool, Option("--no-tf32", help="Keep float32 off the tensor cores.")] = False
    pass_: Annotated[
        str | None,
        Option("--pass", help="forward (default), backward_data, backward_filter or all."),
    ] = None

    def given(self) -> dict[str, Any]:
        values = {k: v for k, v in dataclasses.asdict(self).items() if v not in (None, False)}
        return values | ({"allow_tf32": False} if values.pop("no_tf32", False) else {})

    def problem(self) -> Problem:
        from convscope.values.problem import Problem

        if not (self.input and self.weight):
            raise InputError(
                "Give a problem with --input and --weight, "
                "such as --input 8,3,224,224 --weight 64,3,7,7."
            )
        return Problem(**self.given())

    def workload(self, path: Path | None, cpu_rows: bool = False) -> Workload:
        """From the flags, or from a file, in whose problems the flags then replace their fields."""
        from convscope.features.scope import parse_passes
        from convscope.values.problem_files import Job, Workload, workload

        changes = self.given()
        passes = parse_passes(changes.pop("pass_")) if self.pass_ else ()
        if path is None:
            work = Workload([Job(dataclasses.replace(self, pass_=None).problem())])
        elif self.input or self.weight:
            raise InputError("Give a file of problems, or --input and --weight, but not both.")
        else:
            work = workload(path, cpu_rows)
        if not changes and not passes:
            return work
        if work.jobs[0].rows:  # a recording has its passes already, so --pass selects among them
            jobs = [job for job in work.jobs if not passes or job.problem.pass_ in passes]
            if not jobs:
                raise InputError(f"{path} has no {self.pass_} pass.")
        else:
            jobs = [
                Job(j.problem.replace(pass_=name))
                for j in work.jobs
                for name in passes or [j.problem.pass_]
            ]
        if changes and path:
            jobs = [Job(job.problem.replace(**changes), job.calls, job.rows) for job in jobs]
            return Workload(jobs, None, work.notes)
        return Workload(jobs, work.observed_on, work.notes)


def with_groups(command: Callable[..., Any]) -> Callable[..., Any]:
    """Lets a command take a dataclass of options: Typer sees its fields as options of their own."""
    hints = get_type_hints(command, include_extras=True)
    groups = {name: hint for name, hint in hints.items() if hint in (Printing, ProblemFlags)}
    parameters = []
    for name, parameter in inspect.signature(command).parameters.items():
        members = (
            inspect.signature(groups[name]).parameters.values() if name in groups else [parameter]
        )
        types = get_type_hints(groups[name], include_extras=True) if name in groups else hints
        parameters += [m.replace(kind=m.KEYWORD_ONLY, annotation=types[m.name]) for m in members]

    @functools.wraps(command)
    def flattened(**values: Any) -> Any:
        for name, group in groups.items():
            values[name] = group(**{f.name: values.pop(f.name) for f in dataclasses.fields(group)})
        return command(**values)

    flattened.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    flattened.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return flattened


def one_file(argument: Path | None, option: Path | None) -> Path | None:
    if argument and option:
        raise InputError("Give the file once: as an argument, or with --problems.")
    return argument or option


def check_output(output: Path | None, *inputs: Path | None) -> None:
    """Before the work, so that none is lost."""
    from convscope.values.files import check_writable

    if output is None:
        return
    check_writable(output)
    if any(path and path.exists() and output.exists() and path.samefile(output) for path in inputs):
        raise InputError(f"{output} is this command's input. Choose another output file.")
