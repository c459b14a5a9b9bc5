"""Times a running job: warm-up, then wall time, then a short trace.

Tracing leaves the host slower for good, so wall time is best taken first, from many steps. But
nothing tells when a job will end, and one that ends first has no trace. So those steps come first
only if the job can be run again, or is known to go on. Otherwise they follow the trace, and only
tell how often each size comes, and whether the few early ones were typical.

A job that captures a CUDA graph has become another job, and its timing starts over.
"""

from __future__ import annotations

import gc
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import torch
from torch.utils.data.dataloader import _MultiProcessingDataLoaderIter

from convscope.native import extension, neighbours, ranks
from convscope.results.explanation_parts import BUSY_SHARE
from convscope.steps import trace_window
from convscope.steps.clock import LONGEST_CYCLE, Role, StepClock
from convscope.steps.sizes import Sizes
from convscope.steps.times import Times, times_of, wall_only
from convscope.steps.trace_window import TraceWindow
from convscope.steps.vote import Vote
from convscope.steps.wall_time import WallTime, error_of_mean
from convscope.traces.live import TracedStep
from convscope.values.units import plural

if TYPE_CHECKING:
    from convscope.native import _C

TRACED_STEPS = 3  # the fewest that have a median worth the name
WALL_STEPS_AFTER_TRACE = 2 * LONGEST_CYCLE
# Slow steps are steady enough for one to stand for several, so a stage ends after this long.
STAGE_SECONDS = 2.0
STORES_TO_USE_UP, LOADER_SECONDS = 4, 10.0  # a loader that is a little slow runs dry slowly
# Steps that the host sets the pace of wander by tens of percent, and many are needed. Those that
# the GPU paces agree closely, and the warm-up's will do.
AGREEMENT, FEWEST_SAMPLES, MOST_SAMPLES, WALL_ERROR, WALL_SECONDS = 1.02, 12, 200, 0.01, 3.0
# Steps and seconds. DDP needs 11 steps, and make_graphed_callables 3 for each part.
LONGEST_WARMUP_FOR_CAPTURE = 48, 30.0
MOST_FRESH_STARTS = 64  # a job may capture a graph for each size

# For a job whose sizes vary.
FEWEST_REPEATS, STEPS_BEFORE_TRACE, MOST_TRACED_STEPS = 8, 16, 16
MINOR_SIZES, RARE_SIZES = 0.1, 0.03  # shares of the steps that the trace, and the answer, may lack
# After so many steps and seconds, sizes that are still new are taken to keep coming.
PATIENCE = ((400, 0.0), (48, 15.0), (0, 90.0))

# Runs up to its next `yield` each time that a step begins.
Stage = Iterator[None]


@dataclass(frozen=True, kw_only=True)
class Schedule:
    """When to time what.

    warmup: the steps before the trace. The later ones give wall time. With none, those after
        the trace give it. A job whose sizes vary gets more, until they have come round again.
    last_step: where the recording ends, if that is known.
    may_wait: the job is run again if it ends before the trace, so that can wait for wall time.
    thread: the native id of the only thread that may be traced, if not any may.
    experiment: runs between the warm-up and the trace.
    then: is called once timing is over, unless the recording ended first.
    """

    warmup: int
    last_step: int | None = None
    may_wait: bool = False
    thread: int | None = None
    experiment: Callable[[StepClock, Vote], Stage] | None = None
    then: Callable[[], None] | None = None


def _batches_in_store() -> int:
    """How many a DataLoader's workers may have made ahead."""
    kind = _MultiProcessingDataLoaderIter
    loaders = [vars(found) for found in gc.get_referrers(kind) if type(found) is kind]
    ahead = (
        loader.get("_prefetch_factor", 0) * loader.get("_num_workers", 0) for loader in loaders
    )
    return max(ahead, default=0)


