import json
import random
from pathlib import Path

import pytest

from convscope.results.recording import Recording
from convscope.rows.descriptions import describe
from convscope.rows.device_time import TimedCall, row_times, typical_step, union_us
from convscope.rows.kernel_names import kind_of
from convscope.rows.kernels import Kernel, kernel_kind
from convscope.rows.launches import DATA, FILTER, KernelLaunch, divide, pass_named_by
from convscope.rows.row import Convolution, Step
from convscope.values.environment import Environment
from convscope.values.floor import ceilings_of, floor
from convscope.values.ids import AlgorithmId
from convscope.values.problem import Problem

SAMPLES = Path(__file__).parents[1] / "samples"
PROBLEM = Problem((8, 64, 56, 56), (64, 64, 3, 3), padding=1, dtype="float16")
XMMA = "sm90_xmma_{}_implicit_gemm_f16f16_f16f32_nhwckrsc_nhwc_tilesize128x64x32_warpgroupsize1x1x1"
FPROP, DGRAD, WGRAD = map(XMMA.format, ("fprop", "dgrad", "wgrad_indexed"))
TO_NHWC = "void cudnn::engines_precompiled::nchwToNhwcKernel<__half, __half, float>(int)"
TO_NCHW = "void cudnn::engines_precompiled::nhwcToNchwKernel<__half, __half, float>(int)"
PAD = "void cudnn::engines_precompiled::nhwcAddPaddingKernel<__half, __half, float>(int)"
MEMSET = "Memset (Device)"
GEMM = "nvjet_sm90_hsh_128x256_64x4_2x1_v_bz_coopA_NNT"
ADD = "void at::native::elementwise_kernel<128, 4, at::native::CUDAFunctor_add<c10::Half> >(int)"


def test_time_is_the_count_of_busy_microseconds():
    rng = random.Random(0)
    for _ in range(50):
        calls, busy = [], set()
        for _ in range(rng.randint(1, 12)):
            launches = []
            for _ in range(rng.randint(0, 5)):
                start, length, device = rng.randrange(200), rng.randrange(30), rng.randrange(2)
                name = rng.choice([FPROP, TO_NHWC])
                launches.append(
                    KernelLaunch(name, 7e12 + start, 7e12 + start + length, device=device)
                )
                busy |= {(device, tick) for tick in range(start, start + length)}
            calls.append(TimedCall({"forward": rng.choice("abc")}, launches))
        times = row_times(iter(calls)).values()
        assert sum(t.calls for t in times) == sum(bool(call.launches) for call in calls)
        assert sum(t.calls * t.device_us for t in times) == pytest.approx(len(busy), abs=0.01)
        assert all(sum(k.time_us for k in t.kernels) == pytest.approx(t.device_us) for t in times)


def test_kernels_that_overlap_share_the_time():
    times = row_times(
        [
            TimedCall({"forward": "a"}, [KernelLaunch(FPROP, 0, 10)]),
            TimedCall(
                {"forward": "b"},
                [KernelLaunch(FPROP, 6, 20), KernelLaunch(ADD, 30, 31, "aten::add_")],
            ),
        ]
    )
    assert times["a"].device_us == 8
    assert times["b"].kernels == (Kernel(FPROP, "convolution", 1, 12), Kernel(ADD, "bias", 1, 1))
    assert row_times([]) == {} and union_us([], []) == 0


def test_the_typical_step_is_one_that_ran():
    launches = [KernelLaunch(FPROP, 0, 10), KernelLaunch(ADD, 5, 15), KernelLaunch(ADD, 20, 21)]
    assert union_us(*zip(*(k[1:3] for k in launches), strict=True)) == 16
    assert typical_step([Step(90, 1, 1), Step(30, 3, 2), Step(20, 5, 4)]) == Step(30, 3, 2)
    assert typical_step([]) is None


@pytest.mark.parametrize(
    ("data", "filter"),
    [
        ([TO_NHWC, TO_NHWC, DGRAD, TO_NCHW], [TO_NHWC, TO_NHWC, MEMSET, WGRAD, TO_NCHW]),
        ([TO_NHWC, FPROP], [TO_NHWC, WGRAD]),
        ([MEMSET, DGRAD], [TO_NCHW, "void cudnn::cnn::wgrad_alg0_engine<float>(int)", TO_NHWC]),
        ([TO_NCHW, "void cudnn::detail::dgrad_engine<float>(int)", TO_NHWC], [MEMSET, WGRAD]),
        ([MEMSET, PAD, DGRAD, PAD], [MEMSET, PAD, WGRAD, PAD]),
        ([GEMM], [GEMM, "void cublasLt::splitKreduce_kernel<32, 16>(int)"]),
        ([GEMM], [TO_NHWC, TO_NHWC, WGRAD]),
        ([TO_NHWC, DGRAD, TO_NCHW], [GEMM]),
        (
            ["volta_scudnn_128x64_stridedB_small_nn_v1"],
            [
                "cask_cudnn::computeWgradBOffsetsKernel",
                "volta_scudnn_128x128_stridedB_splitK_nn_v1",
            ],
        ),
        (
            ["fft2d_r2c_32x32", "fft2d_r2c_32x32", "volta_gcgemm_32x32_nt", "fft2d_c2r_32x32"],
            ["fft2d_r2c_32x32", "fft2d_r2c_32x32", "volta_gcgemm_64x32_tn", "fft2d_c2r_32x32"],
        ),
        (
            ["winogradForwardData4x4", "ampere_sgemm_128x128_nt", "winogradForwardOutput4x4"],
            ["winogradWgradData4x4", "ampere_sgemm_128x128_nt", "winogradWgradOutput4x4"],
        ),
    ],
)
def test_a_backward_call_is_divided_between_its_passes(data, filter):
    launches = [KernelLaunch(name, 0, 1) for name in data + filter] + [
        KernelLaunch("sum", 0, 1, "aten::sum")
    ]
    shares = divide(launches, (DATA, FILTER))
    assert [k.name for k in shares[DATA]] == data
    assert [k.name for k in shares[FILTER]] == [*filter, "sum"]


