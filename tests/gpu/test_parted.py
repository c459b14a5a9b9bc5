"""Where two runs part, and TF32, on cuDNN's own algorithms."""

import contextlib
import re

import pytest
import torch
from torch import nn

import convscope
from convscope import Problem
from helpers import convolve, eligible_engines, flags, offers, step, tensors_for
from zoo import Job

PROBLEM = Problem((16, 32, 40, 40), (32, 32, 3, 3), padding=1)


def trained(steps=2, seed=0, dropout=0.0, **settings):
    torch.manual_seed(0)
    first, second, third = (nn.Conv2d(32, 32, 3, padding=1) for _ in range(3))
    model = nn.Sequential(first, nn.ReLU(), second, nn.Dropout(dropout), third).cuda()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    x = tensors_for(PROBLEM, "cuda")[0]
    torch.manual_seed(seed)
    with flags(**settings), convscope.record(model, check=True) as recording:
        for _ in range(steps):
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()
    return recording


def parting(result):
    found = result.to_dict()["divergence"]
    return found and (found["layer"], found["pass"], found["step"], found["cause"])


@contextlib.contextmanager
def given(options):
    """What `convscope run` does with them."""
    with contextlib.ExitStack() as blocks:
        for option, rule in zip(options[::2], options[1::2], strict=True):
            algorithm, layer, passes = [*rule.split("@"), None][:3]
            block = {"--ban": convscope.ban, "--force": convscope.force}[option]
            blocks.enter_context(block(algorithm, layers=layer, passes=passes))
        yield


def test_a_nondeterministic_filter_gradient_is_named_and_its_ban_works_and_is_priced(cli):
    varying = {"layers": "2", "passes": "backward_filter"}
    with convscope.ban("nondeterministic"), convscope.force("legacy:ALGO_0", **varying):
        first, second = trained(), trained()
        result = convscope.diff(first, second)
        assert parting(result) == ("2", "backward_filter", 1, "nondeterministic"), result
        assert result.divergence.options == ["--ban", "nondeterministic@2@backward_filter"]
        with given(result.divergence.options):
            assert parting(convscope.diff(trained(), trained())) is None
    first.save("first.json")
    second.save("second.json")
    status, out, err = cli("diff", "first.json", "second.json", "--measure")
    assert status == 0 and re.search(r"Measured, the ban costs .* take [\d.]+ [mu]s", out), err


def test_a_changed_pick_is_named_and_pinned():
    problem = PROBLEM.replace(deterministic=True, allow_tf32=False)
    settings = {"deterministic": True, "tf32": False}
    first = trained(**settings)
    x, w, *_ = tensors_for(problem, "cuda")
    with flags(**settings):
        usual = convolve(problem, x, w)
        for engine in eligible_engines(problem, 20):
            with convscope.force(engine, check=False):
                if not torch.equal(convolve(problem, x, w), usual):
                    break
    with convscope.force(engine, layers="2"):
        result = convscope.diff(first, trained(**settings))
        assert parting(result) == ("2", "forward", 1, "algorithm"), result
        assert result.divergence.differences == {"algorithm": (first[1].algorithm, engine)}
        with given(result.divergence.options):
            assert parting(convscope.diff(first, trained(**settings))) is None


def test_tf32_against_exact_float32_is_named_and_the_ban_moves_it_on():
    exact = trained(deterministic=True, tf32=False)
    result = convscope.diff(trained(deterministic=True), exact)
    assert parting(result) == ("0", "forward", 1, "algorithm"), result
    assert result.divergence.differences["precision"] == ("TF32", "float32")
    with given(result.divergence.options):
        assert convscope.diff(trained(deterministic=True), exact).divergence.layer == "2"


def test_dropout_with_another_seed_is_put_between_its_layers():
    result = convscope.diff(*(trained(seed=n, dropout=0.1, deterministic=True) for n in (1, 2)))
    assert parting(result) == ("4", "forward", 1, "inputs"), result
    assert result.divergence.last_agreed.layer == "2"


