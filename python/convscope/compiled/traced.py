"""The convolutions of a graph as Dynamo or torch.export traced it, and the modules around each."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import NamedTuple

from torch import fx

from convscope.native.layers import CONVOLUTIONS

# Each of these becomes one aten.convolution.
_CONVOLUTION = re.compile(r"(conv(_transpose)?[123]d|convolution)(\.\w+)?")
# Operators whose first subgraph is traced in their place. Those of cond and the like stay apart.
_INLINED = re.compile(r"tag_activation_checkpoint|autograd_function_apply|wrap(_\w+)?")
_FORWARD_CALL = re.compile(r"(\w+|\])\.forward\b")
_FUNCTIONAL_CALL = re.compile(r"conv(_transpose)?[123]d\(|convolution\(|weight")
_WEIGHT = re.compile(r"(.*)(?:\._parameters\['weight'\]|\.weight)")


class Unnamed(Exception):
    """Says why a call has no layer's name, in words that can follow "because"."""


class Entered(NamedTuple):
    """A module that was running. Dynamo gives a source and a class, and export two names."""

    path: str
    kind: type | str | None


class TracedCall(NamedTuple):
    node: str
    modules: tuple[Entered, ...] | None  # outermost first; None if the graph does not tell
    inputs: int  # a bit for each of the graph's inputs that its weight is computed from


def _target_name(node: fx.Node) -> str:
    return str(getattr(node.target, "__name__", "")) if node.op == "call_function" else ""


def is_convolution(node: fx.Node) -> bool:
    is_torchs = str(getattr(node.target, "__module__", "")).partition(".")[0] == "torch"
    return is_torchs and bool(_CONVOLUTION.fullmatch(_target_name(node)))


def weight_of(node: fx.Node) -> object:
    return node.args[1] if len(node.args) > 1 else node.kwargs.get("weight")


def entered_at(node: fx.Node) -> tuple[Entered, ...]:
    return tuple(Entered(*entry) for entry in (node.meta.get("nn_module_stack") or {}).values())


def _keys_in(path: str) -> list[str]:
    return [word for word in re.findall(r"\w+", path) if word != "_modules"]


def _is_anothers(weight: str | None, stack: tuple[Entered, ...]) -> bool:
    """Whether it is the `weight` of a module that is not the caller."""
    if not (owner := _WEIGHT.fullmatch(weight or "")):
        return False
    keys = _keys_in(owner[1])
    return keys != _keys_in(stack[-1].path) if stack else len(keys) > len(["L", "self"])


def called_directly(node: fx.Node, weight: str | None) -> str | None:
    """The `conv` of `self.conv.forward(x)`, a call that no tracer notes as a module's.

    It has no word in it if the line does not say whose, as where the bound method was stored.
    """
    kind = stack[-1].kind if (stack := entered_at(node)) else None
    if issubclass(kind, CONVOLUTIONS) if isinstance(kind, type) else ".modules.conv." in str(kind):
        return None
    frames = (node.meta.get("stack_trace") or "").split('File "')[1:]
    own = [frame for frame in frames if "/torch/nn/" not in frame.partition("\n")[0]]
    if not own:
        return None
    if call := _FORWARD_CALL.search(line := own[-1].partition("\n")[2]):
        return call[1]
    return "?" if _is_anothers(weight, stack) and not _FUNCTIONAL_CALL.search(line) else None


def was_unwrapped(node: fx.Node) -> bool:
    """Decomposing an autocast or no_grad region gives all of its calls the region's modules."""
    return "wrap_with_" in str(node.meta.get("torch_fn"))


def owner_of(weight: str | None, name: str) -> str | None:
    """The path of a weight's module, if it ends in `name`. A tied weight may have another's."""
    owner = _WEIGHT.fullmatch(weight or "")
    words = re.findall(r"\w+", name)
    keys = _keys_in(owner[1] if owner else "")
    return owner[1] if owner and words and keys[-len(words) :] == words else None


def _modules_of(node: fx.Node, weight: str | None) -> tuple[Entered, ...] | None:
    stack, name = entered_at(node), called_directly(node, weight)
    if stack and isinstance(stack[-1].kind, str):
        # An exported module was compiled. Its paths start from it, wherever that is.
        name = name or stack[-1].path
        stack = stack[:0]
    if name is None:
        return stack
    return (*stack, Entered(owner, None)) if (owner := owner_of(weight, name)) else None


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
            weight = values.get(weight_of(node), _Value())
            yield TracedCall(node.name, _modules_of(node, weight.source), weight.inputs)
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
