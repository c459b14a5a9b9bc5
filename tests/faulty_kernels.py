"""Puts a fault into one of PyTorch's own 2-D kernels, beneath the hook. The rest is real."""

import contextlib
import warnings

import torch

from helpers import flags

ONES, NONE = (1, 1, 1), (0, 0, 0)


@contextlib.contextmanager
def spoilt(device, **spoilers):
    """Each spoiler changes a right result in place: forward, backward_data, backward_filter, bias.

    The right results come from the 3-D kernels, in float64.
    """

    def lifted(*tensors):
        return [tensor.double().unsqueeze(2) for tensor in tensors]

    def delivered(name, result, like):
        result = (result if name == "bias" else result.squeeze(2)).to(like.dtype).contiguous()
        spoilers.get(name, lambda _: None)(result)
        return result

    def forward(x, w, kernel, bias, stride, padding):
        bias = None if bias is None else bias.double()
        return delivered(
            "forward", torch.conv3d(*lifted(x, w), bias, (1, *stride), (0, *padding)), x
        )

    def backward(grad, x, w, kernel, stride, padding, mask):
        results = torch.ops.aten.convolution_backward(
            *lifted(grad, x, w),
            [len(w)],
            (1, *stride),
            (0, *padding),
            ONES,
            False,
            NONE,
            1,
            [True] * 3,
        )
        names = ("backward_data", "backward_filter", "bias")
        return tuple(
            delivered(name, result, x) if wanted else None
            for name, result, wanted in zip(names, results, mask, strict=True)
        )

    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that a kernel is overridden
        library.impl("_slow_conv2d_forward", forward, device.upper())
        library.impl("_slow_conv2d_backward.output_mask", backward, device.upper())
    mkldnn, torch.backends.mkldnn.enabled = torch.backends.mkldnn.enabled, False
    try:
        with flags(enabled=False):
            yield
    finally:
        torch.backends.mkldnn.enabled = mkldnn
        library._destroy()
