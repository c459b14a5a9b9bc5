"""record(check=True), on real tensors. Only the faults are made up."""

import itertools
import json
import random

import pytest
import torch
from torch import nn

import convscope
from convscope import Problem, Recording
from convscope.values.problem import PASSES
from faulty_kernels import spoilt
from helpers import (
    convolve,
    flags,
    net_and_input,
    python,
    random_problem,
    step,
    tensors_for,
)

# Far more elements than are sampled, but for the filter.
PROBLEM = Problem((3, 6, 41, 37), (8, 6, 3, 3), padding=1)
DTYPES = ["float32", "float16", "bfloat16", "float64"]


def checked(problem, tensors):
    with convscope.record(check=True) as recording:
        step(problem, *tensors)
    return recording


def verdicts(recording):
    return {row.pass_: row.check.verdict for row in recording}


def only(**others):
    return dict.fromkeys(PASSES, "ok") | others


def summary(recording):
    return " ".join(recording.summary())


def with_gaps(tensor, rng):
    """The same values at an odd address, in another order of axes, or with holes between them."""
    kind = rng.randrange(4)
    if kind == 0:
        return tensor.new_empty(tensor.numel() + 1)[1:].view(tensor.shape).copy_(tensor)
    if kind == 1:
        return tensor.transpose(0, -1).contiguous().transpose(0, -1)
    return torch.stack([tensor, tensor * torch.nan], -1)[..., 0] if kind == 2 else tensor


@pytest.mark.parametrize("dtype", DTYPES)
def test_right_results_are_ok_on_any_shape_and_strides(device, dtype):
    rng = random.Random(dtype)
    for _ in range(25):
        problem = random_problem(rng, dtype=dtype, allow_tf32=rng.random() < 0.5)
        with flags(tf32=problem.allow_tf32):
            recording = checked(problem, [with_gaps(t, rng) for t in tensors_for(problem, device)])
        assert verdicts(recording) == only(), (str(problem), summary(recording))


def test_a_nan_is_inherited_and_not_lost_on_any_shape(device):
    rng = random.Random(1)
    for _ in range(40):
        problem, place = random_problem(rng, dtype="float64"), rng.randrange(4)
        tensors = [with_gaps(tensor, rng) for tensor in tensors_for(problem, device)]
        spot = tuple(map(rng.randrange, tensors[place].shape))
        tensors[place][spot] = rng.choice([torch.nan, torch.inf, -torch.inf])
        name = ("input", "weight", "bias", "grad_output")[place]
        readers = [(0, 2), (0, 1), (0,), (1, 2)][place]
        for row in checked(problem, tensors):
            reads_it = PASSES.index(row.pass_) in readers
            expected = ("inherited", (name,)) if reads_it else ("ok", ())
            assert (row.check.verdict, row.check.non_finite) == expected, str(problem)


@pytest.mark.parametrize("pass_", PASSES)
@pytest.mark.parametrize(
    ("dtype", "size"),
    [("float32", 1), ("float32", 1e-15), ("float32", 1e15), ("bfloat16", 1e-12), ("float16", 3e-3)],
)
def test_a_wrong_result_is_found_in_its_own_pass_at_any_scale(device, pass_, dtype, size):
    problem = PROBLEM.replace(dtype=dtype)
    x, w, bias, grad = (tensor * size for tensor in tensors_for(problem, device))
    with spoilt(device, **{pass_: lambda result: result.mul_(1.3)}):
        recording = checked(problem, (x, w, bias * size, grad))
    assert verdicts(recording) == only(**{pass_: "wrong"})
    assert next(r.check.error for r in recording if r.pass_ == pass_) == pytest.approx(0.3, 0.25)


@pytest.mark.parametrize("corner", [(0, 0, 0, 0), (-1, -1, -1, -1), (0, -1, 0, -1), (-1, 0, -1, 0)])
def test_one_wrong_corner_is_found(device, corner):
    with spoilt(device, forward=lambda y: y[corner].add_(10)):
        assert verdicts(checked(PROBLEM, tensors_for(PROBLEM, device))) == only(forward="wrong")


