"""Times a running job: warm-up, then wall time, then a short trace.

Tracing leaves later steps slower, so it comes last wherever the job is known to go on.
"""

from __future__ import annotations

import statistics
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch

from convscope.live import ranks, trace_window
from convscope.live.step_clock import LONGEST_CYCLE, StepClock
from convscope.live.times import Evidence, Times
from convscope.live.trace_events import TracedLap, traced_laps
from convscope.live.trace_window import TraceWindow
from convscope.native import extension
from convscope.values.units import plural, show_duration

if TYPE_CHECKING:
    from convscope.native import _C

TRACED_LAPS = 3  # the fewest that have a median worth the name
WALL_LAPS_AFTER_TRACE = 2 * LONGEST_CYCLE
# Slow steps are steady enough for one to stand for several, so a stage ends after this long.
STAGE_SECONDS = 2.0

# Runs up to its next `yield` each time that a step begins.
Stage = Iterator[None]


@dataclass(frozen=True, kw_only=True)
class Schedule:
    """When to time what.

    warmup: the steps before the trace. All but the first give wall time. With none, those after
        the trace give it.
    last_step: where the recording ends, if that is known.
    thread: the native id of the only thread that may be traced, if not any may.
    experiment: runs between the warm-up and the trace.
    then: is called once timing is over, unless the recording ended first.
    """

    warmup: int
    last_step: int | None = None
    thread: int | None = None
    experiment: Callable[[StepClock], Stage] | None = None
    then: Callable[[], None] | None = None


