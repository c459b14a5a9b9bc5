"""An eager tune's picks serve compiled code too."""

import copy
import random
from collections import Counter

import pytest
import torch

import convscope
import forked_python
from convscope import Convolution, Picks, Problem
from convscope.bench import client
from convscope.picks.file import Pick
from convscope.results.problem_files import Job
from convscope.search.efforts import Options
from convscope.search.shortlist import SearchTimes
from convscope.search.tuner import Tuner
from convscope.tuning.forms import CompiledForms
from convscope.values.problem import PASSES, canonical
from fake_bench import FakeBench
from helpers import net_and_input, picks_for

DENSE = Problem((8, 128, 16, 16), (128, 128, 3, 3), dtype="float16", bias=True)


def recorded(*problems, **fields):
    rows = (Convolution("a", canonical(p), "cudnn", "eng1", 2, **fields) for p in problems)
    return [Job(row.problem, row.calls, [row]) for row in rows]


def forms_of(jobs):
    return [str(job.problem) for job in CompiledForms(jobs, on_cpu=False).jobs()]


def test_the_bias_goes_and_only_two_dimensions_change_layout():
    plain = DENSE.replace(bias=False)
    last = plain.replace(layout="channels_last")
    assert forms_of(recorded(DENSE)) == [str(plain), str(last)]
    assert forms_of(recorded(DENSE, plain)) == [str(last)]
    for spatial in ((16,), (16, 16, 16)):
        other = Problem((8, 128, *spatial), (128, 128, *(3 for _ in spatial)), bias=True)
        assert forms_of(recorded(other)) == [str(other.replace(bias=False))]
    assert forms_of([*recorded(last), *recorded(DENSE, compiled=True), Job(DENSE)]) == []


def inductor_converts(problems):
    """Its own verdict on a training graph of these layers, on any device but the CPU."""
    from torch._inductor.graph import GraphLowering

    graph = torch.fx.Graph()
    for p in problems:
        operands = [graph.placeholder(f"t{len(graph.nodes)}") for _ in range(2)]
        for node, shape in zip(operands, (p.input, p.weight), strict=True):
            node.meta["val"] = torch.empty(shape, device="meta")
        geometry = p.stride, p.padding, p.dilation, p.transposed, p.output_padding, p.groups
        graph.call_function(torch.ops.aten.convolution.default, (*operands, None, *geometry))
    return GraphLowering.decide_layout_opt(torch.fx.GraphModule({}, graph), is_inference=False)


@pytest.mark.both_ends
def test_a_backward_goes_channels_last_just_where_some_graph_of_inductors_would():
    draw, verdicts = random.Random(0), set()
    for _ in range(60):
        layers = []
        for _ in range(2):
            inputs, outputs = (draw.choice([16, 64, 128, 256]) for _ in range(2))
            groups, taps = draw.choice([1, 1, 2, min(inputs, outputs)]), draw.choice([1, 3])
            weight = outputs, inputs // groups, taps, taps
            layers.append(Problem((2, inputs, 8, 8), weight, groups=groups, pass_=PASSES[1]))
        ours = CompiledForms(recorded(*layers), on_cpu=False).converted(layers[0])
        theirs = inductor_converts(layers[:1]) or inductor_converts(layers)
        # A larger layer may make up for a small one, unless it is itself in the way.
        assert (ours.layout == "channels_last") == theirs or (
            not theirs and not inductor_converts(layers[1:]) and max(layers[0].weight[:2]) <= 64
        )
        verdicts.add(theirs)
    assert verdicts == {True, False}


def search(problem, times, shortlist=None):
    bench = FakeBench(copy.deepcopy(times), problem=problem)
    tuner = Tuner.on(bench, Job(problem), Options(), shortlist)
    pick = tuner.run()
    return pick, SearchTimes.of(problem, pick.algorithm, tuner.search.candidates.values()), bench


