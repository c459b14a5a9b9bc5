"""Picks at sizes that were never tuned, through the real dispatcher."""

import contextlib
import random

import pytest
import torch

import convscope
from convscope import Pick, Picks, Problem
from convscope.tuning.attempt import Attempt
from convscope.values.problem import PASSES
from faulty_kernels import spoilt
from helpers import (
    assert_close,
    convolve,
    flags,
    picks_for,
    reference,
    run_code,
    step,
    tensors_for,
)
from launching import launch

BATCH, SPACE = "route:split_batch_2/native", "route:split_space_2/native"


def at(height, width=12, batch=4, **fields):
    return Problem((batch, 4, height, width), (4, 4, 3, 3), padding=1, **fields)


def tuned(problem, algorithm=BATCH, lead=2.0, **fields):
    fields = {"source": "tune effort=normal"} | fields
    return Pick(problem, algorithm, time_us=10, heuristic_us=10 * lead, **fields)


def truth(problem, tensors):
    with convscope.force("native"):  # so that the picks around it do not see these calls
        return reference(problem, tensors)


def row_at(problem, device):
    tensors = tensors_for(problem, device)
    with convscope.record() as recording:
        for _ in range(2):
            output = convolve(problem, *tensors[:3])
    assert torch.allclose(output.cpu().double(), truth(problem, tensors)[0], atol=0.05)
    [row] = recording
    return row


def source_height(problem, device):
    return row_at(problem, device).borrowed_from[2:3]


def test_the_exact_pick_comes_first_and_then_the_nearest_size_within_reach(device):
    picks = picks_for(device, tuned(at(10)), tuned(at(40), SPACE), tuned(at(200), "native", 1.1))
    with convscope.apply(picks, nearby=True) as applied:
        exact, small, large = (row_at(at(height), device) for height in (10, 19, 21))
        assert (exact.chosen, exact.borrowed_from) == ("pick", ())
        assert (small.chosen, small.algorithm, small.borrowed_from) == (
            "nearby",
            BATCH,
            at(10).input,
        )
        assert (large.algorithm, large.borrowed_from) == (SPACE, at(40).input)
        assert source_height(at(10, batch=16), device) == (10,)
        unseen = [at(10, batch=17), at(120), at(19, stride=2), at(19, dtype="float64")]
        assert [source_height(problem, device) for problem in unseen] == [()] * 4
    assert set(applied.unseen) == set(unseen)
    with convscope.apply(picks):
        assert source_height(at(19), device) == ()


def test_a_layers_own_pick_serves_nearby_sizes_of_that_layer_alone(device):
    model = torch.nn.Sequential(*(torch.nn.Conv2d(4, 4, 3, padding=1) for _ in range(2))).to(device)
    picks = picks_for(device, tuned(at(10)), tuned(at(10), SPACE, layer="1"))
    with convscope.apply(picks, nearby=True), convscope.record() as recording:
        model(torch.randn(at(11).input, device=device))
    assert [(row.layer, row.algorithm) for row in recording] == [("0", BATCH), ("1", SPACE)]
    assert "nearby from 4x4x10x12" in " ".join(recording._tables()[0].rows[0])


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_every_pass_is_right_at_nearby_sizes(device, rank):
    rng = random.Random(rank)
    home = Problem((4, 2, *[8] * rank), (3, 2, *[3] * rank), stride=2, padding=1)
    picks = picks_for(device, *(tuned(home.replace(pass_=name)) for name in PASSES))
    with convscope.apply(picks, nearby=True, strict=True), convscope.record() as recording:
        for _ in range(4):
            problem = home.replace(input=(rng.choice([3, 5]), 2, *rng.choices([7, 9, 10], k=rank)))
            tensors = tensors_for(problem, device)
            assert_close(problem, step(problem, *tensors), truth(problem, tensors))
    assert {r.problem.pass_ for r in recording if r.chosen == "nearby"} == set(PASSES)


def test_a_refusal_moves_on_and_is_told_in_the_recording(device, recwarn):
    with convscope.apply(picks_for(device, tuned(at(10, batch=2))), nearby=True) as applied:
        row = row_at(at(10, batch=1), device)
    assert row.chosen == "unseen" and applied.share == 0
    assert (
        row.calls == 2
        and not row.borrowed_from
        and f"{BATCH} was not used at this size" in row.reason
    )
    assert applied.unseen == [at(10, batch=1)]
    assert ["0 of 2 calls had a pick" in str(w.message) for w in recwarn] == [True]


