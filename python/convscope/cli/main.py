"""The `convscope` command: its subcommands, and the one handler for errors."""

from __future__ import annotations

import contextlib
import importlib
import os
import sys
import warnings
from typing import Annotated, Any

import typer
import typer.core

from convscope.cli.groups import with_groups
from convscope.errors import Error, InputError
from convscope.version import __version__

# By what a user wants to do. Each NAME is `NAME_command` in NAME.py.
PURPOSES = {
    "Start here": ("explain", "run", "tune"),
    "Look at a job": ("model", "advise", "report", "diff"),
    "Study one convolution": ("list", "find", "compare", "sweep", "profile"),
    "Set up": ("doctor", "build", "cache"),
}
COMMANDS = [name for names in PURPOSES.values() for name in names]
INTERRUPTED = 128 + 2  # as a shell reports SIGINT
# Typer does not export it, and has its own copy of Click in some versions.
UsageError: Any = typer.BadParameter.__base__
# Everything after the script's name is the script's.
RUN_SETTINGS = {"allow_extra_args": True, "allow_interspersed_args": False}


class _ByPurpose(typer.core.TyperGroup):
    def format_commands(self, ctx: Any, formatter: Any) -> None:
        width = max(map(len, COMMANDS))
        for purpose, names in PURPOSES.items():
            with formatter.section(purpose):
                lines = [(n.ljust(width), self.commands[n].get_short_help_str(100)) for n in names]
                formatter.write_dl(lines)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"convscope {__version__}")
        raise typer.Exit


Version = Annotated[
    bool,
    typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version."),
]


def _root(version: Version = False) -> None:
    """See, time and choose the cuDNN algorithms behind PyTorch's convolutions."""


def _say(text: object) -> None:
    from convscope.values.table import printable

    lines = str(text).removeprefix("convscope: ").splitlines()
    print("convscope: " + "\n".join(map(printable, lines)), file=sys.stderr)


def command_line() -> Any:
    app = typer.Typer(
        cls=_ByPurpose,
        add_completion=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    )
    app.callback()(_root)
    for name in COMMANDS:
        command = getattr(importlib.import_module(f"convscope.cli.{name}"), f"{name}_command")
        settings = RUN_SETTINGS if name in ("run", "explain") else None
        app.command(name, context_settings=settings)(with_groups(command))
    return typer.main.get_command(app)


def _run_command(arguments: list[str]) -> int:
    own_display = warnings.showwarning
    warnings.showwarning = lambda message, *_: _say(message)
    try:
        status = command_line().main(arguments or ["--help"], "convscope", standalone_mode=False)
    except UsageError as error:  # Typer would print the usage around it
        path = error.ctx.command_path if error.ctx else "convscope"
        raise InputError(f"{error.format_message()} See `{path} --help`.") from None
    except typer.Abort:
        return INTERRUPTED
    finally:
        warnings.showwarning = own_display
    return int(status or 0) if arguments else 2


def main(arguments: list[str] | None = None) -> None:
    with contextlib.suppress(AttributeError):
        if sys.stdout.encoding.lower() != "utf-8":
            sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        status = _run_command(sys.argv[1:] if arguments is None else arguments)
    except Error as error:
        _say(error)
        status = 2 if isinstance(error, InputError) else 1
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        status = 1
    except OSError as error:  # a path that the system itself will not take, or a full disk
        _say(f"{error.filename}: {error.strerror}." if error.filename else error)
        status = 2 if error.filename else 1
    sys.exit(status)
