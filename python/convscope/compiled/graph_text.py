"""Reads the two texts that Inductor keeps with a graph, in its caches too: the ATen graph, and the
Python that it generated from it.

Neither holds a layer's name that can be believed, since blocks and models that look alike share
them. They tell which line is which convolution, and which of the graph's inputs make its weight.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from convscope.traces.compiled_runs import PRODUCTS, TEMPLATE

_NAME = re.compile(r"(?<![\w.'])[A-Za-z_]\w*\b(?! ?=)")
_PLACEHOLDER = re.compile(r'(\w+)(?: ?: "([^"]*)")?')
_NODE = re.compile(r'\s+(\w+)(?: ?: "([^"]*)")? = ([^;]*)')
_CONVOLUTION = re.compile(r"torch\.ops\.aten\._?convolution(_backward)?\.default\(([^\[]*)")
_ASSIGNMENT = re.compile(r"\s+(buf\d+) = ([\w.]+)(.*)")
_CALL = re.compile(r"\s+([\w.]+)(\(.*)")
_BUFFER = re.compile(r"buf\d+")
_CONVOLVERS = {
    "extern_kernels.convolution": False,
    "torch.ops.aten.convolution.default": False,
    "torch.ops.aten.convolution_backward.default": True,
}

Inputs = frozenset[str]


class AtenCall(NamedTuple):
    """A convolution of the ATen graph, by the names of nodes."""

    name: str
    is_backward: bool
    input: str
    weight: str


class AtenGraph:
    def __init__(self, text: str) -> None:
        self.calls: list[AtenCall] = []
        self._reads: dict[str, list[str]] = {}
        # Subgraphs are printed after the graph's own return.
        head, *body = text.partition("def forward(self")[2].splitlines()
        self.inputs = {name for name, kind in _PLACEHOLDER.findall(head) if not _is_size(kind)}
        for line in body:
            if line.lstrip().startswith("return"):
                break
            if not (node := _NODE.match(line)) or _is_size(node[2]):
                continue
            if node[3] == "next(args_iter)":  # the graph takes its inputs as one list
                self.inputs.add(node[1])
            else:
                self._reads[node[1]] = _NAME.findall(node[3])
                if call := _CONVOLUTION.match(node[3]):
                    tensors = call[2].split(", ")[bool(call[1]) :]
                    self.calls.append(AtenCall(node[1], bool(call[1]), *tensors[:2]))

    def __contains__(self, node: str) -> bool:
        return node in self.inputs or node in self._reads

    def inputs_of(self, *nodes: str) -> Inputs:
        """The graph's input tensors that these are computed from."""
        seen, waiting = set(nodes), list(nodes)
        while waiting:
            new = set(self._reads.get(waiting.pop(), ())) - seen
            seen |= new
            waiting += new
        return frozenset(seen & self.inputs)


def _is_size(annotation: str | None) -> bool:
    return (annotation or "").startswith("Sym(")


class Launch(NamedTuple):
    """A kernel of Inductor's, or a matrix product: one of `total` with this name in each run."""

    name: str
    place: int
    total: int


class _Line(NamedTuple):
    number: int
    buffer: int | None  # that it returns
    function: str
    operands: list[Inputs]  # for each, the graph's inputs that it was made from


def _calling_lines(source: str, inputs: set[str]) -> Iterator[_Line]:
    """Follows the buffers. A kernel is taken to write those that nothing has yet written."""
    made_from = {name: frozenset([name]) for name in inputs}
    # A docstring above this may hold a copy of the calls.
    start = source.count("\n", 0, max(source.rfind("\nasync_compile = "), 0))
    for number, line in enumerate(source.split("\n")[start:], start + 1):
        if assignment := _ASSIGNMENT.match(line):
            target, function, rest = assignment.groups()
            if function.startswith(("empty_", "alloc_from_pool")) or rest.endswith("# reuse"):
                made_from.pop(target, None)
                continue
        elif (call := _CALL.match(line)) and not call[1].startswith("assert_"):
            target, (function, rest) = None, call.groups()
        else:
            continue
        names = [n for n in _NAME.findall(f"{function} {rest}") if _is_tensor(n, inputs)]
        operands = [made_from.get(name, frozenset()) for name in names]
        for written in [target] if target else [n for n in names if n not in made_from]:
            made_from[written] = frozenset().union(*operands)
        yield _Line(number, int(target[3:]) if target else None, function, operands)


def _is_tensor(name: str, inputs: set[str]) -> bool:
    return name in inputs or bool(_BUFFER.fullmatch(name))


def _earliest(fits: Sequence[set[int]], places: Iterator[int]) -> list[int] | None:
    """Gives each set the first of the remaining places that is in it."""
    found = [next((place for place in places if place in some), -1) for some in fits]
    return None if -1 in found else found


class GeneratedCode:
    """`at_line` has the lines that surely are one convolution of the graph. `replaced` has the
    convolutions that no line hands to PyTorch; None stands for one that could be any of several.
    """

    def __init__(self, source: str, graph: AtenGraph) -> None:
        self.at_line: dict[int, AtenCall] = {}
        self.replaced: list[tuple[AtenCall | None, Launch | None]] = []
        self.is_cpp = "CppWrapperCodeCache" in source
        if self.is_cpp or "def call(" not in source:
            return
        lines = list(_calling_lines(source, graph.inputs))
        # Buffers are numbered in the graph's order. The scheduler only moves the lines.
        sites = [line for line in lines if line.function in _CONVOLVERS and line.buffer is not None]
        sites.sort(key=lambda line: line.buffer or 0)
        self._calls = calls = graph.calls
        self._weights = [graph.inputs_of(call.weight) for call in calls]
        fits = list(map(self._fitting, sites))
        # The lines are those of the graph's convolutions that Inductor did not take for itself.
        first = _earliest(fits, iter(range(len(calls))))
        last = _earliest(fits[::-1], reversed(range(len(calls))))
        if first is None or last is None:
            return
        taken = set(range(len(calls)))
        for site, some, low, high in zip(sites, fits, first, reversed(last), strict=True):
            taken -= {place for place in some if low <= place <= high}
            if low == high:
                self.at_line[site.number] = calls[low]
        if "extern_kernels.call_aten_d" not in source:  # which hands on half of a backward
            self._find_launches(sorted(taken), lines)
            self.replaced += [(None, None)] * (len(calls) - len(sites) - len(taken))

    def _fitting(self, site: _Line) -> set[int]:
        is_backward = _CONVOLVERS[site.function]
        alike = {p for p, call in enumerate(self._calls) if call.is_backward == is_backward}
        # A kernel that prepares several tensors at once hides what the weight is made from.
        weight = site.operands[1 + is_backward : 2 + is_backward]
        return {p for p in alike if self._weights[p] and [self._weights[p]] == weight} or alike

    def _find_launches(self, taken: list[int], lines: list[_Line]) -> None:
        named = [(name, line) for line in lines if (name := _launch_name(line.function))]
        totals, seen, launches = Counter(name for name, _ in named), Counter[str](), []
        for name, line in named:
            launches.append((Launch(name, seen[name], totals[name]), line.operands))
            seen[name] += 1
        for place in taken:
            call, weight = self._calls[place], self._weights[place]
            sharing = [p for p in taken if self._weights[p] == weight]
            own = [launch for launch, operands in launches if weight and weight in operands]
            is_known = len(own) == len(sharing) and not call.is_backward
            self.replaced.append((call, own[sharing.index(place)] if is_known else None))


def _launch_name(function: str) -> str | None:
    if function.startswith(TEMPLATE):
        return function.removesuffix(".run")
    return PRODUCTS.get(function)
