"""Fingerprints, the place where `diff` says that two runs part, and TF32 told by the results."""

import json
import random
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import convscope
from convscope import Problem
from convscope.rows.fingerprints import Fingerprints
from faulty_kernels import spoilt
from helpers import convolve, flags, net_and_input, random_problem, step, tensors_for

PROBLEM = Problem((3, 8, 41, 37), (8, 8, 3, 3), padding=1)
INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


def by_the_formula(tensor):
    """Saved files hold these, so this must never have to change."""
    flat = tensor.detach().cpu().flatten().clone(memory_format=torch.contiguous_format)
    units = flat.view(INTEGERS[min(flat.element_size(), 4)]).numpy()
    keys = np.arange(len(units), dtype=np.uint32) * np.uint32(0x9E3779B1) + np.uint32(0x7F4A7C15)
    masked = (units.view(f"u{units.itemsize}") ^ keys ^ keys * keys).astype(np.uint64)
    return f"{(masked * masked).sum():016x}"


def taken(row):
    return [Fingerprints.parse(text, row.problem) for text in row.fingerprints]


def laid_out(tensor, rng):
    """The same values in another order of axes, at an odd address, or cut from a larger tensor."""
    order, kind = rng.sample(range(tensor.dim()), tensor.dim()), rng.randrange(4)
    if kind == 0:
        return tensor
    sizes = [tensor.shape[axis] + (kind == 2) * rng.choice([0, 1, 8]) for axis in order]
    block = tensor.new_full([int(np.prod(sizes)) + 1], torch.nan)
    whole = (block[1:] if kind == 3 else block[:-1]).view(sizes).permute(*np.argsort(order))
    return whole[tuple(map(slice, tensor.shape))].copy_(tensor)


def flip(tensor, place, bit):
    tensor.view(INTEGERS[tensor.element_size()])[place] ^= (
        -(1 << bit) if bit == 8 * tensor.element_size() - 1 else 1 << bit
    )


def checked(work, model=None):
    with convscope.record(model, check=True) as recording:
        work()
    return recording


def trained(device, steps=2, seed=0, dropout=0.0, before_step=None, wrap=lambda model: model):
    net, x = net_and_input(device)
    net.block[1] = nn.Dropout(dropout)
    model, optimizer = wrap(net), torch.optim.SGD(net.parameters(), lr=0.1)
    torch.manual_seed(seed)
    with flags(deterministic=True), convscope.record(net, check=True) as recording:
        for number in range(1, steps + 1):
            if before_step:
                before_step(number, net, x)
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()
    return recording


def parting(first, second):
    found = convscope.diff(first, second).to_dict()["divergence"]
    return found and (found["layer"], found["pass"], found["step"], found["cause"])


def words(result):
    return " ".join(str(result).split())


@pytest.mark.both_ends
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16", "float64"])
def test_each_tensor_has_the_formulas_fingerprint_in_any_layout(device, dtype):
    rng = random.Random(dtype)
    in_chunks = [PROBLEM, Problem((2, 16, 8, 32), (24, 16, 1, 1), layout="nhwc")]
    for problem in [*in_chunks * 4, *(random_problem(rng) for _ in range(12))]:
        problem = problem.replace(dtype=dtype)
        x, w, bias, grad = (laid_out(t, rng) for t in tensors_for(problem, device))
        grad = grad[:1, :1].expand_as(grad) if rng.random() < 0.2 else grad
        with convscope.record(check=True) as recording:
            results = step(problem, x, w, bias, grad)
        names = ("input", "weight", "bias", "grad_output", "output", "grad_input", "grad_weight")
        tensors = dict(zip((*names, "grad_bias"), (x, w, bias, grad, *results), strict=True))
        found = [i for r in recording for c in taken(r) for i in (c.operands | c.results).items()]
        assert len(found) == 11
        assert found == [(name, by_the_formula(tensors[name])) for name, _ in found], str(problem)


