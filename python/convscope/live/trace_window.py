"""torch's profiler over a few steps, giving way to whatever else needs it."""

from __future__ import annotations

import contextlib
import functools
import gc
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from torch._C._autograd import DeviceType
from torch.autograd import profiler

from convscope.live.trace_events import STEP_MARK, Event, Place

if TYPE_CHECKING:
    from torch._C._autograd import _KinetoEvent

PROFILER_IN_USE = "another profiler was in use, and a process can have only one"
GRAPHS = "the job uses CUDA graphs, whose replays cannot be seen"
NO_CUPTI = "torch's profiler saw no kernels, as happens without CUPTI or under Nsight"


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


def _plain(event: _KinetoEvent) -> Event:
    name, on_gpu = event.name(), event.device_type() == DeviceType.CUDA
    if event.is_user_annotation():
        place = Place.GPU_LABEL if on_gpu else Place.LABEL
    else:
        place = Place.GPU if on_gpu else Place.HOST
    return Event(
        name=name,
        place=place,
        start_ns=event.start_ns(),
        end_ns=event.end_ns(),
        id=event.correlation_id(),
        operator_id=event.linked_correlation_id(),
        thread=event.start_thread_id(),
        resource=event.device_index() if on_gpu else event.device_resource_id(),
    )


class TraceWindow:
    """Making one starts the profiler, for this thread and the backward passes that it runs.

    `give_way` is called, with the reason, just before the job starts a profiler or a graph capture
    of its own. It must close the window.
    """

    def __init__(self, gpu: int, give_way: Callable[[str], None]) -> None:
        self._gpu, self._give_way = gpu, give_way
        self._thread = threading.get_native_id()
        self._patches = contextlib.ExitStack()
        torch.cuda.synchronize(gpu)
        self._profile = profiler.profile(use_device="cuda", use_kineto=True)
        self._profile.__enter__()  # type: ignore[no-untyped-call]
        self._intercept(profiler, "_prepare_profiler", PROFILER_IN_USE)
        self._intercept(profiler, "_enable_profiler", PROFILER_IN_USE)
        self._intercept(torch.cuda.CUDAGraph, "capture_begin", GRAPHS)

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
        with torch._C._profiler._RecordFunctionFast(STEP_MARK):
            pass

    def close(self) -> list[Event]:
        self._patches.close()
        # The profiler waits for the current GPU, and would start a context on it if it had none.
        with torch.cuda.device(self._gpu):
            self._profile.__exit__(None, None, None)  # type: ignore[no-untyped-call]
        # Not events(), which builds a tree of Python objects and takes seconds for a large step.
        results = self._profile.kineto_results
        return list(map(_plain, results.events())) if results else []
