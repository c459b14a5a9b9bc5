"""Tunes one process's share of the problems, within a budget, saving as it goes."""

from __future__ import annotations

import dataclasses
import math
import time
from dataclasses import dataclass, field

from convscope.bench.client import Worker
from convscope.bench.protocol import Failed
from convscope.bench.remote import flags_for, timing_bench
from convscope.progress import progress
from convscope.search.efforts import NORMAL, Options
from convscope.search.invariant import InvariantTuner, largest_batch
from convscope.search.listing import ROUTE_ENGINES, list_on
from convscope.search.search import Search
from convscope.search.tuner import NoPick, Tuner
from convscope.values import defaults, files
from convscope.values.picks import Pick, Picks, Section, in_any_batch, section_for
from convscope.values.problem import Problem, canonical
from convscope.values.problem_files import Job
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


def _site(job: Job) -> str:
    layers = ", ".join(dict.fromkeys(row.layer for row in job.rows if row.layer))
    return f"{layers or job.problem.name} {job.problem}".strip()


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
            if OVERRULED not in self.notes:
                self.notes.append(OVERRULED)
            return True
        return self._has_pick(job, options)

    def section(self, start: int = 0) -> Section:
        environment = self.worker.environment
        return Section(environment.gpu or "", environment.cudnn or 0, self.picks[start:])

    def tune_problem(self, job: Job, seconds: float) -> Pick:
        """Raises NoPick or Failed."""
        options, site = self._options_for(job), _site(job)
        patience = max(PATIENCE_FRACTION * seconds, SHORTEST_PATIENCE_SECONDS)
        patience = min(patience, defaults.HANG_SECONDS)
        with timing_bench(self.worker, job, patience, self.deadline) as bench:
            stop_at = time.monotonic() + SEARCH_FRACTION * seconds
            engines = ROUTE_ENGINES if options.routes else 0
            listed = list_on(bench, legacy=options.effort.legacy, route_engines=engines)
            search = Search(bench, options.max_workspace)
            running = next((name for name, _ in job.algorithms().most_common(1)), None)
            kind = InvariantTuner if options.batch_invariant else Tuner
            pick = kind(search, listed, options, stop_at=stop_at, running=running).run()
        if bench.troubles:
            self.notes.append(
                f"The search for {site} is unfinished, since {' and '.join(bench.troubles)}. "
                "The next tune repeats it."
            )
        self.notes += [
            f"{candidate.id} crashed on {site}: {candidate.detail}."
            for candidate in search.results()
            if candidate.status == Status.CRASHED
        ]
        return pick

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

    def tune(self, jobs: list[Job]) -> None:
        unfinished, saved_at = 0, time.monotonic()
        try:
            for done, job in enumerate(progress(jobs, "Tuning")):
                left = self.deadline - time.monotonic()
                if left <= 0:
                    self.notes.append(
                        f"The budget ran out with {len(jobs) - done} of {len(jobs)} problems "
                        f"untuned, starting with {job.problem}. Tune into the same file to go on."
                    )
                    break
                share = max(SHARES_PER_PROBLEM * left / (len(jobs) - done), SHORTEST_SHARE_SECONDS)
                try:
                    unfinished += not self._keep(job, self.tune_problem(job, min(share, left)))
                except (NoPick, Failed) as reason:
                    self.notes.append(f"No pick for {_site(job)}: {reason}.")
                if time.monotonic() - saved_at > SAVE_EVERY_SECONDS:
                    self._save()
                    saved_at = time.monotonic()
        finally:
            self._save()
        if unfinished:
            self.notes.append(f"{unfinished} searches were cut short, and are marked unfinished.")
