"""Saved picks and typed ids that name a route which has been removed."""

import json

import pytest
import torch

import convscope
from convscope import Pick, Problem
from convscope.picks.file import is_finished
from convscope.picks.provenance import KERNELS_VERSION
from convscope.values.routes import RETIRED
from helpers import assert_close, flags, native_bench, picks_for, reference, step, tensors_for

PROBLEM = Problem((8, 3, 9, 9), (5, 3, 1, 1), allow_tf32=False, bias=True)


def forward_under(block, device):
    tensors = tensors_for(PROBLEM, device)
    with flags(tf32=False), convscope.record() as recording, block:
        results = step(PROBLEM, *tensors)
    assert_close(PROBLEM, results, reference(PROBLEM, tensors))
    return recording[0].algorithm


@pytest.mark.filterwarnings("ignore:convscope.*calls had a pick")
@pytest.mark.parametrize("name", RETIRED)
def test_a_saved_pick_runs_its_inner_algorithm_and_is_to_be_tuned_again(device, name, tmp_path):
    # The warning is given once for each inner algorithm.
    inner = "route:matmul" if device == "cpu" else "route:direct"
    source = "tune effort=normal"
    pick = Pick(PROBLEM, f"route:{name}/{inner}", source=source, kernels=KERNELS_VERSION)
    picks_for(device, pick).save(tmp_path / "picks.json")
    with pytest.warns(UserWarning, match=f"{name} has been removed, so its inner {inner} runs"):
        assert forward_under(convscope.apply(tmp_path / "picks.json"), device) == inner
    assert not is_finished(pick)


def test_an_inner_algorithm_that_cannot_run_gives_way_to_the_heuristic(device):
    inner = "route:crop" if device == "cpu" else "eng9999"
    with pytest.warns(UserWarning, match=f"heuristic's pick runs in place of its inner {inner}"):
        ran = forward_under(
            convscope.force(f"route:{RETIRED[0]}/{inner}", passes="forward"), device
        )
    assert ran == "native" if device == "cpu" else ran.is_cudnn


def test_so_does_one_that_is_wrong():
    """The fault is put into the product that route:matmul calls."""
    from torch.utils._python_dispatch import TorchDispatchMode

    class Faulty(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
            result = operator(*arguments, **keywords or {})
            return result.mul_(0.5) if operator == torch.ops.aten.bmm.default else result

    bench = native_bench(PROBLEM, "cpu")
    assert json.loads(bench.build(f"route:{RETIRED[0]}/route:bias/route:matmul"))["id"] != "native"
    with Faulty():
        assert (
            json.loads(bench.build(f"route:{RETIRED[0]}/route:bias/route:matmul"))["id"] == "native"
        )