def test_a_form_gets_the_pick_of_a_whole_search_from_far_fewer_plans():
    draw, built, gain = random.Random(0), Counter(), Counter()
    for _ in range(40):
        here, there = ({f"eng{n}": draw.uniform(100, 400) for n in range(12)} for _ in range(2))
        moves, own, bias = draw.uniform(10, 90), draw.uniform(80, 300), draw.uniform(5, 60)
        moved = {f"route:relayout/{name}": us + moves for name, us in there.items()}
        eager = {name: us + 2 * bias for name, us in here.items()} | moved
        eager |= {f"route:bias/{name}": us + bias for name, us in here.items()}
        _, eager_times, _ = search(DENSE, eager | {"route:matmul": own + bias})
        plain = DENSE.replace(bias=False)
        for form, times in ((plain, here | moved), (plain.replace(layout="nhwc"), there)):
            times = times | {"route:matmul": own}
            whole, _, thorough = search(form, times)
            pick, _, brief = search(form, times, eager_times.shortlist_for(form))
            assert pick.time_us == pytest.approx(times[pick.algorithm], abs=1e-3)
            assert ("check", pick.algorithm) in brief.log and pick.time_us <= pick.heuristic_us
            for name, one, bench in (("whole", whole, thorough), ("brief", pick, brief)):
                built[name] += len(bench.built())
                gain[name] += one.heuristic_us - one.time_us
    assert gain["brief"] > 0.98 * gain["whole"] and built["brief"] < 0.6 * built["whole"]


def test_forms_are_saved_resumed_and_never_replace_a_chosen_pick(tmp_path, monkeypatch):
    monkeypatch.setattr(client, "COMMAND", forked_python.worker())
    model, x = net_and_input("cpu")
    with torch.no_grad(), convscope.record(model) as eager:
        model(x)
    model.to(memory_format=torch.channels_last)  # which is all that Inductor does on the CPU
    with torch.no_grad(), convscope.record(model) as converted:
        model(x)
    options = {"device": "cpu", "routes": False, "output": tmp_path / "picks.json"}
    assert len(convscope.tune(eager, eager_only=True, **options)) == 3
    chosen = Pick(converted[0].problem, "route:split_batch_2")
    picks_for("cpu", chosen).save(options["output"])

    picks = convscope.tune(eager, **options)
    assert picks.account == (
        "Of 3 problems: 3 tuned before. Of 3 forms for compiled code: 2 tuned, 1 tuned before."
    )
    assert chosen in picks and "2 more, for the forms" in str(picks)
    assert "Once compiled" in picks.saving
    with torch.no_grad(), convscope.apply(options["output"], strict=True) as applied:
        model(x)
    assert applied.share == 1
    assert "forms for compiled code: 3 tuned before" in convscope.tune(eager, **options).account
    # The job's own problems get a whole search.
    assert convscope.tune(converted, **options).account == "Of 3 problems: 3 tuned."
    assert not any("for-compiled" in pick.source for pick in Picks.load(options["output"]))


@pytest.mark.gpu
@torch.no_grad()
def test_inductor_finds_a_pick_for_every_call():
    model = torch.nn.Sequential(
        torch.nn.Conv2d(8, 128, 3), torch.nn.Conv2d(128, 128, 3, groups=128)
    ).cuda()
    x = torch.randn(4, 8, 16, 16, device="cuda")
    with convscope.record() as eager:
        model(x)
    picks, layouts = convscope.tune(eager, routes=False), set()
    for dynamic in (False, True):
        torch.compiler.reset()
        step = torch.compile(model, dynamic=dynamic)
        step(x)
        with convscope.apply(picks, strict=True), convscope.record() as recording:
            step(x)
        assert [(row.chosen, bool(row.problem.bias)) for row in recording] == [("pick", False)] * 2
        layouts.add(recording[0].problem.layout)
    assert layouts == {"contiguous", "channels_last"}
