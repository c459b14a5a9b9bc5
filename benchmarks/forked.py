"""A process for each network, which gets ready beside the others and then has the GPU in turn.

They are forked, so the networks' slow imports are made once. The parent must not use the GPU.
"""

from __future__ import annotations

import multiprocessing
import os
import traceback
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import workloads
from convscope.bench import client
from convscope.native import build, recipe

Figures = dict[str, float]
# It yields nothing once it is ready, and then its figures.
Part = Callable[[str, Path], Iterator[Figures]]

# Some libraries ask at import whether there is a GPU, and CUDA's own answer spoils a fork.
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"


class Forked:
    """`caches` is the folder for all that it compiles or tunes, but for the extension."""

    def __init__(self, part: Part, name: str, results: Path, caches: Path) -> None:
        workloads.class_of(name)
        built = build.built(recipe.EXTENSION).parent
        caches.mkdir(parents=True, exist_ok=True)
        if not (caches / built.name).exists():
            (caches / built.name).symlink_to(built)
        self._pipe, theirs = multiprocessing.Pipe()
        self._process = multiprocessing.get_context("fork").Process(
            target=self._serve, args=(part(name, results), caches, theirs)
        )
        self._process.start()
        theirs.close()

    def _serve(self, part: Iterator[Figures], caches: Path, pipe: Connection) -> None:
        self._pipe.close()
        os.environ.update(CONVSCOPE_CACHE=str(caches), CUDA_CACHE_PATH=str(caches / "cuda"))
        try:
            pipe.send(next(part))
            pipe.recv()
            pipe.send(next(part))
        except Exception:
            traceback.print_exc()
        client.stop_all()
        os._exit(0)

    def _answer(self, seconds: float | None = None) -> Any:
        try:
            if self._pipe.poll(seconds):
                return self._pipe.recv()
        except EOFError:
            pass
        self._process.kill()
        return None

    def gets_ready(self, seconds: float | None = None) -> bool:
        return self._answer(seconds) is not None

    def figures(self) -> Figures:
        """Empty if it fails."""
        self._pipe.send(None)
        figures = self._answer() or {}
        self._process.join()
        return figures


def show(name: str, figures: Figures) -> None:
    print(name, *(f"{key}: {value:.3f}" for key, value in figures.items()), sep="\n  ", flush=True)
