"""record(timed=True) and explain, against torch's profiler on its own."""

import contextlib
import time

import pytest
import torch
from torch import nn

import convscope
from helpers import flags, on_fresh_thread, python, run_code
from workloads import profiled_convolution_us


def job(*, training=True, compiled=False, size=96):
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Conv2d(3, 64, 3, padding=1),
        nn.GELU(),
        nn.Conv2d(64, 64, 5, padding=2, groups=64),
        nn.Conv2d(64, 96, 3),
    ).cuda()
    x, call = torch.randn(32, 3, size, size, device="cuda"), model
    if compiled:
        call = torch.compile(model)

    def step():
        with torch.autocast("cuda", torch.bfloat16), torch.set_grad_enabled(training):
            output = call(x)
        if training:
            output.float().square().mean().backward()
        return output

    return model, step


def timed(step, count, **options):
    with convscope.record(timed=True, **options) as recording:
        for _ in range(count):
            step()
    return recording


def is_untimed(recording, reason):
    said = any(reason in note for note in recording.notes)
    return said and recording.step is None and {row.device_us for row in recording} == {None}


@pytest.mark.alone
@pytest.mark.parametrize(
    ("count", "options", "kind"),
    [
        (1, {}, {}),
        (3, {}, {}),
        (3, {}, {"training": False}),
        (40, {}, {}),
        (9, {"steps": 9}, {}),
        (6, {}, {"compiled": True}),
    ],
)
def test_times_agree_with_the_profiler(count, options, kind):
    _, step = job(**kind)
    step()
    recording = timed(step, count, **options)
    expected = profiled_convolution_us(step)
    assert sum(row.total_us for row in recording) / count == pytest.approx(expected, rel=0.1)
    assert recording.step.convolution_us == pytest.approx(expected, rel=0.1)
    assert recording.step.convolution_us < recording.step.busy_us <= recording.step.wall_us


def test_the_rest_of_the_step_is_told_by_kind():
    step = timed(job()[1], 3).step
    assert sum(step.others.values()) == pytest.approx(step.busy_us - step.convolution_us, abs=0.01)
    assert set(step.others) == {"elementwise", "copy", "reduction"}  # GELU, the casts and the mean


def test_kernels_go_to_their_pass_and_kind():
    model, step = job()
    rows = {(row.layer, row.pass_): row for row in timed(step, 3, model=model)}
    kinds = {key: {kernel.kind for kernel in row.kernels} for key, row in rows.items()}
    assert "bias" in kinds["3", "forward"] & kinds["3", "backward_filter"]
    assert "bias" not in kinds["3", "backward_data"]
    for (_, pass_), row in rows.items():
        names = " ".join(kernel.name for kernel in row.kernels)
        assert pass_ == "backward_filter" or not ("wgrad" in names or "grad_weight" in names)


@pytest.mark.alone
def test_the_autotuners_trials_are_not_a_calls_time():
    _, step = job(size=100)

    def cold_and_warm():
        with flags(benchmark=True):
            return timed(step, 1), timed(step, 1)

    cold, warm = on_fresh_thread(cold_and_warm)
    assert any(row.trials for row in cold)
    assert cold.step.convolution_us == pytest.approx(warm.step.convolution_us, rel=0.2)


@pytest.mark.alone
def test_a_first_layer_that_runs_three_times_a_step():
    first, last = nn.Conv2d(32, 32, 3).cuda(), nn.Conv2d(32, 256, 3).cuda()
    x = torch.randn(16, 32, 128, 128, device="cuda")

    @torch.no_grad()
    def step():
        last(first(first(first(x))))

    step()
    expected = profiled_convolution_us(step)
    for options in ({}, {"steps": 30}):
        found = timed(step, 10, **options).step.convolution_us
        assert found == pytest.approx(expected, rel=0.1), options


def test_results_are_unchanged_and_forced_calls_are_timed():
    _, step = job(training=False)
    expected = step()
    with convscope.record(timed=True):
        assert torch.equal(step(), expected)
    with convscope.force("native", layers="3"):
        assert all(row.device_us for row in timed(step, 3))


