"""Ties a compiled graph's convolutions to the modules that it is running for.

    a line of Inductor's code  ->  a node of the ATen graph    (graph_text.py)
    a node of a backward graph ->  the forward's, by its weight
    a forward's node           ->  the call that Dynamo traced, by its number
    that call's sources        ->  modules, from the frame of this very run    (callers.py)

So no name is kept with the code, which blocks and models share. Each step is checked, and what
fails a check has no name.
"""

from __future__ import annotations

import functools
import re
import weakref
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

import torch
from torch import fx, nn

from convscope.compiled.callers import Sources, callers_of, running_modules
from convscope.compiled.direct_forward import has_weight_of
from convscope.compiled.graph_text import AtenCall, AtenGraph, GeneratedCode, Inputs
from convscope.compiled.traced import TracedCall, Unnamed, traced_calls
from convscope.native import layers

NOT_TRACED = "the graph that Dynamo traced is not at hand, as with precompiled code"
MISMATCH = "the compiled graph's convolutions do not match those that Dynamo traced"
NOT_IN_FORWARD = "it could not be matched to one convolution that Dynamo traced"
FORWARD_UNSEEN = "it is a backward whose forward was not seen, or ran before the first block opened"
NO_MODULE = "the module that was traced cannot be found from the compiled function"
UNTOLD = "the graph does not tell which module made it, as when `forward` is called directly"

_KEY = "convscope"  # in an autograd node's metadata
_NUMBERED = re.compile(r"convolution(?:_(\d+))?")
_INPUT = re.compile(r"primals_(\d+)|arg(\d+)_1")
_TANGENT = re.compile(r"^\s*(def forward\(self.*\b)?tangents_\d", re.MULTILINE)
# A graph that meets ever new sets of modules, all alive, starts afresh.
MOST_RUNS = 4096


def _bits(inputs: Inputs) -> int:
    found = filter(None, map(_INPUT.fullmatch, inputs))
    return sum(1 << (int(name[1]) - 1 if name[1] else int(name[2])) for name in found)


def _number(call: AtenCall) -> int | None:
    name = _NUMBERED.fullmatch(call.name)
    return int(name[1] or 0) if name else None


class CompiledGraph:
    """What is known of one graph, whoever runs it. Its texts are read when a name is wanted."""

    def __init__(self, text: str = "", source: str = "") -> None:
        self._text, self.source = text, source
        self.is_backward = bool(_TANGENT.search(text))
        self.convolves = "convolution" in text
        self.traced: list[TracedCall] = []
        self._sources: Sources | None = None
        self._runs: dict[tuple[int, ...], GraphRun] = {}
        self._lost = GraphRun(self, why=FORWARD_UNSEEN if self.is_backward else NOT_TRACED)

    @functools.cached_property
    def aten(self) -> AtenGraph:
        return AtenGraph(self._text)

    @functools.cached_property
    def code(self) -> GeneratedCode:
        return GeneratedCode(self.source, self.aten)

    @functools.cached_property
    def _agrees_with_trace(self) -> bool:
        """An operator that hides a convolution from Dynamo would shift the numbers after it."""
        for call in self.aten.calls:
            if (number := _number(call)) is None:
                continue
            if number >= len(self.traced):
                return False
            ours, theirs = _bits(self.aten.inputs_of(call.weight)), self.traced[number].inputs
            if ours and theirs and not ours & theirs:
                return False
        return True

    def _forwards_of(self, call: AtenCall, backward: AtenGraph) -> list[AtenCall]:
        """What a backward graph is given has the names that the forward graph gave it."""
        saved = backward.inputs_of(call.weight)
        if not all(name in self.aten for name in saved):
            return []
        weight = self.aten.inputs_of(*saved)
        alike = [
            one
            for one in self.aten.calls
            if not one.is_backward and self.aten.inputs_of(one.weight) == weight
        ]
        if not call.is_backward:  # recomputed
            return [one for one in alike if one.name == call.name]
        return [one for one in alike if one.input == call.input] or alike

    def traced_as(self, call: AtenCall, graph: CompiledGraph) -> list[TracedCall]:
        """All that it may be. `graph` has the call, and is this one or its backward."""
        if not self._agrees_with_trace:
            raise Unnamed(MISMATCH)
        calls = [call] if graph is self else self._forwards_of(call, graph.aten)
        numbers = [number for one in calls if (number := _number(one)) is not None]
        if not calls or len(numbers) < len(calls):
            raise Unnamed(NOT_IN_FORWARD)
        return [self.traced[number] for number in numbers]

    def run_from(self, frame: FrameType, traced: fx.GraphModule | None = None) -> GraphRun:
        """`frame` runs the graph. `traced` is given where Dynamo's own graph is what runs."""
        if self.is_backward:
            node = torch._C._current_autograd_node()
            run: GraphRun = getattr(node, "metadata", {}).get(_KEY, self._lost)
            return run
        callers = callers_of(frame)
        if callers.rewritten is None:
            return self._lost
        if self._sources is None:
            if (traced := callers.traced if traced is None else traced) is None:
                return self._lost
            self.traced = traced_calls(traced)
            paths = {m.path for call in self.traced for m in call.modules or ()}
            self._sources = Sources(paths | {call.owner for call in self.traced if call.owner})
        inner = self._sources.follow(callers.rewritten)
        # A wrapper may be gone before the backward, as in torch.compile(model)(x).
        outer = [*map(layers.unwrapped, running_modules(callers.rewritten))]
        key = (*map(id, inner), *map(id, outer))
        if (known := self._runs.get(key)) is None:
            if len(self._runs) >= MOST_RUNS:
                self._runs.clear()
            runs, modules = self._runs, dict(zip(self._sources.names, inner, strict=True))
            known = runs[key] = GraphRun(self, modules, outer, lambda _: runs.pop(key, None))
        if callers.node is not None:
            callers.node.metadata[_KEY] = known
        return known


