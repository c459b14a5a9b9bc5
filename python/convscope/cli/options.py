"""Options that several commands share."""

from __future__ import annotations

import dataclasses
import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, get_type_hints

from typer import Argument, Option

from convscope.errors import InputError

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
File = Annotated[Path | None, Argument(help="The same as --problems.")]
Follow = Annotated[bool, Option("--follow", help="Print each pick as it is made.")]
Benchmark = Annotated[bool, Option("--benchmark", help="Turn PyTorch's autotuner on.")]


def with_groups(command: Callable[..., Any]) -> Callable[..., Any]:
    """Lets a command take a dataclass of options: Typer sees its fields as options of their own."""
    # On Python 3.10, get_type_hints would hide an option whose default is None in an Optional.
    hints = inspect.get_annotations(command, eval_str=True)
    groups: dict[str, Any] = {
        name: hint for name, hint in hints.items() if dataclasses.is_dataclass(hint)
    }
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


def check_output(output: Path | None, kind: str, *inputs: Path | None) -> None:
    """Before the work, so that none is lost. `kind` is that of the file to be written."""
    from convscope.values.files import check_replaceable, check_writable

    if output is None:
        return
    check_writable(output)
    if any(path and path.exists() and output.exists() and path.samefile(output) for path in inputs):
        raise InputError(f"{output} is this command's input. Choose another output file.")
    check_replaceable(output, kind)
