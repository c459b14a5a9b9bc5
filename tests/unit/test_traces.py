"""torch.profiler traces from an H200, as they are and as other releases and tools write them."""

import copy
import functools
import gzip
import json
import random
import subprocess
import sys
import tracemalloc
from collections import Counter
from pathlib import Path

import pytest

from convscope.errors import InputError
from convscope.report.diff import diff
from convscope.report.saved import load
from convscope.results.problem_files import workload
from convscope.results.recording import Recording
from convscope.rows.row import Step
from convscope.traces import stream
from convscope.values.problem import Problem

TRACES = Path(__file__).parents[1] / "samples" / "traces"
EXPECTED = json.loads((TRACES / "expected.json").read_text())
AUDIO, RESNET, NO_SHAPES = (
    TRACES / f"{name}.json.gz" for name in ("audio-training", "resnet18-training", "no-shapes")
)
loaded = functools.cache(load)


def data_of(path):
    return json.loads(gzip.decompress(path.read_bytes()))


def total_us(recording):
    return sum(row.calls * row.device_us for row in recording.all_rows())


@pytest.fixture
def reread(tmp_path):
    def run(data):
        (tmp_path / "trace.json").write_text(json.dumps(data))
        return load(tmp_path / "trace.json")

    return run


@pytest.fixture
def small_batches(monkeypatch):
    monkeypatch.setattr(stream, "BATCH", 5000)
    monkeypatch.setattr(stream, "LARGEST_HEAD", 5000)
    monkeypatch.setattr(stream, "LARGEST_PIECE", 100_000)


@pytest.mark.parametrize("path", [AUDIO, RESNET], ids=lambda path: path.name)
def test_problems_and_calls(path):
    expected = Counter()
    for given in copy.deepcopy(EXPECTED[path.name]["problems"]):
        calls = given.pop("calls")
        layout = "channels_last" if path == RESNET else "contiguous"
        expected[Problem.from_dict(given | {"layout": layout})] += calls
    assert loaded(path).problems() == expected
    assert {job.problem: job.calls for job in workload(path).jobs} == expected
    assert {(row.algorithm, row.device) for row in loaded(path)} == {(None, "cuda:0")}


@pytest.mark.parametrize("name", EXPECTED)
def test_times_and_steps(name):
    recording, expected = loaded(TRACES / name), EXPECTED[name]
    step = recording.step
    assert total_us(recording) == pytest.approx(expected["convolution_us"], rel=0.001)
    assert recording.steps == expected["steps"]
    assert recording.steps * step.convolution_us == pytest.approx(total_us(recording), rel=0.03)
    assert step.convolution_us < step.busy_us < step.wall_us
    assert recording.environment.gpu == "NVIDIA H200"


def test_a_backward_calls_kernels_go_to_their_passes():
    rows = {row.pass_: row for row in loaded(AUDIO) if row.problem.transposed}
    launches = {
        pass_: Counter(k.kind for k in row.kernels for _ in range(k.launches))
        for pass_, row in rows.items()
    }
    assert launches == {
        "forward": {"layout": 3, "convolution": 1, "bias": 1},
        "backward_data": {"layout": 3, "convolution": 1},
        "backward_filter": {"layout": 3, "other": 1, "convolution": 1, "bias": 1},
    }
    assert any("fprop" in kernel.name for kernel in rows["backward_data"].kernels)
    depthwise = [row for row in loaded(AUDIO) if row.problem.groups == 768]
    assert [row.backend for row in depthwise] == ["cuda_depthwise2d"] * 3
    assert "grad_weight" in depthwise[2].kernels[0].name


@pytest.mark.parametrize("path", [AUDIO, RESNET], ids=lambda path: path.name)
def test_names_alone_divide_the_passes_as_the_operators_do(reread, path):
    data = data_of(path)
    data["traceEvents"] = [e for e in data["traceEvents"] if e["name"] != "aten::empty"]
    assert reread(data).convolutions == loaded(path).convolutions


def test_without_shapes_it_gives_times_and_names_the_option(cli, tmp_path):
    status, out, _ = cli("report", NO_SHAPES)
    assert status == 0 and "record_shapes=True" in out and "with 3 layout transposes" in out
    recording = loaded(NO_SHAPES)
    assert [(row.pass_, row.calls) for row in recording.unshaped] == [("forward", 2)] * 2
    assert len(cli("report", NO_SHAPES, "--csv")[1].splitlines()) == 3
    recording.save("saved.json")
    assert load("saved.json") == recording
    for use in (workload, lambda path: diff(path, path)):
        with pytest.raises(InputError, match="record_shapes=True"):
            use(NO_SHAPES)


