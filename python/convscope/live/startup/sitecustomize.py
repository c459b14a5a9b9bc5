"""Runs in the script's interpreter before the script does, and waits for it to import torch.

`live/launch.py` puts this folder on PYTHONPATH. This file takes it off again, puts the environment
back, and hands over to the user's own `sitecustomize`. It leaves no import behind, not even
`__future__` or `typing`, so its annotations are quoted.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

    from convscope.live.job import Job

# Set by live/launch.py, which says what they hold.
REQUEST = "CONVSCOPE_LAUNCH_REQUEST"
OWN_PATH = "CONVSCOPE_LAUNCH_PATH"
ON_FAILURE = "CONVSCOPE_LAUNCH_ON_FAILURE"
ORIGINAL = "CONVSCOPE_LAUNCH_WAS_"

FOLDER = os.path.dirname(__file__)
# A script may use convscope itself. These parts import torch while they are half loaded or hold a
# lock, which is no time to attach, so torch is imported just before them.
NEED_TORCH = ("convscope.native", "convscope.live", "convscope.tasks")


def say(text: str) -> None:
    """Writes to the process's stderr, unless the script has closed it. Never raises.

    A file that has since taken its number is told apart by close-on-exec, which Python sets on
    every file and a redirection does not.
    """
    try:
        if os.get_inheritable(2):
            data = f"{text}\n".encode(errors="backslashreplace")
            while data:
                data = data[os.write(2, data) :]
    except OSError:
        pass


class Watcher:
    """An import finder that finds nothing of its own, and attaches once torch has been executed."""

    def __init__(self) -> None:
        self._request = os.environ.pop(REQUEST)
        self._own_path = os.environ.pop(OWN_PATH).split(os.pathsep)
        self._must_attach = os.environ.pop(ON_FAILURE) == "stop"
        self._owner = os.getpid()
        self._finding: set[str] = set()
        self._tried = False
        self._job: Job | None = None

    def find_spec(
        self, name: str, path: "Sequence[str] | None" = None, target: "ModuleType | None" = None
    ) -> "ModuleSpec | None":
        # Other hooks also ask every finder in turn, and so come back here.
        if self._tried or name not in ("torch", *NEED_TORCH) or name in self._finding:
            return None
        self._finding.add(name)
        try:
            finders = [finder for finder in sys.meta_path if hasattr(finder, "find_spec")]
            specs = (finder.find_spec(name, path, target) for finder in finders)
            spec = next(filter(None, specs), None)
        finally:
            self._finding.discard(name)
        if spec and spec.loader:
            then = self.attach if name == "torch" else lambda: __import__("torch")
            self._call_after_loading(spec.loader, then)
        return spec

    @staticmethod
    def _call_after_loading(loader: "Any", then: "Callable[[], object]") -> None:
        """Finding is not importing: libraries look for torch to learn whether it is installed."""
        execute = loader.exec_module

        def exec_module(module: "ModuleType") -> None:
            del loader.exec_module
            execute(module)
            then()

        loader.exec_module = exec_module

    def attach(self) -> None:
        if self._tried or os.getpid() != self._owner:
            return
        self._tried = True
        # A new list, since another thread may be going through the old one.
        sys.meta_path = [finder for finder in sys.meta_path if finder is not self]
        try:
            self._job = self._start_job()
        except Exception as error:
            if not self._must_attach:
                say(f"convscope: cannot attach, so the job goes on unrecorded: {error}")
                return
            say(f"convscope: cannot attach, and the job must not run without its rules: {error}")
            # An exception could be caught, or end only this thread.
            try:
                sys.stdout.flush()
            finally:
                os._exit(1)

    def _start_job(self) -> "Job":
        from importlib.machinery import SourceFileLoader

        # By its file, since it is what makes our other imports safe.
        file = os.path.join(os.path.dirname(FOLDER), "own_imports.py")
        module = type(sys)("convscope.live.own_imports")
        module.__file__ = file
        SourceFileLoader(module.__name__, file).exec_module(module)
        own_imports = module.OwnImports(self._own_path)
        with own_imports:
            from convscope.live.job import Job
            from convscope.live.request import Request

            request = Request.from_text(self._request)
            if not request.explain:
                return Job(request, own_imports=own_imports, say=say)
            from convscope.live.explained_job import ExplainedJob

            return ExplainedJob(request, own_imports=own_imports, say=say)

    def at_exit(self) -> None:
        if os.getpid() != self._owner:
            return
        if self._job:
            self._job.end()
        elif not self._tried:
            cause = (
                "another import hook hid torch's import"
                if "torch" in sys.modules
                else "the script did not import torch"
            )
            say(
                f"convscope: {cause}, so nothing was recorded or forced; "
                "child processes are left alone."
            )

    def before_exec(self) -> None:
        """An exec may fail, and then the job goes on."""
        if self._job and os.getpid() == self._owner:
            self._job.save_before_exec()


def call_first(name: str, first: "Callable[[], None]") -> None:
    """Wraps a function of `os` that ends the program without running exit handlers."""
    original = getattr(os, name)

    def wrapper(*arguments: object, **keywords: object) -> object:
        try:
            first()
        finally:
            result = original(*arguments, **keywords)
        return result

    for attribute in ("__module__", "__name__", "__qualname__", "__doc__"):
        setattr(wrapper, attribute, getattr(original, attribute))
    if original in os.supports_fd:
        os.supports_fd.add(wrapper)
    setattr(os, name, wrapper)
    setattr(sys.modules["posix"], name, wrapper)


def hide_launch() -> None:
    for key in [key for key in os.environ if key.startswith(ORIGINAL)]:
        name, value = key.removeprefix(ORIGINAL), os.environ.pop(key)
        if value:
            os.environ[name] = value.removeprefix("=")
        else:
            os.environ.pop(name, None)
    sys.path.remove(FOLDER)
    sys.path_importer_cache.pop(FOLDER, None)


def install() -> None:
    hide_launch()
    watcher = Watcher()
    had_atexit = "atexit" in sys.modules
    # Registered first, so it runs last: after the script's threads and its own exit handlers.
    __import__("atexit").register(watcher.at_exit)
    if not had_atexit:
        del sys.modules["atexit"]
    # Now, since `from os import _exit` may come before torch. Every os.exec* calls one of the two.
    for name in ("_exit", "abort"):
        call_first(name, watcher.at_exit)
    for name in ("execv", "execve"):
        call_first(name, watcher.before_exec)
    sys.meta_path.insert(0, watcher)
    if "torch" in sys.modules:  # by a .pth file
        watcher.attach()


if __name__ == "sitecustomize":
    install()
    # The user's takes this one's place. If there is none, `site` expects the ImportError.
    del sys.modules["sitecustomize"]
    __import__("sitecustomize")
