"""The user's settings and PyTorch's bans win over picks, bans and the worker."""

import json
import random
import subprocess
import time

import pytest
import torch

import convscope
from convscope import Pick, Problem
from convscope.bench import client
from convscope.native import neighbours, toolchain
from convscope.rows.commands import problem_flags
from helpers import (
    convolve,
    eligible_engines,
    flags,
    kernel_names,
    native_bench,
    picks_for,
    python,
    run_code,
    tensors_for,
)

PROBLEM = Problem((8, 32, 28, 28), (32, 32, 3, 3), padding=1, dtype="float16")
# Engine 47 takes this, and turns -Inf into 0.
FEW_CHANNELS = Problem((32, 4, 112, 112), (32, 4, 3, 3), padding=1, dtype="half", layout="nhwc")


def test_nothing_runs_on_cudnn_while_it_is_switched_off():
    x, w, *_ = tensors_for(PROBLEM, "cuda")
    picks = picks_for("cuda", Pick(PROBLEM, eligible_engines(PROBLEM, 1)[0]))
    with flags(enabled=False):
        stock = kernel_names(lambda: convolve(PROBLEM, x, w))
    with convscope.apply(picks), convscope.record() as recording:
        convolve(PROBLEM, x, w)
        with flags(enabled=False), pytest.warns(UserWarning, match="cudnn.enabled is off"):
            assert kernel_names(lambda: convolve(PROBLEM, x, w)) == stock
    assert [(r.chosen, r.cudnn_enabled) for r in recording] == [("pick", True), ("fallback", False)]

    # The worker learns of it from this process, or from the recording.
    with flags(enabled=False):
        (here,) = convscope.tune(PROBLEM)
    del recording.convolutions[0]
    (recorded,) = convscope.tune(recording, eager_only=True)
    for pick in (here, recorded):
        assert (
            pick.heuristic == "native"
            and "eng" not in pick.algorithm
            and "cudnn-off" in pick.source
        )


def test_legacy_mode_binds_bans_unseen_problems_picks_and_the_baseline():
    code = f"""
        import json, warnings, convscope
        from helpers import *
        warnings.simplefilter("ignore")
        problem = Problem.from_dict({PROBLEM.to_dict()})
        x, w, *_ = tensors_for(problem, "cuda")
        def run(block):
            with convscope.record() as recording, block:
                convolve(problem, x, w)
            return recording[0].algorithm
        own = run(contextlib.nullcontext())
        (pick,) = convscope.tune(problem, routes=False)
        other = picks_for("cuda", convscope.Pick(problem.replace(stride=2), "eng0"))
        engine = picks_for("cuda", convscope.Pick(problem, "eng0"))
        applied = [run(convscope.apply(picks)) for picks in (other, engine)]
        print(json.dumps([own, pick.heuristic, *applied, pick.algorithm, run(convscope.ban(own))]))
    """
    own, *ours = json.loads(run_code(code, env={"TORCH_CUDNN_V8_API_DISABLED": "1"}))
    assert ours[:3] == [own] * 3 and ours[4] != own
    assert all(algorithm.startswith("legacy:") for algorithm in (own, *ours))


def test_errata_set_inside_the_script_bind_what_they_bind_in_pytorch(tmp_path):
    first = convscope.AlgorithmId(eligible_engines(PROBLEM, 1)[0])
    rule = {"operation": "ConvFwd", "engine": first.engine, "comment": "x", "input_shape": [1]}
    (tmp_path / "errata.json").write_text(json.dumps({"version": 1, "rules": [rule]}))
    code = f"""
        import json, os, warnings, convscope
        from helpers import *
        warnings.simplefilter("ignore")
        problem = Problem.from_dict({PROBLEM.to_dict()})
        before = convscope.candidates(problem).predicted
        picks = picks_for("cuda", convscope.Pick(problem, before, source="tune effort=normal"))
        with convscope.apply(picks), convscope.record() as recording:
            os.environ["CUDNN_ERRATA_JSON_FILE"] = "errata.json"
            convolve(problem, *tensors_for(problem, "cuda")[:2])
        row, after = recording[0], convscope.candidates(problem).predicted
        print(json.dumps([row.chosen, row.reason, row.algorithm, after]))
    """
    chosen, reason, pytorchs, predicted = json.loads(run_code(code, cwd=tmp_path))
    assert chosen == "fallback" and "PyTorch bans" in reason and first != pytorchs == predicted
    done = python(
        *("-m", "convscope", "profile", *problem_flags(PROBLEM), "--json"),
        env={"CUDNN_ERRATA_JSON_FILE": str(tmp_path / "errata.json")},
    )
    assert json.loads(done.stdout)["candidates"][0]["id"] == pytorchs


