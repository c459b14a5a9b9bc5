"""What the Python stack tells of a running graph, and the modules that Dynamo's sources lead to."""

from __future__ import annotations

import re
from collections.abc import Iterable
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import fx, nn

from convscope.native import extension
from convscope.native.layers import MODULE_CALLS

FX_CODE = "<eval_with_key>"
_DYNAMOS_WRAPPERS = "/torch/_dynamo/eval_frame.py"
_AUTOGRAD_ENGINE = "/torch/autograd/graph.py"
# By name, since Dynamo may have rewritten the code.
_MODULE_FUNCTIONS = {code.co_name for code in MODULE_CALLS}
_MODULE_FILES = {code.co_filename for code in MODULE_CALLS}
# After Module.compile(), this may be a module's only frame.
_DUNDER_CALL = nn.Module._wrapped_call_impl.__code__

_START = re.compile(r"(?:[\w.]+\()*([LG])\['(\w+)'\]")
_STEP = re.compile(r"\.([^.\[\](),']+)|\['([^'\\]*)'\]|, '([^'\\]*)'\)|\[(-?\d+)\]")


def variable(frame: FrameType, name: str) -> Any:
    return extension.module.variable_of(frame, name)


def running_modules(frame: FrameType | None) -> list[nn.Module]:
    """From this frame outwards."""
    modules, called = [], ""
    while frame:
        code = frame.f_code
        if (code.co_name in _MODULE_FUNCTIONS and code.co_filename in _MODULE_FILES) or (
            code is _DUNDER_CALL and called.endswith(_DYNAMOS_WRAPPERS)
        ):
            modules.append(variable(frame, "self"))
        frame, called = frame.f_back, code.co_filename
    return [module for module in modules if module is not None]


class Callers(NamedTuple):
    rewritten: FrameType | None = None  # the user's function, in which Dynamo put the graph's call
    traced: fx.GraphModule | None = None  # what AOTAutograd made the graph from
    node: Any = None  # the autograd node that the graph's backward will run under


def callers_of(inner: FrameType) -> Callers:
    """`inner` runs the graph."""
    traced = node = None
    is_own = True  # no other graph, and no wrapper of Dynamo's, lies in between
    while (frame := inner.f_back) and not frame.f_code.co_filename.endswith(_AUTOGRAD_ENGINE):
        code = frame.f_code
        if inner.f_code.co_filename.endswith(_DYNAMOS_WRAPPERS) and any(
            name.startswith("__compiled_fn") for name in code.co_names
        ):
            return Callers(frame, traced, node)
        if is_own and code.co_filename.endswith(_DYNAMOS_WRAPPERS):
            # AOTAutograd's function has some of the traced graph's methods, "for convenience".
            method = getattr(variable(frame, "fn"), "zero_grad", None)
            traced, is_own = getattr(method, "__self__", None), False
            traced = traced if isinstance(traced, fx.GraphModule) else None
        elif code.co_filename.startswith(FX_CODE) or code.co_filename.endswith("/output_code.py"):
            is_own = False
        elif is_own and node is None and code.co_argcount and code.co_varnames[0] == "ctx":
            node = variable(frame, "ctx")
            node = node if isinstance(node, torch.autograd.function.BackwardCFunction) else None
        inner = frame
    return Callers()


def _follow(start: Any, key: str | int) -> Any:
    try:
        if isinstance(key, int):
            return (list(start._modules.values()) if isinstance(start, nn.Module) else start)[key]
        return start[key] if isinstance(start, dict) and key in start else getattr(start, key)
    except Exception:
        return None


class Sources:
    """Follows sources such as `L['self'].layer1.0` from a frame, sharing the steps that they share.

    That is done at each run, since Dynamo's guards let any module of the same class stand in.
    """

    def __init__(self, sources: Iterable[str]) -> None:
        parsed = {source: keys for source in sources if (keys := keys_of(source))}
        starts = {keys[:2] for keys in parsed.values()}
        self._locals = [str(name) for scope, name in starts if scope == "L"]
        self._globals = [str(name) for scope, name in starts if scope == "G"]
        places: dict[tuple[str | int, ...], int] = {}
        for start in [*(("L", n) for n in self._locals), *(("G", n) for n in self._globals)]:
            places[start] = len(places)
        self._steps: list[tuple[int, str | int]] = []
        for keys in parsed.values():
            for end in range(3, len(keys) + 1):
                if keys[:end] not in places:
                    self._steps.append((places[keys[: end - 1]], keys[end - 1]))
                    places[keys[:end]] = len(places)
        self.names = list(parsed)
        self._ends = [places[keys] for keys in parsed.values()]

    def follow(self, frame: FrameType) -> list[Any]:
        """What each of `names` leads to, or None."""
        found = [variable(frame, name) for name in self._locals]
        found += map(frame.f_globals.get, self._globals)
        for start, key in self._steps:
            try:
                found.append(found[start].__dict__["_modules"][key])
            except (AttributeError, LookupError):
                found.append(_follow(found[start], key))
        return [found[place] for place in self._ends]


def keys_of(source: str) -> tuple[str | int, ...]:
    """Empty for a kind of source that is not known here."""
    if not (start := _START.match(source)):
        return ()
    keys: list[str | int] = [start[1], start[2]]
    place = start.end()
    while step := _STEP.match(source, place):
        key, place = step[step.lastindex or 0], step.end()
        if key not in ("_modules", "__dict__"):
            keys.append(int(key) if step[4] else key)
    return tuple(keys) if place == len(source) else ()