@pytest.mark.parametrize("ban_is_outside", [False, True])
def test_a_nearby_pick_yields_to_every_ban(device, ban_is_outside):
    blocks = [convscope.apply(picks_for(device, tuned(at(10))), nearby=True)]
    blocks.insert(0 if ban_is_outside else 1, convscope.ban("route:split_batch_2"))
    with contextlib.ExitStack() as stack:
        for block in blocks:
            stack.enter_context(block)
        row = row_at(at(11), device)
    assert row.algorithm != BATCH and "is banned" in row.reason


def test_determinism_and_the_spread_of_a_nan_are_kept_to(device):
    with convscope.apply(picks_for(device, tuned(at(10))), nearby=True), flags(deterministic=True):
        assert source_height(at(11), device) == ()
    for source, serves in [("", False), (" allow-nan-spread", True)]:
        pick = tuned(
            Problem((2, 2, 100), (2, 2, 65)), "route:fft", source=f"tune effort=normal{source}"
        )
        with convscope.apply(picks_for(device, pick), nearby=True):
            assert bool(source_height(pick.problem.replace(input=(2, 2, 120)), device)) == serves


@pytest.mark.parametrize(("scale", "height"), [(1, 13), (0, 14)])
def test_a_pick_that_is_wrong_at_the_new_size_never_reaches_the_job(device, scale, height):
    """Even if its first input there is all zeros, on which it is right."""

    def halves_are_wrong(output):
        if len(output) == 2 and output.shape[2] == height:
            output.mul_(1.5)

    picks = picks_for(device, tuned(at(10)))
    with spoilt(device, forward=halves_are_wrong), convscope.apply(picks, nearby=True):
        x, weight, *_ = tensors_for(at(height), device)
        with pytest.warns(UserWarning, match="is not used for .* wrong result"):
            convolve(at(height), scale * x, weight)
        assert "gave a wrong result" in row_at(at(height), device).reason
        assert source_height(at(12), device) == (10,)


@pytest.mark.gpu
def test_a_kernel_is_compiled_only_for_a_size_that_keeps_coming():
    picks = picks_for("cuda", tuned(at(10), "route:direct"))
    new = at(11, width=13)
    x, weight, *_ = tensors_for(new, "cuda")
    with convscope.apply(picks, nearby=True):
        assert source_height(at(10, batch=3), "cuda") == (10,)
        with convscope.record() as recording:
            for _ in range(300):
                convolve(new, x, weight)
    assert {row.chosen: row.calls for row in recording} == {"unseen": 256, "nearby": 44}


@pytest.mark.parametrize("any_size", ["route:implicit_gemm", "route:direct_any_size"])
def test_an_any_size_kernel_runs_a_new_size_until_it_has_kept_coming(device, any_size):
    # A size's calls are counted for good, so each case has a size of its own.
    new = at(17, width=9 + ("direct" in any_size))
    picks = picks_for(device, tuned(at(10), stand_in=any_size))
    x, weight, *_ = tensors_for(new, device)
    with convscope.apply(picks, nearby=True), flags():
        assert row_at(at(10), device).algorithm == BATCH
        assert row_at(at(12), device).algorithm == any_size
        with convscope.record() as recording:
            for _ in range(300):
                convolve(new, x, weight)
    assert {row.algorithm: row.calls for row in recording} == {any_size: 256, BATCH: 44}
    assert {(row.chosen, row.borrowed_from) for row in recording} == {("nearby", at(10).input)}


def test_an_any_size_kernel_yields_to_a_ban_and_is_never_swapped_under_determinism(device):
    any_size = "route:direct_any_size"
    homes = (tuned(at(10, deterministic=on), stand_in=any_size) for on in (False, True))
    x, weight, *_ = tensors_for(at(18), device)
    with convscope.apply(picks_for(device, *homes), nearby=True):
        with convscope.ban(any_size):
            row = row_at(at(18), device)
        with flags(deterministic=True), convscope.record() as recording:
            for _ in range(300):
                convolve(at(18), x, weight)
    assert row.algorithm == BATCH and "is banned" in row.reason
    assert [row.algorithm for row in recording] == [any_size]


