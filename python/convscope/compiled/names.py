"""The layer of a call that generated code makes: that of Inductor, or of an FX graph."""

from __future__ import annotations

import linecache
import weakref
from types import FrameType

from torch import fx, nn

from convscope.compiled import traced
from convscope.compiled.callers import (
    FX_CODE,
    callers_of,
    keys_of,
    running_modules,
    variable,
)
from convscope.compiled.direct_forward import entered_at, has_weight_of, maker_of, weight_of
from convscope.compiled.inductor import watch_inductor
from convscope.compiled.runs import NOT_IN_FORWARD, UNTOLD, CompiledGraph, GraphRun
from convscope.compiled.traced import Unnamed
from convscope.native import extension, layers
from convscope.native.layers import RunningLayer
from convscope.native.text import text_for_cpp

UNKNOWN_CODE = "it comes from a kind of generated code that convscope cannot read"
CPP_WRAPPER = "Inductor's C++ wrapper does not show which convolution is running"
NO_SUCH_LINE = (
    "it could not be matched to one convolution of the graph, as in a custom operator or a subgraph"
)

_NESTED_REGIONS = "/torch/_higher_order_ops/invoke_subgraph.py"
_INTERPRETER = fx.Interpreter.run_node.__code__

_graphs = weakref.WeakKeyDictionary[fx.Graph, CompiledGraph]()


def attach() -> None:
    layers.describe_generated = describe
    extension.attach()
    watch_inductor()


def describe(frame: FrameType | None) -> RunningLayer:
    """`frame` is the innermost."""
    # The extension keeps an answer by the first generated frame, which may be a dispatch mode's.
    is_first = True
    try:
        while frame and (kind := layers.classify(frame.f_code)) != layers.MODULE_CALL:
            if layer := _at(frame):
                return layer._replace(lasting=layer.lasting and is_first)
            is_first &= kind != layers.GENERATED
            frame = frame.f_back
    except Unnamed as why:
        return layers.unnamed(str(why))
    except (LookupError, AttributeError, TypeError, ValueError):  # a torch that differs
        pass
    return layers.unnamed(UNKNOWN_CODE)


def _at(frame: FrameType) -> RunningLayer | None:
    """None if the frame is no graph's."""
    file = frame.f_code.co_filename
    if layers.INDUCTORS_FILE.search(file):
        return _in_inductors_code(frame)
    if file.startswith(FX_CODE):
        line = linecache.getline(file, frame.f_lineno, frame.f_globals)
        return _in_fx_graph(frame, variable(frame, "self"), line.split()[0].rstrip(":"))
    if frame.f_code is _INTERPRETER:
        interpreter, node = variable(frame, "self"), variable(frame, "n")
        return _in_fx_graph(frame, interpreter.module, node.name)._replace(lasting=False)
    return None


def layer_of(modules: list[nn.Module]) -> RunningLayer:
    return layers.describe(modules)._replace(compiled=True)


def _in_inductors_code(frame: FrameType) -> RunningLayer:
    outer: FrameType | None = frame
    while outer and outer.f_code is not GraphRun.call.__code__:
        outer = outer.f_back
    if outer is None:
        raise Unnamed(UNKNOWN_CODE)
    run, graph = variable(outer, "self"), variable(outer, "graph")
    try:
        if graph.code.is_cpp:
            raise Unnamed(CPP_WRAPPER)
        # The frame could be that of another graph, which this one called.
        line = linecache.getline(frame.f_code.co_filename, frame.f_lineno)
        call = graph.code.at_line.get(frame.f_lineno)
        if call is None or line not in graph.source:
            raise Unnamed(NO_SUCH_LINE)
        return layer_of(run.modules_at(call, graph))
    except Unnamed as why:
        return layers.unnamed(str(why))._replace(lasting=True)


