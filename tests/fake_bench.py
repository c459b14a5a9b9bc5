"""A bench with made-up timings."""

from convscope import AlgorithmId, Environment, Knob, Problem, Status
from convscope.bench.protocol import (
    Built,
    CheckReply,
    EngineOffer,
    Failed,
    Listing,
    Offer,
    OutOfTime,
    Timing,
)


class FakeBench:
    """Algorithms in cuDNN's order: each a time, or a dict with time, host, notes, fate..."""

    def __init__(self, algorithms, groups=1, backend="cudnn", problem=None, gpu=None):
        self.algorithms = {
            AlgorithmId(k): v if isinstance(v, dict) else {"time": v} for k, v in algorithms.items()
        }
        self.problem = problem or Problem((1, groups, 1), (groups, 1, 1), groups=groups)
        self.environment, self.backend = Environment(gpu), backend
        self.troubles, self.log = [], []

    def _spec(self, operation, name):
        self.log.append((operation, name))
        if name not in self.algorithms:
            raise Failed(Status.REFUSED, "not supported")
        return self.algorithms[name]

    def candidates(self, *, legacy, route_engines, without):
        offers = [
            Offer(
                name,
                tuple(spec.get("notes", ())),
                (("A", place),) if name.is_cudnn else (),
                allowed=spec.get("allowed", True),
            )
            for place, (name, spec) in enumerate(self.algorithms.items(), 1)
            if spec.get("listed", True) and not (name.route or "").startswith(without)
        ]
        return Listing(self.backend, tuple(offers))

    def engines(self):
        return (EngineOffer(AlgorithmId("eng1"), knobs=(Knob(2, 0, 3, 1),)),)

    def renew(self):
        for spec in self.algorithms.values():
            spec["time"] = spec.get("afresh", spec["time"])

    def build(self, *, selector):
        name = selector.pattern or next(iter(self.algorithms))
        spec = self._spec("build", name)
        return Built(name, tuple(spec.get("notes", ())), spec.get("workspace", 0))

    def check(self, *, algorithm):
        spec = self._spec("check", algorithm)
        fate = spec.get("fate")
        notes = ("loses_nan_or_inf",) if fate == "loses" else ()
        return CheckReply(spec.get("error", 0.0), "off" if fate == "wrong" else None, notes)

    def batch_variance(self, *, algorithm, batches):
        return "it varies" if self._spec("batches", algorithm).get("varies") else None

    def time(self, *, algorithm, sampling):
        spec = self._spec("time", algorithm)
        if spec.get("fate") in ("hung", "crashed"):
            raise Failed(Status(spec["fate"]), "made up")
        if spec.get("fate") == "late":
            raise OutOfTime
        if wait := spec.pop("first_wait", None):
            return Timing((wait,), 0)
        return Timing(
            (spec.pop("lucky_first", spec["time"]),) * sampling.samples, spec.get("host", 1)
        )

    def built(self):
        return {name for operation, name in self.log if operation == "build"}
