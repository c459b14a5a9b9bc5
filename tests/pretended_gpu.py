"""Lets the step timer trace on the CPU, with torch's real profiler and made-up kernel times."""

import contextlib
import time
from types import SimpleNamespace

import torch

from convscope.native import extension
from convscope.steps import clock, trace_window
from convscope.traces.live import traced_steps


def install(put, now=time.perf_counter, busy_us=(1.0,) * 99):
    """`put` sets an attribute. `busy_us` ends with the latest steps' busy times."""

    def stamp(self, gpu):
        self.gpu, self.host_seconds = None, now()

    def with_kernels(events, gpu, graphs):
        steps = traced_steps(events, gpu, graphs)
        times = [*busy_us[-len(steps) :], *[0.0] * len(steps)]
        return [step._replace(busy_us=us) for step, us in zip(steps, times, strict=False)]

    put(clock.StepClock, "gpu", property(lambda _: 0, lambda *_: None))
    put(clock.Timestamp, "__init__", stamp)
    put(trace_window, "traced_steps", with_kernels)
    put(trace_window, "why_not_traceable", lambda: None)
    put(torch.cuda, "synchronize", lambda *_: None)
    put(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(uuid="pretended"))
    put(torch.cuda, "device", lambda _: contextlib.nullcontext())


def capture(put):
    """The timer hears of one more convolution in a CUDA graph."""
    hook = extension.module.StepHook
    put(hook, "captured_calls", lambda self, before=hook.captured_calls: before(self) + 1)
