"""Tunes one process's share of the problems, within a budget, saving as it goes."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import time
from dataclasses import dataclass, field

from convscope.bench.client import Worker
from convscope.bench.protocol import Failed, OutOfTime
from convscope.bench.remote import RemoteBench, flags_for
from convscope.bench.turns import turn_on
from convscope.progress import progress
from convscope.search.efforts import NORMAL, Options
from convscope.search.family import shared_picks, standing_for
from convscope.search.invariant import InvariantTuner, largest_batch
from convscope.search.tuner import NoPick, Tuner
from convscope.values import defaults, files
from convscope.values.families import FEW_SIZES, by_family, spanning
from convscope.values.picks import Pick, Picks, Section, in_any_batch, is_finished, section_for
from convscope.values.problem import Problem, canonical
from convscope.values.problem_files import Job
from convscope.values.provenance import Provenance
from convscope.values.words import Status

SAVE_EVERY_SECONDS = 1.0
# Under a budget a problem may take this many even shares of what is left, since most need less.
SHARES_PER_PROBLEM = 1.5
SHORTEST_SHARE_SECONDS = 2.0
# The rest of a share is for the finalists and the check.
SEARCH_FRACTION = 0.7
# One candidate may take this much of a share before it counts as hung.
PATIENCE_FRACTION, SHORTEST_PATIENCE_SECONDS = 0.2, 3.0
OVERRULED = (
    "Some problems were not tuned, since the file has batch-invariant picks for them, which would "
    "overrule the new ones. Tune into another file for speed alone."
)
OUTDATED = (
    "Some picks are older than convscope's kernels, and were kept since they come from a higher "
    "effort. Tune at that effort to renew them."
)


def _site(job: Job) -> str:
    layers = ", ".join(dict.fromkeys(row.layer for row in job.rows if row.layer))
    return f"{layers or job.problem.name} {job.problem}".strip()


@dataclass(frozen=True)
class Task:
    """Sizes of one family, and those of them that are to be timed."""

    jobs: list[Job]
    timed: list[Job]


@dataclass
class Share:
    """`known` are the picks from before. `deadline` is on time.monotonic."""

    worker: Worker
    options: Options
    known: Picks
    output: files.PathLike | None = None
    deadline: float = math.inf
    picks: list[Pick] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        environment = self.worker.environment
        section = section_for(self.known, environment.gpu, environment.cudnn)
        earlier = section.picks if section else []
        self._earlier = {pick.key()[0]: pick for pick in earlier if pick.layer is None}
        for pick in filter(is_finished, earlier):
            for other in () if self.options.times_every_size else pick.other_problems():
                if other not in self._earlier or not is_finished(self._earlier[other]):
                    self._earlier[other] = pick
        self._saved = 0

    def _options_for(self, job: Job) -> Options:
        return dataclasses.replace(
            self.options,
            cudnn_off=not flags_for(job).cudnn_enabled,
            batch_invariant=self.options.batch_invariant and job.problem.pass_ == "forward",
        )

    def key(self, job: Job) -> Problem:
        """The same for jobs that share a pick."""
        return (in_any_batch if self._options_for(job).batch_invariant else canonical)(job.problem)

    def _has_pick(self, job: Job, options: Options) -> bool:
        pick = self._earlier.get(self.key(job))
        if (
            pick
            and pick.batches
            and pick.batches[1] < largest_batch(job.problem, options.max_batch)
        ):
            return False
        return pick is not None and options.are_met_by(pick.source)

    def is_finished(self, job: Job) -> bool:
        options = self._options_for(job)
        held = self._earlier.get(in_any_batch(job.problem))
        if held and held.batches and not options.batch_invariant:
            self._note_once(OVERRULED)
            return True
        if not self._has_pick(job, options):
            return False
        pick = self._earlier[self.key(job)]
        if is_finished(pick):
            return True
        # Its kernels are older. A shallower search might still lose more than newer ones gain.
        went_deeper = Provenance.parse(pick.source) != options.provenance()
        if went_deeper:
            self._note_once(OUTDATED)
        return went_deeper

    def _note_once(self, note: str) -> None:
        if note not in self.notes:
            self.notes.append(note)

    def section(self, start: int = 0) -> Section:
        environment = self.worker.environment
        return Section(environment.gpu or "", environment.cudnn or 0, self.picks[start:])

    def tasks(self, jobs: list[Job]) -> list[Task]:
        """The heaviest first. A layer with many sizes is one task."""
        tasks = []
        for family in by_family(jobs, lambda job: job.problem).values():
            options = self._options_for(family[0])
            if len(family) <= FEW_SIZES or options.times_every_size:
                tasks += [Task([job], [job]) for job in family]
            else:
                by_size = {job.problem.input: job for job in family}
                tasks.append(Task(family, [by_size[size] for size in spanning(list(by_size))]))
        return sorted(tasks, key=lambda task: -sum(job.weight_us() for job in task.jobs))

    def tune_problem(self, job: Job, seconds: float) -> tuple[Tuner, Pick]:
        """Raises NoPick or Failed."""
        options, site = self._options_for(job), _site(job)
        patience = max(PATIENCE_FRACTION * seconds, SHORTEST_PATIENCE_SECONDS)
        bench = RemoteBench(self.worker, job, min(patience, defaults.HANG_SECONDS), self.deadline)
        kind = InvariantTuner if options.batch_invariant else Tuner
        with turn_on(self.worker.uuid, self.deadline):
            tuner = kind.on(bench, job, options, time.monotonic() + SEARCH_FRACTION * seconds)
            pick = tuner.run()
        if bench.troubles:
            self.notes.append(
                f"The search for {site} is unfinished, since {' and '.join(bench.troubles)}. "
                "The next tune repeats it."
            )
        self.notes += [
            f"{candidate.id} crashed on {site}: {candidate.detail}."
            for candidate in tuner.search.results()
            if candidate.status == Status.CRASHED
        ]
        return tuner, pick

    def _carry_out(self, task: Task, seconds: float) -> int:
        """`seconds` are for each size that is timed. Returns how many searches were cut short."""
        tuned: list[tuple[Job, Tuner, Pick]] = []
        for job in task.timed:
            try:
                tuned.append((job, *self.tune_problem(job, seconds)))
            except (NoPick, Failed) as reason:
                self.notes.append(f"No pick for {_site(job)}: {reason}.")
                continue
            if len(task.jobs) > 1:  # until the family's own takes its place, in case of Ctrl-C
                self._keep(job, tuned[-1][2])
        picks = [pick for _, _, pick in tuned]
        if len(task.jobs) > 1:
            with contextlib.suppress(OutOfTime), turn_on(self.worker.uuid, self.deadline):
                picks = shared_picks([tuner for _, tuner, _ in tuned]) or picks
            sizes = [job.problem.input for job in task.jobs]
            picks = standing_for(picks, sizes, at_any_distance=len(picks) == len(task.timed))
        return sum(
            not self._keep(job, pick) for (job, _, _), pick in zip(tuned, picks, strict=True)
        )

    def _save(self) -> None:
        if self.output is not None and self.picks[self._saved :]:
            Picks([self.section(self._saved)]).save(self.output)
        self._saved = len(self.picks)

    def _keep(self, job: Job, pick: Pick) -> bool:
        """Returns whether it is finished. If not, it does not replace one that is."""
        options = self._options_for(job)
        finished = options.are_met_by(pick.source)
        if finished or not self._has_pick(job, dataclasses.replace(options, effort=NORMAL)):
            self.picks.append(pick)
        return finished

    def tune(self, tasks: list[Task]) -> None:
        unfinished, saved_at = 0, time.monotonic()
        to_time = sum(len(task.timed) for task in tasks)
        try:
            for done, task in enumerate(progress(tasks, "Tuning")):
                left = self.deadline - time.monotonic()
                if left <= 0:
                    counts = [len(each.jobs) for each in tasks]
                    self.notes.append(
                        f"The budget ran out with {sum(counts[done:])} of {sum(counts)} problems "
                        f"untuned, starting with {task.jobs[0].problem}. "
                        "Tune into the same file to go on."
                    )
                    break
                share = max(SHARES_PER_PROBLEM * left / to_time, SHORTEST_SHARE_SECONDS)
                unfinished += self._carry_out(task, min(share, left / len(task.timed)))
                to_time -= len(task.timed)
                if time.monotonic() - saved_at > SAVE_EVERY_SECONDS:
                    self._save()
                    saved_at = time.monotonic()
        finally:
            self._save()
        if unfinished:
            self.notes.append(f"{unfinished} searches were cut short, and are marked unfinished.")
