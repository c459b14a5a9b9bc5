import ast
from pathlib import Path

import pytest

import convscope
from convscope.cli.main import COMMANDS

LEVELS = [
    "errors",
    "progress",
    "values",
    "native",
    "bench",
    "search",
    "live",
    "tasks",
    "report",
    "cli",
]


def test_nothing_imports_upward():
    package = Path(convscope.__file__).parent
    for path in package.glob("*/*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("convscope."):
                assert LEVELS.index(node.module.split(".")[1]) <= LEVELS.index(path.parent.name), (
                    path
                )


def test_the_public_names_exist():
    assert all(getattr(convscope, name).__name__ == name for name in convscope.__all__)


@pytest.mark.parametrize("command", COMMANDS)
def test_help_fits(cli, command):
    status, out, _ = cli(command, "--help")
    assert status == 0 and max(map(len, out.splitlines())) <= 100


@pytest.mark.parametrize(
    "arguments",
    [
        "list",
        "find --input 1,3,8,8 --weight 4,5,3,3",
        "find --input 1,3,8,8 --weight 4,3,3,3 --algorithm quick",
        "find --input 1,3,8,8 --weight 4,3,3,3 --time-limit nan",
        "compare missing.json",
        "compare --input 1,3,8,8 --weight 4,3,3,3 --json --csv",
        "compare --input 1,3,8,8 --weight 4,3,3,3 -o missing/out.json",
        "list --input 1,3,8,8 --weight 4,3,3,3 --gpu z80",
        "tune --input 1,3,8,8 --weight 4,3,3,3 --effort some",
        "sweep --input 1,3,8,8 --weight 4,3,3,3 --vary batch=1:999999999",
        "model resnet50 --input 1,x",
        "advise .",
    ],
)
def test_bad_input_is_one_line_and_status_2(cli, arguments):
    status, out, err = cli(*arguments.split())
    assert (status, out, len(err.splitlines())) == (2, "", 1)