def test_two_deterministic_runs_of_resnet_agree_and_one_flipped_bit_parts_them():
    def run(flipped_in=None):
        torch.manual_seed(0)
        job, steps = Job("resnet50", batch=16), []

        def flip(_, inputs):
            steps.append(None)
            if len(steps) == flipped_in:
                inputs[0].data.view(torch.int16)[11, 37, 50, 3] ^= 1

        job.model.layer1[2].conv2.register_forward_pre_hook(flip)
        with flags(deterministic=True), convscope.record(job.model, check=True) as recording:
            for _ in range(3):
                job.optimizer.zero_grad()
                with torch.autocast("cuda", torch.bfloat16):
                    loss = job.model(job.batch).float().square().mean()
                loss.backward()
                job.optimizer.step()
        return recording

    first = run()
    result = convscope.diff(first, run())
    assert parting(result) is None, result
    assert (result.agreement.equal, result.agreement.uncompared) == (3 * 158, (0, 0))
    assert parting(convscope.diff(first, run(2))) == ("layer1.2.conv2", "forward", 2, "inputs")


def test_a_graphs_replays_are_not_said_to_agree():
    x, w, *_ = tensors_for(PROBLEM, "cuda")

    def run(scale):
        static, graph, side = x.clone(), torch.cuda.CUDAGraph(), torch.cuda.Stream()
        torch.cuda.synchronize()
        with flags(deterministic=True), convscope.record(check=True) as recording:
            with torch.cuda.stream(side):
                convolve(PROBLEM, static, w)
            with torch.cuda.graph(graph, stream=side):
                convolve(PROBLEM, static, w)
            static.mul_(scale)
            graph.replay()
        return recording

    result = convscope.diff(run(1), run(2))
    assert (result.agreement.compared, result.agreement.uncompared) == (1, (1, 1))
    assert "CUDA graph" in " ".join(str(result).split())


@pytest.mark.parametrize("pass_", ["forward", "backward_data", "backward_filter"])
def test_an_engine_is_said_to_run_in_tf32_only_if_its_result_is_that_far_off(pass_):
    problem = PROBLEM.replace(pass_=pass_)
    place = {"forward": 0, "backward_data": 1, "backward_filter": 2}[pass_]
    tensors = tensors_for(problem, "cuda")
    truth = step(problem, *(tensor.double() for tensor in tensors))[place]
    notes = {entry["id"]: entry["notes"] for entry in offers(problem, "cuda", 0)}
    told = set()
    for engine in [*eligible_engines(problem, 16), "native"]:
        forcing = convscope.force(engine, passes=pass_, check=False)
        with forcing, convscope.record(check=True) as recording:
            result = step(problem, *tensors)[place]
        [check] = [row.check for row in recording if row.pass_ == pass_]
        error = ((result - truth).norm() / truth.norm()).item()
        if check.tf32 is not None or not {"winograd", "fft"} & {*notes.get(engine, ())}:
            assert check.tf32 == (error > 1e-4), (engine, error)
        told.add(check.tf32)
    assert told >= {True, False}


@pytest.mark.parametrize(
    "algorithm", [None, "tf32", "route:matmul", "legacy:IMPLICIT_PRECOMP_GEMM"]
)
def test_a_ban_on_tf32_keeps_one_layer_from_it_whatever_was_to_run(algorithm):
    model = nn.Sequential(*(nn.Conv2d(256, 256, 1, bias=False) for _ in range(2))).cuda()
    x = torch.randn(8, 256, 32, 32, device="cuda")
    with (
        convscope.force(algorithm) if algorithm else contextlib.nullcontext(),
        convscope.ban("tf32", model=model, layers="1"),
        convscope.record(model, check=True) as recording,
        torch.no_grad(),
    ):
        model(x)
    assert recording[1].check.tf32 is False and recording[1].check.error < 1e-5
    if algorithm != "legacy:IMPLICIT_PRECOMP_GEMM":  # which may do without
        assert recording[0].check.tf32 and "  --ban tf32@0" in recording.summary()


def test_a_ban_on_tf32_reaches_pytorchs_own_kernels_and_leaves_other_types_alone():
    x, w, *_ = tensors_for(PROBLEM, "cuda")
    torch.set_float32_matmul_precision("high")
    try:
        with flags(enabled=False), convscope.record(check=True) as recording:
            convolve(PROBLEM, x, w)
            with convscope.ban("tf32"):
                convolve(PROBLEM, x, w)
    finally:
        torch.set_float32_matmul_precision("highest")
    assert [row.check.tf32 for row in recording] == [True, False]
    with convscope.ban("tf32"), convscope.record() as recording:
        convolve(PROBLEM, x.half(), w.half())
    assert recording[0].chosen != "ban" and "tensor_core" in recording[0].notes