def test_the_bias_is_held_to_account_and_hides_nothing(device):
    x, w, bias, grad = tensors_for(PROBLEM, device)
    with spoilt(device, forward=lambda y: y.sub_(bias.view(-1, 1, 1))):
        assert verdicts(checked(PROBLEM, (x, w, bias, grad))) == only(forward="wrong")
    with spoilt(device, forward=lambda y: y.fill_(1e4)):
        assert verdicts(checked(PROBLEM, (x, w, bias * 0 + 1e4, grad))) == only(forward="wrong")
    with spoilt(device, bias=lambda gradient: gradient.neg_()):
        recording = checked(PROBLEM, (x, w, bias, grad))
    assert verdicts(recording) == only(backward_filter="wrong")
    assert recording[2].check.in_bias_gradient and "--ban" not in summary(recording)


@pytest.mark.parametrize("algorithm", ["native", "route:fft", "route:direct"])
def test_cancellation_and_sparse_or_flat_data_raise_no_alarm(device, algorithm):
    problem = PROBLEM.replace(input=(3, 2, 41, 37), weight=(4, 2, 7, 7))
    x, w, bias, grad = tensors_for(problem, device)
    one_hot = torch.zeros_like(grad)
    one_hot[1, 2, 20, 20] = 1e6
    edges = w - w.mean((2, 3), keepdim=True)
    for tensors in [
        (x * 0 + 1000.1, edges, bias * 0, grad - grad.mean((0, 2, 3), keepdim=True)),
        (x.relu() ** 8, w, bias * 1e6, one_hot),
        (x * 0, w * 0, bias, grad * 0),
    ]:
        with convscope.force(algorithm, check=False):
            recording = checked(problem, tensors)
        assert verdicts(recording) == only(), summary(recording)


@pytest.mark.parametrize("dtype", DTYPES)
def test_one_made_up_nan_is_found_in_any_call_and_at_any_place(device, dtype):
    problem = PROBLEM.replace(dtype=dtype, weight=(7, 6, 3, 3))  # which leaves an odd tail
    x, w, *_ = tensors_for(problem, device)
    places = iter([None, None, 0, None, 4099, 20001, -1, -2, None])

    def spoil(y):
        if (place := next(places)) is not None:
            y.view(-1)[place] = torch.nan if place % 2 else -torch.inf

    with spoilt(device, forward=spoil), convscope.record(check=True) as recording:
        for _ in range(9):
            convolve(problem, x, w)
    check = recording[0].check
    assert (check.verdict, check.step, check.count) == ("wrong", 3, 5)
    assert "NaN or Inf where the true result is finite" in check.detail


@pytest.mark.parametrize("clean_calls", [0, 3])
@pytest.mark.parametrize("pass_", PASSES)
def test_one_lost_inf_is_wrong(device, pass_, clean_calls):
    problem = PROBLEM.replace(stride=2, dtype="float16")
    x, w, bias, grad = tensors = tensors_for(problem, device)
    lose = {pass_: lambda result: result.masked_fill_(result == -torch.inf, 0)}
    with spoilt(device, **lose), convscope.record(check=True) as recording:
        for _ in range(clean_calls):
            step(problem, *tensors)
        (x if pass_ == "forward" else grad)[1, 2, 9, 7] = -torch.inf
        step(problem, x, w, bias, grad)
    [row] = [row for row in recording if row.check.verdict == "wrong"]
    assert (row.pass_, row.check.step) == (pass_, clean_calls + 1)
    assert "finite numbers where" in row.check.detail


def test_an_overflow_is_told_from_one_that_was_lost(device):
    problem = PROBLEM.replace(dtype="float16")
    x, w, bias, grad = tensors_for(problem, device)
    tensors = x * 200, w * 50, bias, grad * 1e-3
    with spoilt(device):
        recording = checked(problem, tensors)
    assert verdicts(recording) == only(forward="overflow")
    assert "First NaN or Inf: step 1, forward" in summary(recording)
    with spoilt(device, forward=lambda y: y.mul_(y > -6e4).nan_to_num_(0, torch.inf)):
        assert verdicts(checked(problem, (x * 200, w * 200, bias, grad * 1e-3))) == only(
            forward="wrong"
        )


