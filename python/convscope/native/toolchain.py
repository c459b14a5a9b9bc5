"""Finds the compiler, and the headers and libraries of the very cuDNN that torch has loaded."""

from __future__ import annotations

import ctypes
import functools
import os
import platform
import re
import shlex
import shutil
import sys
import sysconfig
from dataclasses import dataclass
from pathlib import Path

from convscope.errors import Error

OLDEST_TORCH = 208
OLDEST_CUDNN = 90000
FIRST_CUDNN_THAT_PREDICTS = 90800  # it has device-property descriptors
# Each header, with the conda package that holds it. torch's wheels bring them all.
HEADERS = {
    "cudnn.h": "libcudnn-dev",
    "cuda_runtime_api.h": "cuda-cudart-dev",
    "nvrtc.h": "cuda-nvrtc-dev",
    "nvtx3/nvToolsExt.h": "cuda-nvtx-dev",
}
NVIDIAS = ("cudnn", "cudart", "nvrtc", "cublas", "cublasLt")
SYSTEM_INCLUDES = (
    "/usr/include",
    f"/usr/include/{platform.machine()}-linux-gnu",
    "/usr/local/cuda/include",
)


@dataclass(frozen=True)
class Toolchain:
    torch_folder: Path
    torch_version: str
    cuda_version: str
    cxx11_abi: bool
    cudnn_version: int
    built_cudnn_version: int  # what torch was compiled against
    libraries: dict[str, Path]  # by the names in NVIDIAS

    @property
    def torch_release(self) -> int:
        """211 for 2.11."""
        major, minor = re.findall(r"\d+", self.torch_version)[:2]
        return 100 * int(major) + int(minor)

    def checked(self) -> Toolchain:
        if self.cudnn_version < OLDEST_CUDNN:
            cudnn = self.libraries["cudnn"]
            raise Error(f"convscope needs cuDNN 9 or later, and {cudnn} is {self.cudnn_version}.")
        if self.torch_release < OLDEST_TORCH:
            raise Error(f"convscope needs torch 2.8 or later, and this is {self.torch_version}.")
        return self


def loaded_libraries(stem: str) -> list[Path]:
    """The files mapped into this process whose names start with `stem`."""
    lines = Path("/proc/self/maps").read_text(errors="replace").splitlines()
    paths = {Path(line[line.index("/") :]) for line in lines if f"/{stem}" in line}
    return sorted(path for path in paths if path.name.startswith(stem))


def nvidia_folders(leaf: str) -> list[Path]:
    return [path for root in sys.path for path in sorted(Path(root).glob(f"nvidia/*/{leaf}"))]


def _find_library(name: str) -> Path:
    if loaded := loaded_libraries(f"lib{name}.so"):
        return loaded[0]
    folders = [*nvidia_folders("lib"), *(p.parent for p in loaded_libraries("libcudart.so"))]
    for folder in folders:
        if found := sorted(folder.glob(f"lib{name}.so.*")):
            return found[0]
    tried = ", ".join(map(str, folders)) or "no NVIDIA package folders"
    raise Error(f"torch has not loaded lib{name}.so, and it is not in: {tried}. Reinstall torch.")


@functools.cache
def toolchain() -> Toolchain:
    """Starts no CUDA context: a script may still want to set CUDA_VISIBLE_DEVICES."""
    if sys.platform != "linux":
        raise Error("convscope runs on Linux only. Saved files can be read anywhere.")
    import torch

    if torch.version.cuda is None or not torch.backends.cudnn.is_available():  # type: ignore[no-untyped-call]
        raise Error(
            f"torch {torch.__version__} was built without CUDA and cuDNN, so it has no cuDNN "
            "algorithms to show. Install a CUDA build of torch; listing then works with no GPU."
        )
    libraries = {name: _find_library(name) for name in NVIDIAS}
    major, minor, patch = torch._C._cudnn.getCompileVersion()
    chain = Toolchain(
        torch_folder=Path(torch.__file__).parent,
        torch_version=str(torch.__version__),
        cuda_version=torch.version.cuda,
        cxx11_abi=torch.compiled_with_cxx11_abi(),
        cudnn_version=ctypes.CDLL(str(libraries["cudnn"])).cudnnGetVersion(),
        built_cudnn_version=10000 * major + 100 * minor + patch,
        libraries=libraries,
    )
    return chain.checked()


def _is_for_another_cuda(chain: Toolchain, folder: Path) -> bool:
    """A system's toolkit need not match torch's, and structures differ between major versions."""
    header = folder / "cuda_runtime_api.h"
    text = header.read_text(errors="replace") if header.exists() else ""
    version = re.search(r"#define\s+CUDART_VERSION\s+(\d+)\d{3}\b", text)
    return version is not None and version[1] != chain.cuda_version.partition(".")[0]


def nvidia_includes(chain: Toolchain) -> list[Path]:
    """Header folders, those beside the loaded libraries first."""
    beside = [path.parent.parent / "include" for path in chain.libraries.values()]
    folders = [*beside, *nvidia_folders("include"), *map(Path, SYSTEM_INCLUDES)]
    is_unfit = functools.partial(_is_for_another_cuda, chain)
    fitting = [folder for folder in dict.fromkeys(folders) if not is_unfit(folder)]
    found = {name: [folder for folder in fitting if (folder / name).exists()] for name in HEADERS}
    # These do not depend on the toolkit that they lie beside.
    for name in ("cudnn.h", "nvtx3/nvToolsExt.h"):
        found[name] = [folder for folder in folders if (folder / name).exists()]
    if missing := [name for name in HEADERS if not found[name]]:
        packages = " ".join(HEADERS[name] for name in missing)
        raise Error(
            f"Cannot find {', '.join(missing)}. With conda's torch, run: conda install -c "
            f"conda-forge {packages}. With pip's, reinstall torch, whose NVIDIA packages bring "
            f"them. Tried: {', '.join(dict.fromkeys(map(str, folders)))}"
        )
    needed = sorted((places[0] for places in found.values()), key=is_unfit)
    # Naming the compiler's own folder would break the order that #include_next relies on.
    return [folder for folder in dict.fromkeys(needed) if folder != Path("/usr/include")]


def python_include() -> Path:
    folder = Path(sysconfig.get_paths()["include"])
    if not (folder / "Python.h").exists():
        raise Error(f"Python.h is not in {folder}. Install Python's headers (python3-dev).")
    return folder


def compiler() -> list[str]:
    command = shlex.split(os.environ.get("CXX") or "g++")
    if not command or not shutil.which(command[0]):
        raise Error(
            f"The C++ compiler '{' '.join(command)}' was not found. convscope compiles its "
            "extension on first use: install g++ 11 or later, or name a compiler in CXX."
        )
    return command


def ninja() -> str:
    found = shutil.which("ninja") or shutil.which("ninja", path=sysconfig.get_path("scripts"))
    if not found:
        raise Error("ninja was not found. Install it with: pip install ninja")
    return found