@pytest.mark.parametrize(
    ("keys", "named"),
    [(["Concrete Inputs"], "torch 2.1"), (["Concrete Inputs", "Input Dims"], "record_shapes=True")],
)
def test_training_without_arguments_keeps_its_passes(reread, keys, named):
    data = data_of(AUDIO)
    for event in data["traceEvents"]:
        for key in keys:
            event.get("args", {}).pop(key, None)
    recording = reread(data)
    calls = Counter(row.pass_ for row in recording.unshaped for _ in range(row.calls))
    assert calls == {"forward": 10, "backward_data": 8, "backward_filter": 10}
    assert total_us(recording) == pytest.approx(total_us(loaded(AUDIO)))
    assert named in recording.notes[0] and recording.steps == 2


def shuffled(data):
    random.Random(0).shuffle(data["traceEvents"])
    return json.dumps(data)


def with_awkward_events(data):
    awkward = {"ph": "X", "cat": "other", "name": '},{"ph": },{', "args": {"a": [{}, {}, {}]}}
    data["traceEvents"] = [e for event in data["traceEvents"] for e in (event, awkward)]
    return json.dumps(data)


FORMS = {
    "plain": json.dumps,
    "compact": lambda data: json.dumps(data, separators=(",", ":")),
    "sorted, CRLF": lambda data: json.dumps(data, indent=1, sort_keys=True).replace("\n", "\r\n"),
    "events first": lambda data: json.dumps(dict(reversed(data.items()))),
    "BOM": lambda data: json.dumps(data).encode("utf-8-sig"),
    "UTF-16": lambda data: json.dumps(data).encode("utf-16"),
    "shuffled": shuffled,
    "braces in names": with_awkward_events,
    "inf": lambda data: json.dumps(data).replace('"queued": 0', '"queued": inf'),
    "raw bytes": lambda data: json.dumps(data).encode().replace(b"aten::view", b"\xff\x01view"),
}


@pytest.mark.parametrize("form", FORMS)
def test_any_way_of_writing_it_reads_the_same(tmp_path, form, request):
    expected = loaded(AUDIO)
    request.getfixturevalue("small_batches")
    written = FORMS[form](data_of(AUDIO))
    (tmp_path / "t").write_bytes(written if isinstance(written, bytes) else written.encode())
    assert Recording.load(tmp_path / "t") == expected


def test_a_bare_list_of_events(reread):
    recording = reread(data_of(AUDIO)["traceEvents"])
    assert recording.convolutions == loaded(AUDIO).convolutions
    assert recording.environment.gpu == "an unnamed GPU"


def old_spelling(event):
    old = {"cpu_op": "Operator", "cuda_runtime": "Runtime", "kernel": "Kernel"}
    event.update(cat=old.get(event.get("cat"), event.get("cat")), tid=str(event["tid"]))


def other_thread_numbers(event):
    if event.get("cat") == "cuda_runtime":
        event["tid"] += 10**9


def no_launches(event):
    if event.get("cat") == "cuda_runtime":
        event["cat"] = "dropped"


def wrong_external_ids(event):
    if "correlation" in event.get("args", {}):
        event["args"]["External id"] = event["args"]["correlation"]


@pytest.mark.parametrize(
    "edit", [old_spelling, other_thread_numbers, no_launches, wrong_external_ids]
)
def test_other_ways_of_linking_kernels_to_operators(reread, edit):
    data = data_of(AUDIO)
    for event in data["traceEvents"]:
        edit(event)
    assert [(row.problem, row.calls, row.device_us) for row in reread(data)] == [
        (row.problem, row.calls, row.device_us) for row in loaded(AUDIO)
    ]


def test_time_on_two_gpus_does_not_overlap(reread):
    data = data_of(AUDIO)
    twin = [e for e in copy.deepcopy(data["traceEvents"]) if e["ph"] == "X" and "args" in e]
    for event in twin:
        event["tid"] = f"{event['tid']} again"
        for key, offset in (("correlation", 10**6), ("External id", 10**6), ("device", 1)):
            if key in event["args"]:
                event["args"][key] += offset
    data["traceEvents"] += twin
    data["deviceProperties"].append({"id": 1, "name": "NVIDIA H200"})
    both, one = reread(data), loaded(AUDIO)
    assert {row.device for row in both} == {"cuda:0", "cuda:1"}
    assert total_us(both) == pytest.approx(2 * total_us(one))
    assert (both.steps, both.step, both.environment) == (2, one.step, one.environment)


