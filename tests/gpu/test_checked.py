"""The check of a running job, on cuDNN's own faults."""

import json
import re

import pytest
import torch

import convscope
from convscope import Problem
from helpers import convolve, eligible_engines, flags, python, step, tensors_for
from zoo import Job

FAULTY, LAYER = "eng1_k2=7_k3=1", "layer1.1.conv2"
FEW_CHANNELS = Problem((32, 4, 112, 112), (32, 4, 3, 3), padding=1, dtype="half", layout="nhwc")
PROBLEM = Problem((8, 32, 28, 28), (32, 32, 3, 3), padding=1, dtype="float16")


def at_fault(recording):
    return [(r.layer, r.pass_, r.check.verdict) for r in recording if r.check.verdict != "ok"]


def test_a_wrong_engine_in_resnet_is_found_at_any_scale_and_the_printed_ban_avoids_it(tmp_path):
    job = Job("resnet50")

    def checked_step(scale, **options):
        with convscope.record(job.model, check=True, **options) as recording:
            with torch.autocast("cuda", torch.bfloat16):
                loss = job.model(job.batch).float().square().mean()
            (scale * loss).backward()
        return recording

    with convscope.force(FAULTY, model=job.model, layers=LAYER, passes="wgrad", check=False):
        for scale in (1e-20, 1e-6, 1e12):
            assert at_fault(checked_step(scale)) == [(LAYER, "backward_filter", "wrong")], scale
        text = " ".join(checked_step(1, save_fault=tmp_path).summary())
        assert f"step 1, layer {LAYER}, backward_filter, {FAULTY}" in text
        algorithm, _, passes = re.search(r"--ban (\S+)", text)[1].split("@")
        with convscope.ban(algorithm, passes=passes):
            assert at_fault(checked_step(1)) == []

    replayed = convscope.find(tmp_path / "fault-1", algorithms=[FAULTY, "native"])
    assert [(c.id, c.status) for c in replayed] == [("native", "ok"), (FAULTY, "wrong")]
    assert replayed[1].detail.startswith("on the saved tensors")


@pytest.mark.parametrize("clean_calls", [0, 3])
def test_the_lost_inf_of_engine_47_is_caught(clean_calls):
    x, w, *_ = tensors_for(FEW_CHANNELS, "cuda")
    with convscope.force("eng47", check=False), convscope.record(check=True) as recording:
        for _ in range(clean_calls):
            convolve(FEW_CHANNELS, x, w)
        x[17, 2, 50, 60] = -torch.inf
        result = convolve(FEW_CHANNELS, x, w)
    assert not (result == -torch.inf).any()
    assert (recording[0].check.verdict, recording[0].check.step) == ("wrong", clean_calls + 1)


def test_the_errata_file_keeps_stock_pytorch_from_the_engine(tmp_path):
    """Whichever engine PyTorch takes stands in for a faulty one."""
    from convscope.rows.workarounds import errata

    problem = PROBLEM.replace(transposed=True)
    code = f"""if True:
        import convscope, helpers
        problem = convscope.Problem.from_dict({problem.to_dict()!r})
        with convscope.record() as recording:
            helpers.step(problem, *helpers.tensors_for(problem, "cuda"))
        print([row.algorithm.engine for row in recording])
    """
    with convscope.record() as recording:
        step(problem, *tensors_for(problem, "cuda"))
    (tmp_path / "errata.json").write_text(errata(recording))
    done = python("-c", code, env={"CUDNN_ERRATA_JSON_FILE": str(tmp_path / "errata.json")})
    assert done.returncode == 0, done.stderr
    pairs = zip(recording, json.loads(done.stdout), strict=True)
    assert all(row.algorithm.engine != engine for row, engine in pairs)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("pass_", ["forward", "backward_data", "backward_filter"])
def test_no_engine_that_pytorch_may_pick_is_called_wrong(dtype, pass_):
    problem = PROBLEM.replace(dtype=dtype)
    x, w, bias, grad = tensors_for(problem, "cuda")
    sparse = grad * (grad > 3) * 2.0**-12
    flat = x * 0 + 1.1, w - w.mean((2, 3), keepdim=True), bias, grad - grad.mean()
    for engine in eligible_engines(problem.replace(pass_=pass_), 12):
        for tensors in [(x.relu(), w * 0.05, bias, sparse), flat]:
            with (
                convscope.force(engine, passes=pass_, check=False),
                convscope.record(check=True) as recording,
            ):
                step(problem, *tensors)
            assert at_fault(recording) == [], recording.summary()


def test_the_job_is_not_made_to_wait():
    tensors = tensors_for(PROBLEM, "cuda")
    with convscope.record(check=True):
        step(PROBLEM, *tensors)
    slept = torch.cuda.Event()
    with convscope.record(check=True) as recording:
        torch.cuda._sleep(10**9)
        slept.record()
        for _ in range(3):
            step(PROBLEM, *tensors)
        assert not slept.query()
    assert [(row.check.verdict, row.check.count) for row in recording] == [("ok", 3)] * 3


def test_a_captured_call_is_not_checked_and_the_graph_still_runs():
    x, w, *_ = tensors_for(PROBLEM, "cuda")
    graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with flags(), torch.cuda.stream(side), convscope.record(check=True) as eager:
        expected = convolve(PROBLEM, x, w)
    with convscope.record(check=True) as captured, torch.cuda.graph(graph, stream=side):
        result = convolve(PROBLEM, x, w)
    graph.replay()
    assert torch.equal(result, expected) and eager[0].check.verdict == "ok"
    assert (captured[0].check, captured[0].unchecked) == (None, "it was captured into a CUDA graph")


def test_a_nan_past_two_to_the_31_elements_is_seen():
    x = torch.ones(2**15 + 1, 1, 2**8, 2**8, device="cuda", dtype=torch.float16)
    x[-1, 0, 0, -7] = torch.nan
    with convscope.record(check=True) as recording:
        torch.conv2d(x, x.new_ones(1, 1, 1, 1), stride=(64, 1))
    assert recording[0].check.verdict == "inherited", recording.summary()