def test_a_row_is_checked_again_now_and_then_and_when_its_algorithm_changes(device):
    x, w, *_ = tensors_for(PROBLEM, device)
    calls = itertools.count()
    with (
        spoilt(device, forward=lambda y: next(calls) > 10 and y.mul_(2)),
        convscope.record(check=True) as recording,
    ):
        for _ in range(120):
            convolve(PROBLEM, x, w).sum().item()  # so that its verdict is in before the next
        with convscope.force("route:direct"):
            convolve(PROBLEM, x, w)
    stock, route = (row.check for row in recording)
    assert stock.verdict == "wrong" and 10 < stock.step <= 60 and stock.count == 121 - stock.step
    assert stock.sampled == stock.count + 1
    assert (route.verdict, route.sampled) == ("ok", 1)


def test_a_first_call_on_zeros_does_not_count_as_the_full_check(device):
    x, w, *_ = tensors_for(PROBLEM, device)
    with spoilt(device, forward=lambda y: y.mul_(2)), convscope.record(check=True) as recording:
        convolve(PROBLEM, x * 0, w).sum().item()
        convolve(PROBLEM, x, w)
    assert (recording[0].check.verdict, recording[0].check.step) == ("wrong", 2)


def test_the_summary_follows_the_order_of_execution(device, tmp_path):
    model, x = net_and_input(device)
    calls = itertools.count(1)
    with (
        spoilt(device, backward_data=lambda g: next(calls) == 3 and g.view(-1)[5].fill_(torch.nan)),
        convscope.record(model, check=True) as recording,
    ):
        for _ in range(3):
            model(x).sum().backward()
    text = summary(recording)
    assert "First wrong result: step 2, layer block.2, backward_data" in text
    assert "First NaN" not in text  # what it passed on is no second culprit
    stem = next(r.check for r in recording if (r.layer, r.pass_) == ("stem", "backward_filter"))
    assert (stem.verdict, stem.step, stem.count) == ("inherited", 2, 1)

    recording.save(tmp_path / "run.json")
    assert Recording.load(tmp_path / "run.json") == recording
    rows = json.loads((tmp_path / "run.json").read_text())["convolutions"]
    assert {row["check"]["verdict"] for row in rows} == {"ok", "inherited", "wrong"}
    assert "WRONG x1" in str(recording) and ",wrong," in recording.to_csv()


def test_a_worse_verdict_does_not_hide_where_the_trouble_began(device):
    model = nn.Sequential(nn.Conv1d(2, 2, 3), nn.Conv1d(2, 2, 3)).to(device).half()
    nn.init.ones_(model[0].weight)
    x = torch.ones(1, 2, 9, device=device).half()
    with torch.no_grad(), convscope.record(model, check=True) as recording:
        for scale in (1, torch.nan, 6e4):
            model(x * scale)
    check = recording[0].check
    assert [(c.verdict, c.step) for c in (check, *check.milder)] == [
        ("overflow", 3),
        ("inherited", 2),
    ]
    assert "First NaN or Inf: step 2, layer 0" in summary(recording)


@pytest.mark.parametrize("skips", [True, False])
def test_overflows_of_loss_scaling_are_reported_calmly(device, skips):
    model, x = net_and_input(device)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    scaler = torch.amp.GradScaler(device, 2.0**24, backoff_factor=0.1, enabled=skips)
    with convscope.record(model, check=True) as recording:
        for _ in range(5):
            optimizer.zero_grad()
            with torch.autocast(device, torch.float16):
                loss = model(x).float().mean() * (1 if skips else 2.0**24)
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
    text = summary(recording)
    assert "overflow" in verdicts(recording).values() or "inherited" in text
    assert "wrong" not in text
    assert ("on purpose" in text, "First NaN or Inf: step 1" in text) == (skips, not skips)


@pytest.mark.parametrize(("dtype", "steps"), [(torch.float16, 40), (torch.bfloat16, 2)])
def test_a_loss_that_is_always_nan_is_not_put_down_to_loss_scaling(device, dtype, steps):
    model, x = net_and_input(device)
    with convscope.record(model, check=True) as recording:
        for _ in range(steps):
            with torch.autocast(device, dtype):
                (model(x).float() * torch.nan).mean().backward()
    text = summary(recording)
    assert "First NaN or Inf: step 1, layer up" in text and "look at the loss, and" in text


