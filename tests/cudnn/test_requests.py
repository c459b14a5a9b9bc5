"""A block takes effect, or says that it did not."""

import gc

import pytest
import torch

import convscope
from convscope import Pick, Problem
from helpers import convolve, flags, picks_for, run_code, tensors_for
from launching import launch

ROUTE = "route:split_batch_2/native"
HOME = Problem((4, 4, 6, 6), (4, 4, 3, 3), padding=1, bias=True)
PICKS = picks_for("cpu", Pick(HOME, ROUTE))
BLOCKS = {
    "record": convscope.record,
    "force": lambda: convscope.force(ROUTE),
    "ban": lambda: convscope.ban("winograd"),
    "apply": lambda: convscope.apply(PICKS),
}


def run(problem, device="cpu"):
    x, weight, bias, _ = tensors_for(problem, device)
    return convolve(problem, x, weight, bias if problem.bias else None)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"layout": "channels_last"}, "layout (channels_last here, contiguous in the picks)"),
        ({"bias": False}, "bias (none here, one in the picks)"),
        ({"input": (2, 4, 6, 6)}, "batch (2 here, 4 in the picks)"),
        ({"input": (4, 4, 6, 7)}, "size (6x7 here, 6x6 in the picks)"),
        ({"dtype": "float64"}, "dtype (float64 here, float32 in the picks)"),
        ({"weight": (4, 4, 1, 1)}, "filter (no pick has 4x4x1x1)"),
    ],
)
def test_a_low_share_warns_and_names_what_differed(device, change, words):
    other = HOME.replace(**change)
    with (
        pytest.warns(UserWarning, match=r"only 1 of 4 calls had a pick \(25%\)") as caught,
        flags(),
        convscope.apply(picks_for(device, Pick(HOME, ROUTE))) as applied,
        convscope.record() as recording,
    ):
        for problem in (HOME, other, other, other):
            run(problem, device)
    assert f"What differed: {words} in 3 calls." in str(caught[-1].message)
    assert caught[-1].filename == __file__ and applied.share == 0.25
    assert [row.chosen for row in recording] == ["pick", "unseen"]


def test_a_high_share_is_quiet_and_forced_calls_do_not_count(recwarn):
    with convscope.apply(PICKS) as applied:
        assert applied.share is None
        run(HOME)
        with convscope.force("native"):
            run(HOME.replace(bias=False))
    assert str(applied) == "1 of 1 call had a pick (100%)." and not recwarn


@pytest.mark.parametrize(
    ("gpu", "layer", "words"), [("H0", None, "GPU .cpu here, H0"), ("cpu", "a", "layer .*'a'")]
)
def test_picks_for_elsewhere_say_so(gpu, layer, words):
    picks = picks_for("cpu", Pick(HOME, ROUTE, layer=layer))
    picks.environments[0].gpu = gpu
    with pytest.warns(UserWarning, match=f"0 of 1 call .*{words}"), convscope.apply(picks):
        run(HOME)


def test_a_block_that_never_ends_warns_too():
    x = torch.ones(1, 1, 1)
    with (
        pytest.warns(UserWarning, match="0 of 20,000"),
        convscope.apply(PICKS),
        pytest.warns(UserWarning, match="only 0 of the first 20000 calls"),
    ):
        for _ in range(20_000):
            torch.conv1d(x, x)


def test_run_gives_the_share(tmp_path):
    PICKS.save(tmp_path / "picks.json")
    (tmp_path / "job.py").write_text(
        "import torch\nfor n in (4, 4, 2): torch.nn.Conv2d(4, 4, 3, 1, 1)(torch.ones(n, 4, 6, 6))"
    )
    done = launch("--picks", "picks.json", "job.py", cwd=tmp_path)
    assert "2 of 3 calls had a pick (66%). What differed: batch (2 here" in done.stderr


@pytest.mark.parametrize(
    "call",
    [
        lambda: convscope.apply("missing.json"),
        lambda: convscope.force("no such id"),
        lambda: convscope.ban(),
        lambda: convscope.record(steps=-1),
    ],
)
def test_arguments_are_checked_at_the_call(call, recwarn):
    with pytest.raises(convscope.InputError):
        call()
    gc.collect()
    assert not recwarn


@pytest.mark.parametrize("name", BLOCKS)
def test_only_a_block_that_is_never_entered_warns(name, recwarn):
    with BLOCKS[name]():
        pass
    BLOCKS[name]()(print)
    assert not recwarn
    BLOCKS[name]()
    [warning] = recwarn
    assert f"{name}(...) had no effect" in str(warning.message) and warning.filename == __file__


def test_a_decorator_opens_its_block_for_each_call():
    @convscope.apply(PICKS)
    def served(depth):
        return served(depth - 1) if depth else run(HOME)

    with convscope.record() as recording:
        served(0)
        served(1)
        run(HOME)
    assert [(row.chosen, row.calls) for row in recording] == [("pick", 2), (None, 1)]


def captured(work):
    work()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work()
    return graph


@pytest.mark.gpu
def test_a_rule_that_a_replay_ignores_says_so(recwarn):
    x, weight, bias, _ = tensors_for(HOME, "cuda")
    picks = picks_for("cuda", Pick(HOME, ROUTE))
    with flags():
        with convscope.apply(picks, strict=True):
            under_picks = captured(lambda: convolve(HOME, x, weight, bias))
            under_picks.replay()
        stock, no_convolution = captured(lambda: convolve(HOME, x, weight, bias)), captured(x.exp)
        with convscope.apply(picks, strict=True):
            under_picks.replay()
            no_convolution.replay()
            for _ in range(2):
                with pytest.raises(RuntimeError, match="captured before this block"):
                    stock.replay()
        with convscope.force("native", passes="backward"), convscope.record():
            stock.replay()
        assert not [w for w in recwarn if "convscope" in str(w.message)]
        for block in (convscope.apply(picks), convscope.force("native"), convscope.ban("fft")):
            with block, pytest.warns(UserWarning, match="no effect on its convolutions"):
                stock.replay()


@pytest.mark.gpu
def test_a_graph_from_before_the_first_block_counts_too():
    output = run_code("""
        import warnings, torch, convscope
        x = torch.ones(1, 1, 8, device="cuda")
        torch.conv1d(x, x)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            torch.conv1d(x, x)
        with warnings.catch_warnings(record=True) as caught, convscope.force("native"):
            with convscope.record() as recording:
                graph.replay()
        print(*(warning.message for warning in caught), *recording.notes)
    """)
    assert "no effect on any convolutions in it" in output and "any block" in output
