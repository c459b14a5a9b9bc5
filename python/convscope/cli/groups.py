"""Lets a command take a dataclass of options, whose fields Typer sees as options of their own."""

from __future__ import annotations

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any, get_type_hints

from convscope.progress import say


def with_groups(command: Callable[..., object]) -> Callable[..., object]:
    # On Python 3.10, get_type_hints would hide an option whose default is None in an Optional.
    hints = inspect.get_annotations(command, eval_str=True)
    groups: dict[str, Any] = {
        k: hint for k, hint in hints.items() if dataclasses.is_dataclass(hint)
    }
    parameters = []
    for name, parameter in inspect.signature(command).parameters.items():
        members = (
            inspect.signature(groups[name]).parameters.values() if name in groups else [parameter]
        )
        types = get_type_hints(groups[name], include_extras=True) if name in groups else hints
        parameters += [m.replace(kind=m.KEYWORD_ONLY, annotation=types[m.name]) for m in members]

    @functools.wraps(command)
    def flattened(**values: Any) -> object:
        from convscope.values.table import Interrupted

        for name, group in groups.items():
            values[name] = group(**{f.name: values.pop(f.name) for f in dataclasses.fields(group)})
        try:
            return command(**values)
        except Interrupted as interruption:  # Typer would exit without a word
            say("interrupted; this is the part that was finished")
            values["printing"].show(interruption.finished)
            raise

    flattened.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    flattened.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return flattened
