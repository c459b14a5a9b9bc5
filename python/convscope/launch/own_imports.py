"""Keeps our imports and the script's apart, though they share one interpreter.

A script may have its own `secrets.py` or `rich/`. We must not get those, and the script must not
get ours in their place, whichever side imports first. This file is loaded before any of that holds,
so it imports only what torch has already imported.
"""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Sequence
from importlib.machinery import BuiltinImporter, FrozenImporter, ModuleSpec, PathFinder
from types import ModuleType

PACKAGE_PARENT = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
# There can be only one of each in a process, wherever the script got it from.
SHARED = frozenset(("__main__", "convscope", "numpy", "torch"))


def _take_out(packages: set[str]) -> dict[str, ModuleType]:
    names = [name for name in list(sys.modules) if name.partition(".")[0] in packages]
    return {name: sys.modules.pop(name) for name in names}


class OwnImports:
    """A block in which this thread imports from `path`, as if the script were not there.

    The script's modules that shadow ours leave sys.modules for the length of the block, and
    whatever the block imports leaves at its end, to come back for the next. So code that runs
    outside a block, as the saver's thread does, must import nothing. sys.path is never changed.
    """

    def __init__(self, path: list[str]) -> None:
        self._path = path
        self._lock = threading.RLock()
        self._depth = 0
        self._thread: int | None = None
        self._imported: set[str] = set()
        self._ours: dict[str, ModuleType] = {}
        self._scripts: dict[str, ModuleType] = {}

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if path is not None or threading.get_ident() != self._thread:
            return None
        if name == "convscope":
            return PathFinder.find_spec(name, [PACKAGE_PARENT])
        for finder in sys.meta_path:
            if finder is self or not hasattr(finder, "find_spec"):
                continue
            if spec := finder.find_spec(name, self._path if finder is PathFinder else None, target):
                self._imported.add(name)
                return spec
        # Returning None would go on to the script's folders.
        raise ModuleNotFoundError(f"No module named {name!r}", name=name)

    def _is_shadow(self, name: str, module: ModuleType) -> bool:
        if "." in name or name in SHARED or not isinstance(module, ModuleType):
            return False
        if BuiltinImporter.find_spec(name) or FrozenImporter.find_spec(name):
            return False
        # Not by attribute, which would set off a module that loads lazily.
        theirs = object.__getattribute__(module, "__dict__").get("__spec__")
        ours = PathFinder.find_spec(name, self._path)
        return bool(theirs and ours and ours.origin and ours.origin != theirs.origin)

    def after_fork(self) -> None:
        """Ends any block of a thread that the fork left behind."""
        self._lock = threading.RLock()
        if self._depth:
            self._lock.acquire()
            self._depth = 1
            self.__exit__()

    def __enter__(self) -> None:
        self._lock.acquire()
        self._depth += 1
        if self._depth > 1:
            return
        shadows = {name for name, m in sys.modules.copy().items() if self._is_shadow(name, m)}
        self._scripts = _take_out(shadows)
        # Where the script has since imported the very same package, its copy serves.
        self._imported = {name for name in self._ours if "." not in name} - sys.modules.keys()
        for name, module in self._ours.items():
            if name.partition(".")[0] in self._imported:
                sys.modules[name] = module
        self._thread = threading.get_ident()
        sys.meta_path = [self, *sys.meta_path]

    def __exit__(self, *error: object) -> None:
        self._depth -= 1
        if not self._depth:
            sys.meta_path = [finder for finder in sys.meta_path if finder is not self]
            self._thread = None
            self._ours.update(_take_out(self._imported - SHARED))
            sys.modules.update(self._scripts)
        self._lock.release()
