"""Tracers do not note a layer whose `forward` is called directly. Eager mode is the reference."""

import io
import itertools
import types

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.parametrizations import weight_norm

import convscope

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")
X = torch.ones(1, 2, 4, 4)
operator = F.conv2d


def like_a_layer(dilation):
    """What a layer's forward passes after its weight."""
    return None, (1, 1), (0, 0), (dilation, dilation), 1


def by_attribute(host, x):
    return host.inner.forward(x)


def stored(self, x):
    return self.stored(x)


def under_a_misleading_name(self, x):
    weighted_conv2d = self.inner.forward
    return weighted_conv2d(x)


def beside_the_operator(self, x):
    return self.stored(x) + F.conv2d(x, self.weight, *self.settings)


def beside_the_operator_with_one_weight(self, x):
    return self.inner.forward(x) + F.conv2d(x, self.inner.weight, *self.settings)


def instead_of_the_operator(self, x):
    return self.stored(x) if x.shape[1] == 2 else F.conv2d(x, self.weight)


def operator_with_few_arguments(self, x):
    return F.conv2d(torch.relu(x), self.inner.weight, dilation=self.settings[3])


def operator_with_all_arguments(self, x):
    return F.conv2d(x.contiguous(), self.inner.weight, *self.settings)


def operator_with_its_own_weight(self, x):
    return F.conv2d(self.pad(x), self.weight * 2, *self.settings)


def operator_by_another_name(self, x):
    return operator(x, self.inner.weight, dilation=self.settings[3])


def as_usual(self, x):
    return self.inner(x)


def after_its_base(self, x):
    x = nn.Conv2d.forward(self, x) if isinstance(self, nn.Conv2d) else x
    return self.stored(x)


STYLES = (
    by_attribute,
    stored,
    under_a_misleading_name,
    beside_the_operator,
    beside_the_operator_with_one_weight,
    instead_of_the_operator,
    operator_with_few_arguments,
    operator_with_all_arguments,
    operator_with_its_own_weight,
    operator_by_another_name,
    as_usual,
    after_its_base,
)
WEIGHTS = ("plain", "normed", "tied", "the host's")


def host_of(style, host, weight, dilations):
    """Every call has a dilation of its own, which shows the row that it is."""
    base = nn.Module if host == "module" else nn.Conv2d
    made = base if host in ("patched", "hooked") else type("Host", (base,), {"forward": style})
    module = made() if host == "module" else made(2, 2, 1, dilation=next(dilations))
    module.weight = nn.Parameter(torch.ones(2, 2, 1, 1))
    module.twin, module.pad = nn.Conv2d(2, 2, 1), nn.ZeroPad2d(0)
    module.inner = nn.Conv2d(2, 2, 1, dilation=next(dilations))
    if weight == "normed":
        weight_norm(module.inner)
    elif weight == "tied":
        module.inner.weight = module.twin.weight
    elif weight == "the host's":
        module.inner.weight = module.weight
    module.stored, module.settings = module.inner.forward, like_a_layer(next(dilations))
    if host == "patched":
        module.forward = types.MethodType(style, module)
    elif host == "hooked":
        module.register_forward_hook(lambda self, _, output: style(self, output))
    return module


def names(call, *, traced=True):
    with convscope.record() as recording:
        call(X)
    assert {row.compiled for row in recording} == {traced}
    return {row.problem.dilation[0]: row.layer for row in recording}


def compiled(model):
    torch._dynamo.reset()
    return torch.compile(model, backend="eager")


def exported(model):
    return torch.export.export(model, (X,), strict=False).module()


def strictly_exported(model):
    return torch.export.export(model, (X,), strict=True).module()


