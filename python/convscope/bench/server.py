"""The worker process. It answers one JSON line with one JSON line.

PyTorch's flags are global, its plan caches cannot be cleared, and a faulty engine poisons the CUDA
context. Here none of that touches the user's process.
"""

from __future__ import annotations

import json
import os
import socket
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from convscope.bench import measures
from convscope.bench.protocol import IDLE_SECONDS, LONGEST_RUN_US, PYTORCH
from convscope.errors import Error
from convscope.native import extension
from convscope.values import ids, schema
from convscope.values.problem import Problem

NO_GPU = (
    "No GPU was found, and running algorithms needs one. Listing does not: "
    "try `convscope list --gpu h200`, or run `convscope doctor`."
)
CALL_TIMING_US = 20_000
MOST_MEMORY_KEPT = 256 * 2**20


class Server:
    def __init__(self, device: int) -> None:
        self.device = device  # negative for the CPU
        self.problem: Any = None
        self.bench: Any = None

    def hello(self) -> dict[str, Any]:
        self.native = extension.load()
        if self.device < 0:
            return {"environment": schema.to_data(extension.environment("cpu")), "uuid": "cpu"}
        if not torch.cuda.is_available():
            raise Error(NO_GPU)
        if self.device >= torch.cuda.device_count():
            raise Error(f"There is no GPU {self.device}: torch sees {torch.cuda.device_count()}.")
        torch.cuda.set_device(self.device)
        properties = torch.cuda.get_device_properties(self.device)
        torch.empty(1, device="cuda")
        environment = schema.to_data(extension.environment(properties.name))
        return {"environment": environment, "uuid": str(properties.uuid)}

    def select(self, data: dict[str, Any]) -> None:
        if data == self.problem:
            return
        self.problem = self.bench = None  # frees the old tensors first
        problem = Problem.from_dict(data)
        torch.backends.cudnn.deterministic = problem.deterministic
        torch.backends.cudnn.conv.fp32_precision = "tf32" if problem.allow_tf32 else "ieee"  # type: ignore[attr-defined]
        self.bench = self.native.Bench(extension.native_problem(problem), self.device)
        self.problem = data

    def release(self) -> None:
        self.problem = self.bench = None
        if torch.cuda.memory_reserved() > MOST_MEMORY_KEPT:
            torch.cuda.empty_cache()

    def candidates(self, legacy: bool, route_engines: int) -> dict[str, Any]:
        return {"backend": self.bench.backend(), **self.bench.candidates(legacy, route_engines)}

    def engines(self) -> Any:
        return self.bench.engines()

    def build(self, selector: str) -> Any:
        return self.bench.build(selector)

    def check(self, algorithm: str) -> Any:
        return self.bench.check(algorithm)

    def time(
        self,
        algorithm: str,
        samples: int,
        budget_us: float,
        cold: bool = False,
        give_up_us: float = LONGEST_RUN_US,
        lose_interest_us: float = LONGEST_RUN_US,
        estimate_us: float = 0,
    ) -> Any:
        """See TimerOptions in csrc/core/timer.h."""
        return self.bench.time(
            algorithm, samples, budget_us, cold, give_up_us, lose_interest_us, estimate_us
        )

    def memory(self, algorithm: str) -> int | None:
        """What a route or native kernel holds at its peak, beyond its result."""
        if self.device < 0 or ids.AlgorithmId(algorithm).is_cudnn:
            return None
        return measures.peak_memory(
            lambda: self.bench.run(algorithm, 1), Problem.from_dict(self.problem)
        )

    def legacy_find(self, workspace: int) -> Any:
        free, _ = torch.cuda.mem_get_info()
        return self.bench.legacy_find(min(workspace, free // 2))

    def observe(self, benchmark: bool, limit: int, timed: bool) -> dict[str, Any]:
        """What PyTorch really picks. A new thread has an empty plan cache."""
        native = extension.attached()
        torch.backends.cudnn.benchmark = benchmark
        torch.backends.cudnn.benchmark_limit = limit

        def first_call() -> dict[str, Any]:
            if self.device >= 0:
                torch.cuda.set_device(self.device)
            recorder = native.Recorder({}, None, None, False, False, False, False)
            recorder.open()
            try:
                self.bench.run(PYTORCH, 1)
            finally:
                recorder.close()
            row: dict[str, Any] = recorder.snapshot()["convolutions"][0]
            if timed:
                once = self.bench.run(PYTORCH, 1)
                times = min(int(CALL_TIMING_US / once), 200)
                row["call_us"] = self.bench.run(PYTORCH, times) if times > 1 else once
            return row

        with ThreadPoolExecutor(1) as fresh:
            return fresh.submit(first_call).result()

    def kernels(self, algorithm: str) -> list[dict[str, Any]]:
        return measures.kernels_of(lambda times: self.bench.run(algorithm, times))

    def ceilings(self, dtype: str, allow_tf32: bool) -> dict[str, float]:
        return measures.ceilings(dtype, allow_tf32)

    def properties(self) -> Any:
        return json.loads(self.native.device_properties_json(self.device))

    def _healthy(self) -> bool:
        try:
            if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
                torch.cuda.synchronize()
        except RuntimeError:
            return False
        return True

    def answer(self, request: dict[str, Any]) -> dict[str, Any]:
        try:
            if request["problem"]:
                self.select(request["problem"])
            return {"result": getattr(self, request["operation"])(**request["arguments"])}
        except Error as error:
            return {"status": "error", "detail": str(error)}
        except (RuntimeError, MemoryError, self.native.Refused) as error:
            detail = str(error).partition("\n")[0]
            if "out of memory" in detail:
                detail = "out of memory"
            return {"status": "refused" if self._healthy() else "crashed", "detail": detail}


def _leave_with_parent(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(1)
    os._exit(1)


def serve(server_class: type[Server] = Server) -> None:
    descriptor, device, parent = map(int, sys.argv[1:4])
    threading.Thread(target=_leave_with_parent, args=(parent,), daemon=True).start()
    server = server_class(device)
    channel = socket.socket(fileno=descriptor)
    channel.settimeout(IDLE_SECONDS)
    try:
        for line in channel.makefile("rb"):
            channel.sendall(json.dumps(server.answer(json.loads(line))).encode() + b"\n")
    except (TimeoutError, ConnectionError):
        pass
    os._exit(0)  # destroying plans at exit has crashed cuDNN


if __name__ == "__main__":
    serve()
