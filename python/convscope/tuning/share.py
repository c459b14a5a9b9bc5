"""Tunes one process's share of the problems, within a budget, saving as it goes."""

from __future__ import annotations

import dataclasses
import itertools
import math
import time
from dataclasses import dataclass, field

from convscope.bench.client import Worker
from convscope.bench.neighbours import watch_on
from convscope.bench.remote import flags_for
from convscope.picks.file import Pick, Picks, Section, in_any_batch, is_finished, section_for
from convscope.picks.nearby import scaled_us
from convscope.picks.provenance import Provenance
from convscope.progress import progress
from convscope.results.problem_files import Job
from convscope.search.efforts import NORMAL, Options
from convscope.search.family import shared_picks, standing_for
from convscope.search.invariant import largest_batch
from convscope.tuning.account import Fate
from convscope.tuning.attempt import Attempt, Budget
from convscope.tuning.budget import SHORTEST_SHARE_SECONDS, WEIGHING_PART, share_seconds, stake_us
from convscope.values import files
from convscope.values.families import FEW_SIZES, by_family, spanning
from convscope.values.problem import Problem, canonical

SAVE_EVERY_SECONDS = 1.0
OVERRULED = (
    "Some problems were not tuned, since the file has batch-invariant picks for them, which would "
    "overrule the new ones. Tune into another file for speed alone."
)
OUTDATED = (
    "Some picks are older than convscope's kernels, and were kept since they come from a higher "
    "effort. Tune at that effort to renew them."
)


@dataclass
class Task:
    """Sizes of one family, and a search for each of those that are to be timed."""

    jobs: list[Job]
    attempts: list[Attempt]
    stake_us: float  # the most that it can save of all their calls; a guess until it is weighed


def _by_stake(tasks: list[Task]) -> list[Task]:
    return sorted(tasks, key=lambda task: -task.stake_us)


