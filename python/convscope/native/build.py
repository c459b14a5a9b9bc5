"""Compiles on first use and caches the result. Safe when many processes start at once."""

from __future__ import annotations

import functools
import hashlib
import os
import shutil
import subprocess
import sysconfig
import tempfile
import time
from pathlib import Path

from convscope.errors import Error
from convscope.native import recipe
from convscope.native import toolchain as tools
from convscope.progress import say

PREBUILT = Path(__file__).resolve().parents[1] / "prebuilt"
LOG_LINES_SHOWN = 30


def cache_folder() -> Path:
    if chosen := os.environ.get("CONVSCOPE_CACHE"):
        return Path(chosen).absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "convscope"


@functools.cache
def build_key() -> str:
    """Names everything that a binary depends on."""
    chain, sources = tools.toolchain(), recipe.source_folder()
    digest = hashlib.sha256(repr(chain).encode())
    for path in [Path(recipe.__file__), *sorted(p for p in sources.rglob("*") if p.is_file())]:
        digest.update(path.name.encode() + path.read_bytes())
    python = sysconfig.get_config_var("SOABI")
    return (
        f"torch{chain.torch_version}-cudnn{chain.cudnn_version}-{python}-{digest.hexdigest()[:12]}"
    )


def _compile(target: str, scratch: Path) -> None:
    recipe.write_build(target, scratch)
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
    (scratch.parent / f"{target}.log").write_text("".join(log))
    if process.returncode:
        raise Error(
            f"Compiling {target} failed. The whole log is {scratch.parent / target}.log\n"
            + "".join(line[:300] for line in log[2 : 2 + LOG_LINES_SHOWN])
        )


def build_into(folder: Path, target: str) -> Path:
    """The binary appears by one rename, so a killed build leaves nothing that looks finished."""
    import filelock  # slow to import, and not needed once built

    binary = folder / target
    folder.mkdir(parents=True, exist_ok=True)
    # The system frees this lock when its holder dies.
    lock = filelock.FileLock(folder / "build.lock")
    try:
        lock.acquire(timeout=0)
    except filelock.Timeout:
        say("waiting for another process to finish compiling")
        lock.acquire()
    try:
        if not binary.exists():
            for abandoned in folder.glob("scratch-*"):
                shutil.rmtree(abandoned, ignore_errors=True)
            scratch = Path(tempfile.mkdtemp(prefix="scratch-", dir=folder))
            try:
                _compile(target, scratch)
                os.replace(scratch / target, binary)
            finally:
                shutil.rmtree(scratch, ignore_errors=True)
    finally:
        lock.release()
    return binary


def built(target: str) -> Path:
    """The path of the extension or the program, compiled now if need be."""
    folder = cache_folder() / build_key()
    for binary in (PREBUILT / build_key() / target, folder / target):
        if binary.exists():
            return binary
    try:
        return build_into(folder, target)
    except OSError as error:
        raise Error(
            f"Cannot build in {folder}: {error}. Set CONVSCOPE_CACHE to a writable folder."
        ) from error
