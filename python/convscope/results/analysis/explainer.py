"""From a recording to an explanation. Pure arithmetic, so it can be tested on made-up rows."""

from __future__ import annotations

import itertools
import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace

from convscope.results.analysis.commands import Commands
from convscope.results.analysis.remedies import TimedJob, suggestions
from convscope.results.coverage import Coverage
from convscope.results.explanation import Explanation
from convscope.results.explanation_parts import (
    BUSY_SHARE,
    LayerGroup,
    Limit,
    Preparation,
    Suggestion,
)
from convscope.results.recording_table import of_several_models
from convscope.results.step_costs import Cost, Recorded, step_costs
from convscope.results.step_test import LEAST_GAIN, StepTest, StepVerdict
from convscope.rows.row import Convolution, layer_label, shape_label
from convscope.rows.startup import arrival_share
from convscope.values.problem import describe_kind, flops
from convscope.values.words import Basis, Bound, KernelKind

STEPS_IN_A_PAIR = 6  # of turns, at the least
LONGER, LEAST_LONGER_SECONDS = 4, 30  # four times the steps halve a test's uncertainty


def folded_name(names: Sequence[str]) -> str:
    """Such as `layer3.*.conv2`, or `*` if they have nothing in common."""
    paths = [name.split(".") for name in names]

    def folded(columns: Sequence[Sequence[str]]) -> list[str]:
        return [parts[0] if len(set(parts)) == 1 else "*" for parts in columns]

    starts = folded(list(zip(*paths, strict=False)))
    if len(set(map(len, paths))) == 1:
        return ".".join(starts)
    start = list(itertools.takewhile("*".__ne__, starts))
    ends = folded(list(zip(*(path[len(start) :][::-1] for path in paths), strict=False)))
    return ".".join([*start, "*", *reversed(list(itertools.takewhile("*".__ne__, ends)))])


def _group_name(costs: Sequence[Cost], *, with_model: bool) -> str:
    """What the names share; or, if they end differently, what their heaviest family does."""
    families: dict[str, list[Cost]] = defaultdict(list)
    for cost in costs:
        families[re.sub(r"\d+", "", layer_label(cost.row, with_model))].append(cost)

    def folded(some: Sequence[Cost]) -> str:
        return folded_name([layer_label(cost.row, with_model) for cost in some])

    if len(families) == 1 or re.search(r"[^\d*.][\d.]*$", folded(costs)):
        name, more = folded(costs), False
    else:
        costs = max(families.values(), key=lambda some: sum(map(_weight, some)))
        name, more = folded(costs), True
    if not name.strip("*."):  # conv1 and conv2, or a Sequential's 0 and 2
        name, more = layer_label(max(costs, key=_weight).row, with_model), True
    return f"{name} etc." if more else name


def _filter_of(cost: Cost) -> Hashable:
    row = cost.row
    if not isinstance(row, Convolution):
        return row.weight or row.description
    return row.problem.weight, row.problem.stride, row.problem.groups, row.problem.transposed


def _weight(cost: Cost) -> float:
    if cost.time_us is not None:
        return cost.time_us
    return cost.row.calls * (flops(cost.row.problem) if isinstance(cost.row, Convolution) else 1)


def _group(costs: Sequence[Cost], total: float, *, with_model: bool) -> LayerGroup:
    alike: dict[Hashable, list[Cost]] = defaultdict(list)
    bounds: dict[Bound, float] = defaultdict(float)
    for cost in costs:
        alike[shape_label(cost.row), cost.row.pass_, cost.row.description].append(cost)
        if cost.floor:
            bounds[cost.floor.bound] += cost.floor.time_us
    row = max(alike.values(), key=lambda some: sum(map(_weight, some)))[0].row
    named = [cost for cost in costs if cost.row.layer is not None]
    names = tuple(dict.fromkeys(layer_label(cost.row, with_model) for cost in named))
    name = _group_name(named, with_model=with_model) if named else layer_label(row)
    weight = sum(map(_weight, costs))
    has_floor = all(cost.floor for cost in costs)
    return LayerGroup(
        name=name,
        layers=names,
        kind=describe_kind(row.problem) if isinstance(row, Convolution) else None,
        shape=shape_label(row),
        pass_=row.pass_,
        description=row.description,
        algorithm=row.algorithm if isinstance(row, Convolution) else None,
        share=weight / total if total else 0.0,
        time_us=None if costs[0].time_us is None else weight,
        floor_us=sum(bounds.values()) if has_floor else None,
        bound=max(bounds, key=bounds.__getitem__) if has_floor else None,
    )