def test_a_tensor_that_is_read_once_for_two_passes_is_not_taken_for_another(device):
    """These are too large to be read again in any case, and their addresses come round again."""
    weights = [torch.randn(4, 4, 1, 1, device=device, requires_grad=True) for _ in range(2)]
    expected = []
    with convscope.record(check=True) as recording:
        for number in range(4):
            x = torch.randn(1, 4, 520, 512, device=device, requires_grad=True)
            halved = torch.autograd.graph.saved_tensors_hooks(lambda t: t / 2, lambda t: t)
            with halved if number == 3 else torch.enable_grad():
                middle = torch.conv2d(x, weights[0])
                y = torch.conv2d(middle, weights[1])
            grad = torch.randn_like(y)
            inner, *_ = torch.autograd.grad(y, [middle, x, *weights], grad)
            share = 0.5 if number == 3 else 1
            expected += [(middle * share, grad), (x * share, inner)]
    [row] = [row for row in recording if row.pass_ == "backward_filter"]
    assert [tuple(call.operands.values()) for call in taken(row)] == [
        tuple(map(by_the_formula, tensors)) for tensors in expected
    ]


@pytest.mark.parametrize(
    ("width", "at", "cause"), [(8, 2, "inputs"), (512, 1, "inputs"), (512, 2, None)]
)
def test_an_input_that_is_overwritten_unseen_is_not_called_nondeterministic(
    device, width, at, cause
):
    def run(written_at):
        torch.manual_seed(0)
        layer = nn.Conv2d(4, 4, 1, device=device)
        with flags(deterministic=True), convscope.record(check=True) as recording:
            for number in (1, 2):
                y = layer(x := torch.randn(1, 4, 520, width, device=device))
                x.data[0, 0, 0] += number == written_at
                y.sum().backward()
        return recording

    runs = run(None), run(at)
    assert parting(*runs) == ("", "backward_filter", at, cause)
    assert (".data" in words(convscope.diff(*runs))) == (cause is None)


def test_other_threads_and_another_cpu_are_causes(monkeypatch):
    """Whether they change a sum depends on the machine, so here one bit is flipped."""
    tensors, own = tensors_for(PROBLEM, "cpu")[:3], torch.get_num_threads()

    def run(threads, **spoilers):
        with flags(enabled=False), convscope.record(check=True) as recording:
            with spoilt("cpu"):
                convolve(PROBLEM, *tensors)
            torch.set_num_threads(threads)
            with spoilt("cpu", **spoilers):
                convolve(PROBLEM, *tensors)
        torch.set_num_threads(own)
        return recording

    first, spoil = run(own), lambda result: flip(result.view(-1), 0, 0)
    result = convscope.diff(first, run(own + 1, forward=spoil))
    assert (result.divergence.step, result.divergence.cause) == (2, "algorithm")
    assert result.divergence.differences == {"threads": (str(own), str(own + 1))}
    assert "OMP_NUM_THREADS" in words(result)
    monkeypatch.setenv("MKL_CBWR", "AUTO")
    assert list(convscope.diff(first, run(own, forward=spoil)).divergence.differences) == ["cpu"]


def test_a_sum_that_follows_the_strides_is_not_called_nondeterministic():
    problem = Problem((3, 2, 41, 37), (2, 32, 3, 3), transposed=True)
    *tensors, grad = tensors_for(problem, "cpu")
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
        runs = [
            checked(partial(step, problem, *tensors, g)) for g in (grad, grad.mT.contiguous().mT)
        ]
    found = convscope.diff(*runs).divergence
    assert (found.cause, list(found.differences)) == ("algorithm", ["strides"])


def test_no_two_patterns_of_ones_and_zeros_share_a_fingerprint():
    """Changes that cancel in a plain sum, or in one weighted by position, must not cancel here."""
    patterns = (torch.arange(2**12)[:, None] >> torch.arange(12) & 1).half()
    assert len(set(map(by_the_formula, patterns))) == len(patterns)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float64"])