class GraphRun:
    """Every run of a forward graph, and of its backward, for one set of modules.

    It keeps none of them alive. The extension takes it for a running module, and so keeps the
    names that it was given for as long as this lives.
    """

    def __init__(
        self,
        forward: CompiledGraph,
        inner: dict[str, object] | None = None,
        outer: Sequence[nn.Module] = (),
        on_death: Callable[[object], object] | None = None,
        why: str | None = None,
    ) -> None:
        self._forward, self._why = forward, why
        self._outer = [weakref.ref(module, on_death) for module in outer]
        self._inner = {
            source: weakref.ref(module, on_death)
            for source, module in (inner or {}).items()
            if isinstance(module, nn.Module)
        }

    def call(self, graph: CompiledGraph, stock: Callable[..., Any], *arguments: object) -> object:
        """This frame shows the extension, and names.py, which run a convolution belongs to."""
        return stock(*arguments)

    def _module(self, source: str, kind: type | str | None = None) -> nn.Module:
        module = self._inner[source]() if source in self._inner else None
        if module is None or (kind and type(module) is not kind):
            raise Unnamed(NO_MODULE)
        return module

    def modules_of(self, traced: TracedCall) -> list[nn.Module]:
        """Those that eager code would be running, innermost first."""
        if self._why or traced.modules is None:
            raise Unnamed(self._why or UNTOLD)
        modules = [self._module(*entered) for entered in reversed(traced.modules)]
        running = [*modules, *(reference() for reference in self._outer)]
        # One in between, such as a slice of a Sequential, may be gone. It has no part in a name.
        if running and (running[0] is None or running[-1] is None):
            raise Unnamed(NO_MODULE)
        modules = [module for module in running if module is not None]
        if traced.owner and not (modules and has_weight_of(modules[0], self._module(traced.owner))):
            raise Unnamed(UNTOLD)
        return modules

    def modules_at(self, call: AtenCall, graph: CompiledGraph) -> list[nn.Module]:
        if self._why:
            raise Unnamed(self._why)
        first, *others = map(self.modules_of, self._forward.traced_as(call, graph))
        if any(list(map(id, other[:1])) != list(map(id, first[:1])) for other in others):
            raise Unnamed(NOT_IN_FORWARD)
        return first


layers.RUN_CALLS.add(GraphRun.call.__code__)