def _groups(recording: Recorded, costs: Sequence[Cost]) -> list[LayerGroup]:
    by_filter: dict[Hashable, list[Cost]] = defaultdict(list)
    for cost in costs:
        by_filter[_filter_of(cost)].append(cost)
    total = sum(map(_weight, costs))
    several_models = of_several_models(recording)
    groups = [_group(some, total, with_model=several_models) for some in by_filter.values()]
    return sorted(groups, key=lambda group: -group.share)


def _kinds(costs: Sequence[Cost]) -> dict[KernelKind, float]:
    kinds: Counter[KernelKind] = Counter()
    for cost in costs:
        kinds.update(cost.kinds)
    return dict(kinds.most_common())


def _preparation(recording: Recorded, seconds: Callable[[Convolution], float]) -> Preparation:
    step, half = recording.step, (recording.steps + 1) // 2
    if step and step.startup:
        recurs = step.startup.new_share
    else:
        recurs = arrival_share((r.first_step for r in recording if seconds(r)), recording.steps)
    late = [row for row in recording if half < row.first_step <= recording.steps and recurs]
    each_step_us = 1e6 * sum(map(seconds, late)) / (recording.steps - half) if late else 0.0
    if step:
        # It comes from other steps than the timed ones, and cannot be more than they had room for.
        each_step_us = min(each_step_us, max(step.wall_us - step.convolution_us, 0.0))
    return Preparation(total_us=1e6 * sum(map(seconds, recording)), each_step_us=each_step_us)


def _adoption(test: StepTest, recording: Recorded, commands: Commands) -> Suggestion:
    """How to keep a change that the step was measured to gain from."""
    dimensions = {len(row.problem.input) - 2 for row in recording}
    convert = f"model.to(memory_format=torch.channels_last{'_3d' if 3 in dimensions else ''})"
    if dimensions >= {2, 3}:  # which model.to refuses
        convert = "torch.nn.utils.convert_conv2d_weight_memory_format and its conv3d twin"
    rules = commands.tested_rules
    steps = [f"Add {convert} where the model is made."] * commands.tested_layout
    return Suggestion(
        topic="tested",
        summary=" ".join(steps + ["Run the job this way:"] * bool(rules)),
        basis=Basis.MEASURED,
        saving_us=test.without_us - test.with_us,
        commands=(commands.run(*rules),) if rules else (),
    )


def _longer_test(test: StepTest, commands: Commands) -> Suggestion:
    """For one that was too close to call, and yet leaves room for a gain."""
    took = test.pairs * STEPS_IN_A_PAIR * test.without_us / 1e6
    seconds = math.ceil(max(LONGER * max(took, commands.test_seconds or 0), LEAST_LONGER_SECONDS))
    change = [*commands.tested_rules, *["--channels-last"] * commands.tested_layout]
    return Suggestion(
        topic="longer_test",
        summary="The steps vary too much to rule out a gain. Give the test longer:",
        saving_us=test.without_us * (1 - 1 / test.high),
        commands=(commands.explain("--test-seconds", str(seconds), *change),),
    )


def explanation_of(
    recording: Recorded,
    commands: Commands,
    test: StepTest | None = None,
    coverage: Coverage | None = None,
) -> Explanation:
    costs, step, limit = step_costs(recording), recording.step, None
    if step:
        waits_for = Limit.UNKNOWN if step.gpu_was_shared else Limit.HOST
        limit = Limit.GPU if step.busy_us >= BUSY_SHARE * step.wall_us else waits_for
    if step and test:  # whose turns are among the step's samples, but had their own mix of sizes
        test = replace(test, without_us=step.wall_us, with_us=step.wall_us / test.speedup)
    explanation = Explanation(
        environment=recording.environment,
        basis=recording.basis,
        steps=recording.steps,
        step=step,
        limit=limit,
        test=test,
        coverage=coverage,
        layers=_groups(recording, costs),
        kinds=_kinds(costs),
        autotuning=_preparation(recording, lambda row: row.tuning_seconds),
        planning=_preparation(recording, lambda row: row.planning_seconds),
        suggestions=[],
        notes=list(recording.notes),
        replaced=list(recording.replaced),
    )
    if test and test.verdict == StepVerdict.FASTER:
        explanation.suggestions.append(_adoption(test, recording, commands))
    elif test and test.high > 1 + LEAST_GAIN:
        explanation.suggestions.append(_longer_test(test, commands))
    if step:
        is_compiled = any(row.compiled for row in recording.all_rows())
        job = TimedJob(explanation, step, costs, commands, is_compiled)
        explanation.suggestions += sorted(suggestions(job), key=lambda found: -found.saving_us)
    return explanation
