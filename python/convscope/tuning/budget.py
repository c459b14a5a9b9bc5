"""How a tune's budget is divided among problems: by what each can save."""

from __future__ import annotations

from convscope.values.environment import Environment
from convscope.values.floor import ceilings_of, floor
from convscope.values.problem import Problem

# At most this much of a budget goes on timing PyTorch's picks, to learn what is at stake.
WEIGHING_PART = 0.25
# Caches and Winograd can beat a floor, so a call that is at its own still has this much at stake.
LEAST_STAKE = 0.05
# This much of what is left is dealt out evenly, so that one slow problem cannot starve the rest.
EVEN_PART = 0.5
# With less, a search would spend its time on making tensors and on the check.
SHORTEST_SHARE_SECONDS = 2.0


def stake_us(problem: Problem, time_us: float, environment: Environment) -> float:
    """The most that one call can gain. Where the GPU's limits are not known, that is all of it."""
    ceilings = ceilings_of(environment, problem)
    floor_us = floor(problem, ceilings).time_us if ceilings else 0
    return max(time_us - floor_us, LEAST_STAKE * time_us)


def share_seconds(left: float, *, of_stakes: float, of_searches: float, searches: int) -> float:
    """For each of a task's `searches`, given its parts of all that is still waiting."""
    part = EVEN_PART * of_searches + (1 - EVEN_PART) * of_stakes
    return min(max(part * left / searches, SHORTEST_SHARE_SECONDS), left / searches)
