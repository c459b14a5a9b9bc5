"""Runs in the script's interpreter before the script does, and waits for it to import torch.

`launch/script.py` puts this folder on PYTHONPATH. This file takes it off again, puts the
environment back, and hands over to the user's own `sitecustomize`. It leaves no import behind, not
even `__future__` or `typing`, so its annotations are quoted.

The script's Python children run this file too (see `launch/children.py`), and its forks inherit it.
There it attaches only when the process proves to be a rank: a launcher gave it a number,
torch.multiprocessing.spawn runs its function, or it joins a process group. So the workers of a data
loader or a compiler load nothing more.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

    from convscope.launch.job import LaunchedJob

# Set by launch/script.py, which says what they hold.
REQUEST = "CONVSCOPE_LAUNCH_REQUEST"
OWN_PATH = "CONVSCOPE_LAUNCH_PATH"
ON_FAILURE = "CONVSCOPE_LAUNCH_ON_FAILURE"
OUTPUT_FOLDER = "CONVSCOPE_LAUNCH_FOLDER"
ORIGINAL = "CONVSCOPE_LAUNCH_WAS_"
# Set for a child: its rank, or empty if it has been given none.
CHILD = "CONVSCOPE_LAUNCH_CHILD"
# Likewise: the launchers' variables before any wrapper changed them, and see launch/receipts.py.
INHERITED = "CONVSCOPE_LAUNCH_INHERITED"
RECEIPT = "CONVSCOPE_LAUNCH_RECEIPT"

FOLDER = os.path.dirname(__file__)
# A script may use convscope itself. These parts import torch while they are half loaded or hold a
# lock, which is no time to attach, so torch is imported just before them.
NEED_TORCH = tuple(
    f"convscope.{folder}" for folder in ("native", "steps", "blocks", "tuning", "tasks", "advice")
)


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


def load_beside(name: str) -> "Any":
    """A file of `launch/`, with no import of the package and no trace in sys.modules."""
    module = type(sys)(f"convscope.launch.{name}")
    module.__file__ = os.path.join(os.path.dirname(FOLDER), f"{name}.py")
    loader = sys.modules["_frozen_importlib_external"].SourceFileLoader
    loader(module.__name__, module.__file__).exec_module(module)
    return module


def wrap(module: "ModuleType", name: str, wrapper: "Callable[..., object]") -> None:
    """Under the original's name, by which it may be pickled."""
    for attribute in ("__module__", "__name__", "__qualname__", "__doc__"):
        setattr(wrapper, attribute, getattr(getattr(module, name), attribute))
    setattr(module, name, wrapper)


