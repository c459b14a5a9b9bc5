"""The options that spell out a problem."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from convscope.errors import InputError
from convscope.values.device import CPU

if TYPE_CHECKING:
    from convscope.results.problem_files import Workload
    from convscope.values.problem import Problem

Problems = Annotated[Path | None, Option(help="A JSON list, a CSV file or a recording.")]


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
    bias: Annotated[
        bool, Option("--bias", help="Add one, or in backward_filter make its gradient too.")
    ] = False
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

    def workload(
        self, path: Path | None, device: str | None, may_be_empty: bool = False
    ) -> Workload:
        """From the flags, or from a file, in whose problems the flags then replace their fields."""
        from convscope.bench.client import device_index
        from convscope.blocks.scope import parse_passes
        from convscope.results.problem_files import Job, Workload, workload

        changes = self.given()
        passes = parse_passes(changes.pop("pass_")) if self.pass_ else ()
        if path is None:
            work = Workload([Job(dataclasses.replace(self, pass_=None).problem())])
        elif self.input or self.weight:
            raise InputError("Give a file of problems, or --input and --weight, but not both.")
        else:
            work = workload(path, device_index(device) == CPU, may_be_empty)
        if not work.jobs or (not changes and not passes):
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


@dataclass
class ProblemFile:
    file: Annotated[Path | None, Argument(help="The same as --problems.")] = None
    problems: Problems = None

    @property
    def path(self) -> Path | None:
        if self.file and self.problems:
            raise InputError("Give the file once: as an argument, or with --problems.")
        return self.file or self.problems
