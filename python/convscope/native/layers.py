"""Names for the modules on the Python stack. The extension calls these once for each layer."""

from __future__ import annotations

import weakref
from types import CodeType

import torch
from torch import nn

ORDINARY, MODULE_CALL, GENERATED = range(3)
GENERATED_FILES = ("/_inductor/", "torchinductor", "/_aot_autograd/", "<eval_with_key>")
WRAPPED_UNDER = {
    "DistributedDataParallel": "module",
    "DataParallel": "module",
    "OptimizedModule": "_orig_mod",
}
CONVOLUTIONS = (
    nn.Conv1d,
    nn.Conv2d,
    nn.Conv3d,
    nn.ConvTranspose1d,
    nn.ConvTranspose2d,
    nn.ConvTranspose3d,
)

# A convolution's own forward counts too, since people call it directly.
_MODULE_CALLS = {nn.Module._call_impl.__code__, *(cls.forward.__code__ for cls in CONVOLUTIONS)}

set_eval_frame = torch._C._dynamo.eval_frame.set_eval_frame

# By id, since modules need not be hashable: (the module, its name, its model's class).
_known: dict[int, tuple[weakref.ref[nn.Module], str, str]] = {}


def text_for_cpp(name: str) -> str:
    return name.encode(errors="backslashreplace").decode()


def classify(code: CodeType) -> int:
    if code in _MODULE_CALLS:
        return MODULE_CALL
    return GENERATED if any(part in code.co_filename for part in GENERATED_FILES) else ORDINARY


def _unwrapped(model: nn.Module) -> nn.Module:
    for cls in type(model).__mro__:
        if cls.__name__ in WRAPPED_UNDER:
            return _unwrapped(getattr(model, WRAPPED_UNDER[cls.__name__]))
    return model


def named_modules(model: nn.Module) -> list[tuple[str, nn.Module]]:
    """Like Module.named_modules, with the same names under DDP and torch.compile as without."""
    found: dict[int, tuple[str, nn.Module]] = {}

    def visit(name: str, module: nn.Module) -> None:
        module = _unwrapped(module)
        if id(module) not in found:
            found[id(module)] = (text_for_cpp(name), module)
            for child_name, child in module.named_children():
                visit(f"{name}.{child_name}" if name else child_name, child)

    visit("", model)
    return list(found.values())


def _remember(module: nn.Module, name: str, model: str) -> None:
    key, known = id(module), _known
    _known[key] = (weakref.ref(module, lambda _: known.pop(key, None)), name, model)


def describe(modules: list[nn.Module]) -> tuple[str | None, str, bool, bool]:
    """`modules` are running, innermost first. Returns name, model, compiled, replica."""
    if isinstance(modules[0], torch.jit.ScriptModule):
        return None, "", True, False
    # A checkpointed block runs again with no model around it, and keeps the names it had.
    root = _unwrapped(modules[-1])
    if id(root) not in _known or id(modules[0]) not in _known:
        _, prefix, model = _known.get(id(root), (None, "", text_for_cpp(type(root).__name__)))
        for name, module in named_modules(root):
            _remember(module, f"{prefix}.{name}".strip("."), model)
    for module in modules:
        if known := _known.get(id(module)):
            return known[1], known[2], False, getattr(module, "_is_replica", False)
    return None, "", False, False
