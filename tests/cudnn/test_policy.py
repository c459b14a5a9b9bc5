"""PyTorch's bans and variables, set after convscope has loaded, on real cuDNN's lists."""

import json

import pytest

import convscope
from convscope import Problem
from convscope.native.toolchain import toolchain

PROBLEM = Problem((32, 64, 56, 56), (64, 64, 3, 3), padding=1, dtype="float16")
# Each cuDNN version lists the faulty engine for one of these, at least.
VOLUME = Problem((2, 32, 16, 16, 16), (32, 32, 3, 3, 3), dtype="bfloat16", pass_="backward_data")
VOLUMES = [
    VOLUME,
    VOLUME.replace(
        input=(2, 64, 16, 32, 32), weight=(64, 64, 3, 3, 3), padding=1, layout="channels_last"
    ),
]


def listed(problem=PROBLEM, **options):
    return convscope.candidates(problem, gpu="h200", **options)


@pytest.fixture
def errata(tmp_path, monkeypatch):
    def use(*rules):
        (tmp_path / "errata.json").write_text(json.dumps({"version": 1, "rules": rules}))
        monkeypatch.setenv("CUDNN_ERRATA_JSON_FILE", str(tmp_path / "errata.json"))

    return use


@pytest.mark.parametrize(
    "more", [{}, {"comment": 'a "quoted" [note]'}, {"input_shape": [1, 2, 3, 4]}]
)
def test_a_rule_bans_its_engine_whatever_else_it_says(errata, more):
    before = listed()
    engine = before.predicted.engine
    errata({"rule_id": "r", "operation": "ConvFwd", "engine": engine, **more})
    after = listed()
    assert [c.id for c in after if c.eligible] == [
        c.id for c in before if c.eligible and c.id.engine != engine
    ]
    assert after.predicted.engine != engine
    assert {c.reason for c in after if c.id.engine == engine} == {"PyTorch bans this engine here"}


def test_a_rule_on_knobs_bans_those_alone(errata):
    before = listed()
    a, b = next(
        (a, b)
        for a in before
        for b in before
        if a.id.engine == b.id.engine and a.id != b.id and a.allowed and b.allowed
    )
    errata({"operation": "ConvFwd", "engine": a.id.engine, "knob": a.id.split("_")[1:]})
    allowed = {c.id: c.allowed for c in listed()}
    assert not allowed[a.id] and allowed[b.id]


def test_a_file_that_cannot_be_read_leaves_the_built_in_bans(errata, monkeypatch):
    def faulty_engine_allowed():
        return {c.allowed for volume in VOLUMES for c in listed(volume) if c.id.engine == 23}

    errata()
    # An older torch has no built-in bans for a file to replace.
    assert faulty_engine_allowed() == {toolchain().torch_release >= 210}
    monkeypatch.setenv("CUDNN_ERRATA_JSON_FILE", "missing.json")
    with pytest.warns(UserWarning, match=r"missing\.json.*built-in bans still hold"):
        assert faulty_engine_allowed() == {False}


def test_mode_b_and_legacy_mode_change_the_prediction(monkeypatch):
    monkeypatch.setenv("TORCH_CUDNN_USE_HEURISTIC_MODE_B", "1")
    result = listed()
    first = min((c for c in result if c.eligible and "B" in c.ranks), key=lambda c: c.ranks["B"])
    assert result.predicted == first.id
    monkeypatch.setenv("TORCH_CUDNN_V8_API_DISABLED", "1")
    assert not any(c.allowed for c in listed()) and listed().predicted is None


def test_the_faulty_3d_engine_is_banned_wherever_this_cudnn_has_the_fault():
    chain = toolchain()
    result = listed(Problem((1, 16, 124, 1282, 722), (16, 16, 1, 3, 3), dtype="bfloat16"))
    faulty = [c for c in result if c.id.engine == 23]
    if not 90800 <= chain.cudnn_version < 91500:
        assert all(c.allowed for c in faulty) and result.backend == "cudnn"
        return
    assert faulty and all(not c.allowed and "ban" in c.reason for c in faulty)
    would_pick_it = result.predicted.engine == 23
    assert would_pick_it == ("This torch would pick" in str(result)) == (chain.torch_release == 208)
