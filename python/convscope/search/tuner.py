"""Chooses one problem's algorithm, building as few plans as it can."""

from __future__ import annotations

import contextlib
import copy
import math
import time
from collections.abc import Iterable

from convscope.bench.protocol import LONGEST_RUN_US, Bench, Failed, OutOfTime
from convscope.native.neighbours import BUSY
from convscope.picks.file import Pick
from convscope.picks.provenance import kernels_version
from convscope.results.candidates import Candidate, Candidates
from convscope.results.problem_files import Job
from convscope.search.accuracy import most_error, rounding_error
from convscope.search.candidate_order import LAYOUT_ROUTE_ENGINES, CandidateOrder, needless_routes
from convscope.search.efforts import Options
from convscope.search.listing import CUDNN, list_on
from convscope.search.search import Search, beats, time_of
from convscope.search.shortlist import Shortlist
from convscope.values.ids import HEURISTIC, NATIVE, AlgorithmId, Selector
from convscope.values.routes import Trait, routes_with
from convscope.values.words import Chosen, Note, Status

# A route is a finalist if it costs under this many times the best engine. That is generous, since a
# probe's host time is noisy.
ROUTE_FINALIST_FACTOR, MOST_ROUTE_FINALISTS = 1.3, 3
FINAL_ROUNDS, FINAL_SAMPLES = 3, 3
# A lead over PyTorch's pick that is under this must show twice: the best of many is often lucky.
SURE_LEAD = 1.08
CONFIRMING_ROUNDS, CONFIRMING_SAMPLES = 4, 5
# An any-size kernel may cost this much more than PyTorch's pick. That is an eighth of what building
# a plan takes, and about what the host spends on a layer while the GPU waits.
ANY_SIZE_MARGIN_US = 75.0
VALUES_PER_KNOB = 24
REASONS_GIVEN = 3


class NoPick(Exception):
    """Nothing ran and was right. The message says why."""


