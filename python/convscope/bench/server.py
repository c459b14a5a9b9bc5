"""The worker process, which serves a local bench to its parent.

PyTorch's flags are global, its plan caches cannot be cleared, and a faulty engine poisons the CUDA
context. Here none of that touches the user's process.
"""

from __future__ import annotations

import contextlib
import dataclasses
import os
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor

import msgspec
import torch

from convscope.bench import wire
from convscope.bench.local import LocalBench
from convscope.bench.protocol import Bench, Failed, Listing, ShortOfMemory, decode, encode
from convscope.errors import Error
from convscope.native import driver, extension
from convscope.native.flags import Flags
from convscope.values.environment import Environment
from convscope.values.problem import Problem, as_text_fields
from convscope.values.routes import CONFIGS_TRIED, ROUTES, Trait, has_trait

NO_GPU = (
    "No GPU was found, and running algorithms needs one. Listing does not: "
    "try `convscope list --gpu h200`, or run `convscope doctor`."
)
MOST_MEMORY_KEPT = 256 * 2**20
# Half the cores are left alone, since a call's host time is being measured.
COMPILERS = min(len(os.sched_getaffinity(0)) // 2, 8)

MakeBench = Callable[[Problem, int, Flags, Environment], Bench]
TWO_STEPS = (
    "The GPU is in exclusive-process mode, so nothing can be timed while a job or another command "
    "is using it. Take two steps: save a recording, as with `convscope run -o run.json SCRIPT`, "
    "and once that has ended give run.json to `convscope tune`, `compare` or `find`."
)


def start_gpu(device: int) -> tuple[str, str]:
    """Makes it current. Returns its name and its uuid."""
    if not torch.cuda.is_available():
        raise Error(NO_GPU)
    if device >= torch.cuda.device_count():
        raise Error(f"There is no GPU {device}: torch sees {torch.cuda.device_count()}.")
    try:
        torch.cuda.set_device(device)
        torch.empty(1, device="cuda")
    except RuntimeError as error:
        reason = str(error).partition("\n")[0]
        advice = f"\n{TWO_STEPS}" if driver.is_exclusive(device) else ""
        message = f"The worker process cannot use GPU {device}: {reason}{advice}"
        raise Error(message) from None
    properties = torch.cuda.get_device_properties(device)
    return properties.name, str(properties.uuid)


class Server:
    def __init__(self, device: int, make_bench: MakeBench) -> None:
        self._device = device  # negative for the CPU
        self._make_bench = make_bench
        self._environment = Environment()
        self._bench: Bench | None = None
        self._compilers: ThreadPoolExecutor | None = None
        self._setup: tuple[dict[str, str], Flags] | None = None

    def _greet(self) -> wire.Greeting:
        doubts = tuple(extension.module.policy_doubts())
        name, uuid = start_gpu(self._device) if self._device >= 0 else ("cpu", "cpu")
        hardware = driver.hardware_of(name) if self._device >= 0 else None
        self._environment = dataclasses.replace(extension.environment(name), hardware=hardware)
        return wire.Greeting(self._environment, uuid, doubts, driver.is_exclusive(self._device))

    def _compile_ahead(self, fields: dict[str, str], without: Iterable[str]) -> None:
        if self._device >= 0 and COMPILERS:
            self._compilers = self._compilers or ThreadPoolExecutor(COMPILERS)
            arguments = extension.module.Problem(fields), CONFIGS_TRIED, list(without), self._device
            self._compilers.submit(extension.module.compile_ahead, *arguments)

    def _compile_listed(self, problem: Problem, listing: Listing) -> None:
        """Side by side, and while cuDNN's engines are timed, where nobody has prepared for it."""
        tiled = [offer.id for offer in listing.candidates if has_trait(offer.id, Trait.TILES)]
        for algorithm in tiled[:CONFIGS_TRIED]:
            self._compile_ahead(as_text_fields(problem), ROUTES.keys() - {algorithm.route})

    def _release(self) -> None:
        if self._compilers:
            self._compilers.shutdown(wait=False, cancel_futures=True)
            self._compilers = None
        self._setup = self._bench = None
        if torch.cuda.memory_reserved() > MOST_MEMORY_KEPT:
            torch.cuda.empty_cache()

    def _ask(self, request: wire.Ask) -> object:
        if (request.problem, request.flags) != self._setup:
            self._setup = self._bench = None  # frees the old tensors first
            problem = Problem.from_dict(request.problem)
            self._bench = self._make_bench(problem, self._device, request.flags, self._environment)
            self._setup = request.problem, request.flags
        types = wire.types_of(request.method)
        arguments: dict[str, object] = {
            k: decode(bytes(v), types[k]) for k, v in request.arguments.items()
        }
        result = getattr(self._bench, request.method)(**arguments)
        if self._bench and isinstance(result, Listing):
            self._compile_listed(self._bench.problem, result)
        return result

    def answer(self, request: wire.Request) -> wire.Reply:
        result: object = None
        try:
            if isinstance(request, wire.Ask):
                result = self._ask(request)
            elif isinstance(request, wire.Prepare):
                for fields, without in request.problems:
                    self._compile_ahead(fields, without)
            elif isinstance(request, wire.Hello):
                result = self._greet()
            else:
                self._release()
            return wire.Answer(msgspec.Raw(encode(result)))
        except Failed as failure:
            return wire.Failure(failure.status, failure.detail, isinstance(failure, ShortOfMemory))
        except Error as error:
            return wire.Breakdown(str(error))
        except Exception as error:
            place = traceback.extract_tb(error.__traceback__)[-1]
            reason = str(error).partition("\n")[0]
            return wire.Breakdown(
                f"convscope itself failed in its worker, which is a bug: {type(error).__name__}: "
                f"{reason} ({os.path.basename(place.filename)}, line {place.lineno})"
            )


def _leave_with_parent(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(1)
    os._exit(1)


def serve(make_bench: MakeBench = LocalBench) -> None:
    descriptor, device, parent = map(int, sys.argv[1:4])
    signal.pthread_sigmask(signal.SIG_SETMASK, [])  # the thread that started it may block them all
    threading.Thread(target=_leave_with_parent, args=(parent,), daemon=True).start()
    server = Server(device, make_bench)
    channel = socket.socket(fileno=descriptor)
    requests = msgspec.json.Decoder(wire.Request)
    with contextlib.suppress(TimeoutError, ConnectionError):
        for line in channel.makefile("rb"):
            channel.sendall(encode(server.answer(requests.decode(line))) + b"\n")
            # Not before the first request, which waits for the parent to compile the extension.
            channel.settimeout(wire.IDLE_SECONDS)
    os._exit(0)  # destroying plans at exit has crashed cuDNN


if __name__ == "__main__":
    serve()
