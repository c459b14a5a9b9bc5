"""Loads the compiled extension, and attaches it to PyTorch when a block needs that."""

from __future__ import annotations

import functools
import importlib.util
import threading
from typing import Any

import convscope
from convscope.errors import Error
from convscope.native import build, errata, recipe
from convscope.native.toolchain import toolchain
from convscope.values.environment import Environment
from convscope.values.problem import Problem, as_text_fields

_lock = threading.Lock()


@functools.cache
def _load() -> Any:
    path = build.built(recipe.EXTENSION)
    spec = importlib.util.spec_from_file_location("convscope._C", path)
    assert spec is not None
    try:
        module = importlib.util.module_from_spec(spec)
        assert spec.loader is not None
        spec.loader.exec_module(module)
    except ImportError as error:
        raise Error(
            f"Cannot load the extension: {error}. Delete {path.parent} to rebuild."
        ) from None
    chain = toolchain()
    rules = errata.errata(chain.torch_version, chain.cudnn_version)
    module.set_policy(rules, errata.env_flag("TORCH_CUDNN_USE_HEURISTIC_MODE_B"))
    return module


def load() -> Any:
    """The extension, with PyTorch untouched."""
    with _lock:
        return _load()


@functools.cache
def attached() -> Any:
    """The extension, with the dispatcher seam and the tap in place for good."""
    module = load()
    from convscope.native import layers

    module.watch_python_frames(layers.classify, layers.describe, layers.set_eval_frame)
    module.install_seam()
    return module


def native_problem(problem: Problem) -> Any:
    return load().Problem(as_text_fields(problem))


def environment(gpu: str | None) -> Environment:
    import torch

    chain = toolchain()
    return Environment(
        gpu, chain.cudnn_version, chain.torch_version, torch.version.cuda, convscope.__version__
    )
