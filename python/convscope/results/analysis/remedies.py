"""The one table of what a user could change. `explain` bounds each entry, and `advise` measures it.

Nothing is recommended for a step unless the step was timed with it.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from convscope.results.advice import Finding
from convscope.results.analysis import findings
from convscope.results.analysis.commands import PICKS, Commands
from convscope.results.analysis.measurements import Measured, Measurements
from convscope.results.explanation_parts import Explained, Limit, Suggestion
from convscope.results.step_costs import Cost
from convscope.rows.row import Convolution, Step, Unshaped
from convscope.values.problem import Problem
from convscope.values.routes import Trait, has_trait
from convscope.values.units import show_duration
from convscope.values.words import KernelKind

WORTH_TRYING = 0.03  # of the step; a bound is seldom reached, and a test resolves about 1%


@dataclass(frozen=True)
class TimedJob:
    """What a timed recording shows, from which bounds are drawn."""

    explanation: Explained
    step: Step
    costs: Sequence[Cost]
    commands: Commands
    is_compiled: bool

    @property
    def replayed(self) -> list[bool]:
        """For each row, whether a CUDA graph ran it."""
        return [isinstance(c.row, Convolution) and c.row.replayed_calls > 0 for c in self.costs]

    @property
    def idle_us(self) -> float:
        return self.step.wall_us - self.step.busy_us

    @property
    def tuning_us(self) -> float:
        return self.explanation.autotuning.each_step_us

    @property
    def planning_us(self) -> float:
        observed, startup = self.explanation.planning.each_step_us, self.step.startup
        if startup and startup.new_share and startup.steady_us:
            return max(observed, self.step.wall_us - startup.steady_us - self.tuning_us)
        return observed


@dataclass(frozen=True, kw_only=True)
class Remedy:
    """One change that a user could make."""

    topic: str
    words: str  # with no full stop, and with the fields that `suggestions` or `_finding` fills in
    name: str = ""  # to say that it would gain nothing; without one, that goes unsaid
    applies: Callable[[Problem], bool] | None = None  # None for every call, even with no shape
    test: tuple[str, ...] = ()  # explain's options that time it; with none, the user compares

    # From a recording: the most that it could save of a step, as a whole or row by row.
    bound: Callable[[TimedJob], float] | None = None
    row_bound: Callable[[Cost], float] | None = None
    unless: Callable[[TimedJob], bool] = lambda job: False
    tries: Callable[[TimedJob], list[str]] | None = None  # where `test` alone will not do

    # By measuring: the problem that it turns one into, and what else it saves of a call.
    variant: Callable[[Problem], Problem] | None = None
    saving: Callable[[Measured], float] | None = None
    # The line to change. What touches other operators has none: only a test can justify it.
    edit: Callable[[Commands, Problem], str] | None = None
    judge: Callable[[Measurements], Iterable[Finding]] | None = None  # where a sum will not do

    def covers(self, problem: Problem | None) -> bool:
        return self.applies is None or (problem is not None and self.applies(problem))

    def saved_by(self, m: Measured) -> float:
        return m.variant_saving(self.topic) + (self.saving(m) if self.saving else 0)


def _above_floor(cost: Cost) -> float:
    return max((cost.time_us or 0) - (cost.floor.time_us if cost.floor else 0), 0)


def _layout_bound(cost: Cost) -> float:
    """In that layout, cuDNN takes over from PyTorch's own depthwise kernels."""
    if isinstance(cost.row, Convolution) and cost.row.problem.groups > 1:
        return max(_above_floor(cost) - cost.kinds.get(KernelKind.BIAS, 0), 0)
    return cost.kinds.get(KernelKind.LAYOUT, 0)


def _copies_spared(m: Measured) -> float:
    """Afterwards every weight is channels-last, and nothing is copied back to contiguous."""
    if "channels_last" in m.variants:
        return sum(m.copies.values())
    return m.copies.get("weight", 0) if len(m.job.problem.input) > 3 else 0


def _route_saving(m: Measured) -> float:
    return max(m.best_engine - (m.best_route or math.inf), 0)


