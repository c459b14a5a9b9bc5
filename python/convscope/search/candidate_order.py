"""Which candidates a tune tries after PyTorch's pick, and in what order.

Everything here is lazy: each candidate is judged by the times of those before it.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import filterfalse, islice

from convscope.results.candidates import Candidate, Candidates
from convscope.search.efforts import Options
from convscope.search.listing import CUDNN, ROUTE_ENGINES
from convscope.search.order import is_promising
from convscope.search.search import Search, time_of
from convscope.search.shortlist import Shortlist
from convscope.values.environment import Environment
from convscope.values.floor import ceilings_of, floor
from convscope.values.ids import NATIVE, AlgorithmId
from convscope.values.problem import ELEMENT_BYTES, Problem, bytes_touched, flops, is_depthwise
from convscope.values.routes import CONFIGS_TRIED, Trait, has_trait, routes_with
from convscope.values.words import Note, Status

# An engine this near the lead gets other knobs tried, down to the effort's knob depth.
NEAR_LEAD = 1.3
# Where a route is this far ahead of PyTorch's pick, only cuDNN's first few engines are tried. On a
# depthwise problem the others take up to seconds a run, and in the wrong layout they all transpose.
FIRST_LEAD, LAYOUT_LEAD, SHALLOW_DEPTH = 1.25, 1.1, 3
# Inner engines for a route that gives cuDNN the whole problem: as deep a search as its own.
LAYOUT_ROUTE_ENGINES = 12
# A call in this range of its floor is left alone. One far under it shows that the floor is not.
NEAR_FLOOR = (0.9, 1.1)
INDEX_LIMIT = 2**31
# PyTorch's own dense kernels launch twice or more for each sample and group.
LEAST_NATIVE_LOOP_US = 5.0
# Plain cores do at most this many times their float32 rate, in a 16-bit type.
MOST_HALF_SPEED_UP = 2
# A tiled kernel takes about a second to compile. Under both of these sizes it could save only a few
# microseconds, and with fewer channels in a group most of each product would be zeros.
LEAST_TILED_FLOPS, LEAST_TILED_BYTES, LEAST_TILED_CHANNELS = 2e9, 16 * 2**20, 8
# With this many on both sides and nothing to transpose, cuDNN's tensor cores have all they need.
WIDE_CHANNELS = 128


def _repays_tiles(problem: Problem) -> bool:
    channels = sorted(shape[1] // problem.groups for shape in (problem.input, problem.output))
    if problem.layout == "channels_last" and channels[0] >= WIDE_CHANNELS:
        return False
    large = flops(problem) >= LEAST_TILED_FLOPS or bytes_touched(problem) >= LEAST_TILED_BYTES
    return large and channels[1] >= LEAST_TILED_CHANNELS


def needless_routes(problem: Problem, options: Options) -> tuple[str, ...]:
    """The names of those that a tune need not list."""
    huge = max(map(math.prod, (problem.input, problem.output))) >= INDEX_LIMIT
    splits = options.effort.thorough or huge or options.max_workspace is not None
    traits = Trait.BIAS if splits else Trait.BIAS | Trait.SPLITS
    if not options.effort.every_kind and not _repays_tiles(problem):
        traits |= Trait.TILES
    return tuple(route.name for route in routes_with(traits))


def untried_routes(problem: Problem, options: Options) -> tuple[str, ...]:
    """The names of those whose kernels a tune will not launch."""
    twins = () if options.seeks_any_size else routes_with(Trait.SLOWER_TWIN)
    return (*needless_routes(problem, options), *(route.name for route in twins))


def _unfolding_us(problem: Problem, environment: Environment) -> float:
    """PyTorch's own dense kernels write one side out once for each tap, and then multiply."""
    ceilings = ceilings_of(environment, problem)
    if not ceilings or math.prod(problem.weight[2:]) == 1:
        return 0
    elements = flops(problem) / 2 / (problem.weight[0] // problem.groups)
    written_and_read = 2 * elements * ELEMENT_BYTES[problem.dtype]
    return written_and_read / ceilings.gbps / 1e3 + floor(problem, ceilings).time_us


@dataclass
class CandidateOrder:
    """The callables are the tuner's: may it be picked, what does it cost, and is it right."""

    search: Search
    listed: Candidates
    options: Options
    permitted: Callable[[Candidate], bool]
    cost: Callable[[Candidate], float]
    is_sound: Callable[[Candidate], bool]
    tries_every_engine: bool = False
    shortlist: Shortlist = field(default_factory=Shortlist)

    def _least_us(self, candidate: Candidate) -> float:
        """What it must take, by its kind alone."""
        problem, environment = self.listed.problem, self.listed.environment
        if candidate.id == NATIVE and self.listed.backend == CUDNN and not is_depthwise(problem):
            loops_us = LEAST_NATIVE_LOOP_US * problem.input[0] * problem.groups
            return max(loops_us, _unfolding_us(problem, environment))
        shortcuts = {Note.TENSOR_CORE, Note.FFT, Note.WINOGRAD}
        does_less = has_trait(candidate.id, Trait.LESS_WORK) or shortcuts & set(candidate.notes)
        if does_less or not candidate.id.innermost.is_cudnn:
            return 0
        plain = ceilings_of(environment, problem.replace(dtype="float32", allow_tf32=False))
        return flops(problem) / (MOST_HALF_SPEED_UP * plain.tflops * 1e6) if plain else 0

    def _cannot_win(self, candidate: Candidate) -> bool:
        """Such a candidate can take seconds to show it."""
        if self.options.effort.every_kind or self.tries_every_engine:
            return False
        if not (least_us := self._least_us(candidate)):
            return False
        leaders = (c for c in self.search.ranked() if self.cost(c) < least_us)
        return any(map(self.is_sound, leaders))

    def _worth_a_plan(self, candidate: Candidate, place: int) -> bool:
        effort, ranked = self.options.effort, self.search.ranked(cudnn=True)
        if Note.RUNTIME_COMPILED in candidate.notes:
            return place <= effort.compiled_depth or not ranked
        if not ranked or min(place, candidate.ranks.get("B", place)) <= effort.full_depth:
            return True
        if set(candidate.ranks) == {"fallback"}:
            return False
        kin = [c for c in ranked if c.id.without_knobs == candidate.id.without_knobs]
        return not kin or (
            place <= effort.knob_depth and time_of(kin[0]) <= NEAR_LEAD * time_of(ranked[0])
        )

    def _engines(self, compiled: bool = True) -> Iterator[AlgorithmId]:
        """In PyTorch's order. `compiled` admits those that cuDNN compiles."""
        engines = [c for c in self.listed if c.id.is_cudnn and self.permitted(c)]
        for place, candidate in enumerate(engines, 1):
            if (
                candidate.status == Status.LISTED
                and (compiled or Note.RUNTIME_COMPILED not in candidate.notes)
                and (self.tries_every_engine or self._worth_a_plan(candidate, place))
                and not self._cannot_win(candidate)
            ):
                yield candidate.id

    def _most_tried(self, algorithm: AlgorithmId) -> float:
        """Of its route's inner engines or configurations."""
        if has_trait(algorithm, Trait.OTHER_LAYOUT):
            return LAYOUT_ROUTE_ENGINES
        if algorithm.inner:
            return ROUTE_ENGINES
        return math.inf if self.options.effort.every_kind else CONFIGS_TRIED

    def _listed_routes(self) -> list[Candidate]:
        """And `native`."""
        needless = needless_routes(self.listed.problem, self.options)
        routes: dict[str, list[Candidate]] = {}
        for candidate in self.listed if self.options.routes else ():
            name = candidate.id.route or ""
            own = routes.setdefault(name, [])
            if (
                not candidate.id.is_cudnn
                and not has_trait(candidate.id, Trait.SLOWER_TWIN)
                and name not in needless
                and len(own) < self._most_tried(candidate.id)
                and self.permitted(candidate)
            ):
                own.append(candidate)
        return [candidate for own in routes.values() for candidate in own]

    def _routes(self, wanted: Callable[[Candidate], bool] = bool) -> Iterator[AlgorithmId]:
        for candidate in filter(wanted, self._listed_routes()):
            if (
                candidate.status == Status.LISTED
                and is_promising(candidate, self.search)
                and not self._cannot_win(candidate)
            ):
                yield candidate.id

    def _having(self, trait: Trait) -> Iterator[AlgorithmId]:
        return self._routes(lambda candidate: has_trait(candidate.id, trait))

    def _with_our_bias(self, count: int, compiled: bool = True) -> Iterator[AlgorithmId]:
        """The leading engines, with our kernels for the bias in place of PyTorch's."""
        if self.options.routes and self.listed.problem.bias:
            leaders = self.search.ranked(cudnn=True) or self.search.ranked()
            for leader in [c for c in leaders if not c.id.route][:count]:
                if compiled or Note.RUNTIME_COMPILED not in leader.notes:
                    yield from (AlgorithmId(f"{r.id}/{leader.id}") for r in routes_with(Trait.BIAS))

    def _folded(self) -> Iterator[AlgorithmId]:
        """A route within a route, which no list has. In the other passes it would spread NaN."""
        problem = self.listed.problem
        kind = problem.pass_, problem.layout, problem.groups
        if kind == ("backward_filter", "contiguous", 1) and self._leads(Trait.OTHER_LAYOUT, 1):
            outer = routes_with(Trait.OTHER_LAYOUT)[0]
            yield from (AlgorithmId(f"{outer.id}/{r.id}") for r in routes_with(Trait.FOLDS))

    def _leads(self, trait: Trait, lead: float) -> bool:
        """Over all that has been timed in the problem's own layout."""
        ranked = self.search.ranked()
        best = next((c for c in ranked if has_trait(c.id, trait)), None)
        plain = (c for c in ranked if not c.id.route or has_trait(c.id, Trait.BIAS))
        rival = min(map(self.cost, plain), default=0)
        return best is not None and lead * self.cost(best) <= rival and self.is_sound(best)

    def _is_near_floor(self, baseline: Candidate) -> bool:
        problem = self.listed.problem
        ceilings = ceilings_of(self.listed.environment, problem)
        ratio = time_of(baseline) / floor(problem, ceilings).time_us if ceilings else math.inf
        return NEAR_FLOOR[0] <= ratio <= NEAR_FLOOR[1] and self.is_sound(baseline)

    def _earlier_leaders(self) -> Iterator[AlgorithmId]:
        barred = {c.id for c in self.listed if not self.permitted(c)}
        return (algorithm for algorithm in self.shortlist.leaders if algorithm not in barred)

    def after(self, baseline: Candidate | None) -> Iterator[AlgorithmId]:
        return filterfalse(self.shortlist.rules_out, self._all_after(baseline))

    def _all_after(self, baseline: Candidate | None) -> Iterator[AlgorithmId]:
        if baseline is None or baseline.status != Status.OK:
            yield from self._earlier_leaders()
            # Where cuDNN's first choice fails, its others tend to be slow too.
            yield from self._having(Trait.FIRST)
            yield from self._routes()
            yield from self._engines()
            yield from self._with_our_bias(1)
            return
        depth = None
        if not self.options.effort.every_kind and self._is_near_floor(baseline):
            return
        yield from self._earlier_leaders()
        if not self.options.effort.every_kind:
            if is_depthwise(self.listed.problem):
                yield from self._having(Trait.FIRST)
                if self._leads(Trait.FIRST, FIRST_LEAD):
                    if self.listed.backend == CUDNN:
                        yield from islice(self._engines(compiled=False), SHALLOW_DEPTH)
                        yield from self._with_our_bias(1, compiled=False)
                    yield from self._routes(lambda c: Note.FFT in c.notes and not c.id.inner)
                    return
            elif self.listed.problem.layout == "contiguous":
                yield from self._with_our_bias(1)
                yield from islice(self._having(Trait.OTHER_LAYOUT), 1)
                yield from islice(self._having(Trait.TILES), 1)
                spare_transposes = Trait.OTHER_LAYOUT | Trait.TILES
                if not self.tries_every_engine and self._leads(spare_transposes, LAYOUT_LEAD):
                    depth = SHALLOW_DEPTH
        yield from islice(self._engines(), depth)
        yield from self._with_our_bias(2)
        yield from self._routes()
        yield from self._folded()
