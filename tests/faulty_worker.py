"""A worker in which chosen algorithms meet a fault when they are timed. The rest is real."""

import os
import signal
import time
from pathlib import Path

import torch

from convscope.bench import server
from convscope.bench.local import LocalBench, _failing_as_the_algorithm
from convscope.bench.protocol import CheckReply, ShortOfMemory, Timing


def fault(algorithm):
    faults = dict(item.split(">") for item in os.environ["FAULTS"].split())
    return next((kind for name, kind in faults.items() if algorithm.startswith(name)), None)


class FaultyBench(LocalBench):
    @_failing_as_the_algorithm
    def time(self, *, algorithm, sampling):
        kind = fault(algorithm)
        if kind == "crash":
            os.kill(os.getpid(), signal.SIGSEGV)
        if kind == "killed_once" and not (mark := Path(os.environ["FAULT_MARK"])).exists():
            mark.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        if kind == "hang":
            time.sleep(600)
        if kind == "poison":
            torch.zeros(1, device="cuda")[torch.tensor([5], device="cuda")].item()
        if kind == "short":
            raise ShortOfMemory("out of memory")
        if kind == "bug":
            raise RuntimeError("made up")
        if kind == "wrong":
            return Timing((0.01,), 0.01)
        return super().time(algorithm=algorithm, sampling=sampling)

    def check(self, *, algorithm):
        if fault(algorithm) == "wrong":
            return CheckReply(1.0, "made wrong")
        return super().check(algorithm=algorithm)


server.serve(FaultyBench)
