"""Deals a tune out among a job's ranks, and gives each all the picks. One process is one rank."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass, field

from convscope.errors import Error
from convscope.native import ranks
from convscope.picks.file import Picks, Section, merge
from convscope.results.problem_files import Job, Workload
from convscope.tuning.account import Fate
from convscope.tuning.output import Output
from convscope.tuning.plan import Task, tasks_of
from convscope.values.environment import Environment, same_engines
from convscope.values.problem import Problem
from convscope.values.table import Interrupted


@dataclass
class _Wants:
    """What a rank tells the others first. One that has failed says so, or they would wait."""

    environment: Environment = field(default_factory=Environment)
    jobs: list[Job] = field(default_factory=list)
    error: str | None = None


@dataclass
class _Report:
    """And at the end."""

    known: list[Section] = field(default_factory=list)
    new: list[Section] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    fates: dict[str, Fate] = field(default_factory=dict)  # by _account_key
    given: list[str] = field(default_factory=list)  # the other keys are those of compiled forms
    error: str | None = None


def _account_key(store: Output, problem: Problem) -> str:
    """The same on all ranks that share the problem's pick."""
    return f"{store.environment.gpu} {store.environment.cudnn} {problem.replace(name='').to_dict()}"


def _my_tasks(wants: list[_Wants], rank: int, store: Output) -> tuple[list[Task], list[Task]]:
    """The heaviest problems first, dealt out among the ranks that have this GPU and cuDNN.

    Then the forms for compiled code, each of which goes where its eager problem is searched.
    """
    mine = wants[rank].environment
    peers = [peer for peer, theirs in enumerate(wants) if same_engines(theirs.environment, mine)]
    jobs: dict[Problem, Job] = {}
    for given in (job for peer in peers for job in wants[peer].jobs):
        key, batch = store.key(given.problem), given.problem.input[0]
        job = jobs.setdefault(key, Job(key, calls=0, eager=given.eager))
        job.eager = given.eager and job.eager
        if batch > job.problem.input[0]:  # a pick for any batch is timed at the largest
            job.problem = key.replace(input=given.problem.input)
        job.calls += given.calls
        job.rows += given.rows
    asked = tasks_of([job for job in jobs.values() if not job.eager], store.options_for)
    forms = tasks_of([job for job in jobs.values() if job.eager], store.options_for)
    turns = {job.problem: turn for turn, task in enumerate(asked) for job in task.jobs}

    def is_mine(turn: int, task: Task) -> bool:
        if eager := task.jobs[0].eager:
            turn = turns.get(store.key(eager.problem), turn)
        return peers[turn % len(peers)] == rank

    return (
        [task for turn, task in enumerate(asked) if is_mine(turn, task)],
        [task for turn, task in enumerate(forms) if is_mine(turn, task)],
    )


def _unfinished_jobs(work: Workload, store: Output) -> list[Job]:
    jobs = [job for job in work.jobs if not store.is_finished(job)]
    if same_engines(work.observed_on, store.environment):
        return jobs
    # What ran elsewhere says nothing of what the job runs here.
    return [
        dataclasses.replace(job, rows=[dataclasses.replace(r, algorithm=None) for r in job.rows])
        for job in jobs
    ]


def _merged(reports: list[_Report]) -> Picks:
    picks = Picks()
    merge(picks, *(section for report in reports for section in report.known))
    merge(picks, *(section for report in reports for section in report.new if section.picks))
    picks.notes = [note for report in reports for note in report.notes]
    return picks


def tell_of_failure(group: ranks.Ranks, error: Exception) -> None:
    """In place of tune_together, for a rank that cannot start. The others would wait for it."""
    group.exchange(_Wants(error=f"Rank {group.rank} cannot tune: {error}"), _Wants)


def tune_together(
    store: Output, work: Workload, group: ranks.Ranks
) -> tuple[Picks, list[Fate], list[Fate]]:
    """With the fates of the given problems, and those of the forms for compiled code."""
    wants = group.exchange(_Wants(store.environment, _unfinished_jobs(work, store)), _Wants)
    if failure := next((theirs.error for theirs in wants if theirs.error), None):
        raise Error(failure)
    report = _Report(known=store.known.environments, notes=store.notes)
    try:
        store.tune(*_my_tasks(wants, group.rank, store))
    except Error as error:
        report.error = str(error)
    except KeyboardInterrupt:
        raise Interrupted(_merged([dataclasses.replace(report, new=[store.section()])])) from None
    report.new = [store.section()]
    fates = {store.key(job.problem): Fate.EARLIER for job in work.jobs} | store.fates
    report.fates = {_account_key(store, problem): fate for problem, fate in fates.items()}
    report.given = [_account_key(store, store.key(j.problem)) for j in work.jobs if not j.eager]
    reports = group.exchange(report, _Report)
    if failure := next((theirs.error for theirs in reports if theirs.error), None):
        raise Error(failure)
    picks = _merged(reports)
    if group.size > 1 and store.path is not None:
        picks.save(store.path)  # ranks on other hosts have files of their own
    # A rank reports what it left to another as tuned before, and the other knows better.
    told = [entry for theirs in reports for entry in theirs.fates.items()]
    known = dict(sorted(told, key=lambda entry: entry[1] != Fate.EARLIER))
    given = [known.pop(key) for key in {key for theirs in reports for key in theirs.given}]
    return picks, given, list(known.values())