def test_the_predicted_backend_is_pytorchs():
    rng, seen = random.Random(0), set()
    for _ in range(60):
        channels, taps = rng.choice([16, 32, 128, 256, 512]), rng.choice([1, 3, 5, 7])
        space = [rng.choice([7, 14, 28, 56])] * rng.choice([1, 2, 2, 2])
        problem = Problem(
            (rng.choice([1, 8, 32]), channels, *space),
            (channels, 1, *[taps] * len(space)),
            stride=rng.choice([1, 2, 2, 3]),
            dilation=rng.choice([1, 1, 1, 2]),
            padding=taps,
            groups=channels,
            dtype=rng.choice(["half", "half", "half", "bf16"]),
        )
        listing = native_bench(problem, "cuda").candidates(legacy=False, route_engines=0)
        real = json.loads(listing)["backend"]
        assert convscope.candidates(problem, gpu="h200").backend == real, str(problem)
        seen.add(real)
    assert seen == {"cudnn", "cuda_depthwise2d"}


def test_an_engine_that_loses_inf_is_noted_and_no_job_is_moved_onto_it():
    x, w, *_ = tensors_for(FEW_CHANNELS, "cuda")
    x[0, 0, 50, 50], w = -torch.inf, w.abs()
    listed = [c.id for c in convscope.candidates(FEW_CHANNELS) if c.eligible]
    found = [c for c in convscope.find(FEW_CHANNELS, algorithms=listed[:6]) if c.status == "ok"]

    def keeps_inf():
        return not convolve(FEW_CHANNELS, x, w)[0, :, 50, 50].isfinite().any()

    for candidate in found:
        with convscope.force(candidate.id, check=False):
            assert keeps_inf() == ("loses_nan_or_inf" not in candidate.notes), candidate.id
    lossy = [c.id for c in found if "loses_nan_or_inf" in c.notes]
    with pytest.warns(UserWarning, match="into finite numbers"), convscope.force(lossy[0]):
        convolve(FEW_CHANNELS, x, w)

    with convscope.ban(listed[0]), convscope.record() as recording:
        assert keeps_inf()
    (pick,) = convscope.tune(recording, eager_only=True)
    with convscope.force(pick.algorithm):
        assert keeps_inf()
    x, w = x.contiguous(), w.contiguous()
    with convscope.force("route:relayout"):
        assert keeps_inf()


@pytest.mark.parametrize("enabled", [True, False])
def test_native_is_right_on_a_channels_last_volume_of_one_voxel(enabled):
    x = torch.randn(8, 1, 1, 1, 32, device="cuda").permute(0, 4, 1, 2, 3).requires_grad_()
    w = torch.randn(32, 1, 3, 3, 3, device="cuda", requires_grad=True)
    with flags(enabled=enabled), convscope.force("native"):
        output = torch.conv3d(x, w, padding=1, groups=32)
        ours = [output, *torch.autograd.grad(output.square().sum(), (x, w))]
    truth = x * w[:, 0, 1, 1, 1].view(1, 32, 1, 1, 1)
    torch.testing.assert_close(ours, [truth, *torch.autograd.grad(truth.square().sum(), (x, w))])


@pytest.mark.filterwarnings("ignore:convscope")
def test_matmul_keeps_to_the_flags_on_reduced_precision():
    matmul, spared = torch.backends.cuda.matmul, 0
    for channels, depth in ((8, 2**16), (64, 2**15), (128, 2**17)):
        problem = Problem((16, depth, 1, 1), (channels, depth, 1, 1), dtype="bfloat16")
        x, w, *_ = tensors_for(problem, "cuda")
        truth, errors = x.flatten(1).double() @ w.flatten(1).double().T, {}
        for allowed in (False, True):
            matmul.allow_bf16_reduced_precision_reduction = allowed
            with convscope.force("route:matmul", check=False):
                errors[allowed] = (convolve(problem, x, w).flatten(1) - truth).norm()
        assert errors[False] < 1.05 * (truth.bfloat16() - truth).norm()
        spared += errors[True] > errors[False]
    print("shapes where the flag mattered:", spared)