class Tuner:
    tries_every_engine = False

    @classmethod
    def on(
        cls, bench: Bench, job: Job, options: Options, shortlist: Shortlist | None = None
    ) -> Tuner:
        """Raises Failed."""
        shortlist = shortlist if shortlist and not cls.tries_every_engine else Shortlist()
        engines = LAYOUT_ROUTE_ENGINES if options.routes else 0
        any_size = {r.name for r in routes_with(Trait.ANY_SIZE) if options.seeks_any_size}
        settled = sorted(shortlist.settled_routes - any_size)
        without = (*needless_routes(bench.problem, options), *settled)
        listed = list_on(
            bench, legacy=options.effort.thorough, route_engines=engines, without=without
        )
        # An earlier pick of ours is no measure of what the job can bear.
        own = [row for row in job.rows if row.chosen not in (Chosen.PICK, Chosen.NEARBY)]
        ran = Job(job.problem, rows=own).algorithms()
        running = next((name for name, _ in ran.most_common(1)), None)
        search = Search(bench, options.max_workspace)
        return cls(search, listed, options, running=running, shortlist=shortlist)

    def __init__(
        self,
        search: Search,
        listed: Candidates,
        options: Options,
        *,
        running: AlgorithmId | None = None,
        shortlist: Shortlist | None = None,
    ) -> None:
        """`running` is what the job is known to run now. Otherwise that is the heuristic's pick."""
        self.search = search
        self.listed = listed
        self.options = options
        self.effort = options.effort
        self.stop_at = math.inf  # on time.monotonic; no candidate is started after it
        self.running = running
        self._shortlist = shortlist or Shortlist()
        self.baseline: Candidate | None = None  # PyTorch's pick with benchmark=False
        self.winner: Candidate | None = None
        self.any_size: AlgorithmId | None = None
        self.cut_short = False
        # The best that has passed the check, and the baseline, as they were before time ran out.
        self._held: Candidate | None = None
        self._held_baseline: Candidate | None = None
        self._inaccurate = 0  # candidates that were dropped for it
        search.know(listed)

    def _permitted(self, candidate: Candidate) -> bool:
        spreads = Note.SPREADS in candidate.notes and not self.options.allow_nan_spread
        return candidate.allowed and not spreads and not self._brings_in_tf32(candidate)

    def _brings_in_tf32(self, candidate: Candidate) -> bool:
        """Its check would show that too, but only after its plan had been built and timed."""
        baseline = self.baseline
        return (
            self.listed.problem.dtype == "float32"
            and self.listed.environment.gpu != "cpu"
            and Note.TENSOR_CORE in candidate.notes
            and baseline is not None
            and Note.TENSOR_CORE not in baseline.notes
            and not self._may_err_by(rounding_error("tf32"))
        )

    def _probe(self, selector: Selector | AlgorithmId) -> Candidate | None:
        if self.search.engine_has_hung(AlgorithmId(selector)):
            return None
        if time.monotonic() > self.stop_at:
            self.cut_short = True
            return None
        return self.search.probe(selector)

    def _hold(self, candidate: Candidate) -> None:
        self._held, self._held_baseline = copy.copy(candidate), copy.copy(self.baseline)

    def _secure(self, candidate: Candidate) -> None:
        """Under a time limit the next candidate may take all that is left, the check's time too."""
        if self.stop_at < math.inf and self._is_sound(candidate):
            self._hold(candidate)

    def _try(self, selector: Selector | AlgorithmId) -> Candidate | None:
        candidate, rival = self._probe(selector), self._held or self.baseline
        if candidate and (not rival or SURE_LEAD * self.cost(candidate) <= self.cost(rival)):
            self._secure(candidate)
        return candidate

    def _or_held(self, winner: Candidate | None) -> Candidate | None:
        held = self._held
        if held and held.id in self.search.late and (not winner or beats(held, winner)):
            self.baseline = self._held_baseline
            return held
        return winner

    def _job_loses_non_finite(self) -> bool:
        current = self.search.probe(self.running) if self.running else self.baseline
        return current is not None and self.search.verify(current) and Note.LOSES in current.notes

    def _error_of(self, pytorchs: Candidate) -> float:
        self.search.verify(pytorchs)
        if pytorchs.status == Status.WRONG:
            return math.inf  # anything right is better
        if pytorchs.error is not None or pytorchs.id in self.search.late:
            return pytorchs.error or 0
        # It cannot run here, so the settings alone say what the job expects.
        problem = self.listed.problem
        return rounding_error("tf32") if problem.dtype == "float32" and problem.allow_tf32 else 0

    def _may_err_by(self, error: float) -> bool:
        """PyTorch's own algorithms can be slow, so each is checked only if it could matter."""

        def within(own: Candidate | None) -> bool:
            return error <= most_error(self.listed.problem, self._error_of(own) if own else 0)

        if within(None) or within(self.baseline):
            return True
        if not self.running:
            return False
        running = self.search.probe(self.running)
        return self.search.verify(running) and within(running)

    def _is_sound(self, candidate: Candidate) -> bool:
        if not self.search.verify(candidate):
            return False
        if not self._may_err_by(candidate.error or 0):
            reason = f"its error of {candidate.error:.2g} is far above that of PyTorch's pick"
            self.search.mark(candidate, Failed(Status.SKIPPED, reason))
            self._inaccurate += 1
            return False
        # Loss scaling depends on seeing an Inf, so a job is never moved to where they get lost.
        return Note.LOSES not in candidate.notes or self._job_loses_non_finite()

    def _search_knobs(self) -> None:
        try:
            offers = self.search.bench.engines()
        except Failed:
            return
        engines = {e.id: e for e in offers if not e.refusal and not e.exclusion}
        known = {algorithm.without_knobs for algorithm in self.search.candidates}
        for name in engines:
            if name not in known:
                self._try(Selector(name))
        leaders: dict[AlgorithmId, Candidate] = {}
        for candidate in self.search.ranked():
            if candidate.id.without_knobs in engines:
                leaders.setdefault(candidate.id.without_knobs, candidate)
        for name, leader in list(leaders.items())[: self.effort.knob_engines]:
            for knob in engines[name].knobs:
                start = leader.id
                values = range(knob.minimum, knob.maximum + 1, max(knob.stride, 1))
                for value in values[:VALUES_PER_KNOB]:
                    tried = self._try(start.with_knob(knob.type, value))
                    # A wrong result can be fast, and must not steer the search.
                    if tried and beats(tried, leader) and self._is_sound(tried):
                        leader = tried

    def cost(self, candidate: Candidate) -> float:
        """In eager mode a call costs the slower of the GPU's work and the host's."""
        return max(time_of(candidate), 0 if self.options.cuda_graphs else candidate.host_us or 0)

    def _first_sound(self, candidates: Iterable[Candidate]) -> Candidate | None:
        return next(filter(self._is_sound, sorted(candidates, key=time_of)), None)

    def _route_that_pays(
        self, routes: list[Candidate], rivals: list[Candidate]
    ) -> Candidate | None:
        for route in sorted(routes, key=self.cost):
            pays = (beats(route, c) and self.cost(route) <= self.cost(c) for c in rivals)
            if all(pays) and self._is_sound(route):
                return route
        return None

    def _decide(self) -> Candidate | None:
        """The winner among all that were probed.

        Probes are single samples, so the finalists are first timed again, side by side. Then the
        choice moves away from PyTorch's own in steps, each of which must be earned by more than the
        noise: the heuristic's pick, then the best engine, then a route. A route launches several
        kernels, so it must also cost no more with its host time counted. Only a candidate that is
        about to win has its result checked, and if it fails the next one gets its chance.
        """
        while True:
            dropped, winner = self._inaccurate, self._final()
            if dropped == self._inaccurate:  # or they may have kept the true winner out of it
                return winner

    def _final(self) -> Candidate | None:
        search, baseline = self.search, self.baseline
        engines = search.finalists(cudnn=True)
        rivals = engines[:1]
        if baseline and baseline.status == Status.OK:
            rivals.append(baseline)
        bar = ROUTE_FINALIST_FACTOR * min(map(self.cost, rivals), default=math.inf)
        routes = [c for c in search.ranked(cudnn=False) if self.cost(c) < bar]
        finalists = routes[:MOST_ROUTE_FINALISTS]
        within_reach = SURE_LEAD * min(map(self.cost, finalists), default=math.inf)
        field = [*(c for c in engines if self.cost(c) <= within_reach), *finalists, *rivals]
        if len({c.id for c in field}) > 1:
            search.retime(field, rounds=FINAL_ROUNDS, samples=FINAL_SAMPLES)

        # Where a route is ahead of every engine, none of those needs a check.
        if route := self._route_that_pays(finalists, [*engines, *rivals]):
            return route
        winner = self._first_sound(engines) or self._first_sound(search.ranked(cudnn=True))
        if baseline and (not winner or not beats(winner, baseline)) and self._is_sound(baseline):
            winner = baseline
        bar_was_met = winner is not None and self.cost(winner) < bar
        contenders = finalists if bar_was_met else search.ranked(cudnn=False)
        return self._route_that_pays(contenders, [winner] if winner else []) or winner

    def _confirmed(self, winner: Candidate | None) -> Candidate | None:
        """A slim lead over PyTorch's pick must show again, on new tensors and new plans."""
        baseline = self.baseline
        if not winner or not baseline or winner is baseline or baseline.status != Status.OK:
            return winner
        if time_of(baseline) >= SURE_LEAD * time_of(winner) or time.monotonic() > self.stop_at:
            return winner
        with contextlib.suppress(Failed):  # then the timing fails too, and says why
            self.search.bench.renew()
        self.search.retime([winner, baseline], rounds=CONFIRMING_ROUNDS, samples=CONFIRMING_SAMPLES)
        if time_of(winner) >= time_of(baseline) and self._is_sound(baseline):
            return baseline
        return winner if winner.status == Status.OK else None

    def _best_any_size(self, rival: Candidate) -> AlgorithmId | None:
        firsts = {c.id.route: c.id for c in reversed(list(self.listed)) if self._permitted(c)}
        names = [route.name for route in routes_with(Trait.ANY_SIZE)]
        tried = [self._probe(firsts[name]) for name in names if name in firsts]
        fit = [c for c in tried if c and self.cost(c) <= self.cost(rival) + ANY_SIZE_MARGIN_US]
        best = next(filter(self._is_sound, sorted(fit, key=self.cost)), None)
        return best.id if best else None

    def _why_none(self) -> str:
        reasons = [
            f"{c.id or 'the heuristic pick'} {c.status}: {c.detail}"
            for c in self.search.results()
            if c.detail
        ]
        return "; ".join(reasons[:REASONS_GIVEN] or self.listed.notes or [OutOfTime().detail])

    def time_baseline(self) -> Candidate | None:
        if self.baseline is None:
            self.baseline = self._probe(HEURISTIC if self.listed.backend == CUDNN else NATIVE)
        return self.baseline

    def run(self) -> Pick:
        """Raises NoPick. If `stop_at` cut it short, another call goes on from there."""
        self.cut_short = False
        baseline = self.time_baseline()
        if baseline and not self._held and time_of(baseline) < LONGEST_RUN_US:
            self._secure(baseline)
        judges = self._permitted, self.cost, self._is_sound
        order = CandidateOrder(
            self.search,
            self.listed,
            self.options,
            *judges,
            self.tries_every_engine,
            self._shortlist,
        )
        for algorithm in order.after(baseline):
            self._try(algorithm)
        if self.effort.knob_engines:
            self._search_knobs()

        self.winner = self._or_held(self._confirmed(self._decide()))
        if self.winner is None:
            raise NoPick(self._why_none())
        self._hold(self.winner)
        if self.options.seeks_any_size and not self.cut_short:
            self.any_size = self._best_any_size(self.baseline or self.winner)
        return self.pick_of(self.winner)

    def contest(self, algorithms: Iterable[AlgorithmId]) -> list[Candidate]:
        """After `run`: those that are fit to be picked here, timed afresh beside the winner."""
        field = [self.search.probe(algorithm) for algorithm in algorithms]
        field = [c for c in field if c.status == Status.OK and self._permitted(c)]
        rivals = [c for c in (self.winner, self.baseline) if c and c.status == Status.OK]
        self.search.retime([*field, *rivals], rounds=FINAL_ROUNDS, samples=FINAL_SAMPLES)
        return [
            c
            for c in field
            if not (self.baseline and beats(self.baseline, c)) and self._is_sound(c)
        ]

    def pick_of(self, winner: Candidate) -> Pick:
        baseline = self.baseline
        self.cut_short |= bool(self.search.late)
        troubles = self.search.bench.troubles
        finished = not self.cut_short and not troubles
        return Pick(
            self.listed.problem,
            winner.id,
            time_us=winner.time_us,
            heuristic=baseline.id or None if baseline else None,
            heuristic_us=baseline.time_us if baseline else None,
            source=str(self.options.provenance(finished, busy_gpu=BUSY in troubles)),
            kernels=kernels_version(winner.id, self.any_size),
            stand_in=self.any_size,
        )
