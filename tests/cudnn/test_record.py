import copy
import io
import json
import threading
import time

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import convscope
from convscope import Problem, Recording
from convscope.native import layers
from helpers import Net, flags, net_and_input, ran, run_code

LAYERS = ("stem", "block.0", "block.2", "up")
PASSES = ("forward", "backward_data", "backward_filter")
EVERY_SITE = {(layer, name) for layer in LAYERS for name in PASSES} - {("stem", "backward_data")}


@pytest.mark.parametrize("give_model", [True, False])
def test_every_layer_and_pass_is_named(device, give_model):
    model, x = net_and_input(device)
    with convscope.record(model if give_model else None) as recording:
        for _ in range(3):
            model(x).sum().backward()
    assert ran(recording, "calls") == dict.fromkeys(EVERY_SITE, 3)
    assert recording.steps == 3
    assert ran(recording, "problem")["up", "backward_filter"] == Problem(
        (4, 8, 12, 12), (8, 4, 2, 2), stride=2, transposed=True, pass_="backward_filter"
    )
    assert all(bool(row.algorithm) == (device == "cuda") for row in recording)
    assert max(map(len, str(recording).splitlines())) <= 100


def test_results_random_state_and_model_are_untouched(device):
    def train():
        model, x = net_and_input(device)
        with flags(deterministic=True):
            model(x).square().sum().backward()
        return model, [p.grad for p in model.parameters()] + [torch.rand(3, device=device)]

    plain_model, plain = train()
    with convscope.record():
        model, recorded = train()
        torch.save(copy.deepcopy(model), io.BytesIO())
    assert all(map(torch.equal, plain, recorded))
    assert vars(model.stem).keys() == vars(plain_model.stem).keys()
    assert not model.stem._forward_hooks and not model.stem._forward_pre_hooks


def test_autocast_shows_the_type_that_ran(device):
    model, x = net_and_input(device)
    with convscope.record(model) as recording:
        with torch.autocast(device, torch.bfloat16):
            output = model(x)
        output.sum().backward()
    assert set(ran(recording)) == EVERY_SITE
    assert {row.problem.dtype for row in recording} == {"bfloat16"}


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointed_layers_keep_their_names(device, reentrant):
    class Checkpointed(Net):
        def forward(self, x):
            return self.up(checkpoint(self.block, self.stem(x), use_reentrant=reentrant))

    model = Checkpointed().to(device)
    with convscope.record() as recording:
        model(torch.randn(2, 3, 8, 8, device=device)).sum().backward()
    calls = ran(recording, "calls")
    assert set(calls) == EVERY_SITE
    assert (calls["block.0", "forward"], calls["up", "forward"], recording.steps) == (2, 1, 1)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_same_padding_unbatched_and_1d(device):
    conv = nn.Conv1d(4, 6, 4, padding="same").to(device)
    with convscope.record(conv) as recording:
        conv(torch.randn(4, 20, device=device))
    assert [row.problem for row in recording] == [Problem((4, 20), (6, 4, 4), padding="same")]


def test_unaligned_and_strided_views(device):
    memory, w = torch.randn(2000, device=device), torch.randn(4, 4, 3, 3, device=device)
    with convscope.record() as recording:
        functional.conv2d(memory[1:513].view(2, 4, 8, 8), w)
        functional.conv2d(memory[1:1025:2].view(2, 4, 8, 8), w)
    assert [(row.problem.alignment, row.copied) for row in recording] == [
        ((4, 32), ()),
        (32, ("input",)),
    ]
    assert recording.to_dict()["convolutions"][0]["problem"]["alignment"] == 4


def test_empty_batches_and_other_types_are_accounted_for():
    with convscope.record() as recording:
        functional.conv2d(torch.zeros(0, 2, 4, 4), torch.ones(2, 2, 1, 1))
        functional.conv2d(torch.ones(1, 2, 4, 4).long(), torch.ones(2, 2, 1, 1).long())
    assert [row.backend for row in recording] == ["empty"]
    assert recording.notes == ["1 calls had type Long, and are not listed."]