def test_one_flipped_bit_of_one_operand_is_found(device, dtype):
    rng, problem = random.Random(dtype), PROBLEM.replace(dtype=dtype)
    with flags(deterministic=True):
        first = checked(lambda: step(problem, *tensors_for(problem, device)))
        for which, name in [*enumerate(("input", "weight", "bias", "grad_output"))] * 2:
            tensors = tensors_for(problem, device)
            place = tuple(map(rng.randrange, tensors[which].shape))
            flip(tensors[which], place, rng.randrange(8 * tensors[which].element_size()))
            found = convscope.diff(first, checked(lambda t=tensors: step(problem, *t))).divergence
            pass_ = "backward_data" if name == "grad_output" else "forward"
            assert (found.pass_, found.cause, found.tensors) == (pass_, "inputs", [name])


@pytest.mark.parametrize(
    ("part", "pass_", "tensor"),
    [
        ("forward", "forward", "output"),
        ("backward_data", "backward_data", "grad_input"),
        ("backward_filter", "backward_filter", "grad_weight"),
        ("bias", "backward_filter", "grad_bias"),
    ],
)
def test_one_flipped_bit_of_a_result_is_put_down_to_its_own_pass(device, part, pass_, tensor):
    tensors, runs = tensors_for(PROBLEM, device), []
    for spoilers in ({}, {part: lambda result: flip(result.view(-1), -3, 0)}):
        with spoilt(device, **spoilers), flags(enabled=False, deterministic=True):
            runs.append(checked(lambda: step(PROBLEM, *tensors)))
    result = convscope.diff(*runs)
    assert parting(*runs) == (None, pass_, 1, "nondeterministic")
    assert result.divergence.tensors == [tensor] and "no ban helps" in words(result)


def test_equal_runs_agree_through_their_files_and_only_as_far_as_both_went(device, cli):
    trained(device, steps=3).save("long.json")
    trained(device, steps=2).save("short.json")
    data = json.loads(cli("diff", "long.json", "short.json", "--json")[1])
    assert data["divergence"] is None
    assert [data["agreement"][k] for k in ("compared", "equal", "uncompared")] == [22, 22, [11, 0]]
    text = words(cli("diff", "long.json", "short.json")[1])
    assert "22, and all agree" in text and "11 calls of the first recording" in text


def test_dropout_with_another_seed_lies_between_two_layers(device):
    result = convscope.diff(*(trained(device, dropout=0.5, seed=seed) for seed in (0, 1)))
    found = result.to_dict()["divergence"]
    assert (found["layer"], found["step"], found["cause"]) == ("block.2", 1, "inputs")
    assert (found["tensors"], found["last_agreed"]["layer"]) == (["input"], "block.0")
    assert "agreed is at step 1, layer block.0, forward" in words(result)


def test_a_later_step_and_another_ranks_data_are_told_apart(device):
    def nudge(number, net, _):
        if number == 3:
            flip(net.up.weight.data, (1, 1, 1, 1), 0)

    first = trained(device, steps=3)
    nudged = trained(device, steps=4, before_step=nudge)
    assert parting(first, nudged) == ("up", "forward", 3, "inputs")
    text = words(convscope.diff(first, nudged))
    assert "Its weight differs already" in text and "between the two" not in text
    other_rank = trained(device, before_step=lambda _, __, x: x.mul_(2))
    assert parting(first, other_rank) == ("stem", "forward", 1, "inputs")
    assert "the same rank of another run" in words(convscope.diff(first, other_rank))


def test_equal_bits_in_another_shape_are_other_operands():
    x, w = torch.randn(2, 2, 6), torch.randn(2, 2, 1)
    runs = [checked(lambda t=t: torch.conv1d(t, w)) for t in (x, x.view(3, 2, 4))]
    assert convscope.diff(*runs).divergence.differences == {"shape": ("2x2x6", "3x2x4")}


def test_a_checkpoints_extra_calls_shift_nothing(device):
    def recomputed(model):
        return lambda x: checkpoint(model, x, use_reentrant=False)

    result = convscope.diff(trained(device), trained(device, wrap=recomputed))
    assert result.divergence is None and result.agreement.compared == 22
    assert result.agreement.uncompared[1] > 0


