"""torch's profiler over a few steps, giving way to whatever else needs it."""

from __future__ import annotations

import _thread
import contextlib
import functools
import gc
import os
import re
import signal
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import msgspec
import torch
from torch._C._autograd import DeviceType
from torch.autograd import profiler

from convscope.native import extension
from convscope.traces.live import (
    GPU,
    GPU_LABEL,
    HOST,
    LABEL,
    STEP_MARK,
    ProfilerEvent,
    TracedStep,
    traced_steps,
)
from convscope.traces.replays import TracedGraph

if TYPE_CHECKING:
    from torch._C._autograd import _KinetoEvent

PROFILER_IN_USE = "another profiler was in use, and a process can have only one"
CAPTURE = "a CUDA graph was being captured"
NO_CUPTI = "torch's profiler saw no kernels, as happens without CUPTI or under Nsight"

# The profiler keeps a few kilobytes for each operator, and these bound what a trace may hold.
MOST_OPERATORS = 150_000
MOST_IN_A_STEP = 50_000
MOST_QUIET_OPERATORS = 20_000  # with no convolution among them
MOST_QUIET_SECONDS = 3.0
POLL_SECONDS = 0.02
ANSWER_SECONDS = 0.2

# Old releases of torch give a kernel's grid only in a saved trace.
_HAS_GRIDS = hasattr(torch._C._autograd._KinetoEvent, "metadata_json")
_GRID = re.compile(r'"grid": \[(\d+), (\d+), (\d+)\]')


def _stop_in_child() -> None:
    """A forked child, such as a DataLoader's worker, inherits the profiler and never stops it."""
    if TraceWindow.is_open:
        torch.autograd._enable_record_function(False)  # type: ignore[attr-defined]


os.register_at_fork(after_in_child=_stop_in_child)


def _collect_kernels(on: bool) -> None:
    """Any thread may. The host's part is per thread, and naming it only keeps a warning away."""
    activity, toggle = torch.profiler.ProfilerActivity, torch.autograd._toggle_collection_dynamic  # type: ignore[attr-defined]
    try:
        toggle(on, {activity.CPU, activity.CUDA})
    except RuntimeError:  # the newest torch refuses that on a thread that it does not follow
        toggle(on, {activity.CUDA})


def _unfinished_profiles() -> list[profiler.profile]:
    """One that is still warming up is not enabled, and yet would be ruined by starting another."""
    return [
        found
        for found in gc.get_referrers(profiler.profile)
        if type(found) is profiler.profile
        and getattr(found, "entered", False)
        and found.kineto_results is None
    ]


def why_not_traceable() -> str | None:
    if torch.autograd._profiler_enabled() or _unfinished_profiles():  # type: ignore[attr-defined]
        return PROFILER_IN_USE
    if torch.profiler.ProfilerActivity.CUDA not in torch.profiler.supported_activities():  # type: ignore[no-untyped-call]
        return NO_CUPTI
    return None


def _new_profile() -> profiler.profile:
    options: dict[str, Any] = {"expose_kineto_event_metadata": True} if _HAS_GRIDS else {}
    config = torch._C._profiler._ExperimentalConfig(**options)
    return profiler.profile(use_device="cuda", use_kineto=True, experimental_config=config)


def _plain(event: _KinetoEvent, *, with_grid: bool) -> ProfilerEvent:
    on_gpu = event.device_type() == DeviceType.CUDA
    grid = _GRID.search(event.metadata_json()) if on_gpu and with_grid and _HAS_GRIDS else None
    return ProfilerEvent(
        name=event.name(),
        where=((HOST, GPU), (LABEL, GPU_LABEL))[event.is_user_annotation()][on_gpu],
        start_ns=event.start_ns(),
        end_ns=event.end_ns(),
        id=event.correlation_id(),
        operator_id=event.linked_correlation_id(),
        thread=event.start_thread_id(),
        resource=event.device_index() if on_gpu else event.device_resource_id(),
        grid=tuple(map(int, grid.groups())) if grid else (),
    )


