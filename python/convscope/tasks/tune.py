"""Tune: a pick for every problem of a workload, within a budget, saved as it goes."""

from __future__ import annotations

import math
import time
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from convscope.bench import client
from convscope.bench.protocol import Failed
from convscope.bench.remote import Bench
from convscope.errors import Error, InputError
from convscope.live import ranks
from convscope.live.recorder import record
from convscope.live.rules import ban
from convscope.progress import progress
from convscope.search.search import Search
from convscope.search.tuner import EFFORTS, Options, Tuner, sources_from
from convscope.tasks import candidates as listing
from convscope.tasks import find as finding
from convscope.values import files, schema
from convscope.values.picks import Pick, Picks, load_if_present
from convscope.values.problem import Problem, canonical, choice, flops
from convscope.values.problem_files import Source, Workload, workload
from convscope.values.units import parse_bytes, positive

if TYPE_CHECKING:
    from torch import nn

SAVE_EVERY_SECONDS = 1.0
# Under a budget a problem may take this many even shares of what is left, since most need less.
SHARES_PER_PROBLEM = 1.5
SHORTEST_SHARE_SECONDS = 2.0
# The rest of a share is for the finalists and the check.
SEARCH_FRACTION = 0.7
SHORTEST_PATIENCE_SECONDS = 3.0
# Kept back from a budget, to stop a kernel that is still running and to save.
CLOSING_SECONDS = 1.5


def tune_problem(
    worker: client.Worker, problem: Problem, options: Options, seconds: float, deadline: float
) -> Pick | str:
    patience = min(finding.HANG_TIMEOUT, max(seconds / 5, SHORTEST_PATIENCE_SECONDS))
    with worker.alone_on_device():
        stop_at = time.monotonic() + SEARCH_FRACTION * seconds
        bench = Bench(worker, problem, patience, deadline)
        engines = finding.ROUTE_ENGINES if options.routes else 0
        try:
            listed = listing.list_on(
                bench, legacy=options.effort != "normal", route_engines=engines
            )
        except Failed as failure:
            return failure.detail
        return Tuner(Search(bench, options.max_workspace), listed, options, stop_at).run()


def _finished(picks: Picks, worker: client.Worker, sources: set[str]) -> set[Problem]:
    section = picks._section(worker.environment.gpu, worker.environment.cudnn)
    return (
        {canonical(p.problem) for p in section.picks if p.source in sources} if section else set()
    )


def _tune_share(
    worker: client.Worker,
    problems: list[Problem],
    options: Options,
    deadline: float,
    save: Callable[[Picks], None],
    settled: set[Problem],
) -> Picks:
    """A search that is cut short does not replace the pick of a problem in `settled`."""
    cut_short = 0
    gpu, cudnn = worker.environment.gpu or "", worker.environment.cudnn or 0
    picks, unsaved, saved_at = Picks(), Picks(), time.monotonic()
    try:
        for done, problem in enumerate(progress(problems, "Tuning")):
            left = deadline - time.monotonic()
            if left <= 0:
                picks.notes.append(
                    f"The budget ran out with {len(problems) - done} of {len(problems)} problems "
                    f"untuned, starting with {problem}. Tune into the same file to go on."
                )
                break
            share = max(SHARES_PER_PROBLEM * left / (len(problems) - done), SHORTEST_SHARE_SECONDS)
            result = tune_problem(worker, problem, options, min(share, left), deadline)
            if isinstance(result, str):
                picks.notes.append(
                    f"No pick for {problem.name} {problem}: {result}.".replace("  ", " ")
                )
                continue
            if result.source != str(options):
                cut_short += 1
                if problem in settled:
                    continue
            for collection in (picks, unsaved):
                collection._add(gpu, cudnn, [result])
            if time.monotonic() - saved_at > SAVE_EVERY_SECONDS:
                save(unsaved)
                unsaved, saved_at = Picks(), time.monotonic()
    finally:
        if len(unsaved):
            save(unsaved)
    if cut_short:
        picks.notes.append(f"{cut_short} searches were cut short by the budget.")
    return picks


