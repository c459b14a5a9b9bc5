"""What a libconvscope.so was built for. It holds this as text, so nobody need load it to ask."""

from __future__ import annotations

import re
from pathlib import Path

import msgspec

from convscope.native import elf
from convscope.native.toolchain import Toolchain
from convscope.version import __version__

HEADING = "libconvscope was built for "
LIBTORCH = "libtorch_cpu.so"


class Stamp(msgspec.Struct, frozen=True):
    convscope: str
    torch: str
    cuda: str
    code_bytes: int  # of LIBTORCH. csrc/library/libtorch.cpp compares it too

    @staticmethod
    def of(chain: Toolchain) -> Stamp:
        code = elf.code_bytes(chain.torch_folder / "lib" / LIBTORCH)
        return Stamp(__version__, chain.torch_version, chain.cuda_version, code)

    @staticmethod
    def within(library: Path) -> Stamp | None:
        found = re.search(HEADING.encode() + rb"(\{.*?\})", library.read_bytes())
        try:
            return msgspec.json.decode(found[1], type=Stamp) if found else None
        except msgspec.DecodeError:
            return None

    def source(self) -> str:
        return f'R"stamp({HEADING}{msgspec.json.encode(self).decode()})stamp"\n'