def test_pytorchs_depthwise_kernels_take_the_filter_first():
    names = ["conv_depthwise2d_grad_weight_kernel", "conv_depthwise2d_backward_kernel"]
    shares = divide([KernelLaunch(name, 0, 1) for name in names], (DATA, FILTER))
    assert [shares[FILTER][0].name, shares[DATA][0].name] == names


@pytest.mark.parametrize(
    ("name", "operator", "kind", "released"),
    [
        (FPROP, "aten::cudnn_convolution", "convolution", "convolution"),
        (TO_NHWC, "", "layout", "layout"),
        (PAD, "", "padding", "layout"),
        (MEMSET, "", "other", "helper"),
        ("Memcpy DtoD (Device -> Device)", "aten::contiguous", "layout", "helper"),
        ("void at::native::reduce_kernel<512, 1>(int)", "aten::sum", "bias", "helper"),
        (
            "void cutlass::Kernel<cutlass::reduction::ReduceSplitK<4>>(int)",
            "",
            "convolution",
            "helper",
        ),
        (
            "void at::native::elementwise_kernel<128, 2, at::native::CUDAFunctor_add<float> >(int)",
            "aten::add_",
            "bias",
            "helper",
        ),
    ],
)
def test_kinds(name, operator, kind, released):
    assert (kind_of(name, operator), kernel_kind(name)) == (kind, released)


@pytest.mark.parametrize(
    ("names", "words"),
    [
        (
            [TO_NHWC, TO_NHWC, FPROP, TO_NCHW],
            "implicit GEMM, tensor cores, 128x64 tile, with 3 layout transposes",
        ),
        (
            [
                PAD,
                "void cutlass::Kernel<cutlass_tensorop_s16816dgrad_optimized_f16_128x256_32x3>()",
            ],
            "implicit GEMM, tensor cores, 128x256 tile, with padding",
        ),
        (
            ["cutlass3x_sm100_tensorop_s256x128x16implicit_gemm_fprop_f16_f16_f32_256x256x64_2sm"],
            "implicit GEMM, tensor cores, 256x256 tile",
        ),
        (
            ["sm80_xmma_fprop_implicit_gemm_f32f32_tilesize32x32x8_stage3_warpsize1x2x1_g1_ffma"],
            "implicit GEMM, no tensor cores, 32x32 tile",
        ),
        (["volta_scudnn_128x64_relu_small_nn_v1"], "implicit GEMM, no tensor cores, 128x64 tile"),
        (
            ["volta_fp16_s884cudnn_fp16_256x128_ldg8_relu_f2f_exp_small_nhwc_tn_v1"],
            "implicit GEMM, tensor cores, 256x128 tile",
        ),
        (
            ["ampere_scudnn_winograd_128x128_ldg1_ldg4_relu_tile148t_nt_v1"],
            "Winograd, no tensor cores",
        ),
        (["void fft2d_r2c_32x32<float>(int)", "ampere_gcgemm_64x64_nt"], "FFT"),
        (
            ["void cudnn::cnn::conv2d_grouped_direct_kernel<false>(int)"],
            "direct grouped convolution",
        ),
        ([GEMM], "matrix product, 128x256 tile"),
        (["a_kernel_of_next_year_64x64"], "cuDNN"),
    ],
)
def test_descriptions_from_kernels(names, words):
    assert describe(None, "cudnn", (), [Kernel(n, kind_of(n), 1, 1.0) for n in names]) == words


@pytest.mark.parametrize(
    ("algorithm", "backend", "notes", "words"),
    [
        ("eng46_k2=4", "cudnn", (), "cuDNN"),
        ("eng3", "cudnn", ("winograd", "winograd_tile_4x4"), "Winograd"),
        ("eng4", "cudnn", ("fft",), "FFT"),
        ("eng9", "cudnn", ("tensor_core",), "cuDNN, tensor cores"),
        ("legacy:FFT_TILING", "cudnn_legacy", (), "tiled FFT"),
        ("native", "cuda_depthwise2d", (), "PyTorch's depthwise kernel"),
        ("route:split_batch_8/eng3", "route", ("winograd",), "batch split in 8: Winograd"),
        ("route:new_idea", "route", (), "convscope's new idea route"),
        (None, "eng_of_next_year", (), "unknown method"),
    ],
)
def test_descriptions_without_kernels(algorithm, backend, notes, words):
    assert describe(algorithm and AlgorithmId(algorithm), backend, notes) == words