def test_the_job_keeps_its_values_and_its_random_state(device):
    def job():
        model, x = net_and_input(device)
        with flags(deterministic=True):
            model(x).square().sum().backward()
        return [*(p.grad for p in model.parameters()), torch.rand(3), torch.rand(3, device=device)]

    plain = job()
    with convscope.record(check=True) as recording:
        assert all(map(torch.equal, plain, job()))
        assert {row.check.verdict for row in recording} == {"ok"}  # while it is open, too


def test_what_is_not_checked_is_null_and_says_why():
    with convscope.record(check=True) as recording:
        torch.conv1d(torch.ones(0, 1, 5), torch.ones(1, 1, 3))
        torch.conv1d(torch.ones(1, 1, 5).long(), torch.ones(1, 1, 3).long())
    assert [(row.check, row.unchecked) for row in recording] == [(None, "its batch was empty")]
    assert recording.notes == ["1 calls had type Long, and are not listed or checked."]
    with convscope.record() as recording:
        torch.conv1d(torch.ones(1, 1, 5), torch.ones(1, 1, 3))
    assert recording.to_dict()["convolutions"][0]["check"] is None
    assert "check" not in str(recording)


# PyTorch's slow CPU kernel adds each sample's share in bfloat16, and really stalls.
STALLING = Problem((1024, 4, 4, 4), (4, 4, 3, 3), padding=1, dtype="bfloat16")


def stall(folder):
    x, w, bias, grad = tensors_for(STALLING, "cpu")
    with (
        torch.backends.mkldnn.flags(enabled=False, allow_tf32=None),
        convscope.record(check=True, save_fault=folder) as recording,
    ):
        step(STALLING, x.relu(), w, bias, grad * 0.1 + 0.3)
    return recording, x.relu()


def test_a_real_fault_is_saved_replayed_and_reproduced(tmp_path, cli):
    from safetensors.torch import load_file

    recording, x = stall(tmp_path / "faults")
    saved = tmp_path / "faults" / "fault-1"
    assert verdicts(recording) == only(backward_filter="wrong")
    assert recording.notes[1].strip() == f"convscope find {saved}"
    assert torch.equal(load_file(saved / "tensors.safetensors")["input"], x)

    status, output, _ = cli("find", saved, "--algorithm", "native,route:direct", "--json")
    found = {c["id"]: c for c in json.loads(output)["results"][0]["candidates"]}
    assert (status, found["native"]["status"], found["route:direct"]["status"]) == (
        0,
        "wrong",
        "ok",
    )
    assert found["native"]["detail"].startswith("on the saved tensors")

    assert "convscope" not in (saved / "reproduce.py").read_text()
    done = python(saved / "reproduce.py", env={"PYTHONPATH": ""})
    assert done.returncode == 1 and "Relative error against float64: 0." in done.stdout, done.stderr

    stall(tmp_path / "faults")
    assert sorted(path.name for path in saved.parent.iterdir()) == ["fault-1", "fault-2"]


def test_the_script_passes_where_pytorch_is_right_and_needs_no_tensors(tmp_path, monkeypatch):
    monkeypatch.setattr("convscope.blocks.checks.MOST_TENSOR_BYTES", 1000)
    problem = PROBLEM.replace(layout="channels_last")
    with (
        spoilt("cpu", forward=lambda y: y.neg_()),
        convscope.record(check=True, save_fault=tmp_path) as recording,
    ):
        convolve(problem, *tensors_for(problem, "cpu")[:3])
    assert "tensors are not saved" in recording.notes[0]
    done = python(tmp_path / "fault-1" / "reproduce.py", forked=True)
    assert done.returncode == 0 and "these are random" in done.stdout, done.stderr


def test_a_damaged_fault_or_a_bad_folder_gets_a_clear_error(tmp_path):
    stall(tmp_path)
    path = tmp_path / "fault-1" / "tensors.safetensors"
    whole = path.read_bytes()
    for damaged in (whole[:-1], whole[:40], b"", b"\xff" * 99, whole.replace(b"BF16", b"F16 ")):
        path.write_bytes(damaged)
        with pytest.raises(convscope.InputError, match="damaged"):
            convscope.find(path)
    with pytest.raises(convscope.InputError, match="is not a folder"):
        convscope.record(check=True, save_fault=path / "below").__enter__()
    with pytest.raises(convscope.InputError, match="needs check"):
        convscope.record(save_fault=tmp_path).__enter__()