def test_pytorchs_own_errors_are_unchanged(device):
    def message():
        with pytest.raises(RuntimeError) as error:
            functional.conv2d(
                torch.ones(1, 3, 4, 4, device=device), torch.ones(2, 2, 1, 1, device=device)
            )
        return str(error.value)

    plain = message()
    with convscope.record(), convscope.force("native"):
        assert message() == plain


def test_the_recording_can_be_read_in_the_block_and_survives_an_error(tmp_path):
    model, x = net_and_input("cpu")
    with pytest.raises(KeyError), convscope.record(model) as recording:
        model.stem(x)
        assert len(recording) == 1
        recording.save(tmp_path / "early.json")
        model(x)
        raise KeyError
    model(x)
    assert len(Recording.load(tmp_path / "early.json")) == 1
    assert type(recording) is Recording
    assert [row.calls for row in recording] == [2, 1, 1, 1]


@pytest.mark.parametrize("training", [True, False])
def test_step_limit(training):
    model, x = net_and_input("cpu")
    with convscope.record(model, steps=2) as recording, torch.set_grad_enabled(training):
        for _ in range(5):
            loss = model(x).sum()
            if training:
                loss.backward()
    assert {row.calls for row in recording} == {2}


def test_follow_prints_picks_once_and_calls_each_time(capfd):
    model, x = net_and_input("cpu")
    for follow, lines in ((True, 4), ("calls", 8)):
        with convscope.record(model, follow=follow):
            model(x), model(x)
        assert capfd.readouterr().err.count("convscope: step") == lines


def test_a_backward_alone_is_named_by_its_weight(device):
    model, x = net_and_input(device)
    with torch.autocast(device, torch.bfloat16):
        loss = model(x).sum()
    with convscope.record(model) as recording:
        loss.backward()
    assert set(ran(recording)) == {site for site in EVERY_SITE if site[1] != "forward"}


def test_threads_do_not_mix_their_layers_up(device):
    convolutions = nn.ModuleList(nn.Conv2d(2, 2 + i, 1) for i in range(4)).to(device)
    x = torch.randn(1, 2, 4, 4, device=device)

    def train(layer):
        for _ in range(50):
            layer(x).sum().backward()

    with convscope.record(convolutions) as recording:
        threads = [threading.Thread(target=train, args=(layer,)) for layer in convolutions]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert all(row.problem.weight[0] == 2 + int(row.layer) for row in recording)
    assert sum(row.calls for row in recording) == 400


def test_compiled_code_keeps_its_graph_count(device):
    from torch._dynamo.testing import CompileCounterWithBackend

    torch._dynamo.reset()
    model, x = net_and_input(device)
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(model, backend=counter, fullgraph=True)
    with convscope.record(model) as recording:
        compiled(x).sum().backward()
    compiled(x).sum().backward()
    assert counter.frame_count == 1
    assert sum(row.calls for row in recording) == len(EVERY_SITE)
    assert all(row.compiled for row in recording) and set(ran(recording)) == set(EVERY_SITE)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no TorchScript")
def test_traced_code_is_recorded():
    model, x = net_and_input("cpu")
    traced = torch.jit.trace(model, x)
    with convscope.record() as recording:
        traced(x)
    assert sum(row.calls for row in recording if row.compiled) == 4
    assert "no layer name, because TorchScript" in str(recording.notes)


def test_nvtx_labels_reach_the_profiler(device):
    model, x = net_and_input(device)
    with convscope.record(model, nvtx=True) as recording, torch.profiler.profile() as profiler:
        model(x)
    algorithm = ran(recording)["block.0", "forward"] or "native"
    assert f"block.0 forward {algorithm}" in {event.name for event in profiler.events()}


