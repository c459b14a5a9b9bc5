"""Which of a CUDA graph's captured calls each kernel of a replay belongs to, where that is certain.

The profiler gives a replay's kernels by name and time alone. If a name comes as often as the graph
has it, its kernels began in an order that the graph's edges allow. That settles a kernel's call,
unless nodes of that name from different calls may run at once. Then their grids must differ.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import msgspec

from convscope.rows.kernel_names import short_name
from convscope.values.units import plural

T = TypeVar("T")
Grid = tuple[int, ...]
MEMORY_NODES = ("memset", "memcpy")  # which the profiler spells in many ways


class GraphNode(msgspec.Struct):
    """One that runs nothing has no name. The profiler leaves the longest names mangled."""

    name: str
    mangled: str
    grid: Grid
    after: list[int]


class Capture(msgspec.Struct):
    """As csrc/dispatch/capture.h has it.

    A call is a list of boundaries: what begins there, or "" for an end, and the last nodes so far.
    """

    nodes: list[GraphNode] = []
    calls: list[list[tuple[str, list[int]]]] = []
    failure: str | None = None


class TracedGraph(msgspec.Struct):
    mark: str  # the name of the span around each of its launches
    capture: Capture
    row_marks: list[list[str]]  # for each call


class ReplayedKernel(NamedTuple):
    name: str
    start: float
    grid: Grid  # empty if the profiler does not give it


class Match(NamedTuple):
    """A replay as if the host had made its calls. Moments are shares of the launch, from 0 to 1."""

    spans: list[tuple[str, float, float]]
    launched: dict[int, float]  # by a kernel's place, for those of calls that are certain
    unmatched: dict[int, str]  # for the rows of the other calls, why


def _grouped(items: Iterable[T], key: Callable[[T], Hashable]) -> dict[Hashable, list[T]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups


def _unseen_up_to(last: Sequence[int], nodes: Sequence[GraphNode], seen: set[int]) -> Iterator[int]:
    """Each after all that it waits for. Adds them to `seen`."""
    waiting = [(node, False) for node in sorted(last, reverse=True)]
    while waiting:
        node, is_ready = waiting.pop()
        if is_ready:
            yield node
        elif node not in seen:
            seen.add(node)
            waiting += [(node, True), *((n, False) for n in sorted(nodes[node].after)[::-1])]


class ReplayMatcher:
    """For one graph. It numbers the nodes anew, in an order in which the host could launch them."""

    def __init__(self, graph: TracedGraph) -> None:
        self._graph, nodes = graph, graph.capture.nodes
        ticks, seen = itertools.count(1), set[int]()
        spans: list[tuple[str, int, int]] = []
        found: list[tuple[int, int | None, int]] = []  # each node's old number, call and tick
        for call, boundaries in enumerate(graph.capture.calls):
            around: list[tuple[str, int]] = []
            for opens, last in boundaries:
                owner = call if around else None
                found += ((n, owner, next(ticks)) for n in _unseen_up_to(last, nodes, seen))
                if opens:
                    around.append((opens, next(ticks)))
                    continue
                if len(around) == 1:
                    spans += ((mark, next(ticks), next(ticks)) for mark in graph.row_marks[call])
                spans.append((*around.pop(), next(ticks)))
        found += ((n, None, 0) for n in _unseen_up_to(range(len(nodes)), nodes, seen))

        end = next(ticks)
        self._spans = [(name, opened / end, closed / end) for name, opened, closed in spans]
        self._nodes = [nodes[old] for old, _, _ in found]
        self._calls = [call for _, call, _ in found]
        self._moments = [tick / end for _, _, tick in found]
        self._beside = self._nodes_beside({old: new for new, (old, _, _) in enumerate(found)})
        self._names = {node.mangled: node.name for node in nodes}
        named = (place for place, node in enumerate(self._nodes) if node.name)
        self._by_name = _grouped(named, lambda place: self._nodes[place].name)

    def _nodes_beside(self, numbers: dict[int, int]) -> list[int]:
        """For each node, the earlier ones that it does not wait for. Bit 0 is the one before it."""
        beside: list[int] = []
        for place, node in enumerate(self._nodes):
            bits = -1 if node.after else (1 << place) - 1
            for gap in (place - numbers[old] for old in node.after):
                bits &= beside[place - gap] << gap | (1 << gap - 1) - 1
            beside.append(bits)
        return beside

    def _stages(self, nodes: Sequence[int]) -> Iterator[slice]:
        """Cuts them wherever all the later ones wait for all the earlier."""
        starts: list[int] = []
        for index, node in enumerate(nodes):
            beside, start = self._beside[node], index
            for earlier in reversed(range(index)):
                if not (bits := beside >> node - nodes[earlier] - 1):
                    break
                start = earlier if bits & 1 else start
            while starts and starts[-1] > start:
                starts.pop()
            if start == index:
                starts.append(index)
        return itertools.starmap(slice, itertools.pairwise([*starts, len(nodes)]))

    def _name_of(self, kernel: ReplayedKernel) -> str:
        kind = kernel.name[:6].lower()
        return self._names.get(kernel.name, kind if kind in MEMORY_NODES else kernel.name)

    def match(self, kernels: Sequence[ReplayedKernel]) -> Match:
        """`kernels` are all that one launch ran."""
        pairs: list[tuple[int, int]] = []  # a node and its kernel
        doubts: dict[int | None, str] = {}  # by call

        def pair(nodes: list[int], ran: list[int], *, has_grid: bool = False) -> None:
            name = short_name(self._nodes[nodes[0]].name)
            if len(ran) != len(nodes):
                why = f"{name} has {plural(len(nodes), 'node')}, and the profiler saw {len(ran)}"
                doubts.update((self._calls[node], why) for node in nodes)
                return
            for stage in self._stages(nodes):
                calls = {self._calls[node] for node in nodes[stage]}
                if len(calls) == 1:
                    pairs.extend(zip(nodes[stage], ran[stage], strict=True))
                elif has_grid or not all(kernels[kernel].grid for kernel in ran[stage]):
                    doubts.update(dict.fromkeys(calls, f"parallel branches both run {name}"))
                else:
                    theirs = _grouped(ran[stage], lambda kernel: kernels[kernel].grid)
                    for grid, some in _grouped(nodes[stage], lambda n: self._nodes[n].grid).items():
                        pair(some, theirs.get(grid, []), has_grid=True)

        in_order = sorted(range(len(kernels)), key=lambda kernel: kernels[kernel].start)
        by_name = _grouped(in_order, lambda kernel: self._name_of(kernels[kernel]))
        for name, nodes in self._by_name.items():
            pair(nodes, by_name.get(name, []))

        marks = self._graph.row_marks
        if failure := self._graph.capture.failure:
            doubts = dict.fromkeys(range(len(marks)), f"the graph could not be read: {failure}")
        left_out = {None, *doubts}
        return Match(
            self._spans,
            {kernel: self._moments[n] for n, kernel in pairs if self._calls[n] not in left_out},
            {
                int(mark.split()[1]): why
                for call, why in doubts.items()
                for mark in ([] if call is None else marks[call])
            },
        )
