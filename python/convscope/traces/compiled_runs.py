"""The matrix products and template kernels within each marked run of one of Inductor's graphs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from convscope.traces.timeline import Timeline

RUN_MARK = "convscope::compiled "  # and a number
TEMPLATE = "triton_tem_"
# The functions of Inductor's code, and what the profiler calls them.
PRODUCTS = {
    "extern_kernels.mm": "aten::mm",
    "extern_kernels.addmm": "aten::addmm",
    "extern_kernels.bias_addmm": "aten::addmm",
    "extern_kernels.conv1x1_via_mm": "aten::matmul",
}


class TracedRun(NamedTuple):
    mark: str
    times_us: dict[str, list[float]]  # by the kernel's or the operator's name, in order


def traced_runs(timeline: Timeline) -> Iterator[TracedRun]:
    names, spans, kernels = timeline.names, timeline.spans, timeline.kernels

    def time_us(kernel: int) -> float:
        return float(kernels.end[kernel] - kernels.start[kernel])

    for run in timeline.named(name.startswith(RUN_MARK) for name in names).tolist():
        times = defaultdict(list)
        # A CUDA graph launches all its kernels at one moment, and has no operators.
        for kernel in sorted(timeline.kernels_of(run), key=lambda kernel: kernels.start[kernel]):
            if (name := names[kernels.name[kernel]]).startswith(TEMPLATE):
                times[name].append(time_us(kernel))
        busy_until = spans.start[run]  # what an operator calls is its own
        for span in timeline.during(run, spans.thread, spans.start):
            if not names[spans.name[span]].startswith(RUN_MARK) and spans.start[span] >= busy_until:
                busy_until = spans.end[span]
                if (name := names[spans.name[span]]) in PRODUCTS.values():
                    times[name].append(sum(map(time_us, timeline.kernels_of(span))))
        yield TracedRun(names[spans.name[run]], dict(times))
