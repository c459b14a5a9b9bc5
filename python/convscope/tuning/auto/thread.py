"""The thread behind auto(): it looks at the job, tunes what is missing and heavy, and rests."""

from __future__ import annotations

import dataclasses
import math
import time
from collections import Counter
from collections.abc import Callable, Hashable
from functools import partial
from typing import TYPE_CHECKING

from convscope.bench.client import device_index
from convscope.errors import InputError
from convscope.native.picks import pick_table
from convscope.picks.cache import BASELINE_ONLY, PickCache
from convscope.picks.file import Pick, Picks, Section, is_finished, merge
from convscope.results.problem_files import Job
from convscope.tuning.auto.paused_device import PausedDevice
from convscope.tuning.auto.pauses import Pauses, Stopped, place_in_group
from convscope.tuning.auto.sample import Sample, Sampler, combined
from convscope.tuning.auto.untuned import KnownTimes, untuned_tasks
from convscope.tuning.plan import Task
from convscope.tuning.scheduler import Scheduler
from convscope.values.families import family_of
from convscope.values.problem import Problem
from convscope.values.words import Status

if TYPE_CHECKING:
    from convscope.native import _C

# With nothing to do it looks again after a rest that doubles, up to a minute. Reading a sample
# takes the GIL, so a rest also lasts this many times as long as the last look did.
SHORTEST_REST_SECONDS, LONGEST_REST_SECONDS, REST_FOR_EACH_SECOND = 1.0, 60.0, 100
MOST_FAILURES = 2  # of one family, which the next run then tries again
# A new table takes time in proportion to the whole cache, so picks are swapped in by the handful.
SECONDS_BETWEEN_SWAPS = 2.0
GRAPHS_KEEP = "CUDA graphs keep their algorithms, so new picks wait for the next capture or run."


def _only(picks: Picks, *, deterministic: bool) -> list[Section]:
    return [
        Section(s.gpu, s.cudnn, [p for p in s.picks if p.problem.deterministic == deterministic])
        for s in picks.environments
    ]