def test_a_row_is_described_by_its_usual_call_and_saved_whole(tmp_path):
    tuning = TimedCall(
        {"forward": 0}, [KernelLaunch("fft2d_r2c_32x32", 0, 90), KernelLaunch(FPROP, 90, 100)]
    )
    time = row_times([tuning, TimedCall({"forward": 0}, [KernelLaunch(FPROP, 200, 210)])])[0]
    row = Convolution("a", PROBLEM, "cudnn", "eng1", 2).with_time(time)
    assert (row.description, row.device_us) == ("implicit GEMM, tensor cores, 128x64 tile", 55)
    recording = Recording(convolutions=[row], step=Step(300, 200, 55))
    recording.save(tmp_path / "run.json")
    assert Recording.load(tmp_path / "run.json") == recording
    saved = json.loads((tmp_path / "run.json").read_text())
    times = {"wall_us": 300, "busy_us": 200, "convolution_us": 55}
    assert saved["step"] == times | {"startup": None, "others": {}, "gpu_was_shared": False}
    assert saved["convolutions"][0]["kernels"][1] == {
        "name": FPROP,
        "kind": "convolution",
        "launches": 1,
        "time_us": 10,
    }


def test_a_released_recording_gains_descriptions_and_no_times():
    recording = Recording.load(SAMPLES / "recording-1.json")
    assert recording.step is None and {row.device_us for row in recording} == {None}
    assert {row.description for row in recording} == {
        "cuDNN",
        "one cuBLAS matrix product",
        "PyTorch's depthwise kernel",
    }


@pytest.mark.parametrize(
    ("transposed", "pass_", "positions"),
    [
        (False, "forward", 16),
        (False, "backward_filter", 16),
        (False, "backward_data", 49),
        (True, "forward", 49),
        (True, "backward_data", 16),
    ],
)
def test_a_floor_does_not_read_what_a_stride_steps_over(transposed, pass_, positions):
    size = 4 if transposed else 7
    problem = Problem((1, 1, size, size), (1, 1, 1, 1), 2, transposed=transposed, pass_=pass_)
    least = floor(problem, ceilings_of(Environment("NVIDIA H200"), problem))
    assert least.time_us == pytest.approx(4 * (positions + 1 + 16) / 4.2e6)


def test_floors():
    h200 = ceilings_of(Environment("NVIDIA H200"), PROBLEM)
    big = Problem((64, 512, 32, 32), (512, 512, 3, 3), padding=1, dtype="float16")
    assert floor(big, h200).time_us == pytest.approx(2 * 64 * 1024 * 512 * 512 * 9 / 790e6)
    assert (floor(big, h200).bound, floor(big, h200).source) == ("compute", "measured")
    thin = Problem((64, 8, 32, 32), (8, 8, 1, 1), dtype="float16")
    assert floor(thin, h200).time_us == pytest.approx(2 * (2 * 64 * 8 * 1024 + 64) / 4.2e6)
    assert floor(thin, h200).bound == "memory"
    single = big.replace(dtype="float32")
    assert floor(single, ceilings_of(Environment("NVIDIA H200"), single)).source == "derived"
    assert ceilings_of(Environment(), big) is None


SM100 = "cutlass3x_sm100_tensorop_s128x128x16_conv3d_{}_weight_stationary_nq_2d_tiled_128x64x64_1sm"
SM100_WORDS = "implicit GEMM, tensor cores, 128x64 tile"
FALLBACK_WORDS = "cuDNN's generic fallback kernel, no tensor cores"


@pytest.mark.parametrize(
    ("name", "pass_", "words"),
    [
        (SM100.format("dgrad"), "backward_data", SM100_WORDS),
        (SM100.format("fprop"), "backward_data", SM100_WORDS),
        (
            "cutlass_sm100_simt_implicit_gemm_wgrad_tilesize128x128x8_ffma2_optimized_serial_reduce",
            "backward_filter",
            "implicit GEMM, no tensor cores, 128x128 tile",
        ),
        ("void cudnn::detail::dgrad_engine<float, 512, 6>(int)", "backward_data", FALLBACK_WORDS),
        ("void wgrad_alg0_engine_NHWC<float, 128, 5>(int)", "backward_filter", FALLBACK_WORDS),
        ("void convolve_common_engine_float_NHWC<__half>(int)", "backward_data", FALLBACK_WORDS),
        ("void convolveNd_wgrad_engine<float, 3>(int)", "backward_filter", FALLBACK_WORDS),
    ],
)
def test_blackwells_kernels_and_the_fallbacks(name, pass_, words):
    assert pass_named_by(name) == pass_
    assert describe(None, "cudnn", (), [Kernel(name, kind_of(name), 1, 1.0)]) == words
