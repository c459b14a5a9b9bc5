"""Floors and other users, for GPUs that a stand-in for NVIDIA's libraries describes."""

import json
import uuid
from types import SimpleNamespace

import pytest

from convscope import Convolution, Environment, Problem, Recording
from convscope.bench import turns
from convscope.native import driver, neighbours
from convscope.results.step_costs import step_costs
from convscope.values.environment import Hardware
from convscope.values.floor import ceilings_of

PROBLEM = Problem((8, 64, 56, 56), (64, 64, 3, 3))
IDENTITY = uuid.UUID(int=7)


def forget():
    for cached in (driver.hardware_of, driver._nvml_device):
        cached.cache_clear()


@pytest.fixture
def gpu(monkeypatch):
    """The second of two. The numbers of its attributes are cuda.h's."""

    def install(name, sm=86, count=1, mhz=1, memory_mhz=1, bits=8, top=0, busy=0, nvml=True):
        attributes = {13: mhz * 1000, 16: count, 18: 0, 36: memory_mhz * 1000, 37: bits}
        attributes |= {75: sm // 10, 76: sm % 10}

        def put(place, value):
            getattr(place, "contents", place).value = value

        libraries = {
            "libcuda.so.1": SimpleNamespace(
                cuDeviceGetCount=lambda out: put(out, 2),
                cuDeviceGet=put,
                cuDeviceGetName=lambda out, _, at: put(out, name.encode() if at.value else b"x"),
                cuDeviceGetAttribute=lambda out, which, at: put(out, at.value * attributes[which]),
                cuDeviceGetUuid=lambda out, _: setattr(out, "raw", IDENTITY.bytes),
            ),
            "libnvidia-ml.so.1": SimpleNamespace(
                nvmlInit_v2=lambda: 0 if nvml else 9,
                nvmlDeviceGetHandleByUUID=lambda text, _: text != f"GPU-{IDENTITY}".encode(),
                nvmlDeviceGetMaxClockInfo=lambda _, __, out: put(out, top),
                nvmlDeviceGetUtilizationRates=lambda _, out: (
                    3 if busy is None else out.__setitem__(0, busy)
                ),
            ),
        }
        monkeypatch.setattr(driver, "_library", libraries.__getitem__)
        forget()
        return Environment(name, hardware=driver.hardware_of(name))

    yield install
    forget()


# The last two columns are NVIDIA's: TFLOP/s in float16, bfloat16, TF32 and float32, and GB/s.
@pytest.mark.parametrize(
    ("name", "attributes", "tflops", "gbps"),
    [
        ("Tesla T4", (75, 40, 1590, 5001, 256), (65, 8.1, 8.1, 8.1), 320),
        ("Tesla V100-PCIE-32GB", (70, 80, 1380, 877, 4096), (112, 14, 14, 14), 900),
        ("NVIDIA A10G", (86, 80, 1710, 6251, 384), (70, 70, 35, 35), 600),
        ("NVIDIA RTX A6000", (86, 84, 1800, 8001, 384), (155, 155, 77, 38.7), 768),
        ("NVIDIA GeForce RTX 4080", (89, 76, 2505, 11201, 256), (97.5, 97.5, 48.7, 48.7), 717),
        ("NVIDIA L40S", (89, 142, 2520, 9001, 384), (362, 362, 183, 91.6), 864),
        ("NVIDIA A100 MIG 1g.5gb", (80, 14, 1410, 1215, 640), (40.4, 40.4, 20.2, 2.53), 194),
    ],
)
def test_derived_ceilings_agree_with_the_datasheet(gpu, name, attributes, tflops, gbps):
    environment = gpu(name, *attributes)
    kinds = [{"dtype": "float16"}, {"dtype": "bfloat16"}, {}, {"allow_tf32": False}]
    found = [ceilings_of(environment, PROBLEM.replace(**kind)) for kind in kinds]
    assert [each.tflops for each in found] == pytest.approx(tflops, rel=0.02)
    assert found[0].gbps == pytest.approx(gbps, rel=0.02) and found[0].memory_source == "derived"


def test_a_laptops_top_clock_counts_where_nvml_knows_it(gpu):
    assert gpu("Laptop GPU", mhz=1200, top=2100).hardware.mhz == 2100
    assert gpu("Laptop GPU", mhz=1200, top=2100, nvml=False).hardware.mhz == 1200
    assert driver.hardware_of("another") is None


def test_a_saved_recording_keeps_its_ceilings_and_an_older_one_goes_by_name(tmp_path):
    future, path = Environment("NVIDIA Z9", hardware=Hardware(150, 200, 2000, 9000)), tmp_path / "r"
    Recording(future).save(path)
    assert ceilings_of(Recording.load(path).environment, PROBLEM).gbps == 9000
    for name, gbps in (("NVIDIA L4", 300), ("NVIDIA Z9", None)):
        path.write_text(json.dumps(json.loads(path.read_text()) | {"environment": {"gpu": name}}))
        assert getattr(ceilings_of(Recording.load(path).environment, PROBLEM), "gbps", None) == gbps
    assert ceilings_of(Environment("x", hardware=Hardware(90, 132, 1980, 0)), PROBLEM) is None


@pytest.mark.parametrize(
    ("state", "is_busy", "said"),
    [
        ({"busy": 0}, False, ""),
        ({"busy": 97}, True, "other work is running"),
        ({"busy": None}, False, "cannot tell"),  # a MIG slice
        ({"nvml": False}, False, "cannot tell"),
    ],
)
def test_a_turn_notices_other_work_and_says_so_once(gpu, monkeypatch, capsys, state, is_busy, said):
    gpu("GPU", **state)
    monkeypatch.delenv(neighbours.IGNORING_VARIABLE)
    monkeypatch.setattr(neighbours, "LONGEST_LOOK_SECONDS", 0)
    watch, troubles = neighbours.Watch(str(IDENTITY)), []
    monkeypatch.setattr(turns, "watch_on", lambda device: watch)
    with turns.watched_turn(f"test-{uuid.uuid4()}", troubles):
        pass
    lines = capsys.readouterr().err.splitlines()
    assert troubles == [neighbours.BUSY] * is_busy
    assert [said in line for line in lines] == [True] * bool(said)


@pytest.mark.parametrize(("name", "ratio"), [("Tesla T4", 8), ("NVIDIA A100-SXM4-80GB", 2)])
def test_half_precision_lowers_a_floor_by_the_gpus_own_ratio(name, ratio):
    wide = Problem((8, 512, 56, 56), (512, 512, 3, 3))
    row = Convolution(None, wide, "cudnn", None, 1, device_us=1e5)
    [cost] = step_costs(Recording(Environment(name), convolutions=[row]))
    assert cost.floor.time_us / cost.half_floor_us == pytest.approx(ratio, rel=0.01)