def _is_linear(problem: Problem) -> bool:
    plain = problem.groups == 1 and not problem.transposed and not any(problem.padding)
    return plain and problem.weight[2:] == problem.stride and set(problem.dilation) == {1}


def _linear_saving(m: Measured) -> float:
    wins = (
        m.route
        and has_trait(m.route, Trait.LINEAR)
        and _route_saving(m)
        and _is_linear(m.job.problem)
    )
    return m.current - (m.best_route or 0) if wins else 0


def _has_picks(job: TimedJob) -> bool:
    coverage = job.explanation.coverage
    return "--picks" in job.commands.tested_rules and not (coverage and coverage.is_low)


def _tuning_tries(job: TimedJob) -> list[str]:
    startup = job.step.startup
    new_sizes = job.planning_us or job.tuning_us or (startup and startup.new_share)
    return job.commands.tune_and_test(
        *["--nearby"] * bool(new_sizes), cuda_graphs=all(job.replayed)
    )


def _new_size_tries(job: TimedJob) -> list[str]:
    rules, auto = job.commands.tested_rules, job.commands.run("--auto")
    if "--picks" not in rules:
        return [*job.commands.tune_and_test("--nearby"), auto]
    return [auto] if "--nearby" in rules else [job.commands.explain(*rules, "--nearby"), auto]


REMEDIES = (
    Remedy(
        topic="benchmark",
        words="Each new shape is autotuned. Try cudnn.benchmark = False",
        bound=lambda job: min(job.tuning_us, job.step.wall_us - job.step.convolution_us),
        judge=findings.benchmark,
    ),
    Remedy(
        topic="shapes",
        words="Each new size is planned. Pad inputs to a few sizes; or let small layers run "
        "kernels that need no plan, with --nearby or --auto",
        # Without the autotuner, what it tuned would be planned.
        bound=lambda job: min(job.planning_us or job.tuning_us, job.idle_us),
        tries=_new_size_tries,
    ),
    Remedy(
        topic="host",
        words="The GPU waits for the host. Look at data loading and at calls that wait, such as "
        ".item(); or try a larger batch or {fewer_launches}",
        bound=lambda job: job.idle_us - job.tuning_us - job.planning_us,
        unless=lambda job: job.explanation.limit != Limit.HOST,
    ),
    Remedy(
        topic="record_shapes",
        words="The trace lacks these calls' shapes, so what they could gain is unknown. "
        "Profile with record_shapes=True, or run",
        row_bound=lambda cost: cost.time_us or 0 if isinstance(cost.row, Unshaped) else 0,
        tries=lambda job: [job.commands.explain()],
    ),
    Remedy(
        topic="tune",  # measured in two parts, engines and routes
        words="Look for faster algorithms, and test them on the step",
        applies=lambda problem: True,
        row_bound=_above_floor,
        unless=_has_picks,
        tries=_tuning_tries,
    ),
    Remedy(
        topic="engines",
        words="Run the fastest cuDNN engine for each problem",
        name="other cuDNN engines",
        test=("--picks", PICKS),
        saving=lambda m: m.current - m.best_engine,
        edit=lambda commands, _: commands.tune_and_run("--cudnn-only"),
    ),
    Remedy(
        topic="routes",
        words="Beyond the best engines, take other routes ({routes}) for {layers}",
        name="other routes than cuDNN's best",
        test=("--picks", PICKS),
        saving=_route_saving,
        edit=lambda commands, _: commands.tune_and_run(),
    ),
    Remedy(
        topic="linear",
        words="{layers}: this layer is a Linear over patches that do not overlap. "
        "Writing it as one is the permanent fix",
        saving=_linear_saving,
        edit=lambda _, p: (
            f"nn.Linear({math.prod(p.weight[1:])}, {p.weight[0]}) on the flattened patches"
        ),
    ),
    Remedy(
        topic="channels_last",
        words="Test the other layout. It spares transposes, but can slow the other layers by "
        "more, so change nothing until the step is timed",
        name="channels_last",
        applies=lambda p: p.layout == "contiguous" and len(p.input) > 3 and p.dtype != "float64",
        test=("--channels-last",),
        row_bound=_layout_bound,
        # It cannot be tested on compiled code or on a graph.
        unless=lambda job: job.commands.tested_layout or job.is_compiled or any(job.replayed),
        variant=lambda problem: problem.replace(layout="channels_last"),
        saving=_copies_spared,
    ),
    Remedy(
        topic="bias",
        words="Biases take their own kernels. Try torch.compile to fuse them",
        row_bound=lambda cost: cost.kinds.get(KernelKind.BIAS, 0),
        unless=lambda job: job.is_compiled,
    ),
    Remedy(
        topic="half_precision",
        words="If the numerics allow it, try torch.autocast in place of float32. It adds casts",
        name="bfloat16",
        applies=lambda problem: problem.dtype == "float32",
        row_bound=lambda cost: max((cost.time_us or 0) - cost.half_floor_us, 0),
        variant=lambda problem: problem.replace(dtype="bfloat16"),
    ),
    Remedy(
        topic="determinism",
        words="Give up determinism, if you can do without it",
        name="giving up determinism",
        applies=lambda problem: problem.deterministic,
        variant=lambda problem: problem.replace(deterministic=False),
        edit=lambda *_: (
            "torch.backends.cudnn.deterministic = False; torch.use_deterministic_algorithms(False)"
        ),
    ),
    Remedy(
        topic="deterministic",
        words="Turn determinism on",
        applies=lambda problem: not problem.deterministic,
        variant=lambda problem: problem.replace(deterministic=True),
        judge=findings.price_of_determinism,
    ),
)


