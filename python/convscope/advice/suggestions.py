"""What to try on a step. Nothing is recommended unless the step was timed with it."""

from __future__ import annotations

import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from convscope.results.explanation import Explanation, Limit, Suggestion
from convscope.results.step_costs import Cost
from convscope.results.step_test import StepTest, Verdict
from convscope.rows.row import Convolution, Unshaped
from convscope.values.problem import Problem
from convscope.values.words import Basis, KernelKind

WORTH_TRYING = 0.03  # of the step; a bound is seldom reached, and a test resolves about 1%
RECORDING, PICKS = "run.json", "picks.json"
TUNING_SECONDS = 60  # the heaviest problems go first, so this gets most of what there is


@dataclass(frozen=True, kw_only=True)
class Commands:
    """How to name the job in a command, and what this run of it has tested."""

    recording: str | None = None
    script: tuple[str, ...] = ("SCRIPT",)
    options: tuple[str, ...] = ()
    tested_rules: tuple[str, ...] = ()
    tested_layout: bool = False

    def explain(self, *options: str) -> str:
        return shlex.join(["convscope", "explain", *self.options, *options, *self.script])

    def run_with_rules(self) -> str:
        return shlex.join(["convscope", "run", *self.tested_rules, *self.script])

    def run_with_auto(self) -> str:
        return shlex.join(["convscope", "run", "--auto", *self.script])

    def tune_and_test(self, *options: str) -> tuple[str, ...]:
        save = () if self.recording else (self.explain("-o", RECORDING),)
        tune = ["tune", self.recording or RECORDING, "--budget", str(TUNING_SECONDS), "-o", PICKS]
        return (*save, shlex.join(["convscope", *tune]), self.explain("--picks", PICKS, *options))


def _shaped(costs: Sequence[Cost]) -> list[tuple[Cost, Problem]]:
    return [(cost, cost.row.problem) for cost in costs if isinstance(cost.row, Convolution)]


def _above_floor(cost: Cost) -> float:
    return max((cost.time_us or 0) - (cost.floor.time_us if cost.floor else 0), 0)


def _conversion(costs: Sequence[Cost]) -> str:
    dimensions = {len(problem.input) - 2 for _, problem in _shaped(costs)}
    if dimensions >= {2, 3}:  # which model.to refuses
        return "torch.nn.utils.convert_conv2d_weight_memory_format and its conv3d twin"
    return f"model.to(memory_format=torch.channels_last{'_3d' if 3 in dimensions else ''})"


def _adoption(test: StepTest, costs: Sequence[Cost], commands: Commands) -> Suggestion:
    steps = []
    if commands.tested_layout:
        steps.append(f"Add {_conversion(costs)} where the model is made.")
    if commands.tested_rules:
        steps.append("Run the job this way:")
    return Suggestion(
        topic="tested",
        summary=" ".join(steps),
        basis=Basis.MEASURED,
        saving_us=test.without_us - test.with_us,
        commands=(commands.run_with_rules(),) if commands.tested_rules else (),
    )


def _sizes_keep_coming(explanation: Explanation) -> bool:
    startup = explanation.step and explanation.step.startup
    recurring = explanation.planning.each_step_us or explanation.autotuning.each_step_us
    return bool(recurring or (startup and startup.new_share))


def _for_new_sizes(saving_us: float, commands: Commands) -> Suggestion:
    rules, tries = commands.tested_rules, [commands.run_with_auto()]
    if "--picks" not in rules:
        tries[:0] = commands.tune_and_test("--nearby")
    elif "--nearby" not in rules:
        tries[:0] = [commands.explain(*rules, "--nearby")]
    return Suggestion(
        topic="shapes",
        summary="Each new size is planned. Pad inputs to a few sizes; or let small layers run "
        "kernels that need no plan, with --nearby or --auto:",
        saving_us=saving_us,
        commands=tuple(tries),
    )


