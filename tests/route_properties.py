"""What every route must do, on seeded random shapes. The listing says where each applies."""

import contextlib
import json
import random

import torch

import convscope
from convscope import AlgorithmId
from convscope.values.problem import PASSES
from convscope.values.routes import CONFIGS_TRIED, ROUTES
from helpers import assert_close, flags, native_bench, random_problem, reference, step, tensors_for

MOST_DRAWS = 20_000


def varied_problem(rng, device):
    """Some routes need a large batch, an even width or whole vectors of channels."""
    dtypes = ["float32", "float32", "float64"] + ["float16", "bfloat16"] * (device == "cuda")
    problem = random_problem(rng, dtype=rng.choice(dtypes), allow_tf32=rng.random() < 0.6)
    (batch, channels, *sides), (first, second, *taps) = problem.input, problem.weight
    wider = 4 if rng.random() < 0.1 else 1
    batch = rng.randint(32, 40) if rng.random() < 0.1 else batch
    sides[-1] = rng.choice([4, 12, 48]) if rng.random() < 0.2 else sides[-1]
    with contextlib.suppress(ValueError):
        problem = problem.replace(
            input=(batch, channels * wider, *sides), weight=(first * wider, second * wider, *taps)
        )
    return problem


def listed(route, problem):
    """Its configurations, around PyTorch's own kernel if it hands a convolution on."""
    others = [name for name in ROUTES if name != route.route]
    bench = native_bench(problem, "cpu")
    listing = json.loads(
        bench.candidates(legacy=False, route_engines=CONFIGS_TRIED, without=others)
    )
    ids = (AlgorithmId(entry["id"]) for entry in listing["candidates"] if entry["allowed"])
    return [algorithm for algorithm in ids if algorithm.without_inner == route]


def as_pytorch_runs(problem, device):
    """Its three passes. PyTorch takes some channels-last tensors for contiguous ones."""
    with flags(tf32=problem.allow_tf32), convscope.record() as recording:
        step(problem, *tensors_for(problem, device))
    layouts = {row.problem.pass_: row.problem.layout for row in recording}
    return [problem.replace(pass_=name, bias=True, layout=layouts[name]) for name in PASSES]


def cases(route, device, count):
    """Problems, each with an id and the passes for which that is listed."""
    rng = random.Random(route)
    for _ in range(MOST_DRAWS):
        problem, passes = varied_problem(rng, device), {}
        each = [problem.replace(pass_=name, bias=True) for name in PASSES]
        if problem.layout != "contiguous" and any(listed(route, one) for one in each):
            each = as_pytorch_runs(problem, device)
        for one in each:
            for algorithm in listed(route, one):
                passes.setdefault(algorithm, []).append(one.pass_)
        yield from ((problem, *entry) for entry in passes.items())
        if not (count := count - bool(passes)):
            return
    raise AssertionError(f"{route} applies to too few of these problems")


def assert_returns_what_pytorch_would(device, problem, algorithm, passes):
    selector = algorithm.partition("/")[0]  # on a GPU, cuDNN runs the inner convolution
    tensors = tensors_for(problem, device)
    with flags(tf32=problem.allow_tf32):
        stock = step(problem, *tensors)
        with convscope.record() as recording, convscope.force(selector, passes=passes):
            results = step(problem, *tensors)
    forced = [row.algorithm.partition("/")[0] for row in recording if row.chosen == "forced"]
    assert forced == [selector] * len(passes)
    assert_close(problem, results, reference(problem, tensors))
    for ours, theirs in zip(results, stock, strict=True):
        assert (ours.dtype, ours.storage_offset(), ours.data_ptr() % 64) == (theirs.dtype, 0, 0)
        assert ours.untyped_storage().nbytes() == ours.nbytes
        # The stride of an axis of size 1 means nothing, and PyTorch's backends differ on it.
        pairs = zip(ours.shape, ours.stride(), theirs.stride(), strict=True)
        assert all(size == 1 or a == b for size, a, b in pairs), str(problem)


def results_and_reach(problem, device, rng):
    """Each pass's result with NaN in one operand, and where a sum of marks says that it belongs."""
    clean = tensors_for(problem, device)
    x, w, bias, grad = (tensor.clone() for tensor in clean)
    for tensor in (x, grad):  # the far corner is often out of every window's reach
        tensor[(-1,) * x.dim()] = tensor[tuple(map(rng.randrange, tensor.shape))] = torch.nan

    def passes(x, w, bias, grad, clean_x, clean_grad):
        # Only the one that the filter moves over: PyTorch multiplies the other by the padding.
        operands = (clean_x, w, bias, grad) if problem.transposed else (x, w, bias, clean_grad)
        return [*step(problem, x, w, bias, grad)[:2], step(problem, *operands)[2]]

    marks = [tensor.isnan().cpu().double().contiguous() for tensor in (x, w, bias, grad)]
    marks[1] += 1
    sums = passes(*marks, torch.ones_like(marks[0]), torch.ones_like(marks[3]))
    return lambda: passes(x, w, bias, grad, clean[0], clean[3]), [total > 0.5 for total in sums]


def assert_a_nan_reaches_as_far_as_admitted(device, some_cases):
    rng, admitted, spread = random.Random(0), False, False
    for problem, algorithm, passes in some_cases:
        run, reach = results_and_reach(problem, device, rng)
        # The id ends in `native`: cuDNN's own FFT and Winograd spread it too.
        with (
            convscope.record() as recording,
            convscope.force(algorithm, passes=passes, check=False),
        ):
            results = run()
        notes = {row.problem.pass_: row.notes for row in recording}
        for name in passes:
            seen, expected = results[PASSES.index(name)].isnan().cpu(), reach[PASSES.index(name)]
            assert (seen >= expected).all(), (name, str(problem))
            admits, exact = "spreads_nan_and_inf" in notes[name], torch.equal(seen, expected)
            assert admits or exact, (name, str(problem))
            admitted, spread = admitted or admits, spread or not exact
    assert spread == admitted
