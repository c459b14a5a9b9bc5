"""The `convscope` command: its subcommands, and the one handler for errors."""

from __future__ import annotations

import contextlib
import os
import sys
import warnings
from collections.abc import Callable
from typing import Annotated, Any

import typer

from convscope.cli.advise import advise_command
from convscope.cli.build import build_command
from convscope.cli.cache import cache_command
from convscope.cli.compare import compare_command
from convscope.cli.diff import diff_command
from convscope.cli.doctor import doctor_command
from convscope.cli.explain import explain_command
from convscope.cli.find import find_command
from convscope.cli.groups import with_groups
from convscope.cli.list import list_command
from convscope.cli.model import model_command
from convscope.cli.profile import profile_command
from convscope.cli.report import report_command
from convscope.cli.run import run_command
from convscope.cli.sweep import sweep_command
from convscope.cli.tune import tune_command
from convscope.errors import Error, InputError
from convscope.version import __version__

COMMANDS: dict[str, Callable[..., Any]] = {
    "explain": explain_command,
    "doctor": doctor_command,
    "build": build_command,
    "model": model_command,
    "run": run_command,
    "list": list_command,
    "find": find_command,
    "compare": compare_command,
    "tune": tune_command,
    "cache": cache_command,
    "profile": profile_command,
    "sweep": sweep_command,
    "advise": advise_command,
    "report": report_command,
    "diff": diff_command,
}
INTERRUPTED = 128 + 2  # as a shell reports SIGINT
# Typer does not export it, and has its own copy of Click in some versions.
UsageError: Any = typer.BadParameter.__base__
# Everything after the script's name is the script's.
RUN_SETTINGS = {"allow_extra_args": True, "allow_interspersed_args": False}


def _print_version(asked: bool) -> None:
    if asked:
        print(f"convscope {__version__}")
        raise typer.Exit


def _root(
    version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, help="Print the version."
        ),
    ] = False,
) -> None:
    """See, time and choose the cuDNN algorithms behind PyTorch's convolutions."""


def _say(text: object) -> None:
    from convscope.values.table import printable

    lines = str(text).removeprefix("convscope: ").splitlines()
    print("convscope: " + "\n".join(map(printable, lines)), file=sys.stderr)


def _run_command(arguments: list[str]) -> int:
    app = typer.Typer(
        add_completion=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    )
    app.callback()(_root)
    for name, command in COMMANDS.items():
        app.command(name, context_settings=RUN_SETTINGS if name in ("run", "explain") else None)(
            with_groups(command)
        )
    own_display = warnings.showwarning
    warnings.showwarning = lambda message, *_: _say(message)
    try:
        status = typer.main.get_command(app).main(
            arguments or ["--help"], prog_name="convscope", standalone_mode=False
        )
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