@dataclass
class Share:
    """`known` are the picks from before. `deadline` is on time.monotonic, before any waits."""

    worker: Worker
    options: Options
    known: Picks
    output: files.PathLike | None = None
    deadline: float = math.inf
    picks: list[Pick] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    fates: dict[Problem, Fate] = field(default_factory=dict)  # by `key`

    def __post_init__(self) -> None:
        environment = self.worker.environment
        section = section_for(self.known, environment.gpu, environment.cudnn)
        earlier = section.picks if section else []
        self._earlier = {pick.key()[0]: pick for pick in earlier if pick.layer is None}
        for pick in filter(is_finished, earlier):
            for other in () if self.options.times_every_size else pick.other_problems():
                if other not in self._earlier or not is_finished(self._earlier[other]):
                    self._earlier[other] = pick
        self._saved, self._saved_at = 0, time.monotonic()
        self._budget, self._watch = Budget(self.worker, self.deadline), watch_on(self.worker.uuid)
        # Picks count once the GPU has been seen quiet, both before and after their search.
        self._unvouched: dict[Problem, tuple[Job, Pick]] = {}
        self._was_busy = False
        self._spoilt: set[Problem] = set()

    def _options_for(self, job: Job, sizes_vary: bool = False) -> Options:
        return dataclasses.replace(
            self.options,
            sizes_vary=sizes_vary,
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
        alike = (job.problem, job.problem.replace(bias=False))
        held = (self._earlier.get(in_any_batch(problem)) for problem in alike)
        if not options.batch_invariant and any(pick and pick.batches for pick in held):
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

    def _task(self, jobs: list[Job], timed: list[Job], sizes_vary: bool) -> Task:
        attempts = [Attempt(job, self._options_for(job, sizes_vary), self._budget) for job in timed]
        return Task(jobs, attempts, sum(job.weight_us() for job in jobs))

    def tasks(self, jobs: list[Job]) -> list[Task]:
        """The heaviest first. A layer with many sizes is one task."""
        tasks = []
        for family in by_family(jobs, lambda job: job.problem).values():
            options = self._options_for(family[0])
            if len(family) <= FEW_SIZES or options.times_every_size:
                tasks += [self._task([job], [job], len(family) > 1) for job in family]
            else:
                by_size = {job.problem.input: job for job in family}
                tasks.append(
                    self._task(family, [by_size[s] for s in spanning(list(by_size))], True)
                )
        return _by_stake(tasks)

    def _left(self) -> float:
        return self._budget.left()

    def _weigh(self, tasks: list[Task]) -> None:
        """Arithmetic is a poor guide: a depthwise layer can take twenty times its floor."""
        enough = (1 - WEIGHING_PART) * self._left()
        for task in progress(tasks, "Timing PyTorch's picks"):
            if self._left() <= max(enough, SHORTEST_SHARE_SECONDS):
                break
            attempt = task.attempts[len(task.attempts) // 2]
            if time_us := attempt.weigh(max(self._left() / len(tasks), SHORTEST_SHARE_SECONDS)):
                timed = attempt.job.problem
                each = stake_us(timed, time_us, self.worker.environment)
                task.stake_us = sum(j.calls * scaled_us(each, timed, j.problem) for j in task.jobs)

    def _carry_out(self, task: Task, seconds: float) -> None:
        """`seconds` are for each size that is timed."""
        for attempt in task.attempts:
            attempt.go_on(seconds)
            if attempt.pick and len(task.jobs) > 1:
                self._offer(attempt.job, attempt.pick)  # in case of Ctrl-C, until the family's own
        tuned = [attempt for attempt in task.attempts if attempt.pick]
        picks = [attempt.pick for attempt in tuned if attempt.pick]
        if len(task.jobs) > 1:
            if self._left() > 0:
                with self._budget.turn():
                    for attempt in tuned:
                        attempt.renew_deadline()
                    picks = shared_picks([each.tuner for each in tuned if each.tuner]) or picks
            sizes = [job.problem.input for job in task.jobs]
            picks = standing_for(picks, sizes, at_any_distance=len(picks) == len(task.attempts))
        for attempt, pick in zip(tuned, picks, strict=True):
            self._offer(attempt.job, pick)
        late = any(attempt.ran_out_of_time() for attempt in task.attempts if not attempt.pick)
        for job in task.jobs:  # until a pick is kept for it
            self.fates[self.key(job)] = Fate.UNTUNED if late else Fate.FAILED

    def _as_unfinished(self, job: Job, pick: Pick, *, busy_gpu: bool = False) -> Pick:
        provenance = self._options_for(job).provenance(finished=False, busy_gpu=busy_gpu)
        return dataclasses.replace(pick, source=str(provenance))

    def _offer(self, job: Job, pick: Pick) -> None:
        self._unvouched[self.key(job)] = job, pick
        if self._watch.is_on():
            self._keep(job, self._as_unfinished(job, pick))  # in case we are killed first

    def _vouch(self) -> None:
        is_busy = False
        if self._watch.is_on():
            with self._budget.turn():
                is_busy = self._watch.is_busy(afresh=True)
        if is_busy or self._was_busy:
            self._spoilt.update(self._unvouched)
        self._was_busy = is_busy
        for key, (job, pick) in self._unvouched.items():
            if key in self._spoilt:
                self._keep(job, self._as_unfinished(job, pick, busy_gpu=True))
                fate = Fate.BUSY
            else:
                fate = Fate.TUNED if self._keep(job, pick) else Fate.CUT_SHORT
            lent = Fate.NEARBY if fate == Fate.TUNED else fate
            self.fates |= {
                self.key(Job(other, rows=job.rows)): lent for other in pick.other_problems()
            }
            self.fates[key] = fate
        self._unvouched.clear()

    def _save(self) -> None:
        if self.output is not None and self.picks[self._saved :]:
            Picks([self.section(self._saved)]).save(self.output)
        self._saved, self._saved_at = len(self.picks), time.monotonic()

    def _was_better_before(self, job: Job, pick: Pick) -> bool:
        """An earlier tune with these options was cut short too, but got further."""
        earlier = self._earlier.get(self.key(job))
        if not earlier or (earlier.source, earlier.kernels) != (pick.source, pick.kernels):
            return False
        is_like = (earlier.problem, earlier.batches) == (pick.problem, pick.batches)
        is_faster = (earlier.time_us or math.inf) < (pick.time_us or 0)
        return is_like and is_faster and earlier.algorithm != pick.algorithm

    def _keep(self, job: Job, pick: Pick) -> bool:
        """Returns whether it is finished. If not, it replaces none that is finished or faster."""
        options = self._options_for(job)
        finished = options.are_met_by(pick.source)
        if finished or not (
            self._has_pick(job, dataclasses.replace(options, effort=NORMAL))
            or self._was_better_before(job, pick)
        ):
            self.picks.append(pick)
        return finished

    def _close(self, task: Task) -> None:
        self.notes += [note for attempt in task.attempts for note in attempt.notes()]
        task.attempts.clear()  # each holds all its candidates

    def _round(self, tasks: list[Task]) -> tuple[list[Task], list[Task]]:
        """Returns those that want more time, and those whose turn never came."""
        wanting: list[Task] = []
        stakes = list(itertools.accumulate(task.stake_us for task in reversed(tasks)))[::-1]
        searches = sum(len(task.attempts) for task in tasks)
        for done, task in enumerate(progress(tasks, "Tuning")):
            if (left := self._left()) <= 0:
                return wanting, tasks[done:]
            count = len(task.attempts)
            seconds = share_seconds(
                left,
                of_stakes=task.stake_us / stakes[done] if stakes[done] else 0,
                of_searches=count / searches,
                searches=count,
            )
            self._carry_out(task, seconds)
            searches -= count
            if any(attempt.wants_more_time() for attempt in task.attempts):
                wanting.append(task)
            else:
                self._close(task)
            if time.monotonic() - self._saved_at > SAVE_EVERY_SECONDS:
                if self._watch.is_due():
                    self._vouch()
                self._save()
        return wanting, []

    def tune(self, tasks: list[Task]) -> None:
        """Under a budget, what the quick searches leave goes back to those that were cut short."""
        if not tasks:
            return
        self.fates |= {self.key(job): Fate.UNTUNED for task in tasks for job in task.jobs}
        try:
            self._vouch()
            if self.options.routes:
                self.worker.prepare(
                    (a.job.problem, a.options.seeks_stand_in)
                    for task in tasks
                    for a in task.attempts
                )
            if self.deadline < math.inf and len(tasks) > 1:
                self._weigh(tasks)
            wanting, untuned = self._round(_by_stake(tasks))
            while wanting and self._left() > SHORTEST_SHARE_SECONDS:
                again, passed_over = self._round(wanting)
                wanting = again + passed_over
        finally:
            self._save()  # first, since the look may have to wait for its turn
            if self._unvouched:
                self._vouch()
                self._save()
        for task in wanting:
            self._close(task)
        if untuned:
            self.notes.append(f"The budget ran out before {untuned[0].jobs[0].problem}.")