@pytest.mark.parametrize(
    ("dropped", "rows", "named"),
    [
        ({"kernel", "gpu_memset"}, 14, "ProfilerActivity.CUDA"),
        ({"cpu_op"}, 0, "ProfilerActivity.CPU"),
    ],
)
def test_a_missing_activity_is_named(reread, dropped, rows, named):
    data = data_of(AUDIO)
    data["traceEvents"] = [e for e in data["traceEvents"] if e.get("cat") not in dropped]
    recording = reread(data)
    assert (len(recording), recording.step) == (rows, None) and named in str(recording)
    assert all(row.device_us is None and row.device == "cuda:0" for row in recording)


def event(cat, name, ts, dur, **args):
    return {
        "ph": "X",
        "cat": cat,
        "name": name,
        "pid": 1,
        "tid": 1,
        "ts": ts,
        "dur": dur,
        "args": args,
    }


def kernel(name, launched, ts, dur):
    return [
        event("cuda_runtime", "cudaLaunchKernel", launched, 1, correlation=launched),
        event("kernel", name, ts, dur, correlation=launched, device=0),
    ]


def test_a_marked_step_lasts_until_its_kernels_are_done(reread):
    events = []
    for step in range(3):  # the host runs ahead: 10 us a step, against the GPU's 100
        host, gpu = 10 * step, 100 * step + 5
        events += [
            event("user_annotation", f"ProfilerStep#{step}", host, 10),
            event("gpu_user_annotation", f"ProfilerStep#{step}", gpu, 100),
            event("cpu_op", "aten::_convolution", host + 1, 4),
            *kernel("implicit_convolve_sgemm", host + 2, gpu, 60),
            *kernel("relu", host + 7, gpu + 70, 30),
        ]
    recording = reread([*events, event("user_annotation", "ProfilerStep#3", 30, 1)])
    assert (recording.steps, recording.step) == (3, Step(100, 90, 60))


def test_fused_calls_count_and_the_compilers_do_not(reread):
    arguments = {
        "Input Dims": [[2, 8, 9, 9], [4, 8, 3, 3], [4], [], [], [], []],
        "Input type": ["c10::Half"] * 3,
        "Concrete Inputs": ["", "", "", "[2, 2]", "[1, 1]", "[1, 1]", "1"],
    }
    recording = reread(
        [
            event("cpu_op", "compile_fx (dynamo_timed)", 0, 20),
            event("cpu_op", "aten::cudnn_convolution_relu", 1, 4, **arguments),
            *kernel("winograd", 2, 3, 9),
            event("cpu_op", "aten::cudnn_convolution_relu", 30, 4, **arguments),
            *kernel("implicit_convolve_sgemm", 31, 40, 5),
            event("cuda_runtime", "cudaGraphLaunch", 50, 1),
        ]
    )
    [row] = recording
    assert row.problem == Problem((2, 8, 9, 9), (4, 8, 3, 3), 2, 1, dtype="float16")
    assert (row.backend, row.calls, row.device_us) == ("cudnn_fused", 1, 5)
    assert all(
        words in " ".join(recording.notes) for words in ("compiler", "CUDA graphs", "strides")
    )


PLAIN = gzip.decompress(AUDIO.read_bytes())
BAD = {
    "cut gzip": (AUDIO.read_bytes()[:30_000], "cut short"),
    "cut early in gzip": (AUDIO.read_bytes()[:20], "cut short"),
    "damaged gzip": (AUDIO.read_bytes()[:9000] + bytes(99) + AUDIO.read_bytes()[9099:], "damaged"),
    "cut in an event": (PLAIN[:500_000], "cut short"),
    "cut between events": (PLAIN[: PLAIN.index(b', {"ph"', 500_000)], "cut short"),
    "cut at the end": (PLAIN.rstrip()[:-1], "cut short"),
    "cut in the head": (PLAIN[:200], "cut short"),
    "a hole": (PLAIN[:9000] + b'"]' + PLAIN[9000:], "damaged"),
    "a browser's": (
        b'{"traceEvents": [{"ph": "X", "cat": "v8", "ts": 1}]}',
        "not a trace by torch",
    ),
    "no events": (b'{"traceEvents": []}', "not a trace by torch"),
    "numbers": (b'{"traceEvents": [1, 2]}', "not a torch.profiler trace"),
    "other gzip": (gzip.compress(b"a,b\n1,2\n"), "no traceEvents"),
    "odd arguments": (json.dumps([event("kernel", "k", 1, 1, device=[])]).encode(), "device"),
}