def test_many_sizes_are_tuned_as_one_family_and_all_still_apply(device, tmp_path, monkeypatch):
    timed, real = [], Attempt.go_on
    monkeypatch.setattr(Attempt, "go_on", lambda *a: timed.append(a[0].job.problem) or real(*a))
    problems, path = [at(height) for height in range(8, 48)], tmp_path / "picks.json"
    picks = convscope.tune(problems, device=device, output=path)
    assert timed == [at(8), at(47)] and len(picks._tables()[0].rows) == 1
    assert {*timed, *(p for pick in picks for p in pick.other_problems())} == set(problems)
    with convscope.apply(path, strict=True):
        for problem in problems:
            row_at(problem, device)
        with pytest.raises(RuntimeError, match="no pick"):
            row_at(at(48), device)
    convscope.tune(problems, device=device, output=path)
    assert len(timed) == 2
    convscope.tune(problems[:9], device=device, output=path, effort="high")
    assert len(timed) == 11 and len(Picks.load(path)) == 10


def test_sizes_that_tuning_was_given_run_its_pick_without_being_asked(device):
    sizes = at(11).input, at(10, batch=1).input
    with convscope.apply(picks_for(device, tuned(at(10), sizes=sizes))):
        assert [source_height(at(height), device) for height in (11, 12)] == [(10,), ()]
        with pytest.warns(UserWarning, match="was not used at this size"):
            assert source_height(at(10, batch=1), device) == ()


def test_ctrl_c_within_a_family_keeps_the_sizes_that_were_done(tmp_path, monkeypatch):
    def interrupted_at_the_largest(attempt, device, seconds, real=Attempt.go_on):
        if attempt.job.problem == at(19):
            raise KeyboardInterrupt
        return real(attempt, device, seconds)

    monkeypatch.setattr(Attempt, "go_on", interrupted_at_the_largest)
    with pytest.raises(KeyboardInterrupt):
        convscope.tune(list(map(at, range(8, 20))), device="cpu", output=tmp_path / "picks.json")
    assert [pick.problem for pick in Picks.load(tmp_path / "picks.json")] == [at(8)]


def test_picks_from_older_kernels_apply_and_are_tuned_again(device, tmp_path):
    picks_for(device, tuned(at(10))).save(path := tmp_path / "picks.json")
    with convscope.apply(path):
        assert row_at(at(10), device).algorithm == BATCH
        with convscope.record() as recording:
            convolve(at(10), *tensors_for(at(10), device)[:2])
    [pick] = picks = convscope.tune(recording, device=device, output=path, eager_only=True)
    assert "predicted to save" in str(picks) and not picks.notes
    assert pick.kernels and pick.time_us != 10
    assert list(convscope.tune(at(10), device=device, output=path)) == [pick]


def test_run_takes_nearby(tmp_path, cli):
    picks_for("cpu", tuned(at(10))).save(tmp_path / "picks.json")
    job = "import torch; torch.conv2d(torch.ones(4, 4, 11, 12), torch.ones(4, 4, 3, 3), padding=1)"
    (tmp_path / "job.py").write_text(job)
    launch("--picks", "picks.json", "--nearby", "job.py", cwd=tmp_path)
    [row] = convscope.load(tmp_path / "convscope.json")
    assert (row.chosen, row.borrowed_from) == ("nearby", at(10).input)
    assert "--nearby needs --picks" in cli("run", "--nearby", "job.py")[2]


def test_ever_new_shapes_leave_memory_bounded():
    code = """
        import sys, torch, convscope
        from helpers import heap_bytes, picks_for
        torch.backends.mkldnn.enabled = False
        weight, x = torch.ones(1, 1, 1, 1), torch.randn(200 * 200)
        homes = [convscope.Problem((1, 1, n, n), weight.shape) for n in (10, 30, 90)]
        picks = [convscope.Pick(p, "route:matmul", time_us=1, heuristic_us=2) for p in homes]
        with convscope.apply(picks_for("cpu", *picks), nearby=True) as applied:
            for height in range(1, 161):
                for width in range(1, 201):
                    image = x[: height * width].view(1, 1, height, width)
                    torch.conv2d(image, weight, stride=1 + width % 4)
                if height in (80, 160):
                    print(heap_bytes(), sys.getallocatedblocks())
        print(len(applied.unseen))
    """
    heap, objects, later_heap, later_objects, unseen = map(int, run_code(code, forked=True).split())
    new_shapes = 80 * 200
    assert unseen == 10_000
    assert later_heap - heap < 16 * new_shapes  # less than malloc's smallest block for each
    assert later_objects - objects < new_shapes / 2
