"""Times a job's own steps with and without a change, in turns."""

from __future__ import annotations

import itertools
import random
import statistics
from collections import defaultdict
from collections.abc import Callable, Generator, Hashable, Iterator
from dataclasses import replace

from convscope.blocks.applied import Applied
from convscope.blocks.recorder import Recorder, parse_row
from convscope.launch.channels_last import ChannelsLast
from convscope.native import extension, ranks
from convscope.results.step_test import FEWEST_PAIRS, Pair, Turns, is_settled
from convscope.steps.clock import Role, StepClock, TimedStep
from convscope.steps.sizes import Sizes
from convscope.steps.vote import Vote
from convscope.steps.wall_time import WallTime
from convscope.values.words import BY_A_RULE

TIMED_STEPS = 2  # of each turn, after one in which the change takes hold
MOST_TIMED_STEPS = 6  # where sizes vary
BUDGET_SECONDS = 4.0  # in timed steps
MOST_ROUNDS = 100
LOCKSTEP_PAIRS = 10  # ranks must agree on when a job ends, so they cannot go by their own times
STEPS_OF_A_SIDE = 8  # in a run that has only one
MOST_STEPS_TO_CAPTURE = 1000

Turn = Generator[None, None, list[TimedStep]]


def _shows_a_rule(recorder: Recorder) -> bool:
    return any(parse_row(row)["chosen"] in BY_A_RULE for row in recorder.snapshot().convolutions)


class _Matcher:
    """Pairs steps of one size, but for a size's first on each side.

    Where new sizes keep coming, their first steps are the job, and `by_size` is off.
    """

    def __init__(self, period: int, *, by_size: bool) -> None:
        self._period, self._by_size = period, by_size
        # Wall times without the change, and with it.
        self._waiting: dict[Hashable, tuple[list[float], ...]] = defaultdict(lambda: ([], []))
        self.seconds = 0.0

    def add(self, steps: list[TimedStep], *, on: bool) -> None:
        for start in range(0, len(steps), self._period):
            cycle = steps[start : start + self._period]
            if self._by_size and any(step.is_new for step in cycle):
                continue
            key = tuple(step.kind for step in cycle) if self._by_size else None
            wall_us = sum(step.wall_us for step in cycle)
            self._waiting[key][on].append(wall_us)
            self.seconds += wall_us / 1e6

    def pair(self) -> Pair | None:
        """The means of the steps that have found a match since the last call."""
        matched = []
        for without, with_ in self._waiting.values():
            while without and with_:
                matched.append((without.pop(), with_.pop()))
        if not matched:
            return None
        without_us, with_us = map(statistics.fmean, zip(*matched, strict=True))
        return without_us, with_us