@pytest.mark.parametrize("case", BAD)
def test_cut_off_and_foreign_files_get_one_clear_line(cli, small_batches, case):
    Path("bad").write_bytes(BAD[case][0])
    status, out, err = cli("report", "bad")
    assert (status, out, len(err.splitlines())) == (2, "", 1) and BAD[case][1] in err


def test_the_limit_is_on_the_unpacked_size(small_batches, monkeypatch):
    monkeypatch.setattr(stream, "LARGEST_TRACE", 500_000)
    with pytest.raises(InputError, match="larger than the limit"):
        load(AUDIO)


def test_memory_stays_far_below_the_files_size(tmp_path, small_batches):
    data = data_of(NO_SHAPES)
    data["traceEvents"] += [event("cpu_op", "aten::add", 1, 1, padding="x" * 1000)] * 10_000
    (tmp_path / "t").write_text(json.dumps(data))
    loaded(NO_SHAPES)  # so that imports do not count
    tracemalloc.start()
    load(tmp_path / "t")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < (tmp_path / "t").stat().st_size / 4


def test_diff_of_traces_goes_by_kernels_and_times(cli):
    assert diff(AUDIO, loaded(AUDIO)).changes == []
    data = data_of(AUDIO)
    for item in data["traceEvents"]:
        if "depthwise2d_backward" in item["name"]:
            item["dur"] *= 0.5
        item["name"] = item["name"].replace("dgrad_analytic_bf16_256x64", "dgrad_analytic_64x64")
    Path("other.json").write_text(json.dumps(data))
    changes = {c.problem.groups: c.changes for c in diff("other.json", AUDIO).changes}
    assert changes == {16: ["pick"], 768: ["slower"]}
    assert cli("diff", "other.json", AUDIO, "--fail-if-slower", 50)[0] == 1


def test_it_needs_no_torch():
    code = "import sys; sys.modules['torch'] = None; from convscope.cli.main import main; main()"
    done = subprocess.run([sys.executable, "-c", code, "report", AUDIO], capture_output=True)
    assert done.returncode == 0 and b"implicit GEMM" in done.stdout


@pytest.mark.parametrize("launches_too", [True, False])
@pytest.mark.parametrize("kept", [0.3, 0.55, 0.7, 0.9])
def test_lost_kernels_shorten_no_time(reread, kept, launches_too):
    data, whole = data_of(AUDIO), loaded(AUDIO)
    on_gpu = ("kernel", "gpu_memset", "gpu_memcpy")
    ids = sorted(e["args"]["correlation"] for e in data["traceEvents"] if e.get("cat") in on_gpu)
    lost = (*on_gpu, "cuda_runtime", "cuda_driver") if launches_too else on_gpu
    data["traceEvents"] = [
        event
        for event in data["traceEvents"]
        if event.get("cat") not in lost or event["args"]["correlation"] < ids[int(kept * len(ids))]
    ]
    recording = reread(data)
    assert any("lack kernels" in note for note in recording.notes)
    assert [row.calls for row in recording] == [row.calls for row in whole]
    timed = [(a.device_us, b.device_us) for a, b in zip(recording, whole, strict=True) if a.kernels]
    assert timed and all(ours == pytest.approx(true, rel=0.1) for ours, true in timed)
    assert recording.step is None  # the only one that can be told is not whole


@pytest.mark.parametrize(("blocks", "steps"), [(1, 6), (4, 3), (3, 2)])
def test_identical_blocks_are_not_taken_for_steps(reread, blocks, steps):
    events = []
    for place in range(blocks * steps):
        start = 100 * place
        events += [
            event("cpu_op", "aten::_convolution", start, 10),
            *kernel("implicit_convolve_sgemm", start + 2, start + 5, 20),
            event("cpu_op", "aten::silu", start + 20, 5),
        ]
        if place % blocks == blocks - 1:
            events.append(event("cpu_op", "aten::argmax", start + 30, 5))
    recording = reread(events)
    assert (recording.steps, recording.step.convolution_us) == (steps, 20 * blocks)