class StepTimer:
    """`times` may be read on any thread. Once made, this imports nothing and never raises."""

    def __init__(self, recorder: _C.Recorder, schedule: Schedule) -> None:
        self._recorder, self._schedule = recorder, schedule
        self._pacer = extension.module.Pacer(self._step_begins)
        self._clock = StepClock()
        self._plan = self._stages()
        self._lock = threading.RLock()
        self._threads: list[int] = []  # on which each lap began
        self._window: TraceWindow | None = None
        self._first_traced = 0
        self._traced: dict[int, TracedLap] = {}
        self._untraced: list[int] = []
        self._obstacle: str | None = None
        self._over = self._unread_trace = False
        self._times = Times.none("the job has not yet run enough steps")

    @property
    def times(self) -> Times:
        return Times.none(trace_window.GRAPHS) if self.saw_capture() else self._times

    @property
    def has_times_to_come(self) -> bool:
        return self._unread_trace

    def saw_capture(self) -> bool:
        return self._pacer.saw_capture() or self._obstacle == trace_window.GRAPHS

    def open(self) -> None:
        self._pacer.open()

    def close(self) -> None:
        with self._lock:
            if self.saw_capture():  # which may be going on, and which a CUDA call would break
                self._obstacle = trace_window.GRAPHS
            if not self._over and not self._obstacle:
                self._guarded(self._clock.end_lap)
            self._finish()

    def _guarded(self, work: Callable[[], None]) -> None:
        try:
            with torch._C.DisableTorchFunction():
                work()
        except Exception as error:
            first_line = str(error).partition("\n")[0]
            self._obstacle = self._obstacle or f"timing failed ({first_line})"

    def _step_begins(self, start: _C.StepStart) -> None:
        with self._lock:
            if self._window and not self._window.is_on_this_thread:
                return
            if not self._over:
                self._guarded(lambda: self._advance(start))
            if self._obstacle:
                self._finish()
            if self._over and self._schedule.then:
                self._schedule.then()

    def _advance(self, start: _C.StepStart) -> None:
        clock = self._clock
        clock.end_lap(layers=start.layers, sizes=start.sizes)
        clock.gpu = start.gpu if start.gpu >= 0 else None
        self._threads.append(threading.get_native_id())
        used_up = len(clock.laps) == self._schedule.last_step or self._recorder.finished()
        if used_up or self._obstacle or self.saw_capture() or not self._follow_plan():
            self._finish()
            return
        if self._window:
            self._window.mark_step()
        clock.begin_lap()

    def _follow_plan(self) -> bool:
        """Takes the plan one step on. False once it is done."""
        return next(self._plan, False) is None

    def _stages(self) -> Stage:
        schedule = self._schedule
        warmup = min(schedule.warmup, (schedule.last_step or schedule.warmup + 1) - 1)
        if warmup:
            yield from self._run_untraced(warmup)
        if schedule.experiment:
            yield from schedule.experiment(self._clock)
        if self._clock.gpu is None and not warmup:  # a job may begin with a convolution on the CPU
            yield from self._run_untraced(TRACED_LAPS)
        yield from self._trace()
        if self._traced and not warmup and not schedule.then:
            self._conclude()
            yield from self._run_untraced(WALL_LAPS_AFTER_TRACE)

    def _run_for(self, laps: int, *, spare: int = 0) -> Stage:
        """That many laps, or fewer slow ones, and on to a step's end. `spare` come on top."""
        clock, first = self._clock, len(self._clock.laps)
        # Ranks must agree on when a job ends, and their clocks do not.
        may_hurry = ranks.launched_rank() is None
        while True:
            yield
            done, period = len(clock.laps) - first, clock.period()
            slow = may_hurry and clock.host_seconds(max(first, 1)) > STAGE_SECONDS
            if period is None and len(clock.laps) > 2:
                enough = slow or done >= max(laps, LONGEST_CYCLE)
            else:
                cycle = period or 1
                enough = (slow or done >= laps) and not done % cycle
                enough &= cycle == 1 or done >= cycle + spare
            if enough or (not self._window and len(clock.laps) + 1 == self._schedule.last_step):
                return

    def _run_untraced(self, laps: int) -> Stage:
        """The first is cold, or follows a pause of ours."""
        for _ in self._run_for(laps, spare=1):
            yield
            self._untraced.append(len(self._clock.laps))
        self._untraced.pop()

    def _why_not_traceable(self) -> str | None:
        here = threading.get_native_id()
        if {self._schedule.thread or here, *self._threads[-2:]} != {here}:
            return "the profiler follows one thread, and the steps ran on others"
        return trace_window.why_not_traceable()

    def _trace(self) -> Stage:
        gpu = self._clock.gpu
        self._obstacle = None if gpu is None else self._why_not_traceable()
        if self._obstacle or gpu is None:
            return
        self._first_traced = len(self._clock.laps)
        self._window = TraceWindow(gpu, self._give_way)
        self._recorder.mark_calls(True)
        self._unread_trace = True
        yield from self._run_for(TRACED_LAPS)
        self._close_window()

    def _give_way(self, reason: str) -> None:
        with self._lock:
            self._obstacle = reason
            if self._window and self._window.is_on_this_thread:
                self._guarded(self._close_window)

    def _close_window(self) -> None:
        window, self._window = self._window, None
        if window is None:
            return
        self._recorder.mark_calls(False)
        if not window.is_on_this_thread:
            self._obstacle = "the recording ended on another thread than the steps ran on"
            return
        laps = traced_laps(window.close())
        self._traced = dict(
            zip(range(self._first_traced, len(self._clock.laps)), laps, strict=False)
        )
        if not any(lap.launches for lap in laps):
            self._obstacle = self._obstacle or trace_window.NO_CUPTI

    def _whole_untraced(self) -> list[int]:
        laps = self._clock.laps
        return [place for place in self._untraced if place < len(laps) and laps[place].is_whole]

    def _why_untraced(self) -> str:
        if not self._threads:
            return "no convolution was seen, as also happens when CUDA graphs are replayed"
        if self._clock.gpu is None:
            walls = [self._clock.laps[place].wall_us for place in self._whole_untraced()]
            took = f"; a step took {show_duration(statistics.median(walls))}" if walls else ""
            return f"no convolution ran on a GPU{took}"
        steps = plural(len(self._clock.laps), "step")
        return f"the job ended after {steps}, before the trace began. --warmup 0 traces at once"

    def _conclude(self) -> None:
        clock = self._clock
        if self._obstacle or not self._traced or clock.gpu is None:
            self._times = Times.none(self._obstacle or self._why_untraced())
            return
        self._times = Evidence(
            laps=clock.laps,
            traced=self._traced,
            untraced=self._whole_untraced(),
            period=clock.period(),
            gpu=clock.gpu,
        ).times()

    def _finish(self) -> None:
        if self._over:
            return
        self._over = True
        self._pacer.close()
        self._guarded(self._close_window)
        self._guarded(self._conclude)
        if self._obstacle:
            self._times = Times.none(self._obstacle)
        self._traced, self._unread_trace = {}, False
