"""Tests a change on a job that replays CUDA graphs, by running it with and without in turns.

Runs differ by more than the steps of one run do, so each run is a single sample.
"""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable
from dataclasses import replace

from convscope import progress
from convscope.results.step_test import LEAST_GAIN, USUAL_PAIRS, StepVerdict, Turns, judge

BUDGET_SECONDS = 120.0  # after which the first verdict stands


def _is_settled(turns: Turns, *, out_of_time: bool, patient: bool) -> bool:
    if not (test := judge("", turns.pairs)):
        return False
    is_clear = test.verdict != StepVerdict.TOO_CLOSE or test.high / test.low < 1 + 2 * LEAST_GAIN
    return is_clear or out_of_time or (test.pairs >= USUAL_PAIRS and not patient)


def in_separate_runs(
    without: Turns, run_side: Callable[[bool], Turns], seconds: float | None = None
) -> Turns:
    """`without` is from the first run. `run_side` makes another, with the change or without.

    With `seconds`, a test that is too close to call goes on for that long.
    """
    progress.say("A CUDA graph keeps its algorithms, so the script is run again for each turn.")
    deadline, turns = time.monotonic() + (seconds or BUDGET_SECONDS), without
    # Each side goes first in every other pair, which cancels a steady drift.
    for order in itertools.chain([(True,)], itertools.cycle([(True, False), (False, True)])):
        sides = {False: without}
        for on in order:
            side = sides[on] = run_side(on)
            if not side.step_us or side.took_effect is False:
                return side
        pair = sides[False].step_us or 0.0, sides[True].step_us or 0.0
        turns = replace(sides[True], pairs=(*turns.pairs, pair))
        if _is_settled(turns, out_of_time=time.monotonic() > deadline, patient=bool(seconds)):
            break
    return turns
