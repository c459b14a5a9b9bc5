"""Force, ban and apply: blocks that decide which algorithm runs."""

from __future__ import annotations

import contextlib
import os
import warnings
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from convscope.errors import Error, InputError
from convscope.live.model_names import ModelNames
from convscope.live.scope import Names, Scope, as_list
from convscope.native import extension
from convscope.native.toolchain import toolchain
from convscope.values import files, ids
from convscope.values.environment import Environment, cudnn_version_text
from convscope.values.picks import Picks
from convscope.values.problem import PASSES, Problem
from convscope.values.problem_files import Source
from convscope.values.units import parse_bytes

if TYPE_CHECKING:
    from torch import nn


@contextlib.contextmanager
def _opened(rule: Any, scope: Scope | None = None) -> Iterator[None]:
    if scope:
        scope.configure(rule)
    rule.open()
    try:
        yield
    finally:
        rule.close()
    if scope:
        scope.check_used(rule)


def _selector(algorithm: object) -> str:
    selector = ids.Selector.parse(algorithm)
    if selector.startswith("route:"):
        routes = extension.load().route_names()
        if selector.partition("/")[0].removeprefix("route:") not in routes:
            raise InputError(f"{selector!r} names no route. They are: {', '.join(routes)}.")
    return selector


def _default_passes(selector: str) -> tuple[str, ...]:
    return PASSES[:1] if ids.AlgorithmId(selector.rpartition("/")[2]).is_cudnn else PASSES


@contextlib.contextmanager
def force(
    algorithm: str,
    *,
    model: nn.Module | None = None,
    layers: Names | None = None,
    passes: Names | None = None,
    problems: Source | None = None,
    fallback: bool = False,
    check: bool = True,
) -> Iterator[None]:
    """Runs `algorithm` for the convolutions in scope, on every thread. Inner blocks win.

    With `model`, only its layers are in scope. `layers` is a glob on layer names.
    `passes` defaults to forward for an engine id or a legacy
    name, and otherwise to all. What cannot run raises, unless `fallback` leaves it to PyTorch.
    `check` tries the algorithm once for each problem on made-up data, and warns if it is wrong.
    """
    selector = _selector(algorithm)
    scope = Scope(model, layers, passes, problems, _default_passes(selector))
    rule = extension.attached().Rule("force")
    rule.selectors, rule.fallback, rule.check = [selector], bool(fallback), bool(check)
    with _opened(rule, scope):
        yield


@contextlib.contextmanager
def ban(
    algorithms: Names | None = None,
    *,
    max_workspace: int | str | None = None,
    model: nn.Module | None = None,
    layers: Names | None = None,
    passes: Names | None = None,
    problems: Source | None = None,
    fallback: bool = False,
) -> Iterator[None]:
    """Runs the best-ranked algorithm that is not banned and fits `max_workspace`.

    Bans add up as blocks nest. The scope is as for `force`.
    """
    selectors = (
        [] if algorithms is None else list(map(_selector, as_list("algorithms", algorithms)))
    )
    limit = parse_bytes(max_workspace)
    if not selectors and limit is None:
        raise InputError("ban needs algorithms to ban, or max_workspace.")
    # Engine numbers default to the forward pass, families and the cap to every pass.
    groups: dict[tuple[str, ...], list[str]] = {} if limit is None else {PASSES: []}
    for selector in selectors:
        groups.setdefault(_default_passes(selector), []).append(selector)
    with contextlib.ExitStack() as stack:
        for default_passes, group in groups.items():
            scope = Scope(model, layers, passes, problems, default_passes)
            rule = extension.attached().Rule("ban")
            rule.selectors, rule.fallback = group, bool(fallback)
            rule.max_workspace = limit if default_passes == PASSES else None
            stack.enter_context(_opened(rule, scope))
        yield


class Applied:
    """What an `apply` block met."""

    def __init__(self, rule: Any) -> None:
        self._rule = rule

    @property
    def unseen(self) -> list[Problem]:
        """The problems that had no pick. `tune` takes this list."""
        return sorted(map(Problem.from_dict, self._rule.unseen()), key=str)


@contextlib.contextmanager
def apply(
    picks: Picks | files.PathLike, *, model: nn.Module | None = None, strict: bool = False
) -> Iterator[Applied]:
    """Runs saved picks, on every thread and with no autotuning.

    A problem with no pick takes cuDNN's first heuristic choice. Picks for another GPU or cuDNN
    version are not used, and a pick that cannot run is left to PyTorch; both warn. With `strict`,
    all three raise. `model` gives the names for picks that are tied to a layer.
    """
    if isinstance(picks, str | os.PathLike):
        picks = Picks.load(picks)
    if not isinstance(picks, Picks):
        raise InputError(f"apply takes Picks or a picks file, not {type(picks).__name__}.")
    from convscope.native.layers import text_for_cpp

    names = ModelNames(model)
    rule = extension.attached().Rule("apply")
    rule.names, rule.fallback = names.by_address(), not strict
    # The GPU is matched at its first convolution, since asking now would start CUDA.
    cudnn = toolchain().cudnn_version
    usable = [section for section in picks.environments if section.cudnn == cudnn]
    if not usable:
        made_for = "; ".join(str(Environment(s.gpu, s.cudnn)) for s in picks.environments)
        message = (
            f"These picks are for {made_for or 'nothing'}, and this is cuDNN "
            f"{cudnn_version_text(cudnn)}, so none is applied. Tune again here."
        )
        if strict:
            raise Error(message)
        warnings.warn(f"convscope: {message}", stacklevel=3)
    for section in usable:
        rule.add_device(text_for_cpp(section.gpu))
        for pick in section.picks:
            layer = None if pick.layer is None else text_for_cpp(pick.layer)
            problem = extension.native_problem(pick.problem)
            rule.add_pick(
                text_for_cpp(section.gpu), problem, layer, ids.Selector.parse(pick.algorithm)
            )
    with _opened(rule):
        yield Applied(rule)
