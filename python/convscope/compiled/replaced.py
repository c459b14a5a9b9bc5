"""Counts and names the convolutions that Inductor runs by itself, which never reach the hook."""

from __future__ import annotations

import itertools
import statistics
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from convscope.compiled.graph_text import AtenCall, Launch
from convscope.compiled.runs import CompiledGraph, GraphRun
from convscope.compiled.traced import Unnamed
from convscope.native import layers
from convscope.rows.device_time import DIGITS
from convscope.rows.replaced import EITHER, PRODUCT, TRITON, Replaced
from convscope.traces.compiled_runs import RUN_MARK, TEMPLATE, TracedRun
from convscope.values.problem import PASSES

_numbers = itertools.count()
_living: list[weakref.ref[ReplacedCalls]] = []


@dataclass
class _Tally:
    mark: str
    layers: list[str | None]  # for each of the graph's replaced calls
    runs: int = 0


class ReplacedCalls:
    """For one recording. `names` are those of its model, by address."""

    def __init__(self, names: Mapping[int, str], is_running: Callable[[], bool]) -> None:
        self._names, self.is_running = names, is_running
        self._tallies: dict[tuple[GraphRun, CompiledGraph], _Tally] = {}
        _living.append(weakref.ref(self, _living.remove))

    def _name(self, run: GraphRun, graph: CompiledGraph, call: AtenCall | None) -> str | None:
        try:
            layer = layers.describe(run.modules_at(call, graph) if call else ())
        except Unnamed:
            return None
        return next((self._names[key] for key in layer.owners if key in self._names), layer.name)

    def mark_of(self, run: GraphRun, graph: CompiledGraph) -> str:
        """What to call this run in a trace."""
        if (run, graph) not in self._tallies:
            named = [self._name(run, graph, call) for call, _ in graph.code.replaced]
            self._tallies[run, graph] = _Tally(f"{RUN_MARK}{next(_numbers)}", named)
        return self._tallies[run, graph].mark

    def count(self, run: GraphRun, graph: CompiledGraph) -> None:
        """After the run, since it may be the one that shows the last step to be over."""
        if (tally := self._tallies.get((run, graph))) and self.is_running():
            tally.runs += 1

    def rows(self, traced: Sequence[TracedRun]) -> list[Replaced]:
        found: dict[tuple[str | None, tuple[str, ...], str], list[tuple[int, float | None]]]
        found = defaultdict(list)
        for (_, graph), tally in list(self._tallies.items()):
            own = [run for run in traced if run.mark == tally.mark]
            for layer, (call, launch) in zip(tally.layers, graph.code.replaced, strict=True):
                passes = PASSES[1:] if call and call.is_backward else PASSES[:1]
                if tally.runs:
                    found[layer, passes, _words(launch)].append((tally.runs, _time_us(launch, own)))
        return [
            Replaced(*key, calls=sum(runs for runs, _ in parts), device_us=_mean_us(parts))
            for key, parts in found.items()
        ]


def _words(launch: Launch | None) -> str:
    return EITHER if launch is None else TRITON if launch.name.startswith(TEMPLATE) else PRODUCT


def _time_us(launch: Launch | None, runs: Iterable[TracedRun]) -> float | None:
    """Only from the runs that have as many launches of its name as the code has."""
    if launch is None:
        return None
    alike = (run.times_us.get(launch.name, []) for run in runs)
    times = [some[launch.place] for some in alike if len(some) == launch.total]
    return statistics.median(times) if times and all(times) else None


def _mean_us(parts: Iterable[tuple[int, float | None]]) -> float | None:
    timed = [(runs, time_us) for runs, time_us in parts if time_us]
    calls = sum(runs for runs, _ in timed)
    return round(sum(runs * time_us for runs, time_us in timed) / calls, DIGITS) if calls else None


def recordings_of(graph: CompiledGraph) -> list[ReplacedCalls]:
    """Those that are running, if it has such convolutions."""
    running = [one for reference in _living[:] if (one := reference()) and one.is_running()]
    return running if running and graph.code.replaced else []
