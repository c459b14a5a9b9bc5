"""Compiled and exported code has the names that the same model has in eager mode."""

import copy
import gc
import weakref
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn.utils.parametrizations import weight_norm
from torch.utils.checkpoint import checkpoint

import convscope
from convscope import Pick
from helpers import forced, picks_for

ROUTE = "route:split_batch_2"
PASSES = ("forward", "backward_data", "backward_filter")
# It shares all but the last step with Inductor, which takes seconds for each kernel that it writes.
BACKEND = "aot_eager"


@pytest.fixture(autouse=True)
def fresh_compiler(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    torch._dynamo.reset()
    # With no layouts to change, a model of convolutions alone needs no kernel from Inductor.
    with torch._inductor.config.patch({"layout_optimization": False, "cpp.vec_isa_ok": False}):
        yield


def conv(dilation=1):
    """All have one shape of weight. The dilation shows which layer a row really is."""
    return nn.Conv2d(2, 2, 3, padding=dilation, dilation=dilation, bias=False)


def chain(*dilations):
    return nn.Sequential(*map(conv, dilations))


def step(call, size=6):
    x = torch.linspace(-1, 1, 4 * size * size).reshape(2, 2, size, size).requires_grad_()
    y = call(x)
    y.backward(torch.ones_like(y))
    return y, x.grad


def seen(call, model=None, *, compiled, size=6):
    with convscope.record(model) as recording:
        step(call, size)
    assert {row.compiled for row in recording} == {compiled}
    calls = Counter()
    for row in recording:
        calls[row.model, row.layer, row.pass_, row.problem.dilation[0]] += row.calls
    return calls


class Blur(nn.Module):
    def forward(self, x):
        return F.conv2d(x, torch.full((2, 2, 3, 3), 0.1), padding=7, dilation=7)


class Odd(nn.Module):
    """Every way in which a weight's owner is not the running module."""

    def __init__(self):
        super().__init__()
        self.named = nn.ModuleDict({"a-b": conv(1), "in": conv(2)})
        self.tied, self.direct, self.normed = conv(3), conv(4), weight_norm(conv(5))
        self.tied.weight = self.named["in"].weight
        self.blur, self.kept = Blur(), chain(8, 9)
        self.again = self.named["a-b"]

    def forward(self, x):
        for layer in self.named.values():
            x = layer(x)
        x = self.direct.forward(self.tied(x))
        x = checkpoint(self.direct.forward, x, use_reentrant=False)
        x = F.conv2d(x, self.direct.weight, padding=6, dilation=6)
        x = self.blur(self.normed(x))
        return self.again(checkpoint(self.kept, x, use_reentrant=False))


@pytest.mark.both_ends
def test_names_are_the_running_modules_whoever_owns_the_weight():
    model = Odd()
    eager = seen(model, compiled=False)
    assert {layer for _, layer, _, _ in eager} >= {"", "tied", "direct", "blur", "named.a-b"}
    # Not the counts, since eager code ends its recomputation earlier.
    assert seen(torch.compile(model, backend=BACKEND), compiled=True).keys() == eager.keys()


@pytest.mark.both_ends
def test_inductor_with_a_cold_cache_and_a_warm_one():
    from torch._dynamo.utils import counters

    class Other(nn.Module):
        def __init__(self):
            super().__init__()
            self.b, self.a = chain(1, 2), conv(3)

        def forward(self, x):
            return self.a(self.b(x))

    counters.clear()
    for model in (chain(1, 2, 3), Other()):
        torch._dynamo.reset()
        compiled = torch.compile(model)
        before = step(compiled)
        assert seen(compiled, compiled=True) == seen(model, compiled=False)
        with convscope.record():
            assert all(map(torch.equal, before, step(compiled)))
    assert counters["inductor"]["fxgraph_cache_hit"] == 2 and counters["frames"]["total"] == 2


@pytest.mark.both_ends
def test_what_inductor_turns_into_matrix_products_is_named_and_leaves_the_rest_their_names():
    model = chain(1, 2, 3)
    model.insert(1, nn.Conv2d(2, 2, 1, bias=False)).insert(0, nn.Conv2d(2, 2, 1, bias=False))
    model.to(memory_format=torch.channels_last)
    x = torch.ones(2, 6, 6, 2).permute(0, 3, 1, 2)
    compiled = torch.compile(model, options={"conv_1x1_as_mm": True})
    with torch.no_grad():
        with convscope.record(steps=2) as recording:
            for _ in range(4):
                compiled(x)
        with convscope.record() as eager:
            model(x)
    assert [(row.layer, row.problem.dilation[0]) for row in recording] == [
        ("1", 1),
        ("3", 2),
        ("4", 3),
    ]
    assert [(one.layer, one.calls) for one in recording.replaced] == [("0", 2), ("2", 2)]
    explanation = convscope.explain(recording)
    assert "0 (matrix product), 2 (matrix product)" in " ".join(str(explanation).split())
    assert [one["layer"] for one in explanation.to_dict()["replaced"]] == ["0", "2"]
    changes = convscope.diff(eager, recording).changes
    assert [(c.layer, c.after.backends) for c in changes] == [
        ("0", ["inductor"]),
        ("2", ["inductor"]),
    ]


def test_the_profiler_may_start_within_a_graph_that_is_marked(monkeypatch):
    from torch._inductor.select_algorithm import extern_kernels

    model = nn.Conv2d(2, 2, 1, bias=False)
    x = torch.ones(2, 6, 6, 2).permute(0, 3, 1, 2)
    compiled = torch.compile(model, options={"conv_1x1_as_mm": True})
    profiler, multiply = torch.profiler.profile(), extern_kernels.mm

    def starting(*arguments, **named):
        if not torch.autograd._profiler_enabled():
            profiler.start()
        return multiply(*arguments, **named)

    with torch.no_grad(), convscope.record() as recording:
        compiled(x)
        monkeypatch.setattr(extern_kernels, "mm", starting)
        try:
            compiled(x), compiled(x)
        finally:
            profiler.stop()
    assert sum(event.name.startswith("convscope::compiled") for event in profiler.events()) == 1
    assert "Inductor runs every convolution" in str(convscope.explain(recording))


def test_blocks_that_share_one_graph_obey_rules_and_picks_by_layer():
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b = conv(1), conv(1)

        def forward(self, x):
            return self.b(self.a(x))

    model, counter = nn.Sequential(Block(), Block(), Block()), CompileCounterWithBackend("inductor")
    eager = seen(model, model, compiled=False)
    for block in model:
        block.compile(backend=counter)
    assert seen(model, model, compiled=True) == eager
    for given in (model, None):
        with convscope.record() as recording, convscope.force(ROUTE, model=given, layers="1.b"):
            step(model)
        assert forced(recording) == {("1.b", name): ROUTE for name in PASSES}
    picks = picks_for("cpu", Pick(recording[0].problem, ROUTE, layer="2.a"))
    with convscope.record() as recording, pytest.warns(match="only"), convscope.apply(picks):
        step(model)
    assert [row.layer for row in recording if row.chosen == "pick"] == ["2.a"]
    assert counter.frame_count == 1

    gone = weakref.ref(model[0].a)
    del model, block, given
    gc.collect()
    torch._dynamo.reset()
    gc.collect()
    assert gone() is None


@pytest.mark.parametrize("backend", ["eager", BACKEND])
def test_a_graph_break_and_a_module_that_changes_without_a_recompilation(backend):
    class Switch(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.left, self.right = conv(1), conv(2), conv(2)
            self.chosen = [self.left]

        def forward(self, x):
            def later(x):  # which leaves the rewritten code with no hash
                return self.chosen[0](x)

            x = self.first(x)
            torch._dynamo.graph_break()
            return later(x)

    model, counter = Switch(), CompileCounterWithBackend(backend)
    compiled = torch.compile(model, backend=counter)
    with convscope.record() as recording:
        step(compiled)
        model.chosen[0] = model.right
        step(compiled)
    assert Counter((row.layer, row.calls) for row in recording) == {
        ("first", 2): 3,
        ("left", 1): 3,
        ("right", 1): 3,
    }
    assert counter.frame_count == 2


def test_torchs_own_modules_compiled_in_place():
    """Older releases of torch run them eagerly."""
    whole, parts = chain(1, 2), chain(1, 2)
    for module in (whole, *parts):
        module.compile(backend="eager")
    for model in (whole, parts):
        with convscope.record() as recording:
            step(model)
        assert {(row.layer, row.problem.dilation[0]) for row in recording} == {("0", 1), ("1", 2)}


def test_a_nested_region_does_not_take_the_names_of_the_layers_around_it():
    class Region(nn.Sequential):
        @torch.compiler.nested_compile_region
        def forward(self, x):
            return self[0](x)

    model = nn.Sequential(conv(1), Region(conv(2)), Region(conv(2)))
    calls = seen(torch.compile(model, backend=BACKEND), compiled=True)
    assert {(layer, dilation) for _, layer, _, dilation in calls} == {("0", 1), (None, 2)}


def test_a_compiled_function_of_two_models_with_autocast_and_dynamic_shapes():
    student = chain(1, 2)
    models = {"student": student, "teacher": nn.Sequential(copy.deepcopy(student))}

    def both(x):
        with torch.autocast("cpu"):
            return models["teacher"](models["student"](x))

    compiled = torch.compile(both, backend=BACKEND, dynamic=True)
    for size in (6, 9):
        assert seen(compiled, compiled=True, size=size) == seen(both, compiled=False, size=size)


def test_a_convolution_that_dynamo_cannot_see_costs_the_names_and_says_so():
    @torch.compiler.allow_in_graph
    def hidden(x, weight):
        return F.conv2d(x, weight, padding=1)

    model = chain(2, 3)
    compiled = torch.compile(lambda x: model(hidden(x, model[1].weight)), backend=BACKEND)
    with convscope.record() as recording:
        step(compiled)
    assert {row.layer for row in recording} == {None}
    assert "do not match those that Dynamo traced" in str(recording.notes)
    with (
        pytest.raises(RuntimeError, match=r"no layer name, because .* do not match"),
        convscope.force(ROUTE, layers="0"),
    ):
        step(compiled)
    for _ in range(2):
        with (
            pytest.warns(UserWarning, match="no layer name|matched no") as caught,
            convscope.force(ROUTE, model=model, layers="0", passes="forward", fallback=True),
        ):
            step(compiled)
            step(compiled)
        assert sum("no layer name" in str(one.message) for one in caught) == 3  # the problems


@pytest.mark.both_ends
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_exported_modules():
    class Small(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.blur, self.direct = chain(1, 2), Blur(), conv(4)

        def forward(self, x):
            x = self.direct.forward(self.blur(self.body(x)))
            return F.conv2d(x, self.direct.weight, padding=6, dilation=6)

    model = Small()
    module = torch.export.export(model, (torch.ones(2, 2, 6, 6),)).module()
    assert seen(module, compiled=True) == seen(model, compiled=False)
    with convscope.record() as recording, convscope.force(ROUTE, model=module, layers="body.1"):
        step(module)
    assert forced(recording) == {("body.1", name): ROUTE for name in PASSES}


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_an_exported_region_without_gradients():
    class Frozen(nn.Sequential):
        def forward(self, x):
            with torch.no_grad():
                return self[0](x)

    x = torch.ones(2, 2, 6, 6)
    program = torch.export.export(nn.Sequential(Frozen(conv(1)), conv(2)), (x,))
    for module, names in (
        (torch.export.unflatten(program), ["0.0", "1"]),
        (program.run_decompositions({}).module(), [None, "1"]),
    ):
        with convscope.record() as recording:
            module(x)
        assert [row.layer for row in recording] == names
