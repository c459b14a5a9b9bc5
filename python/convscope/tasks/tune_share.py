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
from convscope.search.listing import ROUTE_ENGINES, list_on
from convscope.search.search import Search
from convscope.search.tuner import NoPick, Tuner
from convscope.values import defaults, files
from convscope.values.picks import Pick, Picks, Section, section_for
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
        self._sources: dict[Problem, str | None] = {
            canonical(pick.problem): pick.source for pick in earlier if pick.layer is None
        }
        self._saved = 0

    def _options_for(self, job: Job) -> Options:
        return dataclasses.replace(self.options, cudnn_off=not flags_for(job).cudnn_enabled)

    def is_finished(self, job: Job) -> bool:
        return self._options_for(job).are_met_by(self._sources.get(canonical(job.problem)))

    def section(self, start: int = 0) -> Section:
        environment = self.worker.environment
        return Section(environment.gpu or "", environment.cudnn or 0, self.picks[start:])

    def tune_problem(self, job: Job, seconds: float) -> Pick:
        """Raises NoPick or Failed."""
        options, site = self._options_for(job), f"{job.problem.name} {job.problem}".strip()
        patience = max(PATIENCE_FRACTION * seconds, SHORTEST_PATIENCE_SECONDS)
        patience = min(patience, defaults.HANG_SECONDS)
        with timing_bench(self.worker, job, patience, self.deadline) as bench:
            stop_at = time.monotonic() + SEARCH_FRACTION * seconds
            engines = ROUTE_ENGINES if options.routes else 0
            listed = list_on(bench, legacy=options.effort.legacy, route_engines=engines)
            search = Search(bench, options.max_workspace)
            running = next((name for name, _ in job.algorithms().most_common(1)), None)
            pick = Tuner(search, listed, options, stop_at=stop_at, running=running).run()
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
        earlier = self._sources.get(canonical(job.problem))
        if finished or not dataclasses.replace(options, effort=NORMAL).are_met_by(earlier):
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
                    site = f"{job.problem.name} {job.problem}".strip()
                    self.notes.append(f"No pick for {site}: {reason}.")
                if time.monotonic() - saved_at > SAVE_EVERY_SECONDS:
                    self._save()
                    saved_at = time.monotonic()
        finally:
            self._save()
        if unfinished:
            self.notes.append(f"{unfinished} searches were cut short, and are marked unfinished.")
