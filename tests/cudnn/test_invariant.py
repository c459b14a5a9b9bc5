"""Picks that give a sample the same bits in any batch, and picks at other addresses."""

import pytest
import torch
from torch import nn

import convscope
from convscope import AlgorithmId, Pick, Picks, Problem
from convscope.bench.invariance import batch_variance
from faulty_kernels import spoilt
from helpers import convolve, picks_for, ran, tensors_for

PROBLEM = Problem((4, 6, 9, 9), (8, 6, 3, 3), padding=1)
NATIVE = AlgorithmId("native")


def variance(device, problem=PROBLEM, algorithm=NATIVE):
    return batch_variance(problem, algorithm, (1, 8, 2, 3, 5), torch.device(device))


def nudge(tensor):
    tensor.view(torch.int32).add_(1)


def test_one_bit_that_depends_on_the_batch_or_the_position_is_found(device):
    with spoilt(device):
        assert variance(device) is None
    with spoilt(device, forward=lambda y: len(y) == 5 and nudge(y[4, 7, 8, 8:])):
        assert variance(device).endswith("a batch of 5")
    with spoilt(device, forward=lambda y: len(y) == 8 and nudge(y[7])):
        assert variance(device).endswith("its position")
    assert variance(device, algorithm=AlgorithmId("route:split_batch_2/native")) == (
        "it cannot run a batch of 1"
    )


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("transposed", [False, True])
def test_the_test_data_shows_the_order_of_a_sum_through_a_half_type(dtype, transposed):
    from convscope.bench.invariance import _operands

    weight = (126, 2, 1) if transposed else (4, 63, 1)
    problem = Problem((1, 126, 2), weight, groups=2, dtype=dtype, transposed=transposed)
    x, w, _ = _operands(problem, 1, torch.device("cpu"))
    exact = convolve(problem, x.double(), w.double())
    assert not exact[:, 1::2].any() and exact[:, ::2].all()
    terms = x[0, :63, 0].float() * (w[:63, 1, 0] if transposed else w[1, :, 0]).float()
    assert sum(terms).to(x.dtype) != sum(terms[torch.arange(63) * 5 % 63]).to(x.dtype)


def model_on(device):
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 16, 3), nn.ReLU(), nn.Conv2d(16, 16, 3, groups=16), nn.Conv2d(16, 24, 1)
    return nn.Sequential(*layers).to(device)


def test_tuned_picks_give_a_sample_the_same_bits_in_any_batch(device, tmp_path):
    model, x = model_on(device), torch.randn(12, 3, 9, 9, device=device)
    with torch.no_grad(), convscope.record(model) as recording:
        model(x[:6]), model(x[:2])
    path, options = tmp_path / "picks.json", {"batch_invariant": True, "device": device}
    picks = convscope.tune(recording, output=path, max_batch=12, **options)
    assert {(p.problem.input[0], p.batches) for p in picks} == {(6, (1, 12))}
    assert picks.account.startswith("Of 3 problems: 3 tuned. Of ")  # and compiled code's forms
    assert all(p.fastest_us <= p.time_us for p in picks) and "1-12" in str(picks)

    with torch.no_grad(), convscope.apply(path, strict=True):
        whole = model(x)
        for start, size in [(0, 1), (7, 1), (3, 2), (5, 7), (1, 11)]:  # at odd addresses too
            assert torch.equal(model(x[start : start + size]), whole[start : start + size])

    saved = path.read_text()
    convscope.tune(recording, output=path, max_batch=8, **options)
    with pytest.warns(UserWarning, match="batch-invariant picks for them"):
        convscope.tune(recording, output=path, device=device)
    assert path.read_text() == saved


def test_a_pick_for_any_batch_comes_first_and_outlives_an_exact_one(device, tmp_path):
    held = Pick(PROBLEM, "route:direct", batches=(1, 8))
    picks_for(device, held).save(tmp_path / "picks.json")
    picks_for(device, Pick(PROBLEM, "native")).save(tmp_path / "picks.json")
    assert len(Picks.load(tmp_path / "picks.json")) == 2
    x, w, *_ = tensors_for(PROBLEM, device)
    with convscope.apply(tmp_path / "picks.json"), convscope.record() as recording:
        for batch in (x, x[:1], x.repeat(9, 1, 1, 1), x[..., :8]):
            convolve(PROBLEM, batch, w)
    assert [row.algorithm == "route:direct" for row in recording] == [True, True, True, False]


@pytest.mark.parametrize(("tuned_at", "offset"), [(32, 1), (32, 2), ((32, 4), 0), ((32, 8), 1)])
def test_a_pick_holds_for_a_weight_at_another_address(device, tuned_at, offset):
    """FSDP makes each weight a view into one flat parameter."""
    x, w, *_ = tensors_for(PROBLEM, device)
    view = w.new_empty(w.numel() + offset)[offset:].view_as(w).copy_(w)
    picks = picks_for(device, Pick(PROBLEM.replace(alignment=tuned_at), "route:direct"))
    with convscope.apply(picks, strict=True), convscope.record() as recording:
        result = convolve(PROBLEM, x, view)
    assert ran(recording, "chosen") == {(None, "forward"): "pick"}
    torch.testing.assert_close(result, convolve(PROBLEM, x.double(), w.double()).float())


def test_options_that_contradict_it_are_refused(cli):
    shape = ["--input", "2,3,8,8", "--weight", "4,3,3,3", "--device", "cpu"]
    for options in (
        ["--max-batch", 8],
        ["--batch-invariant", "--max-batch", 1],
        ["--batch-invariant", "--freeze"],
    ):
        status, _, errors = cli("tune", *shape, *options)
        assert status == 2 and "invariant" in errors
