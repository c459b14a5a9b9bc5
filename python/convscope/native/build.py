"""Compiles on first use and caches the result. Safe when many hosts start at once."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import hashlib
import os
import platform
import shutil
import subprocess
import sysconfig
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from convscope.errors import Error
from convscope.native import recipe, relocation
from convscope.native import toolchain as tools
from convscope.native.stamp import Stamp
from convscope.progress import say
from convscope.values.routes import ROUTES

PREBUILT = Path(__file__).resolve().parents[1] / "prebuilt"
LOG_LINES_SHOWN = 30
SCRATCH = "convscope-scratch-"  # no name that a user would give a folder
ABANDONED_SECONDS = 24 * 3600  # younger scratch folders may be another node's, still in use


def cache_folder() -> Path:
    if chosen := os.environ.get("CONVSCOPE_CACHE"):
        return Path(chosen).absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "convscope"


@functools.cache
def portable_key() -> str:
    """Names everything that a binary's code depends on. No path is among that."""
    chain, sources = tools.toolchain(), recipe.source_folder()
    versions = dataclasses.replace(chain, torch_folder=Path(), libraries={})
    digest = hashlib.sha256(repr((versions, Stamp.of(chain))).encode())
    for path in [Path(recipe.__file__), *sorted(p for p in sources.rglob("*") if p.is_file())]:
        digest.update(path.name.encode() + path.read_bytes())
    digest.update(recipe.registry_source(ROUTES.values()).encode())
    python = sysconfig.get_config_var("SOABI")
    return (
        f"torch{chain.torch_version}-cudnn{chain.cudnn_version}-{python}-{digest.hexdigest()[:12]}"
    )


@functools.cache
def build_key() -> str:
    """For the cache, which environments share, and so do nodes that run different systems."""
    place = repr((tools.toolchain(), platform.libc_ver()))
    return f"{portable_key()}-{hashlib.sha256(place.encode()).hexdigest()[:6]}"


def compile_in(scratch: Path, target: str, chain: tools.Toolchain | None = None) -> None:
    """The log goes beside `scratch`."""
    recipe.write_build(target, scratch, chain)
    command = [tools.ninja(), "-k", "0", "-j", str(len(os.sched_getaffinity(0)))]
    environment = {**os.environ, "NINJA_STATUS": "[%f/%t] "}
    say(f"compiling {target} for this torch; this happens once and takes about a minute")
    start, log = time.monotonic(), []
    with subprocess.Popen(
        command,
        cwd=scratch,
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    ) as process:
        for line in process.stdout or ():
            if line.startswith("["):
                say(f"{line.strip()} ({time.monotonic() - start:.0f} s)")
            else:
                log.append(line)
    (scratch / "log").write_text("".join(log))
    os.replace(scratch / "log", scratch.parent / f"{target}.log")
    if process.returncode:
        raise Error(
            f"Compiling {target} failed. The whole log is {scratch.parent / target}.log\n"
            + "".join(line[:300] for line in log[2 : 2 + LOG_LINES_SHOWN])
        )


def _publish(finished: Path, binary: Path) -> None:
    """In one step, so that a killed build leaves nothing that looks finished.

    The first to finish stays: over NFS, replacing a file crashes the hosts that have it loaded.
    """
    try:
        os.link(finished, binary)
    except FileExistsError:
        pass
    except OSError:  # a file system with no hard links
        if not binary.exists():
            os.replace(finished, binary)


@contextlib.contextmanager
def scratch_in(folder: Path) -> Iterator[Path]:
    for other in folder.glob(f"{SCRATCH}*"):
        with contextlib.suppress(OSError):
            if time.time() - other.stat().st_mtime > ABANDONED_SECONDS:
                shutil.rmtree(other)
    with tempfile.TemporaryDirectory(
        prefix=SCRATCH, dir=folder, ignore_cleanup_errors=True
    ) as scratch:
        yield Path(scratch)


def _make(folder: Path, target: str, original: Path | None, search_path: list[str] | None) -> None:
    """It is compiled, unless it can be copied from the folder `original`."""
    with scratch_in(folder) as scratch:
        if original:
            for name in (*recipe.outputs(target), f"{target}.log"):
                shutil.copy(original / name, scratch)
            os.replace(scratch / f"{target}.log", folder / f"{target}.log")
        else:
            if target == recipe.PROGRAM and (folder / recipe.CORE).exists():
                shutil.copy(folder / recipe.CORE, scratch)
            compile_in(scratch, target)
            if target == recipe.EXTENSION:
                _publish(scratch / recipe.CORE, folder / recipe.CORE)
        for name in recipe.outputs(target):
            if search_path:
                relocation.set_search_path(scratch / name, search_path)
            _publish(scratch / name, folder / name)


def build_into(folder: Path, target: str, original: Path | None = None) -> Path:
    from convscope.native.build_lock import turn_to_build  # filelock is slow to import

    binary = folder / target
    folder.mkdir(parents=True, exist_ok=True)
    with turn_to_build(binary):
        if not binary.exists():
            search_path = relocation.search_path(tools.toolchain()) if original else None
            _make(folder, target, original, search_path)
    return binary


def build_into_package(prebuilt: Path, *, for_wheel: bool = False) -> None:
    """Leaves the binaries, and no locks, where `built` looks first. The cache is only read.

    They find torch's libraries by relative paths. A wheel is taken to be installed beside torch.
    """
    chain = tools.toolchain()
    folder, cached = prebuilt / portable_key(), cache_folder() / build_key()
    beside_torch = chain.torch_folder.parent / "convscope" / PREBUILT.name / folder.name
    search_path = relocation.search_path(chain, beside_torch if for_wheel else folder)
    try:
        for target in recipe.TARGETS:
            if not (folder / target).exists():
                folder.mkdir(parents=True, exist_ok=True)
                _make(folder, target, cached if (cached / target).exists() else None, search_path)
        if (folder / recipe.CORE).exists():
            (folder / recipe.CORE).unlink()
    except OSError as error:
        raise Error(
            f"Cannot build in {folder}: {error}. Run this as the user who installed convscope."
        ) from error


def _why_unfit(shipped: Path) -> str | None:
    """Of a binary that the package may hold."""
    if not shipped.exists():
        others = sorted(
            {folder.name.partition("-cpython")[0] for folder in PREBUILT.glob("torch*")}
        )
        here = portable_key().partition("-cpython")[0]
        if others == [here]:
            return "are for another build of this torch, or of convscope"
        return f"are for {' and '.join(others)}, and this is {here}"
    names = recipe.outputs(shipped.name)
    lacking = [version for n in names for version in relocation.system_lacks(shipped.with_name(n))]
    return f"need {lacking[-1]}, which this system is too old for" if lacking else None


def built(target: str) -> Path:
    """The path of a binary, compiled now if need be."""
    if target == recipe.LIBRARY:
        return built(recipe.EXTENSION).with_name(target)
    shipped, folder = PREBUILT / portable_key() / target, cache_folder() / build_key()
    unfit = _why_unfit(shipped)
    if not unfit and relocation.finds_libraries(shipped, tools.toolchain()):
        return shipped
    if (folder / target).exists():
        return folder / target
    if unfit and any(PREBUILT.glob("torch*")):
        say(f"the binaries that came with convscope {unfit}")
    try:
        # With torch in another place than was expected, a copy is pointed there.
        return build_into(folder, target, None if unfit else shipped.parent)
    except OSError as error:
        raise Error(
            f"Cannot build in {folder}: {error}. Set CONVSCOPE_CACHE to a writable folder."
        ) from error
