"""Force, ban and apply: blocks that decide which algorithm runs."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING

from convscope.blocks.applied import Applied
from convscope.blocks.block import attach, block, is_starting, warn
from convscope.blocks.scope import Names, Scope, as_list
from convscope.errors import Error, InputError
from convscope.native import extension, kernel_file
from convscope.native.picks import pick_table
from convscope.picks.file import Picks
from convscope.results.problem_files import Source
from convscope.values import files
from convscope.values.ids import Selector
from convscope.values.problem import PASSES
from convscope.values.routes import RETIRED, ROUTES
from convscope.values.units import parse_bytes

if TYPE_CHECKING:
    from torch import nn

    from convscope.native import _C


@contextlib.contextmanager
def _opened(*rules: tuple[_C.Rule, Scope]) -> Iterator[None]:
    attach()
    with contextlib.ExitStack() as closing:
        for rule, _ in rules:
            if is_starting.get():
                extension.module.pass_to_forks(rule)
            rule.open()
            closing.callback(rule.close)
        yield
    for rule, scope in rules:
        scope.check_used(rule)


def _selector(algorithm: object) -> Selector:
    selector = Selector.parse(algorithm)
    if not set(selector.pattern.routes) <= {*ROUTES, *RETIRED}:
        raise InputError(f"{selector!r} names no route. They are: {', '.join(sorted(ROUTES))}.")
    return selector


def _default_passes(selector: Selector) -> tuple[str, ...]:
    return PASSES[:1] if selector.pattern.innermost.is_cudnn else PASSES


@block
def force(
    algorithm: str,
    *,
    model: nn.Module | None = None,
    layers: Names | None = None,
    passes: Names | None = None,
    problems: Source | None = None,
    fallback: bool = False,
    check: bool = True,
) -> AbstractContextManager[None]:
    """Runs `algorithm` for the convolutions in scope, on every thread. Inner blocks win.

    With `model`, only its layers are in scope. `layers` is a glob on layer names. `passes` defaults
    to forward for an engine id or a legacy name, and otherwise to all. What cannot run raises,
    unless `fallback` leaves it to PyTorch.
    `check` tries the algorithm once for each problem on made-up data, and warns if it is wrong.
    """
    selector = _selector(algorithm)
    scope = Scope(model, layers, passes, problems, _default_passes(selector))
    rule = extension.module.Rule.force(
        scope.native(), selector, exact=False, check=bool(check), fallback=bool(fallback)
    )
    return _opened((rule, scope))


@block
def ban(
    algorithms: Names | None = None,
    *,
    max_workspace: int | str | None = None,
    model: nn.Module | None = None,
    layers: Names | None = None,
    passes: Names | None = None,
    problems: Source | None = None,
    fallback: bool = False,
) -> AbstractContextManager[None]:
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
    groups: dict[tuple[str, ...], list[Selector]] = {} if limit is None else {PASSES: []}
    for selector in selectors:
        groups.setdefault(_default_passes(selector), []).append(selector)
    rules = []
    for default_passes, group in groups.items():
        scope = Scope(model, layers, passes, problems, default_passes)
        rule = extension.module.Rule.ban(
            scope.native(),
            group,
            max_workspace=limit if default_passes == PASSES else None,
            fallback=bool(fallback),
        )
        rules.append((rule, scope))
    return _opened(*rules)


@contextlib.contextmanager
def _applying(
    rule: _C.Rule, scope: Scope, applied: Applied, *, has_warned: bool
) -> Iterator[Applied]:
    with _opened((rule, scope)):
        yield applied
    if not has_warned and applied._coverage(explained=False).is_low:
        warn(applied._coverage().complaint())


@block
def apply(
    picks: Picks | files.PathLike,
    *,
    model: nn.Module | None = None,
    strict: bool = False,
    nearby: bool = False,
    kernels: files.PathLike | None = None,
) -> AbstractContextManager[Applied]:
    """Runs saved picks, on every thread and with no autotuning.

    A problem with no pick takes cuDNN's first heuristic choice. Picks for another GPU or cuDNN
    version are not used, and a pick that cannot run is left to PyTorch; both warn. With `strict`,
    all three raise. `model` gives the names for picks that are tied to a layer.
    With `nearby`, a size that has no pick runs that of the nearest tuned size, if its lead makes
    that safe and its first result there is right. A block in which under half of the calls had a
    pick warns, and names what differed.
    `kernels` is a file from `convscope build --kernels`, which spares compiling. It is machine
    code, so name only one that you trust.
    """
    if isinstance(picks, str | os.PathLike):
        picks = Picks.load(picks)
    if not isinstance(picks, Picks):
        raise InputError(f"apply takes Picks or a picks file, not {type(picks).__name__}.")
    scope = Scope(model)
    table = pick_table(picks.environments)
    if complaint := table.why_unusable:
        if strict:
            raise Error(complaint)
        warn(complaint)
    if kernels is not None:
        kernel_file.load(kernels)
    rule = extension.module.Rule.apply(
        scope.native(), fallback=not strict, nearby=bool(nearby), automatic=False
    )
    rule.use_picks(table)
    applied = Applied(rule, picks, strict=bool(strict))
    return _applying(rule, scope, applied, has_warned=bool(complaint))