class Watcher:
    """An import finder that finds nothing of its own, and attaches once torch has been executed."""

    def __init__(self) -> None:
        names = (REQUEST, OWN_PATH, ON_FAILURE, OUTPUT_FOLDER)
        self._launch = {name: os.environ.pop(name) for name in names}
        child, inherited = os.environ.pop(CHILD, None), os.environ.pop(INHERITED, "")
        self._receipt = os.environ.pop(RECEIPT, "")
        children, receipts = load_beside("children"), load_beside("receipts")
        self._launchers_values, self._sign = children.launchers_values, receipts.sign
        self._receipts = receipts.Receipts(self._launch[OUTPUT_FOLDER])
        # What a member of a process group starts are its helpers, even if they form a group too.
        self.children = children.Children(
            self._for_child,
            lambda: not self._in_group,
            lambda: None if self._has_torch else self._given_rank,
            self._receipts,
        )
        self._given_rank: int | None = (
            children.given_rank(os.environ, inherited) if inherited else None
        )
        if child and self._given_rank is None:
            self._given_rank = int(child)
        # The process that is to be recorded, or is: a fork or a child may be neither.
        self._owner = os.getpid() if child is None or self._given_rank is not None else None
        self._script = os.getpid() if child is None and self._given_rank is None else None
        self._finding: set[str] = set()
        self._has_torch: bool = False
        self._tried_in: int | None = None
        self._in_group: bool = False
        self._own_imports: Any = None
        self._jobs: dict[
            int, LaunchedJob
        ] = {}  # by process; a fork must not close its parent's blocks

    def find_spec(
        self, name: str, path: "Sequence[str] | None" = None, target: "ModuleType | None" = None
    ) -> "ModuleSpec | None":
        # Other hooks also ask every finder in turn, and so come back here.
        wanted = ("torch", "subprocess", *(NEED_TORCH if self._owner == os.getpid() else ()))
        if self._has_torch or name not in wanted or name in self._finding:
            return None
        self._finding.add(name)
        try:
            finders = [finder for finder in sys.meta_path if hasattr(finder, "find_spec")]
            specs = (finder.find_spec(name, path, target) for finder in finders)
            spec = next(filter(None, specs), None)
        finally:
            self._finding.discard(name)
        if spec and spec.loader:
            calls = {"torch": self.torch_is_loaded, "subprocess": self.children.follow}
            self._call_after_loading(spec.loader, calls.get(name, lambda: __import__("torch")))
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

    def _for_child(
        self, environment: "dict[str, str]", rank: "int | None", receipt: str
    ) -> "dict[str, str]":
        if REQUEST in environment:  # the script is launching one of its own
            return environment
        was = environment.get("PYTHONPATH")
        return {
            **environment,
            **self._launch,
            CHILD: "" if rank is None else str(rank),
            INHERITED: self._launchers_values(environment),
            RECEIPT: receipt or ("" if rank is None else self._receipt),
            "PYTHONPATH": os.pathsep.join(filter(None, (FOLDER, was))),
            ORIGINAL + "PYTHONPATH": "" if was is None else f"={was}",
        }

    def torch_is_loaded(self) -> None:
        if self._has_torch:
            return
        self._has_torch = True
        # A new list, since another thread may be going through the old one.
        sys.meta_path = [finder for finder in sys.meta_path if finder is not self]
        self._watch_spawn()
        self._watch_groups()
        if self._owner == os.getpid():
            self._attach(self._given_rank)

    def _watch_spawn(self) -> None:
        """`_wrap` is what each process of torch.multiprocessing.spawn runs."""
        module = sys.modules.get("torch.multiprocessing.spawn")
        if not module or not (original := getattr(module, "_wrap", None)):
            return

        def run_rank(function: object, index: int, *rest: object) -> object:
            if not self._in_group:
                self._attach(index)
            return original(function, index, *rest)

        wrap(module, "_wrap", run_rank)

    def _watch_groups(self) -> None:
        """Not init_process_group itself, which torch's modules have imported by name."""
        module = sys.modules.get("torch.distributed.distributed_c10d")
        if not module or not (original := getattr(module, "_update_default_pg", None)):
            return

        def set_default_group(group: "Any") -> None:
            original(group)
            is_group = hasattr(group, "rank")
            if is_group and not self._in_group:
                self._attach(group.rank())
            self._in_group = is_group and group.size() > 1
            if self._in_group and (job := self._jobs.get(os.getpid())):
                job.join_group(group.rank())

        wrap(module, "_update_default_pg", set_default_group)

    def _attach(self, child_rank: "int | None") -> None:
        if self._tried_in == os.getpid():
            return
        self._owner = self._tried_in = os.getpid()
        self._sign(self._receipt)
        try:
            self._jobs[os.getpid()] = self._start_job(child_rank)
        except Exception as error:
            if self._launch[ON_FAILURE] != "stop":
                say(f"convscope: cannot attach, so the job goes on unrecorded: {error}")
                return
            say(f"convscope: cannot attach, and the job must not run without its rules: {error}")
            # An exception could be caught, or end only this thread.
            try:
                sys.stdout.flush()
            finally:
                os._exit(1)

    def _start_job(self, child_rank: "int | None") -> "LaunchedJob":
        if self._own_imports:
            self._own_imports.after_fork()
        else:  # by its file, since it is what makes our other imports safe
            own_path = self._launch[OWN_PATH].split(os.pathsep)
            self._own_imports = load_beside("own_imports").OwnImports(own_path)
        with self._own_imports:
            from convscope.launch.job import LaunchedJob
            from convscope.launch.request import Request

            request, kind = Request.from_text(self._launch[REQUEST]), LaunchedJob
            if request.explain:
                from convscope.launch.explained_job import ExplainedJob

                kind = ExplainedJob
            return kind(request, own_imports=self._own_imports, say=say, child_rank=child_rank)

    def at_exit(self) -> None:
        if job := self._jobs.get(os.getpid()):
            job.end()
        elif self._script == os.getpid() and not self._has_torch:
            cause = (
                "another import hook hid torch's import"
                if "torch" in sys.modules
                else "the script did not import torch"
            )
            say(
                f"convscope: {cause}, so nothing was recorded or forced in it; "
                "child processes are left alone, unless they are ranks."
            )

    def _out_of_reach(self) -> str:
        """Whom a wrapper has kept the launch from, in words."""
        if missed := self._receipts.missed_ranks():
            return f"rank {', '.join(map(str, missed))}"
        job = self._jobs.get(os.getpid())
        must_attach = self._launch[ON_FAILURE] == "stop" and self._script == os.getpid()
        if not (must_attach and self.children.started_wrapper) or (job and job.has_rows()):
            return ""
        self.children.started_wrapper = False
        request = __import__("json").loads(self._launch[REQUEST])
        rank_files = load_beside("rank_files")
        if rank_files.may_have_been_written(request["output"], request["launched_at"]):
            return ""
        return "any convolution in what the script started"

    def check_reach(self, *, leaving_now: bool = False) -> None:
        # A traceback says more about why ranks never ran.
        if not (whom := self._out_of_reach()) or hasattr(sys, "last_value"):
            return
        say(
            f"convscope: recording and rules did not reach {whom}. A wrapper must keep the "
            "environment and PYTHONPATH, and start a Python without -E or -I that imports torch. "
            "Or put `convscope run` after the wrapper."
        )
        if self._launch[ON_FAILURE] == "stop":
            ctypes = __import__("ctypes")
            libc = ctypes.CDLL(None)
            if leaving_now:
                libc._exit(1)
            # Once Python has flushed the script's files.
            libc["__cxa_atexit"](libc._exit, ctypes.c_void_p(1), None)

    def before_leaving(self) -> None:
        self.at_exit()
        self.check_reach(leaving_now=True)

    def follow_exec_and_system(self) -> None:
        """Every os.exec* calls execv or execve. An exec may fail, and then the job goes on."""
        execv, execve, system = os.execv, os.execve, os.system

        def environment_for(path: "Any", words: "Any", given: "Any") -> "Any":
            job, is_script = self._jobs.get(os.getpid()), self._script == os.getpid()
            # A script that has convolved has its recording in the file that the next would write.
            is_followed = not self._in_group and not (is_script and job and job.has_rows())
            if job:
                job.save_before_exec(is_followed=is_followed)
            if not is_followed:
                return None
            rank = self._given_rank if self._owner == os.getpid() else None
            ours = self.children.for_exec(path, words, given, rank)
            if is_script and ours and ours.get(CHILD) == "":
                del ours[CHILD]
            return ours

        def our_execv(path: "Any", argv: "Any", /) -> None:
            if ours := environment_for(path, argv, None):
                execve(path, argv, ours)
            execv(path, argv)

        def our_execve(path: "Any", argv: "Any", env: "Any") -> None:
            execve(path, argv, environment_for(path, argv, env) or env)

        def our_system(command: "Any") -> int:
            return system(self.children.for_shell(command))

        replace_in_os("execv", our_execv)
        replace_in_os("execve", our_execve)
        replace_in_os("system", our_system)