def _my_share(
    work: Workload, done: Picks, options: Options, worker: client.Worker, group: ranks.Ranks
) -> list[Problem]:
    """The heaviest problems first, dealt out among the ranks that have this GPU and cuDNN."""
    setup = [worker.environment.gpu, worker.environment.cudnn]
    finished = _finished(done, worker, sources_from(options, options.effort))
    wanted = [
        [job.problem.to_dict(), job.calls]
        for job in work.jobs
        if canonical(job.problem) not in finished
    ]
    offers = group.exchange({"setup": setup, "wanted": wanted})
    peers = [rank for rank, offer in enumerate(offers) if offer["setup"] == setup]
    weights: dict[Problem, int] = {}
    for rank in peers:
        for data, calls in offers[rank]["wanted"]:
            problem = canonical(Problem.from_dict(data))
            weights[problem] = weights.get(problem, 0) + calls * flops(problem)
    ordered = sorted(weights, key=lambda problem: -weights[problem])
    return ordered[peers.index(group.rank) :: len(peers)]


def _model_workload(model: nn.Module, inputs: Any, cpu: bool) -> Workload:
    """Records one step, and leaves the model, its gradients and the random state as they were."""
    import copy

    import torch

    from convscope.tasks.models import run_step

    if inputs is None:
        raise InputError("Tuning a model needs example inputs: tune(model, inputs=x).")
    # weight_norm and its like keep computed tensors as attributes, which deepcopy refuses.
    attributes = (value for module in model.modules() for value in vars(module).values())
    computed = {id(t): t.detach() for t in attributes if torch.is_tensor(t) and not t.is_leaf}
    twin = copy.deepcopy(model, computed)
    devices = {p.device for p in model.parameters() if p.is_cuda}
    # Under a cap that nothing reaches, PyTorch's autotuner and plan cache stay out of it.

    with torch.random.fork_rng(devices), ban(max_workspace=2**62), record(twin) as recording:
        run_step(twin, inputs, training=model.training and torch.is_grad_enabled())
    return workload(recording, cpu)


def tune(
    source: Source | Workload | nn.Module,
    *,
    inputs: Any = None,
    output: files.PathLike | None = None,
    budget: float | None = None,
    effort: str = "normal",
    max_workspace: int | str | None = None,
    routes: bool = True,
    allow_nan_spread: bool = False,
    cuda_graphs: bool = False,
    device: object = None,
    distributed: bool = True,
) -> Picks:
    """Picks an algorithm for each problem of a recording, a file, a list, or a model with `inputs`.

    `output` is a picks file that is merged into as tuning goes, and resumed from. `budget` is in
    seconds. `effort` is normal, high (every listed candidate) or max (knobs too). `routes=False`
    keeps to cuDNN; `allow_nan_spread` admits FFT and the other routes that spread a NaN;
    `cuda_graphs` leaves host time out of account.
    In a torch.distributed job every rank must call this, unless `distributed` is false.
    """
    seconds = math.inf if budget is None else positive("budget", budget)
    deadline = time.monotonic() + seconds - min(CLOSING_SECONDS, seconds / 10)
    options = Options(
        choice("effort", effort, EFFORTS),
        parse_bytes(max_workspace),
        routes,
        allow_nan_spread,
        cuda_graphs,
    )
    cpu = client.device_index(device) == client.CPU
    if hasattr(source, "named_modules"):
        work = _model_workload(source, inputs, cpu)  # type: ignore[arg-type]
    else:
        work = workload(source, cpu)
    for job in work.jobs:
        listing.as_problem(job.problem)
    picks = Picks()
    if output is not None:
        files.check_writable(output)
        picks = load_if_present(output)

    def save(more: Picks) -> None:
        if output is not None:
            more.save(output)

    with ranks.joined(distributed) as group, client.borrow(device) as worker:
        share = _my_share(work, picks, options, worker, group)
        report: dict[str, Any] = {"known": picks.to_dict()}
        try:
            settled = _finished(picks, worker, sources_from(options, EFFORTS[0]))
            mine = _tune_share(worker, share, options, deadline, save, settled)
            report.update(new=mine.to_dict(), notes=mine.notes)
        except Error as error:  # the other ranks are waiting, so they must hear of it
            report["error"] = str(error)
        reports = group.exchange(report)
    if errors := [report["error"] for report in reports if "error" in report]:
        raise Error(errors[0])
    for part in ("known", "new"):
        for report in reports:
            picks._merge(schema.from_data(Picks, report[part], "picks"))
    if len(reports) > 1:
        save(picks)  # ranks on other hosts have files of their own
    troubles = [note for report in reports for note in report["notes"]]
    picks.notes = work.notes + troubles
    if troubles:
        warnings.warn("convscope: " + " ".join(troubles), stacklevel=2)
    return picks
