"""Real cuDNN heuristics, for an H200 that is only described."""

import json
import random

import pytest
import torch

import convscope
from convscope import InputError, Problem
from convscope.native import extension
from convscope.tasks.gpu_properties import GPUS
from convscope.values import ids
from helpers import python, random_problem

PROBLEM = Problem((32, 64, 56, 56), (64, 64, 3, 3), padding=1)


def listed(**changes):
    return convscope.candidates(PROBLEM.replace(**changes), gpu="h200")


def test_the_prediction_is_the_first_eligible_and_says_what_it_is():
    result = listed(dtype="float16")
    assert result.predicted == next(c.id for c in result if c.eligible)
    assert (result.basis, result.reliable, result.environment.gpu) == (
        "predicted",
        True,
        "NVIDIA H200",
    )
    assert all(ids.Selector.parse(c.id) == c.id for c in result)
    assert {"A", "B", "fallback"} == {name for c in result for name in c.ranks}
    assert max(map(len, str(result).splitlines())) <= 100


def test_1x1_filters_are_marked_unreliable():
    result = listed(weight=(64, 64, 1, 1), padding=0)
    assert not result.reliable and "unreliable" in str(result)


@pytest.mark.parametrize(
    ("changes", "note", "word"),
    [
        ({"allow_tf32": False}, "tensor_core", "TF32"),
        ({"deterministic": True}, "nondeterministic", "determinism"),
    ],
)
def test_settings_rule_engines_out(changes, note, word):
    noted = [c for c in listed(pass_="backward_filter", **changes) if note in c.notes]
    assert noted and all(not c.eligible and word in c.reason for c in noted)


def test_a_transposed_forward_is_cudnns_backward_data():
    assert [c.id for c in listed(transposed=True)] == [c.id for c in listed(pass_="backward_data")]


def test_contiguous_depthwise_is_predicted_to_skip_cudnn():
    result = listed(weight=(64, 1, 3, 3), groups=64)
    assert result.predicted == "native" and not any(c.eligible for c in result)


@pytest.mark.parametrize(
    ("channels", "kernel", "backend"),
    [(64, 3, "cudnn"), (16, 3, "cuda_depthwise2d"), (64, 7, "cuda_depthwise2d")],
)
def test_common_float16_depthwise_layers_are_predicted_to_use_cudnn(channels, kernel, backend):
    shapes = (8, channels, 28, 28), (channels, 1, kernel, kernel)
    result = convscope.candidates(Problem(*shapes, groups=channels, dtype="half"), gpu="h200")
    assert (result.backend, result.predicted == "native") == (backend, backend != "cudnn")


def test_engines_come_with_knob_ranges_or_a_refusal():
    result = convscope.candidates(PROBLEM, gpu="H200", engines=True)
    engines = {engine.id: engine for engine in result.engines}
    assert any("NOT_SUPPORTED" in (engine.refusal or "") for engine in result.engines)
    number, knobs = result.predicted.engine, result.predicted.knobs
    ranges = {knob.type: knob for knob in engines[f"eng{number}"].knobs}
    assert knobs and all(
        ranges[k].minimum <= value <= ranges[k].maximum for k, value in knobs.items()
    )


def test_cpp_and_python_read_problems_alike():
    rng = random.Random(0)
    for _ in range(200):
        problem = random_problem(
            rng, alignment=(8, 16), pass_=rng.choice(["fwd", "data", "filter"])
        )
        problem = problem.replace(
            dtype=rng.choice(["fp32", "bf16"]),
            allow_tf32=rng.random() < 0.5,
            deterministic=rng.random() < 0.5,
            alignment=rng.choice([32, 16, (8, 32)]),
        )
        native = extension.native_problem(problem)
        assert Problem.from_dict(json.loads(native.to_json())) == problem
        assert native.describe() == str(problem)
    shapes = {"input": "1,1,5", "weight": "1,1,3"}  # and so their defaults
    assert Problem.from_dict(json.loads(extension.module.Problem(shapes).to_json())) == Problem(
        **shapes
    )


@pytest.mark.parametrize(
    "change", [{"multiProcessorCount": 0}, {"deviceVer": "9"}, {"maxGridSize": None}]
)
def test_a_damaged_properties_file(tmp_path, change):
    path = tmp_path / "gpu.json"
    path.write_text(json.dumps(json.loads((GPUS / "h200.json").read_text()) | change))
    with pytest.raises(InputError, match=r"gpu\.json|properties"):
        convscope.candidates(PROBLEM, gpu=path)


def test_what_an_older_cudnn_left_out_of_a_profile_changes_no_list(tmp_path):
    saved = json.loads((GPUS / "h200.json").read_text())  # by 9.19
    (tmp_path / "gpu.json").write_text(json.dumps(saved | {"memoryBusWidth": 6016}))
    assert convscope.candidates(PROBLEM, gpu=tmp_path / "gpu.json").to_dict() == listed().to_dict()


def test_listing_with_no_driver_is_quiet_and_leaves_torch_as_it_was():
    done = python(
        "-c",
        "import convscope, torch\n"
        "problem = convscope.Problem((8, 8, 8, 8), (8, 8, 3, 3), dtype='half')\n"
        "assert convscope.candidates(problem, gpu='h200').predicted\n"
        "print(torch.cuda.device_count())",
    )
    assert (done.stdout, done.stderr) == (f"{torch.cuda.device_count()}\n", "")


def test_list_json_has_one_result_for_each_problem_in_order(cli, tmp_path):
    problems = [PROBLEM.replace(input=(n, 64, 8, 8)).to_dict() for n in (2, 1, 2)]
    (tmp_path / "p.json").write_text(json.dumps(problems))
    status, out, _ = cli("list", "--problems", "p.json", "--gpu", "h200", "--json")
    data = json.loads(out)
    assert status == 0 and data["environment"]["gpu"] == "NVIDIA H200"
    assert [result["problem"] for result in data["results"]] == problems
    assert all(
        r["predicted"] in [c["id"] for c in r["candidates"] if c["eligible"]]
        for r in data["results"]
    )


def test_a_model_is_predicted_layer_by_layer(cli):
    status, out, _ = cli(
        "model",
        "helpers:Net",
        "--input",
        "16,3,12,12",
        "--dtype",
        "bf16",
        "--gpu",
        "h200",
        "--json",
    )
    data = json.loads(out)
    assert (status, data["basis"], len(data["convolutions"])) == (0, "predicted", 11)
    first = data["convolutions"][0]
    problem = Problem((16, 3, 12, 12), (8, 3, 3, 3), padding=1, dtype="bfloat16", bias=True)
    assert (first["layer"], first["problem"]) == ("stem", problem.to_dict())
    assert first["algorithm"] == convscope.candidates(problem, gpu="h200").predicted
