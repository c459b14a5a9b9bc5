"""Names in Inductor's CUDA code and in its CUDA graphs, and what it runs by itself."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp
from torch.utils.checkpoint import checkpoint

import convscope
from helpers import forced

PASSES = ("forward", "backward_data", "backward_filter")


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch._dynamo.reset()
    with torch._inductor.config.patch(compile_threads=1):
        yield
    torch._dynamo.reset()


class Block(nn.Module):
    """Its weights have one shape. The dilation shows which layer a row really is."""

    def __init__(self):
        super().__init__()
        self.a, self.b, self.c = (nn.Conv2d(32, 32, 3, padding=d, dilation=d) for d in (1, 2, 3))

    def forward(self, x):
        return self.c(checkpoint(self.b, x, use_reentrant=False) + self.a(x))


def sites(recording):
    return {(row.layer, row.pass_, row.problem.dilation) for row in recording}


def test_blocks_that_share_a_graph_keep_their_names_while_it_is_captured():
    model = nn.Sequential(Block(), Block()).cuda()
    x = torch.randn(4, 32, 16, 16, device="cuda", requires_grad=True)

    def step():
        torch.compiler.cudagraph_mark_step_begin()
        model.zero_grad()
        x.grad = None
        with torch.autocast("cuda"):
            y = model(x.half())
        y.sum().backward()

    with convscope.record() as eager:
        step()
    for block in model:
        block.compile(mode="reduce-overhead")
    with convscope.record() as recording, convscope.force("native", layers="1.b"):
        for _ in range(3):
            step()
    assert sites(recording) == sites(eager) == sites(r for r in recording if r.captured_calls)
    assert all(row.compiled for row in recording)
    assert set(forced(recording)) == {("1.b", name) for name in PASSES}


def test_only_a_layer_that_freezing_folds_loses_its_name():
    block = Block()
    model = nn.Sequential(block.a, nn.BatchNorm2d(32), block.b, nn.ReLU(), block.c).cuda().eval()
    with (
        torch._inductor.config.patch(freezing=True),
        torch.no_grad(),
        convscope.record() as recording,
    ):
        torch.compile(model)(torch.randn(4, 32, 16, 16, device="cuda"))
    assert {row.problem.dilation[0]: row.layer for row in recording} == {1: None, 2: "2", 3: "4"}
    assert "could not be matched" in " ".join(recording.notes)


@pytest.fixture
def group(tmp_path, monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    monkeypatch.setattr(dist, "_DEFAULT_FIRST_BUCKET_BYTES", 8)  # no larger than the others
    dist.init_process_group("nccl", f"file://{tmp_path}/store", rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def data_parallel(kind, model):
    if kind == "ddp":  # with buckets so small that Dynamo splits its graph
        return nn.parallel.DistributedDataParallel(model, bucket_cap_mb=0.01)
    if kind == "fsdp":
        policy = fsdp.wrap.ModuleWrapPolicy({Block})
        return fsdp.FullyShardedDataParallel(model, auto_wrap_policy=policy, use_orig_params=True)
    for module in (*model, model):
        fsdp.fully_shard(module, mp_policy=fsdp.MixedPrecisionPolicy(param_dtype=torch.bfloat16))
    return model


@pytest.mark.filterwarnings("ignore:FSDP is switching", "ignore:When using ``NO_SHARD")
@pytest.mark.parametrize("kind", ["ddp", "fsdp", "fully_shard"])
def test_names_under_data_parallel_wrappers_with_dynamic_shapes(group, kind):
    model = data_parallel(kind, nn.Sequential(Block(), Block()).cuda())
    compiled = torch.compile(model, dynamic=True)
    with convscope.record() as recording, convscope.force("native", layers="1.b"):
        for size in (12, 20):
            x = torch.randn(4, 32, size, size, device="cuda", requires_grad=True)
            compiled(x).sum().backward()
    assert sites(recording) == {
        (f"{block}.{layer}", name, (dilation, dilation))
        for block in range(2)
        for dilation, layer in enumerate("abc", 1)
        for name in PASSES
    }
    assert any(row.compiled for row in recording)
    assert set(forced(recording)) == {("1.b", name) for name in PASSES}


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"conv_1x1_as_mm": True}, "matrix product"),
        ({"max_autotune": True, "max_autotune_conv_backends": "ATEN,TRITON"}, "Triton kernel"),
    ],
)
def test_what_inductor_runs_itself_is_named_and_timed(options, words, monkeypatch):
    from torch._inductor.kernel import conv

    # It is to take the first and the last, whatever its timing would say.
    def first_template(name, choices, *arguments, choose=conv.autotune_select_algorithm, **named):
        return choose(name, choices[1:2] or choices, *arguments, **named)

    monkeypatch.setattr(conv, "autotune_select_algorithm", first_template)
    size = 1 if "conv_1x1_as_mm" in options else 3
    model = nn.Sequential(
        nn.Conv2d(256, 256, size, padding=size // 2, bias=False),
        nn.Conv2d(256, 16, 3, padding=2, dilation=2, bias=False),
        nn.Conv2d(16, 16, size, padding=size // 2, bias=False),
    ).to("cuda", torch.half, memory_format=torch.channels_last)
    x = torch.randn(16, 64, 64, 256, device="cuda").half().permute(0, 3, 1, 2)
    compiled = torch.compile(model, options=options | {"fx_graph_cache": False})
    with torch.no_grad():
        compiled(x)
        with convscope.record(timed=True) as recording:
            for _ in range(4):
                compiled(x)
    assert [row.layer for row in recording] == ["1"]
    large, small = recording.replaced
    assert [(r.layer, r.description, r.calls) for r in recording.replaced] == [
        ("0", words, 4),
        ("2", words, 4),
    ]
    assert large.device_us > small.device_us > 0
    assert f"0 ({words}, " in " ".join(recording.notes)
