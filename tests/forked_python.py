"""`python` for jobs and workers, without the seconds that importing torch takes.

One server imports torch, and forks for each command. `command()` starts a small process that hands
the fork its files, folder and environment, and shares its fate: each dies as the other does.

A bare fork has imported nothing of convscope's. It starts `sitecustomize` as `site` would, and ends
as any interpreter does.
"""

import atexit
import contextlib
import json
import os
import runpy
import signal
import socket
import sys
import threading

SERVER = "import forked_python as f; f.run(*f.serve({0}, bare={1}), bare={1})"


def command(bare=False):
    """In place of [sys.executable]. A script, -c or -m may follow."""
    if (variable := "FORKED_PYTHON_" + ("BARE" if bare else "SERVER")) not in os.environ:
        import shutil
        import subprocess
        import tempfile

        folder = tempfile.mkdtemp()
        with socket.create_server(address := f"{folder}/server", family=socket.AF_UNIX) as listener:
            server = subprocess.Popen(
                [sys.executable, "-c", SERVER.format(listener.fileno(), bare)],
                pass_fds=[listener.fileno()],
                stdin=subprocess.PIPE,
                cwd=folder,
                # CUDA's own answer to whether there is a GPU would spoil the forks.
                env=os.environ | {"PYTORCH_NVML_BASED_CUDA_CHECK": "1"},
            )
        os.environ[variable] = address
        atexit.register(shutil.rmtree, folder)
        atexit.register(lambda: (server.kill(), server.communicate()))
    return [sys.executable, "-I", "-S", __file__, os.environ[variable]]


def worker():
    """For client.COMMAND."""
    return [*command(), "-m", "convscope.bench.server"]


def _execute(first, *rest):
    sys.argv = [*rest] if first in ("-c", "-m") else [first, *rest]
    if first == "-c":
        exec(rest[0], {"__name__": "__main__"})
    elif first == "-m":
        runpy.run_module(rest[0], run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(os.path.abspath(first), run_name="__main__")


def run(request, files, bare):
    for number, file in zip(request["files"], files, strict=True):
        os.dup2(file, number)
        os.close(file)
    os.chdir(request["folder"])
    os.environ.clear()
    os.environ.update(request["environment"])
    if bare:
        sys.path[:1] = [request["folder"], *os.environ["PYTHONPATH"].split(os.pathsep)]
        sys.modules.pop("sitecustomize", None)
        with contextlib.suppress(ImportError):
            import sitecustomize  # noqa: F401
        return _execute(*request["arguments"])
    os.getppid = lambda: request["parent"]  # a worker leaves when that changes
    status = 0
    try:
        _execute(*request["arguments"])
    except SystemExit as leaving:
        status = leaving.code or 0
        if isinstance(status, str):
            print(status, file=sys.stderr)
            status = 1
    except BaseException:
        sys.excepthook(*sys.exc_info())
        status = 1
    atexit._run_exitfuncs()
    sys.stdout.flush()
    os._exit(status)


def _look_after(connection):
    """Returns only in the fork."""
    import fcntl

    _, received, _, _ = socket.recv_fds(connection, 1, 16)
    request = json.loads(connection.makefile().readline())
    if not (child := os.fork()):
        connection.close()
        above = max(request["files"]) + 1
        files = [fcntl.fcntl(file, fcntl.F_DUPFD, above) for file in received]
        for file in received:
            os.close(file)
        return request, files
    for file in received:
        os.close(file)

    def kill_when_closed():
        connection.recv(1)
        with contextlib.suppress(ProcessLookupError):  # it has usually ended by itself
            os.kill(child, signal.SIGKILL)

    threading.Thread(target=kill_when_closed, daemon=True).start()
    with contextlib.suppress(OSError):
        connection.sendall(b"%d" % os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    os._exit(0)


def serve(descriptor, bare):
    """Returns in each fork, with what it is to run."""
    import gc
    import select
    import warnings

    for name in ["torch"] if bare else ["convscope.bench.server", "convscope.tuning.auto.block"]:
        __import__(name)
    gc.freeze()  # or a fork's first full collection would copy all of torch's objects
    warnings.filterwarnings("ignore", ".*use of fork", DeprecationWarning)
    listener = socket.socket(fileno=descriptor)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
        with listener.accept()[0] as connection:
            if not os.fork():
                listener.close()
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                return _look_after(connection)
    os._exit(0)


def _stand_for_the_fork():
    files = [int(name) for name in os.listdir("/proc/self/fd")]
    files = [file for file in files if os.path.lexists(f"/proc/self/fd/{file}")]
    request = {
        "files": files,
        "folder": os.getcwd(),
        "environment": dict(os.environ),
        "parent": os.getppid(),
        "arguments": sys.argv[2:],
    }
    connection = socket.socket(socket.AF_UNIX)
    connection.connect(sys.argv[1])
    socket.send_fds(connection, [b"."], files)
    connection.sendall(json.dumps(request).encode() + b"\n")
    status = int(connection.recv(8))
    if status < 0:
        with contextlib.suppress(OSError):  # as for SIGKILL
            signal.signal(-status, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, [])
        os.kill(os.getpid(), -status)
    os._exit(status)


if __name__ == "__main__":
    _stand_for_the_fork()
