"""A worker in which chosen algorithms crash, hang or fail their check. The rest is real."""

import os
import signal
import time

from convscope.bench import server


def fault(algorithm):
    faults = dict(item.split(">") for item in os.environ["FAULTS"].split())
    return next((kind for name, kind in faults.items() if algorithm.startswith(name)), None)


class FaultyServer(server.Server):
    def time(self, algorithm, **options):
        if fault(algorithm) == "crash":
            os.kill(os.getpid(), signal.SIGSEGV)
        if fault(algorithm) == "hang":
            time.sleep(600)
        if fault(algorithm) == "poison":
            import torch

            torch.zeros(1, device="cuda")[torch.tensor([5], device="cuda")].item()
        if fault(algorithm) == "wrong":
            return {"samples_us": [0.01], "host_us": 0.01}
        return super().time(algorithm, **options)

    def check(self, algorithm):
        if fault(algorithm) == "wrong":
            return {"error": 1.0, "fault": "made wrong"}
        return super().check(algorithm)


server.serve(FaultyServer)
