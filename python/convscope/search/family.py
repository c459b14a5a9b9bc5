"""Tunes a few sizes of one layer, and seeks one algorithm for them all."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from convscope.picks.file import Pick
from convscope.results.candidates import Candidate
from convscope.search.tuner import Tuner
from convscope.values.families import REACH, Size, distance
from convscope.values.ids import AlgorithmId
from convscope.values.words import Note

# One algorithm for every size may cost this much more than each size's own winner, since it has
# been seen to hold across the range and so is safe at nearby sizes.
SHARED_COST = 1.1
# What is compiled for each size counts as this much slower: most new sizes must do without it.
COMPILED_COST = 1.25


def _burden(tuner: Tuner, candidate: Candidate) -> float:
    compiled = Note.RUNTIME_COMPILED in candidate.notes
    return tuner.cost(candidate) * (COMPILED_COST if compiled else 1)


def _nominees(tuner: Tuner) -> list[AlgorithmId]:
    quick = (c for c in tuner.search.ranked() if Note.RUNTIME_COMPILED not in c.notes)
    return [c.id for c in (tuner.winner, next(quick, None), tuner.baseline) if c and c.id]


def shared_picks(tuners: Sequence[Tuner]) -> list[Pick] | None:
    """From tuners that have each found a winner. None if those should stand as they are."""
    winners = [tuner.winner for tuner in tuners if tuner.winner]
    compiled = any(Note.RUNTIME_COMPILED in winner.notes for winner in winners)
    if len(winners) < 2 or (len({winner.id for winner in winners}) == 1 and not compiled):
        return None
    nominees = (algorithm for tuner in tuners for algorithm in _nominees(tuner))
    burdens = dict.fromkeys(nominees, 0.0)
    for tuner, winner in zip(tuners, winners, strict=True):
        fit = {c.id: _burden(tuner, c) for c in tuner.contest(list(burdens))}
        least = min([_burden(tuner, winner), *fit.values()])
        burdens = {
            algorithm: total + fit[algorithm] / least
            for algorithm, total in burdens.items()
            if algorithm in fit and fit[algorithm] <= SHARED_COST * least
        }
        if not burdens:
            return None
    best = min(burdens, key=burdens.__getitem__)
    return [tuner.pick_of(tuner.search.candidates[best]) for tuner in tuners]


def standing_for(
    picks: Sequence[Pick], sizes: Sequence[Size], *, at_any_distance: bool
) -> list[Pick]:
    """Gives each untimed size to the nearest pick."""
    given: dict[Size, list[Size]] = {pick.problem.input: [] for pick in picks}
    for size in sorted(set(sizes) - given.keys()) if given else ():
        gap, nearest = min((distance(size, timed), timed) for timed in given)
        if at_any_distance or gap <= REACH:
            given[nearest].append(size)
    return [dataclasses.replace(p, sizes=tuple(given[p.problem.input]) or None) for p in picks]
