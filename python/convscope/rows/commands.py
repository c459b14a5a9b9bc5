"""The command that runs a recorded convolution again, by itself."""

from __future__ import annotations

import shlex

from convscope.rows.row import Convolution
from convscope.values.problem import Problem, as_text_fields
from convscope.values.words import FUSED

SWITCHES = {
    "transposed": "--transposed",
    "bias": "--bias",
    "deterministic": "--deterministic",
    "allow_tf32": "--no-tf32",
}
DEFAULTS = as_text_fields(Problem((1, 1, 1), (1, 1, 1)))


def problem_flags(problem: Problem) -> list[str]:
    """As the `convscope` command takes them, without those that have their default."""
    flags = []
    for name, text in as_text_fields(problem).items():
        if name in ("input", "weight") or set(text.split(",")) != {DEFAULTS.get(name)}:
            flags += [SWITCHES[name]] if name in SWITCHES else [f"--{name.replace('_', '-')}", text]
    return flags


def reproducing_command(row: Convolution) -> str | None:
    """None where nothing ran on a GPU, or the algorithm is unknown or a fused graph's."""
    if not row.algorithm or row.device == "cpu" or row.backend == FUSED:
        return None
    return shlex.join(
        ["convscope", "profile", *problem_flags(row.problem), "--algorithm", row.algorithm]
    )