def test_ten_thousand_blocks_while_other_threads_convolve(device):
    code = f"""
        import threading, torch, convscope
        torch.set_num_threads(1)
        with convscope.record(): pass
        stop, counts = threading.Event(), [0, 0]
        def train(index):
            conv = torch.nn.Conv2d(2, 2, 3).to({device!r})
            x = torch.ones(1, 2, 5, 5, device={device!r})
            while not stop.is_set():
                conv(x).sum().backward()
                counts[index] += 1
        threads = [threading.Thread(target=train, args=(i,)) for i in range(2)]
        for thread in threads: thread.start()
        while not all(counts): stop.wait(0.01)
        rows = 0
        for i in range(10_000):
            with convscope.record() as recording:
                if i % 100 == 0: stop.wait(0.002)
            rows += len(recording)
        stop.set()
        for thread in threads: thread.join()
        print(rows)
    """
    output = run_code(code, forked=device == "cpu")
    assert int(output) > 0


def test_import_touches_nothing_and_first_use_is_silent():
    output = run_code("""
        import json, sys, warnings, convscope
        early = "torch" in sys.modules
        import torch
        convscope.record, convscope.force
        ask = torch._C._dispatch_has_kernel_for_dispatch_key
        has_kernel = lambda: ask("aten::_convolution", "CPU")
        before = has_kernel()
        warnings.simplefilter("error")
        with convscope.record(): pass
        print(json.dumps([early, before, has_kernel(), torch.cuda.is_initialized()]))
    """)
    assert json.loads(output) == [False, False, True, False]


def test_steps_with_a_teacher_two_views_or_a_forgotten_no_grad():
    student, x = net_and_input("cpu")
    teacher = copy.deepcopy(student)
    with convscope.record() as recording:
        for _ in range(3):
            loss = student(x).sum() + student(x).sum()
            with torch.no_grad():
                teacher(x)
            loss.backward()
    assert recording.steps == 3
    with convscope.record() as recording:
        for _ in range(20):
            student(x)
    assert recording.steps == 20


def test_steps_in_compiled_code_whose_layers_look_alike():
    torch._dynamo.reset()
    model = torch.compile(
        nn.Sequential(*(nn.Conv2d(2, 2, 1) for _ in range(3))), backend="aot_eager"
    )
    with convscope.record() as recording:
        for _ in range(2):
            model(torch.ones(1, 2, 4, 4)).sum().backward()
    assert recording.steps == 2


def test_dynamo_does_not_compile_our_naming_code():
    from torch._dynamo.utils import counters

    def frames_compiled():
        torch._dynamo.reset()
        counters.clear()
        conv = nn.Conv2d(2, 2, 1)
        stack = nn.Sequential(conv)

        @torch.compile(backend="eager")
        def run(x):
            for _ in range(2):
                torch._dynamo.graph_break()
                x = stack(x)
            return x

        run(torch.ones(1, 2, 4, 4))
        return counters["frames"]["total"]

    plain = frames_compiled()
    with convscope.record():
        assert frames_compiled() == plain


def test_an_exception_from_a_signal_handler_reaches_the_main_thread_and_no_other(monkeypatch):
    def interrupted(model):
        raise TimeoutError  # as if a handler had run while we were naming the layer

    def run():
        nn.Conv2d(1, 1, 1)(torch.ones(1, 1, 2, 2))
        time.sleep(0.05)
        for _ in range(1000):
            pass

    monkeypatch.setattr(layers, "_paths", interrupted)
    with convscope.record() as recording:
        thread = threading.Thread(target=run)
        thread.start()
        thread.join()
        time.sleep(0.05)
        with pytest.raises(TimeoutError):
            run()
    assert recording[0].layer is None


def test_naming_runs_none_of_the_models_code():
    class Touchy(nn.Sequential):
        def named_children(self):
            raise ValueError

    with convscope.record() as recording:
        Touchy(nn.Conv2d(2, 2, 1))(torch.ones(1, 2, 2, 2))
    assert recording[0].layer == "0"