def _for_the_host(
    explanation: Explanation, commands: Commands, *, is_compiled: bool
) -> Iterator[Suggestion]:
    step, again = explanation.step, (commands.explain(),)
    if step is None:
        return
    idle = step.wall_us - step.busy_us
    tuning, planning = explanation.autotuning.each_step_us, explanation.planning.each_step_us
    if tuning:
        yield Suggestion(
            topic="benchmark",
            summary="Each new shape is autotuned. Try cudnn.benchmark = False, and compare:",
            saving_us=min(tuning, step.wall_us - step.convolution_us),
            commands=again,
        )
    if step.startup and step.startup.new_share and step.startup.steady_us:
        planning = max(planning, step.wall_us - step.startup.steady_us - tuning)
    if planning or tuning:  # without the autotuner, what it tuned would be planned
        yield _for_new_sizes(min(planning or tuning, idle), commands)
    if explanation.limit == Limit.HOST:
        remedy = "CUDA graphs" if is_compiled else "torch.compile"
        yield Suggestion(
            topic="host",
            summary="The GPU waits for the host. Look at data loading and at calls that wait, such "
            f"as .item(); or try a larger batch or {remedy}. Then compare:",
            saving_us=idle - tuning - planning,
            commands=again,
        )


def _for_the_kernels(
    costs: Sequence[Cost], commands: Commands, *, is_compiled: bool, nearby: bool, has_picks: bool
) -> Iterator[Suggestion]:
    shaped, again = _shaped(costs), (commands.explain(),)
    yield Suggestion(
        topic="record_shapes",
        summary="The trace lacks these calls' shapes, so what they could gain is unknown. "
        "Profile with record_shapes=True, or run:",
        saving_us=sum(cost.time_us or 0 for cost in costs if isinstance(cost.row, Unshaped)),
        commands=again,
    )
    if not has_picks:
        yield Suggestion(
            topic="tune",
            summary="Look for faster algorithms, and test them on the step:",
            saving_us=sum(_above_floor(cost) for cost, _ in shaped),
            commands=commands.tune_and_test(*["--nearby"] * nearby),
        )
    # In that layout, cuDNN takes over from PyTorch's own depthwise kernels.
    layout_us = sum(
        max(_above_floor(cost) - cost.kinds.get(KernelKind.BIAS, 0), 0)
        if problem.groups > 1
        else cost.kinds.get(KernelKind.LAYOUT, 0)
        for cost, problem in shaped
        if problem.layout == "contiguous" and len(problem.input) > 3
    )
    if not commands.tested_layout and not is_compiled:  # for which the test is refused
        yield Suggestion(
            topic="channels_last",
            summary="Test the other layout. It spares transposes, but can slow the other "
            "layers by more, so change nothing until the step is timed:",
            saving_us=layout_us,
            commands=(commands.explain("--channels-last"),),
        )
    if not is_compiled:
        yield Suggestion(
            topic="bias",
            summary="Biases take their own kernels. Try torch.compile to fuse them, and compare:",
            saving_us=sum(cost.kinds.get(KernelKind.BIAS, 0) for cost in costs),
            commands=again,
        )
    yield Suggestion(
        topic="half_precision",
        summary="If the numerics allow it, try torch.autocast in place of float32, and compare:",
        saving_us=sum(
            max((cost.time_us or 0) - cost.half_floor_us, 0)
            for cost, problem in shaped
            if problem.dtype == "float32"
        ),
        commands=again,
    )


def suggestions_for(
    explanation: Explanation, costs: Sequence[Cost], commands: Commands, *, is_compiled: bool
) -> list[Suggestion]:
    """What was measured to pay comes first, and then the rest by the most that each could save."""
    test, step = explanation.test, explanation.step
    adopted = [_adoption(test, costs, commands)] if test and test.verdict == Verdict.FASTER else []
    if step is None:
        return adopted
    is_low = explanation.coverage is not None and explanation.coverage.is_low
    has_picks = "--picks" in commands.tested_rules and not is_low
    untested = [
        *_for_the_host(explanation, commands, is_compiled=is_compiled),
        *_for_the_kernels(
            costs,
            commands,
            is_compiled=is_compiled,
            nearby=_sizes_keep_coming(explanation),
            has_picks=has_picks,
        ),
    ]
    worthwhile = [s for s in untested if s.saving_us > WORTH_TRYING * step.wall_us]
    return adopted + sorted(worthwhile, key=lambda suggestion: -suggestion.saving_us)
