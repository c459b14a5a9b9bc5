"""The thread behind auto(): it looks at the job, tunes what is missing and heavy, and rests."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING

from convscope.bench.client import device_index
from convscope.bench.protocol import Failed
from convscope.blocks.pick_table import pick_table
from convscope.errors import InputError
from convscope.picks.cache import WEIGHED, PickCache
from convscope.picks.file import Pick, Picks, Section, is_finished, merge
from convscope.results.problem_files import Job
from convscope.search.efforts import Options
from convscope.search.family import shared_picks
from convscope.search.tuner import NoPick, Tuner
from convscope.tuning.auto.gate import Disturbed, Gate, GivingUp, PausedBench
from convscope.tuning.auto.pauses import Pauses, Stopped, place_in_group
from convscope.tuning.auto.sample import Survey, Surveyor
from convscope.tuning.untuned import Need, Scales, combined, needs_of
from convscope.values.families import family_of
from convscope.values.problem import Problem
from convscope.values.words import Status

if TYPE_CHECKING:
    from convscope.native import _C

# With nothing to do it looks again after a rest that doubles, up to a minute. Reading a survey
# takes the GIL, so a rest also lasts this many times as long as the last look did.
SHORTEST_REST_SECONDS, LONGEST_REST_SECONDS, REST_FOR_EACH_SECOND = 1.0, 60.0, 100
MOST_DISTURBANCES = 3  # in a row
MOST_FAILURES = 2  # of one family, which the next run then tries again
# A new table takes time in proportion to the whole cache, so picks are swapped in by the handful.
SECONDS_BETWEEN_SWAPS = 2.0


def _only(picks: Picks, *, deterministic: bool) -> list[Section]:
    return [
        Section(s.gpu, s.cudnn, [p for p in s.picks if p.problem.deterministic == deterministic])
        for s in picks.environments
    ]


class Tuning:
    """Making one puts the cached picks into the rule. `complain` takes a topic and a sentence."""

    def __init__(
        self, rule: _C.Rule, cache: PickCache, pauses: Pauses, complain: Callable[[str, str], None]
    ) -> None:
        self._rule, self._cache, self._pauses, self._complain = rule, cache, pauses, complain
        self._refresh()
        # Under the determinism flags a job ends with the picks that it began with.
        self._fixed = _only(cache.picks(), deterministic=True)
        self._swapped_at = time.monotonic()
        rule.use_picks(self._table())
        self._gate: Gate | None = None
        self._failures: Counter[Hashable] = Counter()  # by family
        self._disturbances = 0
        self.tuned: dict[Problem, Pick] = {}
        self.survey: Survey | None = None  # the latest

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

    def _gate_to(self, survey: Survey) -> Gate:
        device = device_index(survey.device)
        if self._gate is None or self._gate.worker.device != device:
            self._let_go()
            self._gate = Gate(self._pauses, device, lambda text: self._complain("trouble", text))
        return self._gate

    def _let_go(self) -> None:
        if gate := self._gate:
            gate.close()
            gate.worker.stop()

    def _tuner_for(self, job: Job, survey: Survey, sizes_vary: bool = False) -> Tuner:
        return Tuner.on(
            PausedBench(self._gate_to(survey), job), job, Options(sizes_vary=sizes_vary)
        )

    def _save(self, survey: Survey, picks: list[Pick]) -> None:
        self._gate_to(survey).vouch()
        try:
            self._cache.add(survey.name, picks)
        except InputError as error:
            self._complain("saving", f"its picks serve this run only. {error}")

    def _weigh(self, need: Need, survey: Survey) -> None:
        job = need.typical()
        baseline = self._tuner_for(job, survey).time_baseline()
        if baseline and baseline.status == Status.OK:
            time_us = baseline.time_us
            self._save(survey, [Pick(job.problem, baseline.id, time_us=time_us, source=WEIGHED)])
        else:
            self._failures[family_of(job.problem)] += 1

    def _tune(self, need: Need, survey: Survey) -> None:
        tuners, picks = [], []
        for job in need.to_time():
            tuners.append(self._tuner_for(job, survey, need.sizes_vary))
            picks.append(tuners[-1].run())
            self._save(survey, picks[-1:])
            self.tuned[job.problem] = picks[-1]
            for trouble in tuners[-1].search.bench.troubles:
                self._complain("trouble", f"{trouble}. The job goes on, and so does tuning.")
        if shared := shared_picks(tuners):
            self._save(survey, shared)
        if not all(map(is_finished, picks)):
            self._failures[family_of(picks[0].problem)] += 1

    def _attempt(self, work: Callable[[Need, Survey], None], need: Need, survey: Survey) -> None:
        try:
            work(need, survey)
            self._disturbances = 0
        except (NoPick, Failed) as reason:
            self._failures[family_of(need.typical().problem)] += 1
            self._complain("no pick", f"no pick for {need.typical().problem}: {reason}.")
        except Disturbed:
            self._pauses.sleep(0)  # unless it is because auto() has ended
            self._disturbances += 1
            if self._disturbances == MOST_DISTURBANCES:
                raise GivingUp("other threads of the job convolve during its pauses") from None
            self._attempt(work, need, survey)

    def _heavy_needs(self, earlier: Survey, later: Survey) -> list[Need]:
        needs = needs_of(earlier.jobs, later.jobs, self._cache.entries(later.name))
        needs = [n for n in needs if self._failures[family_of(n.jobs[0].problem)] < MOST_FAILURES]
        scales = Scales(self._cache.entries(later.name))
        for need in needs:
            if not scales.can_weigh(need.typical()):
                self._attempt(self._weigh, need, later)
        scales = Scales(self._cache.entries(later.name))
        return scales.heavy(needs, combined(earlier.jobs, later.jobs))

    def _round(self, earlier: Survey, later: Survey) -> bool:
        """Returns whether there was anything to tune."""
        needs = self._heavy_needs(earlier, later)
        # Ranks begin with different problems, and each finds the others' picks in the cache.
        rank, size = place_in_group()
        for turn in range(size):
            for need in needs[(rank + turn) % size :: size]:
                self._refresh()
                done = {p.problem for p in self._cache.entries(later.name) if is_finished(p)}
                if any(job.problem not in done for job in need.to_time()):
                    self._attempt(self._tune, need, later)
                if time.monotonic() - self._swapped_at > SECONDS_BETWEEN_SWAPS:
                    self._swap()
        return bool(needs)

    def _look_and_tune(self, surveyor: Surveyor, may_tune: bool) -> bool:
        earlier = self.survey = surveyor.finish(self._pauses)
        surveyor.start()
        later = self.survey = surveyor.finish(self._pauses)
        self._refresh()
        try:
            if may_tune and earlier and later and earlier.device == later.device:
                return self._round(earlier, later)
            return False
        finally:
            self._let_go()
            self._swap()

    def run(self, surveyor: Surveyor, *, may_tune: bool) -> None:
        """Until auto() ends, or nothing more can be tuned."""
        rest = SHORTEST_REST_SECONDS
        try:
            while True:
                began = time.thread_time()
                if self._look_and_tune(surveyor, may_tune):
                    rest = SHORTEST_REST_SECONDS
                else:
                    self._pauses.rest()
                    self._pauses.sleep(
                        max(rest, REST_FOR_EACH_SECOND * (time.thread_time() - began))
                    )
                    rest = min(2 * rest, LONGEST_REST_SECONDS)
                surveyor.start()
        except Stopped:
            pass
        finally:
            self._pauses.rest()
            unfinished = surveyor.cut_short()
            self.survey = self.survey or unfinished

    def interrupt(self) -> None:
        """For another thread, so that this one does not wait for the worker's answer."""
        if gate := self._gate:
            gate.worker.interrupt()
