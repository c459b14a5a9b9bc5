"""Which module made a traced convolution, given that tracers note a module only when it is called.

Eager code names a call after a built-in layer whose `forward` is running, however it got there:
`conv.forward(x)`, or a bound method that was stored. A graph shows such a call as its caller's, so
the caller gets it only on evidence. That is the call's arguments, its line and its weight.
"""

from __future__ import annotations

import re
import sys
from typing import NamedTuple

import torch
from torch import fx, nn

from convscope.native.layers import CONVOLUTIONS, named_modules

OPERATOR = r"(?:conv(?:_transpose)?[123]d|convolution)(?:\.(?:default|padding|input|out))?"

# A layer's forward passes at least these, from the input to the groups, and none by keyword.
_LAYERS_ARGUMENTS = 7
_LAYERS_FILE = "/torch/nn/modules/conv.py"
_CALLEE = re.compile(r"([\w.]+|[)\]])\(")
_OPERATOR_CALL = re.compile(rf"(?<![\w.])(?!self\.\w+\()(\w+\.)*{OPERATOR}\(|\._conv_forward\(")
_BASES_FORWARD = re.compile(r"\bsuper\([^()]*\)\.forward\(|\.forward\(self\b(?!\.)")
_NAMED_FORWARD = re.compile(r"(?<![\w.])([\w.]+)\.forward\b")
_WEIGHT = re.compile(r"(.*)(?:\._parameters\['weight'\]|\.weight)")
_PARAMETRIZATION = re.compile(
    r"(.*?)\.(?:_modules\[')?parametrizations\W+(?:_modules\W+)?weight\W*"
)
_COMPILED_METHODS_SELF = "L['fn'].__self__"


class Entered(NamedTuple):
    """A module that was running. Dynamo gives a source and a class, and export two names."""

    path: str
    kind: type | str | None


class Maker(NamedTuple):
    """Without `layer`, it is the innermost module that the tracer noted."""

    layer: str | None = None  # whose forward was called directly
    owner: str | None = None  # of the weight, for `has_weight_of` to check the noted module by


class _Frame(NamedTuple):
    place: str = ""  # its file, line number and function
    line: str = ""  # the first of its statement


def entered_at(node: fx.Node) -> tuple[Entered, ...]:
    return tuple(Entered(*entry) for entry in (node.meta.get("nn_module_stack") or {}).values())


def weight_of(node: fx.Node) -> object:
    return node.args[1] if len(node.args) > 1 else node.kwargs.get("weight")


def _is_same(one: torch.Tensor | None, other: torch.Tensor) -> bool:
    """torch.export.load gives tied weights as two parameters on one piece of memory."""
    if type(one) is nn.Parameter and type(other) is nn.Parameter:
        return one.data_ptr() == other.data_ptr()
    return one is other


def has_weight_of(module: nn.Module, owner: nn.Module) -> bool:
    """False too if a layer within it has that weight, since the call could then be either's."""
    if (weight := owner._parameters.get("weight")) is None:
        return module is owner
    holders = [
        one for _, one in named_modules(module) if _is_same(one._parameters.get("weight"), weight)
    ]
    return len(holders) == 1 and holders[0] is module


def _keys_in(path: str) -> list[str]:
    return [word for word in re.findall(r"\w+", path) if word not in ("_modules", "getattr")]


def _owner_of(node: fx.Node, source: str | None) -> str | None:
    """The path of the module whose `weight` this is. A tied weight may have another's."""
    found = [_WEIGHT.fullmatch(source or "")]
    if isinstance(weight := weight_of(node), fx.Node):
        found += [_PARAMETRIZATION.fullmatch(path) for path, _ in entered_at(weight)]
    return next((owner[1] for owner in found if owner), None)


def _is_layer(kind: type | str | None, has_the_weight: bool) -> bool:
    """Export gives a class by name. Where that leads to none, the weight has to do."""
    if isinstance(kind, str):
        module, _, name = kind.replace(".utils.parametrize.Parametrized", ".").rpartition(".")
        kind = getattr(sys.modules.get(module), "__dict__", {}).get(name)
    return issubclass(kind, CONVOLUTIONS) if isinstance(kind, type) else has_the_weight


