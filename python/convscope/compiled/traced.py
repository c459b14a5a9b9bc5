"""The convolutions of a graph as Dynamo or torch.export traced it, and the modules around each."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import NamedTuple

from torch import fx

from convscope.compiled.direct_forward import (
    OPERATOR,
    Entered,
    entered_at,
    exported_layer,
    maker_of,
    weight_of,
)

# Each of these becomes one aten.convolution.
_CONVOLUTION = re.compile(OPERATOR)
# Operators whose first subgraph is traced in their place. Those of cond and the like stay apart.
_INLINED = re.compile(r"tag_activation_checkpoint|autograd_function_apply|wrap(_\w+)?")


class Unnamed(Exception):
    """Says why a call has no layer's name, in words that can follow "because"."""


class TracedCall(NamedTuple):
    node: str
    modules: tuple[Entered, ...] | None  # outermost first; None if the graph does not tell
    inputs: int  # a bit for each of the graph's inputs that its weight is computed from
    owner: str | None = None  # as in Maker


def _target_name(node: fx.Node) -> str:
    return str(getattr(node.target, "__name__", "")) if node.op == "call_function" else ""


def is_convolution(node: fx.Node) -> bool:
    is_torchs = str(getattr(node.target, "__module__", "")).partition(".")[0] == "torch"
    return is_torchs and bool(_CONVOLUTION.fullmatch(_target_name(node)))


def was_unwrapped(node: fx.Node) -> bool:
    """Decomposing an autocast or no_grad region gives all of its calls the region's modules."""
    return "wrap_with_" in str(node.meta.get("torch_fn"))


def _traced(node: fx.Node, weight: _Value) -> TracedCall:
    stack = entered_at(node)
    if stack and isinstance(stack[-1].kind, str):
        layer = exported_layer(node, weight.source)
        return TracedCall(node.name, (Entered(layer, None),) if layer else None, weight.inputs)
    if (maker := maker_of(node, weight.source)) is None:
        return TracedCall(node.name, None, weight.inputs)
    if maker.layer:
        stack = (*stack, Entered(maker.layer, None))
    return TracedCall(node.name, stack, weight.inputs, maker.owner)


class _Value(NamedTuple):
    inputs: int = 0
    source: str | None = None  # of an input itself


def _source_of(placeholder: fx.Node) -> str | None:
    name = getattr(getattr(placeholder, "_dynamo_source", None), "name", None)
    return name() if callable(name) else name


def _calls_in(graph: fx.GraphModule, values: dict[object, _Value]) -> Iterator[TracedCall]:
    for node in graph.graph.nodes:
        inputs = 0
        for argument in node.all_input_nodes:
            inputs |= values[argument].inputs
        values.setdefault(node, _Value(inputs))
        if is_convolution(node):
            yield _traced(node, values.get(weight_of(node), _Value()))
        elif _INLINED.fullmatch(_target_name(node)):
            given = [argument for argument in node.args if isinstance(argument, fx.Node)]
            bodies = [n for n in given if isinstance(_attribute(graph, n), fx.GraphModule)]
            if bodies and isinstance(body := _attribute(graph, bodies[0]), fx.GraphModule):
                takes = body.graph.find_nodes(op="placeholder")
                # Where it also takes a context, that comes first.
                handed = [values[n] for n in given if n not in bodies][::-1]
                inner = _calls_in(body, dict(zip(takes[::-1], handed, strict=False)))
                yield from (call._replace(node=f"{node.name}.{call.node}") for call in inner)


def _attribute(graph: fx.GraphModule, node: fx.Node) -> object:
    return graph._modules.get(str(node.target)) if node.op == "get_attr" else None


def traced_calls(graph: fx.GraphModule) -> list[TracedCall]:
    """In the order in which they run, which is how AOTAutograd numbers them."""
    # It puts the tensors that a graph holds before those that it is given.
    held = [
        name
        for named in (graph.named_parameters, graph.named_buffers)
        for name, _ in named(remove_duplicate=False)
    ]
    values: dict[object, _Value] = {
        node: _Value(1 << held.index(node.target))
        for node in graph.graph.find_nodes(op="get_attr")
        if node.target in held
    }
    for place, node in enumerate(graph.graph.find_nodes(op="placeholder"), len(held)):
        values[node] = _Value(1 << place, _source_of(node))
    return list(_calls_in(graph, values))