def test_names_follow_a_model_that_is_changed():
    def names():
        with convscope.record() as recording:
            model(x)
        return [(row.layer, row.problem.weight[2]) for row in recording]

    x = torch.ones(1, 2, 9, 9)
    model = nn.Sequential(*(nn.Conv2d(2, 2, size) for size in (1, 2, 3)))
    names()
    model[0], model[1] = model[1], model[0]
    assert names() == [("0", 2), ("1", 1), ("2", 3)]
    borrower = nn.Sequential(nn.Identity(), nn.Sequential(model[0]))
    with convscope.record() as recording:
        borrower(x), model(x)
        del model[1]
        model(x)
    assert [(row.layer, row.problem.weight[2]) for row in recording] == [
        ("1.0", 2),
        ("0", 2),
        ("1", 1),
        ("2", 3),
        ("1", 3),
    ]


def test_a_tensor_that_straddles_its_elements_is_recorded_with_the_rest():
    odd = torch.frombuffer(bytearray(258), dtype=torch.float32, offset=2).view(2, 2, 4, 4)
    with convscope.record() as recording:
        for x in (torch.ones(2, 2, 4, 4), odd):
            torch.conv2d(x, torch.ones(2, 2, 1, 1))
    assert [row.problem.alignment for row in recording] == [32, (4, 32)]


def test_recording_copies_nothing(device):
    x = torch.ones(2, 9, 4, device=device, requires_grad=True)
    w = torch.ones(4, 2, 3, device=device, requires_grad=True)

    def clones():
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler:
            torch.conv1d(x.transpose(1, 2), w, groups=2).sum().backward()
        return sum(event.name == "aten::clone" for event in profiler.events())

    clones()  # the first backward stores the gradients, and later ones add to them
    plain = clones()
    with convscope.record():
        assert clones() == plain > 0


def test_another_librarys_kernels_still_run(device):
    code = f"""
        import json, warnings, torch, convscope
        key, seen = {device.upper()!r}, []
        conv, x = torch.nn.Conv2d(2, 2, 1).to({device!r}), torch.ones(1, 2, 4, 4, device={device!r})
        def override(operator, key, label):
            if hasattr(torch.library, "get_kernel"):
                stock = torch.library.get_kernel(f"aten::{{operator}}", key).call_boxed
            else:  # torch 2.8
                alias = "Autograd" if "Autograd" in key else "CompositeExplicitAutograd"
                def stock(keys, *arguments):
                    call = getattr(torch.ops.aten, operator).default._op_dk
                    return call(getattr(torch._C.DispatchKey, alias), *arguments)
            def kernel(keys, *arguments):
                seen.append(label)
                return stock(keys, *arguments)
            library = torch.library.Library("aten", "IMPL")
            library.impl(operator, kernel, key, with_keyset=True)
            return library
        def step(block):
            seen.clear()
            with warnings.catch_warnings(record=True) as caught, block as recording:
                warnings.simplefilter("always")
                conv(x).sum().backward()
            told = [str(w.message) for w in caught if "convscope" in str(w.message)]
            print(json.dumps([seen, recording and len(recording), told]))
        libraries = [override("convolution_backward", key, "backward"),
                     override("convolution", "Autograd" + key, "autograd")]
        step(convscope.record())
        step(convscope.force("route:matmul"))
        for library in libraries: library._destroy()
        step(convscope.record())
        later = override("convolution_backward", key, "later")
        step(convscope.record())
    """
    output = run_code(code, forked=device == "cpu")
    recorded, forced, unloaded, later = map(json.loads, output.splitlines())
    assert recorded == [["autograd", "backward"], 2, []]
    assert forced[0] == ["autograd"] and "convolution_backward" in forced[2][0]
    assert unloaded == [[], 2, []]
    assert later[0] == ["later"] and "registered its own kernel" in later[2][0]
