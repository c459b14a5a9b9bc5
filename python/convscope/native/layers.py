"""Names for the modules on the Python stack. The extension calls these once for each layer."""

from __future__ import annotations

import re
import sys
import weakref
from collections.abc import Callable, Sequence
from types import CodeType, FrameType
from typing import NamedTuple

import torch
from torch import nn

from convscope.native.text import text_for_cpp
from convscope.values.layer_names import STATE_DICT_WRAPPERS

ORDINARY, MODULE_CALL, GENERATED, COMPILER = range(4)
GENERATED_FILES = ("/_inductor/", "torchinductor", "/_aot_autograd/", "<eval_with_key>")
# Its cache may be in any folder.
INDUCTORS_FILE = re.compile(r"/c[a-z2-7]{51}\.py$")
# Every compile runs within one of these. Backward graphs are compiled without the first.
COMPILER_FUNCTIONS = {
    "_compile": "/torch/_dynamo/convert_frame.py",
    "compile_fx_inner": "/torch/_inductor/compile_fx.py",
}
WRAPPED_UNDER = {
    "DistributedDataParallel": "module",
    "DataParallel": "module",
    "OptimizedModule": "_orig_mod",
    **STATE_DICT_WRAPPERS,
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
MODULE_CALLS = {nn.Module._call_impl.__code__, *(cls.forward.__code__ for cls in CONVOLUTIONS)}
# Functions whose `self` stands for the modules that a compiled graph is running for.
RUN_CALLS: set[CodeType] = set()

set_eval_frame = torch._C._dynamo.eval_frame.set_eval_frame

# The keys that lead from a model down to one of its modules.
Path = tuple[str, ...]


class RunningLayer(NamedTuple):
    """The extension's Layer (csrc/aten/layer.h).

    lasting: it holds whenever these modules are running and the same code makes the call.
    """

    name: str | None
    model: str = ""
    owners: tuple[int, ...] = ()
    compiled: bool = False
    replica: bool = False
    why_unnamed: str = ""
    lasting: bool = True


def unnamed(why: str) -> RunningLayer:
    return RunningLayer(None, compiled=True, why_unnamed=why, lasting=False)


def describe_generated(frame: FrameType | None) -> RunningLayer:
    """compiled/names.py puts its own function here."""
    return unnamed("it ran before the first block opened")


def on_change() -> None:
    """The extension puts its own function here, to hear that names it has kept may be stale."""


def classify(code: CodeType) -> int:
    # Code that Dynamo rewrote has no hash if it has a dict among its constants.
    if code in (*MODULE_CALLS, *RUN_CALLS):
        return MODULE_CALL
    if (file := COMPILER_FUNCTIONS.get(code.co_name)) and code.co_filename.endswith(file):
        return COMPILER
    file = code.co_filename
    is_generated = any(part in file for part in GENERATED_FILES) or INDUCTORS_FILE.search(file)
    return GENERATED if is_generated else ORDINARY


# Children are read from `_modules`, as torch does, so that none of the model's own code runs.
def _child(module: nn.Module, key: str) -> nn.Module | None:
    child = module._modules[key] if key in module._modules else None  # noqa: SIM401 (not a dict)
    return None if child is None else unwrapped(child)


def unwrapped(model: nn.Module) -> nn.Module:
    for cls in type(model).__mro__:
        if cls.__name__ in WRAPPED_UNDER:
            inner = _child(model, WRAPPED_UNDER[cls.__name__])
            return model if inner is None else inner
    return model


def _paths(model: nn.Module) -> list[tuple[Path, nn.Module]]:
    found: dict[int, tuple[Path, nn.Module]] = {}  # by id, since modules need not be hashable
    waiting: list[tuple[Path, nn.Module]] = [((), unwrapped(model))]
    while waiting:
        path, module = waiting.pop()
        if id(module) not in found:
            found[id(module)] = (path, module)
            children = reversed(list(module._modules.items()))
            waiting += [((*path, key), unwrapped(m)) for key, m in children if m is not None]
    return list(found.values())


def _name(path: Path) -> str:
    return text_for_cpp(".".join(path))


def named_modules(model: nn.Module) -> list[tuple[str, nn.Module]]:
    """Like Module.named_modules, with the same names under wrappers as without."""
    return [(_name(path), module) for path, module in _paths(model)]


class _Model:
    """Where a model's modules were when it was last walked. It keeps none of them alive.

    People delete, swap and graft layers, so a path is followed again before it is believed.
    """

    def __init__(self, root: nn.Module) -> None:
        key, models = id(root), _models
        self.root = weakref.ref(root, lambda _: models.pop(key, None))
        self.kind = text_for_cpp(type(root).__name__)
        self.walk()

    def walk(self) -> None:
        root = self.root()
        found = [] if root is None else _paths(root)
        self.paths = {id(module): path for path, module in found}
        self.named: set[int] = set()  # those whose names the extension has been given
        # A module that dies before its model was taken out of it, which may renumber the rest.
        self._watches = [weakref.ref(module, _on_death(self.root)) for _, module in found]

    def still_holds(self, key: int) -> bool:
        module = self.root()
        for step in self.paths[key]:
            module = None if module is None else _child(module, step)
        return id(module) == key

    def walk_again(self) -> None:
        self.walk()
        on_change()


def _on_death(root: weakref.ref[nn.Module]) -> Callable[[object], None]:
    return lambda _: None if root() is None else on_change()


_models: dict[int, _Model] = {}  # by the root's id, oldest first


def notice_changes() -> None:
    for model in list(_models.values()):
        if not all(map(model.still_holds, list(model.named))):
            model.walk_again()


def _home_of(root: nn.Module) -> _Model:
    """A checkpointed block runs again with no model around it, and keeps the names it had."""
    for model in reversed(list(_models.values())):
        if id(root) in model.paths and not model.still_holds(id(root)):
            model.walk_again()
        if id(root) in model.paths:
            return model
    return _models.setdefault(id(root), _Model(root))


def describe(running: Sequence[object]) -> RunningLayer:
    """Innermost first."""
    modules = [module for module in running if isinstance(module, nn.Module)]
    if not modules:
        return RunningLayer(None)
    if isinstance(modules[0], torch.jit.ScriptModule):
        return unnamed("TorchScript does not show which module is running")._replace(lasting=True)
    owners = tuple(map(id, modules))
    model = _home_of(unwrapped(modules[-1]))
    if id(modules[0]) not in model.paths or not model.still_holds(id(modules[0])):
        notice_changes()
        named = model.named
        model.walk()
        model.named = named & model.paths.keys()
    for module in modules:
        if id(module) in model.paths:
            model.named.add(id(module))
            replica = vars(module).get("_is_replica", False)
            return RunningLayer(_name(model.paths[id(module)]), model.kind, owners, replica=replica)
    return RunningLayer(None, owners=owners)


def describe_call(modules: list[object] | None) -> RunningLayer:
    """For the extension, which gives None if generated code is making the call."""
    return describe_generated(sys._getframe().f_back) if modules is None else describe(modules)
