"""Stands between AOTAutograd and each of Inductor's graphs, to see for which modules it runs.

Nothing that is compiled, guarded or cached changes, and graphs that were compiled earlier are seen.
"""

from __future__ import annotations

import contextlib
import functools
import sys
import weakref
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

import torch

from convscope.compiled.replaced import recordings_of
from convscope.compiled.runs import CompiledGraph

OUTPUT_CODE = "torch._inductor.output_code"

_graphs: dict[int, CompiledGraph] = {}  # by id, since Inductor's have no hash and get pickled


def _graph_of(compiled: object) -> CompiledGraph:
    texts = (getattr(compiled, n, "") for n in ("inductor_post_grad_graph_str", "source_code"))
    graph = _graphs[id(compiled)] = CompiledGraph(*(text or "" for text in texts))
    weakref.finalize(compiled, _graphs.pop, id(compiled), None).atexit = False
    return graph


def _wrap_graph_calls(module: ModuleType) -> None:
    sys.meta_path = [finder for finder in sys.meta_path if not isinstance(finder, _AfterImport)]
    if (kind := getattr(module, "CompiledFxGraph", None)) is None:
        return
    stock = kind.__call__

    def call(self: object, *arguments: object) -> object:
        run, marks = None, []
        try:
            graph = _graphs.get(id(self)) or _graph_of(self)
            if graph.convolves:
                run = graph.run_from(sys._getframe())
                marks = [(one, one.mark_of(run, graph)) for one in recordings_of(graph)]
        except Exception:
            _graphs[id(self)] = CompiledGraph()
        if not marks:
            return run.call(graph, stock, self, *arguments) if run else stock(self, *arguments)
        assert run
        with contextlib.ExitStack() as marked:
            # A mark raises at its end if the profiler starts within it, as ours does.
            for _, name in marks if torch.autograd._profiler_enabled() else ():  # type: ignore[attr-defined]
                marked.enter_context(torch._C._profiler._RecordFunctionFast(name))
            results = run.call(graph, stock, self, *arguments)
        for recording, _ in marks:
            recording.count(run, graph)
        return results

    # Or Dynamo might compile our Python, in a backward that a compiled function runs.
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(call.__code__, frames._FrameExecStrategy(skip, skip))
    kind.__call__ = functools.wraps(stock)(call)


class _AfterImport:
    """Importing Inductor takes seconds, which a job that never compiles should not pay."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != OUTPUT_CODE or (spec := PathFinder.find_spec(name, path, target)) is None:
            return None
        loader: Any = spec.loader
        execute = loader.exec_module

        def execute_and_watch(module: ModuleType) -> None:
            execute(module)
            _wrap_graph_calls(module)

        loader.exec_module = execute_and_watch
        return spec


@functools.cache
def watch_inductor() -> None:
    """For good, like the hook."""
    if OUTPUT_CODE in sys.modules:
        __import__(OUTPUT_CODE)  # waits, if another thread is in the middle of that
        _wrap_graph_calls(sys.modules[OUTPUT_CODE])
    else:
        sys.meta_path = [_AfterImport(), *sys.meta_path]
