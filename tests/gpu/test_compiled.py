"""Names in Inductor's CUDA code and in its CUDA graphs, and what it runs by itself."""

import pytest
import torch
from torch import nn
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