class StepTimer:
    """`times` may be read on any thread. Once made, this imports nothing and never raises."""

    def __init__(self, recorder: _C.Recorder, schedule: Schedule) -> None:
        self._recorder, self._schedule = recorder, schedule
        self._step_hook = extension.module.StepHook(self._step_begins)
        self._clock = StepClock(recorder.row_count)
        self._vote = Vote()
        self._plan = self._stages()
        self._lock = threading.RLock()
        self._threads: list[int] = []  # on which the last two steps began
        self._window: TraceWindow | None = None
        self._stranded: TraceWindow | None = None  # left for its own thread to close
        self._warmed_at = self._waited_from = self._first_traced = self._in_store = 0
        self._traced: dict[int, TracedStep] = {}
        self._cut: list[TracedStep] = []
        self._obstacle: str | None = None
        self._over = self._unread_trace = self._is_at_work = False
        self._times = Times.none("the job has not yet run enough steps")
        self._earlier_times: Times | None = None  # from before a capture
        self._captured_calls = self._fresh_starts = 0
        self._gave_way_to_capture = False

    @property
    def times(self) -> Times:
        return Times.none(self._obstacle) if self._obstacle else self._times

    @property
    def has_times_to_come(self) -> bool:
        return self._unread_trace

    def open(self) -> None:
        self._step_hook.open()

    def close(self) -> None:
        with self._lock:
            if not self._over and extension.module.capture_is_running():
                self._obstacle = trace_window.CAPTURE  # which a CUDA call would break
            if not self._over and not self._obstacle and not self._met_capture():
                self._guarded(self._clock.end_step)
            self._finish()

    def _guarded(self, work: Callable[[], object]) -> None:
        was_at_work, self._is_at_work = self._is_at_work, True
        try:
            with torch._C.DisableTorchFunction():
                work()
        except Exception as error:
            first_line = str(error).partition("\n")[0]
            self._obstacle = self._obstacle or f"timing failed ({first_line})"
        finally:
            self._is_at_work = was_at_work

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
        clock.end_step(layers=start.layers, sizes=start.sizes)
        clock.gpu = start.gpu if start.gpu >= 0 else None
        self._threads = [*self._threads[-1:], threading.get_native_id()]
        if self._met_capture():
            self._start_over()
        used_up = len(clock.steps) == self._schedule.last_step or self._recorder.finished()
        if used_up or self._obstacle or next(self._plan, "done"):
            self._finish()
            return
        if self._window:
            self._window.mark_step()
        clock.begin_step()

    def _met_capture(self) -> bool:
        return self._gave_way_to_capture or self._step_hook.captured_calls() > self._captured_calls

    def _start_over(self) -> None:
        clock, last_step = self._clock, self._schedule.last_step
        self._schedule = replace(
            self._schedule, last_step=last_step and last_step - len(clock.steps)
        )
        del clock.steps[-1:]  # it held the capture
        self._close_window()
        if self._traced or self._cut:
            self._conclude()
            notes = (*self._times.notes, "The times are from before the last CUDA graph's capture.")
            self._times = self._earlier_times = replace(self._times, notes=notes)
        self._traced, self._cut, self._plan = {}, [], self._stages()
        self._warmed_at = self._waited_from = 0
        self._captured_calls, self._gave_way_to_capture = self._step_hook.captured_calls(), False
        clock.steps, clock.role, clock.has_graphs = [], Role.EARLY, self._captured_calls > 0
        self._fresh_starts += 1
        if self._fresh_starts > MOST_FRESH_STARTS:
            self._obstacle = "the job captures a new CUDA graph every few steps"

    def _is_within_earlier_trace(self) -> bool:
        """The end of a scope that one saw begin would write to that trace's memory."""
        return bool((self._cut or self._earlier_times) and extension.module.operators_open())

    def _stages(self) -> Stage:
        schedule, clock = self._schedule, self._clock
        if self._is_within_earlier_trace():  # compiled code captures and replays in one call
            yield
        warmup = min(schedule.warmup, (schedule.last_step or schedule.warmup + 1) - 1)
        if warmup:
            yield from self._run_for(warmup, is_warmup=True)
            self._warmed_at = len(clock.steps)
            self._in_store = _batches_in_store()
            if self._is_worth_waiting():
                self._waited_from = self._warmed_at
                yield from self._run_on(Role.EARLY)
            else:
                yield from self._run_until(self._is_ready_for_trace)
        if schedule.experiment:
            yield from schedule.experiment(clock, self._vote)
        if clock.gpu is None and not warmup:  # a job may begin with a convolution on the CPU
            yield from self._run_for(TRACED_STEPS, spare=1)
        if clock.gpu is not None:
            yield from self._trace()
            if not self._all_agree(bool(self._traced) or not self._cut):
                yield from self._trace()  # now that the length of a step is known
            if self._obstacle:
                return
        if not self._waited_from and (warmup or not schedule.then):
            self._in_store = _batches_in_store()
            lacks_time = not warmup and clock.gpu is not None
            least = WALL_STEPS_AFTER_TRACE * (lacks_time or WallTime(self._sizes()).drift != 1)
            if not self._all_agree(not (least or self._in_store or self._sizes().vary)):
                self._conclude()  # since the job may end at any time
                yield from self._run_on(Role.LATE, least=least)
        if self._may_be_about_to_capture():
            self._conclude()
            clock.role = Role.LATE
            while self._may_be_about_to_capture():
                yield

    def _may_be_about_to_capture(self) -> bool:
        """PyTorch asks that a capture's warm-up run on a side stream."""
        clock, (steps, seconds) = self._clock, LONGEST_WARMUP_FOR_CAPTURE
        if clock.has_graphs or not 0 < len(clock.steps) < steps:
            return False
        is_late = ranks.launched_rank() is None and clock.host_seconds(1) > seconds
        return clock.steps[-1].start.is_on_side_stream and not is_late

    def _is_worth_waiting(self) -> bool:
        """Waits for the GPU, as the trace would. An experiment has many steps of its own."""
        schedule, sizes = self._schedule, self._sizes()
        if self._clock.gpu is None or schedule.experiment or ranks.launched_rank() is not None:
            return False
        is_known_to_go_on = self._steps_to_spare(sizes) >= FEWEST_SAMPLES
        if sizes.vary or self._in_store:  # it would be left to run for that long anyway
            return schedule.may_wait or is_known_to_go_on
        if not is_known_to_go_on:  # or it might get as far as saving a checkpoint
            return False
        times = [step.wall_us for step in sizes.steps[-TRACED_STEPS * sizes.period :: sizes.period]]
        return max(times) > AGREEMENT * min(times) and self._clock.host_seconds(1) < WALL_SECONDS

    def _steps_to_spare(self, sizes: Sizes) -> int:
        """Before the recording is known to end, apart from those to trace."""
        traced = MOST_TRACED_STEPS if sizes.vary else TRACED_STEPS * sizes.period
        return (self._schedule.last_step or 0) - len(self._clock.steps) - traced

    def _all_agree(self, mine: bool) -> bool:
        return self._vote.all_agree(mine) if self._schedule.then else mine

    def _sizes(self) -> Sizes:
        return Sizes(self._clock.steps, self._clock.period())

    def _run_for(self, steps: int, *, spare: int = 0, is_warmup: bool = False) -> Stage:
        """That many steps, and on to a cycle's end. `spare` come on top of a cycle of several.

        Slow steps shorten any stage but the warm-up, whose length is the user's.
        """
        clock, first, last_step = self._clock, len(self._clock.steps), self._schedule.last_step
        # Ranks must agree on when a job ends, and their clocks do not.
        may_hurry = ranks.launched_rank() is None
        seconds = 0.0
        while True:
            yield
            done, period = len(clock.steps) - first, clock.period()
            seconds += clock.host_seconds(max(len(clock.steps) - 1, 1))
            slow, cycle = may_hurry and seconds > STAGE_SECONDS, period or 1
            due = steps * cycle if is_warmup and not last_step else steps
            enough = done >= due or (slow and not is_warmup)
            if period is None and len(clock.steps) > 2:
                enough &= slow or done >= LONGEST_CYCLE
            else:
                enough &= not done % cycle and (cycle == 1 or done >= cycle + (spare or is_warmup))
            if enough or (not self._window and len(clock.steps) + 1 == last_step):
                return

    def _run_until(self, is_enough: Callable[[Sizes], bool]) -> Stage:
        while not self._all_agree(is_enough(sizes := self._sizes())):
            for _ in range(sizes.period):
                yield

    def _has_waited_enough(self, sizes: Sizes) -> bool:
        """For new sizes to stop coming."""
        steps = (len(sizes.steps) - self._warmed_at) / sizes.period
        seconds = self._clock.host_seconds(max(self._warmed_at, 1))
        return any(steps >= enough and seconds >= long for enough, long in PATIENCE)

    def _is_ready_for_trace(self, sizes: Sizes) -> bool:
        """Its usual sizes have come round again, or it would be a long wait and the job may end."""
        steps, last_step = len(sizes.steps) // sizes.period, self._schedule.last_step
        if not sizes.vary or (last_step and len(sizes.steps) + TRACED_STEPS >= last_step):
            return True
        if sizes.repeats >= FEWEST_REPEATS and sizes.unmet_share <= MINOR_SIZES:
            return True
        is_late = steps >= (2 if sizes.repeats else 1) * STEPS_BEFORE_TRACE
        return (is_late and not self._schedule.experiment) or self._has_waited_enough(sizes)

    def _run_on(self, role: Role, *, least: int = 0) -> Stage:
        """For as long as more steps could change the answer."""
        clock, first = self._clock, len(self._clock.steps)
        least = max(least, STORES_TO_USE_UP * self._in_store)
        longest = LOADER_SECONDS if self._in_store else STAGE_SECONDS

        def is_enough(sizes: Sizes) -> bool:
            done = len(sizes.steps) - first
            clock.role = role if done or (role == Role.EARLY and sizes.vary) else Role.SETTLING
            if role == Role.EARLY and self._schedule.last_step and self._steps_to_spare(sizes) <= 0:
                return True
            if done < least and (clock.host_seconds(first) < longest or done <= sizes.period):
                return False
            if self._has_waited_enough(sizes):
                return True
            if sizes.vary and (sizes.unmet_share > RARE_SIZES or sizes.arrival_share):
                return False
            if role == Role.LATE and not sizes.vary:
                return True
            times = [step.host_seconds for step in sizes.steps[first:] if not step.is_new]
            is_long = len(times) >= MOST_SAMPLES or sum(times) > WALL_SECONDS
            return is_long or (len(times) >= FEWEST_SAMPLES and error_of_mean(times) <= WALL_ERROR)

        yield from self._run_until(is_enough)

    def _why_not_traceable(self) -> str | None:
        here = threading.get_native_id()
        if {self._schedule.thread or here, *self._threads} != {here}:
            return "the profiler follows one thread, and the steps ran on others"
        return trace_window.why_not_traceable()

    def _trace(self) -> Stage:
        clock, gpu = self._clock, self._clock.gpu
        self._obstacle = self._why_not_traceable()
        if self._obstacle or gpu is None:
            return
        first = self._first_traced = len(clock.steps)
        clock.role, recent = Role.TRACED, clock.steps[max(first - LONGEST_CYCLE, 1) :]
        if not self._is_within_earlier_trace():
            self._window = TraceWindow(
                gpu,
                give_way=self._give_way,
                cut=self._cut_trace,
                calls=self._step_hook.calls,
                step_seconds=max((step.host_seconds for step in recent), default=0.0),
            )
            self._recorder.mark_calls(True)
            self._unread_trace = True

        def has_each_size(sizes: Sizes) -> bool:
            places = range(first, len(sizes.steps))
            warm = {sizes.key(place) for place in places if not sizes.steps[place].is_new}
            is_long = len(places) >= MOST_TRACED_STEPS or clock.host_seconds(first) > STAGE_SECONDS
            is_covered = not sizes.vary or sizes.share_of(warm) >= 1 - MINOR_SIZES
            return is_covered or is_long or not self._window

        yield from self._run_for(TRACED_STEPS)
        yield from self._run_until(has_each_size)
        self._close_window()

    def _give_way(self, reason: str) -> None:
        with self._lock:
            if reason == trace_window.CAPTURE:
                self._gave_way_to_capture = True
            else:
                self._obstacle = reason
            if self._window and self._window.is_on_this_thread:
                self._guarded(self._close_window)

    def _cut_trace(self) -> None:
        with self._lock:
            if self._window and not self._is_at_work:  # it may interrupt any Python, ours too
                self._guarded(self._close_window)
                self._guarded(self._conclude)
            elif stranded := self._stranded:
                self._stranded = None
                self._guarded(stranded.close)

    def _close_window(self) -> None:
        window, self._window = self._window, None
        if window is None:
            return
        self._recorder.mark_calls(False)
        if not window.is_on_this_thread:
            self._obstacle = "the recording ended on another thread than the steps ran on"
            self._stranded = window
            extension.module.interrupt_operators()
            return
        steps = window.close()
        ended = len(self._clock.steps) - self._first_traced
        whole = min(ended, len(steps) - window.lost_kernels)
        self._traced |= dict(enumerate(steps[:whole], self._first_traced))
        self._cut += steps[whole:]
        if not any(step.busy_us or any(call.launches for call in step.calls) for step in steps):
            self._obstacle = self._obstacle or trace_window.NO_CUPTI

    def _why_untraced(self, wall: WallTime) -> str:
        if not self._threads:
            return "no convolution ran"
        if self._clock.gpu is None:
            return f"no convolution ran on a GPU{wall_only(wall)}"
        steps = plural(len(self._clock.steps), "step")
        steps += " since it captured a CUDA graph" * bool(self._fresh_starts)
        when = "before the trace began"
        if self._waited_from:
            when = "while the trace waited for its wall time"
        return f"the job ended after {steps}, {when}{wall_only(wall)}. --warmup 0 traces at once"

    def _conclude(self) -> None:
        if not self._obstacle:
            sizes, gpu = self._sizes(), self._clock.gpu
            wall = WallTime(sizes, waited_from=self._waited_from, prefetches=bool(self._in_store))
            if gpu is None or not (self._traced or self._cut):
                untimed = Times.none(self._why_untraced(wall))
                untimed = replace(
                    untimed, ended_waiting=bool(self._waited_from) and gpu is not None
                )
                self._times = self._earlier_times or untimed
            else:
                self._times = times_of(sizes, wall, self._traced, self._cut)
        self._unread_trace &= self._over  # `_finish` has more to add

    def _look_for_neighbours(self) -> None:
        """Another process's kernels are in no trace of ours, and their time would pass for idle.

        The job must stand still for up to two seconds. So unless it is run only to be timed, that
        is spent only on a step that seems to wait for the host.
        """
        step, gpu = self.times.step, self._clock.gpu
        if not step or gpu is None or threading.get_native_id() not in self._threads:
            return
        if not self._schedule.then and step.busy_us >= BUSY_SHARE * step.wall_us:
            return
        watch = neighbours.watch_on(str(torch.cuda.get_device_properties(gpu).uuid))
        if watch.is_on() and not extension.module.capture_is_running():
            torch.cuda.synchronize(gpu)
            if watch.is_busy(afresh=True):
                step, notes = replace(step, gpu_was_shared=True), self._times.notes
                self._times = replace(self._times, step=step, notes=(neighbours.BUSY_NOTE, *notes))

    def _finish(self) -> None:
        if self._over:
            return
        self._over = True
        self._step_hook.close()
        self._plan = iter(())  # which ends a stage that is under way
        self._guarded(self._close_window)
        self._guarded(self._conclude)
        self._guarded(self._look_for_neighbours)
        self._traced, self._cut, self._unread_trace = {}, [], False
