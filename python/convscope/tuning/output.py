"""tune's Store: the picks file that one process resumes from, and merges into as it goes."""

from __future__ import annotations

import dataclasses
import math
import time
from collections.abc import Iterable

from convscope.bench.remote import flags_for
from convscope.native.neighbours import watch_on
from convscope.picks.file import Pick, Picks, Section, in_any_batch, is_finished, section_for
from convscope.picks.provenance import Provenance
from convscope.progress import progress
from convscope.results.problem_files import Job
from convscope.search.candidate_order import untried_routes
from convscope.search.efforts import NORMAL, Options
from convscope.search.invariant import largest_batch
from convscope.search.shortlist import SearchTimes
from convscope.tuning.account import Fate
from convscope.tuning.attempt import SharedDevice
from convscope.tuning.plan import Task
from convscope.tuning.scheduler import Scheduler
from convscope.values import files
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


def _progress_of_forms(tasks: list[Task], doing: str) -> Iterable[Task]:
    return progress(tasks, f"{doing} for compiled code")


class Output:
    """`known` are the picks from before. With no `path`, the new ones are only held."""

    def __init__(
        self, device: SharedDevice, options: Options, known: Picks, path: files.PathLike | None
    ) -> None:
        self._device, self._options, self.known, self.path = device, options, known, path
        self.environment = device.worker.environment
        self.notes: list[str] = []
        self.fates: dict[Problem, Fate] = {}  # by `key`
        section = section_for(known, self.environment.gpu, self.environment.cudnn)
        earlier = section.picks if section else []
        self._earlier = {pick.key()[0]: pick for pick in earlier if pick.layer is None}
        for pick in () if options.times_every_size else filter(is_finished, earlier):
            for other in pick.other_problems():
                if other not in self._earlier or not is_finished(self._earlier[other]):
                    self._earlier[other] = pick
        self._picks: list[Pick] = []
        self._eager_times: dict[Problem, SearchTimes | None] = {}  # for the forms, by `key`
        self._saved, self._saved_at = 0, time.monotonic()
        # Picks count once the GPU has been seen quiet, both before and after their search.
        self._watch, self._was_busy = watch_on(device.worker.uuid), False
        self._pending: dict[Problem, tuple[Job, Pick]] = {}
        self._spoilt: set[Problem] = set()

    def _is_invariant(self, problem: Problem) -> bool:
        return self._options.batch_invariant and problem.pass_ == "forward"

    def options_for(self, job: Job) -> Options:
        return dataclasses.replace(
            self._options,
            cudnn_off=not flags_for(job).cudnn_enabled,
            batch_invariant=self._is_invariant(job.problem),
            for_compiled=job.eager is not None,
        )

    def key(self, problem: Problem) -> Problem:
        """The same for problems that share a pick."""
        return (in_any_batch if self._is_invariant(problem) else canonical)(problem)

    def _earlier_pick(self, problem: Problem, options: Options) -> Pick | None:
        """One that was finished under these options."""
        pick = self._earlier.get(self.key(problem))
        if pick and pick.batches and pick.batches[1] < largest_batch(problem, options.max_batch):
            return None
        return pick if pick and options.are_met_by(pick.source) else None

    def is_finished(self, job: Job) -> bool:
        options = self.options_for(job)
        if job.eager and (pick := self._earlier.get(self.key(job.problem))):
            provenance = Provenance.parse(pick.source)
            if not provenance or not provenance.tuned:
                return True  # somebody chose it, and nobody has asked for another
        alike = (job.problem, job.problem.replace(bias=False))
        held = (self._earlier.get(in_any_batch(problem)) for problem in alike)
        if not options.batch_invariant and any(pick and pick.batches for pick in held):
            note = OVERRULED
        elif not (pick := self._earlier_pick(job.problem, options)) or is_finished(pick):
            return pick is not None
        elif (Provenance.parse(pick.source) or options.provenance()).effort != options.effort.name:
            note = OUTDATED  # a shallower search might lose more than newer kernels gain
        else:
            return False
        if note not in self.notes:
            self.notes.append(note)
        return True

    def section(self, start: int = 0) -> Section:
        return Section(self.environment.gpu or "", self.environment.cudnn or 0, self._picks[start:])

    def _was_better_before(self, problem: Problem, pick: Pick) -> bool:
        """An earlier tune with these options was cut short too, but got further."""
        earlier = self._earlier.get(self.key(problem))
        if not earlier or (earlier.source, earlier.kernels) != (pick.source, pick.kernels):
            return False
        is_like = (earlier.problem, earlier.batches) == (pick.problem, pick.batches)
        is_faster = (earlier.time_us or math.inf) < (pick.time_us or 0)
        return is_like and is_faster and earlier.algorithm != pick.algorithm

    def _keep(self, job: Job, pick: Pick) -> bool:
        """Returns whether it is finished. If not, it replaces none that is finished or faster."""
        options = self.options_for(job)
        finished = options.are_met_by(pick.source)
        least = dataclasses.replace(options, effort=NORMAL, for_compiled=True)
        if finished or not (
            self._earlier_pick(job.problem, least) or self._was_better_before(job.problem, pick)
        ):
            self._picks.append(pick)
        return finished

    def _keep_unfinished(self, job: Job, pick: Pick, *, busy_gpu: bool = False) -> None:
        provenance = self.options_for(job).provenance(finished=False, busy_gpu=busy_gpu)
        self._keep(job, dataclasses.replace(pick, source=str(provenance)))

    def _settle_pending(self) -> None:
        is_busy = False
        if self._watch.is_on():
            with self._device.turn():
                is_busy = self._watch.is_busy(afresh=True)
        if is_busy or self._was_busy:
            self._spoilt.update(self._pending)
        self._was_busy = is_busy
        for key, (job, pick) in self._pending.items():
            if key in self._spoilt:
                self._keep_unfinished(job, pick, busy_gpu=True)
                fate = Fate.BUSY
            else:
                fate = Fate.TUNED if self._keep(job, pick) else Fate.CUT_SHORT
            others = map(self.key, pick.other_problems())
            self.fates |= dict.fromkeys(others, Fate.NEARBY if fate == Fate.TUNED else fate)
            self.fates[key] = fate
        self._pending.clear()

    def _save(self) -> None:
        if self.path is not None and self._picks[self._saved :]:
            Picks([self.section(self._saved)]).save(self.path)
        self._saved, self._saved_at = len(self._picks), time.monotonic()

    def add(self, job: Job, pick: Pick) -> None:
        self._pending[self.key(job.problem)] = job, pick
        if self._watch.is_on():
            self._keep_unfinished(job, pick)  # in case we are killed first

    def after(self, task: Task) -> None:
        late = any(attempt.ran_out_of_time() for attempt in task.attempts if not attempt.pick)
        for job in task.jobs:  # until a pick is kept for it
            self.fates[self.key(job.problem)] = Fate.UNTUNED if late else Fate.FAILED
        for attempt in task.attempts:
            if (key := self.key(attempt.job.problem)) in self._eager_times:
                self._eager_times[key] = attempt.search_times()
        if time.monotonic() - self._saved_at > SAVE_EVERY_SECONDS:
            if self._watch.is_due():
                self._settle_pending()
            self._save()

    def _schedule(self, given: list[Task], forms: list[Task]) -> None:
        """The forms come last, to learn from the others, and get what those leave of a budget."""
        attempts = (attempt for task in forms for attempt in task.attempts)
        sources = [(a, self.key(a.job.eager.problem)) for a in attempts if a.job.eager]
        self._eager_times = dict.fromkeys(eager for _, eager in sources)
        Scheduler(self._device, self, progress, self.notes).tune(given)
        for attempt, eager in sources:
            if eager_times := self._eager_times[eager]:
                attempt.shortlist = eager_times.shortlist_for(attempt.job.problem)
        if forms and time.monotonic() < self._device.deadline:
            Scheduler(self._device, self, _progress_of_forms, self.notes).tune(forms)

    def tune(self, given: list[Task], forms: Iterable[Task] = ()) -> None:
        """`forms` are the tasks of those that compiled code will ask for."""
        if not (tasks := [*given, *forms]):
            return
        self.fates |= {self.key(job.problem): Fate.UNTUNED for task in tasks for job in task.jobs}
        try:
            self._settle_pending()
            if self._options.routes:
                attempts = (attempt for task in tasks for attempt in task.attempts)
                self._device.worker.prepare(
                    (a.job.problem, untried_routes(a.job.problem, a.options)) for a in attempts
                )
            self._schedule(given, tasks[len(given) :])
        finally:
            self._save()  # first, since the look may have to wait for its turn
            if self._pending:
                self._settle_pending()
                self._save()
