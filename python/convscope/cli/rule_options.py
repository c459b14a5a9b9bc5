"""The options with which `run` and `explain` choose a script's algorithms."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from convscope.cli.options import MaxWorkspace
from convscope.errors import InputError

if TYPE_CHECKING:
    from convscope.launch.request import Request, RuleRequest


def _rule(text: str, scope: RuleRequest) -> RuleRequest:
    """`ALGORITHM[@LAYERS[@PASSES]]`. A part that is left out comes from --layers or --passes."""
    algorithm, layers, passes = [*text.split("@", 2), "", ""][:3]
    return replace(
        scope,
        algorithm=algorithm,
        layers=(layers,) if layers else scope.layers,
        passes=passes or scope.passes,
    )


@dataclass
class RuleOptions:
    force: Annotated[
        list[str] | None,
        Option(metavar="ALGORITHM[@LAYERS[@PASSES]]", help="Repeatable; the last wins."),
    ] = None
    ban: Annotated[
        list[str] | None, Option(metavar="ALGORITHM[@LAYERS[@PASSES]]", help="Repeatable.")
    ] = None
    max_workspace: MaxWorkspace = None
    layers: Annotated[
        list[str] | None, Option(help="A glob on layer names, for the three above.")
    ] = None
    passes: Annotated[str | None, Option(help="Their passes, separated by commas.")] = None
    problems: Annotated[Path | None, Option(help="A file of the problems that they cover.")] = None
    fallback: Annotated[
        bool, Option("--fallback", help="Let PyTorch pick where they cannot be kept.")
    ] = False
    picks: Annotated[Path | None, Option(help="Apply this picks file.")] = None
    strict: Annotated[bool, Option("--strict", help="Fail on a problem that has no pick.")] = False
    nearby: Annotated[bool, Option("--nearby", help="Let a new size run a nearby size's pick.")] = (
        False
    )
    kernels: Annotated[
        Path | None, Option(help="Load the picks' compiled kernels, from `build --kernels`.")
    ] = None

    def __post_init__(self) -> None:
        limits = self.layers or self.passes or self.problems or self.fallback
        if limits and not (self.force or self.ban or self.max_workspace):
            raise InputError(
                "--layers, --passes, --problems and --fallback need --force, --ban or "
                "--max-workspace."
            )
        for name in ("strict", "nearby", "kernels"):
            if getattr(self, name) and not self.picks:
                raise InputError(f"--{name} needs --picks.")

    def words(self) -> list[str]:
        """As they would be typed."""
        words = []
        for name, given in vars(self).items():
            option = f"--{name.replace('_', '-')}"
            for value in given if isinstance(given, list) else filter(None, [given]):
                words += [option] if value is True else [option, str(value)]
        return words

    def added_to(self, request: Request) -> Request:
        from convscope.launch.request import RuleRequest

        scope = RuleRequest(
            layers=tuple(self.layers) if self.layers else None,
            passes=self.passes,
            problems=str(self.problems.absolute()) if self.problems else None,
            fallback=self.fallback,
        )
        bans = [_rule(text, scope) for text in self.ban or ()]
        if self.max_workspace:
            bans.insert(0, replace(scope, max_workspace=self.max_workspace))
        return replace(
            request,
            picks=str(self.picks.absolute()) if self.picks else None,
            strict=self.strict,
            nearby=self.nearby,
            kernels=str(self.kernels.absolute()) if self.kernels else None,
            bans=tuple(bans),
            forces=tuple(_rule(text, scope) for text in self.force or ()),
        )