def _own_frame(node: fx.Node) -> _Frame:
    """The innermost one outside torch. It is empty if there is none."""
    frames = [frame.splitlines() for frame in (node.meta.get("stack_trace") or "").split('File "')]
    own = [lines for lines in frames[1:] if not re.search(r"/torch/(nn|_dynamo)/", lines[0])]
    return _Frame(*own[-1][:2]) if own else _Frame()


def _is_aten(node: fx.Node) -> bool:
    """Such a node's arguments are not as the caller wrote them."""
    return isinstance(node.target, torch._ops.OpOverload)


def _shows_layers(node: fx.Node) -> bool:
    """Dynamo leaves torch.nn's frames out. Export without it has those of every `forward` alone."""
    return (
        _is_aten(node) and bool(node.meta.get("stack_trace")) and "source_fn_stack" not in node.meta
    )


def _may_be_a_forward(callee: str) -> bool:
    holder, _, name = callee.rpartition(".")
    is_tensors = holder not in ("", "self") and hasattr(torch.Tensor, name)
    return not (is_tensors or holder in ("F", "torch") or _OPERATOR_CALL.search(f"{callee}("))


def _is_functional(node: fx.Node, line: str) -> bool:
    """Whether it is certain that no layer's forward made the call."""
    if not _is_aten(node) and (node.kwargs or len(node.args) < _LAYERS_ARGUMENTS):
        return True
    if _shows_layers(node):
        return _LAYERS_FILE not in node.meta["stack_trace"].rpartition('File "')[2]
    callees = _CALLEE.findall(line)
    return bool(_OPERATOR_CALL.search(line)) and not any(map(_may_be_a_forward, callees))


def _has_a_rival(node: fx.Node, frame: _Frame) -> bool:
    """Another call on its line has its weight, so what the line says may be meant for that one."""
    weight, site = weight_of(node), (frame, node.meta.get("nn_module_stack"))
    users = weight.users if isinstance(weight, fx.Node) else ()
    return len(_CALLEE.findall(frame.line)) > 1 and any(
        user is not node
        and user.target == node.target
        and (_own_frame(user), user.meta.get("nn_module_stack")) == site
        for user in users
    )


def _forwards_in(line: str, caller: str | None) -> list[list[str]]:
    """The keys of `a.b` in each `a.b.forward`, where `a` is the caller, or else a variable."""
    if _OPERATOR_CALL.search(line):  # then the call may be that one
        return []
    found = [_keys_in(name) for name in _NAMED_FORWARD.findall(line)]
    return [["L", *keys] if caller is None else _keys_in(caller) + keys[1:] for keys in found]


def maker_of(node: fx.Node, weight: str | None) -> Maker | None:
    """None if the graph does not tell. `weight` is that tensor's path, if it is a graph's input."""
    frame, stack, owner = _own_frame(node), entered_at(node), _owner_of(node, weight)
    place, line = frame
    noted, kind = stack[-1] if stack else (None, None)
    if owner and noted and _keys_in(owner) == _keys_in(noted):
        owner = noted  # so that there is one source less to follow at each run
    is_layer = _is_layer(kind, has_the_weight=owner is not None and owner == noted)
    if stack and not is_layer and place.endswith(" in _conv_forward"):
        return None  # a subclass's, which is called by a forward that is not among the frames
    if _is_functional(node, line):
        return Maker()
    if owner == _COMPILED_METHODS_SELF and not place and not stack:
        return Maker(layer=owner)
    if is_layer and owner in (None, noted):
        return Maker(owner=owner)
    if _has_a_rival(node, frame):
        return None
    if owner and _keys_in(owner) in _forwards_in(line, noted):
        return Maker(layer=owner)
    may_be_functional = not _shows_layers(node) and (not place or _OPERATOR_CALL.search(line))
    is_its_own = is_layer or may_be_functional or _BASES_FORWARD.search(line)
    return Maker(owner=owner) if is_its_own else None


def exported_layer(node: fx.Node, weight: str | None) -> str | None:
    """Its path, where an exported module was compiled. The noted paths then start from that."""
    owner, noted = _owner_of(node, weight), entered_at(node)[-1].path
    for keys in [_keys_in(noted), *_forwards_in(_own_frame(node).line, noted)]:
        if owner and keys and _keys_in(owner)[-len(keys) :] == keys:
            return owner
    return None