@pytest.mark.parametrize("extra", ["reentrant", "validation", "another model"])
def test_extra_steps_in_one_run_shift_nothing_and_hide_nothing(extra):
    def run(extra=None, changes_at=None):
        torch.manual_seed(0)
        shared, other = nn.Conv1d(2, 2, 1), nn.ConvTranspose1d(2, 2, 1)
        net, batches = nn.Sequential(shared, shared), torch.randn(3, 2, 2, 4, requires_grad=True)
        with convscope.record(check=True) as recording:
            for number, x in enumerate(batches):
                with torch.no_grad():
                    shared.bias += number == changes_at
                    if extra != "reentrant" and extra:
                        (net if extra == "validation" else other)(torch.ones(1, 2, 4))
                y = checkpoint(net, x, use_reentrant=True) if extra == "reentrant" else net(x)
                y.sum().backward()
        return recording

    for runs in ((run(), run(extra)), (run(extra), run())):
        result = convscope.diff(*runs)
        assert result.divergence is None and result.agreement.compared == 18
    found = convscope.diff(run(), run(extra, changes_at=2)).divergence
    assert (found.step, found.tensors, found.uncompared_before > 0) == (3, ["bias"], True)


def test_a_last_validation_is_named_beside_a_longer_runs_training():
    def run(steps, last=1.0):
        torch.manual_seed(0)
        layer = nn.Conv1d(1, 1, 1)
        with convscope.record(check=True) as recording:
            for x in torch.randn(9, 1, 1, 4)[:steps]:
                layer(x).sum().backward()
            layer(torch.full((1, 1, 4), last))
        return recording

    result = convscope.diff(run(2), run(4))
    assert result.divergence.step == 3 and "ends with a validation" in words(result)
    result = convscope.diff(run(2), run(2, last=2.0))
    assert result.divergence.step == 3 and "validation" not in words(result)


def test_calls_in_another_order_are_called_that():
    layer, xs = nn.Conv1d(1, 1, 1).requires_grad_(False), torch.randn(3, 1, 1, 4)

    def text(*orders):
        runs = [checked(lambda o=order: [layer(xs[i]) for i in o]) for order in orders]
        assert parting(*runs) == ("", "forward", 2, "inputs")
        return words(convscope.diff(*runs))

    assert "in another order" in text([0, 1, 2], [0, 2, 1])
    assert "in another order" not in text([0, 0, 0], [0, 1, 0, 0])


def test_a_result_of_another_size_is_not_called_nondeterministic():
    x, w = torch.randn(1, 2, 5), torch.randn(2, 2, 3)
    runs = [checked(lambda n=n: torch.conv_transpose1d(x, w, None, 2, 0, n)) for n in (0, 1)]
    result = convscope.diff(*runs)
    assert result.divergence is None and result.agreement.uncompared == (1, 1)


def test_compiled_code_that_runs_the_same_kernels_agrees_with_eager_code():
    compiled = trained("cpu", wrap=lambda model: torch.compile(model, backend="aot_eager"))
    result = convscope.diff(trained("cpu"), compiled)
    assert all(row.compiled for row in compiled)
    assert result.divergence is None and result.agreement.compared == 22


def test_another_algorithm_is_named_and_the_printed_option_pins_it(device):
    first = trained(device)
    with convscope.force("route:direct", layers="block.2", passes="forward"):
        second = trained(device)
    result = convscope.diff(second, first)
    assert parting(second, first) == ("block.2", "forward", 1, "algorithm")
    option, rule = result.divergence.options
    assert f"{option} {rule}" in words(result)
    assert ("convscope tune" in words(result)) == (device != "cpu")
    algorithm, layer, passes = rule.split("@")
    with convscope.force(algorithm, layers=layer, passes=passes):
        assert parting(second, trained(device)) is None