def replace_in_os(name: str, wrapper: "Callable[..., object]") -> None:
    if getattr(os, name) in os.supports_fd:
        os.supports_fd.add(wrapper)
    wrap(os, name, wrapper)
    setattr(sys.modules["posix"], name, wrapper)


def call_first(name: str, first: "Callable[[], None]") -> None:
    """Wraps a function of `os` that ends the program without running exit handlers."""
    original = getattr(os, name)

    def wrapper(*arguments: object, **keywords: object) -> object:
        try:
            first()
        finally:
            result = original(*arguments, **keywords)
        return result

    replace_in_os(name, wrapper)


def hide_launch() -> None:
    # A wrapper may have added to a child's path.
    path = [entry for entry in os.environ["PYTHONPATH"].split(os.pathsep) if entry != FOLDER]
    if path and INHERITED in os.environ:
        os.environ[ORIGINAL + "PYTHONPATH"] = f"={os.pathsep.join(path)}"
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
    is_stale = INHERITED in os.environ and not os.path.isdir(os.environ[OUTPUT_FOLDER])
    watcher = Watcher()
    if is_stale:  # a job that a script queued under `explain`, whose folder has gone with it
        return
    had_atexit = "atexit" in sys.modules
    # Registered first, so it runs last: after the script's threads and its own exit handlers.
    for handler in (watcher.check_reach, watcher.at_exit):
        __import__("atexit").register(handler)
    if not had_atexit:
        del sys.modules["atexit"]
    # Now, since `from os import _exit` may come before torch.
    call_first("_exit", watcher.before_leaving)
    call_first("abort", watcher.at_exit)
    watcher.follow_exec_and_system()
    sys.meta_path.insert(0, watcher)
    if "subprocess" in sys.modules:  # by a .pth file
        watcher.children.follow()
    if "torch" in sys.modules:  # likewise
        watcher.torch_is_loaded()


if __name__ == "sitecustomize":
    install()
    # The user's takes this one's place. If there is none, `site` expects the ImportError.
    del sys.modules["sitecustomize"]
    __import__("sitecustomize")