class Experiment:
    """The recorder is closed meanwhile, so the recording shows the job as it is.

    It takes over the rules that are open, which then hold only in their turns.
    With `seconds` it may take that long, where it would otherwise give up.
    `report` gets the state of things at each switch, since the job may end or fail at any time.

    A CUDA graph keeps what it was captured with, so a job that has one is timed on one side only.
    `side` says which, once an earlier run has found the graph: with the rules, or without.
    """

    def __init__(
        self,
        recorder: Recorder,
        *,
        channels_last: bool,
        seconds: float | None = None,
        applied: Applied | None = None,
        side: bool | None = None,
        report: Callable[[Turns], None],
    ) -> None:
        self._recorder, self._channels_last, self._report = recorder, channels_last, report
        self._seconds = seconds
        self._rules, self._applied = extension.module.open_rules(), applied
        self._layout: ChannelsLast | None = None
        self._side, self._turns = side, Turns(change_is_on=bool(side))
        self._is_spoilt = False
        for rule in [] if side else self._rules:
            rule.close()

    @property
    def has_run(self) -> bool:
        return self._turns.took_effect is not None

    def _note(self, turns: Turns) -> None:
        self._turns = turns
        self._report(turns)

    def _add_layout(self) -> str | None:
        """Returns why that cannot be done."""
        if any(row.compiled for row in self._recorder.recording()):
            return "compiled code holds on to its layouts, which the compiler chooses itself"
        layout = self._layout = ChannelsLast()
        return None if layout.dimensions else "it is for 2-D and 3-D filters, and there are none"

    def _switch(self, on: bool) -> None:
        if on != self._turns.change_is_on:
            self._note(replace(self._turns, change_is_on=on))
            for rule in self._rules:
                (rule.open if on else rule.close)()
            if self._layout:
                self._layout.switch(on)

    def _turn(self, clock: StepClock, period: int, steps: int, *, on: bool) -> Turn:
        self._switch(on)
        for place in range((1 + steps) * period):
            clock.role = Role.CHANGED if on else Role.EARLY if place >= period else Role.SETTLING
            yield
        return clock.steps[-steps * period :]

    def _look_for_effect(self, witness: Recorder) -> None:
        """`witness` records the turns until a rule is seen to have chosen an algorithm."""
        if self._turns.took_effect:
            return
        took_effect = bool(self._layout and self._layout.differs) or _shows_a_rule(witness)
        if took_effect:
            witness.native.close()
        self._note(replace(self._turns, took_effect=took_effect))

    def _note_coverage(self) -> None:
        if self._applied:
            self._note(replace(self._turns, coverage=self._applied._coverage()))

    def _is_over(self, vote: Vote, rounds: int, *, vary: bool, out_of_time: bool) -> bool:
        pairs = self._turns.pairs
        if self._seconds:
            is_futile = not (self._turns.took_effect or vary)
            is_futile |= rounds >= MOST_ROUNDS and len(pairs) <= FEWEST_PAIRS
            mine = is_futile or is_settled(pairs, out_of_time=out_of_time, patient=True)
            may_end = ranks.launched_rank() is None or rounds >= LOCKSTEP_PAIRS
            return may_end and vote.all_agree(mine)
        if rounds >= MOST_ROUNDS:
            return True
        if ranks.launched_rank() is not None:
            return rounds >= LOCKSTEP_PAIRS and vote.all_agree(len(pairs) >= LOCKSTEP_PAIRS)
        if not (self._turns.took_effect or vary):  # later steps would be no different
            return True
        return is_settled(pairs, out_of_time=out_of_time)

    def _time_one_side(self, clock: StepClock) -> Iterator[None]:
        was_on = self._turns.change_is_on
        if self._channels_last:  # a layout that was captured stays, or the graph would lose it
            why = "a CUDA graph holds on to its weights"
            self._note(Turns(obstacle=f"channels-last cannot be tested here: {why}"))
            return
        self._switch(bool(self._side))
        self._note(Turns(replays=True, change_is_on=bool(self._side)))
        self._is_spoilt |= was_on and not self._side  # it was captured in the change's turn
        if self._is_spoilt:
            return
        for _ in range(STEPS_OF_A_SIDE * (clock.period() or 1)):
            yield
        step_us = WallTime(Sizes(clock.steps, clock.period())).step_us()
        self._note(replace(self._turns, step_us=step_us))
        if self._side:
            self._note(replace(self._turns, took_effect=_shows_a_rule(self._recorder)))
            self._note_coverage()

    def run(self, clock: StepClock, vote: Vote) -> Iterator[None]:
        """It is dropped at a capture, and run again."""
        if clock.has_graphs:
            yield from self._time_one_side(clock)
        elif self._side is None:
            yield from self._take_turns(clock, vote)
        else:
            yield from itertools.repeat(None, MOST_STEPS_TO_CAPTURE)
            self._note(replace(self._turns, obstacle="only some runs captured a CUDA graph"))

    def _take_turns(self, clock: StepClock, vote: Vote) -> Iterator[None]:
        if self._channels_last and (obstacle := self._add_layout()):
            self._note(Turns(obstacle=f"channels-last cannot be tested here: {obstacle}"))
            return
        sizes = Sizes(clock.steps, clock.period())
        period, vary = sizes.period, not vote.all_agree(not sizes.vary)
        matcher = _Matcher(period, by_size=not sizes.arrival_share)
        # Turns of one length could give each side its own half of a cycle of sizes.
        lengths, longest = random.Random(0), MOST_TIMED_STEPS if vary else TIMED_STEPS
        self._recorder.native.close()
        clock.is_recorded, rounds, witness = False, 0, Recorder()
        witness.native.open()
        try:
            # In this one it plans, compiles and tunes.
            yield from self._turn(clock, period, TIMED_STEPS, on=True)
            self._look_for_effect(witness)
            self._note_coverage()
            began = clock.steps[-1].end.host_seconds

            def is_late() -> bool:
                took = clock.steps[-1].end.host_seconds - began
                return took > self._seconds if self._seconds else matcher.seconds > BUDGET_SECONDS

            self._note(replace(self._turns, wants_more=True))
            while not self._is_over(vote, rounds, vary=vary, out_of_time=is_late()):
                # Each side goes first in every other pair, which cancels a steady drift.
                first, rounds = self._turns.change_is_on, rounds + 1
                for on in (first, not first):
                    steps = lengths.randint(TIMED_STEPS, longest)
                    matcher.add((yield from self._turn(clock, period, steps, on=on)), on=on)
                self._look_for_effect(witness)
                if pair := matcher.pair():
                    self._note(replace(self._turns, pairs=(*self._turns.pairs, pair)))
            self._note(replace(self._turns, wants_more=False))
        except Exception:  # such as no memory for a copy of a weight
            self._switch(False)
            raise
        finally:
            witness.native.close()
            self._recorder.native.open()
            clock.is_recorded = True
        self._switch(False)
        self._note_coverage()
        clock.role = Role.SETTLING