def test_a_recording_stays_small_and_claims_nothing_past_its_fingerprints():
    layer, x = nn.Conv1d(1, 1, 1), torch.ones(1, 1, 4)

    @torch.no_grad()
    def run(changes_at):
        return checked(lambda: [layer(x + (number == changes_at)) for number in range(1, 201)])

    first = run(None)
    assert len(first[0].fingerprints) == 32
    assert parting(first, run(32)) == ("", "forward", 32, "inputs")
    result = convscope.diff(first, run(33))
    assert result.divergence is None and result.agreement.uncompared == (168, 168)
    assert "They came after the first steps" in words(result)

    def one_endless_step():
        layer(x)
        for _ in range(17_000):
            torch.conv1d(x, x)

    assert sum(len(row.fingerprints) for row in checked(one_endless_step)) == 16_384


def test_a_recording_without_checks_is_not_said_to_agree():
    x = torch.ones(1, 1, 4)
    with convscope.record() as plain:
        torch.conv1d(x, x)
    result = convscope.diff(checked(lambda: torch.conv1d(x, x)), plain)
    assert result.divergence is None and result.agreement.compared == 0
    assert len(plain) == 1 and "the second recording has no fingerprints" in words(result)
    assert "agree" not in words(result)


def cut(tensor, rounding):
    return ((tensor.view(torch.int32) + rounding) & -(2**13)).view(torch.float32)


@pytest.mark.parametrize("rounding", [0, 2**12], ids=["truncated", "rounded"])
def test_tf32_is_told_by_the_results_and_not_by_the_flag(device, rounding):
    x, w, bias, _ = tensors_for(PROBLEM, device)
    model = nn.Sequential(nn.Conv2d(8, 8, 3, padding=1, device=device))
    model[0].load_state_dict({"weight": w, "bias": bias})
    operands = cut(x, rounding), cut(w, rounding), bias
    in_tf32 = convolve(PROBLEM, *(tensor.double() for tensor in operands))
    with spoilt(device):
        exact = checked(lambda: model(x), model)
    with spoilt(device, forward=lambda y: y.copy_(in_tf32)):
        rough = checked(lambda: model(x), model)
    assert exact[0].problem.allow_tf32 and exact[0].check.tf32 is False and "TF32" not in str(exact)
    assert rough[0].check.tf32 and 1e-4 < rough[0].check.error < 1e-3
    assert "ok, TF32" in str(rough) and f"{rough[0].check.error:.1e}, in layer 0" in words(rough)
    found = convscope.diff(rough, exact).divergence
    assert (found.cause, found.differences) == ("algorithm", {"precision": ("TF32", "float32")})

    on_a_gpu = replace(rough, convolutions=[replace(rough[0], device="cuda:0")])
    assert "  --ban tf32@0" in on_a_gpu.summary()
    with spoilt(device):  # operands that TF32 holds exactly cannot tell
        assert checked(lambda: convolve(PROBLEM, *operands))[0].check.tf32 is None


def test_a_ban_on_tf32_overrules_a_route_that_needs_it(device):
    x, w, *_ = tensors_for(PROBLEM, device)
    with convscope.force("route:implicit_gemm"), convscope.record(check=True) as recording:
        convolve(PROBLEM, x, w)
        with convscope.ban("tf32"):
            convolve(PROBLEM, x, w)
            convolve(PROBLEM, x.half(), w.half())
    assert [row.chosen for row in recording] == ["forced", "ban", "forced"]
    assert recording[1].check.tf32 is False


def test_plain_float32_is_never_taken_for_tf32(device):
    rng = random.Random(2)
    for _ in range(40):
        problem = random_problem(rng)
        x, w, bias, grad = tensors_for(problem, device)
        tensors = x.abs() * rng.choice([1, 1e-20]), w, bias * rng.choice([0, 1, 1e4]), grad
        with flags(tf32=False):
            recording = checked(lambda p=problem, t=tensors: step(p, *t))
        assert not any(row.check.tf32 for row in recording), str(problem)
