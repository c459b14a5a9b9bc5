"""Whatever changes an algorithm, a recomputation runs what its forward ran."""

import contextlib
import itertools

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import convscope
from convscope import Pick, Problem
from convscope.native import extension
from convscope.native.picks import pick_table
from helpers import flags, picks_for

EARLY, LATE = "route:direct_any_size", "route:split_batch_2/native"
WIDTHS = itertools.count(21)  # a size's calls are counted for good, so each case has its own


def problem_at(width):
    return Problem((2, 2, 3, width), (2, 2, 3, 3), padding=1)


class Job:
    """Its checkpoints note the algorithm of each call, forward and recomputed."""

    def __init__(self, device, style):
        self.x = torch.randn(problem_at(next(WIDTHS)).input, device=device, requires_grad=True)
        self.weight = torch.randn(2, 2, 3, 3, device=device, requires_grad=True)
        self.style, self.histories = style, []

    def convolve(self, x, history):
        with convscope.record() as recording:
            y = torch.conv2d(x, self.weight, padding=1)
        history.append(recording[0].algorithm)
        return y.tanh()

    def forward(self):
        self.histories.append(history := [])

        def region(x):  # one layer twice, which looks like two steps of inference
            return self.convolve(self.convolve(x, history), history)

        with torch.utils.checkpoint.set_checkpoint_early_stop(False):
            if self.style == "nested":
                y = checkpoint(
                    lambda x: checkpoint(region, x, use_reentrant=True), self.x, use_reentrant=True
                )
            else:
                y = checkpoint(region, self.x, use_reentrant=self.style == "reentrant")
        return y.sum()

    def train(self, pending, steps, after_forward=lambda step: None):
        """As a pipeline does, with `pending` forwards always waiting for their backward."""
        losses = []
        for step in range(steps):
            losses.append(self.forward())
            after_forward(step)
            if len(losses) > pending:
                losses.pop(0).backward()
        sum(losses, self.x.sum()).backward()

    def algorithms(self):
        assert all(len(history) >= 4 and len(set(history)) == 1 for history in self.histories)
        return [name for name, _ in itertools.groupby(history[0] for history in self.histories)]


STYLES = pytest.mark.parametrize("style", ["plain", "reentrant", "nested"])
PENDING = pytest.mark.parametrize("pending", [0, 2])
pytestmark = pytest.mark.filterwarnings("ignore:convscope. only", "ignore:None of the inputs")


@STYLES
@PENDING
def test_an_any_size_kernel_hands_over_between_steps(device, style, pending):
    job = Job(device, style)
    pick = Pick(problem_at(20), LATE, time_us=1, heuristic_us=2, stand_in=EARLY)
    with convscope.apply(picks_for(device, pick), nearby=True), flags():
        with torch.no_grad():
            for _ in range(241):
                torch.conv2d(job.x, job.weight, padding=1)
        job.train(pending, steps=10)
    assert job.algorithms() == [EARLY, LATE]


@STYLES
@PENDING
def test_a_new_table_waits_for_the_next_step(device, style, pending):
    job = Job(device, style)
    early, late = (picks_for(device, Pick(problem_at(job.x.shape[3]), a)) for a in (EARLY, LATE))

    def swap(step):
        if step == 3:
            extension.module.open_rules()[-1].use_picks(pick_table(late.environments))

    with convscope.apply(early), flags():
        job.train(pending, steps=7, after_forward=swap)
    assert job.algorithms() == [EARLY, LATE]


def test_a_forward_without_gradients_does_not_change_one_that_waits(device):
    job = Job(device, "reentrant")
    early, late = (picks_for(device, Pick(problem_at(job.x.shape[3]), a)) for a in (EARLY, LATE))
    with convscope.apply(early), flags():
        y = checkpoint(job.convolve, job.x, history := [], use_reentrant=True)
        extension.module.open_rules()[-1].use_picks(pick_table(late.environments))
        with torch.no_grad():
            for _ in range(10):
                job.convolve(job.x, teacher := [])
        y.backward(torch.ones_like(y))
    assert (history, teacher) == ([EARLY, EARLY], [LATE])


@pytest.mark.gpu
@pytest.mark.parametrize("warm_up_calls", [250, 256, 260])
@pytest.mark.parametrize("evicts", [False, True])
def test_a_capture_runs_what_was_warmed_up(warm_up_calls, evicts):
    job, graph = Job("cuda", "plain"), torch.cuda.CUDAGraph()
    pick = Pick(problem_at(20), LATE, time_us=1, heuristic_us=2, stand_in=EARLY)
    warm, captured = [], []
    with convscope.apply(picks_for("cuda", pick), nearby=True), flags(), torch.no_grad():
        for _ in range(warm_up_calls):
            eager = job.convolve(job.x, warm)
        # Each fills a place in the plan cache, and begins a step.
        with convscope.force("native", check=False) if evicts else contextlib.nullcontext():
            for width in range(1000, 3100 if evicts else 1001):
                torch.conv2d(job.x.new_ones(1, 2, 1, width), job.weight, padding=1)
        with torch.cuda.graph(graph):
            for _ in range(20):
                y = job.convolve(job.x, captured)
    graph.replay()
    assert set(captured) == {warm[-1]} and torch.equal(y, eager)