class Tuning:
    """Also auto's Store. Making one puts the cached picks into the rule.

    `complain` takes a topic and a sentence.
    """

    def __init__(
        self, rule: _C.Rule, cache: PickCache, pauses: Pauses, complain: Callable[[str, str], None]
    ) -> None:
        self._rule, self._cache, self._pauses, self._complain = rule, cache, pauses, complain
        self._refresh()
        # Under the determinism flags a job ends with the picks that it began with.
        self._fixed = _only(cache.picks(), deterministic=True)
        self._swapped_at = time.monotonic()
        rule.use_picks(self._table())
        self._device: PausedDevice | None = None
        self._gpu = ""  # its name
        self._failures: Counter[Hashable] = Counter()  # by family
        self.tuned: dict[Problem, Pick] = {}
        self.sample: Sample | None = None  # the latest

    def _refresh(self) -> None:
        self._cache.refresh()
        while self._cache.complaints:
            self._complain("reading", self._cache.complaints.pop(0))

    def _table(self) -> _C.PickTable:
        self._version, self.applied = self._cache.version, Picks()
        merge(self.applied, *self._fixed, *_only(self._cache.picks(), deterministic=False))
        return pick_table(self.applied.environments)

    def _swap(self) -> None:
        if self._version != self._cache.version:
            self._rule.use_picks(self._table())  # each thread takes it up at its next step
            self._swapped_at = time.monotonic()

    def _device_for(self, sample: Sample) -> PausedDevice:
        index, self._gpu = device_index(sample.device), sample.name
        if self._device is None or self._device.worker.device != index:
            self._device = PausedDevice(self._pauses, index, partial(self._complain, "trouble"))
        return self._device

    def _known(self) -> list[Pick]:
        return self._cache.entries(self._gpu)

    def _save(self, pick: Pick) -> None:
        try:
            self._cache.add(self._gpu, [pick])
        except InputError as error:
            self._complain("saving", f"its picks serve this run only. {error}")

    def add(self, job: Job, pick: Pick) -> None:
        pick = dataclasses.replace(pick, sizes=None)  # they come and go, and `nearby` serves them
        if self.tuned.get(job.problem) != pick:
            self._save(pick)
            self.tuned[job.problem] = pick
            if self.sample and self.sample.replays:
                self._complain("graphs", f"it tunes the calls that the job replays. {GRAPHS_KEEP}")

    def after(self, task: Task) -> None:
        for attempt in task.attempts:
            if not attempt.pick:
                self._complain("no pick", f"no pick for {attempt.job.problem}: {attempt.failure}.")
            for trouble in attempt.bench.troubles if attempt.bench else ():
                self._complain("trouble", f"{trouble}. The job goes on, and so does tuning.")
        if not all(attempt.pick and is_finished(attempt.pick) for attempt in task.attempts):
            self._failures[family_of(task.jobs[0].problem)] += 1

    def _time_baseline(self, task: Task, device: PausedDevice) -> None:
        """The cache keeps it, so that the next run needs no pause to know what is light."""
        attempt = task.typical
        attempt.time_baseline(device, math.inf)
        problem, baseline = attempt.job.problem, attempt.tuner.baseline if attempt.tuner else None
        if baseline and baseline.status == Status.OK:
            self._save(Pick(problem, baseline.id, time_us=baseline.time_us, source=BASELINE_ONLY))
        else:
            self._failures[family_of(problem)] += 1
        attempt.start_over()  # its search may be many minutes away

    def _round(self, jobs: list[Job], passing: set[Problem], device: PausedDevice) -> bool:
        """Returns whether there was anything to tune."""
        tasks = untuned_tasks(jobs, passing, self._known())
        tasks = [t for t in tasks if self._failures[family_of(t.jobs[0].problem)] < MOST_FAILURES]
        if not tasks:
            return False
        times = KnownTimes(self._known())
        for task in tasks:
            if times.call_us(task.typical.job.problem) is None:
                self._time_baseline(task, device)
        tasks = KnownTimes(self._known()).worth_tuning(tasks, jobs)
        # Ranks begin with different problems, and each finds the others' picks in the cache.
        rank, size = place_in_group()
        for task in (task for turn in range(size) for task in tasks[(rank + turn) % size :: size]):
            self._refresh()
            done = {p.problem for p in self._known() if is_finished(p) and p.layer is None}
            if any(attempt.job.problem not in done for attempt in task.attempts):
                Scheduler(device, self).tune([task])
            if time.monotonic() - self._swapped_at > SECONDS_BETWEEN_SWAPS:
                self._swap()
        return bool(tasks)

    def _look_and_tune(self, sampler: Sampler, may_tune: bool) -> bool:
        earlier = self.sample = sampler.finish(self._pauses)
        sampler.start()
        later = self.sample = sampler.finish(self._pauses)
        self._refresh()
        try:
            if may_tune and earlier and later and earlier.device == later.device:
                return self._round(*combined(earlier.jobs, later.jobs), self._device_for(later))
            return False
        finally:
            if self._device:
                self._device.close()
                self._device.worker.stop()
            self._swap()

    def run(self, sampler: Sampler, *, may_tune: bool) -> None:
        """Until auto() ends, or nothing more can be tuned."""
        rest = SHORTEST_REST_SECONDS
        try:
            while True:
                began = time.thread_time()
                if self._look_and_tune(sampler, may_tune):
                    rest = SHORTEST_REST_SECONDS
                else:
                    self._pauses.rest()
                    self._pauses.sleep(
                        max(rest, REST_FOR_EACH_SECOND * (time.thread_time() - began))
                    )
                    rest = min(2 * rest, LONGEST_REST_SECONDS)
                sampler.start()
        except Stopped:
            pass
        finally:
            self._pauses.rest()
            unfinished = sampler.cut_short()
            self.sample = self.sample or unfinished

    def interrupt(self) -> None:
        """For another thread, so that this one does not wait for the worker's answer."""
        if device := self._device:
            device.worker.interrupt()