@pytest.mark.parametrize("ours_first", [False, True])
@pytest.mark.parametrize("warmup", [0, 2])
@pytest.mark.filterwarnings("ignore:.*[Pp]rofiler")
def test_the_users_profiler_keeps_working(ours_first, warmup):
    _, step = job()
    theirs = torch.profiler.profile(
        schedule=torch.profiler.schedule(wait=0, warmup=warmup, active=3)
    )
    with contextlib.ExitStack() as stack:
        if not ours_first:
            stack.enter_context(theirs)
        recording = stack.enter_context(convscope.record(timed=True))
        if ours_first:
            step()
            stack.enter_context(theirs)
        for _ in range(warmup + 2):
            step()
            theirs.step()
    calls = [event for event in theirs.events() if event.name == "aten::_convolution"]
    assert len(calls) == 6 and all(event.device_time_total for event in calls)
    assert is_untimed(recording, "another profiler")


def test_the_compilers_tuning_is_not_the_job(tmp_path):
    output = run_code(
        """
        import convscope, torch
        model = torch.nn.Conv2d(3, 32, 3, 2, 1, bias=False).cuda().half()
        call = torch.compile(model, mode="max-autotune-no-cudagraphs")
        x = torch.randn(32, 3, 128, 128, device="cuda").half()
        with convscope.record() as recording, torch.no_grad():
            for _ in range(10):
                call(x)
        print(recording.steps, sum(row.calls for row in recording), *recording.notes)
        """,
        env={"TORCHINDUCTOR_CACHE_DIR": str(tmp_path)},
    )
    assert output.startswith(("0 0 ", "10 10 ")) and "made by the compiler" in output


def test_a_job_that_stops_convolving_gives_up_the_profiler():
    _, step = job(training=False)
    token = torch.zeros(8, device="cuda")
    with convscope.record(timed=True) as recording:
        step()
        for _ in range(100_000):
            token.add_(1)
        assert not torch.autograd._profiler_enabled()
    assert all(row.device_us for row in recording) and "mid-step" in recording.notes[0]


@pytest.mark.alone
def test_a_trace_whose_thread_is_blocked_leaves_the_next_profiler_whole(monkeypatch):
    monkeypatch.setattr("convscope.steps.trace_window.MOST_QUIET_SECONDS", 0.2)
    _, step = job(training=False)
    step()
    expected = profiled_convolution_us(step)
    with convscope.record(timed=True) as recording:
        step()
        time.sleep(1)
    assert sum(row.total_us for row in recording) == pytest.approx(expected, rel=0.2)
    assert profiled_convolution_us(step) == pytest.approx(expected, rel=0.2)


DISTRIBUTED = """
import torch
torch.distributed.init_process_group("nccl", "file://{folder}/store", rank=0, world_size=1)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Conv2d(64, 64, 3).cuda())
for _ in range(12):
    model(torch.randn(8, 64, 64, 64, device="cuda")).sum().backward()
"""


def test_a_job_that_makes_warnings_errors_gets_none():
    run_code(
        """
        import convscope, torch, warnings
        model, x = torch.nn.Conv2d(8, 8, 3).cuda(), torch.randn(8, 8, 64, 64, device="cuda")
        warnings.simplefilter("error")
        with convscope.record(timed=True) as recording:
            for _ in range(8):
                model(x).sum().backward()
        assert recording.step
        """
    )


def test_run_saves_the_times_of_a_distributed_job(tmp_path):
    (tmp_path / "job.py").write_text(DISTRIBUTED.format(folder=tmp_path))
    done = python("-m", "convscope", "run", "--time", "job.py", cwd=tmp_path)
    recording = convscope.load(tmp_path / "convscope.json")
    assert done.returncode == 0 and "A typical step took" in done.stderr
    total = sum(row.total_us for row in recording)
    assert total / 12 == pytest.approx(recording.step.convolution_us, rel=0.2)