class TraceWindow:
    """Making one starts the profiler, for this thread and the backward passes that it runs.

    `give_way` is called, with the reason, just before the job starts a profiler or a graph capture
    of its own. It must close the window. So must `cut`, which is called on this thread once the
    trace has grown too large, or `calls` has stood still for longer than a step can explain.
    """

    is_open = False

    def __init__(
        self,
        gpu: int,
        *,
        give_way: Callable[[str], None],
        cut: Callable[[], None],
        calls: Callable[[], int],
        step_seconds: float,
    ) -> None:
        self._gpu, self._give_way = gpu, give_way
        self._lock = threading.Lock()
        self._step_began = time.monotonic(), 0
        self._closed = self.lost_kernels = False
        self._thread = threading.get_native_id()
        self._patches = contextlib.ExitStack()
        torch.cuda.synchronize(gpu)
        self._profile = _new_profile()
        self._profile.__enter__()  # type: ignore[no-untyped-call]
        self._intercept(profiler, "_prepare_profiler", PROFILER_IN_USE)
        self._intercept(profiler, "_enable_profiler", PROFILER_IN_USE)
        self._intercept(torch.cuda.CUDAGraph, "capture_begin", CAPTURE)
        TraceWindow.is_open = True
        extension.module.watch_operators(lambda _: cut())
        # Not a threading.Thread, which a script that joins all its threads would wait for.
        _thread.start_new_thread(self._watch, (calls, 2 * step_seconds))

    def _watch(self, calls: Callable[[], int], usual_seconds: float) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        since, calls_then, operators_then = time.monotonic(), calls(), 0
        while not self._closed:
            now, operators = time.monotonic(), extension.module.operators_begun()
            if calls() > calls_then and operators > operators_then:  # both, or it is another thread
                since, calls_then, operators_then = now, calls(), operators
            quiet = now - since > usual_seconds and (
                operators - operators_then > MOST_QUIET_OPERATORS
                or now - since > MOST_QUIET_SECONDS
            )
            began, operators_before = self._step_began
            endless = now - began > usual_seconds and operators - operators_before > MOST_IN_A_STEP
            if quiet or endless or operators > MOST_OPERATORS:
                break
            time.sleep(POLL_SECONDS)
        with self._lock:
            if self._closed:
                return
            extension.module.interrupt_operators()
        time.sleep(ANSWER_SECONDS)
        # The thread is in other code, and the profiler hears of every kernel in the process.
        with self._lock:
            if not self._closed:
                self.lost_kernels = True
                _collect_kernels(False)

    def _intercept(self, owner: object, name: str, reason: str) -> None:
        original = getattr(owner, name)

        @functools.wraps(original)
        def after_giving_way(*arguments: object, **keywords: object) -> object:
            self._give_way(reason)
            return original(*arguments, **keywords)

        setattr(owner, name, after_giving_way)
        self._patches.callback(setattr, owner, name, original)

    @property
    def is_on_this_thread(self) -> bool:
        """No other thread can close it."""
        return threading.get_native_id() == self._thread

    def mark_step(self) -> None:
        self._step_began = time.monotonic(), extension.module.operators_begun()
        with torch._C._profiler._RecordFunctionFast(STEP_MARK):
            pass

    def close(self) -> list[TracedStep]:
        with self._lock:
            self._closed, TraceWindow.is_open = True, False
        extension.module.stop_watching_operators()
        self._patches.close()
        if self.lost_kernels:
            # Or the job's own profiler might find it off. The host's part must not go on twice.
            _collect_kernels(False)
            _collect_kernels(True)
        graphs = msgspec.json.decode(extension.module.take_traced_graphs(), type=list[TracedGraph])
        # The profiler waits for the current GPU, and would start a context on it if it had none.
        with torch.cuda.device(self._gpu):
            self._profile.__exit__(None, None, None)  # type: ignore[no-untyped-call]
        # Not events(), which builds a tree of Python objects and takes seconds for a large step.
        results = self._profile.kineto_results
        events = [_plain(e, with_grid=bool(graphs)) for e in (results.events() if results else ())]
        return traced_steps(events, self._gpu, graphs)
