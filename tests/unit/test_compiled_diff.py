"""`diff` of an eager recording and a compiled one."""

import convscope
from convscope import Convolution, Kernel, Problem, Recording, Replaced, Step
from convscope.values.environment import Environment
from convscope.values.units import show_duration

H200 = Environment("NVIDIA H200", 91900, "2.11.0")
EAGER = Problem((8, 64, 56, 56), (64, 64, 3, 3), padding=1, dtype="bfloat16", bias=True)
COMPILED = EAGER.replace(layout="channels_last", bias=False)


def row(layer, problem, algorithm, time_us, bias_us=0):
    kernels = (Kernel("fprop", "convolution", 1, time_us), Kernel("add", "bias", 1, bias_us))
    return Convolution(
        layer,
        problem,
        "cudnn",
        algorithm,
        calls=1,
        compiled=not problem.bias,
        device_us=time_us + bias_us,
        kernels=kernels[: 1 + bool(bias_us)],
    )


def recorded(*rows, **others):
    return Recording(H200, convolutions=list(rows), **others)


def test_layers_are_paired_across_layouts_and_the_worst_comes_first():
    eager = recorded(
        *(row(name, EAGER, "eng1", 100, bias_us=30) for name in ("same", "gains", "loses", "own")),
        step=Step(1000, 900, 520),
    )
    compiled = recorded(
        row("same", EAGER.replace(bias=False), "eng1", 100),
        row("gains", COMPILED, "eng2", 60),
        row("loses", COMPILED, "eng3", 120),
        replaced=[Replaced("own", ("forward",), "Triton kernel", 1, 400)],
        step=Step(1500, 1000, 280),
    )
    result = convscope.diff(eager, compiled)
    assert result.unchanged == 1
    assert [(c.layer, c.changes, round(c.percent)) for c in result.changes] == [
        ("own", ["backend", "slower"], 300),
        ("loses", ["setting", "pick", "slower"], 20),
        ("gains", ["setting", "pick", "faster"], -40),
    ]
    text = " ".join(str(result).split())
    assert "bf16 channels_last eng3" in text and "inductor Triton kernel" in text
    assert f"other kernels from {show_duration(380)} to {show_duration(720)}" in text
    assert "bias is left out" in text
    assert [c.layer for c in convscope.diff(compiled, eager).changes] == ["gains", "loses", "own"]


def test_unnamed_compiled_calls_are_paired_by_shape():
    eager = recorded(
        *(row(name, EAGER, "eng1", us) for name, us in zip("abc", (90, 110, 50), strict=True))
    )
    compiled = recorded(row(None, COMPILED, "eng2", 150), row("c", COMPILED, "eng2", 50))
    assert [(c.layer, c.percent) for c in convscope.diff(eager, compiled).changes] == [
        (None, 50),
        ("c", 0),
    ]
