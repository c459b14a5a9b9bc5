"""The code in the user manual."""

import re
import shlex
from pathlib import Path

ROOT = Path(__file__).parents[1]
# The last two are about the source and its benchmarks, whose names and options are their own.
PAGES = [
    page
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if page.stem not in ("internals", "contributing", "benchmarks")
]
FENCED = re.compile(r"^ *```(\w*)\n(.*?)^ *```", re.MULTILINE | re.DOTALL)


def blocks(text, *languages):
    return [code for language, code in FENCED.findall(text) if language in languages]


def spans(text):
    """Code within sentences and tables."""
    return [" ".join(span.split()) for span in re.findall(r"`([^`]+)`", FENCED.sub("", text))]


def command_lines(text):
    """The words after each `convscope` in a shell block."""
    for code in blocks(text, "sh", "console", "dockerfile"):
        for name, _, value in re.findall(r"""^(\w+)=(["'])(.*)\2$""", code, re.MULTILINE):
            code = code.replace(f"${name}", value)
        for line in re.findall(r"(?:^|\$ |&& |-m )convscope (.*)", code.replace("\\\n", ""), re.M):
            yield shlex.split(line, comments=True)
