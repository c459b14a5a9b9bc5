"""Which convolutions a force or ban block covers: by layer, pass and problem."""

from __future__ import annotations

import difflib
import warnings
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from convscope.errors import InputError
from convscope.live.model_names import ModelNames
from convscope.native import extension
from convscope.values.problem import PASSES, Problem, choice
from convscope.values.problem_files import Source, workload

if TYPE_CHECKING:
    from torch import nn

Names = str | Iterable[str]
PASS_GROUPS = {"all": PASSES, "backward": PASSES[1:]}


def as_list(name: str, value: Any) -> list[Any]:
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
        model: nn.Module | None,
        layers: Names | None,
        passes: Names | None,
        problems: Source | None,
        default_passes: tuple[str, ...],
    ) -> None:
        self.names = ModelNames(model)
        self.patterns = [] if layers is None else as_list("layers", layers)
        if not all(isinstance(pattern, str) for pattern in self.patterns):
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
        matches = extension.load().matches_layer
        matched: list[nn.Module] = []
        for pattern in self.patterns:
            if not any(matches(pattern, name) for name, _ in self.names.modules):
                known = list(self.names.convolutions)
                near = difflib.get_close_matches(pattern, known, cutoff=0) or ["none"]
                raise InputError(
                    f"The layer pattern {pattern!r} matches nothing in the model. Its nearest "
                    f"convolution layers are: {', '.join(near)}."
                )
            matched += [m for name, m in self.names.convolutions.items() if matches(pattern, name)]
        return matched

    def configure(self, rule: Any) -> None:
        rule.names = self.names.by_address()
        rule.patterns = self.patterns
        rule.passes = [name in self.passes for name in PASSES]
        # Reading a parametrised weight would run its parametrisation.
        weights = [module._parameters.get("weight") for module in self._matched_convolutions]
        if all(type(weight).__name__ == "Parameter" for weight in weights):
            rule.pattern_elements = [weight.numel() for weight in weights if weight is not None]
        for problem in self.problems:
            rule.add_problem(extension.native_problem(problem))

    def check_used(self, rule: Any) -> None:
        """For the end of the block."""
        matches = extension.load().matches_layer
        for pattern, matched in zip(self.patterns, rule.patterns_matched(), strict=True):
            message = f"The layer pattern {pattern!r} matched no convolution that ran."
            if not matched and not any(matches(pattern, name) for name in self.names.convolutions):
                raise InputError(f"{message} A recording shows the layers' names.")
            if (
                not matched and rule.met_convolution()
            ):  # the layer exists, and may not have had a turn
                warnings.warn(f"convscope: {message}", stacklevel=4)
        if self.problems and not rule.problem_matched():
            warnings.warn(
                f"convscope: no convolution in the block matched {self.problems[0]}"
                + " or the other problems given" * (len(self.problems) > 1),
                stacklevel=4,
            )
