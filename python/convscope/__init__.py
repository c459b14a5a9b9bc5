"""See, time and choose the cuDNN algorithms behind PyTorch's convolutions."""

import importlib
import os

# The stub is the one list of public names. Each is imported on first use, so that the command line
# starts quickly. Its lines read: from HOME import NAME as NAME.
with open(os.path.join(os.path.dirname(__file__), "__init__.pyi")) as _stub:
    _HOMES = {line.split()[3]: line.split()[1] for line in _stub if line.startswith("from ")}

__all__ = sorted(_HOMES.keys() - {"__version__"})


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'convscope' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return list(_HOMES)