@pytest.mark.parametrize(
    ("trace", "host", "weights"),
    [
        pytest.param(compiled, "module", WEIGHTS, marks=pytest.mark.both_ends),
        (compiled, "subclass", WEIGHTS),
        (compiled, "patched", WEIGHTS[:2]),
        (compiled, "hooked", WEIGHTS[2:]),
        (exported, "module", WEIGHTS),
        (exported, "hooked", WEIGHTS[2:]),
        (strictly_exported, "module", WEIGHTS[:2]),
    ],
)
def test_a_call_has_its_eager_name_or_none(trace, host, weights):
    cases, dilations = list(itertools.product(STYLES, weights)), itertools.count(1)
    model = nn.Sequential(*(host_of(style, host, weight, dilations) for style, weight in cases))
    eager, traced = names(model, traced=False), names(trace(model))
    assert traced.keys() == eager.keys()
    named = {as_usual, operator_with_all_arguments, operator_with_its_own_weight}
    if trace is not exported:  # which keeps only the lines of functions called forward
        named.add(by_attribute)
    if trace is not strictly_exported:
        named |= {operator_with_few_arguments, operator_by_another_name}
    for dilation, name in eager.items():
        style, weight = cases[int(name.partition(".")[0])]
        must_have_one = style in named and weight in ("plain", "normed")
        must_have_one |= style is as_usual and weight == "tied"
        allowed = [name] if must_have_one else [name, None]
        assert traced[dilation] in allowed, (style.__name__, weight)


def test_a_call_with_no_name_has_a_reason():
    with convscope.record() as recording:
        compiled(host_of(stored, "module", "normed", itertools.count(1)))(X)
    assert recording[0].layer is None and "`forward` is called directly" in str(recording.notes)


def test_a_weight_tied_to_that_of_a_namesake_does_not_give_its_name():
    model = nn.Sequential(
        *(host_of(by_attribute, "module", "plain", itertools.count(n)) for n in (1, 3))
    )
    model[1].inner.weight = model[0].inner.weight
    assert names(compiled(model)) == {1: "0.inner", 3: None}


@pytest.mark.filterwarnings("ignore:The given buffer is not writable")
def test_tied_layers_keep_their_names_when_loaded_or_unflattened_and_compiled():
    model, file = nn.Sequential(nn.Conv2d(2, 2, 1), nn.Conv2d(2, 2, 1, dilation=2)), io.BytesIO()
    model[1].weight = model[0].weight
    program = torch.export.export(model, (X,), strict=False)
    torch.export.save(program, file)
    file.seek(0)
    for call in (torch.export.load(file).module(), compiled(torch.export.unflatten(program))):
        assert names(call) == {1: "0", 2: "1"}


class Scaled(nn.Conv2d):
    def _conv_forward(self, x, weight, bias):
        return F.conv2d(x, weight * 2, bias, dilation=self.dilation)


@pytest.mark.parametrize("trace", [compiled, exported, strictly_exported])
def test_subclasses_that_inherit_their_forward(trace):
    class Local(nn.Conv2d):
        pass

    host = host_of(stored, "module", "plain", itertools.count(1))
    host.inner = Scaled(2, 2, 1, dilation=3)
    host.stored = host.inner.forward
    traced = names(trace(nn.Sequential(Local(2, 2, 1), Scaled(2, 2, 1, dilation=2), host)))
    assert (traced[1], traced[2]) == ("0", "1") and traced[3] in ("2.inner", None)


def test_a_subclass_compiled_in_place_that_calls_its_base():
    class Padded(nn.Conv2d):
        def forward(self, x):
            return super().forward(F.pad(x, [1] * 4))

    model = nn.Sequential(Padded(2, 2, 1), Padded(2, 2, 1, dilation=2))
    for layer in model:
        layer.compile(backend="eager")
    assert names(model) == {1: "0", 2: "1"}


def test_a_layers_forward_compiled_by_itself():
    class Holder(nn.Sequential):
        def forward(self, x):
            return forward(x)

    model = Holder(nn.Conv2d(2, 2, 1))
    forward = compiled(model[0].forward)
    assert names(model) == {1: "0"}
