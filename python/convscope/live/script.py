"""Runs the user's script or module as `python` would, unchanged and in this process."""

from __future__ import annotations

import importlib.machinery
import os
import runpy
import signal
import sys
import threading
import types
from pathlib import Path

from convscope.errors import InputError

# torch reads these when it is imported, which here happens before the script starts.
READ_AT_IMPORT = (
    "OMP_NUM_THREADS",
    "MKL_NUM_THREADS",
    "PYTORCH_CUDA_ALLOC_CONF",
    "PYTORCH_ALLOC_CONF",
)


def check_target(target: str, is_module: bool) -> None:
    if not is_module:
        if not Path(target).exists():
            raise InputError(f"There is no script {target}. For a module, use -m.")
        return
    # Only the top level is looked for: finding a submodule would import its package.
    top, path = target.partition(".")[0], [os.getcwd(), *sys.path]
    if not top or not any(
        finder.find_spec(top, path if finder is importlib.machinery.PathFinder else None)
        for finder in sys.meta_path
    ):
        raise InputError(f"There is no module {target}.")


def _execute(target: str, is_module: bool) -> None:
    # The script's module stays __main__ to the end, for pickle and for exit handlers.
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    if is_module:
        sys.path[0] = os.getcwd()
        runpy._run_module_as_main(target)  # type: ignore[attr-defined]
    elif os.path.isdir(target):
        sys.path[0] = os.path.abspath(target)
        runpy._run_module_as_main("__main__", alter_argv=False)  # type: ignore[attr-defined]
    else:
        sys.path[0] = os.path.dirname(os.path.realpath(target))
        main.__file__ = path = os.path.abspath(target)
        main.__loader__ = importlib.machinery.SourceFileLoader("__main__", path)
        exec(compile(Path(path).read_bytes(), path, "exec", dont_inherit=True), main.__dict__)


def run_script(target: str, arguments: list[str], is_module: bool) -> int:
    """Returns the exit status that `python` would have had."""
    sys.argv = [target, *arguments]
    before = dict(os.environ)
    try:
        _execute(target, is_module)
    except SystemExit as request:
        if request.code is None or isinstance(request.code, int):
            return request.code or 0
        print(request.code, file=sys.stderr)
        return 1
    except BaseException as error:
        trace = error.__traceback__
        while trace and trace.tb_frame.f_code.co_filename == __file__:
            trace = trace.tb_next
        sys.excepthook(type(error), error.with_traceback(trace), trace)
        return 128 + signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1
    finally:
        if late := [name for name in READ_AT_IMPORT if os.environ.get(name) != before.get(name)]:
            print(
                f"convscope: the script set {', '.join(late)} after `run` had imported torch, "
                "which may be too late. Set it in the shell.",
                file=sys.stderr,
            )
    return 0


def wait_for_threads() -> None:
    """Does now what the interpreter does at exit: stops thread pools and joins other threads."""
    threading._shutdown()  # type: ignore[attr-defined]
