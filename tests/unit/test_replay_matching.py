"""Matching a replay's kernels to captured calls: on random graphs, and on an H200's own."""

import gzip
import random
from pathlib import Path

import msgspec
import pytest

from convscope.rows.device_time import row_times
from convscope.rows.kernels import Kernel
from convscope.traces.live import GPU, ProfilerEvent, traced_steps
from convscope.traces.replays import Capture, GraphNode, ReplayedKernel, ReplayMatcher, TracedGraph


class Program:
    """Captures random work on some streams, and knows whose each node is."""

    def __init__(self, seed, *, streams, names="abc"):
        self.draws, self.names = random.Random(seed), names
        self.nodes, self.owners, self.calls = [], [], []
        last = [[] for _ in range(streams)]
        for _ in range(12):
            own, other = (self.draws.randrange(streams) for _ in range(2))
            if self.draws.random() < 0.4:
                last[own] = sorted({*last[own], *last[other]})
            if self.draws.random() < 0.3:
                last[own] = self.launch(last[own], None)
                continue
            call, start = len(self.calls), self.launch(last[own], len(self.calls))
            forks = [self.launch(start, call) for _ in range(self.draws.randint(1, 3))]
            end = [node for fork in forks for node in self.launch(fork, call)]
            self.calls.append([("convscope::call", last[own]), ("", end)])
            last[own] = end

    def launch(self, after, owner):
        name, grid = self.draws.choice(self.names), (self.draws.randint(1, 4), 1, 1)
        self.nodes.append(GraphNode(name, f"_Z{name}", grid, after))
        self.owners.append(owner)
        return [len(self.nodes) - 1]

    def replay(self):
        ends, kernels = [], []
        for node in self.nodes:
            start = max((ends[n] for n in node.after), default=0) + self.draws.random()
            ends.append(start + self.draws.expovariate(0.2))
            name = self.draws.choice([node.name, node.mangled])
            kernels.append(ReplayedKernel(name, start, node.grid))
        return kernels

    def match(self, kernels):
        """The call that each kernel is given to, and the reasons for calls that get none."""
        marks = [[f"convscope::row {call} forward"] for call in range(len(self.calls))]
        match = ReplayMatcher(TracedGraph("", Capture(self.nodes, self.calls), marks)).match(
            kernels
        )
        calls = [span[1:] for span in match.spans if span[0] == "convscope::call"]
        given = {
            kernel: next(call for call, (start, end) in enumerate(calls) if start < moment < end)
            for kernel, moment in match.launched.items()
        }
        return given, match.unmatched

    def truth(self, without=()):
        return {n: call for n, call in enumerate(self.owners) if call not in (None, *without)}


def test_calls_on_one_stream_are_all_matched_however_each_forks():
    for seed in range(200):
        program = Program(seed, streams=1)
        kernels = [kernel._replace(grid=()) for kernel in program.replay()]
        assert program.match(kernels) == (program.truth(), {}), seed


def test_calls_on_parallel_streams_are_matched_rightly_or_not_at_all():
    left_out = {True: 0, False: 0}
    for seed in range(200):
        program = Program(seed, streams=3, names="abcdefghijklmnop")
        for has_grids in left_out:
            kernels = [k if has_grids else k._replace(grid=()) for k in program.replay()]
            given, unmatched = program.match(kernels)
            assert given == program.truth(without=unmatched), seed
            assert all("parallel branches" in why for why in unmatched.values())
            left_out[has_grids] += len(unmatched)
    assert 0 < left_out[True] < 0.9 * left_out[False]


@pytest.mark.parametrize("fault", ["lost", "extra"])
def test_a_name_that_comes_too_seldom_or_too_often_leaves_its_calls_untimed(fault):
    for seed in range(50):
        program = Program(seed, streams=1, names="abcdefghijklmnop")
        kernels, name = program.replay(), program.nodes[-1].name
        kernels = kernels[:-1] if fault == "lost" else [*kernels, kernels[-1]]
        given, unmatched = program.match(kernels)
        theirs = {program.owners[n] for n, node in enumerate(program.nodes) if node.name == name}
        assert set(unmatched) == theirs - {None} and given == program.truth(without=theirs)


def test_a_graph_that_could_not_be_read_says_why():
    graph = TracedGraph("", Capture(failure="no driver"), [["convscope::row 7 forward"]])
    match = ReplayMatcher(graph).match([ReplayedKernel("a", 0, ())])
    assert not match.launched and "no driver" in match.unmatched[7]


class EagerRow(msgspec.Struct):
    layer: str
    device_us: float
    kernels: list[Kernel]


class RealReplays(msgspec.Struct):
    """Three of the training step in tests/gpu/test_replays.py, and its rows without a graph."""

    events: list[ProfilerEvent]
    graphs: list[TracedGraph]
    eager: list[EagerRow]


@pytest.fixture(scope="module")
def real():
    path = Path(__file__).parents[1] / "samples" / "replay-events.json.gz"
    return msgspec.json.decode(gzip.decompress(path.read_bytes()), type=RealReplays)


def test_real_replays_give_each_row_the_kernels_and_time_that_it_has_without_a_graph(real):
    def work(kernels):  # memory is set under another name in a graph
        return {(k.name.partition(" (")[0], k.kind, k.launches) for k in kernels}

    steps = traced_steps(real.events, 0, real.graphs)
    times = row_times(call for step in steps for call in step.calls)
    assert len(steps) == 3 and len(times) == len(real.eager) == 17
    for place, row in enumerate(real.eager):
        assert work(times[place].kernels) == work(row.kernels)
        if row.layer != "7":  # the GPU was shared, which shows in long kernels
            least = min(row_times(step.calls)[place].device_us for step in steps)
            assert least == pytest.approx(row.device_us, rel=0.1)
    total = sum(time.device_us for time in times.values())
    assert sum(step.convolution_us for step in steps) == pytest.approx(3 * total)


def test_a_lost_kernel_costs_only_its_own_replay(real):
    lost = max(e for e in real.events if e.where == GPU and "dgrad" in e.name)
    steps = traced_steps([e for e in real.events if e != lost], 0, real.graphs)
    [reasons] = [set(step.unmatched.values()) for step in steps if step.unmatched]
    assert all("the profiler saw" in why for why in reasons)
