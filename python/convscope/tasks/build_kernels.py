"""Compiles all that a picks file runs, into a kernels file."""

from __future__ import annotations

import torch

from convscope.bench import client
from convscope.bench.server import start_gpu
from convscope.blocks.rules import apply
from convscope.errors import InputError
from convscope.native import extension, kernel_file
from convscope.picks.file import Picks
from convscope.values import files
from convscope.values.device import CPU


def build_kernels(picks_path: files.PathLike, path: files.PathLike, device: object) -> int:
    """Returns how many problems it serves. The process must have compiled nothing yet."""
    picks = Picks.load(picks_path)
    kernel_file.check_replaceable(path)
    index = client.device_index(device)
    if index == CPU or not torch.cuda.is_available():
        raise InputError("Kernels are compiled on a GPU of the model that the picks were made for.")
    here = extension.environment(start_gpu(index)[0])
    extension.module.begin_kernel_file()
    with apply(picks, strict=True, nearby=True) as applied:
        ready = applied.prepare(index)
        extension.module.open_rules()[-1].compile_variants(index)
    made_for = f"{here}, convscope {here.convscope}"
    kernel_file.save(path, extension.module.finish_kernel_file(made_for))
    return ready