def suggestions(job: TimedJob) -> Iterator[Suggestion]:
    """Those whose bound is worth a test."""
    for remedy in REMEDIES:
        most = remedy.bound(job) if remedy.bound else 0.0
        if remedy.row_bound:
            covered = (c for c in job.costs if remedy.covers(getattr(c.row, "problem", None)))
            most += sum(map(remedy.row_bound, covered))
        if most > WORTH_TRYING * job.step.wall_us and not remedy.unless(job):
            means = "CUDA graphs" if job.is_compiled else "torch.compile"
            means = "a graph of the whole step" if any(job.replayed) else means
            words = remedy.words.format(fewer_launches=means)
            tries = remedy.tries(job) if remedy.tries else [job.commands.explain(*remedy.test)]
            yield Suggestion(
                topic=remedy.topic,
                summary=words + (":" if remedy.tries or remedy.test else ". Then compare:"),
                saving_us=most,
                commands=tuple(tries),
            )


def variants_of(problem: Problem) -> dict[str, Problem]:
    return {r.topic: r.variant(problem) for r in REMEDIES if r.variant and r.covers(problem)}


def _finding(remedy: Remedy, sample: Measurements, commands: Commands) -> Iterator[Finding]:
    saving = sample.per_step(remedy.saved_by)
    ranked = sorted(sample.measured, key=lambda m: -m.job.calls * remedy.saved_by(m))
    if sample.matters(saving):
        gainers = [m for m in ranked if remedy.saved_by(m) > 0]
        words = remedy.words.format(
            layers=findings.layers_of(row for m in gainers for row in m.job.rows),
            routes=", ".join(dict.fromkeys(m.route.without_inner for m in gainers if m.route)),
        )
        edit = remedy.edit(commands, ranked[0].job.problem) if remedy.edit else None
        test = commands.explain(*remedy.test) if remedy.test else findings.TEST_EDIT
        yield Finding(remedy.topic, f"{words}.", saving, edit, test=test)
    elif remedy.name and any(
        remedy.topic in m.variants or remedy.saved_by(m) or not remedy.variant for m in ranked
    ):
        words = f"The convolutions would gain nothing from {remedy.name}."
        if sample.matters(-saving):
            words += f" It would cost them {show_duration(-saving)} a step."
        yield Finding(remedy.topic, words, saving)


def findings_of(sample: Measurements, commands: Commands) -> list[Finding]:
    """Those with a change first, then those to test, each with the largest saving first."""
    found: list[Finding] = []
    for remedy in REMEDIES:
        found += remedy.judge(sample) if remedy.judge else _finding(remedy, sample, commands)
    found += findings.remarks(sample.rows)
    return sorted(found, key=lambda f: (not f.change, -(f.saving_us or 0) if f.test else 0))
