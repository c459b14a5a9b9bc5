"""Which convolutions a force or ban block covers: by layer, pass and problem."""

from __future__ import annotations

import difflib
from collections.abc import Iterable
from typing import TYPE_CHECKING

from convscope.blocks.block import warn
from convscope.blocks.model_names import ModelNames
from convscope.errors import InputError
from convscope.native import extension
from convscope.native.text import text_for_cpp
from convscope.results.problem_files import Source, workload
from convscope.values.layer_names import plain_pattern
from convscope.values.problem import PASSES, Problem, choice

if TYPE_CHECKING:
    from torch import nn

    from convscope.native import _C

Names = str | Iterable[str]
PASS_GROUPS = {"all": PASSES, "backward": PASSES[1:]}


def as_list(name: str, value: object) -> list[object]:
    items = list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    if not items:
        raise InputError(f"{name} is empty, so it would match nothing.")
    return items


def parse_passes(passes: Names) -> tuple[str, ...]:
    words = [word for item in as_list("passes", passes) for word in str(item).split(",")]
    chosen = [choice("passes", word, (*PASSES, *PASS_GROUPS)) for word in words]
    return tuple(name for word in chosen for name in PASS_GROUPS.get(word, (word,)))


class Scope:
    def __init__(
        self,
        model: nn.Module | None = None,
        layers: Names | None = None,
        passes: Names | None = None,
        problems: Source | None = None,
        default_passes: tuple[str, ...] = PASSES,
    ) -> None:
        self.names = ModelNames(model)
        given = [] if layers is None else as_list("layers", layers)
        self.patterns = [text_for_cpp(plain_pattern(p)) for p in given if isinstance(p, str)]
        if len(self.patterns) < len(given):
            raise InputError("layers must be a glob, such as 'layer1.*', or a list of them.")
        self.problems: list[Problem] = []
        self.passes = default_passes if passes is None else parse_passes(passes)
        if problems is not None:
            self.problems = [job.problem for job in workload(problems, cpu_rows=True).jobs]
            if passes is None:
                self.passes = tuple(problem.pass_ for problem in self.problems)
            else:
                self.problems = [
                    p.replace(pass_=name) for p in self.problems for name in self.passes
                ]
        self._matched_convolutions = self._match_patterns() if model is not None else []

    def _match_patterns(self) -> list[nn.Module]:
        matched: list[nn.Module] = []
        for pattern in self.patterns:
            if not any(
                extension.module.matches_layer(pattern, name) for name, _ in self.names.modules
            ):
                known = list(self.names.convolutions)
                near = difflib.get_close_matches(pattern, known, cutoff=0) or ["none"]
                raise InputError(
                    f"The layer pattern {pattern!r} matches nothing in the model. Its nearest "
                    f"convolution layers are: {', '.join(near)}."
                )
            matched += [
                m
                for name, m in self.names.convolutions.items()
                if extension.module.matches_layer(pattern, name)
            ]
        return matched

    def native(self) -> _C.Scope:
        # Reading a parametrised weight would run its parametrisation.
        weights = [module._parameters.get("weight") for module in self._matched_convolutions]
        # FSDP leaves a flat shard in a weight's place.
        plain = all(
            w is not None and type(w).__name__ == "Parameter" and w.dim() > 1 for w in weights
        )
        return extension.module.Scope(
            names=self.names.by_address(),
            patterns=self.patterns,
            pattern_elements=[w.numel() for w in weights if plain and w is not None],
            problems=list(map(extension.native_problem, self.problems)),
            passes=[name in self.passes for name in PASSES],
        )

    def check_used(self, rule: _C.Rule) -> None:
        """For the end of the block."""
        for pattern, matched in zip(self.patterns, rule.patterns_matched(), strict=True):
            message = f"The layer pattern {pattern!r} matched no convolution that ran."
            if not matched and not any(
                extension.module.matches_layer(pattern, name) for name in self.names.convolutions
            ):
                raise InputError(f"{message} A recording shows the layers' names.")
            # The layer exists, and may not have had a turn.
            if not matched and rule.met_convolution():
                warn(message)
        if self.problems and not rule.problem_matched():
            others = " or the other problems given" if self.problems[1:] else ""
            message = f"no convolution in the block matched {self.problems[0]}{others}"
            warn(message)
