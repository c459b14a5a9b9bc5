"""Times a job's own steps with and without a change, in turns."""

from __future__ import annotations

import time
from collections.abc import Callable, Generator, Iterator
from dataclasses import replace

from convscope.live import ranks
from convscope.live.changes import Change, ChannelsLast
from convscope.live.recorder import Recorder
from convscope.live.step_clock import StepClock
from convscope.values.step_test import Turns, is_settled

TIMED_STEPS = 2  # of each turn, after one in which the change takes hold
BUDGET_SECONDS = 6.0
LOCKSTEP_PAIRS = 10  # ranks must agree on when a job ends, so they cannot go by their own times


class Experiment:
    """The recorder is closed meanwhile, so the recording shows the job as it is.

    `report` gets the state of things at each switch, since the job may end or fail at any time.
    """

    def __init__(
        self,
        recorder: Recorder,
        *,
        rules: Change,
        channels_last: bool,
        report: Callable[[Turns], None],
    ) -> None:
        self._recorder, self._channels_last, self._report = recorder, channels_last, report
        self._changes = [rules]
        self._turns = Turns()

    @property
    def has_run(self) -> bool:
        return bool(self._turns.pairs)

    def _note(self, turns: Turns) -> None:
        self._turns = turns
        self._report(turns)

    def _add_layout(self) -> str | None:
        """Returns why that cannot be done."""
        if any(row.compiled for row in self._recorder.recording()):
            return "compiled code holds on to its layouts, which the compiler chooses itself"
        layout = ChannelsLast()
        self._changes.append(layout)
        return None if layout.dimensions else "it is for 2-D and 3-D filters, and there are none"

    def _switch(self, on: bool) -> None:
        if on != self._turns.change_is_on:
            self._note(replace(self._turns, change_is_on=on))
            for change in self._changes:
                change.switch(on)

    def _turn(self, clock: StepClock, period: int, *, on: bool) -> Generator[None, None, float]:
        self._switch(on)
        for _ in range((1 + TIMED_STEPS) * period):
            yield
        return sum(lap.wall_us for lap in clock.laps[-TIMED_STEPS * period :]) / TIMED_STEPS

    def _is_over(self, deadline: float) -> bool:
        if ranks.launched_rank() is not None:
            return len(self._turns.pairs) >= LOCKSTEP_PAIRS
        return is_settled(self._turns.pairs, out_of_time=time.monotonic() > deadline)

    def run(self, clock: StepClock) -> Iterator[None]:
        if self._channels_last and (obstacle := self._add_layout()):
            self._note(Turns(obstacle=f"channels-last cannot be tested here: {obstacle}"))
            return
        period = clock.period() or 1
        self._recorder.native.close()
        try:
            yield from self._turn(clock, period, on=True)  # in which it plans, compiles and tunes
            deadline = time.monotonic() + BUDGET_SECONDS
            while not self._is_over(deadline):
                # Each side goes first in every other pair, which cancels a steady drift.
                first = self._turns.change_is_on
                times = {}
                for on in (first, not first):
                    times[on] = yield from self._turn(clock, period, on=on)
                pair = (times[False], times[True])
                self._note(replace(self._turns, pairs=(*self._turns.pairs, pair)))
        except Exception:  # such as no memory for a copy of a weight
            self._switch(False)
            raise
        self._switch(False)
        self._recorder.native.open()