def test_a_routes_memory_is_measured_under_any_allocator(monkeypatch):
    client.stop_all()
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "backend:cudaMallocAsync")
    (found,) = convscope.find(PROBLEM, algorithms="route:relayout", max_workspace=1000)
    assert found.status == "skipped" and found.workspace > 8 * 32 * 28 * 28 * 2


FAILING_ONCE = r"""
#include <dlfcn.h>
#include <stdlib.h>
extern "C" int cudnnBackendFinalize(void* descriptor) {
  if (getenv("STARVE")) return 4004;  // CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED
  static void* real = dlsym(dlopen("libcudnn.so.9", RTLD_NOW), "cudnnBackendFinalize");
  return reinterpret_cast<int (*)(void*)>(real)(descriptor);
}
"""


def test_a_failed_allocation_in_cudnn_does_not_switch_a_pick_off(tmp_path):
    (tmp_path / "fault.cpp").write_text(FAILING_ONCE)
    command = [*toolchain.compiler(), "-shared", "-fPIC", "fault.cpp", "-o", "fault.so"]
    subprocess.run(command, cwd=tmp_path, check=True)
    code = f"""
        import os, warnings, convscope
        from helpers import *
        warnings.simplefilter("ignore")
        problem = Problem.from_dict({PROBLEM.to_dict()})
        x, w, *_ = tensors_for(problem, "cuda")
        with convscope.force("eng0", check=False):
            os.environ["STARVE"] = "1"
            with contextlib.suppress(torch.OutOfMemoryError):
                convolve(problem, x, w)
                print("it did not fail")
            del os.environ["STARVE"]
            with convscope.record() as recording:
                convolve(problem, x, w)
        print(recording[0].chosen, recording[0].algorithm)
    """
    assert run_code(code, env={"LD_PRELOAD": str(tmp_path / "fault.so")}) == "forced eng0\n"


@pytest.mark.filterwarnings("error:convscope")
def test_a_saved_id_runs_exactly_and_a_written_selector_takes_its_best_knobs():
    x, w, *_ = tensors_for(PROBLEM, "cuda")
    listed = [c.id for c in convscope.candidates(PROBLEM) if c.eligible]
    knobless, with_knobs = (next(i for i in listed if bool(i.knobs) == on) for on in (False, True))
    for pick, expected in (
        (Pick(PROBLEM, knobless, source="tune effort=normal"), knobless),
        (Pick(PROBLEM, with_knobs.without_knobs), with_knobs),
    ):
        with convscope.apply(picks_for("cuda", pick)), convscope.record() as recording:
            convolve(PROBLEM, x, w)
        assert recording[0].algorithm == expected


def test_a_recording_holds_what_torch_knows_of_its_gpu():
    x, w, *_ = tensors_for(PROBLEM, "cuda")
    with convscope.record() as recording:
        convolve(PROBLEM, x, w)
    hardware, known = recording.environment.hardware, torch.cuda.get_device_properties(0)
    assert hardware.architecture == 10 * known.major + known.minor
    assert hardware.multiprocessors == known.multi_processor_count
    assert 500 < hardware.mhz < 4000 and 100 < hardware.gbps < 20_000


def test_other_work_on_the_gpu_is_noticed(monkeypatch):
    monkeypatch.delenv(neighbours.IGNORING_VARIABLE)
    monkeypatch.setattr(neighbours, "LONGEST_LOOK_SECONDS", 0.1)
    watch = neighbours.Watch(str(torch.cuda.get_device_properties(0).uuid))
    torch.cuda._sleep(6 * 10**9)  # clock cycles: two seconds or more
    time.sleep(1.2)  # for NVML's period
    is_busy = watch.is_busy()
    torch.cuda.synchronize()
    if not watch.is_on():
        pytest.skip("NVML cannot tell here")
    assert is_busy