def _in_fx_graph(frame: FrameType, module: fx.GraphModule, name: str) -> RunningLayer:
    node = next((node for node in module.graph.nodes if node.name == name), None)
    if node is None or _in_nested_region(frame):
        raise Unnamed(NO_SUCH_LINE)
    if _runs_by_itself(frame, node):
        return _exported(frame, module, node)
    is_dynamos = "val" not in node.meta
    if (graph := _graphs.get(module.graph)) is None:
        graph = _graphs[module.graph] = CompiledGraph("" if is_dynamos else module.code)
    run = graph.run_from(frame, module if is_dynamos else None)
    if is_dynamos:
        found = [run.modules_of(call) for call in graph.traced if call.node == node.name]
    else:
        found = [run.modules_at(call, graph) for call in graph.aten.calls if call.name == node.name]
    if len(found) != 1 or (is_dynamos and not traced.is_convolution(node)):
        raise Unnamed(NOT_IN_FORWARD)
    # The next run may be for other modules, and nothing marks its start.
    return layer_of(found[0])._replace(lasting=False)


def _in_nested_region(frame: FrameType | None) -> bool:
    """Its graphs serve many blocks, and their nodes have the names of others in the outer graph."""
    while frame and not frame.f_code.co_filename.endswith(_NESTED_REGIONS):
        frame = frame.f_back
    return frame is not None


def _runs_by_itself(frame: FrameType, node: fx.Node) -> bool:
    """As a graph of torch.fx or torch.export does, unless it was then compiled."""
    if "val" not in node.meta and "example_value" not in node.meta:
        return True
    is_exported = any(isinstance(entered.kind, str) for entered in entered_at(node))
    is_backward = any(one.name.startswith("tangents_") for one in node.graph.nodes)
    return is_exported and not is_backward and callers_of(frame).rewritten is None


def _is_part_of(graph: nn.Module, caller: nn.Module) -> bool:
    if isinstance(caller, fx.GraphModule):
        return any(child is graph for child in caller.children())
    return type(caller).__module__ == "torch.export.unflatten"


def _down_from(root: nn.Module, path: str | None) -> tuple[list[nn.Module], list[str]]:
    """The modules along a path, innermost first, and the keys at its end that lead to none."""
    if path is None or ("[" in path and not keys_of(path)):
        raise Unnamed(UNTOLD)
    # Older releases of strict export leave some paths as Dynamo's sources.
    keys = [*map(str, keys_of(path)[2:])] if "[" in path else [*filter(None, path.split("."))]
    if any("(" in key or key == "__self__" for key in keys):
        raise Unnamed(UNTOLD)
    modules = [root]
    while keys and (child := modules[0]._modules.get(keys[0])) is not None:
        modules.insert(0, child)
        del keys[0]
    return modules, keys


def _exported(frame: FrameType, module: nn.Module, node: fx.Node) -> RunningLayer:
    """torch.export and torch.fx note each call's path, and keep a module for those with tensors."""
    running = running_modules(frame)
    running = running if running and running[0] is module else [module, *running]
    while running[1:] and _is_part_of(running[0], running[1]):
        del running[0]  # its paths start from the whole
    stack, weight = entered_at(node), weight_of(node)
    held = str(weight.target) if isinstance(weight, fx.Node) and weight.op == "get_attr" else None
    maker = maker_of(node, held)
    if maker is None or not traced.is_convolution(node) or traced.was_unwrapped(node):
        raise Unnamed(UNTOLD)
    entered, keys = _down_from(running[0], maker.layer or (stack[-1].path if stack else None))
    if maker.owner:
        owners, missing = _down_from(running[0], maker.owner)
        if keys or missing or not has_weight_of(entered[0], owners[0]):
            raise Unnamed(UNTOLD)
    layer = layer_of([*entered, *running[1:]])
    if keys:
        if held:  # then its module would be there, had the paths started from this graph
            raise Unnamed(UNTOLD)
        own = text_for_cpp(".".join(filter(None, [layer.name, *keys])))
        layer = layer._replace(name=own, replica=True)  # no model knows its address
    if isinstance(running[-1], fx.GraphModule) and stack and not stack[0].path:
        layer = layer._replace(model=text_for_cpp(str(stack[0].kind).rpartition(".")[2]))
    return layer
