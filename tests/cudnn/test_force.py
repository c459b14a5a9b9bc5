"""The scope and lifetime of blocks. Routes stand in for engines, since they also run on a CPU."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import convscope
from convscope import InputError, Problem
from helpers import Net, flags, forced, net_and_input, picks_for, ran, run_code

A, B = "route:split_batch_2", "route:split_space_2"
PASSES = ("forward", "backward_data", "backward_filter")


def sites(layer, algorithm, passes=PASSES):
    return {(layer, name): algorithm for name in passes}


def test_layers_of_one_shape_differ_and_the_inner_block_wins(device):
    model, x = net_and_input(device)
    with (
        convscope.record(model) as recording,
        convscope.force(A, model=model, layers="block.*"),
        convscope.force(B, model=model, layers="block.2", passes="backward"),
    ):
        model(x).sum().backward()
    assert forced(recording) == sites("block.0", A) | sites("block.2", A) | sites(
        "block.2", B, PASSES[1:]
    )


def test_a_pattern_covers_the_layers_inside_a_module_without_a_model(device):
    model, x = net_and_input(device)
    with convscope.record() as recording, convscope.force(A, layers="block", passes="forward"):
        model(x)
    assert set(forced(recording)) == {("block.0", "forward"), ("block.2", "forward")}


def test_a_block_keeps_to_its_model():
    model, x = net_and_input("cpu")
    other = nn.Conv2d(3, 5, 1)
    with convscope.record() as recording, convscope.force(A, model=model):
        model(x), other(x)
    assert [row.chosen for row in recording] == ["forced"] * 4 + [None]


def test_scope_by_problem(device):
    model, x = net_and_input(device)
    problem = Problem((4, 3, 12, 12), (8, 3, 3, 3), padding=1, pass_="backward_filter")
    with convscope.record() as recording, convscope.force(A, problems=problem):
        model(x).sum().backward()
    assert forced(recording) == {("stem", "backward_filter"): A}
    with pytest.warns(UserWarning, match="no convolution in the block matched"):  # noqa: SIM117
        with convscope.force(A, problems=problem.replace(stride=2)):
            model(x)


def test_a_choice_lives_as_long_as_its_graph(device):
    model, x = net_and_input(device)
    with convscope.force(A, model=model, layers="block.0"):
        loss = model(x).sum()
    for _ in range(600):  # more than the timeline holds
        with convscope.force(B, check=False):
            model.stem(x)
    with convscope.record(model) as recording, convscope.force(B, model=model, layers="block.*"):
        loss.backward()
    assert forced(recording) == sites("block.0", A, PASSES[1:]) | sites("block.2", B, PASSES[1:])


def test_a_backward_after_every_block_has_closed_is_still_forced(device):
    model, x = net_and_input(device)
    with convscope.force("route:matmul", model=model, layers="block.0", passes="backward_filter"):
        loss = model(x).sum()
    with pytest.raises(RuntimeError, match=r"route:matmul cannot run layer 'block\.0'"):
        loss.backward()


def test_a_block_around_backward_alone(device):
    model, x = net_and_input(device)
    loss = model(x).sum()
    with convscope.record(model) as recording, convscope.force(A, model=model, layers="up"):
        loss.backward()
    assert forced(recording) == sites("up", A, PASSES[1:])


class Checkpointed(Net):
    reentrant = False

    def forward(self, x):
        return self.up(checkpoint(self.block, self.stem(x), use_reentrant=self.reentrant))


@pytest.mark.parametrize("reentrant", [True, False])
def test_recomputation_gets_the_forwards_choice(device, reentrant):
    model, x = Checkpointed().to(device), torch.randn(2, 3, 8, 8, device=device)
    model.reentrant = reentrant
    with convscope.force(A, model=model, layers="block.2"):
        loss = model(x).sum()
    unforced = model(x).sum()
    with convscope.record(model) as recording:
        loss.backward()
    assert forced(recording) == sites("block.2", A)
    with convscope.record(model) as recording:
        unforced.backward()
    assert forced(recording) == {}


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_choice_outlasts_many_blocks(reentrant):
    model, x = Checkpointed(), torch.randn(2, 3, 8, 8)
    model.reentrant = reentrant
    with convscope.force(A, layers="block.2"):
        loss = model(x).sum()
    for _ in range(600):
        with convscope.force("native"):
            model.stem(x)
    with convscope.record(model) as recording:
        loss.backward()
    assert forced(recording) == sites("block.2", A)


def test_a_lost_choice_is_announced():
    model, x = Checkpointed(), torch.randn(2, 3, 8, 8)
    with convscope.force(A):
        loss = model(x).sum()
    picks = picks_for("cpu", convscope.Pick(convscope.Problem(x.shape, (1, 3, 1, 1)), "native"))
    weight = torch.ones(1, 3, 1, 1, requires_grad=True)
    for _ in range(600):
        with convscope.apply(picks):
            torch.conv2d(x, weight)
    with pytest.warns(UserWarning, match="is lost"):
        loss.backward()


def test_compiled_code_by_pass_and_by_layer(device):
    torch._dynamo.reset()
    model, x = net_and_input(device)
    compiled = torch.compile(model, backend="aot_eager")
    with convscope.force(A, passes="backward_filter"):
        loss = compiled(x).sum()
    with convscope.record() as recording:
        loss.backward()
    assert {(row.problem.pass_, row.chosen == "forced") for row in recording} == {
        ("backward_filter", True),
        ("backward_data", False),
    }
    with convscope.record() as recording, convscope.force(A, model=model, layers="stem"):
        compiled(x)
    assert forced(recording) == {("stem", "forward"): A}


def test_what_cannot_run_says_where_why_and_what_would(device):
    model, x = net_and_input(device)
    expected = r"route:matmul cannot run layer 'stem'.*do not overlap.*would work: .*native"
    with pytest.raises(RuntimeError, match=expected), convscope.force("route:matmul"):
        model(x)


def test_falling_back_is_loud_and_recorded(device):
    model, x = net_and_input(device)
    with (
        pytest.warns(UserWarning, match="own pick runs instead"),
        convscope.record() as recording,
        convscope.force("route:matmul", fallback=True),
    ):
        model(x[:3])
    assert list(ran(recording, "chosen").values()) == ["fallback"] * 3 + ["forced"]
    assert "do not overlap" in recording[0].reason


def test_each_block_that_falls_back_warns_once():
    model, x = net_and_input("cpu")
    message = "own pick runs instead"
    for _ in range(2):
        with (
            pytest.warns(UserWarning, match=message) as caught,
            convscope.force("route:matmul", model=model, layers="stem", fallback=True),
        ):
            model(x)
            model(x)
        assert sum(message in str(warning.message) for warning in caught) == 1


def test_patterns_that_match_nothing_raise():
    model, x = net_and_input("cpu")
    with (
        pytest.raises(InputError, match=r"nearest .* block\.0"),
        convscope.force(A, model=model, layers="blok.0"),
    ):
        pass
    with (
        pytest.raises(InputError, match="matched no convolution"),
        convscope.force(A, layers="head"),
    ):
        model(x)


@pytest.mark.parametrize(
    "arguments",
    [
        {"algorithm": "fastest"},
        {"algorithm": "route:none"},
        {"passes": "sideways"},
        {"layers": []},
        {"model": 3},
    ],
)
def test_bad_arguments(arguments):
    with pytest.raises(InputError), convscope.force(**{"algorithm": "native"} | arguments):
        pass


def test_an_engine_cannot_run_on_the_cpu():
    model, x = net_and_input("cpu")
    with pytest.raises(RuntimeError, match="on the CPU"), convscope.force("eng0"):
        model(x)


def test_an_inner_ban_overrules_a_force_and_an_outer_one_does_not(device):
    model, x = net_and_input(device)
    with convscope.record() as recording:
        with convscope.force(A), convscope.ban(A):
            model.stem(x)
        with convscope.ban(A), convscope.force(A):
            model.stem(x)
    assert [(row.chosen, row.algorithm.startswith(A)) for row in recording] == [
        ("ban", False),
        ("forced", True),
    ]


@pytest.mark.filterwarnings("ignore:convscope")
@pytest.mark.parametrize("algorithm", ["native", A, "route:space_to_depth"])
@pytest.mark.parametrize("operator", [torch.conv2d, torch.conv_transpose2d])
def test_gradients_and_their_gradients(device, algorithm, operator):
    torch.manual_seed(0)
    shapes = (2, 2, 5, 4), (2, 2, 3, 2), (2,)
    inputs = [
        torch.randn(s, device=device, dtype=torch.float64, requires_grad=True) for s in shapes
    ]

    def convolve(x, w, bias):
        return operator(x, w, bias, 2, 1)

    with flags(deterministic=True), convscope.force(algorithm):
        assert torch.autograd.gradcheck(convolve, inputs, fast_mode=True)
        assert torch.autograd.gradgradcheck(convolve, inputs, fast_mode=True)


def test_a_double_backward_keeps_its_layer_and_its_choice(device):
    model, x = net_and_input(device)
    x.requires_grad_()
    with convscope.force(A, model=model, layers="block.0", fallback=True):
        output = model(x).square().sum()
    (gradient,) = torch.autograd.grad(output, x, create_graph=True)
    with convscope.record(model) as recording:
        gradient.square().sum().backward()
    assert {
        row.layer for row in recording if row.problem.pass_ == "forward" and row.chosen == "forced"
    } == {"block.0"}


def test_afterwards_results_are_bit_identical(device):
    model, x = net_and_input(device)

    def results():
        output = model(x)
        return [
            output,
            *torch.autograd.grad(output.square().sum(), list(model.parameters())),
            torch.get_rng_state(),
        ]

    with flags(deterministic=True):
        before = results()
        with convscope.force(B):
            during = results()
        assert all(map(torch.equal, before, results()))
    assert not all(map(torch.equal, before, during))


def test_memory_stays_bounded(device):
    algorithm = "eng0" if device == "cuda" else "route:matmul"
    code = f"""
        import torch, convscope
        torch.set_num_threads(1)
        def used():
            host = int(open("/proc/self/statm").read().split()[1]) * 4096
            return host + (torch.cuda.memory_allocated() if {device == "cuda"} else 0)
        w = torch.ones(2, 2, 1, 1, device={device!r}, requires_grad=True)
        memory = torch.ones(1, 2, 1, 5000, device={device!r})
        def shapes(first, last):
            for width in range(first, last):
                torch.conv2d(memory[..., :width], w)
        with convscope.force({algorithm!r}, check=False):
            shapes(1, 2200)  # fills the plan cache
            start = used()
            shapes(2200, 3200)
            after_shapes = used()
            with convscope.record():
                x = memory[..., :4].contiguous()
                for _ in range(100_000):
                    torch.conv2d(x, w)  # a graph whose backward never runs
            print(after_shapes - start, used() - after_shapes)
    """
    output = run_code(code, forked=device == "cpu")
    assert all(int(size) < 8 * 2**20 for size in output.split()), output


def test_a_block_inside_a_checkpoint_covers_only_its_own_layers_when_recomputed():
    model, x = net_and_input("cpu")

    def region(x):
        y = model.stem(x)
        with convscope.force("route:matmul"):
            return model.up(y)

    loss = checkpoint(region, x, use_reentrant=False).sum()
    with convscope.record(model) as recording:
        loss.backward()
    assert {layer for layer, _ in forced(recording)} == {"up"}


def test_a_block_between_other_saved_tensor_hooks_and_a_checkpoint_is_carried():
    model, x = Checkpointed(), torch.randn(2, 3, 8, 8)
    with torch.autograd.graph.save_on_cpu(), convscope.force(A, model=model, layers="block.2"):
        loss = model(x).sum()
    with convscope.record(model) as recording:
        loss.backward()
    assert forced(recording) == sites("block.2", A)


def test_each_pattern_must_match():
    model, x = net_and_input("cpu")
    with pytest.raises(InputError, match="'typo'"), convscope.force(A, layers=["stem", "typo"]):
        model(x)
    with (
        pytest.warns(UserWarning, match="'up' matched no"),
        convscope.force(A, model=model, layers="up"),
    ):
        model.stem(x)


def test_data_parallel_replicas_go_by_their_names():
    model = nn.Sequential(nn.Conv2d(2, 2, 1))
    replica = model._replicate_for_data_parallel()
    replica._modules["0"] = layer = model[0]._replicate_for_data_parallel()
    layer.weight, layer.bias = model[0].weight * 1, None
    with convscope.record() as recording, convscope.force(A, model=model, layers="0"):
        replica(torch.ones(2, 2, 4, 4))
    assert forced(recording) == {("0", "forward"): A}
