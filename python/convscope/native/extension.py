"""Loads the compiled extension, and attaches it to PyTorch when a block needs that.

`extension.module` is the extension, built and loaded when it is first named. _C.pyi types it.
"""

from __future__ import annotations

import functools
import importlib.util
import threading
import warnings
from collections.abc import Iterable
from types import ModuleType
from typing import TYPE_CHECKING

from convscope.errors import Error
from convscope.native import build, recipe
from convscope.native.toolchain import toolchain
from convscope.values.environment import Environment
from convscope.values.problem import Problem, as_text_fields
from convscope.version import __version__

if TYPE_CHECKING:
    from convscope.native import _C

    module = _C
else:

    def __getattr__(name: str) -> ModuleType:
        if name != "module":
            raise AttributeError(name)
        return load()


_lock = threading.Lock()


@functools.cache
def _load() -> ModuleType:
    path = build.built(recipe.EXTENSION)
    spec = importlib.util.spec_from_file_location("convscope.native._C", path)
    assert spec is not None and spec.loader is not None
    try:
        loaded = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(loaded)
    except ImportError as error:
        raise Error(
            f"Cannot load the extension: {error}. Delete {path.parent} to rebuild."
        ) from None
    globals()["module"] = loaded
    return loaded


def load() -> ModuleType:
    """Leaves PyTorch untouched."""
    with _lock:
        return _load()


def attach() -> None:
    """For a block's start. The first call puts the hook and the listener in place, for good."""
    load()
    from convscope.native import layers

    module.watch_python_frames(
        classify=layers.classify,
        describe=layers.describe_call,
        set_eval_frame=layers.set_eval_frame,
    )
    module.install_hook()
    layers.on_change = module.forget_layers
    layers.notice_changes()


def native_problem(problem: Problem) -> _C.Problem:
    load()
    return module.Problem(as_text_fields(problem))


def warn_of(policy_doubts: Iterable[str]) -> None:
    for doubt in policy_doubts:
        warnings.warn(f"convscope: {doubt}", stacklevel=2)


def environment(gpu: str | None) -> Environment:
    import torch

    chain = toolchain()
    return Environment(
        gpu, chain.cudnn_version, chain.torch_version, torch.version.cuda, __version__
    )
