"""Options that several commands share."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TypeVar

from typer import Option

from convscope.errors import InputError
from convscope.values import defaults

if TYPE_CHECKING:
    from convscope.results.candidates import CandidateLists, Candidates

T = TypeVar("T")
Device = Annotated[str | None, Option(help="A GPU's number, or cpu.")]
MaxWorkspace = Annotated[
    str | None, Option(metavar="SIZE", help="Workspace limit, such as 256MiB.")
]
Cold = Annotated[bool, Option("--cold", help="Evict L2 before each timed launch.")]
TimeLimit = Annotated[float, Option(help="Seconds for each problem; no candidate starts later.")]
Output = Annotated[Path | None, Option("--output", "-o", help="Save the result to this JSON file.")]
Follow = Annotated[bool, Option("--follow", help="Print each pick as it is made.")]
Benchmark = Annotated[bool, Option("--benchmark", help="Turn PyTorch's autotuner on.")]


@dataclass
class TimingOptions:
    """Named as the arguments of `find` and `compare`."""

    cold: Cold = False
    max_workspace: MaxWorkspace = None
    hang_timeout: Annotated[
        float, Option(help="Seconds after which a candidate counts as hung.")
    ] = defaults.HANG_SECONDS
    device: Device = None


def each_until_interrupted(
    work: Iterable[T], answer: Callable[[T], Candidates], description: str
) -> CandidateLists:
    from convscope.progress import progress
    from convscope.results.candidates import CandidateLists
    from convscope.values.table import Interrupted

    lists = CandidateLists([])
    try:
        for problem in progress(list(work), description):
            lists.results.append(answer(problem))
    except KeyboardInterrupt:
        if lists.results:
            raise Interrupted(lists) from None
        raise
    return lists


def check_output(output: Path | None, kind: str, *inputs: Path | None) -> None:
    """Before the work, so that none is lost. `kind` is that of the file to be written."""
    from convscope.values.files import check_replaceable, check_writable

    if output is None:
        return
    check_writable(output)
    if any(path and os.path.realpath(path) == os.path.realpath(output) for path in inputs):
        raise InputError(f"{output} is this command's input. Choose another output file.")
    check_replaceable(output, kind)
