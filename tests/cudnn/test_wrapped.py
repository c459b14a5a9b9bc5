"""Layer names and forcing under torch's wrappers and transforms."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.func import functional_call, grad, vmap

import convscope
from convscope import Pick
from helpers import forced, net_and_input, picks_for

ROUTE = "route:split_batch_2"
PASSES = ("forward", "backward_data", "backward_filter")


@pytest.fixture
def group(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def fsdp(module, **options):
    return FullyShardedDataParallel(module, device_id=torch.device("cpu"), **options)


def nested(**options):
    model, x = net_and_input("cpu")
    model.block = fsdp(checkpoint_wrapper(model.block), **options)
    model.up = checkpoint_wrapper(model.up)
    return fsdp(model, **options), x


@pytest.mark.filterwarnings("ignore:FSDP is switching", "ignore:When using ``NO_SHARD")
@pytest.mark.parametrize("use_orig_params", [False, True])
@pytest.mark.parametrize("given", [False, True])
def test_names_are_those_of_the_state_dict(group, given, use_orig_params):
    model, x = nested(use_orig_params=use_orig_params)
    named = model if given else None
    with (
        convscope.record(named) as recording,
        convscope.force(ROUTE, model=named, layers="block.2"),
    ):
        model(x).sum().backward()
    assert {row.layer for row in recording} == {k.rpartition(".")[0] for k in model.state_dict()}
    assert forced(recording) == {("block.2", name): ROUTE for name in PASSES}


@pytest.mark.filterwarnings("ignore:FSDP is switching")
def test_names_with_the_wrappers_in_them_still_match(group):
    model, x = nested()
    long = [name for name, module in model.named_modules() if type(module) is nn.Conv2d][-1]
    assert long.count("_wrapped_module") == 3
    with convscope.record() as recording, convscope.force(ROUTE, layers=long, passes="forward"):
        model(x)
    assert forced(recording) == {("block.2", "forward"): ROUTE}
    row = next(row for row in recording if row.layer == "block.2")
    picks = picks_for("cpu", Pick(row.problem, ROUTE, layer=long))
    with convscope.record() as recording, convscope.apply(picks):
        model(x)
    assert [row.layer for row in recording if row.chosen == "pick"] == ["block.2"]


def test_a_checkpoint_wrapper_inside_ddp_inside_compile(group):
    model, x = net_and_input("cpu")
    model.block[0] = checkpoint_wrapper(model.block[0])
    wrapped = torch.compile(nn.parallel.DistributedDataParallel(model), backend="eager")
    with (
        torch.compiler.set_stance("force_eager"),
        convscope.record(wrapped) as recording,
        convscope.force(ROUTE, model=wrapped, layers="block.0"),
    ):
        wrapped(x).sum().backward()
    assert forced(recording) == {("block.0", name): ROUTE for name in PASSES}


class Stage(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Conv2d(2, 2, 1), nn.Conv2d(2, 2, 1)

    def forward(self, x):
        return self.b(self.a(x))


class Stages(Stage):
    def __init__(self, wrap):
        super().__init__()
        self.a, self.b = wrap(Stage()), wrap(Stage())

    def forward(self, x):
        return self.b(self.a(x))


@pytest.mark.filterwarnings("ignore:FSDP is switching", "ignore:When using ``NO_SHARD")
@pytest.mark.parametrize("kind", ["ddp", "fsdp", "fully_shard"])
def test_compiled_names_under_data_parallel_wrappers(group, monkeypatch, kind):
    torch._dynamo.reset()
    if kind == "ddp":  # with buckets so small that Dynamo splits its graph
        monkeypatch.setattr(dist, "_DEFAULT_FIRST_BUCKET_BYTES", 8)
        model = nn.parallel.DistributedDataParallel(Stages(lambda m: m), bucket_cap_mb=1e-5)
    else:
        mesh = dist.device_mesh.init_device_mesh("cpu", (1,))
        shard = (
            partial(fsdp, use_orig_params=True)
            if kind == "fsdp"
            else partial(fully_shard, mesh=mesh)
        )
        model = shard(Stages(shard))
    with convscope.record() as recording, convscope.force(ROUTE, layers="b.a"):
        torch.compile(model, backend="aot_eager")(torch.ones(2, 2, 3, 3)).sum().backward()
    assert {(row.layer, row.compiled) for row in recording} == {
        (name, True) for name in ("a.a", "a.b", "b.a", "b.b")
    }
    assert forced(recording) == {("b.a", name): ROUTE for name in PASSES}


def test_per_sample_gradients_are_forced_in_every_pass():
    model, x = net_and_input("cpu")
    model, x = model.double(), x.double()
    weights = {name: weight.detach() for name, weight in model.named_parameters()}

    def loss(weights, sample):
        return functional_call(model, weights, sample[None]).square().sum()

    with (
        convscope.record(model) as recording,
        convscope.force("route:direct", model=model, layers="block.2"),
    ):
        each = vmap(grad(loss), in_dims=(None, 0))(weights, x)
    assert forced(recording) == {("block.2", name): "route:direct" for name in PASSES}
    model(x[1:2]).square().sum().backward()
    for name, weight in model.named_parameters():
        torch.testing.assert_close(each[name][1], weight.grad)
