"""Every name, keyword argument, command and option that the manual shows exists."""

import contextlib
import inspect
import re

import pytest

import convscope
from convscope.cli.main import command_line
from manual import PAGES, blocks, command_lines, spans

COMMANDS = command_line().commands
OPTIONS = {
    name: {"-h", "--help", *(word for parameter in command.params for word in parameter.opts)}
    for name, command in COMMANDS.items()
}
TORCHRUNS = ("--no-python", "--nproc-per-node")


def missing_names(code):
    for name in re.findall(r"(?<![\w/.-])convscope\.(?!(?:json|rank\w*|so|h|lock)\b)(\w+)", code):
        if not hasattr(convscope, name):
            yield f"convscope.{name}"
    # The innermost calls first, so that each keyword is held to its own function.
    call = re.compile(r"([\w.]*)\(([^()]*)\)")
    code = re.sub(r""""[^"\n]*"|'[^'\n]*'""", "TEXT", code)
    while found := call.findall(code):
        code = call.sub("CALL", code)
        for function, arguments in found:
            if (name := function.removeprefix("convscope.")) in convscope.__all__:
                given = set(re.findall(r"(\w+)=(?!=)", arguments))
                with contextlib.suppress(ValueError):  # an exception has no signature
                    known = inspect.signature(getattr(convscope, name)).parameters
                    yield from (f"{name}({word}=)" for word in given - known.keys())


def missing_options(words):
    command, *rest = words
    if command not in COMMANDS:
        if command not in ("--help", "--version", "COMMAND"):
            yield f"convscope {command}"
        return
    for word in rest:
        if word.endswith(".py") or word in (
            "SCRIPT",
            "-m",
            "torchrun",
        ):  # what follows is the script's
            return
        option = word.strip("[]").partition("=")[0]
        if re.fullmatch(r"--?[a-z][\w-]*", option) and option not in OPTIONS[command]:
            yield f"{command} {option}"


def missing_from(text):
    everyones = {"--version", *TORCHRUNS}.union(*OPTIONS.values())
    for code in [*blocks(text, "python"), *spans(text)]:
        yield from missing_names(code)
    for words in command_lines(text):
        yield from missing_options(words)
    for span in spans(text):
        words = span.removeprefix("convscope ").split() or [""]
        if span.startswith("convscope ") or words[0] in COMMANDS:
            yield from missing_options(words)
        elif span.startswith("--"):
            yield from set(re.findall(r"--[a-z][\w-]*", span)) - everyones


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_all_that_a_page_names_exists(page):
    assert list(missing_from(page.read_text())) == []


@pytest.mark.parametrize(
    ("text", "missing"),
    [
        ("`convscope.recorder`", "convscope.recorder"),
        ("| `tune(f(a=1), budgets=2)` |", "tune(budgets=)"),
        ("```python\nconvscope.ban(\n    'fft', layer='a')\n```", "ban(layer=)"),
        ("```sh\nconvscope tun run.json\n```", "convscope tun"),
        ("```sh\nP='--cold'\nconvscope run \\\n  $P train.py --own\n```", "run --cold"),
        ("`report --budget 5`", "report --budget"),
        ("| `--slow N` |", "--slow"),
    ],
)
def test_a_wrong_name_is_found(text, missing):
    assert list(missing_from(text)) == [missing]
